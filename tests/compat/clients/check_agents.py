"""OpenAI's Agents SDK, pydantic-ai and Anthropic's SDK, which find the server in the environment.

The scripted model gets only its name. The real one is small, so it is told to be greedy, and to
make its one call.
"""

import asyncio
from typing import Literal

import agents
import anthropic
import pydantic_ai
import pytest
from given import FACTS, HI
from pydantic import BaseModel

QUESTION = "What is the weather in Paris?"
REAL = FACTS.chat_model.rpartition("/")[2]  # the Agents SDK takes an owner for a provider
GREEDY = {"temperature": 0, "max_tokens": 60}
LOOP = asyncio.Runner()  # the Agents SDK keeps its connections
asked = []


class Place(BaseModel):
    city: Literal["Paris", "Rome"]
    is_capital: bool


def weather(city: Literal["Paris", "Rome"]) -> str:
    """The weather in a city."""
    asked.append(city)
    return f"Sunny in {city}."


@pytest.fixture
def point_at(monkeypatch):
    def point(url):
        monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1")
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)

    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "none")
    asked.clear()
    yield point
    agents.flush_traces()


def stream_agent(agent, input):
    async def run():
        result = agents.Runner.run_streamed(agent, input)
        raw = [e.data async for e in result.stream_events() if e.type == "raw_response_event"]
        return result, [each.delta for each in raw if each.type == "response.output_text.delta"]

    return LOOP.run(run())


def test_the_agents_sdk_completes_a_tool_loop(point_at):
    point_at(FACTS.scripted_url)
    agent = agents.Agent(name="a", model="scripted", tools=[agents.function_tool(weather)])
    streamed, deltas = stream_agent(agent, QUESTION)
    assert "".join(deltas) == "I will look." + FACTS.transcript
    whole = LOOP.run(agents.Runner.run(agent, QUESTION))
    assert streamed.final_output == whole.final_output == FACTS.transcript
    usage = whole.context_wrapper.usage
    assert (usage.requests, usage.input_tokens_details.cached_tokens) == (2, 8)
    assert usage.output_tokens_details.reasoning_tokens == 4


def test_the_agents_sdk_runs_a_real_model(point_at):
    point_at(FACTS.url)
    agent = agents.Agent(name="a", model=REAL, model_settings=agents.ModelSettings(**GREEDY))
    _, deltas = stream_agent(agent, "Hi")
    assert "".join(deltas) == FACTS.greeting and len(deltas) > 1
    result, _ = stream_agent(agent.clone(output_type=Place), "Name the capital of France.")
    assert isinstance(result.final_output, Place)
    calling = agents.ModelSettings(**GREEDY, tool_choice="weather")
    once = agents.function_tool(weather, is_enabled=lambda *_: not asked)
    agent = agent.clone(tools=[once], model_settings=calling)
    assert stream_agent(agent, QUESTION)[0].final_output and asked


def stream_pydantic(agent, prompt):
    async def run():
        async with agent.run_stream_events(prompt) as stream:
            *events, last = [event async for event in stream]
        deltas = [each.delta for each in events if isinstance(each, pydantic_ai.PartDeltaEvent)]
        return last.result, [each for each in deltas if isinstance(each, pydantic_ai.TextPartDelta)]

    return LOOP.run(run())


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_pydantic_ai_completes_a_tool_loop(point_at, provider):
    point_at(FACTS.scripted_url)
    streamed, deltas = stream_pydantic(
        pydantic_ai.Agent(f"{provider}:scripted", tools=[weather]), QUESTION
    )
    whole = LOOP.run(pydantic_ai.Agent(f"{provider}:scripted", tools=[weather]).run(QUESTION))
    assert streamed.output == whole.output == FACTS.transcript and len(deltas) > 1
    for result in (streamed, whole):
        assert result.response.thinking == "Let me think."
        assert (result.usage.input_tokens, result.usage.cache_read_tokens) == (20, 8)


def test_pydantic_ai_runs_a_real_model(point_at):
    point_at(FACTS.url)

    def agent(**fields):
        return pydantic_ai.Agent(f"openai:{REAL}", **{"model_settings": GREEDY} | fields)

    def calling(context):
        return GREEDY | {"tool_choice": "none" if asked else ["weather"]}

    result, deltas = stream_pydantic(agent(), "Hi")
    assert result.output == FACTS.greeting and len(deltas) > 1
    result, _ = stream_pydantic(agent(output_type=Place), "Name the capital of France.")
    assert isinstance(result.output, Place)
    result, _ = stream_pydantic(agent(tools=[weather], model_settings=calling), QUESTION)
    assert result.output and asked


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_sdk_completes_a_tool_loop(point_at, stream):
    point_at(FACTS.scripted_url)
    runner = anthropic.Anthropic(_strict_response_validation=True).beta.messages.tool_runner(
        model="scripted",
        max_tokens=1024,
        messages=[{"role": "user", "content": QUESTION}],
        tools=[anthropic.beta_tool(weather)],
        stream=stream,
    )
    calling, last = (each.get_final_message() if stream else each for each in runner)
    assert [block.type for block in calling.content] == ["thinking", "text", "tool_use", "tool_use"]
    assert (calling.stop_reason, last.stop_reason) == ("tool_use", "end_turn")
    assert last.content[1].text == FACTS.transcript
    assert (last.usage.input_tokens, last.usage.cache_read_input_tokens) == (6, 4)
    assert last.usage.output_tokens_details.thinking_tokens == 2


def test_anthropics_sdk_runs_a_real_model(point_at):
    point_at(FACTS.url)
    client = anthropic.Anthropic(_strict_response_validation=True)
    chat = {"model": REAL, "max_tokens": 60, "extra_body": {"temperature": 0}}
    with client.messages.stream(**chat, messages=HI) as stream:
        deltas, usage = list(stream.text_stream), stream.get_final_message().usage
    assert "".join(deltas) == FACTS.greeting and len(deltas) > 1
    counted = client.messages.count_tokens(model=REAL, messages=HI).input_tokens
    assert usage.input_tokens + usage.cache_read_input_tokens == counted == FACTS.greeted_tokens

    messages = [{"role": "user", "content": QUESTION}]
    chat["tools"] = [anthropic.beta_tool(weather).to_dict()]
    named = {"type": "tool", "name": "weather"}
    [call] = client.messages.create(**chat, messages=messages, tool_choice=named).content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": weather(**call.input)}
    messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    [said] = client.messages.create(**chat, messages=messages, tool_choice={"type": "none"}).content
    assert said.text

    del chat["tools"]
    question = [{"role": "user", "content": "Name the capital of France."}]
    parsed = client.messages.parse(**chat, messages=question, output_format=Place)
    assert isinstance(parsed.parsed_output, Place)


def test_anthropics_errors_are_its_own(point_at):
    point_at(FACTS.url)
    client = anthropic.Anthropic()
    with pytest.raises(anthropic.NotFoundError) as caught:
        client.messages.create(model="absent", max_tokens=1, messages=HI, stream=True)
    assert caught.value.body["error"]["type"] == "not_found_error"
    with pytest.raises(anthropic.BadRequestError, match="`stop_sequences`"):
        client.messages.create(model=REAL, max_tokens=1, messages=HI, stop_sequences=[""])
    with pytest.raises(anthropic.NotFoundError, match="Anthropic's and Friendli's do not"):
        anthropic.Anthropic(base_url=f"{FACTS.url}/v1").messages.count_tokens(
            model=REAL, messages=HI
        )
    assert next(iter(client.models.list())).id == REAL
