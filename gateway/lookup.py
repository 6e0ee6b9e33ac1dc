"""The events of a token count or a detokenization, each passed on once."""

import asyncio
from collections.abc import AsyncIterator

from torchberry.api.errors import Failure, RequestError
from torchberry.api.events import Ended, Event


class Lookup:
    def __init__(self) -> None:
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._passed = self._repeats = 0

    def resume(self) -> list[list[int]]:
        """A new attempt starts over, and gives the same events again."""
        self._repeats = self._passed
        return []

    def apply(self, event: Event) -> None:
        if self._repeats and not isinstance(event, Failure):
            self._repeats -= 1
        else:
            self._passed += 1
            self._events.put_nowait(event)

    async def __aiter__(self) -> AsyncIterator[Event]:
        while not isinstance(event := await self._events.get(), Ended):
            if isinstance(event, Failure):
                raise RequestError(event)
            yield event
