"""Loads a model folder: its tokenizer, its runner, and a KV cache that fits the memory."""

import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoTokenizer

from torchberry.api.archive import EngineSettings
from torchberry.engine.cache.spec import PAGE_SIZE, Capacity, pages_for
from torchberry.engine.grammars.compiler import Compiler
from torchberry.engine.loading.defaults import GenerationDefaults, read_defaults
from torchberry.engine.loading.draft import load_draft
from torchberry.engine.loading.plan import plan_loading
from torchberry.engine.loading.pool_size import fitting_capacity, warm_up
from torchberry.engine.loading.runner import load_runner
from torchberry.engine.network.checkpoint import open_checkpoint
from torchberry.engine.runners.cpu import CpuRunner
from torchberry.engine.runners.interface import Runner
from torchberry.engine.scheduling.budget import DRAFT_ROWS
from torchberry.engine.text.chat import ChatTemplate
from torchberry.engine.text.tokenizer import Tokenizer

MIN_PREFIX_CACHE_BYTES = 256 << 20


@dataclass(frozen=True)
class LoadedModel:
    tokenizer: Tokenizer
    chat_template: ChatTemplate | None
    grammars: Compiler
    runner: Runner
    vocabulary: int
    """Ids below this are known to both the tokenizer and the weights."""
    summary: str
    defaults: GenerationDefaults
    context_length: int
    """Prompt and output together; for an encoder-decoder model, each of them."""
    capacity: Capacity
    idle_bytes: int
    """The most that the prefix cache keeps."""
    speculates: bool
    draft: Runner | None = None
    """A smaller model, with a cache of its own."""

    @property
    def has_encoder(self) -> bool:
        return self.defaults.decoder_start_token is not None

    @property
    def max_sequences(self) -> int:
        return self.runner.info.cache.max_sequences(self.capacity)


def load_model(folder: Path, settings: EngineSettings, device: torch.device) -> LoadedModel:
    checkpoint = open_checkpoint(folder)
    runner, plan = load_runner(plan_loading(checkpoint, settings, device))
    pretrained = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    tokenizer, info, config = Tokenizer(pretrained), runner.info, checkpoint.config

    draft = None
    if settings.draft and settings.speculation and isinstance(runner, CpuRunner):
        draft = load_draft(folder / settings.draft, runner, pretrained.get_vocab())

    positions, parts = plan.context_length, 1 + config.is_encoder_decoder
    if device.type == "cuda" and info.runs_ahead:
        warm_up(runner, tokenizer)
    capacity = fitting_capacity(runner, settings, parts * pages_for(positions))
    runner.allocate(capacity)
    if draft:
        draft.allocate(draft.info.cache.capacity(capacity.pages, DRAFT_ROWS))
    # Main memory is taken page by page, and a GPU's all at once.
    idle_bytes = max(MIN_PREFIX_CACHE_BYTES, info.weight_bytes // 2)

    vocabulary = min(tokenizer.size, info.logit_width)
    template = ChatTemplate(pretrained, settings.tool_format) if pretrained.chat_template else None
    end_of_turn = template.end_of_turn if template else None
    return LoadedModel(
        tokenizer=tokenizer,
        chat_template=template,
        grammars=Compiler(tokenizer, vocabulary),
        runner=runner,
        vocabulary=vocabulary,
        summary=plan.summary
        + (f", and a draft of {draft.info.weight_bytes / 1e6:.3g} MB" if draft else ""),
        defaults=read_defaults(folder, config, pretrained.eos_token_id, end_of_turn, vocabulary),
        context_length=min(positions, capacity.pages // parts * PAGE_SIZE),
        capacity=capacity,
        idle_bytes=sys.maxsize if device.type == "cuda" else idle_bytes,
        speculates=settings.speculation and info.verifies_drafts,
        draft=draft,
    )
