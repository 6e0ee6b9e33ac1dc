"""How much one step takes on: by how long steps have taken, and whether they fitted the memory."""

import time

from torchberry.engine.cache.spec import PAGE_SIZE
from torchberry.engine.scheduling.scheduler import Batch

MAX_SEQUENCES = 512
"""In one step on a device. Younger ones wait."""
# Prompts are prefilled in chunks of about this long, as streams and cancellations wait for a step.
CHUNK_SECONDS = 0.25
# A prompt with many tokens to go would hold streams to that pace for long, so it takes less.
LONG_PROMPT, LONG_PROMPT_CHUNK_SECONDS = 512, 0.08
MIN_PREFILL_TOKENS, MAX_PREFILL_TOKENS = 2 * PAGE_SIZE, 2048
DRAFT_ROWS = 16
"""Up to so many rows, a step's time goes mostly on reading the weights, and drafts ride along."""
RECOVERY_STEPS = 64
"""After memory has run out, a step may take twice as many sequences every so many steps."""


class PrefillBudget:
    def __init__(self, max_sequences: int) -> None:
        self.tokens = 8 * PAGE_SIZE
        self.sequences = self._max_sequences = max_sequences
        self._good_steps = 0

    def ran(self, batch: Batch, began: float) -> None:
        rows = sum(map(len, batch.values()))
        if rows >= len(batch) + PAGE_SIZE:
            pending = [sequence.pending for sequence in batch]
            holds_up_streams = min(pending) <= 1 and max(pending) > LONG_PROMPT
            seconds = LONG_PROMPT_CHUNK_SECONDS if holds_up_streams else CHUNK_SECONDS
            fitting = int(rows * seconds / (time.perf_counter() - began))
            self.tokens = max(MIN_PREFILL_TOKENS, min(fitting, 2 * self.tokens, MAX_PREFILL_TOKENS))
        self._good_steps += 1
        if self._good_steps % RECOVERY_STEPS == 0:
            self.sequences = min(2 * self.sequences, self._max_sequences)

    def halve(self, batch: Batch) -> bool:
        """After a step has run out of memory. False if that was as small as a step can be."""
        self._good_steps = 0
        if len(batch) == 1 and self.tokens == MIN_PREFILL_TOKENS:
            self.sequences = self._max_sequences
            return False
        self.sequences = max(1, len(batch) // 2)
        self.tokens = max(MIN_PREFILL_TOKENS, min(self.tokens, sum(map(len, batch.values()))) // 2)
        return True
