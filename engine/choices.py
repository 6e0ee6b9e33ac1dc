"""A generation of independent samples. They share their prompt's pages."""

import math
from collections import defaultdict, deque

from torchberry.api.events import Token
from torchberry.engine.decoding.draws import Draw, Outcome
from torchberry.engine.decoding.guesses import Guesser
from torchberry.engine.generation import Generation, Outlet, history_of
from torchberry.engine.model import Model
from torchberry.engine.plan import Plan
from torchberry.engine.scheduling.batch import PAGE_SIZE, pages_for
from torchberry.engine.scheduling.sequence import Sequence
from torchberry.engine.writer import Writer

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
        self._resumed = deque(writer for writer in writers if writer.output and not writer.finished)
        self._unbegun = deque(writer for writer in writers if not writer.output)
        self._writers: dict[Sequence, Writer] = {}
        self._guessers: dict[Sequence, Guesser] = defaultdict(Guesser)
        # The prompt alone. It runs once, and each choice forks from it with its first token.
        self._trunk: Sequence | None = None
        self._first_tokens: deque[Token] = deque()
        # However long they grow, they leave half of the pages to other requests.
        spare = model.page_count // 2 - pages_for(len(plan.prompt.start))
        self._at_once = max(1, min(MOST_AT_ONCE, spare // (pages_for(plan.endings.most) + 1)))

    @property
    def tokens_left(self) -> float:
        written = [len(writer.output) for writer in list(self._writers.values())]
        if self._unbegun or self._resumed:
            return math.inf
        return self._plan.endings.most - min(written) if written else 0

    def guess(self, sequence: Sequence, caution: int) -> list[int]:
        if sequence is self._trunk:
            return []
        written = len(self._writers[sequence].output)
        forced = self._plan.controls.forced_output_tokens[written : written + PAGE_SIZE]
        guesses = forced or self._guessers[sequence].guess(sequence.tokens, caution)
        return guesses[: self._plan.endings.most - written - 1]

    def draws(self, sequence: Sequence) -> list[Draw]:
        writers = self._unbegun if sequence is self._trunk else [self._writers[sequence]]
        return [self._draw(writer, sequence) for writer in writers]

    def goes_on(self, sequence: Sequence) -> bool:
        writer = self._writers.get(sequence)
        return writer is not None and len(writer.output) + 1 < self._plan.endings.most

    def _begin(self) -> None:
        self._fill_places()
        if self._unbegun:
            self._trunk = self._add([])

    def _take(self, sequence: Sequence, tokens: Outcome) -> None:
        assert isinstance(tokens, list)
        if sequence is self._trunk:
            # It has them already if it was preempted, and has been read again.
            self._first_tokens = self._first_tokens or deque(tokens)
        else:
            writer = self._writers[sequence]
            self.outlet.emit(writer.write(tokens[0]))
            sequence.tokens.append(tokens[0].id)
            if not writer.finished:
                return
            del self._writers[sequence]
            self._guessers.pop(sequence, None)
            self._remove(sequence)
        self._fill_places()

    def _fill_places(self) -> None:
        while self._resumed and len(self._writers) < self._at_once:
            writer = self._resumed.popleft()
            self._writers[self._add(writer.output)] = writer
        if self._trunk is None or not self._first_tokens:
            return
        while self._unbegun and len(self._writers) < self._at_once:
            writer, first = self._unbegun.popleft(), self._first_tokens.popleft()
            self.outlet.emit(writer.write(first))
            if not writer.finished:
                self._writers[self._fork(self._trunk, first.id)] = writer
        if not self._unbegun:
            self._remove(self._trunk)
            self._trunk = None

    def _draw(self, writer: Writer, sequence: Sequence) -> Draw:
        controls, written = self._plan.controls, len(writer.output)
        if controls.forced_output_tokens:
            return Draw(controls, 0, written, [], forced=controls.forced_output_tokens[written])
        edits = self._plan.chain.edits(history_of(sequence), written)
        return Draw(controls, controls.seed_of(writer.index), written, edits, writer.mask())
