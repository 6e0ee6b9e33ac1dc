"""Walks the descriptors: every request field must arrive in the `api` request, as what it means."""

from array import array

import pytest
from google.protobuf.json_format import ParseDict

from torchberry.api.controls import BeamSearchType
from torchberry.api.embeddings import Replacement
from torchberry.api.requests import ReasoningEffort, Role
from torchberry.api.stubs.orca_pb2 import V1ChatCompletionsRequest, V1CompletionsRequest
from torchberry.api.stubs.orca_pb2_grpc import TextGenerationServiceStub
from torchberry.api.stubs.verbaflow_pb2 import TokenGenerationRequest
from torchberry.api.stubs.verbaflow_pb2_grpc import LanguageModelStub
from torchberry.api.stubs.vertex_pb2 import ComputeTokensRequest, CountTokensRequest
from torchberry.api.tools import ToolChoice

pytestmark = pytest.mark.anyio

# Each takes effect in the API layer itself, and has its own test.
OF_DELIVERY = {"stream", "decoding_parameters.skip_end_token_id", "contents.role"}
# Each has one allowed value, or is one that Vertex gives no meaning.
OF_FORM = {"tools.type", "messages.tool_calls.type", "system_instruction.role"}


def floats(*values):
    return array("f", values).tobytes()


def same(**values):
    return {name: (value, f"controls.{name}", value) for name, value in values.items()}


# A field's path -> its value, where that arrives, and as what. All are sent in one request.
SHARED = {
    **same(max_tokens=9, min_tokens=2, n=2, temperature=0.7, top_k=5, top_p=0.9, stop=["x"]),
    **same(repetition_penalty=1.1, frequency_penalty=0.3, presence_penalty=-0.4),
    **same(seed=[2**64 - 1, 0]),
    "model": ("m@2", "model", "m@2"),
    "timeout_microseconds": (1_500_000, "controls.timeout_seconds", 1.5),
    "eos_token": ([5, 6], "controls.eos_tokens", [5, 6]),
    "response_format.type": ("regex", "controls.response_format.json_schema", None),
    "response_format.schema": ("a+", "controls.response_format.regex", "a+"),
}
COMPLETION = {
    **SHARED,
    **same(max_total_tokens=30, min_total_tokens=4, no_repeat_ngram=3, bad_words=["y"]),
    **same(encoder_no_repeat_ngram=4, encoder_repetition_penalty=1.2, forced_output_tokens=[8]),
    "prompt": ("Hi", "prompt", "Hi"),
    "tokens": ([1, 2], "tokens", [1, 2]),
    "num_beams": (3, "controls.beams.width", 3),
    "length_penalty": (0.6, "controls.beams.length_penalty", 0.6),
    "early_stopping": (True, "controls.beams.early_stopping", True),
    "beam_search_type": ("STOCHASTIC", "controls.beams.type", BeamSearchType.STOCHASTIC),
    "beam_compat_pre_normalization": (True, "controls.beams.compat_pre_normalization", True),
    "beam_compat_no_post_normalization": (
        True,
        "controls.beams.compat_no_post_normalization",
        True,
    ),
    "stop_tokens.tokens": ([3, 4], "controls.stop_tokens", [[3, 4]]),
    "bad_word_tokens.tokens": ([6, 7], "controls.bad_word_tokens", [[6, 7]]),
    "include_output_logits": (True, "controls.logits", True),
    "include_output_logprobs": (True, "controls.logprobs", True),
    "token_index_to_replace": ([4, 0], "replace_embeddings.0", Replacement(4, floats(1, 2))),
    "embedding_to_replace": (
        [1, 2, 3, 0.1],
        "replace_embeddings.1",
        Replacement(0, floats(3, 0.1)),
    ),
    "soft_prompts.token_index_start": (1, "soft_prompts.0.start", 1),
    "soft_prompts.token_index_end": (3, "soft_prompts.0.end", 3),
    "soft_prompts.embeddings": ([0.1, 2], "soft_prompts.0.embeddings", floats(0.1, 2)),
    "soft_prompts.id": (2**64 - 2, "soft_prompts.0.id", 2**64 - 2),
    "position_ids": ([0, 5], "position_ids", [0, 5]),
    "generation_offset": (0, "generation_offset", 0),
}
CHAT = {
    **SHARED,
    **same(logprobs=True, top_logprobs=3),
    "logit_bias": ({"17": -0.7}, "controls.logit_bias", [(17, -0.7)]),
    "messages.role": ("tool", "messages.0.role", Role.TOOL),
    "messages.content": ("Hi", "messages.0.content", "Hi"),
    "messages.name": ("Ann", "messages.0.name", "Ann"),
    "messages.tool_call_id": ("c1", "messages.0.tool_call_id", "c1"),
    "messages.tool_calls.id": ("c2", "messages.0.tool_calls.0.call_id", "c2"),
    "messages.tool_calls.function.name": ("f", "messages.0.tool_calls.0.name", "f"),
    "messages.tool_calls.function.arguments": ("{}", "messages.0.tool_calls.0.arguments", "{}"),
    "tools.function.name": ("g", "tools.0.name", "g"),
    "tools.function.description": ("Adds.", "tools.0.description", "Adds."),
    "tools.function.parameters": ({"maxItems": 2}, "tools.0.parameters", '{"maxItems":2}'),
    "tool_choice": ("required", "tool_choice", ToolChoice.REQUIRED),
    "parallel_tool_calls": (False, "parallel_tool_calls", False),
}
VERBAFLOW = {
    "prompt": ("Hi", "prompt", "Hi"),
    **{
        f"decoding_parameters.{name}": case
        for name, case in {
            **same(temperature=0.7, top_k=5, top_p=0.9),
            "max_len": (9, "controls.max_tokens", 9),
            "min_len": (2, "controls.min_tokens", 2),
            "use_sampling": (True, "controls.greedy", False),
            "end_token_id": (5, "controls.eos_tokens", [5]),
            "stop_sequences.sequence": ([3, 4], "controls.stop_tokens", [[3, 4]]),
        }.items()
    },
}
COMPUTE = {
    "model": ("projects/p/locations/l/publishers/x/models/m", "model", "m"),
    "instances": ([{"prompt": "one"}], "prompts.0", "one"),
    "contents.parts.text": ("two", "prompts.1", "two"),
}
COUNT = COMPUTE | {"system_instruction.parts.text": ("three", "prompts.2", "three")}


def leaves(message, prefix=""):
    for field in message.fields:
        inner = field.message_type
        if inner and inner.file is message.file and not inner.GetOptions().map_entry:
            yield from leaves(inner, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name


def body_of(kind, cases):
    body = {}
    values = {path: "function" for path in OF_FORM if path in leaves(kind.DESCRIPTOR)}
    for path, value in (values | {path: case[0] for path, case in cases.items()}).items():
        *outer, name = path.split(".")
        node, message = body, kind.DESCRIPTOR
        for step in outer:
            field = message.fields_by_name[step]
            node, message = (
                node.setdefault(step, [{}] if field.is_repeated else {}),
                field.message_type,
            )
            node = node[0] if field.is_repeated else node
        node[name] = value
    return body


def at(request, path):
    for step in path.split("."):
        request = request[int(step)] if step.isdigit() else getattr(request, step)
    return request


async def by_json(apis, route, message, body):
    await apis.post(route, **body)


async def by_protobuf(apis, route, message, body):
    headers = {"Content-Type": "application/protobuf"}
    await apis.http.post(f"/v1/{route}", content=message.SerializeToString(), headers=headers)


async def by_grpc(apis, method, message, body):
    stubs = TextGenerationServiceStub(apis.channel), LanguageModelStub(apis.channel), apis.vertex
    [call] = [getattr(stub, method) for stub in stubs if hasattr(stub, method)]
    await call(message).code()


@pytest.mark.parametrize(
    ("send", "target", "kind", "cases"),
    [
        (by_grpc, "Generate", V1CompletionsRequest, COMPLETION),
        (by_json, "completions", V1CompletionsRequest, COMPLETION),
        (by_protobuf, "completions", V1CompletionsRequest, COMPLETION),
        (by_json, "chat/completions", V1ChatCompletionsRequest, CHAT),
        (by_protobuf, "chat/completions", V1ChatCompletionsRequest, CHAT),
        (by_grpc, "GenerateTokens", TokenGenerationRequest, VERBAFLOW),
        (by_grpc, "ComputeTokens", ComputeTokensRequest, COMPUTE),
        (by_grpc, "CountTokens", CountTokensRequest, COUNT),
    ],
)
async def test_no_field_is_dropped(apis, gateway, send, target, kind, cases):
    # `model` outranks `endpoint`, so they cannot be told apart in one request.
    assert set(leaves(kind.DESCRIPTOR)) - OF_DELIVERY - OF_FORM - {"endpoint"} == set(cases)
    body = body_of(kind, cases)
    await send(apis, target, ParseDict(body, kind()), body)
    [request] = gateway.requests
    arrived = {path: at(request, place) for path, (_, place, _) in cases.items()}
    assert arrived == {path: expected for path, (_, _, expected) in cases.items()}


def test_the_requests_have_all_of_friendlis_fields():
    assert len(V1CompletionsRequest.DESCRIPTOR.fields) == 40
    assert len(V1ChatCompletionsRequest.DESCRIPTOR.fields) == 23


@pytest.mark.parametrize(
    "flag",
    [
        "early_stopping",
        "beam_compat_pre_normalization",
        "beam_compat_no_post_normalization",
        "include_output_logits",
        "include_output_logprobs",
    ],
)
async def test_one_flag_sets_no_other(apis, gateway, flag):
    await apis.orca(prompt="Hi", num_beams=2, **{flag: True}).code()
    flags = [path for path, (value, _, _) in COMPLETION.items() if value is True]
    assert [path for path in flags if at(gateway.requests[0], COMPLETION[path][1])] == [flag]


HI = [{"role": "user", "content": "Hi"}]
PARTS = [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}]
NAMED = {"type": "function", "function": {"name": "f"}}
STRICT = {"type": "function", "function": {"name": "f", "strict": True}}
BEGUN = {"role": "assistant", "content": "1."}
THOUGHT = {"role": "assistant", "content": None, "reasoning_content": "Hm."}
CONTINUE = {"messages": [*HI, BEGUN], "continue_final_message": True}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "array"}}}


@pytest.mark.parametrize(
    ("fields", "place", "expected"),
    [
        ({"prompt": [1, 2]}, "tokens", [1, 2]),
        ({"prompt": [[1, 2]]}, "tokens", [1, 2]),
        ({"prompt": ["Hi"]}, "prompt", "Hi"),
        ({"prompt": "Hi", "seed": 0}, "controls.seed", [0]),
        ({"prompt": "Hi", "seed": -1}, "controls.seed", [2**64 - 1]),
        ({"prompt": "Hi", "stop": "end"}, "controls.stop", ["end"]),
        ({"prompt": "Hi", "logprobs": 0}, "controls.logprobs", True),
        ({"prompt": "Hi", "logprobs": False}, "controls.logprobs", False),
        ({"prompt": "Hi", "logprobs": 3}, "controls.top_logprobs", 3),
        ({"prompt": "Hi", "logit_bias": {"5": 2}}, "controls.logit_bias", [(5, 2)]),
        ({"prompt": "Hi", "ignore_eos": True}, "controls.ignore_eos", True),
        ({"prompt": "Hi", "max_tokens": 5.0}, "controls.max_tokens", 5),
        ({"prompt": "Hi", "echo": False, "best_of": 1, "suffix": "", "user": 1}, "prompt", "Hi"),
        ({"prompt": "Hi", "length_penalty": 1, "beam_search_type": "STOCHASTIC"}, "prompt", "Hi"),
        ({"messages": HI, "min_p": 0.1}, "controls.min_p", 0.1),
        ({"messages": HI, "max_completion_tokens": 4}, "controls.max_tokens", 4),
        ({"messages": [{"role": "developer", "content": PARTS}]}, "messages.0.role", Role.SYSTEM),
        ({"messages": [{"role": "user", "content": PARTS}]}, "messages.0.content", "Be brief."),
        ({"messages": HI, "tools": [NAMED], "tool_choice": NAMED}, "tool_name", "f"),
        ({"messages": HI, "tools": [NAMED]}, "tools.0.strict", False),
        ({"messages": HI, "tools": [STRICT]}, "tools.0.strict", True),
        ({"messages": HI, "reasoning_effort": "none"}, "reasoning_effort", ReasoningEffort.NONE),
        ({"messages": HI, "reasoning_effort": "minimal"}, "reasoning_effort", ReasoningEffort.LOW),
        ({"messages": HI, "reasoning_effort": "xhigh"}, "reasoning_effort", ReasoningEffort.HIGH),
        ({"messages": HI, "chat_template_kwargs": {"a": 1}}, "template_variables", '{"a":1}'),
        ({"messages": [*HI, THOUGHT, *HI]}, "messages.1.reasoning", "Hm."),
        ({"messages": [*HI, BEGUN | {"reasoning": "Hm."}]}, "messages.1.reasoning", "Hm."),
        ({"messages": [*HI, BEGUN | {"reasoning": {"id": 1}}]}, "messages.1.reasoning", None),
        (
            {"messages": [*HI, BEGUN], "add_generation_prompt": True},
            "continue_final_message",
            False,
        ),
        (CONTINUE, "continue_final_message", True),
        (CONTINUE | {"add_generation_prompt": False}, "continue_final_message", True),
        ({"messages": [*HI, BEGUN | {"prefix": True}]}, "continue_final_message", True),
        ({"messages": [*HI, BEGUN | {"partial": True}]}, "continue_final_message", True),
        ({"messages": HI, "response_format": {"type": "text"}}, "controls.response_format", None),
        (
            {"messages": HI, "response_format": SCHEMA},
            "controls.response_format.json_schema",
            '{"type":"array"}',
        ),
        (
            {"messages": HI, "response_format": {"type": "json_object"}},
            "controls.response_format.json_schema",
            '{"type":"object"}',
        ),
    ],
)
async def test_openais_dialect_is_understood(apis, gateway, fields, place, expected):
    reply = await apis.post("chat/completions" if "messages" in fields else "completions", **fields)
    assert reply.json()["error"]["message"] == "It only listens."
    assert at(gateway.requests[0], place) == expected


async def test_null_is_the_same_as_left_out(apis, gateway):
    for route, kind, least in [
        ("completions", V1CompletionsRequest, {"prompt": "Hi"}),
        ("chat/completions", V1ChatCompletionsRequest, {"messages": HI}),
    ]:
        await apis.post(route, **least)
        await apis.post(route, **dict.fromkeys(kind.DESCRIPTOR.fields_by_name) | least)
    assert gateway.requests[0::2] == gateway.requests[1::2] != []


async def test_the_model_is_the_requests_own_or_else_the_metadatas(apis, gateway):
    metadata = [("model", "meta")]
    await apis.orca(metadata, prompt="Hi", model="own").code()
    await apis.orca(metadata, prompt="Hi").code()
    await apis.verbaflow("Hi", metadata).code()
    await apis.verbaflow("Hi").code()
    request = {"endpoint": "projects/p/locations/l/endpoints/e", "instances": ["Hi"]}
    await apis.vertex.ComputeTokens(ParseDict(request, ComputeTokensRequest()))
    await apis.vertex.CountTokens(ParseDict(request, CountTokensRequest()))
    assert [each.model for each in gateway.requests] == ["own", "meta", "meta", None, "e", "e"]
