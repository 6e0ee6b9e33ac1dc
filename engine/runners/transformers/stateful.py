"""Runs a model whose state is not plain keys and values (Mamba, hybrids), a sequence at a time."""

import copy
from collections import Counter
from dataclasses import replace
from typing import Any

import torch

from torchberry.engine.cache.sequence import Layout, Segment
from torchberry.engine.cache.spec import CacheSpec, Capacity, KvFormat, PagedLayerSpec
from torchberry.engine.runners.step import StepInput, StepOutput
from torchberry.engine.runners.transformers.model import TransformersModel

CACHE_NAMES = ("cache", "cache_params", "past_key_values", "state")


def run_whole(model: TransformersModel, segment: Segment) -> Any:
    """The model's output for all of a sequence, with no cache: as plain as a call can be."""
    whole = replace(segment, past=segment.layout.decoder_start)
    return _run(model, whole, model.encode(segment) if model.has_encoder else None)


def _run(
    model: TransformersModel, segment: Segment, encoded: torch.Tensor | None, **cache: Any
) -> Any:
    def ones(length: int) -> torch.Tensor:
        return model.integers([[1] * length])

    source = None if encoded is None else (encoded, ones(encoded.shape[1]))
    # Models differ on whether a mask covers the cached tokens too. With no padding none is needed.
    return model.decode([segment], None if cache else ones(len(segment)), source, **cache)


class StatefulRunner:
    """Keeps the model's own caches from step to step. Without one, a sequence runs whole."""

    def __init__(self, model: TransformersModel, sample: Any, keeps_state: bool) -> None:
        self._model = model
        self._names = [name for name in CACHE_NAMES if name in sample][:keeps_state]
        self._outputs: dict[tuple[Layout, tuple[int, ...]], Any] = {}
        # No page is stored, but pages are what bounds the batch: count what attention would cache.
        config = model.module.config.get_text_config(decoder=True)
        layer = PagedLayerSpec(1, config.hidden_size, config.hidden_size)
        spec = CacheSpec((layer,) * config.num_hidden_layers, KvFormat(4))
        manner = "a sequence at a time" + ("" if self._names else ", with no cache")
        self.info = model.info(manner, spec, sample.logits.shape[-1])

    def allocate(self, capacity: Capacity) -> None:
        self._outputs = {}

    @torch.inference_mode()
    def run(self, step: StepInput) -> StepOutput:
        """States are found by their tokens, so no page is copied."""
        wanting = [segment for segment in step.segments if segment.wants_logits]
        pasts = [
            (segment.layout, tuple(segment.sequence[: segment.end - 1])) for segment in wanting
        ]
        heirs, earlier, self._outputs = Counter(pasts), self._outputs, {}
        logits = torch.empty((len(wanting), self.info.logit_width), device=self.info.device)
        for row, (segment, past) in enumerate(zip(wanting, pasts, strict=True)):
            heirs[past] -= 1
            if self._names and (before := earlier.get(past)):
                cache = {name: before[name] for name in self._names}
                output = _run(
                    self._model,
                    replace(segment, past=segment.end - 1),
                    before.get("encoder_last_hidden_state"),
                    **(copy.deepcopy(cache) if heirs[past] else cache),
                )
            else:
                output = run_whole(self._model, segment)
            logits[row] = output.logits[0, -1]
            output.logits = None
            self._outputs[segment.layout, tuple(segment.sequence[: segment.end])] = output
        return StepOutput(logits)
