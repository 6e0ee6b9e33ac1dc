"""Which files of a model folder are used. Nothing else is packaged, so no code ever is."""

import json
from pathlib import Path

from api.errors import ModelLoadError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
TOKENIZER = "tokenizer.json"
OLDER_TOKENIZERS = (
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "spiece.model",
    "added_tokens.json",
)
"""Without a tokenizer.json, transformers converts these."""
OPTIONAL = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if not (folder / WEIGHTS_INDEX).exists():
        raise ModelLoadError(f"it has no {WEIGHTS}, and only safetensors are loaded")
    try:
        names = set(json.loads((folder / WEIGHTS_INDEX).read_bytes())["weight_map"].values())
    except (ValueError, KeyError, TypeError):
        raise ModelLoadError(f"its {WEIGHTS_INDEX} is damaged") from None
    if any(Path(name).name != name or not name.endswith(".safetensors") for name in names):
        raise ModelLoadError(f"its {WEIGHTS_INDEX} names something other than a safetensors file")
    return [folder / name for name in sorted(names)]
