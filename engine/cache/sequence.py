"""A run of tokens, and how much of it the KV cache holds."""

import copy
import marshal
from hashlib import blake2b

from torchberry.engine.scheduling.batch import PAGE_SIZE, PLAIN, Layout, Segment, pages_for


class Sequence:
    def __init__(self, tokens: list[int], layout: Layout = PLAIN) -> None:
        self.tokens = tokens
        self.layout = layout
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

    def twin(self) -> "Sequence":
        twin = copy.copy(self)
        twin.tokens, twin.pages, twin._keys = self.tokens[:], self.pages[:], self._keys[:]
        return twin

    def key(self, page_index: int) -> bytes:
        """Stands for everything that decides what a full page holds."""
        while (known := len(self._keys)) <= page_index:
            before = self._keys[-1] if known else self._root()
            self._keys.append(self._hash(before, known * PAGE_SIZE, (known + 1) * PAGE_SIZE))
        return self._keys[page_index]

    def next_key(self) -> bytes | None:
        """Of the next page, if a cached one could stand in. The last token runs, for its logits."""
        if self.computed % PAGE_SIZE or self.pending <= PAGE_SIZE:
            return None
        return self.key(self.computed // PAGE_SIZE)

    def segment(self, count: int) -> Segment:
        end = self.computed + count
        wants_logits = end == len(self.tokens)
        return Segment(self.tokens, self.computed, end, self.pages, wants_logits, self.layout)

    def segment_with(self, draft: list[int]) -> Segment:
        """The last token and a draft of the next ones, which must fit the rest of its page."""
        tokens = self.tokens + draft
        return Segment(tokens, self.computed, len(tokens), self.pages, 1 + len(draft), self.layout)

    def _root(self) -> bytes:
        # An encoder reads both ways, so all of its input decides even the first page.
        return self._hash(self.layout.caller.encode(), 0, self.layout.source_length)

    def _hash(self, before: bytes, start: int, end: int) -> bytes:
        positions = list(self.layout.positions_of(start, end))
        inputs = before, self.tokens[start:end], positions, self.layout.embeddings_of(start, end)
        # Version 2 writes equal values alike, whether or not they are the same object.
        return blake2b(marshal.dumps(inputs, 2), digest_size=16).digest()
