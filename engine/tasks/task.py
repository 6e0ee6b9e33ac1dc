"""One request in the engine: what its choices or its beams have in common."""

import abc
import math
from typing import Protocol

from torchberry.api.errors import as_failure
from torchberry.api.events import Ended, Event, Started
from torchberry.engine.cache.sequence import Sequence
from torchberry.engine.inputs.plan import Plan
from torchberry.engine.loading.model import LoadedModel
from torchberry.engine.sampling.interface import SampleRequest, Samples
from torchberry.engine.scheduling.scheduler import Scheduler


class Outlet(Protocol):
    """Where a request's events go."""

    @property
    def full(self) -> bool:
        """So much is unread that the request must wait."""

    def emit(self, event: Event) -> None: ...


class Task(abc.ABC):
    def __init__(self, model: LoadedModel, plan: Plan, outlet: Outlet) -> None:
        self.outlet = outlet
        self.caller = plan.prompt.layout.caller
        self.sequences: set[Sequence] = set()
        """Those in the scheduler. Once it has started, a task with none is over."""
        self._model = model
        self._plan = plan
        self._announced = False

    def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._begin()
        if not self.sequences:
            self.outlet.emit(Ended())

    @property
    def tokens_left(self) -> float:
        """How many more steps it takes at most, if that is known. Any thread may read this."""
        return math.inf

    def sample_requests(self, sequence: Sequence) -> list[SampleRequest]:
        """For the sequence's next row. With none, it takes the logits. Asking changes nothing."""
        return []

    def advance(self, sequence: Sequence, samples: Samples, row: int) -> None:
        if not self._announced:
            self._announced = True
            self.outlet.emit(Started(min(sequence.cached, len(self._plan.prompt.ids))))
        self._take(sequence, samples, row)
        if not self.sequences:
            self.outlet.emit(Ended())

    def room_after_next(self, sequence: Sequence) -> int:
        """How many more tokens the sequence may take after its next, if that one joins it."""
        return 0

    def forced_tokens(self, sequence: Sequence) -> list[int]:
        """Some that are all but known to come next. They are their own draft."""
        return []

    def stop(self) -> None:
        for sequence in list(self.sequences):
            self._remove(sequence)

    def fail(self, problem: Exception) -> None:
        self.stop()
        self.outlet.emit(as_failure(problem))

    @abc.abstractmethod
    def _begin(self) -> None: ...

    @abc.abstractmethod
    def _take(self, sequence: Sequence, samples: Samples, row: int) -> None: ...

    def _add(self, output: list[int]) -> Sequence:
        sequence = Sequence(self._plan.prompt.start + output, self._plan.prompt.layout)
        self._scheduler.add(sequence)
        self.sequences.add(sequence)
        return sequence

    def _fork(self, parent: Sequence, token: int) -> Sequence:
        child = self._scheduler.fork(parent, token)
        self.sequences.add(child)
        return child

    def _remove(self, sequence: Sequence) -> None:
        self._scheduler.remove(sequence)
        self.sequences.remove(sequence)
