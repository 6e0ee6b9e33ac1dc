"""A run of tokens, how much of it the KV cache holds, and the part of it that runs in a step."""

import copy
import marshal
from dataclasses import dataclass, field
from hashlib import blake2b

from torchberry.engine.cache.spec import PAGE_SIZE, Pool, pages_for


@dataclass(frozen=True, eq=False)
class Layout:
    """How a sequence's tokens enter the model, where that is not the usual way."""

    embeddings: dict[int, bytes] = field(default_factory=dict)
    """Packed float32 vectors that replace the embeddings of the tokens at these indices."""
    positions: list[int] = field(default_factory=list)
    """Of the first tokens. The rest follow on from the last of these."""
    source_length: int = 0
    """So many first tokens are an encoder's input. Filler follows, to the end of their page."""
    caller: str = ""
    """Only its own sequences may find these tokens in the prefix cache."""
    public_length: int = 0
    """So many first tokens are the server's own. Any caller may find their full pages."""

    @property
    def decoder_start(self) -> int:
        return pages_for(self.source_length) * PAGE_SIZE

    def positions_of(self, start: int, end: int) -> range | list[int]:
        given = len(self.positions)
        shift = self.positions[-1] + 1 - given if given else -self.decoder_start
        following = range(max(start, given) + shift, end + shift)
        return [*self.positions[start:end], *following] if start < given else following

    def embeddings_of(self, start: int, end: int) -> dict[int, bytes]:
        """By their distance from `start`."""
        indices = range(start, end) if self.embeddings else ()
        return {i - start: self.embeddings[i] for i in indices if i in self.embeddings}


PLAIN = Layout()


@dataclass(slots=True)
class Segment:
    """The tokens of one sequence that run in this step: `sequence[past:end]`."""

    sequence: list[int]
    past: int
    """The tokens before this are in the cache."""
    end: int
    pages: list[int]
    """Token i of the sequence is cached in `pages[i // PAGE_SIZE]`."""
    wants_logits: int
    """Of so many last tokens. It is above 1 only for a runner that verifies drafts."""
    layout: Layout = PLAIN
    window_pages: list[int] | None = None
    """The same table for layers with a window, if theirs is another."""
    state: int = 0
    """Where its recurrent state is, after `past` tokens. If that is 0, it may hold anything."""

    def __len__(self) -> int:
        return self.end - self.past

    @property
    def tokens(self) -> list[int]:
        return self.sequence[self.past : self.end]

    @property
    def positions(self) -> range | list[int]:
        return self.layout.positions_of(self.past, self.end)

    @property
    def embeddings(self) -> dict[int, bytes]:
        return self.layout.embeddings_of(self.past, self.end)


class Sequence:
    def __init__(self, tokens: list[int], layout: Layout = PLAIN) -> None:
        self.tokens = tokens
        self.layout = layout
        self._hashes: list[bytes] = []
        self.forget()

    def forget(self) -> None:
        """It holds nothing of the cache."""
        self.computed = 0
        self.cached = 0
        """How many of the computed tokens came from the prefix cache."""
        self.blocks: list[list[int]] = [[] for _ in Pool]
        self.known_prefix = 0
        """So many of its tokens began an earlier prompt too."""
        self.passing_snapshot = b""
        """The hash of one that is kept only until its next."""

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    def twin(self) -> "Sequence":
        twin = copy.copy(self)
        twin.tokens, twin._hashes = self.tokens[:], self._hashes[:]
        twin.blocks = [own[:] for own in self.blocks]
        return twin

    def page_hash(self, page_index: int) -> bytes:
        """Stands for everything that decides what a full page holds."""
        while (known := len(self._hashes)) <= page_index:
            before = self._hashes[-1] if known else self._root()
            self._hashes.append(self._hash(before, known * PAGE_SIZE, (known + 1) * PAGE_SIZE))
        return self._hashes[page_index]

    def next_page_hash(self) -> bytes | None:
        """Of the next page, if a cached one could stand in. The last token runs, for its logits."""
        if self.computed % PAGE_SIZE or self.pending <= PAGE_SIZE:
            return None
        return self.page_hash(self.computed // PAGE_SIZE)

    def segment(self, count: int) -> Segment:
        end = self.computed + count
        return self._segment(self.tokens, end, end == len(self.tokens))

    def segment_with(self, draft: list[int]) -> Segment:
        """The last token and a draft of the next ones."""
        tokens = self.tokens + draft
        return self._segment(tokens, len(tokens), 1 + len(draft))

    def _segment(self, tokens: list[int], end: int, wants_logits: int) -> Segment:
        pages, window_pages, states = self.blocks
        rest = wants_logits, self.layout, window_pages, states[0] if states else 0
        return Segment(tokens, self.computed, end, pages, *rest)

    def _root(self) -> bytes:
        # An encoder reads both ways, so all of its input decides even the first page.
        return self._hash(b"", 0, self.layout.source_length)

    def _hash(self, before: bytes, start: int, end: int) -> bytes:
        layout = self.layout
        owner = layout.caller if end > layout.public_length else None
        positions = list(layout.positions_of(start, end))
        inputs = before, owner, self.tokens[start:end], positions, layout.embeddings_of(start, end)
        # Version 2 writes equal values alike, whether or not they are the same object.
        return blake2b(marshal.dumps(inputs, 2), digest_size=16).digest()
