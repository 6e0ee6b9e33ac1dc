"""Model folders with random weights, in the shapes of real models. They need no network."""

import itertools
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from torchberry.api.model_files import WEIGHTS_INDEX

SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-0.6b": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        "tie_word_embeddings": True,
    },
    "llama-3.1-8b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131072,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 5e5,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
    # For trying the commands where there is no GPU.
    "toy": {
        "model_type": "llama",
        "vocab_size": 512,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 4096,
    },
}
SPREAD = 0.02
SHARD_TENSORS = 32


def config_of(shape: str, **changes: Any) -> Any:
    sizes = SHAPES[shape] | changes
    end = sizes["vocab_size"] - 1
    return AutoConfig.for_model(**sizes, bos_token_id=end, eos_token_id=end, dtype="bfloat16")


def write_model(folder: Path, config: Any, device: torch.device) -> None:
    """The weights are drawn on the device, a shard at a time."""
    folder.mkdir(parents=True, exist_ok=True)
    config.save_pretrained(folder)
    _tokenizer(config.vocab_size).save_pretrained(folder)
    with torch.device("meta"):
        parameters = list(AutoModelForCausalLM.from_config(config).named_parameters())
    generator, files = torch.Generator(device).manual_seed(0), {}
    for start in range(0, len(parameters), SHARD_TENSORS):
        file, tensors = f"model-{start:05}.safetensors", {}
        for name, parameter in parameters[start : start + SHARD_TENSORS]:
            tensor = torch.empty(parameter.shape, dtype=config.dtype, device=device)
            tensors[name] = tensor.normal_(float("norm" in name), SPREAD, generator=generator).cpu()
            files[name] = file
        save_file(tensors, folder / file, {"format": "pt"})
    (folder / WEIGHTS_INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))


def _tokenizer(size: int) -> Any:
    """Every byte, then made-up words, then the end token."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = ("Ġ" + "".join(word) for word in itertools.product("etaoinshrdlucmfwypvbg", repeat=4))
    pieces = itertools.islice(itertools.chain(letters, words), size - 1)
    backend = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
