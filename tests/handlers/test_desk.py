import msgspec

from api import exchange
from api.errors import ErrorCode
from api.events import Decoded
from api.exchange import Call, Want, Work
from handlers.desk import Desk
from tests.rigs.exchange import CountingEngine, request_for

REQUEST = msgspec.Raw(exchange.encode(request_for(0, 10)))


def call_with(number, *requests):
    new = [Work(id, 0, request, [[]]) for id, request in enumerate(requests)]
    return Call("gateway", number, new, [Want(work.id, 0, None, 0) for work in new])


def test_a_reply_is_bounded_and_shared_fairly():
    engine = CountingEngine(room=9)
    desk = Desk(engine)
    desk.answer(call_with(1, REQUEST, REQUEST, REQUEST))
    for emit, count in zip(engine.jobs, (100, 100, 1), strict=True):
        for _ in range(count):
            emit(Decoded("x" * 100_000))
    reply = desk.answer(Call("gateway", 2, [], [Want(id, 0, desk.name, 2) for id in range(3)]))
    assert [len(news.events) for news in reply.news] == [10, 9, 1]
    assert len(exchange.encode(reply)) <= 2 << 20


def test_an_overtaken_call_neither_drops_nor_starts_work():
    engine = CountingEngine(room=9)
    desk = Desk(engine)
    desk.answer(call_with(5, REQUEST))
    late = desk.answer(Call("gateway", 4, [Work(7, 0, REQUEST, [[]])], [Want(7, 0, None, 0)]))
    assert (len(engine.jobs), late.gone) == (1, [(7, 0)])


def test_a_request_that_cannot_be_read_fails_alone():
    engine = CountingEngine(room=9)
    unknown = msgspec.Raw(exchange.encode({"type": "FromTheFuture"}))
    reply = Desk(engine).answer(call_with(1, unknown, REQUEST))
    assert exchange.decode_event(reply.news[0].events[0]).code == ErrorCode.INTERNAL
    assert len(engine.jobs) == 1
