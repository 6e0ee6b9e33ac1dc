"""Where callers' balances and running generations are counted."""

import time
from collections.abc import Callable
from typing import Protocol


class Accounts(Protocol):
    """A balance holds `per_minute` tokens at most, starts full, and refills evenly.

    What gives something back awaits nothing, since a cancelled task may not get to await again.
    """

    async def charge(self, caller: str, tokens: int, per_minute: int) -> float:
        """Returns the balance less `tokens`. If that is below zero, nothing was taken."""

    def refund(self, caller: str, tokens: int, per_minute: int) -> None:
        """A negative refund is taken whatever the balance."""

    async def start(self, caller: str, id: str, most: int) -> bool:
        """Counts one more running generation, unless the caller has `most` already."""

    def end(self, caller: str, id: str) -> None:
        """An id that is not running is passed over."""


class MemoryAccounts:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._full_at: dict[str, float] = {}
        """When each balance will have refilled."""
        self._running: dict[str, set[str]] = {}
        self._swept = clock()

    def balance(self, caller: str, per_minute: int) -> float:
        owed_seconds = max(0, self._full_at.get(caller, 0) - self._clock())
        return per_minute * (1 - owed_seconds / 60)

    async def charge(self, caller: str, tokens: int, per_minute: int) -> float:
        if (left := self.balance(caller, per_minute) - tokens) >= 0:
            self.refund(caller, -tokens, per_minute)
        return left

    def refund(self, caller: str, tokens: int, per_minute: int) -> None:
        if (now := self._clock()) - self._swept > 60:
            self._swept = now
            self._full_at = {name: when for name, when in self._full_at.items() if when > now}
        self._full_at[caller] = max(now, self._full_at.get(caller, 0)) - tokens * 60 / per_minute

    async def start(self, caller: str, id: str, most: int) -> bool:
        if len(self._running.get(caller, ())) >= most:
            return False
        self._running.setdefault(caller, set()).add(id)
        return True

    def end(self, caller: str, id: str) -> None:
        self._running.get(caller, set()).discard(id)
        if not self._running.get(caller):
            self._running.pop(caller, None)
