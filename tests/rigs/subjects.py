"""One model on each runner, beside transformers' own, for tests that must hold on all of them."""

import functools
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from transformers import GenerationConfig

from tests.rigs.engine import Rig, load
from tests.rigs.families import MODELS
from tests.rigs.models import GPT2, T5, folder_of, reference_of, save_tiny_model
from torchberry.engine.kernel import binding

DECODERS = ["kernel", "torch", "gpt2", "mamba"]
ENCODER_DECODERS = ["t5", "bart"]
ALL = DECODERS + ENCODER_DECODERS
NO_ATTENTION = dict.fromkeys(["num_attention_heads", "num_key_value_heads", "head_dim"], ...)
BART = NO_ATTENTION | {
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_ffn_dim": 77,
    "decoder_ffn_dim": 77,
    "encoder_attention_heads": 6,
    "decoder_attention_heads": 6,
    "num_hidden_layers": ...,
    "decoder_start_token_id": 256,
    "pad_token_id": 1,
    "forced_eos_token_id": None,
}
TINY = {
    "kernel": ("llama", {}),
    "experts": ("granitemoe", {}),
    "hybrid": MODELS["qwen3.5"],
    "windowed": MODELS["gemma3"],
    "torch": ("qwen3", {}),
    "mamba": ("mamba", NO_ATTENTION | {"intermediate_size": ...}),
    "bloom": ("bloom", {"num_key_value_heads": ..., "head_dim": ...}),
    "bart": ("bart", BART | {"scale_embedding": True}),
}
REAL = {
    "gpt2": (GPT2, "The cat sat on the mat. The cat sat on the"),
    "t5": (T5, "Repeat this: the cat sat on the mat and the cat sat on the hat"),
}


@dataclass
class Subject:
    name: str
    folder: Any
    model: Any
    reference: Any
    prompt: list[int]

    def complete(self, prompt=None, **controls):
        controls = {"max_tokens": None if "max_total_tokens" in controls else 12} | controls
        return Rig(self.model).complete(prompt or self.prompt, **controls)

    def generate(self, prompt=None, **options):
        """transformers' `generate`, with nothing from the model's own config but special tokens."""
        lacking = list(range(self.model.vocabulary, self.reference.config.vocab_size))
        own = self.reference.generation_config
        options = {
            "do_sample": False,
            "max_new_tokens": None if "max_length" in options else 12,
            "suppress_tokens": lacking or None,
            "eos_token_id": own.eos_token_id,
            "pad_token_id": 0,
            "decoder_start_token_id": own.decoder_start_token_id,
            "return_dict_in_generate": True,
            "output_scores": True,
        } | options
        extras = {name: options.pop(name) for name in list(options) if name in NOT_CONFIG}
        ids = torch.tensor([prompt or self.prompt])
        with mock.patch.object(self.reference, "generation_config", GenerationConfig()):
            result = self.reference.generate(
                ids, GenerationConfig(**options), attention_mask=torch.ones_like(ids), **extras
            )
        start = 1 if self.model.has_encoder else ids.shape[1]
        result.outputs = result.sequences[:, start:].tolist()
        if "beam_indices" in result:
            lengths = (result.beam_indices >= 0).sum(1)
            result.outputs = [row[:n] for row, n in zip(result.outputs, lengths, strict=True)]
        return result

    @torch.no_grad()
    def logits(self, output, prompt=None, **inputs):
        """One `forward`: row i is what precedes `output[i]`."""
        prompt = prompt or self.prompt
        if self.model.has_encoder:
            ids = torch.tensor([prompt])
            inputs["decoder_input_ids"] = torch.tensor(
                [[self.model.defaults.decoder_start_token, *output[:-1]]]
            )
        else:
            ids = torch.tensor([prompt + output[:-1]])
        if "inputs_embeds" not in inputs:
            inputs["input_ids"] = ids
        return self.reference(attention_mask=torch.ones_like(ids), **inputs).logits[
            0, -len(output) :
        ]


NOT_CONFIG = ("stopping_criteria", "logits_processor")


@functools.cache
def subject_named(name, root):
    if name in REAL:
        repository, text = REAL[name]
        folder, reference = folder_of(repository), reference_of(repository)
        return Subject(name, folder, load(folder), reference, load(folder).tokenizer.encode(text))
    folder = root / name
    reference = save_tiny_model(folder, TINY[name][0], **TINY[name][1])
    prompt = [3, 9, 27, 81, 243, 7, 49, 3, 9, 27, 81, 11, 121, 13, 169, 17, 3, 9]
    return Subject(name, folder, load_as(name, folder), reference, prompt)


def load_as(name, folder, kv_tokens=4096):
    """The subject called "torch" is served as if the kernel had not been compiled."""
    with mock.patch.object(
        binding, "library", (lambda: None) if name == "torch" else binding.library
    ):
        return load(folder, kv_tokens)
