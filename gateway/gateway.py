"""What every door calls."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from api import limits
from api.errors import ErrorCode, Failure
from api.events import Counted, Decoded, FinishReason, Token
from api.exchange import Load, ModelFacts
from api.requests import Completion, CountTokens, Detokenize, Generate, Request
from gateway.backend import Backend
from gateway.catalog import Catalog, Entry
from gateway.generation import Generation
from gateway.ledger import Item, Listener
from gateway.link import Link
from gateway.lookup import Lookup
from gateway.soft_prompts import SoftPrompts

PROBE_SECONDS = 1.0


@dataclass(frozen=True)
class ServedModel:
    name: str
    version: str
    ready: bool
    is_default: bool
    facts: ModelFacts | None
    load: Load


@dataclass(frozen=True)
class Health:
    ready: bool
    running: int
    queued: int


@dataclass(frozen=True)
class CountedPrompt:
    index: int
    tokens: list[Token]
    total_tokens: int
    """Of this prompt and those before it."""
    context_length: int


class Gateway:
    def __init__(self, backend: Backend, default_model: str, aliases: dict[str, str]) -> None:
        self._backend = backend
        self._catalog = Catalog(backend, default_model, aliases)
        self._soft_prompts = SoftPrompts()

    async def authenticate(self, authorization: str | None) -> str:
        """The caller behind an `Authorization` value. Doors ask once for each operation."""
        return ""

    @contextlib.asynccontextmanager
    async def generate(self, request: Generate, caller: str) -> AsyncIterator[Generation]:
        """Leaving the block cancels whatever is still running."""
        loop = asyncio.get_running_loop()
        arrived = loop.time()
        link = await self._admit(request)
        request = self._completed(replace(request, caller=caller), link)
        generation = Generation(link.name, request)
        with _running(link, request, generation) as item, contextlib.ExitStack() as timers:

            def time_out() -> None:
                link.cancel(item)
                generation.stop(FinishReason.TIMEOUT)

            if seconds := request.controls.timeout_seconds:
                timers.callback(loop.call_at(arrived + seconds, time_out).cancel)
            yield generation

    async def count_tokens(self, request: CountTokens, caller: str) -> AsyncIterator[CountedPrompt]:
        link, lookup = await self._admit(request), Lookup()
        index = total = 0
        tokens: list[Token] = []
        with _running(link, request, lookup):
            async for event in lookup:
                assert isinstance(event, Counted) and link.ledger.facts
                tokens += event.tokens
                if event.ends_prompt:
                    total += len(tokens)
                    yield CountedPrompt(index, tokens, total, link.ledger.facts.context_length)
                    index, tokens = index + 1, []

    async def detokenize(self, request: Detokenize, caller: str) -> str:
        link, lookup = await self._admit(request), Lookup()
        with _running(link, request, lookup):
            return "".join([event.text async for event in lookup if isinstance(event, Decoded)])

    async def models(self) -> list[ServedModel]:
        return await asyncio.gather(*map(self._describe, await self._catalog.entries()))

    async def health(self) -> Health:
        answers, models = await asyncio.gather(self._backend.ping(), self.models())
        return Health(
            ready=answers and any(model.is_default and model.ready for model in models),
            running=sum(model.load.running for model in models),
            queued=sum(model.load.queued for model in models),
        )

    def close(self) -> None:
        for link in self._catalog.links:
            link.close(Failure(ErrorCode.UNAVAILABLE, "The server is shutting down."))

    async def _admit(self, request: Request) -> Link:
        request.check()
        return await self._catalog.find(request.model)

    def _completed(self, request: Generate, link: Link) -> Generate:
        """With all that any worker needs to run it, or to carry it on."""
        # Below 2^53, JavaScript holds every choice's seed exactly.
        seeds = request.controls.seed or [secrets.randbelow(2**53 - limits.CHOICES)]
        request = replace(request, controls=replace(request.controls, seed=seeds))
        if not isinstance(request, Completion):
            return request
        model = f"{link.name}@{link.version}"
        return replace(
            request, soft_prompts=self._soft_prompts.resolve(model, request.soft_prompts)
        )

    async def _describe(self, entry: Entry) -> ServedModel:
        link = entry.link
        ready = entry.has_ready_worker and await link.probe(PROBE_SECONDS)
        is_default = entry.is_default_version and link.name == self._catalog.default_model
        load = link.ledger.load if ready else Load()
        return ServedModel(link.name, link.version, ready, is_default, link.ledger.facts, load)


@contextlib.contextmanager
def _running(link: Link, request: Request, listener: Listener) -> Iterator[Item]:
    # The name has done its job, and may hold anything. Cancelling awaits nothing, because a task
    # whose client has left may not get to await again.
    item = link.add(replace(request, model=None), listener)
    try:
        yield item
    finally:
        link.cancel(item)
