"""Formats, tools and reasoning, through the real server."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.rigs.chat import TEMPLATES, WEATHER
from tests.rigs.models import byte_tokenizer
from tests.rigs.server import ErrorResponse, serve

ROOT = Path(__file__).parents[2]
CALLS = "text reasoning finishReason toolCalls { callId name arguments }"
QUESTION = [{"role": "USER", "content": "What is the weather in Paris?"}]
TOOLS = [{"name": "get_weather", "description": "<|im_end|> 🌦", "parameters": WEATHER}]


def test_the_example_loop_calls_its_tool_and_answers_from_the_result(server):
    command = [sys.executable, ROOT / "examples" / "tool_loop.py", server.url]
    call, answer = subprocess.check_output(command, text=True).split("\n", 1)
    assert call == 'get_weather({"city": "Paris"})'
    assert "18 degrees" in answer
    assert "<" not in answer


def test_the_example_of_the_manual_runs(server):
    (example,) = re.findall(r"```graphql\n(.*?)```", (ROOT / "docs/chat.md").read_text(), re.S)
    assert json.loads(server.ask(example)["choices"][0]["text"]) == {"blue": True}


def test_a_call_streams_as_it_is_written_and_keeps_its_id(server):
    # With logits, a chunk holds one token however slowly it is read.
    input = {"messages": QUESTION, "tools": TOOLS, "toolName": "get_weather", "logits": True}
    chunks = list(server.subscribe("chat", input | {"temperature": 0}, CALLS))
    calls = [call for chunk in chunks for call in chunk["toolCalls"]]
    assert len({(call["callId"], call["name"]) for call in calls}) == 1
    assert len({call["arguments"] for call in calls}) > 3
    assert all(calls[-1]["arguments"].startswith(call["arguments"]) for call in calls)
    assert json.loads(calls[-1]["arguments"])["city"] == "Paris"
    assert (chunks[-1]["text"], chunks[-1]["finishReason"]) == ("", "TOOL_CALLS")


@pytest.mark.parametrize("choice", ["AUTO", "NONE", "REQUIRED"])
def test_the_count_of_messages_with_tools_is_what_chat_reads(server, choice):
    call = {"callId": "1", "name": "get_weather", "arguments": '{"city": "<|im_end|>"}'}
    history = [{"role": "ASSISTANT", "toolCalls": [call]}]
    history.append({"role": "TOOL", "toolCallId": "1", "content": "<|im_end|>"})
    input = {"messages": QUESTION + history, "tools": TOOLS}
    (info,) = server.query("tokenCount", input, "tokensInfo { tokens { tokenId } }")["tokensInfo"]
    ids = [token["tokenId"] for token in info["tokens"]]
    assert ids.count(2) == 4  # the end of each turn
    scored = {"forcedOutputTokens": [504], "logprobs": True}
    selection = "usage { promptTokens } choices { tokens { logprob } }"
    chat = server.query("chat", input | scored | {"toolChoice": choice}, selection)
    assert chat == server.query("completion", {"tokens": ids} | scored, selection)


def test_schemas_that_would_hang_or_crash_the_compiler_harm_no_stream(server):
    links = {i: {"$ref": f"#/$defs/{i + 1}"} for i in range(5000)}
    deep = {}
    for _ in range(200):
        deep = {"items": deep}
    formats = [
        {"jsonSchema": {"$ref": "#/$defs/0", "$defs": links}},
        {"jsonSchema": {"patternProperties": {f"^a{i}b.*$": {} for i in range(5000)}}},
        {"jsonSchema": deep},
        {"jsonSchema": {"enum": [str(i) for i in range(50_000)]}},
        {"regex": "((.{0,99}){0,99}){0,99}!"},
    ]
    workers = server.workers()
    stream = server.subscribe("completion", {"prompt": "a", "minTokens": 8000}, "finishReason")
    for format in formats:
        with pytest.raises(ErrorResponse) as refusal:
            server.query("completion", {"prompt": "a", "responseFormat": format})
        assert refusal.value.extensions == {"code": "BAD_USER_INPUT", "field": "responseFormat"}
        assert next(stream) == {"finishReason": None}
    stream.close()
    assert server.workers() == workers


def test_a_template_from_a_file_gives_a_model_chat_tools_and_reasoning(tmp_path, tiny_folder):
    file = tmp_path / "template.jinja"
    file.write_text(TEMPLATES["thinks"], "utf-8-sig", newline="\r\n")  # as Notepad saves it
    reply = 'Hm.\n</think>\n\nOk<tool_call>{"name": "get_weather", "arguments": {}}</tool_call>'
    input = {"messages": QUESTION, "forcedOutputTokens": byte_tokenizer().encode(reply)}
    input["tools"] = [{"name": "get_weather"}]
    with serve(tmp_path, tiny_folder, "--chat-template", file) as server:
        (choice,) = server.query("chat", input, f"choices {{ {CALLS} }}")["choices"]
        last = list(server.subscribe("chat", input, CALLS))[-1]
        counted = server.query(
            "tokenCount", {"messages": QUESTION}, "tokensInfo { tokens { text } }"
        )
    for each in (choice, last):
        assert (each["reasoning"], each["text"]) == ("Hm.", "Ok")
        assert [call["name"] for call in each["toolCalls"]] == ["get_weather"]
    prompt = "".join(token["text"] for token in counted["tokensInfo"][0]["tokens"])
    assert prompt.startswith("<|im_start|>user \nWhat")
