"""Prompt lookup: guesses that a text will go on as it did when it last ended this way."""

import itertools

MATCH_LENGTHS = (3, 4, 6, 9, 16)


class PromptLookupDrafter:
    """For one sequence. Its tokens are kept as characters, which Python searches quickly."""

    def __init__(self) -> None:
        self._text = ""

    def guess(self, tokens: list[int], caution: int) -> list[int]:
        """The longer the match, the more are ventured: one for every `caution` tokens of it."""
        self._text += "".join(map(chr, tokens[len(self._text) :]))
        following = count = 0
        for length in MATCH_LENGTHS:
            start = self._text.rfind(self._text[-length:], 0, -1)
            if start < 0:
                break
            following, count = start + length, (length - 1) // caution
        # A match close to the end is a loop, which is guessed to go round again.
        return list(itertools.islice(itertools.cycle(tokens[following : following + count]), count))
