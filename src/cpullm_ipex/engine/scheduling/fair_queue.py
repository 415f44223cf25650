"""The order in which waiting sequences are admitted and running ones are preempted."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator

from .request import Request, RequestOwner

type SortKey = tuple[bool, bool, int, int, int]


class SlotUsage:
    """The number of running sequences per client and per API request."""

    def __init__(self, running: Iterable[Request]) -> None:
        self._by_owner = Counter(request.owner for request in running if request.owner)
        self._by_client: Counter[int] = Counter()
        for owner, count in self._by_owner.items():
            self._by_client[owner.client_id] += count

    def get_sort_key(self, request: Request, is_counted: bool = False) -> SortKey:
        """Return the sequence's sort key for admission; lower is admitted first and preempted last.

        Every client gets one slot and then every API request does, regardless of priority. The
        remaining slots go by priority, and then in equal shares. `is_counted` excludes the sequence
        itself from the counts.
        """
        if request.owner is None:
            return False, False, request.priority, 0, 0
        client_count = self._by_client[request.owner.client_id] - is_counted
        group_count = self._by_owner[request.owner] - is_counted
        return client_count > 0, group_count > 0, request.priority, client_count, group_count


class FairQueue:
    """Waiting sequences, ordered by `SlotUsage.get_sort_key` and then by arrival."""

    def __init__(self) -> None:
        # Sequences in a bucket have equal sort keys. The values are their positions in the queue.
        self._buckets: dict[tuple[RequestOwner | None, int], OrderedDict[Request, int]] = {}
        self._positions = itertools.count(1)

    def __len__(self) -> int:
        return sum(map(len, self._buckets.values()))

    def __iter__(self) -> Iterator[Request]:
        return itertools.chain.from_iterable(self._buckets.values())

    def add(self, request: Request, to_front: bool = False) -> None:
        bucket = self._buckets.setdefault((request.owner, request.priority), OrderedDict())
        bucket[request] = next(self._positions) * (-1 if to_front else 1)
        bucket.move_to_end(request, last=not to_front)

    def discard(self, request: Request) -> None:
        bucket = self._buckets.get(key := (request.owner, request.priority), OrderedDict())
        if bucket.pop(request, None) and not bucket:
            del self._buckets[key]

    def get_next(self, usage: SlotUsage) -> Request:
        heads = (next(iter(bucket.items())) for bucket in self._buckets.values())
        return min(heads, key=lambda head: (usage.get_sort_key(head[0]), head[1]))[0]
