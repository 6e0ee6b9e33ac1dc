"""A step that waits for its logits, and picks each token on the host."""

import sys
import time
from collections.abc import Container

from torchberry.engine.cache.sequence import Sequence
from torchberry.engine.core.prefill_budget import PrefillBudget
from torchberry.engine.loading.model import LoadedModel
from torchberry.engine.sampling.host import outcome_of
from torchberry.engine.sampling.probs import Scores
from torchberry.engine.scheduling.batch import PAGE_SIZE, Segment
from torchberry.engine.scheduling.scheduler import Batch, Scheduler

DRAFT_ROWS = 16
"""Up to so many rows, a step's time goes mostly on reading the weights, and guesses ride along."""


class HostSteps:
    def __init__(self, model: LoadedModel, scheduler: Scheduler) -> None:
        self._model = model
        self._scheduler = scheduler
        self._pace = PrefillBudget(sys.maxsize)

    def step(self, paused: Container[Sequence]) -> bool:
        runner = self._model.runner
        batch, copies = self._scheduler.schedule(self._pace.chunk, paused)
        if not batch:
            return False
        if self._model.speculates:
            _add_guesses(batch)
        began = time.perf_counter()
        for source, target in copies:
            runner.copy_page(source, target)
        logits = runner.run(list(batch.values())).numpy()
        self._pace.ran(batch, began)
        self._scheduler.advance(batch)
        first = 0
        for sequence, segment in batch.items():
            self._deliver(sequence, segment, logits[first : first + segment.wants_logits])
            first += segment.wants_logits
        return True

    def _deliver(self, sequence: Sequence, segment: Segment, logits: Scores) -> None:
        """Each token is chosen as ever. A guess's row is used only if the guess was that token."""
        task, model = sequence.owner, self._model
        for end, row in enumerate(logits, segment.end - len(logits) + 1):
            if not task.holds(sequence):  # an earlier row has ended it
                return
            if end > sequence.computed:
                if sequence.tokens[-1] != segment.sequence[end - 1]:
                    return
                self._scheduler.confirm(sequence, end)
            try:
                draws = task.draws(sequence)
                task.advance(sequence, outcome_of(row, draws, model.vocabulary, model.tokenizer))
            except Exception as problem:
                task.fail(problem)


def _add_guesses(batch: Batch) -> None:
    """They stay inside their sequence's last page, so a wrong one has nothing to give back."""
    each = (DRAFT_ROWS - sum(map(len, batch.values()))) // len(batch)
    for sequence, segment in batch.items():
        most = min(each, -segment.end % PAGE_SIZE) if sequence.pending == 1 else 0
        if most > 0 and (guesses := sequence.owner.guess(sequence, caution=len(batch))):
            batch[sequence] = sequence.guessing(guesses[:most])
