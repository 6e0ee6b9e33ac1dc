"""The operations that a model family is written in. Each is as coarse as a fused kernel."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import torch

from torchberry.engine.network.weights import Axis, Linear, Norm

Rows = TypeVar("Rows")
"""A vector for each token of a step, in whatever form a back end keeps them."""


class Unsupported(Exception):
    """Its message names what the native runner lacks. transformers then serves the model."""


@dataclass(frozen=True, eq=False)
class Rotary:
    """Rotates the first two halves of a head against each other, by the token's position."""

    frequencies: torch.Tensor
    """One for each pair. Dimensions past twice their number stay as they are."""
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Attention:
    """One layer's causal attention, with its own part of the KV cache."""

    heads: int
    kv_heads: int
    head_dim: int
    rotary: Rotary | None
    window: int = 0
    """How many tokens a query sees, itself included. 0 is all."""
    head_norms: tuple[Norm, Norm] | None = None
    """Of queries and of keys, before they are rotated. Each spans one head, or all of them."""
    scale: float | None = None
    """Of its scores, if not one over the root of `head_dim`."""
    softcap: float | None = None
    """A scaled score `s` becomes `softcap * tanh(s / softcap)`."""


class Mlp(NamedTuple):
    gate_up: Linear
    down: Linear

    @classmethod
    def of(
        cls,
        prefix: str,
        names: Sequence[str],
        hidden: Axis,
        inner: Axis,
        biased: Container[str] = (),
    ) -> "Mlp":
        """`names` are those of the gate, up and down projections."""
        shapes = (inner, hidden), (inner, hidden), (hidden, inner)
        gate, up, down = (
            Linear.of(f"{prefix}.{name}", *shape, name in biased)
            for name, shape in zip(names, shapes, strict=True)
        )
        return cls(Linear.fused(gate, up), down)


@dataclass(frozen=True, eq=False)
class Experts:
    """MLPs of one shape. Each row takes the few that score best, weighted by the softmax."""

    router: Linear
    mlps: tuple[Mlp, ...]
    chosen: int
    renormalizes: bool = True
    """The softmax is over the chosen alone."""


class Ops(Protocol[Rows]):
    def embed(self, table: Linear, scale: float = 1.0, replaced_scale: float = 1.0) -> Rows:
        """The residual stream, in float32. A request may replace some rows with its own."""

    def linear(
        self,
        weight: Linear,
        x: Rows,
        *,
        norm: Norm | None = None,
        gated: str | None = None,
        add_to: Rows | None = None,
    ) -> Rows:
        """The product with `norm(x)`.

        With an activation's name as `gated`, the activated first half of it times the second half.
        Or with `add_to`, it is added to those rows in place.
        """

    def norm(self, norm: Norm, x: Rows, *, add_to: Rows) -> None:
        """Adds `norm(x)` to those rows in place."""

    def attention(self, qkv: Rows, attention: Attention) -> Rows:
        """Takes queries, keys and values side by side, and may change them. Caches the last two."""

    def experts(self, experts: Experts, x: Rows, *, norm: Norm, gated: str, add_to: Rows) -> None:
        """Adds their mixture for `norm(x)`, in place."""

    def logits(self, weight: Linear, x: Rows, *, norm: Norm, softcap: float | None = None) -> Rows:
        """Of the rows that the step wants, capped as attention's scores may be."""


class Network(Protocol):
    def forward(self, ops: Ops[Rows]) -> Rows:
        """It ends with `logits`, and makes the same calls every time."""
