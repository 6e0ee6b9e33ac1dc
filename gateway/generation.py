"""A generation as it stands, and the updates that a reader takes from it."""

import asyncio
import contextlib
import enum
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from api.errors import Failure, RequestError
from api.events import Accepted, Ended, Event, FinishReason, Sampled, Started, Token

QUEUED_NOTICE_SECONDS = 0.25


class Status(enum.Enum):
    QUEUED = "QUEUED"
    RUNNING = "RUNNING"
    DONE = "DONE"
    FAILED = "FAILED"


@dataclass
class Choice:
    index: int
    seed: int
    tokens: list[Token] = field(default_factory=list)
    deltas: list[str] = field(default_factory=list)
    """One for each token."""
    finish_reason: FinishReason | None = None

    @property
    def text(self) -> str:
        return "".join(self.deltas)


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True)
class Update:
    """All that one choice has gained since its reader last looked."""

    generation: "Generation"
    index: int
    offset: int
    """Where `delta` starts, in UTF-16 code units, as JavaScript counts."""
    delta: str
    tokens: list[Token]
    token_count: int
    finish_reason: FinishReason | None
    status: Status
    usage: Usage | None

    @property
    def text(self) -> str:
        return "".join(self.generation.choices[self.index].deltas[: self.token_count])


@dataclass
class _Cursor:
    token_count: int = 0
    offset: int = 0
    finished: bool = False


class Generation:
    def __init__(self, model: str, seeds: list[int]) -> None:
        self.model = model
        self.status = Status.QUEUED
        self.choices = [Choice(index, seed) for index, seed in enumerate(seeds)]
        self.error: Failure | None = None
        self._prompt_tokens = self._cached_tokens = 0
        self._changed = asyncio.Event()
        self._over = asyncio.Event()

    @property
    def usage(self) -> Usage:
        written = sum(len(choice.tokens) for choice in self.choices)
        return Usage(self._prompt_tokens, self._cached_tokens, written)

    def resume(self) -> list[list[int]]:
        return [[token.id for token in choice.tokens] for choice in self.choices]

    def apply(self, event: Event) -> None:
        match event:
            case Sampled():
                choice = self.choices[event.index]
                choice.tokens.append(event.token)
                choice.deltas.append(event.delta)
                choice.finish_reason = event.finish_reason
            case Accepted():
                self._prompt_tokens = event.prompt_tokens
            case Started() if self.status is Status.QUEUED:
                self.status, self._cached_tokens = Status.RUNNING, event.cached_tokens
            case Ended():
                self.status = Status.DONE
                self._over.set()
            case Failure():
                self.status, self.error = Status.FAILED, event
                self._over.set()
        self._changed.set()

    async def result(self) -> "Generation":
        await self._over.wait()
        if self.error:
            raise RequestError(self.error)
        return self

    async def __aiter__(self) -> AsyncIterator[Update]:
        cursors = [_Cursor() for _ in self.choices]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(QUEUED_NOTICE_SECONDS):
                while self.status is Status.QUEUED:
                    await self._next_change()
        if self.status is Status.QUEUED:
            yield self._update(self.choices[0], cursors[0], is_last=False)
        while True:
            behind = [choice for choice in self.choices if _is_ahead(choice, cursors[choice.index])]
            done = self.status is Status.DONE
            # The very last token waits for the end, so that its update can carry the usage.
            ending = not self._over.is_set() and all(c.finish_reason for c in self.choices)
            if behind and not ending:
                choice = max(behind, key=lambda c: len(c.tokens) - cursors[c.index].token_count)
                yield self._update(choice, cursors[choice.index], done and len(behind) == 1)
            elif self._over.is_set():
                await self.result()
                return
            else:
                await self._next_change()

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _update(self, choice: Choice, cursor: _Cursor, is_last: bool) -> Update:
        delta = "".join(choice.deltas[cursor.token_count :])
        update = Update(
            generation=self,
            index=choice.index,
            offset=cursor.offset,
            delta=delta,
            tokens=choice.tokens[cursor.token_count :],
            token_count=len(choice.tokens),
            finish_reason=choice.finish_reason,
            status=self.status if is_last or self.status is Status.QUEUED else Status.RUNNING,
            usage=self.usage if is_last else None,
        )
        cursor.token_count, cursor.finished = len(choice.tokens), choice.finish_reason is not None
        cursor.offset += len(delta.encode("utf-16-le")) // 2
        return update


def _is_ahead(choice: Choice, cursor: _Cursor) -> bool:
    newly_finished = choice.finish_reason is not None and not cursor.finished
    return len(choice.tokens) > cursor.token_count or newly_finished
