"""Finds the fastest way to run a model that gives the logits of its plain forward pass.

Architectures differ in how they take positions, padding and caches, and no config says how. So each
way is tried on a small ragged batch, and none is trusted untried.
"""

import logging
import random
from pathlib import Path
from typing import Any

import torch

from api.errors import ModelLoadError
from engine.runners.general.linear import use_kernel_for_linear_layers
from engine.runners.general.network import Network
from engine.runners.general.paged import PagedRunner
from engine.runners.general.stateful import StatefulRunner, run_whole
from engine.runners.interface import Runner
from engine.scheduling.batch import Layout, Segment

log = logging.getLogger("torchberry")
LENGTHS = ((7, 12), (18, 5), (7, 12))
"""Of each trial sequence's source, if there is an encoder, and of its decoder's tokens."""
PAGES_EACH = 3


@torch.inference_mode()
def load_runner(folder: Path, config: Any, device: torch.device) -> Runner:
    stored = config.dtype
    network = Network(folder, config, device)
    trials = [_trial(network, index, *lengths) for index, lengths in enumerate(LENGTHS)]
    outputs = [run_whole(network, trial) for trial in trials]
    right = torch.stack([output.logits[0, -1].float() for output in outputs])
    tolerance = (1e-3 if network.model.dtype == torch.float32 else 0.1) * float(right.std())
    if device.type == "cpu" and (kernel := use_kernel_for_linear_layers(network.model, stored)):
        network.description += f" with the {kernel} kernel"
    for kind, fast in ((k, fast) for k in (PagedRunner, StatefulRunner) for fast in (True, False)):
        try:
            runner: Runner = kind(network, outputs[0], fast)
            error = float((_in_steps(runner, trials) - right).abs().max())
            if error <= tolerance:
                return runner
            reason = f"its logits are off by {error:.2g}"
        except Exception as problem:  # the model's code may raise anything at a cache it cannot use
            reason = repr(problem)
        log.warning("%s(%s) does not suit this model: %s", kind.__name__, fast, reason)
    raise ModelLoadError(f"it does not give the same logits twice: {reason}")


def _trial(network: Network, index: int, source_length: int, length: int) -> Segment:
    layout = Layout(source_length=source_length * network.has_encoder)
    tokens = random.Random(index).choices(range(10, 100), k=layout.decoder_start + length)
    pages = list(range(index * PAGES_EACH, (index + 1) * PAGES_EACH))
    return Segment(tokens, 0, len(tokens), pages, True, layout)


def _in_steps(runner: Runner, trials: list[Segment]) -> torch.Tensor:
    """Two chunks, then two single tokens, as the scheduler would cut them."""
    runner.allocate(PAGES_EACH * len(trials))
    for start, end in ((None, -4), (-4, -2), (-2, -1), (-1, 0)):
        logits = runner.run(
            [
                Segment(
                    t.sequence, t.end + start if start else 0, t.end + end, t.pages, True, t.layout
                )
                for t in trials
            ]
        )
    return logits
