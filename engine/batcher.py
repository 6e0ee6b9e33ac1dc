"""The engine's step: schedule, run the model once, and give each generation its logits."""

import time
from collections import Counter, deque

from api.errors import as_failure
from api.events import Accepted
from api.requests import Generate
from engine.beam_generation import BeamGeneration
from engine.choices import Choices
from engine.decoding.sampling import Scores
from engine.generation import Generation, Outlet
from engine.model import Model
from engine.plan import plan_generation
from engine.scheduling.batch import PAGE_SIZE, Segment
from engine.scheduling.pages import PagePool
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import Sequence

# Prompts are read in chunks of about this long, since streams and cancellations wait for a step.
CHUNK_SECONDS = 0.25
LEAST_CHUNK, MOST_CHUNK = 2 * PAGE_SIZE, 2048
GUESSING_ROWS = 16
"""Up to so many rows, a step's time goes mostly on reading the weights, and guesses ride along."""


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
        self._speculates = model.speculates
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
        if self._speculates:
            _add_guesses(batch)
        began = time.perf_counter()
        for source, target in copies:
            self._runner.copy_page(source, target)
        logits = self._runner.run(list(batch.values())).cpu().numpy()
        rows = sum(map(len, batch.values()))
        if rows >= len(batch) + PAGE_SIZE:
            fitting = int(rows * CHUNK_SECONDS / (time.perf_counter() - began))
            self._chunk = max(LEAST_CHUNK, min(fitting, 2 * self._chunk, MOST_CHUNK))
        self.scheduler.advance(batch)
        first = 0
        for sequence, segment in batch.items():
            self._deliver(sequence, segment, logits[first : first + segment.wants_logits])
            first += segment.wants_logits
        return True

    def _deliver(self, sequence: Sequence, segment: Segment, logits: Scores) -> None:
        """Each token is chosen as ever. A guess's row is used only if the guess was that token."""
        generation = sequence.owner
        for end, row in enumerate(logits, segment.end - len(logits) + 1):
            if sequence not in generation.sequences:  # an earlier row has ended it
                return
            if end > sequence.computed:
                if sequence.tokens[-1] != segment.sequence[end - 1]:
                    return
                self.scheduler.confirm(sequence, end)
            try:
                generation.advance(sequence, row)
            except Exception as problem:
                generation.stop()
                generation.outlet.emit(as_failure(problem))
            if not generation.sequences:
                self._started.discard(generation)


def _add_guesses(batch: dict[Sequence, Segment]) -> None:
    """They stay inside their sequence's last page, so a wrong one has nothing to give back."""
    each = (GUESSING_ROWS - sum(map(len, batch.values()))) // len(batch)
    for sequence, segment in batch.items():
        most = min(each, -segment.end % PAGE_SIZE) if sequence.pending == 1 else 0
        if most > 0 and (guesses := sequence.owner.guess(sequence, caution=len(batch))):
            batch[sequence] = sequence.guessing(guesses[:most])
