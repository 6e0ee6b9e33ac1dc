"""Turns one choice's tokens into its events."""

from api.events import FinishReason, Sampled, Token
from engine.decoding.sampling import Mask
from engine.model import Model
from engine.plan import Plan
from engine.text.output import OutputText


class Writer:
    def __init__(self, model: Model, plan: Plan, index: int) -> None:
        self.index = index
        self.output: list[int] = []
        self.finished = False
        self._tokenizer = model.tokenizer
        self._endings = plan.endings
        self._text = OutputText(plan.stops, plan.drops_first_space)

    def mask(self) -> Mask | None:
        """The tokens that may come next. None is all."""
        return None

    def write(self, token: Token, score: float | None = None) -> Sampled:
        self.output.append(token.id)
        reason = self._endings.reason(self.output)
        silent = token.id in self._endings.end_tokens or token.id in self._tokenizer.special
        data = b"" if silent else self._tokenizer.data(token.id)
        may_stop = len(self.output) >= self._endings.least
        delta, stopped = self._text.add(data, may_stop, is_last=reason is not None)
        reason = FinishReason.STOP if stopped else reason
        self.finished = reason is not None
        score = score if self.finished else None
        return Sampled(
            self.index,
            Token(token.id, data, token.logprob, token.alternatives, token.logits),
            delta,
            reason,
            self._text.held,
            score,
        )
