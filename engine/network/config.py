"""Reads a transformers config into the shape of a model that the native runner fully implements."""

from dataclasses import dataclass
from typing import Any

import torch

FAMILY = ("llama", "mistral", "qwen2", "qwen3")
# Other kinds change their frequencies with the sequence's length, which cached keys cannot follow.
ROTARY_KINDS = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class ModelConfig:
    vocabulary: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_epsilon: float
    windows: tuple[int, ...]
    """For each layer, how many tokens a query sees, itself included; 0 is all."""
    frequencies: torch.Tensor
    rotary_scale: float
    tied_embeddings: bool
    head_norms: bool
    biased: frozenset[str]
    """The projections that have a bias."""


def why_not_native(config: Any) -> str | None:
    """The first thing in the config that the native runner does not implement."""
    if config.model_type not in FAMILY:
        return f"the {config.model_type} architecture"
    rotary = config.rope_parameters
    checks = {
        f"the {config.hidden_act} activation": config.hidden_act == "silu",
        f"{rotary['rope_type']} rotary scaling": rotary["rope_type"] in ROTARY_KINDS,
        "partial rotary embeddings": rotary.get("partial_rotary_factor", 1) == 1,
        "attention that is not causal": getattr(config, "is_causal", True),
    }
    return next((feature for feature, implemented in checks.items() if not implemented), None)


def read_architecture(config: Any) -> ModelConfig:
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    frequencies, rotary_scale = _rotary(config, head_dim)
    return ModelConfig(
        vocabulary=config.vocab_size,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        norm_epsilon=config.rms_norm_eps,
        windows=_windows(config),
        frequencies=frequencies,
        rotary_scale=rotary_scale,
        tied_embeddings=config.tie_word_embeddings,
        head_norms=config.model_type == "qwen3",
        biased=_biased(config),
    )


def _rotary(config: Any, head_dim: int) -> tuple[torch.Tensor, float]:
    rotary = config.rope_parameters
    if rotary["rope_type"] == "default":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        return 1 / rotary["rope_theta"] ** exponents, 1.0
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    frequencies, scale = ROPE_INIT_FUNCTIONS[rotary["rope_type"]](config)
    return frequencies, scale


def _windows(config: Any) -> tuple[int, ...]:
    if config.model_type in ("qwen2", "qwen3"):
        sliding = [kind == "sliding_attention" for kind in config.layer_types]
    else:
        sliding = [config.model_type == "mistral"] * config.num_hidden_layers
    return tuple((config.sliding_window or 0) if slides else 0 for slides in sliding)


def _biased(config: Any) -> frozenset[str]:
    names = set()
    if config.model_type == "qwen2":
        names |= {"q_proj", "k_proj", "v_proj"}
    if config.model_type in ("llama", "qwen3") and config.attention_bias:
        names |= {"q_proj", "k_proj", "v_proj", "o_proj"}
    if config.model_type == "llama" and config.mlp_bias:
        names |= {"gate_proj", "up_proj", "down_proj"}
    return frozenset(names)
