"""What the step loop asks of a sampler, wherever that runs."""

from collections.abc import Mapping
from typing import Protocol

import msgspec
import torch

from torchberry.api.errors import RequestError, bad_input
from torchberry.api.events import Token
from torchberry.engine.sampling.host_ops import Mask
from torchberry.engine.sampling.logits_processors import NO_EDITS, Edits, Text
from torchberry.engine.sampling.params import SamplingParams
from torchberry.engine.sampling.probs import Scores

MIN_LOGPROB = -9999.0


class SampleRequest(msgspec.Struct, gc=False):
    """All that decides a choice's next token but the logits."""

    controls: SamplingParams
    seed: int
    position: int
    """So many last tokens of the text are its output."""
    text: Text
    edits: Edits = NO_EDITS
    mask: Mask | None = None
    forced: int | None = None
    packed_controls: bytes = b""
    """A device's sampler keeps them here, for a request that is used again."""


RequestsByRow = Mapping[int, list[SampleRequest]]
"""A row's requests are one task's. With none, the task reads the row's logits itself."""


class Samples(Protocol):
    """Of one step. Asking for a row raises whatever went wrong with that row alone."""

    token_ids: torch.Tensor | None
    """Where the logits are, if they are known there first: a sample for each of its rows."""

    def wait(self) -> None: ...

    def tokens(self, row: int) -> list[Token]: ...

    def logits(self, row: int) -> Scores: ...


class Sampler(Protocol):
    max_sequences: int
    """In one step."""
    is_on_device: bool
    """Its samples need not be awaited before the logits are written over."""

    def sample(self, logits: torch.Tensor, requests: RequestsByRow) -> Samples:
        """It may change the logits. Other rows than those of `requests` are passed over."""


def nothing_allowed() -> RequestError:
    return bad_input(None, "The request's bans leave no token that could come next.")
