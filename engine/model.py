"""Loads a model folder: its tokenizer, its runner, and a KV cache that fits the memory."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from api.archive import EngineSettings
from api.errors import ModelLoadError
from api.machine import available_memory, usable_cores
from engine.runners.interface import Runner
from engine.runners.selection import select_runner
from engine.scheduling.batch import PAGE_SIZE, pages_for
from engine.text.chat import ChatTemplate
from engine.text.tokenizer import Tokenizer

WORKING_BYTES = 256 << 20
LEAST_KV_TOKENS = 256
LEAST_PREFIX_CACHE_BYTES = 256 << 20


@dataclass(frozen=True)
class Model:
    tokenizer: Tokenizer
    chat_template: ChatTemplate | None
    runner: Runner
    vocabulary: int
    """Ids below this are known to both the tokenizer and the weights."""
    end_tokens: frozenset[int]
    context_length: int
    page_count: int
    most_idle_pages: int


def load_model(folder: Path, settings: EngineSettings, device: torch.device) -> Model:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    runner = select_runner(folder, config, device, settings.threads or usable_cores())
    pretrained = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    tokenizer = Tokenizer(pretrained)
    positions = config.max_position_embeddings
    page_count = _page_count(runner, settings, positions)
    runner.allocate(page_count)
    prefix_cache_bytes = max(LEAST_PREFIX_CACHE_BYTES, runner.footprint.weights // 2)
    return Model(
        tokenizer=tokenizer,
        chat_template=ChatTemplate(pretrained) if pretrained.chat_template else None,
        runner=runner,
        vocabulary=min(tokenizer.size, config.vocab_size),
        end_tokens=_end_tokens(folder, config),
        context_length=min(positions, page_count * PAGE_SIZE),
        page_count=page_count,
        most_idle_pages=prefix_cache_bytes // runner.footprint.page,
    )


def _page_count(runner: Runner, settings: EngineSettings, positions: int) -> int:
    """By default half of what the weights leave, so that other models and programs have room."""
    cost = runner.footprint
    on_gpu = runner.device.type == "cuda"
    free = torch.cuda.mem_get_info(runner.device)[0] if on_gpu else available_memory()
    least = pages_for(settings.kv_tokens or LEAST_KV_TOKENS)
    needed = cost.weights + WORKING_BYTES + least * cost.page
    if needed > free:
        raise ModelLoadError.too_little_memory(needed, free)
    if settings.kv_tokens:
        return least
    half = (free - cost.weights - WORKING_BYTES) // 2 // cost.page
    return max(least, min(half, settings.max_running * pages_for(positions)))


def _end_tokens(folder: Path, config: Any) -> frozenset[int]:
    ids = None
    if (folder / "generation_config.json").exists():
        ids = GenerationConfig.from_pretrained(folder).eos_token_id
    if ids is None:
        ids = config.eos_token_id
    return frozenset([ids] if isinstance(ids, int) else ids or [])
