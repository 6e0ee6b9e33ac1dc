"""A PEFT adapter's files, and which of its options are implemented."""

import math
import re
from pathlib import Path
from typing import Any

import msgspec

from torchberry.api.errors import ModelLoadError

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MERGE = "Merge it into its base model with PEFT's merge_and_unload(), and serve that"
HARMLESS = {
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "runtime_config"),
    *("lora_dropout", "eva_config", "megatron_core", "qalora_group_size", "ensure_weight_tying"),
    # Its tensors say which modules it adapts, and at what rank.
    *("r", "rank_pattern", "target_modules", "exclude_modules"),
    *("layers_to_transform", "layers_pattern"),
}
"""Options that do not change what a trained adapter computes. Any other must be off."""
PLAIN: dict[str, list[object]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    # The other ways to begin, such as PiSSA, change the base model's own weights too.
    "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal"],
}


class AdapterConfig(msgspec.Struct, frozen=True):
    lora_alpha: float
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    base_model_name_or_path: str | None = None
    revision: str | None = None

    def scale(self, module: str, rank: int) -> float:
        own = (self.alpha_pattern or {}).items()
        alphas = (alpha for key, alpha in own if re.fullmatch(rf"(.*\.)?({key})", module))
        return next(alphas, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def read_config(folder: Path) -> AdapterConfig:
    try:
        stated = msgspec.json.decode((folder / CONFIG).read_text("utf-8-sig"), type=dict[str, Any])
        for name, value in stated.items():
            is_known = name in HARMLESS or name in AdapterConfig.__struct_fields__
            if (value not in PLAIN[name]) if name in PLAIN else (value and not is_known):
                option = f"{name}={msgspec.json.encode(value).decode()}"
                raise ModelLoadError(
                    f"its {CONFIG} has {option}, which is not implemented. {MERGE}"
                )
        return msgspec.convert(stated, AdapterConfig)
    except FileNotFoundError:
        raise ModelLoadError(f"it has no {CONFIG}, so it is not a PEFT adapter") from None
    except (msgspec.DecodeError, UnicodeError) as problem:
        raise ModelLoadError(f"its {CONFIG} is damaged: {problem}") from None
