"""Steps that keep a device busy: the host deals with one while the device computes the next.

    device   | forward n | pick n | forward n+1                        | pick n+1 | forward n+2
    host       launch n+1, wait   | deliver n, queue pick n+1, launch n+2, wait   |

Forward n+1 reads its tokens from pick n, on the device. Pick n+1 is queued only once the host has
those tokens, so penalties, bans and grammars see the true history. A sequence that turns out to
have ended at n costs one wasted row.
"""

import time
from collections.abc import Container
from dataclasses import dataclass
from typing import cast

import torch

from torchberry.engine.cache.sequence import Sequence
from torchberry.engine.core.prefill_budget import PrefillBudget
from torchberry.engine.loading.model import LoadedModel
from torchberry.engine.runners.interface import MAX_SEQUENCES, AheadRunner
from torchberry.engine.sampling.device import DeviceSamples
from torchberry.engine.sampling.host import SampleRequest
from torchberry.engine.scheduling.scheduler import Batch, Copies, Scheduler


@dataclass
class _Flight:
    """A step whose tokens have not reached the host."""

    batch: Batch
    began: float
    rows: dict[Sequence, int]
    picking: DeviceSamples


class DeviceSteps:
    def __init__(self, model: LoadedModel, scheduler: Scheduler) -> None:
        self._model = model
        self._scheduler = scheduler
        self._pace = PrefillBudget(MAX_SEQUENCES)
        self._flight: _Flight | None = None

    def step(self, paused: Container[Sequence]) -> bool:
        info, earlier = self._model.runner.info, self._flight
        if info.device.type == "cuda":
            torch.cuda.set_device(info.device)  # which each thread must say for itself
        ahead = self._stand_in_for_picks()
        batch, copies = self._scheduler.schedule(self._pace.chunk, paused, self._pace.sequences)
        began = time.perf_counter()
        logits = self._launch(batch, copies, bool(ahead)) if batch else None
        for sequence in ahead:
            sequence.tokens.pop()
        if logits is not None:
            self._scheduler.advance(batch)
        elif batch:
            # Before any delivery, which might fork a sequence whose new pages were never written.
            self._scheduler.preempt_all()
        self._land()
        if batch and (logits is None or not self._queue_picks(batch, logits, began)):
            self._pace.ran_out_of_memory(batch, self._scheduler)
        if not info.runs_ahead:
            self._land()
        return bool(batch or earlier)

    def _stand_in_for_picks(self) -> list[Sequence]:
        """While the step is scheduled and launched, `~row` is their last token."""
        ahead = []
        for sequence, row in self._flight.rows.items() if self._flight else ():
            task = sequence.owner
            if task.holds(sequence) and not sequence.pending and task.goes_on(sequence):
                sequence.tokens.append(~row)
                ahead.append(sequence)
        return ahead

    def _launch(self, batch: Batch, copies: Copies, ahead: bool) -> torch.Tensor | None:
        """None if memory ran out."""
        runner, segments = self._model.runner, list(batch.values())
        try:
            for source, target in copies:
                runner.copy_page(source, target)
            if ahead and self._flight:
                return cast(AheadRunner, runner).run(segments, self._flight.picking.picks)
            return runner.run(segments)
        except torch.OutOfMemoryError:
            return None

    def _land(self) -> None:
        flight, self._flight = self._flight, None
        if flight is None:
            return
        flight.picking.wait()
        self._pace.ran(flight.batch, flight.began)
        for sequence, row in flight.rows.items():
            task = sequence.owner
            if task.holds(sequence):
                try:
                    task.advance(sequence, flight.picking.outcome(row, self._model.tokenizer))
                except Exception as problem:
                    task.fail(problem)

    def _queue_picks(self, batch: Batch, logits: torch.Tensor, began: float) -> bool:
        """False if memory ran out."""
        rows: dict[Sequence, int] = {}
        draws: dict[int, list[SampleRequest]] = {}
        wanting = (sequence for sequence, segment in batch.items() if segment.wants_logits)
        for row, sequence in enumerate(wanting):
            task, end = sequence.owner, batch[sequence].end
            # One that was preempted, and read again, may have had this token meanwhile.
            if task.holds(sequence) and end == len(sequence.tokens):
                self._scheduler.confirm(sequence, end)
                try:
                    draws[row], rows[sequence] = task.draws(sequence), row
                except Exception as problem:
                    task.fail(problem)
        try:
            picking = DeviceSamples(logits, draws, self._model.vocabulary)
        except torch.OutOfMemoryError:
            return False
        self._flight = _Flight(batch, began, rows, picking)
        return True
