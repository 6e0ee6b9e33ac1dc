"""Gives generations their places in the batch, and takes the engine's steps."""

import math
from collections import Counter, deque

from torchberry.api.events import Accepted
from torchberry.api.requests import Generate
from torchberry.engine.beam_generation import BeamGeneration
from torchberry.engine.choices import Choices
from torchberry.engine.generation import Generation, Outlet
from torchberry.engine.model import Model
from torchberry.engine.plan import plan_generation
from torchberry.engine.runners.interface import Traits
from torchberry.engine.scheduling.pages import PagePool
from torchberry.engine.scheduling.scheduler import Scheduler
from torchberry.engine.steps.device import DeviceSteps
from torchberry.engine.steps.host import HostSteps


def picks_on_device(traits: Traits) -> bool:
    return traits.runs_ahead or traits.device.type != "cpu"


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
        steps = DeviceSteps if picks_on_device(model.runner.traits) else HostSteps
        self._steps = steps(model, self.scheduler)
        self._max_running = max_running
        self._queue: deque[Generation] = deque()
        self._started: set[Generation] = set()

    @property
    def running(self) -> int:
        """Any thread may read this."""
        return len({sequence.owner for sequence in self.scheduler.running[:]})

    @property
    def idle(self) -> bool:
        return not self._started and not self._queue

    @property
    def steps_left(self) -> float:
        """Until all its work has reached its length. Any thread may read this."""
        left = max((each.tokens_left for each in list(self._started)), default=math.inf)
        return math.inf if self._queue else left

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
        ran = self._steps.step(paused)
        self._started = {generation for generation in self._started if generation.sequences}
        return ran
