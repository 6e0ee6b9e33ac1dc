"""Mixtral: Mistral with a mixture of experts for each MLP."""

from dataclasses import replace

from torchberry.engine.devices.rank import Rank
from torchberry.engine.models import llama
from torchberry.engine.network.checkpoint import Checkpoint
from torchberry.engine.network.config import ModelConfig
from torchberry.engine.network.ops import Experts, Mlp, Network, Unsupported
from torchberry.engine.network.weights import Axis, Linear


def require_published_layout(checkpoint: Checkpoint) -> None:
    """transformers can also save experts as it holds them in memory."""
    if any(name.endswith(".experts.gate_up_proj") for name in checkpoint.tensors):
        raise Unsupported("experts that were saved with save_original_format=False")


def build(checkpoint: Checkpoint, rank: Rank) -> Network:
    require_published_layout(checkpoint)
    stated, config = checkpoint.config, ModelConfig.read(checkpoint, rank)
    count, layers = stated.num_local_experts, []
    for index in range(config.layer_count):
        prefix = f"model.layers.{index}.block_sparse_moe"
        router = Linear.of(f"{prefix}.gate", Axis.whole(count), config.hidden)
        mlps = tuple(
            Mlp.of(f"{prefix}.experts.{n}", ("w1", "w3", "w2"), config.hidden, config.intermediate)
            for n in range(count)
        )
        layer = llama.layer(config, index, stated.sliding_window or 0)
        layers.append(replace(layer, mlp=Experts(router, mlps, stated.num_experts_per_tok)))
    return llama.Llama(config, layers)
