"""gpt-oss: a reply is a series of messages, each with a header that names its channel."""

from torchberry.engine.text.syntax import NAME, SPACE, ChatFormat, Either, Thinking

NEXT_MESSAGE = "<|end|><|start|>assistant"

FORMAT = ChatFormat(
    name="gpt-oss",
    sign=r"to=functions\..*<\|channel\|>",
    openers=("<|channel|>commentary to=", "to=functions."),
    late_openers=(),
    # The models name the recipient after the channel, and their template names it before.
    head=(
        Either(
            ("<|channel|>commentary to=functions.", NAME),
            (SPACE, "to=functions.", NAME, "<|channel|>commentary"),
        ),
        Either(" <|constrain|>json", "<|constrain|>json", " json", ""),
        "<|message|>",
    ),
    thinking=(Thinking("<|channel|>analysis<|message|>", NEXT_MESSAGE, gap=""),),
    answer_headers=(
        "<|channel|>final<|message|>",
        "<|channel|>final <|constrain|>json<|message|>",
        "<|channel|>commentary<|message|>",
    ),
    text_closer=NEXT_MESSAGE,
    end_token="<|call|>",
)
