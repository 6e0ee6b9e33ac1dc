"""Granite 3.1 to 3.3: one marker, and a JSON list of calls."""

from torchberry.engine.text.syntax import SPACE, ChatFormat, Either, Thinking, json_head

FORMAT = ChatFormat(
    name="granite",
    sign=r"<\|tool_call\|> followed by a JSON list",
    openers=("<|tool_call|>", "<tool_call>"),
    # The small ones often spell the marker as text, without its bars.
    begin=(Either("<|tool_call|>", "<tool_call>"), "["),
    head=("{", json_head()),
    tail="}",
    between=(",", SPACE),
    end="]",
    thinking=(Thinking("<think>", "</think>", "", ("<response>", "</response>")),),
)
