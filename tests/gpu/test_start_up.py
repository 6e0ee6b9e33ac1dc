"""The trial of the kernels, the warm-up, and the choice of a path and a GPU."""

import sys
from types import SimpleNamespace

import pytest
import torch

from tests.rigs.engine import Rig, ids
from tests.rigs.gpu import DEVICE, torch_runner
from tests.rigs.models import save_tiny_model, variant
from torchberry.api.archive import EngineSettings
from torchberry.api.errors import ModelLoadError
from torchberry.engine.loading import pool_size
from torchberry.engine.loading.model import load_model
from torchberry.engine.runners.cuda import rowwise
from torchberry.engine.runners.cuda.attention import PagedAttention
from torchberry.engine.runners.plain_torch import TorchRunner
from torchberry.handlers.handler import device_for


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    reference = save_tiny_model(folder, num_hidden_layers=1, num_key_value_heads=1)
    output = reference.generate(torch.tensor([[3, 9, 27]]), do_sample=False, max_new_tokens=6)
    return SimpleNamespace(folder=folder, tokens=output[0, 3:].tolist())


def narrow_window(patch):
    real = PagedAttention.attend
    patch.setattr(PagedAttention, "attend", lambda *given: real(*given[:5], 100, given[6]))


FAULTS = {
    "off by": narrow_window,
    "off by nan": lambda patch: patch.setattr(rowwise, "rotate_and_cache", lambda *_: None),
    "ZeroDivisionError": lambda patch: patch.setattr(rowwise, "gated_silu", lambda *_: 1 / 0),
    "ModuleNotFoundError": lambda patch: patch.setitem(
        sys.modules, "torchberry.engine.runners.cuda.runner", None
    ),
}


@pytest.mark.usefixtures("triton_anywhere")
@pytest.mark.parametrize("told", FAULTS)
def test_when_the_kernels_fail_their_trial_torch_serves_and_says_why(
    tiny, monkeypatch, caplog, told
):
    FAULTS[told](monkeypatch)
    model = load_model(tiny.folder, EngineSettings(kv_tokens=64), DEVICE)
    assert isinstance(model.runner, TorchRunner) and model.runner.info.device == DEVICE
    assert told in model.runner.info.description and told in caplog.text
    assert ids(Rig(model).complete([3, 9, 27], temperature=0, max_tokens=6)) == tiny.tokens


def test_the_pool_takes_half_of_what_the_largest_step_leaves(tiny, monkeypatch):
    runner, steps = torch_runner(tiny.folder), []
    run, page = runner.run, runner.info.cache.block_bytes[0]
    monkeypatch.setattr(runner, "run", lambda step: steps.append(step.segments) or run(step))
    pool_size.warm_up(runner, None)
    free = [10**6 * page, (256 << 20) + 1016 * page]
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free[len(steps)], 0))
    info = SimpleNamespace(device=torch.device("cuda"), runs_ahead=True, cache=runner.info.cache)
    assert (
        pool_size.fitting_capacity(SimpleNamespace(info=info), EngineSettings(), 999).pages == 516
    )
    assert (len(steps[0]), sum(map(len, steps[0]))) == (512, 2048 + 511)


@pytest.mark.parametrize(
    ("gpus", "ranks", "given", "used"),
    [(4, 1, [0, 3], [0, 3]), (8, 2, [0, 1, 2, 3], [0, 2, 4, 6]), (4, 4, [1], [0])],
)
def test_a_worker_uses_the_gpus_that_torchserve_gives_it(monkeypatch, gpus, ranks, given, used):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert [device_for(gpu, ranks) for gpu in given] == [torch.device("cuda", n) for n in used]
    with pytest.raises(ModelLoadError, match=f"needs 16 GPUs, and there are {gpus}"):
        device_for(0, 16)


@pytest.mark.parametrize(
    ("changes", "settings", "told"),
    [
        ({"hidden_act": "gelu"}, {"quantize": "int8"}, "--quantize int8 .* gelu"),
        ({}, {"quantize": "int8", "tensor_parallel": 2}, "--quantize int8"),
        ({"hidden_act": "gelu"}, {"tensor_parallel": 2}, "--tensor-parallel .* gelu"),
        ({}, {"tensor_parallel": 7}, "6 heads.* 7 ways"),
    ],
)
def test_a_setting_that_the_path_lacks_is_refused_by_name(tiny, tmp_path, changes, settings, told):
    with pytest.raises(ModelLoadError, match=told):
        load_model(
            variant(tiny.folder, tmp_path, config=changes), EngineSettings(**settings), DEVICE
        )
