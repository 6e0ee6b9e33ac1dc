"""Continuous batching: admits sequences, cuts prompts into chunks, and preempts for pages."""

import sys
from collections import deque
from collections.abc import Container

from torchberry.engine.cache.pages import PagePool
from torchberry.engine.cache.sequence import Sequence
from torchberry.engine.scheduling.batch import PAGE_SIZE, Segment, pages_for

Batch = dict[Sequence, Segment]
Copies = list[tuple[int, int]]
"""Pages, from and to."""


class Scheduler:
    """Both lists are in order of arrival, and only the youngest is ever preempted.

    So the oldest sequence always gets its pages, and nothing waits for ever.
    """

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self._oldest_first = False

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def fork(self, parent: Sequence, token: int) -> Sequence:
        """The parent and one more token. It has the parent's pages and its place in line."""
        child, line = parent.twin(), self._line_of(parent)
        child.tokens.append(token)
        self.pool.share(child.pages)
        line.insert(line.index(parent), child)
        return child

    def remove(self, sequence: Sequence) -> None:
        self._line_of(sequence).remove(sequence)
        self._release(sequence)

    def schedule(
        self, prompt_budget: int, paused: Container[Sequence] = (), most: int = sys.maxsize
    ) -> tuple[Batch, Copies]:
        """Every sequence that is generating, and about `prompt_budget` tokens of prompts.

        Only the oldest `most` run. The pages must be copied, in order, before the batch runs.
        """
        self._admit()
        chunks = self._chunks(prompt_budget, paused)
        batch: Batch = {}
        copies: Copies = []
        for sequence in self.running:  # preemption shortens the list as we go
            count = 1 if sequence.pending == 1 else chunks.get(sequence, 0)
            if count and sequence not in paused and self._give_pages(sequence, count, copies):
                batch[sequence] = sequence.segment(count)
                if len(batch) == most:
                    break
        return batch, copies

    def advance(self, batch: Batch) -> None:
        """Notes that the batch has run, and publishes the pages that it filled."""
        for sequence, segment in batch.items():
            self.confirm(sequence, min(segment.end, len(sequence.tokens)))

    def confirm(self, sequence: Sequence, end: int) -> None:
        """The cache holds the tokens up to `end`. A draft counts only once it has come true."""
        for index in range(sequence.computed // PAGE_SIZE, end // PAGE_SIZE):
            self.pool.publish(sequence.pages[index], sequence.key(index))
        sequence.computed = end

    def preempt_all(self) -> None:
        while self.running:
            self._preempt()

    def _line_of(self, sequence: Sequence) -> list[Sequence] | deque[Sequence]:
        return self.running if sequence in self.running else self.waiting

    def _admit(self) -> None:
        if not self.waiting:
            return
        # A spare page for each running sequence keeps a newcomer from being preempted at once.
        promised = sum(sequence.missing_pages + 1 for sequence in self.running)
        while self.waiting and promised + self.waiting[0].missing_pages <= self.pool.available:
            sequence = self.waiting.popleft()
            self.running.append(sequence)
            self._take_cached(sequence)
            promised += sequence.missing_pages + 1

    def _chunks(self, budget: int, paused: Container[Sequence]) -> dict[Sequence, int]:
        """Short prompts go first, and on every other step the oldest, so that none starves."""
        reading = [s for s in self.running if s.pending > 1 and s not in paused]
        for sequence in reading:
            self._take_cached(sequence)
        self._oldest_first = not self._oldest_first
        ahead = int(self._oldest_first)
        chunks = {}
        under_way = set()
        for sequence in reading[:ahead] + sorted(reading[ahead:], key=lambda s: s.pending):
            key = sequence.next_key()
            if key is not None and key in under_way:
                continue  # another sequence computes this very page now: take it from the cache
            under_way.add(key)
            fits = sequence.pending <= budget
            chunks[sequence] = sequence.pending if fits else budget - budget % PAGE_SIZE
            if budget and (source := sequence.layout.decoder_start - sequence.computed) > 0:
                chunks[sequence] = max(chunks[sequence], source + 1)  # an encoder runs whole
            budget = max(0, budget - chunks[sequence])
        return chunks

    def _take_cached(self, sequence: Sequence) -> None:
        while (key := sequence.next_key()) and (page := self.pool.take_published(key)) is not None:
            sequence.pages.append(page)
            sequence.computed += PAGE_SIZE
            sequence.cached += PAGE_SIZE

    def _give_pages(self, sequence: Sequence, count: int, copies: Copies) -> bool:
        def must_copy() -> bool:
            """A fork shares its parent's last page until one of them writes to it."""
            return bool(sequence.computed % PAGE_SIZE) and self.pool.is_shared(sequence.pages[-1])

        needed = pages_for(sequence.computed + count) - len(sequence.pages)
        while self.pool.available < needed + must_copy():
            if self._preempt() is sequence:
                return False
        if must_copy():
            shared, sequence.pages[-1] = sequence.pages[-1], self.pool.take()
            copies.append((shared, sequence.pages[-1]))
            self.pool.release([shared])
        sequence.pages.extend(self.pool.take() for _ in range(needed))
        return True

    def _preempt(self) -> Sequence:
        """The youngest gives up its pages. Later it reads them again, or finds them cached."""
        sequence = self.running.pop()
        self._release(sequence)
        self.waiting.appendleft(sequence)
        return sequence

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        sequence.pages, sequence.computed, sequence.cached = [], 0, 0
