"""Qwen3-Coder, Qwen 3.5 and Nemotron 3: a tag for the function, and one for each argument."""

from torchberry.engine.text.syntax import LINE, NAME, ChatFormat, Either, TaggedArguments

FORMAT = ChatFormat(
    name="qwen-xml",
    sign=r"<tool_call>\s*<function=",
    openers=("<tool_call>",),
    head=("<tool_call>", LINE, "<function=", NAME, ">"),
    arguments=TaggedArguments((LINE, "<parameter="), ">", Either("</parameter>"), padding="\n"),
    tail=(LINE, "</function>", LINE, "</tool_call>"),
    between=LINE,
    end=LINE,
)
