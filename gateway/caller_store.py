"""Bytes that callers leave in the gateway's memory, within one budget."""

from collections import Counter, OrderedDict
from collections.abc import Hashable

ENTRY_BYTES = 256


class CallerStore:
    """Each value is its caller's. The caller who holds most loses its least recently used first."""

    def __init__(self, max_bytes: int) -> None:
        self._stored: dict[str, OrderedDict[Hashable, bytes]] = {}
        self._held: Counter[str] = Counter()
        self._room = max_bytes

    def get(self, caller: str, key: Hashable) -> bytes | None:
        if key not in self._stored.get(caller, ()):
            return None
        self._stored[caller].move_to_end(key)
        return self._stored[caller][key]

    def add(self, caller: str, key: Hashable, value: bytes) -> None:
        """A key that is taken keeps its value."""
        if self.get(caller, key) is None:
            self._stored.setdefault(caller, OrderedDict())[key] = value
            self._count(caller, len(value) + ENTRY_BYTES)
        while self._room < 0:
            self._forget_one()

    def _forget_one(self) -> None:
        [(caller, _)] = self._held.most_common(1)
        self._count(caller, -len(self._stored[caller].popitem(last=False)[1]) - ENTRY_BYTES)
        if not self._stored[caller]:
            del self._stored[caller], self._held[caller]

    def _count(self, caller: str, size: int) -> None:
        self._held[caller] += size
        self._room -= size
