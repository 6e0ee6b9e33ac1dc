"""What each caller may use: tokens in a minute, and requests at once."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from torchberry.api.errors import ErrorCode, RequestError, error
from torchberry.gateway.auth import ANYONE, TOKEN_SUBJECT
from torchberry.gateway.generation import Generation, Status

BROWSER_GENERATIONS = 8
"""So that, with no limit set, one visitor cannot fill the queue."""
CALLER_LOOKUPS = 64


@dataclass(frozen=True)
class Limits:
    tokens_per_minute: int | None = None
    max_generations: int | None = None


@dataclass
class _Account:
    settled: float
    spent: float = 0
    """Tokens that time has not yet paid back."""
    charged: dict[Generation, int] = field(default_factory=dict)
    lookups: int = 0


class Quotas:
    """A generation is charged when its caller next asks, or when it ends: never for each token."""

    def __init__(self, limits: Limits, clock: Callable[[], float] = time.monotonic) -> None:
        self._limits = limits
        self._clock = clock
        self._accounts: dict[str, _Account] = {}
        self._swept = clock()

    @contextlib.contextmanager
    def generating(self, caller: str, generation: Generation) -> Iterator[None]:
        account = self._account(caller)
        most = self._limits.max_generations
        most = most or (BROWSER_GENERATIONS if caller.startswith(TOKEN_SUBJECT) else None)
        if allowed := self._limits.tokens_per_minute:
            self._settle(account, list(account.charged))
            if account.spent >= allowed:
                seconds = math.floor((account.spent - allowed) * 60 / allowed) + 1
                raise _limited(f"You have used your {allowed:,} tokens a minute.", seconds)
        if most and sum(map(_is_running, account.charged)) >= most:
            raise _limited(f"You are at your limit of {most} generations at once.", 1)
        account.charged[generation] = 0
        try:
            yield
        finally:
            self._settle(account, [generation])
            del account.charged[generation]

    @contextlib.contextmanager
    def looking_up(self, caller: str) -> Iterator[None]:
        account = self._account(caller)
        if caller != ANYONE and account.lookups >= CALLER_LOOKUPS:
            raise _limited(f"You are at your limit of {CALLER_LOOKUPS} token look-ups at once.", 1)
        account.lookups += 1
        try:
            yield
        finally:
            account.lookups -= 1

    def _account(self, caller: str) -> _Account:
        if (now := self._clock()) - self._swept > 60:
            self._swept = now
            for name, account in list(self._accounts.items()):
                self._settle(account, [])
                if not (account.spent or account.charged or account.lookups):
                    del self._accounts[name]
        return self._accounts.setdefault(caller, _Account(now))

    def _settle(self, account: _Account, generations: list[Generation]) -> None:
        if allowed := self._limits.tokens_per_minute:
            now = self._clock()
            account.spent = max(0, account.spent - (now - account.settled) * allowed / 60)
            account.settled = now
            for generation in generations:
                used = generation.usage.total_tokens
                account.spent += used - account.charged[generation]
                account.charged[generation] = used


def _is_running(generation: Generation) -> bool:
    return generation.status in (Status.QUEUED, Status.RUNNING)


def _limited(message: str, seconds: int) -> RequestError:
    return error(ErrorCode.RATE_LIMITED, message, retry_after_seconds=seconds)
