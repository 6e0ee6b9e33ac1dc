import random

import pytest
import torch
from transformers import AutoConfig

from api.archive import EngineSettings
from api.errors import ModelLoadError
from engine.runners.native import binding
from engine.runners.native.architecture import read_architecture, why_not_native
from engine.runners.native.cpu import CpuRunner
from engine.runners.native.forward import TorchRunner
from engine.runners.native.weights import Checkpoint
from engine.runners.selection import select_runner
from engine.scheduling.batch import Segment, pages_for
from tests.rigs.models import save_tiny_model

CPU = torch.device("cpu")
KERNELS = binding.instruction_sets()
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
SLIDING = {"use_sliding_window": True, "sliding_window": 19, "max_window_layers": 1}
MODELS = {
    "llama": ("llama", {}),
    "llama-biased-tied": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "llama-3-rope": ("llama", {"rope_parameters": LLAMA3}),
    "llama-linear-rope": ("llama", {"rope_parameters": YARN | {"rope_type": "linear"}}),
    "llama-no-groups": ("llama", {"num_key_value_heads": 6, "head_dim": 34}),
    "mistral-window": ("mistral", {"sliding_window": 21}),
    "mistral-no-window": ("mistral", {"sliding_window": None}),
    "qwen2-window": ("qwen2", SLIDING | {"num_attention_heads": 7, "num_key_value_heads": 1}),
    "qwen2-yarn": ("qwen2", {"rope_parameters": YARN | {"original_max_position_embeddings": 128}}),
    "qwen3": ("qwen3", SLIDING | {"head_dim": 22, "tie_word_embeddings": True}),
    "qwen3-biased": ("qwen3", {"attention_bias": True}),
}


def runner_for(folder, path, threads=2):
    shape = read_architecture(AutoConfig.from_pretrained(folder))
    checkpoint = Checkpoint(folder, shape)
    if path == "torch":
        runner = TorchRunner(shape, checkpoint, CPU)
    else:
        runner = CpuRunner(shape, checkpoint, path, threads)
    runner.allocate(64)
    return runner


def logits_in_chunks(runner, prompts, seed, sizes=(1, 1, 2, 5, 16, 37)):
    """Runs the prompts together in random chunks over shuffled pages: {(prompt, end): logits}."""
    rng = random.Random(seed)
    free = rng.sample(range(64), 64)
    pages = [[free.pop() for _ in range(pages_for(len(prompt)))] for prompt in prompts]
    done, found = [0] * len(prompts), {}
    while unfinished := [i for i, prompt in enumerate(prompts) if done[i] < len(prompt)]:
        batch, wanted = [], []
        for i in unfinished:
            start, done[i] = done[i], min(done[i] + rng.choice(sizes), len(prompts[i]))
            wants = done[i] == len(prompts[i]) or rng.random() < 0.7
            batch.append(Segment(prompts[i], start, done[i], pages[i], wants))
            wanted += [(i, done[i])] * wants
        found |= zip(wanted, runner.run(batch), strict=True)
    return found


def random_prompts(*lengths):
    rng = random.Random(1)
    return [rng.choices(range(261), k=length) for length in lengths]


def test_the_kernel_was_compiled():
    assert KERNELS[-1] == "portable"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", MODELS)
def test_logits_match_transformers(tmp_path, name, dtype):
    model_type, changes = MODELS[name]
    reference = save_tiny_model(tmp_path, model_type, dtype, **changes)
    prompts = random_prompts(1, 16, 17, 95, 150)
    with torch.no_grad():
        right = [reference(torch.tensor([prompt])).logits[0] for prompt in prompts]
    for path in ["torch", *KERNELS]:
        # With 16-bit weights, the kernel caches keys and values in 16 bits.
        tolerance = 1e-4 if path == "torch" or dtype == torch.float32 else 1e-2
        for (i, end), logits in logits_in_chunks(runner_for(tmp_path, path), prompts, 0).items():
            torch.testing.assert_close(logits, right[i][end - 1], atol=tolerance, rtol=0, msg=path)


@pytest.mark.parametrize("path", KERNELS)
@pytest.mark.parametrize("name", ["llama-biased-tied", "qwen2-window"])
def test_logits_are_the_same_bits_in_any_batch_chunks_and_threads(tmp_path, name, path):
    model_type, changes = MODELS[name]
    save_tiny_model(tmp_path, model_type, torch.bfloat16, **changes)
    prompts = random_prompts(200, 130, 130, 40, 3)
    alone = logits_in_chunks(runner_for(tmp_path, path, 1), prompts[:1], 0, sizes=[1])
    for seed, sizes in enumerate([(1, 2, 3), (5, 16, 37), (100, 200)]):
        together = logits_in_chunks(runner_for(tmp_path, path, 2 + seed), prompts, seed, sizes)
        assert all(torch.equal(alone[key], together[key]) for key in alone.keys() & together.keys())


def test_with_no_kernel_the_torch_path_serves_and_says_so(tiny_folder, monkeypatch):
    monkeypatch.setattr(binding, "library", lambda: None)
    runner = select_runner(
        tiny_folder, AutoConfig.from_pretrained(tiny_folder), CPU, EngineSettings(threads=2)
    )
    assert isinstance(runner, TorchRunner)
    assert "no C++ compiler" in runner.traits.description


@pytest.mark.parametrize(
    ("model_type", "changes", "named"),
    [
        ("gemma", {}, "gemma"),
        ("llama", {"hidden_act": "gelu"}, "gelu"),
        ("llama", {"rope_parameters": YARN | {"rope_type": "dynamic"}}, "dynamic"),
        ("qwen2", {"quantization_config": {"quant_method": "awq"}}, "quantized"),
    ],
)
def test_a_config_is_never_half_understood(model_type, changes, named):
    assert named in why_not_native(AutoConfig.for_model(model_type, **changes))


@pytest.mark.parametrize(
    ("changes", "named"),
    [({"intermediate_size": 80}, "gate_proj"), ({"attention_bias": True}, "q_proj.bias")],
)
def test_weights_that_do_not_fit_their_config_are_refused(tiny_folder, changes, named):
    config = AutoConfig.from_pretrained(tiny_folder, **changes)
    with pytest.raises(ModelLoadError, match=named):
        select_runner(tiny_folder, config, CPU, EngineSettings(threads=1))
