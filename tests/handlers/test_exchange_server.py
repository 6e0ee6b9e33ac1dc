import math
from types import SimpleNamespace

import msgspec
import pytest

from tests.rigs.exchange import CountingEngine, request_for
from torchberry.api import exchange
from torchberry.api.errors import ErrorCode
from torchberry.api.events import Decoded
from torchberry.api.exchange import Ack, Call, Submit
from torchberry.handlers.exchange_server import ExchangeServer

REQUEST = msgspec.Raw(exchange.encode(request_for(0, 10)))


def call_with(number, *requests, version=exchange.VERSION):
    new = [Submit(id, 0, request, [[]]) for id, request in enumerate(requests)]
    return Call("gateway", number, new, [Ack(work.id, 0, None, 0) for work in new], version)


def test_a_reply_is_bounded_and_shared_fairly():
    engine = CountingEngine(room=9)
    exchange_server = ExchangeServer(engine)
    exchange_server.answer(call_with(1, REQUEST, REQUEST, REQUEST))
    for emit, count in zip(engine.jobs, (100, 100, 1), strict=True):
        for _ in range(count):
            emit(Decoded("x" * 100_000))
    reply = exchange_server.answer(
        Call("gateway", 2, [], [Ack(id, 0, exchange_server.name, 2) for id in range(3)])
    )
    assert [len(news.events) for news in reply.news] == [10, 9, 1]
    assert len(exchange.encode(reply)) <= 2 << 20


@pytest.mark.parametrize(("seconds_left", "events"), [(0.015, 5), (0.5, 1), (math.inf, 1)])
def test_a_call_with_news_waits_only_for_an_engine_that_is_about_to_finish(seconds_left, events):
    engine, clock = CountingEngine(room=9), SimpleNamespace(now=0.0)
    exchange_server = ExchangeServer(engine, lambda: clock.now)
    exchange_server.answer(call_with(1, msgspec.Raw(exchange.encode(request_for(0, 4)))))
    engine.step()

    def wait(_seconds):
        clock.now += 0.003
        engine.step()
        engine.seconds_left = engine.seconds_left - 0.003 if engine.jobs else math.inf
        return True

    engine.news, engine.seconds_left = SimpleNamespace(clear=lambda: None, wait=wait), seconds_left
    reply = exchange_server.answer(Call("gateway", 2, [], [Ack(0, 0, exchange_server.name, 2)]))
    assert len(reply.news[0].events) == events
    assert reply.seconds_left == engine.seconds_left


def test_a_call_with_new_work_hardly_keeps_the_rest_of_its_burst_waiting():
    engine, waits = CountingEngine(room=9), []
    engine.submit = lambda *_: lambda: None
    engine.news = SimpleNamespace(clear=lambda: None, wait=waits.append)
    exchange_server = ExchangeServer(engine, lambda: 0.0)
    exchange_server.answer(call_with(1, REQUEST))
    exchange_server.answer(Call("gateway", 2, [], [Ack(0, 0, exchange_server.name, 0)]))
    assert waits == [0.001, 0.02]


def test_an_overtaken_call_neither_drops_nor_starts_work():
    engine = CountingEngine(room=9)
    exchange_server = ExchangeServer(engine)
    exchange_server.answer(call_with(5, REQUEST))
    late = exchange_server.answer(
        Call("gateway", 4, [Submit(7, 0, REQUEST, [[]])], [Ack(7, 0, None, 0)])
    )
    assert (len(engine.jobs), late.gone) == (1, [(7, 0)])


def test_a_request_that_cannot_be_read_fails_alone():
    engine = CountingEngine(room=9)
    unknown = msgspec.Raw(exchange.encode({"type": "FromTheFuture"}))
    reply = ExchangeServer(engine).answer(call_with(1, unknown, REQUEST))
    assert exchange.decode_event(reply.news[0].events[0]).code == ErrorCode.INTERNAL
    assert len(engine.jobs) == 1


@pytest.mark.parametrize("version", [1, exchange.VERSION + 1])
def test_work_from_a_gateway_of_another_version_fails_and_says_so(version):
    engine = CountingEngine(room=9)
    [news] = ExchangeServer(engine).answer(call_with(1, REQUEST, version=version)).news
    [failure] = map(exchange.decode_event, news.events)
    assert f"gateway speaks version {version} " in failure.message and not engine.jobs
