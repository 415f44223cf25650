"""Index checks without a torch import, shared by the ops, the scheduler and the server."""

from collections.abc import Sequence


def check_indices(name: str, values: Sequence[int], limit: int) -> None:
    for value in (min(values), max(values)) if values else ():
        if not 0 <= value < limit:
            raise IndexError(f"{name} {value} is out of range: it must be from 0 to {limit - 1}")
