"""Generations that outlive their connection, under keys that their callers choose."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from hashlib import blake2b

from torchberry.api.checks import check_texts
from torchberry.api.errors import ErrorCode, Failure, RequestError, as_failure, bad_input, error
from torchberry.api.events import FinishReason
from torchberry.api.requests import Generate
from torchberry.gateway.generation import Generation

KEY_CHARACTERS = range(16, 129)
GRACE_SECONDS = 30.0
RETENTION_SECONDS = 300.0
MAX_BYTES = 256 << 20
ENTRY_BYTES, CHOICE_BYTES, TOKEN_BYTES = 4096, 1024, 256

Start = Callable[[Generate, str], contextlib.AbstractAsyncContextManager[Generation]]
"""`Gateway.generate`."""


@dataclass(eq=False)
class _Entry:
    caller: str
    key: str
    fingerprint: bytes | None = None
    """Of the request. None for a cancellation that has come before its start."""
    holder: asyncio.Task[None] | None = None
    admitted: asyncio.Event = field(default_factory=asyncio.Event)
    outcome: Generation | Failure | None = None
    stop_reason: FinishReason | None = None
    readers: int = 0
    timer: asyncio.TimerHandle | None = None
    """The grace period while it runs, and then the retention."""

    def stop(self, reason: FinishReason) -> None:
        self.stop_reason = self.stop_reason or reason
        if isinstance(self.outcome, Generation):
            self.outcome.stop(reason)

    def set_timer(self, timer: asyncio.TimerHandle | None) -> None:
        if self.timer:
            self.timer.cancel()
        self.timer = timer


@dataclass
class _Shelf:
    """One caller's entries that no longer run, with their sizes, oldest first."""

    sizes: dict[_Entry, int] = field(default_factory=dict)
    total: int = 0


class ResumableGenerations:
    def __init__(
        self,
        start: Start,
        grace_seconds: float = GRACE_SECONDS,
        retention_seconds: float = RETENTION_SECONDS,
        max_bytes: int = MAX_BYTES,
    ) -> None:
        self._start = start
        self._grace_seconds, self._retention_seconds = grace_seconds, retention_seconds
        self._entries: dict[tuple[str, str], _Entry] = {}
        self._shelves: dict[str, _Shelf] = {}
        self._room = max_bytes

    def generate(
        self, key: str | None, request: Generate, caller: str
    ) -> contextlib.AbstractAsyncContextManager[Generation]:
        """Starts it, or attaches to it. With no key, leaving the block cancels it."""
        if key is None:
            return self._start(request, caller)
        check_key(key)
        fingerprint = blake2b(repr(request).encode(), digest_size=16).digest()
        entry = self._entries.get((caller, key))
        if entry is None or entry.fingerprint is None:
            stop_reason = entry.stop_reason if entry else None
            if entry:
                self._forget(entry)
            entry = self._entries[caller, key] = _Entry(caller, key, fingerprint)
            entry.stop_reason = stop_reason
            entry.holder = asyncio.create_task(self._hold(entry, request))
            self._watch(entry)
        elif entry.fingerprint != fingerprint:
            message = "This `key` belongs to another input. Choose a new one for each request."
            raise error(ErrorCode.KEY_CONFLICT, message, "key")
        return self._reading(entry)

    def attach(self, key: str, caller: str) -> contextlib.AbstractAsyncContextManager[Generation]:
        entry = self._entries.get((caller, key))
        if entry is None or entry.fingerprint is None:
            message = "No generation has this `key`. It never began, or is no longer kept."
            raise error(ErrorCode.GENERATION_NOT_FOUND, message, "key")
        return self._reading(entry)

    async def find(self, key: str, caller: str) -> Generation | None:
        """Looking counts as reading, so a client that polls keeps its generation running."""
        with contextlib.suppress(RequestError):
            async with self.attach(key, caller) as generation:
                return generation
        return None

    async def cancel(self, key: str, caller: str) -> Generation | None:
        check_key(key)
        if entry := self._entries.get((caller, key)):
            entry.stop(FinishReason.CANCELLED)
        else:
            self._remember_cancellation(key, caller)
        return await self.find(key, caller)

    @contextlib.asynccontextmanager
    async def _reading(self, entry: _Entry) -> AsyncIterator[Generation]:
        entry.readers += 1
        self._watch(entry)
        try:
            await entry.admitted.wait()
            assert entry.outcome
            if isinstance(entry.outcome, Failure):
                raise RequestError(entry.outcome)
            yield entry.outcome
        finally:
            entry.readers -= 1
            self._watch(entry)

    def _watch(self, entry: _Entry) -> None:
        if entry.holder and entry.readers:
            entry.set_timer(None)
        elif entry.holder:
            later = asyncio.get_running_loop().call_later
            entry.set_timer(later(self._grace_seconds, entry.stop, FinishReason.ABANDONED))

    async def _hold(self, entry: _Entry, request: Generate) -> None:
        try:
            async with self._start(request, entry.caller) as generation:
                generation.key, entry.outcome = entry.key, generation
                entry.admitted.set()
                # Nothing is awaited before the block is left, so such work never reaches a worker.
                if entry.stop_reason:
                    generation.stop(entry.stop_reason)
                with contextlib.suppress(RequestError):
                    await generation.result()
        except Exception as problem:
            entry.outcome = as_failure(problem)
            entry.admitted.set()
        entry.holder = None
        if isinstance(entry.outcome, Generation) and not entry.outcome.refused:
            self._keep(entry, _size_of(entry.outcome))
            return
        self._forget(entry)
        if entry.stop_reason is FinishReason.CANCELLED:  # it holds for the client's next try
            self._remember_cancellation(entry.key, entry.caller)

    def _remember_cancellation(self, key: str, caller: str) -> None:
        entry = self._entries[caller, key] = _Entry(caller, key, stop_reason=FinishReason.CANCELLED)
        self._keep(entry, ENTRY_BYTES)

    def _keep(self, entry: _Entry, size: int) -> None:
        later = asyncio.get_running_loop().call_later
        entry.set_timer(later(self._retention_seconds, self._forget, entry))
        shelf = self._shelves.setdefault(entry.caller, _Shelf())
        shelf.sizes[entry] = size
        shelf.total += size
        self._room -= size
        # Whoever holds the most gives way, so no caller can crowd out one who holds less.
        while self._room < 0:
            fullest = max(self._shelves.values(), key=lambda shelf: shelf.total)
            self._forget(next(iter(fullest.sizes)))

    def _forget(self, entry: _Entry) -> None:
        entry.set_timer(None)
        del self._entries[entry.caller, entry.key]
        if shelf := self._shelves.get(entry.caller):
            size = shelf.sizes.pop(entry, 0)
            shelf.total -= size
            self._room += size
            if not shelf.sizes:
                del self._shelves[entry.caller]


def check_key(key: str) -> None:
    if len(key) not in KEY_CHARACTERS:
        least, most = KEY_CHARACTERS[0], KEY_CHARACTERS[-1]
        message = f"`key` takes {least} to {most} characters, not {len(key)}. Use a random UUID."
        raise bad_input("key", message)
    check_texts("key", [key], KEY_CHARACTERS[-1])


def _size_of(generation: Generation) -> int:
    size = ENTRY_BYTES
    for choice in generation.choices:
        size += CHOICE_BYTES + 2 * TOKEN_BYTES * len(choice.asides)
        for token in choice.tokens:
            size += TOKEN_BYTES * (1 + len(token.alternatives or ())) + len(token.logits or b"")
    return size
