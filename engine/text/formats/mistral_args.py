"""Mistral Small 3.2 and later: a marker before each call's name, and one before its JSON."""

from torchberry.engine.text.syntax import CALL_ID, NAME, ChatFormat, Either

FORMAT = ChatFormat(
    name="mistral-args",
    sign=r"\[TOOL_CALLS\].*\[ARGS\]",
    openers=("[TOOL_CALLS]",),
    head=("[TOOL_CALLS]", NAME, Either("", ("[CALL_ID]", CALL_ID)), "[ARGS]"),
    between=(),
    short_ids=True,
)
