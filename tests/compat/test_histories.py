"""What `/v1/responses` and `/v1/messages` make of a request."""

import asyncio
import json

import pytest
from msgspec.structs import replace

from tests.rigs.agent_model import agent_site
from tests.rigs.apis import sampled
from torchberry.api.events import Ended, FinishReason
from torchberry.api.limits import BODY_BYTES
from torchberry.api.requests import Message, ReasoningEffort, Role

pytestmark = pytest.mark.anyio

HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
TOOL = {"name": "f", "description": "Adds.", "strict": True}
SHARED = {"model": "m", "temperature": 0.5, "top_p": 0.9, "top_k": 4}
SHARED |= {"chat_template_kwargs": {"a": 1}}
CHAT = {
    **SHARED,
    "messages": [
        {"role": "system", "content": "Be brief.\n\nBe kind."},
        *HI,
        {
            "role": "assistant",
            "reasoning_content": "Hm.",
            "content": "Wait.",
            "tool_calls": [
                {"id": id, "function": {"name": "f", "arguments": '{"a":1}'}} for id in "xy"
            ],
        },
        {"role": "tool", "tool_call_id": "x", "content": "2"},
        {"role": "tool", "tool_call_id": "y", "content": "Error: no"},
        {"role": "user", "content": "And?"},
    ],
    "tools": [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "parallel_tool_calls": False,
    "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
    "reasoning_effort": "low",
    "max_tokens": 9,
}
RESPONSE = {
    **SHARED,
    "instructions": "Be brief.",
    "input": [
        {"role": "developer", "content": "Be kind."},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"id": "m", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        *(
            {"type": "function_call", "call_id": id, "name": "f", "arguments": '{"a":1}'}
            for id in "xy"
        ),
        {"type": "function_call_output", "call_id": "x", "output": "2"},
        {"type": "function_call_output", "call_id": "y", "output": "Error: no"},
        {"role": "user", "content": "And?"},
    ],
    "tools": [TOOL | {"type": "function", "parameters": SCHEMA}],
    "tool_choice": {"type": "function", "name": "f"},
    "parallel_tool_calls": False,
    "text": {"format": {"type": "json_schema", "name": "n", "schema": SCHEMA}},
    "reasoning": {"effort": "low", "summary": "auto"},
    "include": ["reasoning.encrypted_content"],
    "max_output_tokens": 9,
}
CACHED = {"cache_control": {"type": "ephemeral"}}
MESSAGE = {
    **SHARED,
    "system": [{"type": "text", "text": text, **CACHED} for text in ("Be brief.", "Be kind.")],
    "messages": [
        *HI,
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm.", "signature": "s"},
                {"type": "redacted_thinking", "data": "d"},
                {"type": "text", "text": "Wait."},
                *({"type": "tool_use", "id": id, "name": "f", "input": {"a": 1}} for id in "xy"),
            ],
        },
        {
            "role": "user",
            "content": [
                {
                    "type": "tool_result",
                    "tool_use_id": "x",
                    "content": [{"type": "text", "text": "2"}],
                },
                {"type": "tool_result", "tool_use_id": "y", "content": "no", "is_error": True},
                {"type": "text", "text": "And?"},
            ],
        },
    ],
    "tools": [TOOL | {"input_schema": SCHEMA} | CACHED],
    "tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": True},
    "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
    "thinking": {"type": "enabled", "budget_tokens": 1024},
    "max_tokens": 9,
}
BODIES = {"responses": RESPONSE, "messages": MESSAGE}


async def test_one_conversation_is_the_same_request_in_every_api(apis, gateway):
    for route, body in {"chat/completions": CHAT, **BODIES}.items():
        assert (await apis.post(route, **body)).json()["error"]["message"] == "It only listens."
    chat, response, message = gateway.requests
    assert response == chat
    assert message == replace(chat, controls=replace(chat.controls, clamp_max_tokens=True))


async def test_a_count_is_of_all_that_the_template_reads(apis, gateway):
    await apis.post("chat/completions", **CHAT)
    await apis.post("responses/input_tokens", **RESPONSE)
    await apis.post("messages/count_tokens", **MESSAGE)
    chat, *counts = gateway.requests
    for name in ("model", "messages", "tools", "reasoning_effort", "template_variables"):
        assert [getattr(count, name) for count in counts] == [getattr(chat, name)] * 2


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({}, ReasoningEffort.NONE),
        ({"thinking": {"type": "adaptive"}}, None),
        ({"thinking": {"type": "enabled", "budget_tokens": 4096}}, ReasoningEffort.MEDIUM),
        ({"thinking": {"type": "enabled", "budget_tokens": 16384}}, ReasoningEffort.HIGH),
        ({"output_config": {"effort": "max"}}, ReasoningEffort.HIGH),
        (
            {"thinking": {"type": "disabled"}, "output_config": {"effort": "max"}},
            ReasoningEffort.NONE,
        ),
    ],
)
async def test_anthropics_thinking_is_an_effort(apis, gateway, fields, effort):
    await apis.post("messages", messages=HI, **fields)
    assert gateway.requests[0].reasoning_effort is effort


@pytest.mark.parametrize(("prefill", "count"), [("1.", 2), ("", 1), ([], 1)])
async def test_a_last_assistants_message_is_a_prefill(apis, gateway, prefill, count):
    await apis.post("messages", messages=[*HI, {"role": "assistant", "content": prefill}])
    [chat] = gateway.requests
    assert (len(chat.messages), chat.continue_final_message) == (count, bool(prefill))


def referring_to(*ids):
    return [*HI, *({"type": "item_reference", "id": id} for id in ids), *HI]


async def test_a_reference_finds_only_its_callers_stored_output(apis, gateway):
    async def ids_of(**fields):
        reply = await apis.post("responses", {"Authorization": "ann"}, input="Hi", **fields)
        return [item["id"] for item in reply.json()["output"]]

    gateway.events = [sampled(1, "Yes", FinishReason.STOP, reasoning="Hm."), Ended()]
    stored, unstored = await ids_of(), await ids_of(store=False)
    await apis.post("responses", {"Authorization": "ann"}, input=referring_to(*stored))
    assert gateway.requests[-1].messages[1] == Message(Role.ASSISTANT, "Yes", reasoning="Hm.")
    for caller, ids in [("bob", stored), ("ann", unstored)]:
        reply = await apis.post("responses", {"Authorization": caller}, input=referring_to(*ids))
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, "input[1]")
        assert "`store: false`" in reply.text


async def test_references_cannot_multiply_a_request_past_its_limit(apis, gateway):
    gateway.events = [sampled(1, "a" * (BODY_BYTES // 8), FinishReason.STOP), Ended()]
    [item] = (await apis.post("responses", input="Hi")).json()["output"]
    reply = await apis.post("responses", input=referring_to(*[item["id"]] * 10_000))
    assert (reply.status_code, len(gateway.requests)) == (413, 1)


async def test_a_reply_that_its_user_stopped_can_be_referred_to():
    async with agent_site() as site:
        first = {"input": "One" + "\nmore" * 1000, "stream": True}
        async with site.http.stream("POST", "/v1/responses", json=first) as reply:
            line = await anext(each async for each in reply.aiter_lines() if "user: One" in each)
        second = {"input": referring_to(json.loads(line.removeprefix("data: "))["item_id"])}
        async with asyncio.timeout(30):  # until the server has seen the first client leave
            while (reply := await site.http.post("/v1/responses", json=second)).is_error:
                await asyncio.sleep(0.01)
    said = reply.json()["output"][1]["content"][0]["text"]
    assert said.startswith("user: Hi\nassistant: user: One\n") and said.count("more") < 1000


DOCUMENT = [{"role": "user", "content": [{"type": "document", "source": {}}]}]


@pytest.mark.parametrize(
    ("route", "fields", "name"),
    [
        ("responses", {"input": [], "instructions": None}, "input"),
        ("responses", {"input": "cut \ud83d"}, "input"),
        ("responses", {"input": DOCUMENT}, "input[0].content[0].type"),
        ("responses", {"input": [{"content": "Hi"}]}, "input[0].role"),
        ("responses", {"input": [{"type": "function_call_output"}]}, "input[0].call_id"),
        ("responses", {"input": [{"type": "web_search_call"}]}, "input[0].type"),
        ("responses", {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("responses", {"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ("responses", {"tool_choice": {"type": "function", "name": "g"}}, "tool_choice"),
        ("responses", {"max_output_tokens": 0}, "max_output_tokens"),
        ("responses", {"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ("responses", {"text": {"verbosity": "low"}}, "text.verbosity"),
        ("responses", {"reasoning": {"efort": "low"}}, "efort"),
        ("responses", {"include": ["message.output_text.logprobs"]}, "include"),
        ("messages", {"messages": [], "system": None}, "messages"),
        ("messages", {"messages": DOCUMENT}, "messages[0].content[0].type"),
        ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type"),
        ("messages", {"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ("messages", {"stop_sequences": [""]}, "stop_sequences"),
        ("messages", {"output_format": {"type": "json_object"}}, "output_format"),
    ],
)
async def test_a_refusal_names_the_field(apis, route, fields, name):
    reply = await apis.post(route, **BODIES[route] | fields)
    problem = reply.json()["error"]
    assert (reply.status_code, problem["type"]) == (400, "invalid_request_error")
    assert f"`{name}`" in problem["message"]


def places_in(value, place=()):
    yield place
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places_in(value[key], (*place, key))


def with_value(outer, place, value):
    if not place:
        return value
    changed = outer.copy()
    changed[place[0]] = with_value(outer[place[0]], place[1:], value)
    return changed


ODD = [
    None,
    True,
    0,
    -1,
    2**70,
    float("nan"),
    "",
    "\ud83d",
    "user",
    "text",
    [],
    [{}],
    {},
    {"\ud83d": 1},
]


@pytest.mark.parametrize("route", BODIES)
async def test_no_value_anywhere_is_a_fault_of_the_server(apis, gateway, route):
    gateway.events = [sampled(1, "a", FinishReason.STOP), Ended()]
    # The gateway looks a model up, which this one does not.
    for place in [each for each in places_in(BODIES[route]) if each not in [(), ("model",)]]:
        for value in ODD:
            reply = await apis.post(route, **with_value(BODIES[route], place, value))
            assert reply.status_code in (200, 400), (place, value)
