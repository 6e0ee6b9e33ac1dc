"""Qwen 3 with a mixture of experts in some layers or all, and one window for every layer."""

from dataclasses import replace

from torchberry.engine.devices.rank import Rank
from torchberry.engine.models import llama, qwen3
from torchberry.engine.network.checkpoint import Checkpoint
from torchberry.engine.network.config import ModelConfig, split
from torchberry.engine.network.experts import stored_experts
from torchberry.engine.network.ops import Experts, Network
from torchberry.engine.network.weights import Axis, Linear


def experts(
    checkpoint: Checkpoint, rank: Rank, config: ModelConfig, index: int, renormalizes: bool = True
) -> Experts:
    stated, prefix = checkpoint.config, f"model.layers.{index}.mlp"
    count, sizes = stated.num_experts, (config.hidden, split(stated.moe_intermediate_size, rank))
    router = Linear.of(f"{prefix}.gate", Axis.whole(count), config.hidden)
    mlps = stored_experts(checkpoint, f"{prefix}.experts", llama.MLP, count, *sizes)
    return Experts(router, mlps, stated.num_experts_per_tok, renormalizes)


def build(checkpoint: Checkpoint, rank: Rank) -> Network:
    stated, config, layers = checkpoint.config, ModelConfig.read(checkpoint, rank), []
    for index in range(config.layer_count):
        layer = qwen3.layer(config, index, stated.sliding_window or 0, stated.attention_bias)
        is_dense = index in stated.mlp_only_layers or (index + 1) % stated.decoder_sparse_step
        if stated.num_experts and not is_dense:
            mixture = experts(checkpoint, rank, config, index, stated.norm_topk_prob)
            layer = replace(layer, mlp=mixture)
        layers.append(layer)
    return llama.Decoder(config, layers)
