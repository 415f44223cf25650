"""The eager backends, by their name in the backend table."""

from .eager import EagerBackend, Float32Backend
from .ipex import IpexBackend

_EAGER_BACKENDS = {
    "torch": EagerBackend(),
    "torch-float32": Float32Backend(),
    "ipex": IpexBackend(),
}


def get_eager_backend(name: str) -> EagerBackend:
    """Return the eager backend `name`. Kernel backends fall back to the PyTorch reference."""
    return _EAGER_BACKENDS.get(name, _EAGER_BACKENDS["torch"])
