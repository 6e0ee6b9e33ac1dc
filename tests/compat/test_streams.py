"""What the apis send for a generation whose events are given."""

import asyncio
import json
import struct

import pytest
from grpc import StatusCode

from tests.rigs.apis import data_lines, sampled
from tests.rigs.scripted import scripted_site, until, write
from torchberry.api.errors import ErrorCode, Failure
from torchberry.api.events import CallPart, Ended, FinishReason, Sampled, Token
from torchberry.compat import endpoint

pytestmark = pytest.mark.anyio

HI = [{"role": "user", "content": "Hi"}]
STOP, LENGTH = FinishReason.STOP, FinishReason.LENGTH


def time_out(generation):
    generation.stop(FinishReason.TIMEOUT)


async def test_orca_sends_each_choice_whole_and_then_one_complete(apis, gateway):
    later = [sampled(20, "x", index=1), sampled(21, "y", index=1), sampled(22, "", STOP, 1)]
    gateway.events = [*later, sampled(10, "a"), sampled(11, "b", LENGTH), Ended()]
    *tokens, last = [each async for each in apis.orca(prompt="Hi", n=2)]
    assert [(t.event, t.index, t.token, t.text, t.finish_reason, t.seed) for t in tokens] == [
        (0, 0, [10], "a", "", 0),
        (0, 0, [11], "b", "length", 7),
        (0, 1, [20], "x", "", 0),
        (0, 1, [21], "y", "", 0),
        (0, 1, [22], "", "stop", 8),
    ]
    assert (last.event, last.text, last.prompt_tokens, last.completion_tokens) == (1, "", 3, 5)


@pytest.mark.parametrize(
    ("skip", "expected"), [(False, [("a", 0.5), ("", 0.75)]), (True, [("a", 0.5)])]
)
async def test_verbaflow_skips_the_end_token_if_asked(apis, gateway, skip, expected):
    gateway.events = [sampled(1, "a", logprob=-0.5), sampled(2, "", STOP, logprob=-0.25), Ended()]
    call = apis.verbaflow("Hi", skip_end_token_id=skip)
    assert [(each.token, each.score) async for each in call] == expected


async def test_a_completion_stream_has_the_whole_result_in_a_comment(apis, gateway):
    gateway.events = [sampled(1, "a\u2028😀"), sampled(2, "b", LENGTH), Ended()]
    options = {"include_usage": True}
    reply = await apis.post("completions", prompt="Hi", stream=True, stream_options=options)
    assert reply.headers["content-type"] == "text/event-stream" and reply.content.isascii()
    first, second, usage, done = data_lines(reply.text)
    assert (first["event"], first["text"], first["token"]) == ("token_sampled", "a\u2028😀", 1)
    assert [each["choices"][0]["finish_reason"] for each in (first, second)] == [None, "length"]
    assert "usage" not in second and (usage["choices"], done) == ([], "[DONE]")
    comment = json.loads(reply.text.split("\n\n")[2].removeprefix(":"))
    whole = (await apis.post("completions", prompt="Hi")).json()
    assert (comment["choices"], comment["usage"]) == (whole["choices"], usage["usage"])


async def test_text_offsets_count_characters_that_span_tokens(apis, gateway):
    pieces = [(b"\xc3", ""), (b"\xa9a", "éa"), (b"b", "b")]
    gateway.events = [
        Sampled(0, Token(id, data, -1.0), text, LENGTH if id == 2 else None)
        for id, (data, text) in enumerate(pieces)
    ] + [Ended()]
    whole = (await apis.post("completions", prompt="Hi", logprobs=0)).json()["choices"][0]
    assert whole["logprobs"]["text_offset"] == [0, 1, 2] and whole["text"][2] == "b"
    lines = data_lines((await apis.post("completions", prompt="Hi", logprobs=0, stream=True)).text)
    assert [line["choices"][0]["logprobs"]["text_offset"] for line in lines[:3]] == [[0], [1], [2]]


async def test_reasoning_and_calls_stay_out_of_the_content(apis, gateway):
    gateway.events = [
        sampled(1, "", reasoning="Hm."),
        sampled(2, "", calls=[CallPart(0, "f", "{")]),
        sampled(
            3, "", FinishReason.TOOL_CALLS, calls=[CallPart(0, None, "}"), CallPart(1, "g", "")]
        ),
        Ended(),
    ]
    message = (await apis.post("chat/completions", messages=HI)).json()["choices"][0]["message"]
    assert (message["content"], message["reasoning_content"]) == (None, "Hm.")
    f, g = {"name": "f", "arguments": "{}"}, {"name": "g", "arguments": ""}
    assert [call["function"] for call in message["tool_calls"]] == [f, g]

    *lines, _ = data_lines((await apis.post("chat/completions", messages=HI, stream=True)).text)
    role, thought, begun, rest, end = (line["choices"][0] for line in lines)
    assert (role["delta"]["role"], thought["delta"]) == ("assistant", {"reasoning_content": "Hm."})
    [opening], (more, other) = begun["delta"]["tool_calls"], rest["delta"]["tool_calls"]
    assert opening["function"] == {"name": "f", "arguments": "{"} and opening["id"] != other["id"]
    assert (more, other["index"]) == ({"index": 0, "function": {"arguments": "}"}}, 1)
    assert (end["delta"], end["finish_reason"]) == ({}, "tool_calls")


@pytest.mark.parametrize("stream", [False, True])
async def test_a_timeout_before_any_token_is_a_429_not_to_be_retried(apis, gateway, stream):
    gateway.events = [time_out]
    reply = await apis.post("chat/completions", messages=HI, stream=stream)
    assert (reply.status_code, reply.headers["x-should-retry"]) == (429, "false")
    assert await apis.orca(prompt="Hi").code() is StatusCode.DEADLINE_EXCEEDED


@pytest.mark.parametrize(
    ("end", "code"), [(time_out, "timeout"), (Failure(ErrorCode.UNAVAILABLE, "."), "unavailable")]
)
async def test_an_error_after_the_first_token_is_the_streams_last_event(apis, gateway, end, code):
    gateway.events = [sampled(1, "a"), end]
    reply = await apis.post("completions", prompt="Hi", stream=True)
    token, last = data_lines(reply.text)
    assert (reply.status_code, token["choices"][0]["finish_reason"]) == (200, None)
    assert last["error"]["code"] == code


async def test_usage_counts_cached_and_reasoning_tokens(apis, gateway):
    gateway.cached_tokens = 2
    thought = sampled(1, "", reasoning="Hm", is_reasoning=True)
    gateway.events = [thought, sampled(2, "a"), sampled(3, "", STOP), Ended()]
    assert (await apis.post("chat/completions", messages=HI)).json()["usage"] == {
        "prompt_tokens": 3,
        "completion_tokens": 3,
        "total_tokens": 6,
        "prompt_tokens_details": {"cached_tokens": 2},
        "completion_tokens_details": {"reasoning_tokens": 1},
    }


PING = b'event: ping\ndata: {"type":"ping"}\n\n'
STREAMS = [
    ("completions", {"prompt": "Hi"}, b"\n\n"),
    ("chat/completions", {"messages": HI}, b"\n\n"),
    ("responses", {"input": "Hi"}, b"\n\n"),
    ("messages", {"messages": HI}, PING),
]


@pytest.fixture
async def site(monkeypatch):
    monkeypatch.setattr(endpoint, "KEEP_ALIVE_SECONDS", 0.01)
    async with scripted_site() as site:
        yield site


@pytest.mark.parametrize(("route", "body", "sign"), STREAMS)
async def test_a_stream_that_waits_is_kept_alive_until_its_client_leaves(site, route, body, sign):
    async def read_until(ending):
        data = b""
        while not data.endswith(ending):
            data += await anext(chunks)
        return data

    async with site.http.stream("POST", f"/v1/{route}", json=body | {"stream": True}) as reply:
        chunks = reply.aiter_raw()
        assert reply.headers["content-type"] == "text/event-stream"
        assert (await read_until(sign * 3)).replace(sign, b"") == b""
        write(await site.gateway.next_running(), "word")
        while b"word" not in await read_until(sign * 3):
            pass
    await until(lambda: not site.gateway.running)
    assert not [task for task in asyncio.all_tasks() if "_keep_alive" in repr(task)]


@pytest.mark.parametrize(("route", "body", "_"), STREAMS)
async def test_a_refusal_after_a_long_wait_is_an_event_or_else_has_its_status(site, route, body, _):
    failure = Failure(ErrorCode.UNAVAILABLE, "No worker.")
    async with site.http.stream("POST", f"/v1/{route}", json=body | {"stream": True}) as reply:
        (await site.gateway.next_running()).apply(failure)
        await reply.aread()
    last = json.loads(reply.text.rpartition("data: ")[2])
    assert (reply.status_code, last["error"]["message"]) == (200, "No worker.")

    whole = asyncio.create_task(site.http.post(f"/v1/{route}", json=body))
    generation = await site.gateway.next_running()
    await asyncio.sleep(endpoint.KEEP_ALIVE_SECONDS * 3)
    generation.apply(failure)
    assert (await whole).status_code == 503


@pytest.mark.parametrize("stream", [False, True])
async def test_a_reply_that_is_written_in_pieces_is_whole(apis, gateway, stream):
    count, other = 2100, Token(9, "é".encode(), -2.0)
    gateway.events = [
        Sampled(index, Token(n, b"ab", -n, [other], struct.pack("2f", n, index)), "ab", reason)
        for index in range(2)
        for n, reason in enumerate([None] * (count - 1) + [FinishReason.LENGTH])
    ] + [Ended()]
    text = (await apis.post("completions", prompt="a", n=2, stream=stream)).text
    whole = json.loads(text.rpartition("\n\n: ")[2].partition("\n\n")[0])
    for index, choice in enumerate(whole["choices"]):
        assert choice["logits"] == [[n, index] for n in range(count)]
        assert choice["logprobs"] == {
            "tokens": ["ab"] * count,
            "token_logprobs": [-n for n in range(count)],
            "top_logprobs": [{"é": -2.0}] * count,
            "text_offset": [2 * n for n in range(count)],
        }
    assert len(whole["choices"]) == 2
