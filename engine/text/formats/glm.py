"""GLM 4.5 and later: the function's name, and then a tag for each key and each value."""

from torchberry.engine.text.syntax import LINE, NAME, ChatFormat, Either, TaggedArguments

FORMAT = ChatFormat(
    name="glm",
    sign=r"<arg_key>",
    openers=("<tool_call>",),
    head=("<tool_call>", NAME),
    arguments=TaggedArguments(
        (LINE, "<arg_key>"), ("</arg_key>", LINE, "<arg_value>"), Either("</arg_value>")
    ),
    tail=(LINE, "</tool_call>"),
    between=LINE,
    end=LINE,
    end_token="<|observation|>",
)
