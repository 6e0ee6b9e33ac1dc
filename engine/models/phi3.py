"""Phi-3, 3.5 and 4: Llama with its projections stored fused, and part of each head rotated."""

from dataclasses import replace

from torchberry.engine.devices.rank import Rank
from torchberry.engine.models import llama
from torchberry.engine.network.checkpoint import Checkpoint
from torchberry.engine.network.config import ModelConfig
from torchberry.engine.network.ops import Mlp, Network
from torchberry.engine.network.weights import Linear


def build(checkpoint: Checkpoint, rank: Rank) -> Network:
    config = ModelConfig.read(checkpoint, rank, partial_rotary=True)
    heads, halves = [config.queries, config.keys, config.keys], [config.intermediate] * 2
    layers = []
    for index in range(config.layer_count):
        prefix, hidden = f"model.layers.{index}", config.hidden
        qkv = Linear.stored_fused(f"{prefix}.self_attn.qkv_proj", heads, hidden)
        gate_up = Linear.stored_fused(f"{prefix}.mlp.gate_up_proj", halves, hidden)
        down = Linear.of(f"{prefix}.mlp.down_proj", hidden, config.intermediate)
        layer = llama.layer(config, index, checkpoint.config.sliding_window or 0)
        layers.append(replace(layer, qkv=qkv, mlp=Mlp(gate_up, down)))
    return llama.Decoder(config, layers)
