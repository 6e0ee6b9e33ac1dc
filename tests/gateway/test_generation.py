import asyncio

import pytest

from tests.rigs.engine import completion
from torchberry.api.errors import RequestError, overloaded
from torchberry.api.events import Accepted, Ended, FinishReason, Sampled, Started, Token
from torchberry.gateway.generation import Generation, Status

pytestmark = pytest.mark.anyio


def sampled(delta, reason=None):
    return Sampled(0, Token(1, delta.encode()), delta, reason)


async def test_a_waiting_reader_hears_queued_and_a_slow_one_gets_merged_updates():
    generation = Generation("model", completion("a"))
    updates = aiter(generation)
    queued = await anext(updates)
    assert (queued.status, queued.delta, queued.tokens) == (Status.QUEUED, "", [])
    for event in (Accepted(5), Started(0), sampled("a"), sampled("🍓")):
        generation.apply(event)
    merged = await anext(updates)
    generation.apply(sampled("b", FinishReason.STOP))
    asyncio.get_running_loop().call_soon(generation.apply, Ended())
    (last,) = [update async for update in updates]
    assert (merged.offset, merged.delta, merged.text, merged.usage) == (0, "a🍓", "a🍓", None)
    assert (last.offset, last.text, last.status, last.usage.total_tokens) == (
        3,
        "a🍓b",
        Status.DONE,
        8,
    )


async def test_text_written_before_a_failure_is_delivered_first():
    generation = Generation("model", completion("a"))
    for event in (Started(0), sampled("a"), overloaded().failure):
        generation.apply(event)
    updates = aiter(generation)
    assert (await anext(updates)).delta == "a"
    with pytest.raises(RequestError):
        await anext(updates)
