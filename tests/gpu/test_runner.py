"""Whole steps of the CUDA runner, against the torch forward pass and transformers."""

import pytest
import torch

from tests.engine.runners.test_programs import (
    RandomNetwork,
    assert_gives_torchs_logits,
    plain_runner,
)
from tests.rigs.engine import logits_of
from tests.rigs.families import MODELS
from tests.rigs.gpu import DEVICE, DTYPES, cuda_runner, ragged_steps, torch_runner
from tests.rigs.models import save_tiny_model
from torchberry.api.embeddings import pack
from torchberry.engine.cache.sequence import Layout, Segment
from torchberry.engine.cache.spec import Pool
from torchberry.engine.network.program import Program
from torchberry.engine.runners.cuda import trial
from torchberry.engine.runners.cuda.runner import CudaRunner
from torchberry.engine.runners.step import Carried, StepInput

TOLERANCES = {torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 0.2}
# Prompts; chunks beside single tokens; single tokens alone, which a graph runs padded to 8 rows.
ENDS = [(130, 131, 132), (1, 2, 3), (15, 16, 17), (16, 47, 48), (0, 64, 65)]
NAMES = ["llama-biased-tied", "llama-no-groups", "qwen2-window", "qwen2-yarn", "qwen3"]
NAMES += ["mistral-window", "phi3", "phi3-longrope", "smollm3-window"]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, torch.float32) for name in NAMES), *(("qwen3", dtype) for dtype in DTYPES[1:])],
    ids=str,
)
def test_logits_match_transformers(tmp_path, name, dtype):
    model_type, changes = MODELS[name]
    reference = save_tiny_model(tmp_path, model_type, dtype, num_hidden_layers=2, **changes)
    runner = cuda_runner(tmp_path)
    for batch in ragged_steps(ENDS):
        with torch.no_grad():
            texts = [torch.tensor([s.sequence[: s.end]]) for s in batch if s.wants_logits]
            right = torch.stack([reference(text).logits[0, -1] for text in texts])
        torch.testing.assert_close(
            logits_of(runner, batch).cpu(), right, atol=TOLERANCES[dtype], rtol=0
        )


def test_soft_prompts_positions_carried_tokens_and_copied_pages_match_the_torch_pass(tmp_path):
    save_tiny_model(tmp_path, num_hidden_layers=1)
    soft = Layout({0: pack([0.1] * 60), 2: pack(range(60))}, positions=[0, 0, 7, 300])
    results = []
    for runner in (cuda_runner(tmp_path), torch_runner(tmp_path)):
        logits_of(runner, [Segment([5, 6, 7], 0, 1, [3], False, soft)])
        logits_of(runner, [Segment([5, 6, 7], 1, 3, [3], False, soft)])
        known = logits_of(runner, [Segment([5, 6, 7, 200], 3, 4, [3], True, soft)]).clone()
        batch = [Segment([1], 0, 1, [4], True), Segment([5, 6, 7, 0], 3, 4, [9], True, soft)]
        step = StepInput.of(batch, copies=[(Pool.PAGES, 3, 9)])
        step.carried = Carried(torch.tensor([100, 200], device=DEVICE), {1: 1})
        results.append(runner.run(step).logits)
        torch.testing.assert_close(results[-1][1:], known, atol=1e-4, rtol=0)
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


def test_it_walks_wiring_that_is_not_llamas_and_says_what_it_lacks():
    torch.manual_seed(0)
    program = Program(RandomNetwork(0, same_heads=True))
    assert trial.lacks(program) is None
    assert_gives_torchs_logits(CudaRunner(plain_runner(program, DEVICE)), program)
    assert "different heads" in trial.lacks(Program(RandomNetwork(1)))
