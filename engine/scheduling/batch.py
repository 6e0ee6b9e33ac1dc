"""What the scheduler hands to a runner."""

from collections.abc import Sequence
from dataclasses import dataclass, field

PAGE_SIZE = 16


def pages_for(token_count: int) -> int:
    return -(-token_count // PAGE_SIZE)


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

    @property
    def decoder_start(self) -> int:
        return pages_for(self.source_length) * PAGE_SIZE

    def positions_of(self, start: int, end: int) -> Sequence[int]:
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

    def __len__(self) -> int:
        return self.end - self.past

    @property
    def tokens(self) -> list[int]:
        return self.sequence[self.past : self.end]

    @property
    def positions(self) -> Sequence[int]:
        return self.layout.positions_of(self.past, self.end)

    @property
    def embeddings(self) -> dict[int, bytes]:
        return self.layout.embeddings_of(self.past, self.end)


def page_rows(page: int) -> slice:
    return slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE)
