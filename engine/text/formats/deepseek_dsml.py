"""DeepSeek V3.2 and V4: tags for the calls and their arguments, whose names vary by release."""

from torchberry.engine.text.syntax import LINE, NAME, ChatFormat, Either, TaggedArguments

BLOCKS = ("tool_calls>", "function_calls>", " calls>")
OPENERS = tuple(f"<｜DSML｜{block}" for block in BLOCKS)


def _tag(opening: str, rest: str) -> Either:
    return Either(f"{opening}｜DSML｜{rest}", f"{opening}｜DSML｜ {rest}")


FORMAT = ChatFormat(
    name="deepseek-dsml",
    sign="<｜DSML｜ ?invoke",
    openers=OPENERS,
    begin=Either(*OPENERS),
    head=(LINE, _tag("<", 'invoke name="'), NAME, '">'),
    arguments=TaggedArguments(
        (LINE, _tag("<", 'parameter name="')),
        ('" string="', Either("true", "false"), '">'),
        _tag("</", "parameter>"),
    ),
    tail=(LINE, _tag("</", "invoke>")),
    between=(),
    end=(LINE, "</｜DSML｜", Either(*BLOCKS)),
)
