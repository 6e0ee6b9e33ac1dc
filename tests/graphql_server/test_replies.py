"""Large replies, and what a caller's unread ones may hold."""

import asyncio
import base64
import contextlib
import dataclasses
import json
import random

import pytest
from graphql import build_schema
from websockets.exceptions import ConnectionClosed

from tests.rigs.scripted import scripted_site, subscribe, until
from torchberry.api.events import Accepted, Ended, FinishReason, Sampled, Started, Token
from torchberry.gateway import shares
from torchberry.graphql_server import over_http, replies

pytestmark = pytest.mark.anyio

KEY = "0123456789abcdef"
ANN, BOB = {"authorization": "a"}, {"authorization": "b"}
ROWS = [random.Random(seed).randbytes(200_000) for seed in range(60)]
SPELLED = [base64.b64encode(row).decode() for row in ROWS]
"""16 MB, far more than sockets buffer."""
START = f'{{ completion(input: {{prompt: "a", key: "{KEY}", logits: true}}) {{ status }} }}'
ACCEPT = ["application/json", "text/event-stream", 'multipart/mixed;subscriptionSpec="1.0"']


def logits_under(aliases):
    fields = " ".join(f"a{number}: logits" for number in range(aliases))
    return f'{{ generation(key: "{KEY}") {{ choices {{ tokens {{ {fields} }} }} }} }}'


@pytest.fixture
async def site():
    """Ann has a finished generation with logits."""
    async with scripted_site() as site:
        site.gateway.callers = {"a": "jwt:ann", "b": "jwt:bob"}
        site.ann = site.gateway.shares.of("jwt:ann")
        asking = asyncio.create_task(site.post(START, **ANN))
        generation = await site.gateway.next_running()
        tokens = [Sampled(0, Token(1, b"a", logits=row), "a") for row in ROWS]
        tokens[-1] = Sampled(0, tokens[-1].token, "a", FinishReason.LENGTH)
        for event in (Accepted(1), Started(0), *tokens, Ended()):
            generation.apply(event)
        await asking
        yield site
        await until(lambda: site.ann.operations == site.ann.sockets == 0)
        assert (site.ann.kept_bytes, site.ann.reply_bytes) == (0, 0)


async def result_of(site, transport, query):
    if transport == "websocket":
        async with site.socket(ANN, max_size=None) as connection:
            await subscribe(connection, query)
            return json.loads(await connection.recv())["payload"]
    lines = (await site.post(query, accept=transport, **ANN)).text.splitlines()
    [line] = [line for line in lines if line.startswith(('{"', "data: {"))]
    result = json.loads(line.removeprefix("data: "))
    return result.get("payload", result)


def rows_of(result):
    return [token["a0"] for token in result["data"]["generation"]["choices"][0]["tokens"]]


@pytest.mark.parametrize("transport", ["websocket", *ACCEPT])
async def test_a_large_reply_comes_whole_and_aliases_count_toward_its_bound(
    site, transport, monkeypatch
):
    monkeypatch.setattr(over_http, "HEARTBEAT_SECONDS", 0.001)
    monkeypatch.setattr(replies, "REPLY_BYTES", 20 << 20)
    assert rows_of(await result_of(site, transport, logits_under(1))) == SPELLED
    [error] = (await result_of(site, transport, logits_under(10)))["errors"]
    assert (error["extensions"]["code"], "alias" in error["message"]) == ("BAD_USER_INPUT", True)


async def test_the_bound_holds_for_any_schema(monkeypatch):
    monkeypatch.setattr(replies, "REPLY_BYTES", 1 << 20)
    schema = build_schema("type Query { page: String }")
    schema.query_type.fields["page"].resolve = lambda *_: "x" * 600_000
    async with scripted_site(app_schema=lambda: schema) as site:
        queries = "{ page }", "{ page again: page }"
        one, two = [await site.http.post("/app/graphql", json={"query": q}) for q in queries]
    assert (one.json()["data"]["page"], two.json()["data"]) == ("x" * 600_000, None)


async def test_a_long_alias_is_refused(site):
    [error] = (await site.post(f"{{ {'a' * 257}: __typename }}", **ANN)).json()["errors"]
    assert "256 characters" in error["message"]


async def test_unread_replies_limit_their_caller_alone_until_they_are_read(site):
    site.ann.bounds = dataclasses.replace(site.ann.bounds, reply_bytes=20 << 20)
    body = {"query": logits_under(1)}
    async with site.http.stream("POST", "/graphql", json=body, headers=ANN) as unread:
        [error] = (await site.post(logits_under(1), **ANN)).json()["errors"]
        assert error["extensions"]["code"] == "RATE_LIMITED"
        assert "errors" not in (await site.post("{ __typename }", **BOB)).json()
        assert rows_of(json.loads(await unread.aread())) == SPELLED
    assert rows_of((await site.post(logits_under(1), **ANN)).json()) == SPELLED


async def test_a_finished_generation_counts_while_its_subscriber_does_not_read(site):
    attach = {"query": f'subscription {{ generation(key: "{KEY}") {{ tokens {{ logits }} }} }}'}
    headers = ANN | {"accept": "text/event-stream"}
    async with site.http.stream("POST", "/graphql", json=attach, headers=headers):
        await until(lambda: site.ann.pins)
        [error] = (await site.post(START.replace(KEY, KEY[::-1]), **ANN)).json()["errors"]
        assert error["extensions"]["code"] == "RATE_LIMITED"


async def test_a_message_that_is_cancelled_halfway_is_finished_before_the_next(site):
    async with site.socket(ANN, max_size=None) as connection:
        connection.transport.pause_reading()
        await subscribe(connection, logits_under(1))
        await until(lambda: site.server.has_unsent_output and site.ann.reply_bytes > 16e6)
        await connection.send(json.dumps({"type": "complete", "id": "1"}))
        await subscribe(connection, "{ __typename }", "2")
        await until(lambda: site.ann.operations == 2)
        connection.transport.resume_reading()
        first, second = [json.loads(await connection.recv()) for _ in range(2)]
    assert (rows_of(first["payload"]), second["id"]) == (SPELLED, "2")


async def test_a_browser_has_so_many_operations_and_sockets(site):
    stream = 'subscription { completion(input: {prompt: "a"}) { delta } }'
    async with contextlib.AsyncExitStack() as stack:
        most = shares.BROWSER_BOUNDS
        sockets = [await stack.enter_async_context(site.socket(ANN)) for _ in range(most.sockets)]
        with pytest.raises(ConnectionClosed, match=r"1013.*RATE_LIMITED"):
            await stack.enter_async_context(site.socket(ANN))
        for number in range(most.operations):
            await subscribe(sockets[number % 2], stream, str(number))
        await until(lambda: site.ann.operations == most.operations)
        await subscribe(sockets[2], stream)
        assert "RATE_LIMITED" in await sockets[2].recv()
        for path in ("/graphql", "/v1/completions"):
            assert (await site.http.post(path, json={}, headers=ANN)).status_code == 429
        assert (await site.post("{ __typename }", **BOB)).status_code == 200
