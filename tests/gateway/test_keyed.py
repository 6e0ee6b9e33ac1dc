import asyncio

import pytest

from tests.rigs.scripted import ScriptedGateway, until, write
from torchberry.api.errors import ErrorCode, Failure, RequestError, overloaded
from torchberry.api.events import FinishReason
from torchberry.api.requests import Completion
from torchberry.gateway.generation import Status
from torchberry.gateway.keyed import ENTRY_BYTES, KeyedGenerations

pytestmark = pytest.mark.anyio

KEY = "0123456789abcdef"
REQUEST = Completion(prompt="a")


@pytest.fixture
def gateway():
    return ScriptedGateway()


async def start(keyed, key=KEY, request=REQUEST, caller="ann"):
    """Its reader leaves at once."""
    async with keyed.generate(key, request, caller) as generation:
        return generation


async def code_of(call):
    with pytest.raises(RequestError) as refusal:
        await call
    return refusal.value.failure.code


async def test_the_same_input_starts_once_even_while_it_is_being_admitted(gateway):
    keyed = KeyedGenerations(gateway)
    first, second = await asyncio.gather(start(keyed), start(keyed, request=Completion(prompt="a")))
    write(first, "b", end=True)
    await until(lambda: not gateway.running)
    assert [first] == [second] == [await start(keyed)] == gateway.started
    assert first.key == KEY


async def test_a_key_belongs_to_one_input_and_one_caller(gateway):
    keyed = KeyedGenerations(gateway)
    anns = await start(keyed)
    assert await code_of(start(keyed, request=Completion(prompt="b"))) is ErrorCode.KEY_CONFLICT
    assert await keyed.find(KEY, "bob") is None
    assert await keyed.cancel(KEY, "bob") is None
    assert anns.status is Status.QUEUED
    assert await start(keyed, request=Completion(prompt="b"), caller="cy") is not anns


@pytest.mark.parametrize("key", ["", "a" * 15, "a" * 129, "a" * 15 + "\ud83c"])
async def test_a_malformed_key_is_refused(gateway, key):
    keyed = KeyedGenerations(gateway)
    assert await code_of(start(keyed, key)) is ErrorCode.BAD_USER_INPUT
    assert await code_of(keyed.cancel(key, "ann")) is ErrorCode.BAD_USER_INPUT


async def test_a_refusal_by_the_gateway_or_by_a_worker_binds_no_key(gateway):
    keyed = KeyedGenerations(gateway)
    assert await code_of(start(keyed, request=Completion())) is ErrorCode.BAD_USER_INPUT
    (await start(keyed)).apply(overloaded().failure)
    await until(lambda: not gateway.running)
    assert await keyed.find(KEY, "ann") is None
    assert (await start(keyed, request=Completion(prompt="b"))).status is Status.QUEUED


async def test_a_failure_after_the_start_is_kept(gateway):
    keyed = KeyedGenerations(gateway)
    generation = await start(keyed)
    write(generation, "a")
    generation.apply(Failure(ErrorCode.UNAVAILABLE, "Gone."))
    await until(lambda: not gateway.running)
    assert (await start(keyed)).error.code is ErrorCode.UNAVAILABLE
    assert len(gateway.started) == 1


async def test_cancelling_keeps_the_text_ignores_late_news_and_frees_the_place(gateway):
    keyed = KeyedGenerations(gateway)
    generation = await start(keyed)
    write(generation, "a")
    assert await keyed.cancel(KEY, "ann") is generation
    write(generation, "late", end=True)
    (update,) = [update async for update in generation]
    assert (update.text, update.finish_reason) == ("a", FinishReason.CANCELLED)
    assert (update.status, update.usage.completion_tokens) == (Status.CANCELLED, 1)
    await until(lambda: not gateway.running)


async def test_cancelling_what_has_ended_changes_nothing(gateway):
    keyed = KeyedGenerations(gateway)
    write(await start(keyed), "a", end=True)
    assert (await keyed.cancel(KEY, "ann")).status is Status.DONE


async def test_a_stop_that_overtakes_its_start_outlasts_a_refused_try(gateway):
    keyed = KeyedGenerations(gateway)
    assert await keyed.cancel(KEY, "ann") is None
    assert await code_of(start(keyed, request=Completion())) is ErrorCode.BAD_USER_INPUT
    assert (await start(keyed)).status is Status.CANCELLED
    assert not gateway.running


async def test_a_stop_during_admission_stops_it(gateway):
    keyed = KeyedGenerations(gateway)
    started, cancelled = await asyncio.gather(start(keyed), keyed.cancel(KEY, "ann"))
    assert started is cancelled
    assert started.status is Status.CANCELLED


async def test_it_is_abandoned_only_once_its_last_reader_has_left(gateway):
    keyed = KeyedGenerations(gateway, grace_seconds=0.01)
    async with keyed.generate(KEY, REQUEST, "ann") as generation:
        await keyed.find(KEY, "ann")
        await asyncio.sleep(0.05)
        assert generation.status is Status.QUEUED
    await generation.result()
    assert generation.status is Status.CANCELLED
    assert generation.choices[0].finish_reason is FinishReason.ABANDONED


async def test_a_start_that_nobody_ever_reads_is_abandoned(gateway):
    KeyedGenerations(gateway, grace_seconds=0.01).generate(KEY, REQUEST, "ann")
    await until(lambda: gateway.started and not gateway.running)
    assert gateway.started[0].status is Status.CANCELLED


async def test_results_and_cancellations_are_forgotten_in_time(gateway):
    keyed = KeyedGenerations(gateway, retention_seconds=0.01)
    write(await start(keyed), "a", end=True)
    await until(lambda: not gateway.running)
    await keyed.cancel(KEY * 2, "ann")
    await asyncio.sleep(0.05)
    with pytest.raises(RequestError, match="no longer kept"):
        keyed.attach(KEY, "ann")
    assert (await start(keyed, KEY * 2)).status is Status.QUEUED


async def test_a_caller_who_fills_the_memory_loses_only_their_own_oldest(gateway):
    keyed = KeyedGenerations(gateway, most_bytes=20 * ENTRY_BYTES)
    write(await start(keyed), "a", end=True)
    await keyed.cancel(KEY * 2, "ann")
    write(await start(keyed, caller="bob"), *"a" * 1000, end=True)
    await until(lambda: not gateway.running)
    assert await keyed.find(KEY, "bob") is None
    for number in range(100):
        await keyed.cancel(f"{number:016}", "bob")
    assert (await keyed.find(KEY, "ann")).status is Status.DONE
    assert (await start(keyed, KEY * 2)).status is Status.CANCELLED
    assert (await start(keyed, f"{99:016}", caller="bob")).status is Status.CANCELLED
    assert (await start(keyed, f"{0:016}", caller="bob")).status is Status.QUEUED
