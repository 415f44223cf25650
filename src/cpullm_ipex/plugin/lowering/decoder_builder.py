"""Build a `Decoder` from a model with patched layers and its `ArchitectureSpec`."""

import copy
import functools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch

from ...attention.paged import AttentionParams
from ...engine.program.decoder import Attention, CosSinFunction, Decoder, Layer, Mlp, MoE
from ...engine.runner import ModelDimensions
from ...ops.gemm.dense import DenseWeight
from ...ops.gemm.linear import LinearWeight
from ...ops.rowwise.norm import Norm
from ..fallback import UnsupportedError
from ..model_config import get_sliding_window
from ..modules import matchers
from ..modules.replacements import FastExperts, FastNorm, get_linear_weight
from .architectures import ArchitectureSpec, get_architecture_spec
from .lora import Adapter, build_lora_weights, get_rank_ranges

WeightGetter = Callable[[Any], LinearWeight]


def _get_submodule(module: Any, path: str) -> Any:
    try:
        submodule = attrgetter(path)(module)
    except AttributeError:
        submodule = None
    if submodule is None:
        raise UnsupportedError(f"this variant of the architecture has no {path}")
    return submodule


def _build_norm(parent: Any, path: str) -> Norm:
    module = _get_submodule(parent, path)
    if not isinstance(module.forward, FastNorm):
        raise UnsupportedError(f"{type(module).__name__} is not a supported norm")
    return module.forward.spec.get_weights(module)


def _build_attention(
    spec: ArchitectureSpec,
    get_weight: WeightGetter,
    module: Any,
    window: int | None,
    cos_sin: CosSinFunction | None,
) -> Attention:
    if not module.is_causal:
        raise UnsupportedError("the model's attention is not causal")
    softcap = module.attn_logit_softcapping if spec.uses_softcap else None
    return Attention(
        projections=[get_weight(_get_submodule(module, name)) for name in spec.projections],
        interleaved=spec.interleaved,
        norms=[_build_norm(module, name) for name in spec.head_norms],
        angles=cos_sin if getattr(module, "use_rope", True) else None,
        scoring=AttentionParams(module.scaling, window, softcap, getattr(module, "sinks", None)),
        output=get_weight(_get_submodule(module, spec.output)),
    )


def _build_mlp(spec: ArchitectureSpec, get_weight: WeightGetter, layer: Any) -> Mlp | MoE:
    if spec.moe and spec.moe[1] in dict(layer.named_modules()):
        router, experts = (_get_submodule(layer, path) for path in spec.moe)
        if not isinstance(experts.forward, FastExperts):
            raise UnsupportedError(f"{type(experts).__name__} is not a supported experts module")
        normalize = getattr(router, "norm_topk_prob", True)
        return MoE(
            get_weight(router), router.top_k, normalize, experts.forward.spec.get_weights(experts)
        )
    *inputs, down = (get_weight(_get_submodule(layer, path)) for path in spec.mlp)
    if not (activation := matchers.match_activation(_get_submodule(layer, spec.activation))):
        raise UnsupportedError("the model's activation function has no kernel")
    return Mlp(inputs, activation, down)


def _build_layer(
    spec: ArchitectureSpec, get_weight: WeightGetter, module: Any, attention: Attention
) -> Layer:
    norms = [_build_norm(module, path) if path else None for path in spec.norms]
    return Layer(
        before_attention=norms[0],
        attention=attention,
        after_attention=norms[1],
        before_mlp=norms[2],
        mlp=_build_mlp(spec, get_weight, module),
        after_mlp=norms[3],
        residual_factor=getattr(module, "residual_multiplier", 1.0),
        parallel=getattr(module, "use_parallel_residual", False),
    )


def _compute_cos_sin(
    rotary: Any, repeats: bool, layer_type: tuple[str, ...], num_positions: int
) -> torch.Tensor:
    rotary = copy.deepcopy(rotary)  # longrope modifies its buffers
    with torch.no_grad():  # the tables take the dtype of the first argument
        tables = rotary(
            torch.empty(0, dtype=torch.float32), torch.arange(num_positions)[None], *layer_type
        )
    return torch.stack([table[0].chunk(1 + repeats, dim=-1)[0] for table in tables], dim=1)


def build_decoder(
    model: Any, dimensions: ModelDimensions, adapters: Sequence[Adapter] = (), first_layer: int = 0
) -> Decoder:
    """Lower `dimensions.num_layers` layers, starting at `first_layer`.

    The embedding is included with the model's first layer, and the final norm and LM head with its
    last.
    """
    spec, config = get_architecture_spec(model), model.config
    embedding = _get_submodule(model, spec.embedding)
    if embedding.max_norm is not None:
        raise UnsupportedError("the embedding has a max_norm")
    stochastic_options = (
        key for key, value in vars(config).items() if ("drop" in key or "jitter" in key) and value
    )
    if any(module.training for module in model.modules()) and (
        key := next(stochastic_options, None)
    ):
        raise UnsupportedError(f"the model is in training mode, with {key}")

    @functools.cache  # layers that share a table share the function
    def get_cos_sin_function(*layer_type: str) -> Callable[[int], torch.Tensor] | None:
        rotary = spec.rotary and _get_submodule(model, spec.rotary)
        return (
            functools.partial(_compute_cos_sin, rotary, spec.rotary_halves_equal, layer_type)
            if rotary
            else None
        )

    layers, modules = [], _get_submodule(model, spec.layers)
    weights_by_module: dict[Any, LinearWeight] = {}

    def get_weight(module: Any) -> LinearWeight:
        return weights_by_module.setdefault(module, get_linear_weight(module))

    for index in range(first_layer, first_layer + dimensions.num_layers):
        window = get_sliding_window(config, index) if spec.uses_sliding_window else None
        cos_sin = (
            get_cos_sin_function(config.layer_types[index])
            if spec.rotary_per_layer_type
            else get_cos_sin_function()
        )
        attention = _build_attention(
            spec, get_weight, _get_submodule(modules[index], spec.attention), window, cos_sin
        )
        layers.append(_build_layer(spec, get_weight, modules[index], attention))
    is_first_stage, is_last_stage = (
        not first_layer,
        first_layer + dimensions.num_layers == config.num_hidden_layers,
    )
    position_embedding = (
        _get_submodule(model, spec.positions) if spec.positions and is_first_stage else None
    )
    multiplier = getattr(model.base_model, "embedding_multiplier", 1.0)
    head = model.get_output_embeddings()
    if head.weight.shape[1] != config.hidden_size:
        raise UnsupportedError(
            f"the embedding size {head.weight.shape[1]} differs from "
            f"hidden_size={config.hidden_size}"
        )
    weights_by_name = {
        name: weights_by_module[module]
        for name, module in model.named_modules()
        if module in weights_by_module
    }
    return Decoder(
        shape=dimensions,
        embedding=get_linear_weight(embedding) if is_first_stage else None,
        embedding_factor=float(getattr(embedding, "embed_scale", multiplier)),
        positions=position_embedding
        and DenseWeight(position_embedding.weight[getattr(position_embedding, "offset", 0) :]),
        layers=layers,
        final_norm=_build_norm(model, spec.final_norm) if is_last_stage else None,
        head=get_linear_weight(head) if is_last_stage else None,
        logit_factor=1 / getattr(config, "logits_scaling", 1.0),
        logit_softcap=getattr(config, "final_logit_softcapping", None),
        updates=build_lora_weights(adapters, weights_by_name, model.dtype),
        adapters=get_rank_ranges(adapters),
    )
