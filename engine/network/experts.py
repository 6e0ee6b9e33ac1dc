"""The layouts in which checkpoints store a layer's experts."""

from collections.abc import Sequence

from torchberry.engine.network.checkpoint import Checkpoint
from torchberry.engine.network.ops import Mlp
from torchberry.engine.network.weights import Axis, Linear


def unstacked(stack: Mlp, count: int) -> tuple[Mlp, ...]:
    """`stack` describes one expert, whose tensors hold all of them."""
    return tuple(Mlp(*(part.one_of(index, count) for part in stack)) for index in range(count))


def is_merged(checkpoint: Checkpoint, prefix: str) -> bool:
    """As transformers holds them in memory, and as newer families publish them."""
    return checkpoint.stored_name(f"{prefix}.gate_up_proj") in checkpoint.tensors


def stored_experts(
    checkpoint: Checkpoint, prefix: str, names: Sequence[str], count: int, hidden: Axis, inner: Axis
) -> tuple[Mlp, ...]:
    """Merged, or else each with three projections of these names."""
    if not is_merged(checkpoint, prefix):
        return tuple(Mlp.of(f"{prefix}.{index}", names, hidden, inner) for index in range(count))
    gate_up = Linear.stored_fused(f"{prefix}.gate_up_proj", [inner, inner], hidden)
    down = Linear.of(f"{prefix}.down_proj", hidden, inner)
    return unstacked(Mlp(gate_up.bare(), down.bare()), count)
