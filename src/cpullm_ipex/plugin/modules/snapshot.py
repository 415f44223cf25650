"""Detect changes to the modules that a program was built from."""

from itertools import chain, repeat
from operator import is_

from torch import nn
from torch.nn.modules import module as torch_module

from .replacements import get_tensor_key

MODULE_DICT_NAMES = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
MAX_BUFFER_NUMEL = 1024  # elements; a program copies buffers this small, such as inv_freq
_BASE_MODULE_ATTRIBUTES = vars(nn.Module()).keys() - {"training"}
_MISSING = object()


class Snapshot:
    """Everything that a program depends on, except weight values, which it reads in place.

    It is checked on every call, so the module tree is traversed once and the checks use loops that
    run in C.
    """

    def __init__(self, *roots: nn.Module) -> None:
        self._modules = [module for root in roots for module in root.modules()]
        attributes = list(map(vars, self._modules))
        children, self._parameters, self._buffers, *hooks = (
            [module_vars[name] for module_vars in attributes] for name in MODULE_DICT_NAMES
        )
        hooks.append([torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks])
        self._dicts = [*attributes, *children, *chain(*hooks)]
        entries = [
            (mapping, key, value)
            for mapping in self._dicts
            for key, value in mapping.items()
            if key in MODULE_DICT_NAMES or key not in _BASE_MODULE_ATTRIBUTES
        ]
        self._entry_dicts, self._keys, self._values = zip(*entries, strict=True)
        self._fingerprint = self._compute_fingerprint()

    def _compute_fingerprint(self) -> tuple[list[object], ...]:
        parameters, buffers = (
            [
                tensor
                for tensor in chain.from_iterable(map(dict.values, mappings))
                if tensor is not None
            ]
            for mappings in (self._parameters, self._buffers)
        )
        return (
            list(map(type, self._modules)),
            list(map(len, self._dicts)),
            list(map(get_tensor_key, parameters)),
            [
                buffer.tolist()
                for buffer in buffers
                if buffer.is_cpu and buffer.numel() <= MAX_BUFFER_NUMEL
            ],
        )

    def is_current(self) -> bool:
        current_values = map(dict.get, self._entry_dicts, self._keys, repeat(_MISSING))
        return (
            all(map(is_, current_values, self._values))
            and self._compute_fingerprint() == self._fingerprint
        )
