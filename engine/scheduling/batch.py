"""What the scheduler hands to a runner."""

from collections.abc import Sequence
from dataclasses import dataclass

PAGE_SIZE = 16


def pages_for(token_count: int) -> int:
    return -(-token_count // PAGE_SIZE)


@dataclass(slots=True)
class Segment:
    """The tokens of one sequence that run in this step."""

    tokens: list[int]
    positions: Sequence[int]
    past: int
    """How many tokens before these are in the cache."""
    pages: list[int]
    """Token i of the sequence is cached in `pages[i // PAGE_SIZE]`."""
    wants_logits: bool
    """Of the last token."""
