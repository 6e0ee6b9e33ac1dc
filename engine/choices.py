"""A generation of independent samples. They share their prompt's pages through the prefix cache."""

from collections import deque

import numpy as np

from api.events import Token
from engine.decoding.report import Report
from engine.decoding.sampling import Scores, choose
from engine.generation import Generation, Outlet, Writer, history_of, nothing_allowed
from engine.model import Model
from engine.plan import Plan
from engine.scheduling.batch import pages_for
from engine.scheduling.sequence import Sequence

MOST_AT_ONCE = 32
"""Choices of one request in the batch. More would slow everyone's steps for little gain."""


class Choices(Generation):
    def __init__(
        self, model: Model, plan: Plan, outlet: Outlet, delivered: list[list[int]]
    ) -> None:
        """Tokens that an earlier attempt delivered are replayed in silence."""
        super().__init__(model, plan, outlet)
        writers = [Writer(model, plan, index) for index in range(plan.controls.n)]
        for writer, ids in zip(writers, delivered, strict=False):
            for id in ids:
                writer.write(Token(id, b""))
        self._to_come = deque(writer for writer in writers if not writer.finished)
        self._writers: dict[Sequence, Writer] = {}
        # However long they grow, they leave half of the pages to other requests.
        spare = model.page_count // 2 - pages_for(len(plan.prompt.start))
        self._at_once = max(1, min(MOST_AT_ONCE, spare // (pages_for(plan.endings.most) + 1)))

    def _begin(self) -> None:
        while self._to_come and len(self._writers) < self._at_once:
            writer = self._to_come.popleft()
            self._writers[self._add(writer.output)] = writer

    def _take(self, sequence: Sequence, logits: Scores) -> None:
        writer, controls = self._writers[sequence], self._plan.controls
        report = Report(logits, controls, self._model.tokenizer)
        written = len(writer.output)
        if controls.forced_output_tokens:
            id = controls.forced_output_tokens[written]
        else:
            scores = self._plan.chain.apply(logits, history_of(sequence), written)
            if scores.max() == -np.inf:
                raise nothing_allowed()
            id = choose(scores, controls, controls.seed_of(writer.index), written)
        sequence.tokens.append(id)
        self.outlet.emit(writer.write(report.token(id)))
        if writer.finished:
            del self._writers[sequence]
            self._remove(sequence)
            self._begin()
