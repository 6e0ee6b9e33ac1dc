"""Loads a model folder: its tokenizer, its runner, and a KV cache that fits the memory."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from api.archive import EngineSettings
from api.errors import ModelLoadError
from engine.grammars.compiler import Compiler
from engine.runners.interface import Runner
from engine.runners.pool_size import fitting_pages
from engine.runners.selection import select_runner
from engine.scheduling.batch import PAGE_SIZE, pages_for
from engine.text.chat import ChatTemplate
from engine.text.tokenizer import Tokenizer

LEAST_PREFIX_CACHE_BYTES = 256 << 20
POSITION_LIMITS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
UNSTATED_POSITIONS = 2048


@dataclass(frozen=True)
class Model:
    tokenizer: Tokenizer
    chat_template: ChatTemplate | None
    grammars: Compiler
    runner: Runner
    vocabulary: int
    """Ids below this are known to both the tokenizer and the weights."""
    end_tokens: list[int]
    decoder_start_token: int | None
    """None unless it is an encoder-decoder model."""
    forced_first_token: int | None
    context_length: int
    """Prompt and output together; for an encoder-decoder model, each of them."""
    page_count: int
    most_idle_pages: int
    speculates: bool

    @property
    def has_encoder(self) -> bool:
        return self.decoder_start_token is not None


def load_model(folder: Path, settings: EngineSettings, device: torch.device) -> Model:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    runner = select_runner(folder, config, device, settings)
    pretrained = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    tokenizer, traits = Tokenizer(pretrained), runner.traits

    positions, parts = _positions(config), 1 + config.is_encoder_decoder
    page_count = fitting_pages(runner, settings, parts * pages_for(positions))
    runner.allocate(page_count)
    # Main memory is taken page by page, and a GPU's all at once.
    idle_pages = max(LEAST_PREFIX_CACHE_BYTES, traits.weight_bytes // 2) // traits.page_bytes

    # Only special tokens are taken from here: a model's sampling defaults are not ours.
    sources: list[Any] = [config, config.get_text_config(decoder=True)]
    if (folder / "generation_config.json").exists():
        sources.insert(0, GenerationConfig.from_pretrained(folder))
    ends = _first_stated(sources, "eos_token_id")
    start = first = None
    if config.is_encoder_decoder:
        start = _first_stated(sources, "decoder_start_token_id", "bos_token_id")
        first = _first_stated(sources, "forced_bos_token_id")
        if start is None:
            raise ModelLoadError("its config names no decoder_start_token_id")
    vocabulary = min(tokenizer.size, traits.logit_width)
    return Model(
        tokenizer=tokenizer,
        chat_template=ChatTemplate(pretrained) if pretrained.chat_template else None,
        grammars=Compiler(tokenizer, vocabulary),
        runner=runner,
        vocabulary=vocabulary,
        end_tokens=[ends] if isinstance(ends, int) else ends or [],
        decoder_start_token=start,
        forced_first_token=first,
        context_length=min(positions, page_count // parts * PAGE_SIZE),
        page_count=page_count,
        most_idle_pages=page_count if device.type == "cuda" else idle_pages,
        speculates=settings.speculation and traits.checks_guesses,
    )


def _positions(config: Any) -> int:
    parts = [getattr(config, name, None) for name in ("encoder", "decoder", "text_config")]
    if any(parts):
        return min(_positions(part) for part in parts if part)
    rotary = getattr(config, "rope_parameters", None) or {}
    if rotary.get("rope_type") == "longrope":  # past this, the frequencies of cached keys change
        return int(rotary["original_max_position_embeddings"])
    return int(_first_stated([config], *POSITION_LIMITS) or UNSTATED_POSITIONS)


def _first_stated(sources: list[Any], *names: str) -> Any:
    values = (getattr(source, name, None) for name in names for source in sources)
    return next((value for value in values if value is not None), None)
