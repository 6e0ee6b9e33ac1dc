"""Phi-3, 3.5 and 4: Llama with its projections stored fused, and part of each head rotated."""

from dataclasses import replace

from torchberry.engine.devices.rank import Rank
from torchberry.engine.models import llama
from torchberry.engine.network.checkpoint import Checkpoint
from torchberry.engine.network.config import ModelConfig
from torchberry.engine.network.ops import Network
from torchberry.engine.network.weights import Linear


def build(checkpoint: Checkpoint, rank: Rank) -> Network:
    config = ModelConfig.read(checkpoint, rank, partial_rotary=True)
    heads, halves = [config.queries, config.keys, config.keys], [config.intermediate] * 2
    layers = [
        replace(
            llama.layer(config, i, checkpoint.config.sliding_window or 0),
            qkv=Linear.stored_fused(f"model.layers.{i}.self_attn.qkv_proj", heads, config.hidden),
            gate_up=Linear.stored_fused(
                f"model.layers.{i}.mlp.gate_up_proj", halves, config.hidden
            ),
        )
        for i in range(config.layer_count)
    ]
    return llama.Llama(config, layers)
