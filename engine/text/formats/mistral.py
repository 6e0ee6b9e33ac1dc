"""Mistral 7B and Nemo: one marker, and a JSON list of calls."""

from torchberry.engine.text.syntax import CALL_ID, SPACE, ChatFormat, Either, json_head

FORMAT = ChatFormat(
    name="mistral",
    sign=r"\[TOOL_CALLS\]\s*\[",
    openers=("[TOOL_CALLS]",),
    begin=("[TOOL_CALLS]", SPACE, "["),
    head=("{", json_head()),
    tail=(Either("", (', "id": "', CALL_ID, '"')), "}"),
    between=(",", SPACE),
    end="]",
    short_ids=True,
)
