"""The text model inside a multimodal checkpoint, against the whole model in transformers."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from tests.engine.runners.test_native import logits_in_chunks, random_prompts
from tests.rigs.engine import Rig, ids, load
from tests.rigs.families import GEMMA3, GEMMA4, GEMMA4_SMALL, GROWING, QWEN35, QWEN35_EXPERTS
from tests.rigs.models import byte_tokenizer, folder_of, randomize
from torchberry.api.controls import Controls
from torchberry.api.requests import Chat, Message, Role

SIZES = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 2}
VISION = SIZES | {"num_hidden_layers": 1, "image_size": 32, "patch_size": 8}
VISION |= {"depth": 1, "num_heads": 2, "out_hidden_size": 32}  # as Qwen names them
TEXT = SIZES | {"vocab_size": 300, "num_hidden_layers": 3, "num_key_value_heads": 1, "head_dim": 16}
TEXT |= {"pad_token_id": 0}


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    ("model_type", "text"),
    [
        ("gemma3", GEMMA3),
        ("gemma4", GEMMA4_SMALL | {"vocab_size_per_layer_input": 300}),
        ("gemma4_unified", GEMMA4),
        ("qwen3_5", QWEN35),
        ("qwen3_5_moe", QWEN35 | QWEN35_EXPERTS),
        ("mistral3", {"model_type": "mistral"}),
        ("mistral3", {"model_type": "ministral3", "rope_parameters": GROWING | {"factor": 2.0}}),
        ("idefics3", {"model_type": "llama"}),
        ("smolvlm", {"model_type": "llama"}),
    ],
)
def test_logits_match_the_whole_models(tmp_path, model_type, text, tied, original_format):
    torch.manual_seed(0)
    parts = {"text_config": TEXT | text, "vision_config": VISION}
    config = AutoConfig.for_model(model_type, **parts, tie_word_embeddings=tied)
    reference = AutoModelForImageTextToText.from_config(
        config, experts_implementation="eager"
    ).eval()
    randomize(reference)
    reference.save_pretrained(tmp_path, save_original_format=original_format)
    byte_tokenizer().save_pretrained(tmp_path)
    (prompt,) = random_prompts(70)
    with torch.no_grad():
        right = reference(torch.tensor([prompt])).logits[0]
    runner = load(tmp_path).runner
    assert "native CPU kernel" in runner.info.description
    for (_, end), logits in logits_in_chunks(runner, [prompt], 0).items():
        torch.testing.assert_close(logits, right[end - 1], atol=1e-3, rtol=0)


def test_smolvlm_chats_as_in_transformers_though_its_template_takes_only_parts():
    folder, question = folder_of("HuggingFaceTB/SmolVLM-256M-Instruct"), "Name a big French city."
    turns = [{"role": "user", "content": [{"type": "text", "text": question}]}]
    inputs = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        turns, add_generation_prompt=True, return_tensors="pt"
    )
    reference = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    right = reference.generate(**inputs, max_new_tokens=8)[0, inputs.input_ids.shape[1] :]
    controls = Controls(seed=[0], temperature=0, max_tokens=8)
    (result,) = Rig(load(folder)).run(
        Chat(messages=[Message(Role.USER, question)], controls=controls)
    )
    assert result.usage.prompt_tokens == inputs.input_ids.shape[1]
    assert ids(result) == right.tolist()
