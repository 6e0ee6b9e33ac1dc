"""LFM2 and LFM2.5: a Python list of calls."""

from torchberry.engine.text.syntax import NAME, SPACE, ChatFormat, LiteralArguments

FORMAT = ChatFormat(
    name="lfm2",
    sign=r"<\|tool_call_start\|>|List of tools: (<\|tool_list_start\|>)?\[",
    openers=("<|tool_call_start|>",),
    begin="<|tool_call_start|>[",
    head=NAME,
    arguments=LiteralArguments(),
    between=(",", SPACE),
    end="]<|tool_call_end|>",
)
