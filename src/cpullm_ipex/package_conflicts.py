"""Detect optional packages that break transformers when they are incompatible with torch.

Importing this module imports neither transformers nor torch.
"""

import contextlib
import importlib
import importlib.util
import logging
import platform
import sys
from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple

logger = logging.getLogger("cpullm_ipex")

# The modules to import to test each package. An incompatible triton fails only when torch imports
# its internals.
OPTIONAL_PACKAGES = {
    "torchvision": ("torchvision",),
    "torchaudio": ("torchaudio",),
    "triton": ("triton", "triton.language", "torch._inductor.runtime.hints"),
}
IPEX_PACKAGE = "intel_extension_for_pytorch"


def get_ipex_unavailable_reason() -> str | None:
    """Return why IPEX must not be imported. With another torch its import may exit the process."""
    versions = {}
    for package in ("torch", IPEX_PACKAGE):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    ipex_version, torch_version = versions.get(IPEX_PACKAGE), versions.get("torch", "none")
    if ipex_version and ipex_version.split(".")[:2] == torch_version.split(".")[:2]:
        return None
    return (
        f"{f'IPEX {ipex_version} is incompatible' if ipex_version else 'IPEX is not installed'}; "
        "the [ipex] extra installs IPEX 2.8, which requires Python 3.13 and torch 2.8 "
        f"(this is Python {platform.python_version()} with torch {torch_version})"
    )


class PackageConflict(NamedTuple):
    package: str
    problem: str

    @property
    def uninstall_command(self) -> str:
        return f"{sys.executable} -m pip uninstall -y {self.package}"

    def __str__(self) -> str:
        message = f"{self.package} does not work with this torch ({self.problem})"
        return f"{message}; to remove it, run `{self.uninstall_command}`"


def find_conflicts() -> Iterator[PackageConflict]:
    for package, modules in OPTIONAL_PACKAGES.items():
        try:
            for module in modules if importlib.util.find_spec(package) else ():
                importlib.import_module(module)
        except Exception as error:
            yield PackageConflict(
                package, str(error).strip().partition("\n")[0] or type(error).__name__
            )


def disable_conflicting_packages(quiet: bool = False) -> None:
    """Make each conflicting package unimportable. For the CLI, which needs none of them."""
    for conflict in find_conflicts():
        for name in [name for name in sys.modules if name.startswith(f"{conflict.package}.")]:
            del sys.modules[name]
        sys.modules[conflict.package] = None  # type: ignore[assignment]
        if not quiet:
            logger.warning("%s. Continuing without it.", conflict)


@contextlib.contextmanager
def explain_import_errors() -> Iterator[None]:
    """Re-raise an error caused by a package conflict with the package's name and the fix.

    For the library, which must not change the application's `sys.modules`.
    """
    try:
        yield
    except (ImportError, RuntimeError, AttributeError) as error:
        if conflict := next(find_conflicts(), None):
            raise ImportError(str(conflict)) from error
        raise
