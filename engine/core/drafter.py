"""Drafts: tokens that may well come next, which run beside a sequence's last one.

Each token is sampled as ever, and a draft's row is used only if the draft was that token. So
speculation changes no result.
"""

import itertools
from typing import Protocol
from weakref import WeakKeyDictionary

from torchberry.engine.cache.sequence import Sequence

MATCH_LENGTHS = (3, 4, 6, 9, 16)


class Drafter(Protocol):
    def draft(self, sequence: Sequence, batch_size: int) -> list[int]: ...


class PromptLookupDrafter:
    """Expects a text to go on as it did when it last ended this way."""

    def __init__(self) -> None:
        # Tokens are kept as characters, which Python searches quickly.
        self._texts: WeakKeyDictionary[Sequence, str] = WeakKeyDictionary()

    def draft(self, sequence: Sequence, batch_size: int) -> list[int]:
        """The longer the match and the emptier the batch, the longer the draft."""
        tokens, text = sequence.tokens, self._texts.get(sequence, "")
        text = self._texts[sequence] = text + "".join(map(chr, tokens[len(text) :]))
        following = count = 0
        for length in MATCH_LENGTHS:
            start = text.rfind(text[-length:], 0, -1)
            if start < 0:
                break
            following, count = start + length, (length - 1) // batch_size
        # A match close to the end is a loop, which is expected to go round again.
        return list(itertools.islice(itertools.cycle(tokens[following : following + count]), count))
