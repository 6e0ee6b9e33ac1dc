"""The engine's step: schedule, run the model, sample, and hand each task its tokens.

A runner that runs ahead is kept busy, as the host deals with one step while it computes the next:

    device   | forward n | sample n | forward n+1                        | sample n+1 | forward n+2
    host       launch n+1, wait     | deliver n, queue sample n+1, launch n+2, wait   |

Forward n+1 reads its tokens from sample n, on the device. Sample n+1 is queued only once the host
has those tokens, so penalties, bans and grammars see the true history. A sequence that turns out to
have ended at n costs one wasted row. With any other runner, a step ends before the next begins.
"""

import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from torchberry.api.errors import ErrorCode, error
from torchberry.engine.cache.keepers import Copy
from torchberry.engine.cache.sequence import Sequence
from torchberry.engine.core.drafter import Drafter, Room
from torchberry.engine.runners.interface import Runner
from torchberry.engine.runners.step import Carried, StepInput
from torchberry.engine.sampling.interface import Sampler, Samples
from torchberry.engine.scheduling.budget import DRAFT_ROWS, PrefillBudget
from torchberry.engine.scheduling.scheduler import Batch, Scheduler
from torchberry.engine.tasks.task import Task

PLACEHOLDER = 0
"""A sequence's last token while the next step is launched, if only the device knows it yet."""

log = logging.getLogger("torchberry")


class _Row(NamedTuple):
    """A row of logits, which follows the first `end` tokens of a sequence."""

    task: Task
    sequence: Sequence
    end: int
    drafted: int | None
    """The last of those tokens, if that was a draft."""


@dataclass
class _Launched:
    """A step whose tasks have not had their tokens."""

    batch: Batch
    began: float
    rows: dict[int, _Row]
    samples: Samples


class StepLoop:
    def __init__(
        self, runner: Runner, scheduler: Scheduler, sampler: Sampler, drafter: Drafter | None
    ) -> None:
        self._runner, self._scheduler = runner, scheduler
        self._sampler, self._drafter = sampler, drafter
        self._budget = PrefillBudget(sampler.max_sequences)
        self._launched: _Launched | None = None

    def step(self, tasks: Iterable[Task]) -> bool:
        """False if there was nothing to run."""
        info, budget, earlier = self._runner.info, self._budget, self._launched
        if info.device.type == "cuda":
            torch.cuda.set_device(info.device)  # which each thread must say for itself
        owners = {sequence: task for task in tasks for sequence in task.sequences}
        paused = {sequence for sequence, task in owners.items() if task.outlet.full}

        ahead = self._add_placeholders()
        batch, copies = self._scheduler.schedule(budget.tokens, paused, budget.sequences)
        if self._drafter and batch:
            self._add_drafts(self._drafter, batch, owners)
        began = time.perf_counter()
        logits = self._run(batch, copies, ahead) if batch else None
        for sequence in ahead:
            sequence.tokens.pop()
        if logits is not None:
            self._scheduler.advance(batch)
        elif batch:
            # Before any delivery, which might fork a sequence whose new pages were never written.
            self._scheduler.preempt_all()

        self._deliver()
        if batch and (logits is None or not self._sample(batch, owners, logits, began)):
            self._ran_out_of_memory(batch, owners)
        if not info.runs_ahead:
            self._deliver()
        return bool(batch or earlier)

    def _add_placeholders(self) -> dict[Sequence, int]:
        """Returns the sequences that got one, each with its row in the launched step."""
        ahead: dict[Sequence, int] = {}
        if self._launched and self._launched.samples.token_ids is not None:
            for row, (task, sequence, _, _) in self._launched.rows.items():
                if task.holds(sequence) and not sequence.pending and task.room_after_next(sequence):
                    sequence.tokens.append(PLACEHOLDER)
                    ahead[sequence] = row
        return ahead

    def _add_drafts(self, drafter: Drafter, batch: Batch, owners: dict[Sequence, Task]) -> None:
        share = (DRAFT_ROWS - sum(map(len, batch.values()))) // len(batch)
        if share < 1:
            return
        left = {each: owners[each].room_after_next(each) for each in batch if each.pending == 1}
        rooms = {each: Room(min(share, count), count) for each, count in left.items() if count}
        drafts = {each: known for each in rooms if (known := owners[each].forced_tokens(each))}
        drafts |= drafter.drafts({each: rooms[each] for each in rooms if each not in drafts}, batch)
        for sequence, draft in drafts.items():
            draft = draft[: rooms[sequence].in_step]
            # It takes only pages that are to spare. After a wrong draft they serve later tokens.
            if draft and self._scheduler.cache.reserve(sequence, 1 + len(draft), []):
                batch[sequence] = sequence.segment_with(draft)

    def _run(
        self, batch: Batch, copies: list[Copy], ahead: dict[Sequence, int]
    ) -> torch.Tensor | None:
        """None if memory ran out."""
        step = StepInput.of(list(batch.values()), copies)
        if self._launched and (token_ids := self._launched.samples.token_ids) is not None:
            spans = zip(batch, step.each_span(), strict=True)
            sources = {span.first_row: ahead[each] for each, span in spans if each in ahead}
            step.carried = Carried(token_ids, sources) if sources else None
        try:
            return self._runner.run(step).logits
        except torch.OutOfMemoryError:
            return None

    def _sample(
        self, batch: Batch, owners: dict[Sequence, Task], logits: torch.Tensor, began: float
    ) -> bool:
        """False if memory ran out."""
        rows, count = {}, 0
        for sequence, segment in batch.items():
            task, wanted = owners[sequence], segment.wants_logits
            first = segment.end - wanted + 1
            # One that was preempted, and prefilled again, may have had this token meanwhile.
            if wanted and task.holds(sequence) and first == len(sequence.tokens):
                self._scheduler.cache.commit(sequence, first)
                for offset, token in enumerate([None, *segment.sequence[first : segment.end]]):
                    rows[count + offset] = _Row(task, sequence, first + offset, token)
            count += wanted
        requests = {n: partial(row.task.sample_requests, row.sequence) for n, row in rows.items()}
        try:
            self._launched = _Launched(batch, began, rows, self._sampler.sample(logits, requests))
        except torch.OutOfMemoryError:
            return False
        return True

    def _deliver(self) -> None:
        launched, self._launched = self._launched, None
        if launched is None:
            return
        launched.samples.wait()
        self._budget.ran(launched.batch, launched.began)
        if self._drafter:
            rows = sum(map(len, launched.batch.values()))
            self._drafter.ran(rows, time.perf_counter() - launched.began)
        for row, (task, sequence, end, drafted) in launched.rows.items():
            if not task.holds(sequence):
                continue
            if drafted is not None:
                if len(sequence.tokens) != end or sequence.tokens[-1] != drafted:
                    continue
                self._scheduler.cache.commit(sequence, end)
            try:
                task.advance(sequence, launched.samples, row)
            except Exception as problem:
                task.fail(problem)

    def _ran_out_of_memory(self, batch: Batch, owners: dict[Sequence, Task]) -> None:
        """The step is tried again at half the size. What does not fit even alone fails."""
        rows = sum(map(len, batch.values()))
        log.warning("A step of %d sequences and %d tokens ran out of memory.", len(batch), rows)
        # Their full pages stay in the prefix cache, so little is prefilled again.
        self._scheduler.preempt_all()
        if not self._budget.halve(batch):
            (sequence,) = batch
            if owners[sequence].holds(sequence):
                message = "The GPU has too little free memory for this request."
                owners[sequence].fail(error(ErrorCode.OVERLOADED, message, retry_after_seconds=1))
