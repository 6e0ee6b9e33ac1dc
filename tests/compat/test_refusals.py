"""Bad input gets the protocol's own error, which names the field as its client spells it."""

import json
import re

import pytest
from google.protobuf.json_format import ParseDict
from grpc import StatusCode
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.rigs.scripted import scripted_site
from torchberry.api.errors import ErrorCode, error, overloaded
from torchberry.api.stubs.vertex_pb2 import ComputeTokensRequest, CountTokensRequest
from torchberry.compat.chat_request import ChatBody
from torchberry.compat.completion_request import CompletionBody
from torchberry.compat.reading import MAX_OBJECTS

pytestmark = pytest.mark.anyio

HI = [{"role": "user", "content": "Hi"}]
NAMED = {"type": "function", "function": {"name": "f"}}
AUDIO = {"type": "input_audio", "input_audio": {"data": ""}}
NAN = float("nan")


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"temperature": -1}, "temperature"),
        ({"top_p": NAN}, "top_p"),
        ({"timeout_microseconds": -1}, "timeout_microseconds"),
        ({"num_beams": 32}, "num_beams"),
        ({"num_beams": 2, "beam_search_type": 9}, "beam_search_type"),
        ({"num_beams": 2, "include_output_logits": True}, "include_output_logits"),
        ({"num_beams": 2, "forced_output_tokens": [1]}, "num_beams"),
        (
            {"num_beams": 2, "beam_compat_no_post_normalization": True},
            "beam_compat_no_post_normalization",
        ),
        ({"length_penalty": 2}, "length_penalty"),
        ({"early_stopping": True}, "early_stopping"),
        ({"eos_token": [1] * 2000}, "eos_token"),
        ({"stop_tokens": [{}]}, "stop_tokens"),
        ({"tokens": [1]}, "prompt"),
        ({"token_index_to_replace": [0]}, "embedding_to_replace"),
        ({"embedding_to_replace": [0]}, "embedding_to_replace"),
        ({"token_index_to_replace": [0, 1], "embedding_to_replace": [0]}, "embedding_to_replace"),
        ({"soft_prompts": [{"token_index_end": 1}]}, "soft_prompts"),
        ({"response_format": {"type": "regex"}}, "response_format"),
        ({"response_format": {"schema": "{}"}}, "response_format"),
    ],
)
async def test_friendlis_fields_are_named_over_grpc_and_http(apis, fields, name):
    call = apis.orca(prompt="Hi", **fields)
    assert await call.code() is StatusCode.INVALID_ARGUMENT
    assert f"`{name}`" in await call.details()
    reply = await apis.post("completions", prompt="Hi", **fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, name)


@pytest.mark.parametrize(
    ("route", "body", "name"),
    [
        ("completions", {}, "prompt"),
        ("completions", {"prompt": ["a", 1]}, "prompt"),
        ("completions", {"prompt": "cut \ud83d"}, "prompt"),
        ("completions", {"prompt": "a", "logprobs": 21}, "logprobs"),
        ("completions", {"prompt": "a", "max_tokens": 0}, "max_tokens"),
        ("completions", {"prompt": ["a"] * 9, "n": 128}, "n"),
        ("completions", {"prompt": "a", "suffix": "z"}, "suffix"),
        ("completions", {"prompt": "a", "best_of": 2}, "best_of"),
        ("completions", {"prompt": "a", "max_tokens": "many"}, "max_tokens"),
        ("completions", {"prompt": "a", "logit_bias": {"the": 1}}, "logit_bias"),
        ("completions", {"prompt": "a", "logit_bias": {"1": "much"}}, "logit_bias"),
        ("completions", {"tokens": [2**70]}, "tokens[0]"),
        ("chat/completions", {}, "messages"),
        ("chat/completions", {"messages": [{"content": "Hi"}]}, "messages[0].role"),
        ("chat/completions", {"messages": [{"role": "robot"}]}, "messages[0].role"),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": [AUDIO]}]},
            "messages[0].content[0].type",
        ),
        ("chat/completions", {"messages": HI, "max_completion_tokens": 0}, "max_completion_tokens"),
        ("chat/completions", {"messages": HI, "tool_choice": NAMED}, "tool_choice"),
        ("chat/completions", {"messages": HI, "tools": [{**NAMED, "type": "x"}]}, "tools[0].type"),
        ("chat/completions", {"messages": HI, "functions": [{"name": "f"}]}, "functions"),
        ("tokenize", {}, "prompt"),
        ("tokenize", {"prompt": "\ud83d"}, "prompt"),
        ("detokenize", {"tokens": "abc"}, "tokens"),
    ],
)
async def test_http_names_the_field(apis, route, body, name):
    reply = await apis.post(route, **body)
    problem = reply.json()["error"]
    assert (reply.status_code, problem["type"]) == (400, "invalid_request_error")
    assert problem["param"] == name and f"`{name}`" in problem["message"]


@pytest.mark.parametrize(
    ("parameters", "name"),
    [
        ({"max_len": -1}, "max_len"),
        ({"min_len": -1}, "min_len"),
        ({"temperature": -1}, "temperature"),
        ({"stop_sequences": [{}]}, "stop_sequences"),
    ],
)
async def test_verbaflow_names_the_field(apis, parameters, name):
    call = apis.verbaflow("Hi", **parameters)
    assert await call.code() is StatusCode.INVALID_ARGUMENT
    assert f"`{name}`" in await call.details()


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({}, "contents"),
        ({"instances": ["a", {"prompt": 5}]}, "instances[1]"),
        ({"contents": [{"parts": [{}]}]}, "contents[0]"),
        ({"system_instruction": {"parts": [{}]}}, "system_instruction"),
    ],
)
async def test_vertex_names_the_field(apis, fields, name):
    call = apis.vertex.CountTokens(ParseDict(fields, CountTokensRequest()))
    assert await call.code() is StatusCode.INVALID_ARGUMENT
    assert f"`{name}`" in await call.details()


@pytest.mark.parametrize("data", [b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 100_000, b"9" * 5000])
async def test_a_body_that_is_no_json_object_is_refused(apis, data):
    headers = {"Content-Type": "application/json"}
    reply = await apis.http.post("/v1/completions", content=data, headers=headers)
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "bad_user_input")


async def test_a_body_saved_with_a_byte_order_mark_is_read(apis, gateway):
    headers = {"Content-Type": "Application/JSON; charset=utf-8"}
    data = '{"prompt": "é"}\r\n'.encode("utf-8-sig")
    await apis.http.post("/v1/completions", content=data, headers=headers)
    assert gateway.requests[0].prompt == "é"


async def test_bytes_that_are_no_message_are_refused(apis):
    call = apis.channel.unary_stream("/api.LanguageModel/GenerateTokens")(b"\x0a\x01\xff")
    assert await call.code() is StatusCode.INVALID_ARGUMENT


async def test_a_request_of_very_many_objects_is_refused_before_it_is_translated(apis, gateway):
    many = [{}] * MAX_OBJECTS
    assert (await apis.post("completions", prompt="Hi", stop_tokens=many)).status_code == 413
    nested = {"instances": [{"prompt": "Hi", "other": {"list": many}}]}
    for call in (
        apis.orca(prompt="Hi", soft_prompts=many),
        apis.verbaflow("Hi", stop_sequences=many),
        apis.vertex.CountTokens(ParseDict(nested, CountTokensRequest())),
    ):
        assert "50,000 objects" in await call.details()
    assert gateway.requests == []


async def test_the_gateway_hears_of_refusals_that_never_reach_it(apis, gateway):
    await apis.post("completions", {"Authorization": "a"}, prompt="Hi", suffix="!")
    await apis.orca([("authorization", "b")], prompt="Hi", early_stopping=True).code()
    assert gateway.noted == [("suffix", "holder of a"), ("early_stopping", "holder of b")]


async def test_what_any_page_can_send_generates_nothing(apis, gateway):
    body = json.dumps({"prompt": "Hi"})
    for kind in ("text/plain", "application/x-www-form-urlencoded", "text/plain; application/json"):
        reply = await apis.http.post(
            "/v1/completions", content=body, headers={"Content-Type": kind}
        )
        assert reply.status_code == 400
    assert (await apis.http.post("/v1/completions", content=body)).status_code == 400
    assert (await apis.http.get("/v1/completions?prompt=Hi")).status_code == 405
    assert gateway.requests == []


def every_call(apis, authorization=None):
    headers = {"Authorization": authorization} if authorization else {}
    metadata = [("authorization", authorization)] if authorization else None
    bodies = {"completions": {"prompt": "Hi"}, "tokenize": {"prompt": "Hi"}}
    bodies |= {"chat/completions": {"messages": HI}, "detokenize": {"tokens": [1]}}
    bodies |= {route: {"input": "Hi"} for route in ("responses", "responses/input_tokens")}
    bodies |= {route: {"messages": HI} for route in ("messages", "messages/count_tokens")}
    contents = [{"parts": [{"text": "Hi"}]}]
    return [apis.post(route, headers, **body) for route, body in bodies.items()], [
        apis.orca(metadata, prompt="Hi"),
        apis.verbaflow("Hi", metadata),
        apis.vertex.ComputeTokens(ComputeTokensRequest(contents=contents), metadata=metadata),
        apis.vertex.CountTokens(CountTokensRequest(contents=contents), metadata=metadata),
    ]


async def test_every_call_is_made_as_its_caller(apis, gateway):
    posts, rpcs = every_call(apis, "Bearer k")
    for answer in [*posts, *(rpc.code() for rpc in rpcs)]:
        await answer
    assert gateway.callers == ["holder of Bearer k"] * 12


async def test_a_key_may_come_as_anthropics_header(apis, gateway):
    await apis.post("messages", {"X-Api-Key": "k"}, messages=HI)
    await apis.post("messages", {"X-Api-Key": "k", "Authorization": "Bearer t"}, messages=HI)
    assert gateway.callers == ["holder of Bearer k", "holder of Bearer t"]


@pytest.mark.parametrize(
    "path", ["/v1/moderations", "/responses", "/v1/v1/messages", "/v1/responses/"]
)
async def test_an_unknown_route_names_those_that_exist(path):
    async with scripted_site() as site:
        reply = await site.http.post(path, json={})
        told = reply.json()["error"]
        assert (reply.status_code, told["code"]) == (404, "unknown_url")
        named = re.search(r"The routes are (.*?)\. ", told["message"])[1].split(", ")
        assert {"/graphql", "/v1/chat/completions", "/v1/responses", "/v1/messages"} < set(named)
        for route in named:
            assert (await site.http.delete(route)).status_code == 405


@pytest.mark.parametrize(
    ("refusal", "http_status", "grpc_status", "retry_after"),
    [
        (error(ErrorCode.UNAUTHENTICATED, "No."), 401, StatusCode.UNAUTHENTICATED, None),
        (
            error(ErrorCode.RATE_LIMITED, "No.", retry_after_seconds=7),
            429,
            StatusCode.RESOURCE_EXHAUSTED,
            "7",
        ),
        (overloaded(), 429, StatusCode.RESOURCE_EXHAUSTED, "1"),
        (KeyError("a secret"), 500, StatusCode.INTERNAL, None),
    ],
)
async def test_every_call_gets_its_protocols_status(
    apis, gateway, refusal, http_status, grpc_status, retry_after
):
    gateway.refusal = refusal
    posts, rpcs = every_call(apis)
    for answer in [*posts, apis.http.get("/v1/models"), apis.http.get("/v1/models/m")]:
        reply = await answer
        assert (reply.status_code, reply.headers.get("retry-after")) == (http_status, retry_after)
        assert "secret" not in reply.text
    for rpc in rpcs:
        trailers = await rpc.trailing_metadata()
        assert (await rpc.code(), trailers.get("retry-after")) == (grpc_status, retry_after)
        assert "secret" not in await rpc.details()
    assert gateway.requests == []


FIELDS = sorted({*CompletionBody.__struct_fields__, *ChatBody.__struct_fields__})
WORDS = [
    "type",
    "function",
    "name",
    "schema",
    "json_schema",
    "regex",
    "tokens",
    "id",
    "1",
    "\ud83d",
]
EDGES = [2**31 - 1, 2**63, 2**64, -(2**63), 10**400, 1e308, "1e999"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 3) | st.floats() | st.sampled_from(WORDS + EDGES),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3)
    ),
    max_leaves=5,
)


@settings(max_examples=600, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(fields=st.dictionaries(st.sampled_from(FIELDS), VALUES, min_size=1, max_size=2))
async def test_no_value_in_any_field_is_a_fault_of_the_server(apis, fields):
    for route, least in [("completions", {"prompt": "Hi"}), ("chat/completions", {"messages": HI})]:
        reply = await apis.post(route, **least | fields)
        assert reply.status_code == 400 or reply.json()["error"]["message"] == "It only listens."
