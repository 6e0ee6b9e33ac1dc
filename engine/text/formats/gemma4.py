"""Gemma 4: an object with bare keys, whose strings stand between tokens of their own."""

from torchberry.engine.text.syntax import NAME, ChatFormat, LiteralArguments, Thinking

FORMAT = ChatFormat(
    name="gemma4",
    sign=r"<\|tool_call>call:",
    openers=("<|tool_call>",),
    head=("<|tool_call>call:", NAME),
    arguments=LiteralArguments("{", ":", "}", quote='<|"|>', sorts_keys=True),
    tail="<tool_call|>",
    between=(),
    thinking=(Thinking("<|channel>thought", "<channel|>", gap=""),),
    end_token="<|tool_response>",
)
