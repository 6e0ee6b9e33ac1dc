"""What holds on every transport, with generations that the tests write themselves."""

import asyncio
import contextlib
import email
import json
import socket
import threading

import pytest
from websockets.exceptions import ConnectionClosed

from tests.rigs.scripted import scripted_site, subscribe, until, write
from torchberry.api.errors import ErrorCode, Failure
from torchberry.graphql_server import over_http, over_websocket
from torchberry.graphql_server.schema import executable

pytestmark = pytest.mark.anyio

KEY = "0123456789abcdef"
STREAM = """subscription ($input: CompletionInput!) {
  completion(input: $input) { offset delta finishReason status }
}"""
ACCEPT = {"sse": "text/event-stream", "multipart": 'multipart/mixed;subscriptionSpec="1.0"'}
ORIGIN = "http://localhost:5173"
transports = pytest.mark.parametrize("transport", ["websocket", *ACCEPT])


@pytest.fixture
async def site():
    async with scripted_site(origins=[ORIGIN]) as site:
        yield site


async def results(site, transport, query, **variables):
    if transport == "websocket":
        async with site.socket() as connection:
            await subscribe(connection, query, **variables)
            while (message := json.loads(await connection.recv()))["type"] == "next":
                yield message["payload"]
            if message["type"] == "error":
                yield {"errors": message["payload"]}
        return
    body = json.dumps({"query": query, "variables": variables})
    headers = {"Accept": ACCEPT[transport], "Content-Type": "application/json"}
    async with site.http.stream("POST", "/graphql", content=body, headers=headers) as response:
        async for line in response.aiter_lines():
            if line.startswith(("data: {", '{"payload"')):
                result = json.loads(line.removeprefix("data: "))
                yield result.get("payload", result)


async def collect(stream):
    return [result async for result in stream]


def fold(results):
    text = b""
    for result in results:
        (chunk,) = result["data"].values()
        text = text[: 2 * chunk["offset"]] + chunk["delta"].encode("utf-16-le")
    return text.decode("utf-16-le")


def code_of(result):
    return result["errors"][0]["extensions"]["code"]


@transports
async def test_leaving_cancels_a_generation_without_a_key(site, transport):
    async with contextlib.aclosing(
        results(site, transport, STREAM, input={"prompt": "a"})
    ) as first:
        assert (await anext(first))["data"]["completion"]["status"] == "QUEUED"
        assert site.gateway.running
    await until(lambda: not site.gateway.running)


@transports
async def test_with_a_key_a_resend_and_a_second_tab_read_the_one_generation(site, transport):
    input = {"prompt": "a", "key": KEY}
    async with contextlib.aclosing(results(site, transport, STREAM, input=input)) as first:
        await anext(first)
        write(site.gateway.running[0], "🍓", "\n\ndata: --graphql\r\n")
    attach = "subscription ($key: ID!) { generation(key: $key) { offset delta finishReason } }"
    readers = [results(site, transport, STREAM, input=input)]
    readers.append(results(site, transport, attach, key=KEY))
    beginnings = [await anext(reader) for reader in readers]
    write(site.gateway.running[0], "é", end=True)
    for beginning, reader in zip(beginnings, readers, strict=True):
        assert fold([beginning, *await collect(reader)]) == "🍓\n\ndata: --graphql\r\né"
    assert len(site.gateway.started) == 1


@transports
@pytest.mark.parametrize(
    ("query", "variables", "code"),
    [
        ("subscription {", {}, "BAD_USER_INPUT"),
        ('subscription { generation(key: "\ud83c") { delta } }', {}, "BAD_USER_INPUT"),
        (STREAM, {"input": {"prompt": 1}}, "BAD_USER_INPUT"),
        (STREAM, {"input": {"prompt": "\ud83c", "key": KEY}}, "BAD_USER_INPUT"),
        (STREAM, {"input": {"\ud83c": 1}}, "BAD_USER_INPUT"),
        (STREAM + " query Other { __typename }", {}, "BAD_USER_INPUT"),
        (
            'subscription ($key: ID = "a") { generation(key: $key) { delta } }',
            {"key": None},
            "BAD_USER_INPUT",
        ),
        ('subscription { generation(key: "a") { delta } }', {}, "GENERATION_NOT_FOUND"),
    ],
    ids=lambda value: ascii(value)[-30:],
)
async def test_every_refusal_has_its_code(site, transport, query, variables, code):
    (result,) = await collect(results(site, transport, query, **variables))
    assert code_of(result) == code


@transports
async def test_a_fault_of_ours_shows_and_logs_nothing_of_the_prompt(site, transport, caplog):
    def broken(request, caller):
        raise ValueError(request.prompt)

    site.gateway.generate = broken
    for key in (None, KEY):
        input = {"prompt": "xyzzy", "key": key}
        (result,) = await collect(results(site, transport, STREAM, input=input))
        assert code_of(result) == "INTERNAL"
        assert "xyzzy" not in str(result) + caplog.text
    assert "ValueError" in caplog.text


async def test_refusals_that_never_reach_the_gateway_are_noted_once(site):
    await site.http.post("/graphql", json=[])
    await site.post("{ nothing }")
    await collect(results(site, "sse", 'subscription { generation(key: "a") { delta } }'))
    for prompt in "ab":
        input = {"prompt": prompt, "key": KEY}
        async with contextlib.aclosing(results(site, "websocket", STREAM, input=input)) as stream:
            await anext(stream)
    assert site.gateway.refusals == [
        *["BAD_USER_INPUT"] * 2,
        "GENERATION_NOT_FOUND",
        "KEY_CONFLICT",
    ]


async def test_a_failed_generation_tells_why_by_its_key(site):
    reader = asyncio.create_task(
        collect(results(site, "sse", STREAM, input={"prompt": "a", "key": KEY}))
    )
    generation = await site.gateway.next_running()
    write(generation, "a")
    generation.apply(Failure(ErrorCode.UNAVAILABLE, "Lower `max_tokens`."))
    assert code_of((await reader)[-1]) == "UNAVAILABLE"
    query = f'{{ generation(key: "{KEY}") {{ status error {{ code message }} }} }}'
    assert (await site.post(query)).json()["data"]["generation"] == {
        "status": "FAILED",
        "error": {"code": "UNAVAILABLE", "message": "Lower `maxTokens`."},
    }


async def test_a_reader_that_stalls_holds_up_no_other_and_gets_merged_chunks(site):
    input, pieces = {"prompt": "a", "key": KEY}, [f"{n:>50000}" for n in range(400)]
    narrow = socket.create_connection(("127.0.0.1", site.port))
    options = {"sock": narrow, "max_queue": 1, "max_size": None, "compression": None}
    async with site.socket(**options) as stalled:
        await subscribe(stalled, STREAM, input=input)
        generation = await site.gateway.next_running()
        quick = results(site, "sse", STREAM, input=input)
        await anext(quick)
        for piece in pieces:
            write(generation, piece, end=piece is pieces[-1])
            assert (await anext(quick))["data"]["completion"]["delta"] == piece
        await quick.aclose()
        merged = []
        while (message := json.loads(await stalled.recv()))["type"] == "next":
            merged.append(message["payload"])
    assert fold(merged) == "".join(pieces)
    assert len(merged) < len(pieces)


async def test_multipart_is_well_formed_mime_with_heartbeats(site, monkeypatch):
    monkeypatch.setattr(over_http, "HEARTBEAT_SECONDS", 0.01)
    posting = asyncio.create_task(
        site.post(STREAM, {"input": {"prompt": "a"}}, accept=ACCEPT["multipart"])
    )
    generation = await site.gateway.next_running()
    await asyncio.sleep(0.1)
    write(generation, "a", end=True)
    response = await posting
    head = f"Content-Type: {response.headers['content-type']}\r\n\r\n"
    message = email.message_from_string(head + response.text)
    parts = [json.loads(part.get_payload()) for part in message.get_payload()]
    assert not message.defects
    assert parts[:2] == [{}, {}]
    assert fold(part["payload"] for part in parts if part) == "a"


async def test_a_query_comes_as_a_stream_only_to_a_client_that_takes_no_json(site):
    both = await site.post("{ __typename }", accept="text/event-stream, application/json")
    assert both.json() == {"data": {"__typename": "Query"}}
    assert await collect(results(site, "sse", "{ __typename }")) == [both.json()]


@pytest.mark.parametrize(
    ("query", "refusal"),
    [
        ("{ health { ready } }", None),
        (
            f'{{ generation(key: "a") {{ choices {{ tokens {"{ alternatives " * 17} {{ text }}'
            + "}" * 20,
            "21 levels",
        ),
        (
            "{ ...F0 }"
            + "".join(f"fragment F{n} on Query {{ ...F{n + 1} ...F{n + 1} }}" for n in range(40))
            + "fragment F40 on Query { a: __typename }",
            "aliases",
        ),
        (
            "query ($a: [Int!]!) { completion(input: {stopTokens: [" + "$a " * 17 + "]}) {key} }",
            "17 uses",
        ),
        ("{" + "__typename " * 10_000 + "}", "10000 tokens"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_documents_are_held_to_the_stated_limits(site, query, refusal):
    result = (await site.post(query)).json()
    assert refusal in result["errors"][0]["message"] if refusal else "errors" not in result


async def test_large_variables_are_coerced_off_the_event_loop(site, monkeypatch):
    threads, inputs = set(), executable.type_map["LogitBiasInput"]
    build = inputs.out_type
    monkeypatch.setattr(
        inputs, "out_type", lambda fields: threads.add(threading.get_ident()) or build(fields)
    )
    input = {"prompt": "a", "logitBias": [{"tokenId": n, "bias": 1} for n in range(1000)]}
    async with contextlib.aclosing(results(site, "sse", STREAM, input=input)) as stream:
        assert "errors" not in await anext(stream)
    assert len(threads) == 1 and threading.get_ident() not in threads


async def test_a_socket_runs_a_hundred_operations_and_takes_more_as_they_end(site):
    async with site.socket() as connection:
        for id in range(101):
            await subscribe(connection, STREAM, str(id), input={"prompt": "a"})
        while (message := json.loads(await connection.recv()))["type"] != "error":
            pass
        assert (message["id"], message["payload"][0]["extensions"]["code"]) == ("100", "OVERLOADED")
        await until(lambda: len(site.gateway.running) == 100)
        await connection.send(json.dumps({"type": "complete", "id": "0"}))
        await subscribe(connection, STREAM, "0", input={"prompt": "a"})
        await until(lambda: (len(site.gateway.started), len(site.gateway.running)) == (101, 100))


INIT = '{"type": "connection_init"}'
SUBSCRIBE = json.dumps(
    {"type": "subscribe", "id": "1"}
    | {"payload": {"query": STREAM, "variables": {"input": {"prompt": "a"}}}}
)


@pytest.mark.parametrize(
    ("messages", "code"),
    [
        ([SUBSCRIBE], 4401),
        ([INIT, INIT], 4429),
        ([INIT, SUBSCRIBE, SUBSCRIBE], 4409),
        (['{"type": "connection_init", "payload": []}'], 4400),
        ([INIT, json.dumps({"type": "\ud83cé" * 200})], 4400),
        ([INIT, '{"type": "subscribe", "payload": {"query": "{a}"}}'], 4400),
        ([INIT, '{"type": "subscribe", "id": 1, "payload": {"query": "{a}"}}'], 4400),
        ([INIT, '{"type": "subscribe", "id": "1", "payload": {"query": 1}}'], 4400),
        ([INIT, " " * (5 << 20)], 1009),
        ([], 4408),
    ],
    ids=lambda value: ascii(value)[-30:],
)
async def test_a_breach_of_the_protocol_closes_with_its_code(site, messages, code, monkeypatch):
    if not messages:
        monkeypatch.setattr(over_websocket, "INIT_SECONDS", 0.01)
    async with site.socket(init=False) as connection:
        with pytest.raises(ConnectionClosed) as closed:
            for message in messages:
                await connection.send(message)
            while True:
                await connection.recv()
    assert closed.value.rcvd.code == code


@pytest.mark.parametrize("accept", ["application/json", *ACCEPT.values()])
async def test_http_needs_a_credential_for_everything_but_health(site, accept):
    site.gateway.callers = {"Bearer a": "ann"}
    for query in ("{ models { name } }", "{ health { ready } }", "{ __typename }", STREAM):
        response = await site.post(query, accept=accept, origin=ORIGIN, authorization="Bearer b")
        assert (response.status_code, code_of(response.json())) == (401, "UNAUTHENTICATED")
        assert response.headers["access-control-allow-origin"] == ORIGIN
    assert (await site.post("{ __typename }", authorization="Bearer a")).status_code == 200
    assert (await site.http.get("/health")).status_code == 200


@pytest.mark.parametrize(
    ("payload", "header"),
    [
        ({"authorization": "Bearer a"}, "Bearer b"),
        ({"Authorization": "Bearer a"}, None),
        ({"headers": {"Authorization": "Bearer a"}}, None),
        ({"authorization": None, "headers": 1}, "Bearer a"),
    ],
)
async def test_a_socket_signs_in_and_each_operation_checks_again(site, payload, header):
    site.gateway.callers = {"Bearer a": "ann"}
    headers = {"Authorization": header} if header else {}
    async with site.socket(payload, additional_headers=headers) as connection:
        await subscribe(connection, "{ models { name } }")
        assert json.loads(await connection.recv())["payload"] == {"data": {"models": []}}
        await connection.recv()
        site.gateway.callers = {}
        await subscribe(connection, "{ models { name } }")
        assert "UNAUTHENTICATED" in await connection.recv()
    with pytest.raises(ConnectionClosed, match=r"4403.*UNAUTHENTICATED"):
        async with site.socket(payload, additional_headers=headers):
            pass


async def test_one_callers_key_is_nothing_to_another(site):
    site.gateway.callers = {"a": "ann", "b": "bob"}
    async with site.socket({"authorization": "a"}) as connection:
        await subscribe(connection, STREAM, input={"prompt": "a", "key": KEY})
        await site.gateway.next_running()
        cancel = f'mutation {{ cancelGeneration(key: "{KEY}") {{ status }} }}'
        answers = [(await site.post(cancel, authorization=who)).json()["data"] for who in "ba"]
    assert [each["cancelGeneration"] for each in answers] == [None, {"status": "CANCELLED"}]


@pytest.mark.parametrize("accept", ACCEPT.values())
async def test_streams_let_in_the_allowed_origin_alone(site, accept):
    allowed = await site.post("{ __typename }", accept=accept, origin=ORIGIN)
    assert allowed.headers["access-control-allow-origin"] == ORIGIN
    other = await site.post("{ __typename }", accept=accept, origin="https://other.example")
    assert other.status_code == 403


async def test_refusals_on_other_routes_read_as_openai_errors(site):
    async def unannounced():
        yield b" " * (5 << 20)

    for status, path, options in [
        (403, "/v1/tokenize", {"headers": {"Origin": "https://other.example"}}),
        (400, "/v1/tokenize", {"headers": {"Host": "other.example"}}),
        (413, "/v1/tokenize", {"content": b" " * (5 << 20)}),
        (413, "/v1/tokenize", {"content": unannounced()}),
        (404, "/v2/nothing", {}),
    ]:
        response = await site.http.post(path, **options)
        assert response.status_code == status
        told = response.json()
        assert told["error"]["message"]
        assert status == 413 or told["error"]["message"] == told["errors"][0]["message"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "llm.example", "origin": "https://llm.example"}, 200),
        ({"host": "llm.example:443", "origin": "https://llm.example"}, 200),
        ({"x-forwarded-host": "llm.example", "origin": "https://llm.example"}, 200),
        ({"host": "llm.example", "origin": "https://other.example"}, 403),
        ({"host": "llm.example", "origin": "https://llm.example:8443"}, 403),
    ],
)
async def test_behind_a_proxy_the_own_origin_may_be_https(headers, status):
    async with scripted_site(host=None) as site:
        assert (await site.post("{ __typename }", **headers)).status_code == status
