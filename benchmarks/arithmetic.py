"""How much arithmetic and memory a Llama model's work needs, from its config alone."""

from pathlib import Path

from transformers import AutoConfig

from benchmarks.workloads import Workload
from torchberry.engine.cache.spec import PAGE_SIZE, pages_for
from torchberry.engine.network.config import read_architecture


class Arithmetic:
    def __init__(self, folder: Path) -> None:
        self.shape = shape = read_architecture(AutoConfig.from_pretrained(folder))
        layers = len(shape.windows)
        heads = 2 * (shape.heads + shape.kv_heads) * shape.head_dim
        self._layer_weights = layers * shape.hidden * (heads + 3 * shape.intermediate)
        self._head_weights = shape.vocabulary * shape.hidden
        self._attended = layers * 2 * shape.heads * shape.head_dim
        self.weights = self._layer_weights + self._head_weights
        """Those that a step reads."""
        self.cache_bytes = layers * 2 * shape.kv_heads * shape.head_dim * 2
        """For each token, in 16 bits."""

    def operations(self, past: int, end: int, logits: int) -> float:
        """For a sequence's tokens from `past` to `end`. A multiply-add is two."""
        pairs = (end - past) * (past + 1 + end) / 2
        products = (end - past) * self._layer_weights + logits * self._head_weights
        return 2 * (products + pairs * self._attended)

    def operations_of(self, workload: Workload) -> float:
        end = workload.prompt_tokens + workload.output_tokens - 1
        return workload.clients * self.operations(0, end, workload.output_tokens)

    def cache_bytes_of(self, workload: Workload, max_running: int) -> int:
        tokens = PAGE_SIZE * pages_for(workload.prompt_tokens + workload.output_tokens)
        return min(workload.clients, max_running) * tokens * self.cache_bytes
