"""DeepSeek V3, R1 and V3.1: markers round each call, whose JSON the first two also fence."""

from torchberry.engine.text.syntax import LINE, NAME, ChatFormat, Either

FORMAT = ChatFormat(
    name="deepseek",
    sign="<｜tool▁calls▁begin｜>",
    openers=("<｜tool▁calls▁begin｜>",),
    begin="<｜tool▁calls▁begin｜>",
    head=(
        "<｜tool▁call▁begin｜>",
        Either((NAME, "<｜tool▁sep｜>"), ("function<｜tool▁sep｜>", NAME, "\n```json")),
    ),
    tail=(Either("", "\n```"), "<｜tool▁call▁end｜>"),
    between=LINE,
    end="<｜tool▁calls▁end｜>",
)
