"""friendli-client, over gRPC and HTTP."""

import json
import re

import grpc
import pytest
from friendli import Friendli
from friendli.errors import APIError, InvalidGenerationError
from friendli.schema.api.v1.codegen.chat_completions_pb2 import V1ChatCompletionsRequest
from friendli.schema.api.v1.codegen.completions_pb2 import (
    V1CompletionsRequest,
    V1CompletionsResponse,
)
from friendli.schema.api.v1.codegen.completions_pb2_grpc import TextGenerationServiceStub
from friendli.schema.api.v1.completions import SoftPrompt
from given import ASK_WEATHER, CITIES, FACTS, GREEDY, HI, WEATHER, differences_from_ours

by_grpc = Friendli(base_url=FACTS.grpc, use_grpc=True)
by_http = Friendli(base_url=FACTS.url)


def test_our_messages_are_its_own():
    messages = V1CompletionsRequest, V1CompletionsResponse, V1ChatCompletionsRequest
    assert differences_from_ours(*messages) == []


@pytest.mark.parametrize("client", [by_grpc, by_http])
def test_a_completion_streams(client):
    lines = list(client.completions.create(**GREEDY, stream=True))
    assert [line.token for line in lines] == FACTS.tokens
    assert "".join(line.text for line in lines) == FACTS.text


def test_a_completion_comes_whole():
    streamed = by_http.completions.create(**GREEDY, seed=[5], n=2, stream=True).wait()
    assert streamed == by_http.completions.create(**GREEDY, seed=[5], n=2)
    assert [(each.seed, each.text) for each in streamed.choices] == [
        (5, FACTS.text),
        (6, FACTS.text),
    ]
    assert streamed.usage.total_tokens == len(FACTS.prompt_tokens) + 12


def test_a_stream_that_pauses_is_read():
    scripted = Friendli(base_url=FACTS.scripted_url)
    assert scripted.completions.create(prompt="Hi", stream=True).wait().choices[0].text == "Hi"
    chunks = scripted.chat.completions.create(messages=HI, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "user: Hi"


def test_a_line_separator_does_not_split_a_line():
    fields = {"model": FACTS.model, "prompt": "a", "forced_output_tokens": [447, 101]}
    lines = by_http.completions.create(**fields, stream=True)
    assert "".join(line.text for line in lines) == "\u2028"


def test_a_soft_prompt_is_used_and_then_named_by_its_id():
    tokens = [FACTS.prompt_tokens[0], 0, *FACTS.prompt_tokens[2:]]

    def run(**vectors):
        prompt = SoftPrompt(token_index_start=1, token_index_end=2, **vectors)
        fields = GREEDY | {"prompt": None, "tokens": tokens, "soft_prompts": [prompt]}
        *lines, last = by_grpc.completions.create(**fields, stream=True)
        assert [line.token for line in lines] == FACTS.tokens
        return last.soft_prompt_ids

    [id] = run(embeddings=FACTS.second_embedding, id=None)
    assert run(embeddings=[], id=id) == [id]


def test_errors_are_raised():
    with pytest.raises(grpc.RpcError, match="`top_p`"):
        list(by_grpc.completions.create(**GREEDY, top_p=2, stream=True))
    with pytest.raises(APIError, match="`top_p`"):
        by_http.completions.create(**GREEDY, top_p=2, stream=True)
    late = {"prompt": "Once", "min_tokens": 4000, "timeout_microseconds": 500_000}
    with pytest.raises((APIError, InvalidGenerationError)):
        list(by_http.completions.create(**late, stream=True))


def test_a_chat_comes_whole_or_streams():
    fields = {"messages": HI, "temperature": 0, "logprobs": True, "top_logprobs": 2}
    [choice] = by_http.chat.completions.create(**fields).choices
    assert (choice.message.content, choice.finish_reason) == (FACTS.greeting, "stop")
    assert {len(token.top_logprobs) for token in choice.logprobs.content} == {2}
    chunks = by_http.chat.completions.create(**fields, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == FACTS.greeting


def test_a_tool_is_called():
    fields = {"messages": ASK_WEATHER, "temperature": 0, "max_tokens": 80, "tools": [WEATHER]}
    named = {"type": "function", "function": {"name": "weather"}}
    [choice] = by_http.chat.completions.create(**fields, tool_choice=named).choices
    [call] = choice.message.tool_calls
    assert json.loads(call.function.arguments)["city"] in CITIES
    chunks = by_http.chat.completions.create(**fields, tool_choice=named, stream=True)
    parts = [part for chunk in chunks for part in chunk.choices[0].delta.tool_calls or []]
    assert "".join(part.function.arguments for part in parts) == call.function.arguments


def test_a_format_holds():
    pattern = {"type": "regex", "schema": "[0-9]{3}"}
    [choice] = by_http.chat.completions.create(messages=HI, response_format=pattern).choices
    assert re.fullmatch(pattern["schema"], choice.message.content)
    stub = TextGenerationServiceStub(grpc.insecure_channel(FACTS.grpc))
    lines = stub.Generate(V1CompletionsRequest(prompt="Pi is", response_format=pattern))
    assert re.fullmatch(pattern["schema"], "".join(line.text for line in lines))
