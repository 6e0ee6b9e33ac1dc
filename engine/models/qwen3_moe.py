"""Qwen 3 with a mixture of experts in some layers or all, and one window for every layer."""

from dataclasses import replace

from torchberry.engine.devices.rank import Rank
from torchberry.engine.models import llama, mixtral, qwen3
from torchberry.engine.network.checkpoint import Checkpoint
from torchberry.engine.network.config import ModelConfig
from torchberry.engine.network.ops import Experts, Mlp, Network
from torchberry.engine.network.weights import Axis, Linear


def build(checkpoint: Checkpoint, rank: Rank) -> Network:
    mixtral.require_published_layout(checkpoint)
    stated, config = checkpoint.config, ModelConfig.read(checkpoint, rank)
    inner = Axis(stated.moe_intermediate_size, rank.part(stated.moe_intermediate_size))
    count, layers = stated.num_experts, []
    for index in range(config.layer_count):
        layer = qwen3.layer(config, index, stated.sliding_window or 0, stated.attention_bias)
        is_dense = index in stated.mlp_only_layers or (index + 1) % stated.decoder_sparse_step
        if count and not is_dense:
            prefix = f"model.layers.{index}.mlp"
            router = Linear.of(f"{prefix}.gate", Axis.whole(count), config.hidden)
            mlps = tuple(
                Mlp.of(f"{prefix}.experts.{n}", llama.MLP, config.hidden, inner)
                for n in range(count)
            )
            experts = Experts(router, mlps, stated.num_experts_per_tok, stated.norm_topk_prob)
            layer = replace(layer, mlp=experts)
        layers.append(layer)
    return llama.Llama(config, layers)
