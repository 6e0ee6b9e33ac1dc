"""Granite with a mixture of experts. A layer's experts are stored stacked, in two tensors."""

from dataclasses import replace

from torchberry.engine.devices.rank import Rank
from torchberry.engine.models import granite, llama
from torchberry.engine.network.checkpoint import Checkpoint
from torchberry.engine.network.config import ModelConfig
from torchberry.engine.network.experts import is_merged, stored_experts, unstacked
from torchberry.engine.network.ops import Experts, Mlp, Network
from torchberry.engine.network.weights import Axis, Linear


def build(checkpoint: Checkpoint, rank: Rank) -> Network:
    stated, config = checkpoint.config, ModelConfig.read(checkpoint, rank)
    count, hidden, inner = stated.num_local_experts, config.hidden, config.intermediate
    layers = []
    for index in range(config.layer_count):
        prefix = f"model.layers.{index}.block_sparse_moe"
        if is_merged(checkpoint, f"{prefix}.experts"):
            router = Linear.of(f"{prefix}.router", Axis.whole(count), hidden)
            mlps = stored_experts(checkpoint, f"{prefix}.experts", (), count, hidden, inner)
        else:
            router = Linear.of(f"{prefix}.router.layer", Axis.whole(count), hidden)
            gate_up = Linear.stored_fused(f"{prefix}.input_linear", [inner, inner], hidden)
            down = Linear.of(f"{prefix}.output_linear", hidden, inner)
            mlps = unstacked(Mlp(gate_up, down), count)
        experts = Experts(router, granite.scaled_mlps(stated, *mlps), stated.num_experts_per_tok)
        layer = llama.layer(config, index, biased=llama.ATTENTION * stated.attention_bias)
        layers.append(replace(layer, mlp=experts))
    return granite.scaled(stated, config, layers)
