"""Hermes, Qwen 2.5 and 3, SmolLM3 and Granite 4: a JSON object between tags."""

from torchberry.engine.text.syntax import LINE, ChatFormat, json_head

FORMAT = ChatFormat(
    name="hermes",
    sign=r"<tool_call>\s*\{",
    openers=("<tool_call>",),
    head=("<tool_call>", LINE, "{", json_head()),
    tail=("}", LINE, "</tool_call>"),
    between=LINE,
    end=LINE,
)
