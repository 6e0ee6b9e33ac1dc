"""Formats, tools and reasoning, through the real server."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.tool_tasks import OFFICE
from tests.rigs.chat import TEMPLATES, WEATHER
from tests.rigs.models import SMOL, byte_tokenizer, reference_of, tokenizer_of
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


def test_a_final_message_is_continued_as_transformers_continues_it(server):
    turns = [("user", "List three fruits."), ("assistant", "1. Mango\n2.")]
    conversation = [{"role": role, "content": text} for role, text in turns]
    tokenizer = tokenizer_of(SMOL)
    inputs = tokenizer.apply_chat_template(
        conversation, continue_final_message=True, return_tensors="pt"
    )
    output = reference_of(SMOL).generate(**inputs, do_sample=False, max_new_tokens=6)
    right = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :])
    messages = [turn | {"role": turn["role"].upper()} for turn in conversation]
    input = {"messages": messages, "continueFinalMessage": True}
    chat = server.query("chat", input | {"temperature": 0, "maxTokens": 6})
    assert chat["choices"][0]["text"] == right == " Banana\n3. Orange"
    counted = server.query("tokenCount", input, "totalTokens")
    assert counted["totalTokens"] == inputs["input_ids"].shape[1]


@pytest.mark.parametrize("said", ["Hi, how are you?", "What is 12 plus 30?"])
def test_a_message_that_needs_none_of_four_tools_gets_plain_words(server, said):
    input = {"messages": [{"role": "USER", "content": said}], "tools": OFFICE, "maxTokens": 12}
    chat = server.query("chat", input | {"temperature": 0}, f"choices {{ {CALLS} }}")
    assert chat["choices"][0]["toolCalls"] == []
    assert re.fullmatch(r"\w[^<{]+", chat["choices"][0]["text"])


def test_a_chunk_s_object_only_grows(server):
    schema = WEATHER | {"required": ["city", "days"]}
    input = {"messages": QUESTION, "responseFormat": {"jsonSchema": schema}, "temperature": 0}
    chunks = list(server.subscribe("chat", input | {"logits": True}, "text object"))
    whole = json.loads(chunks[-1]["text"])
    cities = [chunk["object"].get("city", "") for chunk in chunks if chunk["object"] is not None]
    assert chunks[-1]["object"] == whole
    assert len(set(cities)) > 1
    assert all(whole["city"].startswith(city) for city in cities)


def test_the_example_of_the_manual_runs(server):
    (example,) = re.findall(r"```graphql\n(.*?)```", (ROOT / "docs/chat.md").read_text(), re.S)
    assert json.loads(server.ask(example)["choices"][0]["text"]) == {"blue": True}


def test_a_call_streams_as_it_is_written_and_keeps_its_id(server):
    # With logits, a chunk holds one token however slowly it is read.
    input = {"messages": QUESTION, "tools": TOOLS, "toolName": "get_weather", "logits": True}
    selection = CALLS + " toolCallDeltas { index callId name offset delta }"
    chunks = list(server.subscribe("chat", input | {"temperature": 0}, selection))
    calls = [call for chunk in chunks for call in chunk["toolCalls"]]
    assert len({(call["callId"], call["name"]) for call in calls}) == 1
    assert len({call["arguments"] for call in calls}) > 3
    assert all(calls[-1]["arguments"].startswith(call["arguments"]) for call in calls)
    assert json.loads(calls[-1]["arguments"])["city"] == "Paris"
    arguments = ""
    for delta in (delta for chunk in chunks for delta in chunk["toolCallDeltas"]):
        assert (delta["callId"], delta["offset"]) == (calls[0]["callId"], len(arguments))
        arguments += delta["delta"]
    assert arguments == calls[-1]["arguments"]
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
    reply = "Hm.\n</think>\n\nOk<tool_call>get_weather</tool_call>"
    input = {"messages": QUESTION, "forcedOutputTokens": byte_tokenizer().encode(reply)}
    input["tools"] = [{"name": "get_weather"}]
    with serve(tmp_path, tiny_folder, "--chat-template", file, "--tool-format", "glm") as server:
        assert server.ask("{ models { toolFormat } }") == [{"toolFormat": "glm"}]
        assert "tool format: glm" in server.output.read_text()
        usage = server.query("chat", input, "usage { reasoningTokens }")["usage"]
        assert usage == {"reasoningTokens": len("Hm.\n</think>")}
        deltas = server.subscribe("chat", input | {"logits": True}, "reasoningDelta")
        assert [chunk["reasoningDelta"] for chunk in deltas][:4] == ["H", "m", ".", ""]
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
