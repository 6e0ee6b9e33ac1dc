"""The order in which callers get what there is too little of."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def by_turns(items: Iterable[T], caller_of: Callable[[T], str]) -> list[T]:
    """Each caller's first, then each caller's second, and so on. Otherwise the order is kept."""
    seen = Counter[str]()

    def turn(item: T) -> int:
        seen[caller := caller_of(item)] += 1
        return seen[caller]

    return sorted(items, key=turn)
