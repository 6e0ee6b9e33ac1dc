"""The engine's step: schedule, run the model once, and give each generation its logits."""

import time
from collections import deque

from api.errors import as_failure
from api.events import Ended
from engine.generation import Generation
from engine.model import Model
from engine.scheduling.batch import PAGE_SIZE
from engine.scheduling.pages import PagePool
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import Sequence

# Prompts are read in chunks of about this long, since streams and cancellations wait for a step.
CHUNK_SECONDS = 0.25
LEAST_CHUNK, MOST_CHUNK = 2 * PAGE_SIZE, 2048


class Batcher:
    """It has no thread of its own, and only one thread may use it."""

    def __init__(self, model: Model, max_running: int) -> None:
        self.scheduler = Scheduler(PagePool(model.page_count, model.most_idle_pages))
        self._runner = model.runner
        self._max_running = max_running
        self._queue: deque[Generation] = deque()
        self._owners: dict[Sequence, Generation] = {}
        self._chunk = 8 * PAGE_SIZE

    @property
    def running(self) -> int:
        """Any thread may read this."""
        return len(self.scheduler.running)

    @property
    def idle(self) -> bool:
        return not self._owners and not self._queue

    def add(self, generation: Generation) -> None:
        if generation.finished:  # an earlier attempt delivered all of it
            generation.emit(Ended())
        else:
            self._queue.append(generation)

    def remove(self, generation: Generation) -> None:
        if self._owners.pop(generation.sequence, None):
            self.scheduler.remove(generation.sequence)
        elif generation in self._queue:
            self._queue.remove(generation)

    def step(self) -> None:
        while self._queue and len(self._owners) < self._max_running:
            generation = self._queue.popleft()
            self._owners[generation.sequence] = generation
            self.scheduler.add(generation.sequence)
        batch = self.scheduler.schedule(self._chunk)
        if not batch:
            return
        began = time.perf_counter()
        logits = self._runner.run(list(batch.values())).cpu().numpy()
        rows = sum(len(segment.tokens) for segment in batch.values())
        if rows >= len(batch) + PAGE_SIZE:
            fitting = int(rows * CHUNK_SECONDS / (time.perf_counter() - began))
            self._chunk = max(LEAST_CHUNK, min(fitting, 2 * self._chunk, MOST_CHUNK))
        self.scheduler.advance(batch)
        wanting = [sequence for sequence, segment in batch.items() if segment.wants_logits]
        for sequence, row in zip(wanting, logits, strict=True):
            generation = self._owners[sequence]
            try:
                generation.advance(row)
            except Exception as problem:
                generation.emit(as_failure(problem))
                generation.finished = True
            if generation.finished:
                self.remove(generation)
