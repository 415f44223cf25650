"""Engine and server options. This module does not import torch, so the CLI can use it."""

import os
from dataclasses import dataclass, field
from typing import Any

LOST_PEER_EXIT_CODE = 75  # a rank's exit code when another rank has failed


@dataclass(frozen=True)
class CapacityOptions:
    """Size limits. None selects a default for the model and the host."""

    max_model_len: int | None = None
    kv_cache_memory_bytes: int | None = None
    memory_fraction: float | None = None  # of the memory available after the model has loaded
    max_num_seqs: int = 64
    max_num_batched_tokens: int | None = None
    enable_prefix_caching: bool = True


@dataclass(frozen=True)
class EngineOptions:
    model: str
    load_options: dict[str, Any] = field(default_factory=dict)  # keywords of `cpullm_ipex.load`
    capacity: CapacityOptions = CapacityOptions()
    adapters: dict[str, str] = field(default_factory=dict)  # name -> directory or Hub name
    runner: str = "auto"  # "generate" or "pooling"
    tokenizer: str | None = None
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1

    @property
    def world_size(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def hub_options(self) -> dict[str, Any]:
        """The `load_options` that locate the model's files and allow its custom code."""
        names = ("cache_dir", "local_files_only", "revision", "token", "trust_remote_code")
        return {"trust_remote_code": False} | {
            name: self.load_options[name] for name in names if name in self.load_options
        }


@dataclass(frozen=True)
class ChatOptions:
    """Options for rendering conversations as prompts and parsing outputs as messages."""

    template: str | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    tool_format: str | None = None  # None infers it from the template
    sampling_defaults: dict[str, Any] = field(default_factory=dict)  # override the checkpoint's
    use_checkpoint_defaults: bool = True
    seed: int | None = None  # generates the seeds of requests that have none


@dataclass(frozen=True)
class ServiceOptions:
    served_model_names: tuple[str, ...]  # the model names that clients may request
    max_queued: int = 1024
    hang_timeout: float = 60.0
    share_prefix_cache: bool = False  # between API keys


@dataclass(frozen=True)
class HttpOptions:
    host: str = "127.0.0.1"
    port: int = 8000
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    allowed_origins: tuple[str, ...] = ()
    shutdown_timeout: float = 10.0
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    ssl_ca_certs: str | None = None
    ssl_cert_reqs: int = 0
    allowed_hosts: tuple[str, ...] = ()


@dataclass(frozen=True)
class RankInfo:
    """The rank of a process, globally and on its host."""

    rank: int = 0
    local_rank: int = 0  # among the ranks on this host
    local_world_size: int = 1
    rendezvous_directory: str | None = None  # set for ranks started without torchrun


def get_torchrun_rank_info() -> RankInfo | None:
    names = ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    if not all(name in os.environ for name in names) or os.environ.get("WORLD_SIZE", "1") == "1":
        return None
    rank, local_rank, local_world_size = (int(os.environ[name]) for name in names)
    return RankInfo(rank, local_rank, local_world_size)
