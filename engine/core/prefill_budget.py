"""How much one step takes on: by how long steps have taken, and whether they fitted the memory."""

import logging
import time

from torchberry.api.errors import ErrorCode, error
from torchberry.engine.runners.interface import MAX_PREFILL_TOKENS
from torchberry.engine.scheduling.batch import PAGE_SIZE
from torchberry.engine.scheduling.scheduler import Batch, Scheduler

# Prompts are read in chunks of about this long, since streams and cancellations wait for a step.
CHUNK_SECONDS = 0.25
# A prompt with many tokens to go would hold streams to that pace for long, so it takes less.
LONG_PROMPT, LONG_PROMPT_CHUNK_SECONDS = 512, 0.08
MIN_PREFILL_TOKENS = 2 * PAGE_SIZE
RECOVERY_STEPS = 64
"""After memory has run out, a step may take twice as many sequences every so many steps."""

log = logging.getLogger("torchberry")


class PrefillBudget:
    def __init__(self, max_sequences: int) -> None:
        self.chunk = 8 * PAGE_SIZE
        self.sequences = self._max_sequences = max_sequences
        self._good_steps = 0

    def ran(self, batch: Batch, began: float) -> None:
        rows = sum(map(len, batch.values()))
        if rows >= len(batch) + PAGE_SIZE:
            pending = [sequence.pending for sequence in batch]
            holds_up_streams = min(pending) <= 1 and max(pending) > LONG_PROMPT
            seconds = LONG_PROMPT_CHUNK_SECONDS if holds_up_streams else CHUNK_SECONDS
            fitting = int(rows * seconds / (time.perf_counter() - began))
            self.chunk = max(MIN_PREFILL_TOKENS, min(fitting, 2 * self.chunk, MAX_PREFILL_TOKENS))
        self._good_steps += 1
        if self._good_steps % RECOVERY_STEPS == 0:
            self.sequences = min(2 * self.sequences, self._max_sequences)

    def ran_out_of_memory(self, batch: Batch, scheduler: Scheduler) -> None:
        """The step is tried again at half the size. What does not fit even alone fails."""
        rows = sum(map(len, batch.values()))
        log.warning("A step of %d sequences and %d tokens ran out of memory.", len(batch), rows)
        # Their full pages stay in the prefix cache, so little is read again.
        scheduler.preempt_all()
        self._good_steps = 0
        if len(batch) > 1 or self.chunk > MIN_PREFILL_TOKENS:
            self.sequences = max(1, len(batch) // 2)
            self.chunk = max(MIN_PREFILL_TOKENS, min(self.chunk, rows) // 2)
            return
        self.sequences = self._max_sequences
        (sequence,) = batch
        if sequence.owner.holds(sequence):
            message = "The GPU has too little free memory for this request."
            sequence.owner.fail(error(ErrorCode.OVERLOADED, message, retry_after_seconds=1))
