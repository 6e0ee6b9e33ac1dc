"""What torchberry keeps in a model archive, under `torchberry:` in its model-config.yaml."""

from typing import Literal

import msgspec

FORMAT_VERSION = 1
SECTION = "torchberry"


class EngineSettings(msgspec.Struct, frozen=True, omit_defaults=True):
    max_running: int = 64
    """Generations that share the batch."""
    max_queued: int = 256
    """Generations that wait for it. One more is refused."""
    kv_tokens: int | None = None
    """The size of the KV cache. None sizes it from free memory."""
    threads: int | None = None
    """None is every core that the process may use."""
    tensor_parallel: int = 1
    """How many GPUs, or processes on a CPU, share one worker's weights."""
    quantize: Literal["int8"] | None = None
    speculation: bool = True
