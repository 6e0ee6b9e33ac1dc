"""The engine's step: schedule, run the model once, and give each generation its logits."""

import time
from collections import Counter, deque

from api.errors import as_failure
from api.events import Accepted
from api.requests import Generate
from engine.beam_generation import BeamGeneration
from engine.choices import Choices
from engine.generation import Generation, Outlet
from engine.model import Model
from engine.plan import plan_generation
from engine.scheduling.batch import PAGE_SIZE
from engine.scheduling.pages import PagePool
from engine.scheduling.scheduler import Scheduler

# Prompts are read in chunks of about this long, since streams and cancellations wait for a step.
CHUNK_SECONDS = 0.25
LEAST_CHUNK, MOST_CHUNK = 2 * PAGE_SIZE, 2048


def prepare(
    model: Model, request: Generate, delivered: list[list[int]], outlet: Outlet
) -> Generation:
    """The slow part of taking a request, which any thread may do."""
    plan = plan_generation(model, request)
    outlet.emit(Accepted(len(plan.prompt.ids)))
    if beams := request.controls.beams:
        return BeamGeneration(model, plan, outlet, beams)
    return Choices(model, plan, outlet, delivered)


class Batcher:
    """It has no thread of its own, and only one thread may use it."""

    def __init__(self, model: Model, max_running: int) -> None:
        self.scheduler = Scheduler(PagePool(model.page_count, model.most_idle_pages))
        self._runner = model.runner
        self._max_running = max_running
        self._queue: deque[Generation] = deque()
        self._started: set[Generation] = set()
        self._chunk = 8 * PAGE_SIZE

    @property
    def running(self) -> int:
        """Any thread may read this."""
        return len({sequence.owner for sequence in self.scheduler.running[:]})

    @property
    def idle(self) -> bool:
        return not self._started and not self._queue

    def add(self, generation: Generation) -> None:
        self._queue.append(generation)

    def remove(self, generation: Generation) -> None:
        generation.stop()
        self._started.discard(generation)
        if generation in self._queue:
            self._queue.remove(generation)

    def _next_in_turn(self) -> Generation:
        """The oldest of the caller who has the fewest places."""
        places = Counter(generation.caller for generation in self._started)
        generation = min(self._queue, key=lambda generation: places[generation.caller])
        self._queue.remove(generation)
        return generation

    def step(self) -> bool:
        """False if there was nothing to run."""
        while self._queue and len(self._started) < self._max_running:
            generation = self._next_in_turn()
            generation.start(self.scheduler)
            if generation.sequences:  # or an earlier attempt delivered all of it
                self._started.add(generation)
        paused = {s for each in self._started if each.outlet.full for s in each.sequences}
        batch, copies = self.scheduler.schedule(self._chunk, paused)
        if not batch:
            return False
        began = time.perf_counter()
        for source, target in copies:
            self._runner.copy_page(source, target)
        logits = self._runner.run(list(batch.values())).cpu().numpy()
        rows = sum(map(len, batch.values()))
        if rows >= len(batch) + PAGE_SIZE:
            fitting = int(rows * CHUNK_SECONDS / (time.perf_counter() - began))
            self._chunk = max(LEAST_CHUNK, min(fitting, 2 * self._chunk, MOST_CHUNK))
        self.scheduler.advance(batch)
        wanting = [sequence for sequence, segment in batch.items() if segment.wants_logits]
        for sequence, row in zip(wanting, logits, strict=True):
            generation = sequence.owner
            if sequence in generation.sequences:  # an earlier row may have ended it
                try:
                    generation.advance(sequence, row)
                except Exception as problem:
                    generation.stop()
                    generation.outlet.emit(as_failure(problem))
                if not generation.sequences:
                    self._started.discard(generation)
        return True
