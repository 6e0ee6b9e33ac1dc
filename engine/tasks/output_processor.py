"""Turns one choice's tokens into its events, and says which tokens may come next."""

import functools

from torchberry.api.events import FinishReason, Sampled, Token
from torchberry.engine.grammars.guide import Guide
from torchberry.engine.inputs.plan import Plan
from torchberry.engine.loading.model import LoadedModel
from torchberry.engine.sampling.host_ops import Mask
from torchberry.engine.text.output import OutputText
from torchberry.engine.text.reply import Phase, Piece, ReplyParser


class OutputProcessor:
    def __init__(self, model: LoadedModel, plan: Plan, index: int) -> None:
        self.index = index
        self.output: list[int] = []
        self.finished = False
        self._tokenizer = model.tokenizer
        self._plan = plan
        self._text = OutputText(plan.stops)
        self._parser = ReplyParser(plan.form) if plan.form else None
        self._drops_space = plan.drops_first_space

    @functools.cached_property
    def _guide(self) -> Guide | None:
        """It holds copies of the grammars, so a choice has one only while it is being written."""
        return Guide(self._plan.rules) if self._plan.rules else None

    def mask(self) -> Mask | None:
        """None allows every token."""
        if not self.output:
            return None if self._plan.first_mask is None else self._plan.first_mask.copy()
        return self._guide.mask(self._parser, self._drops_space) if self._guide else None

    def write(self, token: Token, score: float | None = None) -> Sampled:
        stop_criteria, guide, parser = self._plan.stop_criteria, self._guide, self._parser
        self.output.append(token.id)
        is_end = token.id in stop_criteria.eos_tokens
        silent = is_end or token.id in self._tokenizer.special
        data = b"" if silent else self._tokenizer.data(token.id)
        was_thinking = bool(parser and parser.phase is Phase.THINKING)
        piece = Piece() if is_end else self._read(token.id, data)

        # A search has ended its beams by their tokens alone.
        in_text = not parser or parser.in_text or bool(self._plan.controls.beams)
        reason = stop_criteria.reason(self.output, may_stop=in_text)
        if guide and (is_end or guide.complete):
            reason = FinishReason.TOOL_CALLS if guide.in_calls else FinishReason.STOP
        if parser and reason:
            parser.finish(piece)
        may_stop = len(self.output) >= stop_criteria.min_tokens
        mark = self._plan.stops.marks.get(token.id, "") if in_text else ""
        delta, stopped = self._text.add(piece.text, may_stop, reason is not None, mark)
        if stopped:
            reason, piece.calls = FinishReason.STOP, []
        if reason:
            self.finished, self._guide = True, None
        unread = parser.held if parser and not reason else b""
        return Sampled(
            self.index,
            Token(token.id, data, token.logprob, token.alternatives, token.logits),
            delta,
            reason,
            self._text.held + unread.decode(errors="ignore"),
            score if reason else None,
            piece.reasoning,
            piece.calls,
            was_thinking or bool(parser and parser.phase is Phase.THINKING),
            self._text.stop_text,
        )

    def _read(self, id: int, data: bytes) -> Piece:
        if self._parser:
            data = self._tokenizer.marker_tokens.get(id, data)
        if self._drops_space and data:
            data, self._drops_space = data.removeprefix(b" "), False
        piece = self._parser.read(data) if self._parser else Piece(data)
        if self._guide:
            self._guide.follow(data, piece.turns)
        return piece
