"""Bias, penalties and bans, in transformers' order. Each costs nothing unless it is asked for.

They keep no state: all they need is a choice's tokens, so forks and resumptions need no care. What
they do to a row of scores is data, a list of edits, which the host or a device can make.
"""

import enum
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchberry.engine.sampling.params import SamplingParams, StopCriteria
from torchberry.engine.sampling.probs import Scores

NO_IDS = np.empty(0, np.int64)
Ids = NDArray[np.int64]
MAX_SCORE = 1e38
"""The difference of two such scores still fits float32."""


class Stage(enum.IntEnum):
    """In the order they apply. Only FREQUENCY counts an id as often as it is named."""

    BIAS = enum.auto()
    SOURCE_PENALTY = enum.auto()
    PENALTY = enum.auto()
    PRESENCE = enum.auto()
    FREQUENCY = enum.auto()
    BAN = enum.auto()
    ONLY = enum.auto()


class Edit(NamedTuple):
    stage: Stage
    ids: Ids
    amount: float | Scores = 0.0
    """What is added to the scores; for a penalty, its factor."""


def edit(scores: Scores, edits: list[Edit]) -> None:
    for stage, ids, amount in edits:
        match stage:
            case Stage.BAN:
                scores[ids] = -np.inf
            case Stage.BIAS | Stage.PRESENCE:
                scores[ids] += amount
            case Stage.FREQUENCY:
                np.add.at(scores, ids, np.float32(amount))
            case Stage.SOURCE_PENALTY | Stage.PENALTY:
                old = scores[ids].astype(np.float64)
                new = np.where(old > 0, old / amount, old * amount)
                scores[ids] = np.minimum(np.maximum(new, -MAX_SCORE), MAX_SCORE)
            case Stage.ONLY:
                scores.fill(-np.inf)
                scores[ids] = 0


class LogitsProcessors:
    def __init__(
        self,
        controls: SamplingParams,
        vocabulary: int,
        stop_criteria: StopCriteria,
        bad_words: list[list[int]],
        source: list[int],
        forced_first_token: int | None,
    ) -> None:
        self._controls = controls
        self._vocabulary = vocabulary
        self._min_tokens = stop_criteria.min_tokens
        self._eos_tokens = np.array(
            [id for id in stop_criteria.eos_tokens if id < vocabulary], np.int64
        )
        self._source = np.array(source, np.int64)
        self._forced_first_token = forced_first_token
        self._biased = np.array([id for id, _ in controls.logit_bias], np.int64)
        self._biases = np.array([bias for _, bias in controls.logit_bias], np.float32)
        self._banned_after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for *beginning, last in bad_words:
            self._banned_after[tuple(beginning)].append(last)
        self._beginning_lengths = {len(beginning) for beginning in self._banned_after}
        ngram = max(controls.no_repeat_ngram, controls.encoder_no_repeat_ngram)
        self._reads_history = controls.repetition_penalty != 1 or ngram > 1

    def apply(self, scores: Scores, history: list[int], written: int) -> Scores:
        """Changes the scores in place."""
        edit(scores, self.edits(history, written))
        return scores[: self._vocabulary]

    def edits(self, history: list[int], written: int) -> list[Edit]:
        """The output is the last `written` tokens of the history."""
        controls, edits = self._controls, []
        seen = np.array(history, np.int64) if self._reads_history else NO_IDS
        if len(self._biased):
            edits.append(Edit(Stage.BIAS, self._biased, self._biases))
        if (penalty := controls.encoder_repetition_penalty) != 1:
            edits.append(Edit(Stage.SOURCE_PENALTY, self._source, penalty))
        if controls.repetition_penalty != 1:
            edits.append(Edit(Stage.PENALTY, seen, controls.repetition_penalty))
        if written and (controls.frequency_penalty or controls.presence_penalty):
            output = np.array(history[-written:], np.int64)
            edits.append(Edit(Stage.PRESENCE, output, -controls.presence_penalty))
            edits.append(Edit(Stage.FREQUENCY, output, -controls.frequency_penalty))

        if controls.no_repeat_ngram > 1:
            edits.append(Edit(Stage.BAN, _completing(seen, seen, controls.no_repeat_ngram)))
        if (length := controls.encoder_no_repeat_ngram) > 1:
            edits.append(Edit(Stage.BAN, _completing(self._source, seen, length)))
        for length in self._beginning_lengths:
            if banned := self._banned_after.get(tuple(history[-length:]) if length else ()):
                edits.append(Edit(Stage.BAN, np.array(banned, np.int64)))
        if written < self._min_tokens:
            edits.append(Edit(Stage.BAN, self._eos_tokens))
        if written == 0 and self._forced_first_token is not None:
            edits.append(Edit(Stage.ONLY, np.array([self._forced_first_token], np.int64)))
        return edits


def _completing(text: Ids, history: Ids, n: int) -> Ids:
    """The ids that, after the history, would complete an n-gram of the text."""
    ends = np.arange(n - 1, len(text) if n - 1 <= len(history) else 0)
    for back in range(1, n):
        if not len(ends):
            break
        ends = ends[text[ends - back] == history[-back]]
    return text[ends]
