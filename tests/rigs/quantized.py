"""Tiny models with sizes that quantizers take, and the checkpoints that libraries made of them."""

import hashlib
from pathlib import Path

from tests.rigs.models import save_tiny_model

STORED = Path(__file__).parents[1] / "stored" / "quantized"
SIZES = {
    "vocab_size": 40,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "head_dim": 16,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
EXPERTS = {"qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 32}}


def tiny_model(folder, family, dtype, **changes):
    return save_tiny_model(folder, family, dtype, **SIZES | EXPERTS.get(family, {}) | changes)


def digest(values):
    """Of exact float32 values, with no sign on a zero."""
    assert values.element_size() == 4
    return hashlib.sha256((values + 0.0).contiguous().numpy().tobytes()).hexdigest()[:16]
