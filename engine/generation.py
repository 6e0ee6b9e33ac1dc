"""One request in the engine: it turns each row of logits into a token and its events."""

from collections.abc import Callable

import numpy as np

from api.events import Ended, Event, FinishReason, Sampled, Started, Token
from engine.decoding.sampling import Scores, choose
from engine.model import Model
from engine.prompts import Plan
from engine.scheduling.sequence import Sequence
from engine.text.output import OutputText

Emit = Callable[[Event], None]


class Generation:
    def __init__(self, model: Model, plan: Plan, delivered: list[list[int]], emit: Emit) -> None:
        """Tokens that an earlier attempt delivered are replayed in silence."""
        self.emit = emit
        self.sequence = Sequence(list(plan.prompt))
        self.finished = False
        self._model = model
        self._plan = plan
        self._started = False
        self._written = 0
        self._end_tokens = [id for id in model.end_tokens if id < model.vocabulary]
        self._text = OutputText(plan.stops, plan.opens_text and model.tokenizer.drops_first_space)
        for token in delivered[0] if delivered else []:
            self._append(token)

    def advance(self, logits: Scores) -> None:
        controls = self._plan.controls
        if not self._started:
            self._started = True
            self.emit(Started(min(self.sequence.cached, len(self._plan.prompt))))
        scores = logits[: self._model.vocabulary]
        if self._written < controls.min_tokens:
            scores[self._end_tokens] = -np.inf
        self.emit(self._append(choose(scores, controls, controls.seed[0], self._written)))
        if self.finished:
            self.emit(Ended())

    def _append(self, id: int) -> Sampled:
        plan, tokenizer = self._plan, self._model.tokenizer
        self.sequence.tokens.append(id)
        self._written += 1
        ended, full = id in self._model.end_tokens, self._written == plan.max_tokens
        data = b"" if ended or id in tokenizer.special else tokenizer.data(id)
        may_stop = self._written >= plan.controls.min_tokens
        delta, stopped = self._text.add(data, may_stop, is_last=ended or full)
        reason = FinishReason.STOP if ended or stopped else FinishReason.LENGTH if full else None
        self.finished = reason is not None
        return Sampled(0, Token(id, data), delta, reason)
