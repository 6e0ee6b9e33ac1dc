"""Qwen 3: Llama with a norm on each query and key, and windows by layer."""

from dataclasses import replace

from torchberry.engine.devices.rank import Rank
from torchberry.engine.models import llama
from torchberry.engine.network.checkpoint import Checkpoint
from torchberry.engine.network.config import ModelConfig, windows_by_layer_type
from torchberry.engine.network.ops import Network


def layer(config: ModelConfig, index: int, window: int, biased: bool) -> llama.LlamaLayer:
    plain = llama.layer(config, index, window, llama.ATTENTION * biased)
    norms = config.head_norms(*(f"model.layers.{index}.self_attn.{of}_norm" for of in "qk"))
    return replace(plain, attention=replace(plain.attention, head_norms=norms))


def build(checkpoint: Checkpoint, rank: Rank) -> Network:
    stated, config = checkpoint.config, ModelConfig.read(checkpoint, rank)
    windows = enumerate(windows_by_layer_type(stated))
    return llama.Decoder(config, [layer(config, *each, stated.attention_bias) for each in windows])
