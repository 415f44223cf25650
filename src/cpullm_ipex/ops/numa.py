"""Bind threads to cores, and move each thread's weights to its NUMA node."""

import ctypes
import itertools
import logging
import mmap
import os
import platform
from collections.abc import Iterable, Iterator, Sequence

import torch

from ..options import RankInfo
from .gemm.dense import TILE_SIZE, DenseWeight
from .gemm.linear import LinearWeight
from .gemm.weight_layout import NUM_STREAMS, PANEL_SIZE, get_panel_index
from .hardware import host, topology
from .runtime import thread_pool

logger = logging.getLogger("cpullm_ipex")

SYS_MBIND = {"x86_64": 237, "aarch64": 235}  # system call numbers; only libnuma has a wrapper
MPOL_PREFERRED, MPOL_INTERLEAVE, MPOL_MF_MOVE = 1, 3, 2


def bind_threads(rank_info: RankInfo) -> list[int]:
    """Set the thread count and affinity of a dedicated engine process.

    Return each thread's NUMA node, or [] if the threads are unbound or there is only one node.
    """
    cores, quota = topology.list_cores(), host.get_usable_core_count()
    affinity = topology.compute_thread_affinity(
        cores, quota, rank_info.local_rank, rank_info.local_world_size, os.environ
    )
    torch.set_num_threads(affinity.thread_count)
    if not rank_info.rank:
        limit, reason = host.get_core_limit()
        logger.info("Using %d threads; %s allows %d.", affinity.thread_count, reason, limit)
    if not affinity.cpus:
        return []
    try:
        os.sched_setaffinity(0, affinity.cpus)
    except (AttributeError, OSError) as error:
        logger.warning("Threads cannot be bound to cores, and will run unbound: %s", error)
        return []
    thread_pool.set_thread_cpus(affinity.cpus)
    node_by_cpu = {cpu: core.node for core in cores for cpu in core.cpus}
    return (
        [node_by_cpu.get(cpu, 0) for cpu in affinity.cpus]
        if len(set(node_by_cpu.values())) > 1
        else []
    )


def partition_rows_by_node(
    weights: LinearWeight, nodes: Sequence[int]
) -> Iterator[tuple[int, range]]:
    """Yield (node, rows of `weights.data`), as the GEMM kernel partitions them among threads."""
    block_count, row_count = -(-weights.shape[0] // TILE_SIZE), len(weights.data)
    for node, group in itertools.groupby(range(len(nodes)), nodes.__getitem__):
        threads = list(group)
        first, last = (
            block_count * thread // len(nodes) for thread in (threads[0], threads[-1] + 1)
        )
        if isinstance(weights, DenseWeight):
            yield node, range(first * TILE_SIZE, min(last * TILE_SIZE, row_count))
            continue
        for stream in range(NUM_STREAMS):
            if panels := range(
                first * TILE_SIZE // PANEL_SIZE + stream,
                min(last * NUM_STREAMS, row_count),
                NUM_STREAMS,
            ):
                yield (
                    node,
                    range(
                        get_panel_index(panels[0], row_count),
                        get_panel_index(panels[-1], row_count) + 1,
                    ),
                )


def move_pages(tensor: torch.Tensor, nodes: Iterable[int]) -> None:
    """Move `tensor`'s pages to one node, or interleave them across several.

    The virtual address does not change, so no copy remains.
    """
    target_nodes = set(nodes)
    # Only resident pages move.
    tensor.detach().view(torch.uint8).flatten()[:: mmap.PAGESIZE].sum()
    start = tensor.data_ptr() - tensor.data_ptr() % mmap.PAGESIZE
    mask = (ctypes.c_uint64 * 16)()
    for node in target_nodes:
        mask[node // 64] |= 1 << node % 64
    size = tensor.data_ptr() + tensor.nbytes - start
    policy = MPOL_INTERLEAVE if target_nodes - {min(target_nodes)} else MPOL_PREFERRED
    arguments = (
        SYS_MBIND[platform.machine()],
        start,
        size,
        policy,
        ctypes.addressof(mask),
        1024,
        MPOL_MF_MOVE,
    )
    if ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, arguments)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def move_weights_to_nodes(
    matrices: Iterable[LinearWeight], experts: Iterable[torch.Tensor], nodes: list[int]
) -> None:
    """Partition `matrices` by thread. Interleave `experts`, since any thread may run any expert."""
    try:
        for weights in matrices:
            for node, rows in partition_rows_by_node(weights, nodes):
                if rows:
                    move_pages(weights.data[rows.start : rows.stop], [node])
        for tensor in experts:
            move_pages(tensor, nodes)
    except (KeyError, OSError) as error:
        logger.warning(
            "Weights cannot be moved between NUMA nodes, and keep their placement: %s", error
        )
