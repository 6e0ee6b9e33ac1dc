"""The check of a model that needs none of its weights. The command runs it as a program."""

import sys
from pathlib import Path

import msgspec
import torch

from torchberry.api.archive import EngineSettings
from torchberry.api.errors import ModelLoadError
from torchberry.api.loading import CheckRequest, CheckResult
from torchberry.engine.loading.selection import LoadPlan, plan_loading
from torchberry.engine.network.checkpoint import Checkpoint, open_checkpoint

UNSTATED_POSITIONS = 2048


def check_model(
    checkpoint: Checkpoint, settings: EngineSettings, device: torch.device | None
) -> LoadPlan:
    """With no device it is for another machine, of which a CPU with a kernel is assumed."""
    context_limit(checkpoint, settings)
    if device is None:
        plan = LoadPlan(checkpoint, settings, torch.device("cpu"), ["any"])
        plan.check_settings()
    else:
        plan = plan_loading(checkpoint, device, settings)
    if plan.foreign:
        from torchberry.engine.runners.transformers.model import auto_class

        auto_class(checkpoint.config)
    return plan


def context_limit(checkpoint: Checkpoint, settings: EngineSettings) -> int:
    asked, own = settings.context_length, checkpoint.positions
    if asked and own and asked > own:
        raise ModelLoadError(f"--context-length {asked} is above the {own} that it was made for")
    if asked and asked * (1 + checkpoint.config.is_encoder_decoder) > (
        settings.kv_tokens or sys.maxsize
    ):
        raise ModelLoadError(
            f"--context-length {asked} does not fit --kv-tokens {settings.kv_tokens}"
        )
    return asked or own or UNSTATED_POSITIONS


def _answer(request: CheckRequest) -> CheckResult:
    try:
        checkpoint = open_checkpoint(Path(request.folder), request.tensors)
        device = torch.device(request.device) if request.device else None
        plan = check_model(checkpoint, request.settings, device)
    except Exception as problem:  # transformers raises many kinds at a config that it dislikes
        return CheckResult(False, ModelLoadError.reason_of(problem))
    return CheckResult(True, f"{plan.summary}. It will run on {plan.path}")


if __name__ == "__main__":
    question = msgspec.json.decode(sys.stdin.buffer.read(), type=CheckRequest)
    print(f"\n{msgspec.json.encode(_answer(question)).decode()}")
