"""A transformers model, called the same way whatever its architecture."""

import contextlib
import inspect
from collections.abc import Collection, Iterator
from typing import Any

import torch
import transformers
from transformers.modeling_outputs import BaseModelOutput

from torchberry.api.errors import ModelLoadError
from torchberry.engine.cache.sequence import Segment
from torchberry.engine.cache.spec import CacheSpec
from torchberry.engine.devices.transfers import replace_rows
from torchberry.engine.network.checkpoint import Checkpoint, report_progress
from torchberry.engine.runners.interface import RunnerInfo
from torchberry.engine.runners.step import StepInput


class TransformersModel:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        self.has_encoder: bool = checkpoint.config.is_encoder_decoder
        self.device = device
        self.description = f"transformers on {device}"
        self.module = _load(checkpoint, dtype).to(device).eval()
        self._arguments = inspect.signature(self.module.forward).parameters
        self._prefix = "decoder_" if self.has_encoder else ""
        self.takes_positions = f"{self._prefix}position_ids" in self._arguments
        reader = self.module.get_encoder() if self.has_encoder else self.module
        self._embedding = reader.get_input_embeddings()

    def info(self, manner: str, cache: CacheSpec, logit_width: int) -> RunnerInfo:
        return RunnerInfo(
            description=f"{self.description}, {manner}",
            device=self.device,
            weight_bytes=sum(parameter.nbytes for parameter in self.module.parameters()),
            cache=cache,
            embedding_width=self._embedding.weight.shape[1],
            logit_width=logit_width,
            takes_positions=self.takes_positions,
        )

    def encode(self, segment: Segment) -> torch.Tensor:
        """The encoder's output for the segment's source: [1, tokens, width]."""
        length = segment.layout.source_length
        tokens = self.integers([segment.sequence[:length]])
        with self._replacing(segment.layout.embeddings_of(0, length)):
            encoded = self.module.get_encoder()(tokens, attention_mask=torch.ones_like(tokens))
        return torch.as_tensor(encoded[0])

    def decode(
        self,
        segments: list[Segment],
        mask: torch.Tensor | None,
        source: tuple[torch.Tensor, torch.Tensor] | None,
        **cache: Any,
    ) -> Any:
        """Runs segments of one length. `source` is the encoder's output and its mask."""
        step = StepInput.of(segments)
        rows = self.integers([step.tokens.tolist(), step.positions.tolist()])
        tokens, positions = rows.view(2, len(segments), -1)
        optional = {f"{self._prefix}position_ids": positions, "logits_to_keep": 1}
        arguments: dict[str, Any] = {n: v for n, v in optional.items() if n in self._arguments}
        arguments |= {f"{self._prefix}input_ids": tokens, f"{self._prefix}attention_mask": mask}
        if source:
            arguments |= {
                "encoder_outputs": BaseModelOutput(source[0]),
                "attention_mask": source[1],
            }
        with self._replacing(step.embeddings), self._placing(positions):
            return self.module(**arguments, **cache, use_cache=True)

    def integers(self, rows: list[list[int]] | list[int]) -> torch.Tensor:
        return torch.tensor(rows, device=self.device)

    @contextlib.contextmanager
    def _replacing(self, vectors: dict[int, bytes]) -> Iterator[None]:
        """By a hook, since some models scale `inputs_embeds` unlike their own embeddings."""

        def replace(_module: Any, _inputs: Any, embedded: torch.Tensor) -> None:
            replace_rows(embedded.view(-1, embedded.shape[-1]), vectors)

        with (
            self._embedding.register_forward_hook(replace) if vectors else contextlib.nullcontext()
        ):
            yield

    @contextlib.contextmanager
    def _placing(self, positions: torch.Tensor) -> Iterator[None]:
        """BART and its kin give all rows one position. This gives each row its own."""
        table = getattr(self.module.get_decoder(), "embed_positions", None)
        if table is None or self.takes_positions or (positions == positions[0]).all():
            yield
            return

        def look_up(_module: Any, inputs: Any, named: Any, _shared: Any) -> Any:
            rows = table.forward(*inputs, **named | {"position_ids": positions.flatten()})
            return rows.view(*positions.shape, -1)

        with table.register_forward_hook(look_up, with_kwargs=True):
            yield


def auto_class(config: Any) -> Any:
    loader: Any = transformers.AutoModelForCausalLM
    if config.is_encoder_decoder:
        loader = transformers.AutoModelForSeq2SeqLM
    if type(config) not in loader._model_mapping:
        raise ModelLoadError(f"it is a {config.model_type} model, which cannot continue a text")
    return loader


def _load(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    earlier = transformers.logging.set_tqdm_hook(lambda _, given, __: _reporting(given[0]))
    try:
        model, report = auto_class(checkpoint.config).from_pretrained(
            checkpoint.folder,
            config=checkpoint.config,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    finally:
        transformers.logging.set_tqdm_hook(earlier)
    if report["missing_keys"]:
        raise ModelLoadError(f"its weights lack {min(report['missing_keys'])}")
    checkpoint.refuse_unused(report["unexpected_keys"])
    return model


def _reporting(weights: Collection[Any]) -> Iterator[Any]:
    for done, each in enumerate(weights, 1):
        yield each
        report_progress(done, len(weights))
