"""openai. With `_strict_response_validation` it also checks each body against its own types."""

import json
from typing import Literal

import openai
import pytest
from given import ASK_WEATHER, CITIES, FACTS, GREEDY, HI, WEATHER
from pydantic import BaseModel

client = openai.OpenAI(base_url=f"{FACTS.url}/v1", api_key="none")
strict = openai.OpenAI(base_url=client.base_url, api_key="none", _strict_response_validation=True)
scripted = strict.with_options(base_url=f"{FACTS.scripted_url}/v1")
CHAT = {"model": FACTS.chat_model, "temperature": 0}
USAGE = {"stream": True, "stream_options": {"include_usage": True}}


class Place(BaseModel):
    city: Literal["Paris", "Rome"]
    is_capital: bool


def test_models_are_listed_with_the_default_first():
    first, *_ = strict.models.list()
    assert FACTS.chat_model.endswith(f"/{first.id}")
    assert strict.models.retrieve(first.id) == strict.models.retrieve(FACTS.chat_model) == first


def test_a_completion_has_its_logprobs():
    [choice] = strict.completions.create(**GREEDY, logprobs=2).choices
    assert (choice.text, choice.finish_reason) == (FACTS.text, "length")
    logprobs = choice.logprobs
    assert logprobs.token_logprobs == pytest.approx(FACTS.logprobs, abs=0.01)
    assert [max(top, key=top.get) for top in logprobs.top_logprobs] == logprobs.tokens
    assert logprobs.text_offset[-1] == len(FACTS.text) - len(logprobs.tokens[-1])


def test_a_completion_streams_once_and_ends_with_its_usage():
    *chunks, last = client.completions.create(**GREEDY | {"prompt": FACTS.prompt_tokens}, **USAGE)
    assert "".join(chunk.choices[0].text for chunk in chunks) == FACTS.text
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (len(FACTS.prompt_tokens), 6)


def test_a_chat_streams_what_it_gives_whole():
    fields = {**CHAT, "messages": HI, "n": 2, "logprobs": True, "top_logprobs": 2}
    whole = strict.chat.completions.create(**fields)
    with strict.chat.completions.stream(**fields, stream_options=USAGE["stream_options"]) as stream:
        streamed = stream.get_final_completion()
    assert streamed.usage.total_tokens == whole.usage.total_tokens and len(streamed.choices) == 2
    for one, other in zip(whole.choices, streamed.choices, strict=True):
        assert one.message.content == other.message.content == FACTS.greeting
        assert one.logprobs.content == other.logprobs.content
        assert (
            b"".join(bytes(each.bytes) for each in one.logprobs.content).decode() == FACTS.greeting
        )


def test_a_tool_loop_runs():
    fields = {**CHAT, "tools": [WEATHER], "max_completion_tokens": 80}
    calling = {"messages": ASK_WEATHER, "tool_choice": "required", "parallel_tool_calls": False}
    first = strict.chat.completions.create(**fields, **calling)
    [choice] = first.choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments)["city"] in CITIES
    with strict.chat.completions.stream(**fields, **calling) as stream:
        [again] = stream.get_final_completion().choices[0].message.tool_calls
    assert again.function.arguments == call.function.arguments and again.id != call.id

    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny, 21 degrees."}
    messages = [*ASK_WEATHER, choice.message, result]
    last = strict.chat.completions.create(**fields, messages=messages, tool_choice="none")
    assert last.choices[0].message.content and not last.choices[0].message.tool_calls


def test_parse_gives_the_model():
    messages = [{"role": "user", "content": "Name the capital of France."}]
    reply = strict.chat.completions.parse(**CHAT, messages=messages, response_format=Place)
    assert isinstance(reply.choices[0].message.parsed, Place)


def test_a_response_streams_what_it_gives_whole():
    whole = strict.responses.create(**CHAT, input="Hi")
    with strict.responses.stream(**CHAT, input=HI) as stream:
        streamed = stream.get_final_response()
    assert whole.output_text == streamed.output_text == FACTS.greeting
    counted = strict.responses.input_tokens.count(model=FACTS.chat_model, input="Hi").input_tokens
    assert streamed.usage.input_tokens == counted == FACTS.greeted_tokens
    assert 0 < streamed.usage.input_tokens_details.cached_tokens < counted
    cut = strict.responses.create(**CHAT, input="Hi", max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_every_event_of_a_response_is_of_its_types():
    create = scripted.responses.create
    fields = {"model": "m", "tools": [{"type": "function", **WEATHER["function"]}]}
    with scripted.responses.stream(**fields, input=ASK_WEATHER) as stream:
        output = stream.get_final_response().output
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": f"Sunny in {city}."}
        for call, city in zip(output[2:], CITIES, strict=True)
    ]
    assert create(**fields, input=[*ASK_WEATHER, *output, *results]).output_text == FACTS.transcript


def test_a_chat_that_pauses_is_read():
    *chunks, last = scripted.chat.completions.create(model="m", messages=HI, **USAGE)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "user: Hi"
    assert last.usage.prompt_tokens_details.cached_tokens == 4
    assert last.usage.completion_tokens_details.reasoning_tokens == 2


def test_errors_are_its_own():
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(**CHAT, messages=HI, max_completion_tokens=0, stream=True)
    assert caught.value.param == "max_completion_tokens"
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="absent", messages=HI)
    late = {"timeout_microseconds": 500_000, "min_tokens": 4000}
    with pytest.raises(openai.RateLimitError) as caught:
        client.chat.completions.create(**CHAT, messages=HI, extra_body=late)
    assert caught.value.request.headers["x-stainless-retry-count"] == "0"
    with pytest.raises(openai.APIError, match="timeout_microseconds"):
        list(client.chat.completions.create(**CHAT, messages=HI, extra_body=late, stream=True))
