"""A run of tokens, and how much of it the KV cache holds."""

from array import array
from hashlib import blake2b

from engine.scheduling.batch import PAGE_SIZE, Segment, pages_for


class Sequence:
    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        self.computed = 0
        self.cached = 0
        """How many of the computed tokens came from the prefix cache."""
        self.pages: list[int] = []
        self._keys: list[bytes] = []

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def missing_pages(self) -> int:
        return pages_for(len(self.tokens)) - len(self.pages)

    def key(self, page_index: int) -> bytes:
        """Stands for everything that decides what a full page holds."""
        while (known := len(self._keys)) <= page_index:
            tokens = array("i", self.tokens[known * PAGE_SIZE : (known + 1) * PAGE_SIZE])
            before = self._keys[-1] if known else b""
            self._keys.append(blake2b(before + tokens.tobytes(), digest_size=16).digest())
        return self._keys[page_index]

    def next_key(self) -> bytes | None:
        """Of the next page, if a cached one could stand in. The last token runs, for its logits."""
        if self.computed % PAGE_SIZE or self.pending <= PAGE_SIZE:
            return None
        return self.key(self.computed // PAGE_SIZE)

    def segment(self, count: int) -> Segment:
        start, end = self.computed, self.computed + count
        tokens = self.tokens[start:end]
        return Segment(tokens, range(start, end), start, self.pages, end == len(self.tokens))
