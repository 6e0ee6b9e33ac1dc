"""All that decides a choice's next token but the logits, and the host's way to pick it."""

from dataclasses import dataclass

from torchberry.api.errors import RequestError, bad_input
from torchberry.api.events import Token
from torchberry.engine.sampling.edits import Edit, edit
from torchberry.engine.sampling.host_ops import Mask, ban_outside, choose, sampled_logprob
from torchberry.engine.sampling.params import SamplingParams
from torchberry.engine.sampling.probs import Scores
from torchberry.engine.sampling.report import Report
from torchberry.engine.text.tokenizer import Tokenizer

Outcome = list[Token] | Scores
"""Of a row of logits: a token for each of its draws or, if it has none, the row itself."""


@dataclass(slots=True)
class SampleRequest:
    controls: SamplingParams
    seed: int
    position: int
    edits: list[Edit]
    mask: Mask | None = None
    forced: int | None = None


def outcome_of(
    logits: Scores, draws: list[SampleRequest], vocabulary: int, tokenizer: Tokenizer
) -> Outcome:
    """The draws are one request's. The logits may be changed."""
    if not draws:
        return logits
    report = Report(logits, draws[0].controls, tokenizer)
    return [
        _pick(logits if draw is draws[-1] else logits.copy(), draw, vocabulary, report)
        for draw in draws
    ]


def _pick(logits: Scores, draw: SampleRequest, vocabulary: int, report: Report) -> Token:
    if draw.forced is not None:
        return report.token(draw.forced)
    edit(logits, draw.edits)
    scores = logits[:vocabulary]
    if draw.mask is not None:
        ban_outside(scores, draw.mask)
    id = choose(scores, draw.controls, draw.seed, draw.position)
    if id is None:
        raise nothing_allowed()
    if draw.controls.sampled_logprobs:
        return Token(id, b"", sampled_logprob(scores, draw.controls, id))
    return report.token(id)


def nothing_allowed() -> RequestError:
    return bad_input(None, "The request's bans leave no token that could come next.")
