import asyncio

import pytest

from tests.rigs.engine import completion
from torchberry.api.errors import RequestError, overloaded
from torchberry.api.events import Accepted, CallPart, Ended, FinishReason, Sampled, Started, Token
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


async def test_reasoning_and_calls_are_sent_once_at_offsets_that_javascript_can_use():
    generation, token = Generation("model", completion("a")), Token(1, b"")
    generation.apply(Started(0))
    updates, reasoning, arguments, sent = aiter(generation), b"", [b"", b""], 0
    events = [Sampled(0, token, "", reasoning="Hm🍓", is_reasoning=True)] * 2000
    for index in (0, 1):
        parts = [CallPart(index, "f", ""), *(CallPart(index, None, text) for text in '"🍓"')]
        events += [Sampled(0, token, "", calls=[part]) for part in parts]
    for event in events:
        generation.apply(event)
        update = await anext(updates)
        kept = reasoning[: 2 * update.reasoning_offset]
        reasoning = kept + update.reasoning_delta.encode("utf-16-le")
        sent += len(update.reasoning_delta)
        for call in update.tool_call_deltas:
            kept = arguments[call.index][: 2 * call.offset]
            arguments[call.index] = kept + call.delta.encode("utf-16-le")
    assert (reasoning.decode("utf-16-le"), sent) == ("Hm🍓" * 2000, 6000)
    assert [each.decode("utf-16-le") for each in arguments] == ['"🍓"'] * 2
    assert generation.usage.reasoning_tokens == 2000
