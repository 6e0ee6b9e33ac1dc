"""Granite with a mixture of experts. A layer's experts are stored stacked, in two tensors."""

from dataclasses import replace

from torchberry.engine.devices.rank import Rank
from torchberry.engine.models import granite, llama, mixtral
from torchberry.engine.network.checkpoint import Checkpoint
from torchberry.engine.network.config import ModelConfig
from torchberry.engine.network.ops import Experts, Mlp, Network
from torchberry.engine.network.weights import Axis, Linear


def build(checkpoint: Checkpoint, rank: Rank) -> Network:
    mixtral.require_published_layout(checkpoint)
    stated, config = checkpoint.config, ModelConfig.read(checkpoint, rank)
    count, hidden, inner = stated.num_local_experts, config.hidden, config.intermediate
    layers = []
    for index in range(config.layer_count):
        prefix = f"model.layers.{index}.block_sparse_moe"
        router = Linear.of(f"{prefix}.router.layer", Axis.whole(count), hidden)
        gate_up = Linear.stored_fused(f"{prefix}.input_linear", [inner, inner], hidden)
        down = Linear.of(f"{prefix}.output_linear", hidden, inner)
        mlps = tuple(Mlp(gate_up.one_of(n, count), down.one_of(n, count)) for n in range(count))
        layer = llama.layer(config, index, biased=llama.ATTENTION * stated.attention_bias)
        layers.append(replace(layer, mlp=Experts(router, mlps, stated.num_experts_per_tok)))
    return granite.scaled(stated, config, layers)
