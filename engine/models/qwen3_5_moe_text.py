"""Qwen 3.5 with a mixture of experts, and one more that every token takes through a gate."""

from typing import NamedTuple

from torchberry.engine.devices.rank import Rank
from torchberry.engine.models import llama, qwen3_5_text, qwen3_moe
from torchberry.engine.network.checkpoint import Checkpoint
from torchberry.engine.network.config import split
from torchberry.engine.network.ops import Experts, Mlp, Network, Ops, Rows
from torchberry.engine.network.weights import Axis, Linear, Norm


class WithSharedExpert(NamedTuple):
    experts: Experts
    shared: Mlp
    gate: Linear

    def add(self, ops: Ops[Rows], x: Rows, norm: Norm, activation: str) -> None:
        inner = ops.linear(self.shared.gate_up, x, norm=norm, gated=activation)
        ops.multiply(inner, ops.linear(self.gate, x, norm=norm), "sigmoid")
        self.experts.add(ops, x, norm, activation)
        ops.linear(self.shared.down, inner, add_to=x)


def build(checkpoint: Checkpoint, rank: Rank) -> Network:
    stated, layers = checkpoint.config, []
    inner = split(stated.shared_expert_intermediate_size, rank)
    config = qwen3_5_text.read_config(checkpoint, rank, intermediate=inner)
    for index in range(config.layer_count):
        prefix = f"model.layers.{index}.mlp.shared_expert"
        mlp = WithSharedExpert(
            qwen3_moe.experts(checkpoint, rank, config, index),
            Mlp.of(prefix, llama.MLP, config.hidden, inner),
            Linear.of(f"{prefix}_gate", Axis.whole(1), config.hidden),
        )
        layers.append(qwen3_5_text.layer(stated, config, index, mlp))
    return llama.Decoder(config, layers)
