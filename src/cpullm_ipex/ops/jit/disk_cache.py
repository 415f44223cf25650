"""The on-disk cache of machine code and probe results. Deleting it is always safe."""

import contextlib
import functools
import hashlib
import os
import tempfile
from importlib import resources
from pathlib import Path

import llvmlite
import platformdirs
import torch

from ..hardware import host

_DIGEST_SIZE = hashlib.sha256().digest_size
_ISA_CAPS = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "ATEN_CPU_CAPABILITY")


def list_kernel_sources() -> list[Path]:
    """Return every file whose contents can affect generated code or a probe's result."""
    package = Path(str(resources.files("cpullm_ipex")))
    return sorted(path for name in ("ops", "attention") for path in (package / name).rglob("*.py"))


@functools.cache
def get_cache_directory() -> Path | None:
    """Return the directory for these sources, CPU, compiler and ISA caps.

    Return None if it cannot be created, or if another user can write to it.
    """
    key_fields = [host.get_cpu_name(), host.get_isa(), llvmlite.__version__, torch.__version__]
    key_fields += [os.environ.get(name) for name in _ISA_CAPS]
    key = hashlib.sha256(
        b"".join([repr(key_fields).encode(), *map(Path.read_bytes, list_kernel_sources())])
    )
    root = os.environ.get("CPULLM_CACHE_DIR") or platformdirs.user_cache_dir("cpullm_ipex")
    path = Path(root).absolute() / key.hexdigest()[:20]
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.stat()
    except OSError:
        return None
    # The entries are executed, so only the current user may have write access.
    is_writable_by_others = os.name == "posix" and (
        status.st_uid != os.getuid() or status.st_mode & 0o022
    )
    return None if is_writable_by_others else path


def _get_entry_path(key: str) -> Path | None:
    root = get_cache_directory()
    return root and root / hashlib.sha256(key.encode()).hexdigest()[:32]


def read_entry(key: str) -> bytes | None:
    """Return the entry for `key`, or None if it is absent or fails its checksum."""
    if path := _get_entry_path(key):
        with contextlib.suppress(OSError):
            stored = path.read_bytes()
            digest, content = stored[:_DIGEST_SIZE], stored[_DIGEST_SIZE:]
            if hashlib.sha256(content).digest() == digest:
                return content
    return None


def write_entry(key: str, content: bytes) -> None:
    """Store an entry atomically. A full or read-only disk only causes a later recompilation."""
    if path := _get_entry_path(key):
        with contextlib.suppress(OSError):
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
                file.write(hashlib.sha256(content).digest() + content)
            os.replace(file.name, path)
