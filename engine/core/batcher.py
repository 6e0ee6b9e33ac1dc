"""Gives tasks their places in the batch, by turns among callers."""

import math
from collections import Counter, deque

from torchberry.api.events import Accepted
from torchberry.api.requests import Generate
from torchberry.engine.cache.manager import CacheManager
from torchberry.engine.core.drafter import Drafter, PromptLookupDrafter
from torchberry.engine.core.model_drafter import ModelDrafter
from torchberry.engine.core.step_loop import StepLoop
from torchberry.engine.inputs.plan import plan_generation
from torchberry.engine.loading.model import LoadedModel
from torchberry.engine.runners.interface import RunnerInfo
from torchberry.engine.sampling.device import DeviceSampler
from torchberry.engine.sampling.host import HostSampler
from torchberry.engine.scheduling.scheduler import Scheduler
from torchberry.engine.tasks.beam_search import BeamSearchTask
from torchberry.engine.tasks.samples import SampleTask
from torchberry.engine.tasks.task import Outlet, Task


def samples_on_device(info: RunnerInfo) -> bool:
    return info.runs_ahead or info.device.type != "cpu"


def _drafter_of(model: LoadedModel) -> Drafter:
    if model.draft:
        return ModelDrafter(model.draft, model.capacity.pages, model.vocabulary)
    return PromptLookupDrafter()


def prepare(
    model: LoadedModel, request: Generate, delivered: list[list[int]], outlet: Outlet
) -> Task:
    """The slow part of taking a request, which any thread may do."""
    plan = plan_generation(model, request)
    outlet.emit(Accepted(len(plan.prompt.ids)))
    if beams := request.controls.beams:
        return BeamSearchTask(model, plan, outlet, beams)
    return SampleTask(model, plan, outlet, delivered)


class Batcher:
    """It has no thread of its own, and only one thread may use it."""

    def __init__(self, model: LoadedModel, max_running: int) -> None:
        self.scheduler = Scheduler(
            CacheManager(model.runner.info.cache, model.capacity, model.idle_bytes)
        )
        on_device = samples_on_device(model.runner.info)
        sampler = (DeviceSampler if on_device else HostSampler)(model.vocabulary, model.tokenizer)
        drafter = _drafter_of(model) if model.speculates and not on_device else None
        self._loop = StepLoop(model.runner, self.scheduler, sampler, drafter)
        self._max_running = max_running
        self._queue: deque[Task] = deque()
        self._started: set[Task] = set()

    @property
    def running(self) -> int:
        """Any thread may read this."""
        running = set(self.scheduler.running[:])
        return sum(not running.isdisjoint(task.sequences) for task in list(self._started))

    @property
    def idle(self) -> bool:
        return not self._started and not self._queue

    @property
    def steps_left(self) -> float:
        """Until all its work has reached its length. Any thread may read this."""
        left = max((each.tokens_left for each in list(self._started)), default=math.inf)
        return math.inf if self._queue else left

    def add(self, task: Task) -> None:
        self._queue.append(task)

    def remove(self, task: Task) -> None:
        task.stop()
        self._started.discard(task)
        if task in self._queue:
            self._queue.remove(task)

    def _next_in_turn(self) -> Task:
        """The oldest of the caller who has the fewest places."""
        places = Counter(task.caller for task in self._started)
        task = min(self._queue, key=lambda task: places[task.caller])
        self._queue.remove(task)
        return task

    def step(self) -> bool:
        """False if there was nothing to run."""
        while self._queue and len(self._started) < self._max_running:
            task = self._next_in_turn()
            task.start(self.scheduler)
            if task.sequences:  # or an earlier attempt delivered all of it
                self._started.add(task)
        ran = self._loop.step(self._started)
        self._started = {task for task in self._started if task.sequences}
        return ran
