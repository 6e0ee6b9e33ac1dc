"""Continuous batching: admits sequences, cuts prompts into chunks, and preempts for pages."""

import sys
from collections import deque
from collections.abc import Container

from torchberry.engine.cache.keepers import Copy
from torchberry.engine.cache.manager import CacheManager
from torchberry.engine.cache.sequence import Segment, Sequence
from torchberry.engine.cache.spec import PAGE_SIZE

Batch = dict[Sequence, Segment]


class Scheduler:
    """Both lists are in order of arrival, and only the youngest is ever preempted.

    So the oldest sequence always gets its pages, and nothing waits for ever.
    """

    def __init__(self, cache: CacheManager) -> None:
        self.cache = cache
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self._oldest_first = False

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def fork(self, parent: Sequence, token: int) -> Sequence:
        """The parent and one more token. It has the parent's pages and its place in line."""
        child, line = self.cache.fork(parent), self._line_of(parent)
        child.tokens.append(token)
        line.insert(line.index(parent), child)
        return child

    def remove(self, sequence: Sequence) -> None:
        self._line_of(sequence).remove(sequence)
        self.cache.release(sequence)

    def schedule(
        self,
        prefill_budget: int,
        paused: Container[Sequence] = (),
        max_sequences: int = sys.maxsize,
    ) -> tuple[Batch, list[Copy]]:
        """Every sequence that is generating, and about `prefill_budget` tokens of prompts.

        Only the oldest `max_sequences` run. The blocks must first be copied, in order.
        """
        self._admit()
        chunks = self._chunks(prefill_budget, paused)
        batch: Batch = {}
        copies: list[Copy] = []
        for sequence in self.running:  # preemption shortens the list as we go
            count = 1 if sequence.pending == 1 else chunks.get(sequence, 0)
            if count and sequence not in paused and self._reserve(sequence, count, copies):
                batch[sequence] = sequence.segment(count)
                if len(batch) == max_sequences:
                    break
        return batch, copies

    def advance(self, batch: Batch) -> None:
        """Notes that the batch has run. A draft counts only later, once it has come true."""
        for sequence, segment in batch.items():
            self.cache.commit(sequence, min(segment.end, len(sequence.tokens)))

    def preempt_all(self) -> None:
        while self.running:
            self._preempt()

    def _line_of(self, sequence: Sequence) -> list[Sequence] | deque[Sequence]:
        return self.running if sequence in self.running else self.waiting

    def _admit(self) -> None:
        if self.waiting:
            for _ in self.cache.admit(self.running, self.waiting):
                self.running.append(self.waiting.popleft())

    def _chunks(self, budget: int, paused: Container[Sequence]) -> dict[Sequence, int]:
        """Short prompts go first, and on every other step the oldest, so that none starves."""
        prefilling = [s for s in self.running if s.pending > 1 and s not in paused]
        for sequence in prefilling:
            self.cache.match_prefix(sequence)
        self._oldest_first = not self._oldest_first
        ahead = int(self._oldest_first)
        chunks = {}
        under_way = set()
        for sequence in prefilling[:ahead] + sorted(prefilling[ahead:], key=lambda s: s.pending):
            page_hash = sequence.next_page_hash()
            if page_hash is not None and page_hash in under_way:
                continue  # another sequence computes this very page now: take it from the cache
            under_way.add(page_hash)
            fits = sequence.pending <= budget
            chunks[sequence] = sequence.pending if fits else budget - budget % PAGE_SIZE
            if (
                chunks[sequence]
                and sequence.computed + chunks[sequence] == sequence.layout.decoder_start
            ):
                chunks[sequence] += (
                    1  # an encoder's pages are written with its decoder's first token
                )
            chunks[sequence] = self.cache.chunk(sequence, chunks[sequence])
            budget = max(0, budget - chunks[sequence])
        return chunks

    def _reserve(self, sequence: Sequence, count: int, copies: list[Copy]) -> bool:
        """False if the sequence itself had to give way."""
        while not self.cache.reserve(sequence, count, copies):
            if self._preempt() is sequence:
                return False
        return True

    def _preempt(self) -> Sequence:
        """The youngest gives up its pages. Later it is prefilled again, or finds them cached."""
        sequence = self.running.pop()
        self.cache.release(sequence)
        self.waiting.appendleft(sequence)
        return sequence
