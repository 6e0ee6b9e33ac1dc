"""Messages and tools as a chat template takes them, and in our words where it takes no tools."""

import hashlib
import json
import re
from typing import Any

from torchberry.api.errors import bad_input
from torchberry.api.requests import Message
from torchberry.api.tools import Tool, ToolCall
from torchberry.engine.text.json_text import read_json
from torchberry.engine.text.syntax import CallSyntax, as_inner_text

Turn = dict[str, Any]

INSTRUCTIONS = """You can call these tools:
<tools>
%s
</tools>
To call one, write <tool_call>{"name": "the tool's name", "arguments": {...}}</tool_call>. \
Its result comes back between <tool_response> and </tool_response>."""


def read_tools(tools: list[Tool]) -> list[Turn]:
    def function(tool: Tool) -> Turn:
        fields = {
            "name": tool.name,
            "description": tool.description,
            "parameters": read_parameters(tool),
        }
        return {key: value for key, value in fields.items() if value is not None}

    return [{"type": "function", "function": function(tool)} for tool in tools]


def read_parameters(tool: Tool) -> Turn | None:
    if tool.parameters is None:
        return None
    schema = read_json(tool.parameters, "tools", f"The schema of {tool.name}")
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise bad_input("tools", f"The `parameters` of {tool.name} must describe an object.")
    return schema


def read_turns(messages: list[Message], short_ids: bool) -> list[Turn]:
    def id_of(given: str) -> str:
        """Mistral's templates take nine letters or digits, and nothing else."""
        fits = not short_ids or re.fullmatch("[A-Za-z0-9]{9}", given)
        return given if fits else hashlib.sha256(given.encode()).hexdigest()[:9]

    turns = []
    called: dict[str, str] = {}
    for index, message in enumerate(messages):
        turn: Turn = {"role": message.role.value, "content": message.content or ""}
        if message.tool_calls:
            turn["tool_calls"] = [
                {"id": id_of(call.call_id), "type": "function", "function": _function(call, index)}
                for call in message.tool_calls
            ]
            called |= {call.call_id: call.name for call in message.tool_calls}
        if message.tool_call_id:
            turn["tool_call_id"] = id_of(message.tool_call_id)
        if name := message.name or called.get(message.tool_call_id or ""):
            turn["name"] = name
        turns.append(turn)
    return turns


def _function(call: ToolCall, index: int) -> Turn:
    what = f"The `arguments` of a call in message {index}"
    arguments = read_json(call.arguments.strip() or "{}", "messages", what)
    if not isinstance(arguments, dict):
        raise bad_input("messages", f"{what} must be a JSON object.")
    return {"name": call.name, "arguments": arguments}


def with_calls_as_text(turns: list[Turn], syntax: CallSyntax) -> list[Turn]:
    """Results become part of the user's turn, since some templates need the roles to alternate."""
    plain: list[Turn] = []
    after_result = False
    for turn in turns:
        is_result = turn["role"] == "tool"
        if is_result:
            result = f"<tool_response>\n{as_inner_text(turn['content'])}\n</tool_response>"
            turn = {"role": "user", "content": result}
        elif "tool_calls" in turn:
            functions = [call["function"] for call in turn["tool_calls"]]
            calls = syntax.write([(each["name"], each["arguments"]) for each in functions])
            turn = {"role": "assistant", "content": f"{turn['content']}\n{calls}".lstrip()}
        if after_result and turn["role"] == "user":
            turn = {"role": "user", "content": f"{plain.pop()['content']}\n{turn['content']}"}
        plain.append(turn)
        after_result = is_result
    return plain


def with_tools_as_text(turns: list[Turn], tools: list[Turn], role: str) -> list[Turn]:
    """`role` is that of the opening turn that describes them."""
    lines = (as_inner_text(json.dumps(tool["function"], ensure_ascii=False)) for tool in tools)
    text = INSTRUCTIONS % "\n".join(lines)
    if turns[0]["role"] != role:
        return [{"role": role, "content": text}, *turns]
    own = turns[0]["content"]
    content = f"{own}\n\n{text}" if role == "system" else f"{text}\n\n{own}"
    return [turns[0] | {"content": content}, *turns[1:]]
