"""Loads a model folder: its tokenizer, its runner, and a KV cache that fits the memory."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoTokenizer

from torchberry.api.archive import EngineSettings
from torchberry.api.model_files import PROCESSOR_TEMPLATE
from torchberry.engine.cache.spec import PAGE_SIZE, Capacity, pages_for
from torchberry.engine.devices.graphs import graph_recorder
from torchberry.engine.grammars.compiler import Compiler
from torchberry.engine.loading.defaults import GenerationDefaults, read_defaults
from torchberry.engine.loading.draft import load_draft
from torchberry.engine.loading.gpu_check import Level
from torchberry.engine.loading.plan import ServingPath, plan_loading
from torchberry.engine.loading.pool_size import fitting_capacity, warm_up
from torchberry.engine.loading.runner import load_runner
from torchberry.engine.loading.vision import load_vision
from torchberry.engine.network.checkpoint import open_checkpoint
from torchberry.engine.runners.interface import Runner
from torchberry.engine.sampling.host import HostSampler
from torchberry.engine.sampling.interface import Sampler
from torchberry.engine.scheduling.budget import DRAFT_ROWS
from torchberry.engine.text.chat import ChatTemplate
from torchberry.engine.text.tokenizer import Tokenizer
from torchberry.engine.vision.reader import PictureReader

MIN_PREFIX_CACHE_BYTES = 256 << 20


@dataclass(frozen=True)
class LoadedModel:
    tokenizer: Tokenizer
    chat_template: ChatTemplate | None
    grammars: Compiler
    runner: Runner
    sampler: Sampler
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
    picture_reader: PictureReader | None = None

    @property
    def has_encoder(self) -> bool:
        return self.defaults.decoder_start_token is not None

    @property
    def max_sequences(self) -> int:
        return self.runner.info.cache.max_sequences(self.capacity)


def load_model(folder: Path, settings: EngineSettings, device: torch.device) -> LoadedModel:
    checkpoint = open_checkpoint(folder)
    runner, plan, level = load_runner(plan_loading(checkpoint, settings, device))
    pretrained = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    tokenizer, info, config = Tokenizer(pretrained), runner.info, checkpoint.config

    draft = None
    if settings.draft and settings.speculation:
        draft = load_draft(folder / settings.draft, runner, settings.kernel, pretrained.get_vocab())
    vocabulary = min(tokenizer.size, info.logit_width)
    sampler = _sampler(runner, level, vocabulary, tokenizer)

    if not pretrained.chat_template and (file := folder / PROCESSOR_TEMPLATE).exists():
        pretrained.chat_template = json.loads(file.read_bytes())["chat_template"]
    template = ChatTemplate(pretrained, settings.tool_format) if pretrained.chat_template else None
    picture_reader = load_vision(plan, runner, pretrained, template)

    positions, parts = plan.context_length, 1 + config.is_encoder_decoder
    if device.type == "cuda" and plan.path is ServingPath.TORCH:
        warm_up(runner)
    capacity = fitting_capacity(runner, settings, parts * pages_for(positions), draft)
    runner.allocate(capacity)
    if draft:
        draft.allocate(draft.info.cache.capacity(capacity.pages, DRAFT_ROWS))
    # Main memory is taken page by page, and a GPU's all at once.
    idle_bytes = max(MIN_PREFIX_CACHE_BYTES, info.weight_bytes // 2)

    end_of_turn = template.end_of_turn if template else None
    return LoadedModel(
        tokenizer=tokenizer,
        chat_template=template,
        grammars=Compiler(tokenizer, vocabulary),
        runner=runner,
        sampler=sampler,
        vocabulary=vocabulary,
        summary=plan.summary
        + (f", and a draft of {draft.info.weight_bytes / 1e6:.3g} MB" if draft else "")
        + (
            f", and a vision tower of {picture_reader.tower.weight_bytes / 1e6:.3g} MB"
            if picture_reader
            else ""
        ),
        defaults=read_defaults(folder, config, pretrained.eos_token_id, end_of_turn, vocabulary),
        context_length=min(positions, capacity.pages // parts * PAGE_SIZE),
        capacity=capacity,
        idle_bytes=sys.maxsize if device.type == "cuda" else idle_bytes,
        speculates=settings.speculation and info.verifies_drafts,
        draft=draft,
        picture_reader=picture_reader,
    )


def _sampler(runner: Runner, level: Level, vocabulary: int, tokenizer: Tokenizer) -> Sampler:
    if level < Level.SAMPLER:
        return HostSampler(vocabulary, tokenizer)
    # Imported only here, since a machine without a GPU need not have Triton.
    from torchberry.engine.sampling.device import DeviceSampler

    sampler, logits = DeviceSampler(vocabulary, tokenizer, runner.info.device), runner.info.logits
    if level is Level.GRAPHS and logits is not None:
        sampler.record(logits, graph_recorder(logits.device))
    return sampler
