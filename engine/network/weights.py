"""Describes a model's weights by where they are stored. Each back end loads its own form."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from torchberry.engine.network.checkpoint import Checkpoint


class Axis(NamedTuple):
    """A side of a matrix, and the part of it that this rank holds."""

    size: int
    own: range

    @classmethod
    def whole(cls, size: int) -> "Axis":
        return cls(size, range(size))


class Block(NamedTuple):
    """Of a stored tensor."""

    name: str
    axes: tuple[Axis, ...]

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    def read(self, checkpoint: Checkpoint) -> torch.Tensor:
        own = tuple(slice(axis.own.start, axis.own.stop) for axis in self.axes)
        values = checkpoint.read(self.name, *self.stored_shape)[own]
        return values.squeeze(0) if len(own) > 2 else values


@dataclass(frozen=True, eq=False)
class Norm:
    """An RMS norm."""

    weight: Block
    epsilon: float
    offset: float = 0.0
    scale: float = 1.0
    """Its gain is `(weight + offset) * scale`."""

    @classmethod
    def of(cls, name: str, size: int, epsilon: float) -> "Norm":
        return cls(Block(f"{name}.weight", (Axis.whole(size),)), epsilon)

    @property
    def size(self) -> int:
        return self.weight.axes[0].size

    def read(self, checkpoint: Checkpoint) -> torch.Tensor:
        return (self.weight.read(checkpoint).float() + self.offset) * self.scale


@dataclass(frozen=True, eq=False)
class Linear:
    """A matrix of [outputs, inputs], made of blocks whose outputs lie end to end."""

    weights: tuple[Block, ...]
    biases: tuple[Block, ...] = ()
    scale: float = 1.0
    """Multiplies its products, bias and all."""

    @classmethod
    def of(cls, name: str, outputs: Axis, inputs: Axis, bias: bool = False) -> "Linear":
        """Where ranks share out the inputs and add up their products, only one has the bias."""
        biases = (Block(f"{name}.bias", (outputs,)),) if bias and inputs.own.start == 0 else ()
        return cls((Block(f"{name}.weight", (outputs, inputs)),), biases)

    @classmethod
    def fused(cls, *parts: "Linear") -> "Linear":
        """Several that take the same inputs, as one."""
        return cls(sum((p.weights for p in parts), ()), sum((p.biases for p in parts), ()))

    @classmethod
    def stored_fused(cls, name: str, outputs: list[Axis], inputs: Axis) -> "Linear":
        """The same, where the checkpoint has them in one tensor."""
        total, start, parts = sum(axis.size for axis in outputs), 0, []
        for size, own in outputs:
            parts.append(
                cls.of(name, Axis(total, range(start + own.start, start + own.stop)), inputs)
            )
            start += size
        return cls.fused(*parts)

    def one_of(self, index: int, count: int) -> "Linear":
        """Where its tensors hold a stack of `count` such matrices."""
        stack = Axis(count, range(index, index + 1))
        return replace(
            self, weights=tuple(Block(name, (stack, *axes)) for name, axes in self.weights)
        )

    @property
    def outputs(self) -> int:
        return sum(len(block.axes[-2].own) for block in self.weights)

    @property
    def inputs(self) -> int:
        return len(self.weights[0].axes[-1].own)

    @property
    def is_partial(self) -> bool:
        """Its product must be added to those of the other ranks."""
        return self.inputs < self.weights[0].axes[-1].size

    def read(self, checkpoint: Checkpoint) -> "Matrix":
        def joined(blocks: tuple[Block, ...]) -> torch.Tensor:
            parts = [block.read(checkpoint) for block in blocks]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        return Matrix(joined(self.weights), joined(self.biases) if self.biases else None)


class Matrix(NamedTuple):
    """A `Linear`'s values."""

    weight: torch.Tensor
    bias: torch.Tensor | None
