"""Mixtral: Mistral with a mixture of experts for each MLP."""

from dataclasses import replace

from torchberry.engine.devices.rank import Rank
from torchberry.engine.models import llama
from torchberry.engine.network.checkpoint import Checkpoint
from torchberry.engine.network.config import ModelConfig
from torchberry.engine.network.experts import is_merged, stored_experts
from torchberry.engine.network.ops import Experts, Network
from torchberry.engine.network.weights import Axis, Linear


def build(checkpoint: Checkpoint, rank: Rank) -> Network:
    stated, config = checkpoint.config, ModelConfig.read(checkpoint, rank)
    count, sizes, layers = stated.num_local_experts, (config.hidden, config.intermediate), []
    block = "mlp" if is_merged(checkpoint, "model.layers.0.mlp.experts") else "block_sparse_moe"
    for index in range(config.layer_count):
        prefix = f"model.layers.{index}.{block}"
        router = Linear.of(f"{prefix}.gate", Axis.whole(count), config.hidden)
        mlps = stored_experts(checkpoint, f"{prefix}.experts", ("w1", "w3", "w2"), count, *sizes)
        layer = llama.layer(config, index, stated.sliding_window or 0)
        layers.append(replace(layer, mlp=Experts(router, mlps, stated.num_experts_per_tok)))
    return llama.Decoder(config, layers)
