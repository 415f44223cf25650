"""Identify the files that a load reads: pin their revision, detect changes, compute digests."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import xxhash
from transformers.utils import (
    CONFIG_NAME,
    GENERATION_CONFIG_NAME,
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
    cached_file,
    resolve_revision,
)

from .assemble import CheckpointError

REPOSITORY_OPTIONS = ("cache_dir", "local_files_only", "token")  # valid for any repository
HUB_OPTIONS = (*REPOSITORY_OPTIONS, "force_download", "revision", "subfolder")

_digests: ContextVar[dict[str, str] | None] = ContextVar("digests", default=None)


def select_options(options: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}


@contextlib.contextmanager
def record_digests() -> Iterator[dict[str, str]]:
    """Yield a dict to which each `pin_checkpoint` in the block adds a digest per file name."""
    digests: dict[str, str] = {}
    token = _digests.set(digests)
    try:
        yield digests
    finally:
        _digests.reset(token)


def compute_combined_digest() -> int:
    """Return a 32-bit hash of the contents recorded so far, independent of their paths."""
    return xxhash.xxh32_intdigest("".join((_digests.get() or {}).values()).encode())


def list_model_files(directory: Path) -> list[Path]:
    """Return the configs and the weight files of the first format that `directory` has."""
    configs = [directory / CONFIG_NAME, directory / GENERATION_CONFIG_NAME]
    for weights_name, index_name in (
        (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME),
        (WEIGHTS_NAME, WEIGHTS_INDEX_NAME),
    ):
        paths = [directory / weights_name, index_path := directory / index_name]
        if index_path.is_file():
            shard_names = set(json.loads(index_path.read_bytes())["weight_map"].values())
            paths += [directory / name for name in sorted(shard_names)]
        if any(path.is_file() for path in paths):
            return configs + paths
    return configs + sorted(directory.glob("*.safetensors"))


@contextlib.contextmanager
def pin_checkpoint(
    name: str,
    options: Mapping[str, Any],
    entry_file: str = CONFIG_NAME,
    list_files: Callable[[Path], list[Path]] = list_model_files,
) -> Iterator[dict[str, Any]]:
    """Yield the Hub options in `options`, with `revision` resolved to one commit.

    Raise CheckpointError if a file is modified while the block runs. `list_files` receives the
    directory that contains `entry_file`, and may return paths that do not exist.
    """
    hub_options = select_options(options, HUB_OPTIONS)
    if is_local := os.path.isdir(name):
        directory = Path(name, hub_options.get("subfolder") or "", entry_file).parent
    else:
        repository_options = select_options(hub_options, REPOSITORY_OPTIONS)
        hub_options["revision"] = resolve_revision(
            name, hub_options.get("revision"), **repository_options
        )
        if not (entry_path := cached_file(name, entry_file, **hub_options)):
            raise CheckpointError(f"{name} has no {entry_file}")
        directory = Path(entry_path).parent
    signatures = {path: _get_stat_signature(path) for path in list_files(directory)}

    def check_unmodified() -> None:
        for path, signature in signatures.items():
            is_download = not is_local and (signature is None or hub_options.get("force_download"))
            if not is_download and _get_stat_signature(path) != signature:
                raise CheckpointError(
                    f"{path} was modified during loading; retry when the write is complete"
                )

    try:
        yield hub_options
        if (digests := _digests.get()) is not None:
            paths = [path for path in list_files(directory) if path.is_file()]
            names = [os.path.join(name, os.path.relpath(path, directory)) for path in paths]
            with ThreadPoolExecutor() as executor:
                digests |= zip(names, executor.map(_compute_file_digest, paths), strict=True)
    except Exception:
        check_unmodified()  # a concurrent write is the root cause of any other error
        raise
    check_unmodified()


def _get_stat_signature(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
