"""LangChain's `ChatOpenAI` and `OpenAI`."""

from typing import Literal

from given import FACTS
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI, OpenAI
from pydantic import BaseModel

HERE = {"base_url": f"{FACTS.url}/v1", "api_key": "none", "temperature": 0}
chat = ChatOpenAI(model=FACTS.chat_model, max_tokens=80, stream_usage=True, **HERE)


class Weather(BaseModel):
    """The weather in a city."""

    city: Literal["Paris", "Rome"]


def test_a_chat_comes_whole_or_streams():
    whole, (first, *rest) = chat.invoke("Hi"), chat.stream("Hi")
    streamed = sum(rest, first)
    assert whole.content == streamed.content == FACTS.greeting
    assert whole.usage_metadata["total_tokens"] == streamed.usage_metadata["total_tokens"]


def test_a_completion_comes_whole_or_streams():
    model = OpenAI(model=FACTS.model, max_tokens=6, **HERE)
    assert model.invoke(FACTS.prompt) == "".join(model.stream(FACTS.prompt)) == FACTS.text


def test_a_tool_loop_runs():
    question = HumanMessage("What is the weather in Paris?")
    first, *rest = chat.bind_tools([Weather], tool_choice="Weather").stream([question])
    calling = sum(rest, first)
    [call] = calling.tool_calls
    result = ToolMessage(f"Sunny in {Weather(**call['args']).city}.", tool_call_id=call["id"])
    assert (
        chat.bind_tools([Weather], tool_choice="none").invoke([question, calling, result]).content
    )


def test_output_is_structured():
    assert isinstance(chat.with_structured_output(Weather).invoke("Is it warm in Rome?"), Weather)
