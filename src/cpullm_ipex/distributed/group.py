"""Rendezvous, process groups and peer failure detection."""

import contextlib
import ctypes
import importlib
import importlib.util
import logging
import mmap
import os
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NoReturn, cast

import torch
from torch import distributed
from torch.distributed import ProcessGroup

from ..engine.program.layer_builder import AllReduce
from ..ops.all_reduce import ShmAllReduce
from ..ops.dispatch import probe
from ..ops.hardware import host
from ..ops.runtime.plan import Plan, RowCount
from ..options import LOST_PEER_EXIT_CODE, RankInfo

logger = logging.getLogger("cpullm_ipex")

CCL_PACKAGE = "oneccl_bindings_for_pytorch"
MFD_CLOEXEC = 1
RENDEZVOUS_TIMEOUT = timedelta(minutes=5)  # for all ranks to start
HEARTBEAT_TIMEOUT = timedelta(seconds=8)  # after this, an unresponsive rank counts as failed
# Effectively none: a rank may wait long for a step, and the heartbeat detects failed peers.
COLLECTIVE_TIMEOUT = timedelta(days=365)


def check_ccl(backend: str, dtype: torch.dtype) -> None:
    importlib.import_module(CCL_PACKAGE)
    distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    distributed.all_reduce(ones := torch.ones(4, dtype=dtype))
    if ones.sum() != 4:
        raise RuntimeError(f"all_reduce of four ones over one rank returned {ones.tolist()}")


def _has_ccl() -> bool:
    if importlib.util.find_spec(CCL_PACKAGE) is None:
        return False
    [result] = probe.run_probes([probe.Candidate("reduce", "ccl", check_ccl)], torch.float32)
    if result.failure:
        logger.warning("Using gloo, since oneCCL failed its check: %s", result.failure)
    return not result.failure


def _create_store(rank_info: RankInfo, world_size: int) -> Any:
    """Return the rendezvous store.

    torchrun's store outlives engine restarts, so each generation of the engine uses its own prefix.
    """
    if rank_info.rendezvous_directory:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
        return distributed.FileStore(
            os.path.join(rank_info.rendezvous_directory, "store"), world_size
        )
    is_master = not rank_info.rank and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = distributed.TCPStore(
        *address, is_master=is_master, timeout=RENDEZVOUS_TIMEOUT, wait_for_workers=False
    )
    generation = store.add("cpullm/generation", not rank_info.rank)
    deadline = time.monotonic() + RENDEZVOUS_TIMEOUT.seconds
    while not generation or store.add(f"cpullm/{generation}/rank/{rank_info.rank}", 1) > 1:
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"rank 0 did not join the rendezvous within {RENDEZVOUS_TIMEOUT.seconds} seconds"
            )
        time.sleep(0.2)
        generation = store.add("cpullm/generation", 0)
    return distributed.PrefixStore(f"cpullm/{generation}", store)


class RankGroup:
    """An engine's ranks: `rank = pipeline_rank * tensor_parallel_size + tensor_parallel_rank`."""

    def __init__(
        self, rank_info: RankInfo, tensor_parallel_size: int, pipeline_parallel_size: int
    ) -> None:
        self.rank = rank_info.rank
        self.tensor_parallel_size = tensor_parallel_size
        self.pipeline_parallel_size = pipeline_parallel_size
        self.pipeline_rank, self.tensor_parallel_rank = divmod(rank_info.rank, tensor_parallel_size)
        self.world_size = tensor_parallel_size * pipeline_parallel_size
        store = _create_store(rank_info, self.world_size)
        keys = [f"backend/{rank}" for rank in range(self.world_size)]
        can_use_ccl = not rank_info.rendezvous_directory and _has_ccl()
        store.set(keys[self.rank], "ccl" if can_use_ccl else "gloo")
        store.wait(keys, RENDEZVOUS_TIMEOUT)
        self.backend = "ccl" if all(store.get(key) == b"ccl" for key in keys) else "gloo"
        if self.backend == "ccl":
            importlib.import_module(CCL_PACKAGE)
        distributed.init_process_group(
            "gloo",
            store=store,
            rank=self.rank,
            world_size=self.world_size,
            timeout=HEARTBEAT_TIMEOUT,
        )
        options: Any = {"backend": self.backend, "timeout": COLLECTIVE_TIMEOUT}
        threading.Thread(target=self._run_heartbeat, daemon=True).start()
        # oneCCL is used only for all-reduce: on a CPU it supports neither send nor receive.
        self.world_group = cast(
            ProcessGroup, distributed.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        )
        first_ranks = range(0, self.world_size, self.tensor_parallel_size)
        groups = [
            distributed.new_group(
                list(range(first_rank, first_rank + self.tensor_parallel_size)), **options
            )
            for first_rank in first_ranks
        ]
        self._stage_group = cast(ProcessGroup, groups[self.pipeline_rank])  # this rank is a member
        first_local_rank = rank_info.rank - rank_info.local_rank
        local_ranks = range(first_local_rank, first_local_rank + rank_info.local_world_size)
        self._is_local = all(
            first_ranks[self.pipeline_rank] + offset in local_ranks
            for offset in range(self.tensor_parallel_size)
        )

    def _run_heartbeat(self) -> None:
        with self.exit_on_peer_failure():
            while True:
                distributed.all_reduce(torch.zeros(1))
                time.sleep(1)

    @contextlib.contextmanager
    def exit_on_peer_failure(self) -> Iterator[None]:
        """Exit the process if a collective fails.

        No rank can continue without its peers, and a thread may be spinning on one inside a kernel.
        """
        try:
            yield
        except RuntimeError as error:
            self._exit_after_peer_failure(error)

    def _exit_after_peer_failure(self, error: Exception) -> NoReturn:
        logger.error("Rank %d has lost another rank: %s", self.rank, str(error).split(". ")[0])
        os._exit(LOST_PEER_EXIT_CODE)

    def all_reduce_min(self, values: list[int], group: ProcessGroup | None = None) -> list[int]:
        tensor = torch.tensor(values)
        with self.exit_on_peer_failure():
            distributed.all_reduce(tensor, distributed.ReduceOp.MIN, group or self.world_group)
        return tensor.tolist()

    def build_all_reduce(self, max_values: int) -> tuple[AllReduce | None, str]:
        """Return an all-reduce of up to `max_values` floats within this stage, and its name."""
        if self.tensor_parallel_size == 1:
            return None, "none needed"
        supports_shared_memory = self._is_local and host.get_isa() is not None
        if self.all_reduce_min([supports_shared_memory], self._stage_group)[0]:
            memory = self._map_shared_memory(
                ShmAllReduce.compute_buffer_bytes(self.tensor_parallel_size, max_values)
            )
            if memory is not None:
                all_reduce = ShmAllReduce(
                    memory, self.tensor_parallel_rank, self.tensor_parallel_size
                )
                return all_reduce, "shared memory"

        def add_all_reduce(plan: Plan, x: torch.Tensor, row_count: RowCount) -> None:
            def run_all_reduce() -> None:
                with self.exit_on_peer_failure():
                    distributed.all_reduce(x[: row_count.value], group=self._stage_group)

            plan.add_torch_call(run_all_reduce)

        return add_all_reduce, self.backend

    def _map_shared_memory(self, size: int) -> torch.Tensor | None:
        """Map `size` bytes shared by this stage's ranks. Return None unless all of them succeed.

        The memory is a memfd, which uses no space in /dev/shm and is freed when the processes exit.
        """
        # Portable Python builds lack `os.memfd_create`.
        descriptor, memory = ctypes.CDLL(None).memfd_create(b"cpullm", MFD_CLOEXEC), None
        os.ftruncate(descriptor, size)
        file_identity = [os.getpid(), descriptor, os.fstat(descriptor).st_ino]
        # The other ranks contribute large values, so the minimum broadcasts the first rank's.
        pid, peer_descriptor, inode = self.all_reduce_min(
            [2**62] * 3 if self.tensor_parallel_rank else file_identity, self._stage_group
        )
        with contextlib.suppress(OSError):
            if os.stat(path := f"/proc/{pid}/fd/{peer_descriptor}").st_ino == inode:
                with open(path, "r+b") as file:
                    memory = torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)
        [is_mapped_by_all] = self.all_reduce_min([memory is not None], self._stage_group)
        os.close(descriptor)
        return memory if is_mapped_by_all else None
