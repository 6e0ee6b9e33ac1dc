"""Continuous batching: admits sequences, cuts prompts into chunks, and preempts for pages."""

from collections import deque

from engine.scheduling.batch import PAGE_SIZE, Segment, pages_for
from engine.scheduling.pages import PagePool
from engine.scheduling.sequence import Sequence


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

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._release(sequence)

    def schedule(self, prompt_budget: int) -> dict[Sequence, Segment]:
        """Every sequence that is generating, and up to `prompt_budget` tokens of prompts."""
        self._admit()
        chunks = self._chunks(prompt_budget)
        batch = {}
        for sequence in self.running:  # preemption shortens the list as we go
            count = 1 if sequence.pending == 1 else chunks.get(sequence, 0)
            if count and self._give_pages(sequence, count):
                batch[sequence] = sequence.segment(count)
        return batch

    def advance(self, batch: dict[Sequence, Segment]) -> None:
        """Notes that the batch has run, and publishes the pages that it filled."""
        for sequence, segment in batch.items():
            sequence.computed += len(segment.tokens)
            for index in range(segment.past // PAGE_SIZE, sequence.computed // PAGE_SIZE):
                self.pool.publish(sequence.pages[index], sequence.key(index))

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

    def _chunks(self, budget: int) -> dict[Sequence, int]:
        """Short prompts go first, and on every other step the oldest, so that none starves."""
        reading = [sequence for sequence in self.running if sequence.pending > 1]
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
            budget -= chunks[sequence]
        return chunks

    def _take_cached(self, sequence: Sequence) -> None:
        while (key := sequence.next_key()) and (page := self.pool.take_published(key)) is not None:
            sequence.pages.append(page)
            sequence.computed += PAGE_SIZE
            sequence.cached += PAGE_SIZE

    def _give_pages(self, sequence: Sequence, count: int) -> bool:
        needed = pages_for(sequence.computed + count) - len(sequence.pages)
        while self.pool.available < needed:
            if self._preempt() is sequence:
                return False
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
