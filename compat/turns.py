"""A history that comes as a list of blocks, as a chat's messages."""

import itertools
from collections.abc import Iterable

from torchberry.api.requests import Message, Role


def join_turns(blocks: Iterable[Message]) -> list[Message]:
    """Blocks of one role in a row are one turn. Each result of a tool is a turn of its own."""
    turns: list[Message] = []
    for role, run in itertools.groupby(blocks, lambda block: block.role):
        own = list(run)
        if role is Role.TOOL:
            turns += own
            continue
        calls = [call for block in own for call in block.tool_calls]
        text = paragraphs(block.content for block in own)
        reasoning = paragraphs(block.reasoning for block in own) or None
        content = None if calls and not text else text
        turns.append(Message(role, content, tool_calls=calls, reasoning=reasoning))
    return turns


def paragraphs(texts: Iterable[str | None]) -> str:
    return "\n\n".join(filter(None, texts))
