"""Writes a Llama model with SmolLM's tokenizer as a GGUF file, for the peers."""

import json
from pathlib import Path

import gguf
from safetensors.torch import load_file

from torchberry.api.model_files import weight_files


def write_gguf(folder: Path, out: Path, matrices: str) -> None:
    """`matrices` is F16, BF16 or Q8_0."""
    config = json.loads((folder / "config.json").read_bytes())
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(out, "llama")
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{matrices}"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    special = {token["id"] for token in tokenizer["added_tokens"]}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types(
        [kinds.CONTROL if id in special else kinds.NORMAL for id in range(len(vocabulary))]
    )
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)

    matrix_kind = gguf.GGMLQuantizationType[matrices]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for file in weight_files(folder):
        for name, tensor in load_file(file).items():
            if "q_proj" in name or "k_proj" in name:
                # llama.cpp rotates neighbouring pairs, where transformers rotates halves.
                halves = tensor.unflatten(0, (heads if "q_proj" in name else kv_heads, 2, -1))
                tensor = halves.transpose(1, 2).flatten(0, 2)
            kind = matrix_kind if tensor.dim() == 2 else gguf.GGMLQuantizationType.F32
            writer.add_tensor(
                str(names.get_name(name, try_suffixes=[".weight"])),
                gguf.quantize(tensor.float().numpy(), kind),
                raw_dtype=kind,
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
