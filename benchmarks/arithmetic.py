"""How much arithmetic and memory a native model's work needs, from its program alone."""

from pathlib import Path

from benchmarks.workloads import Workload
from torchberry.engine.cache.spec import PAGE_SIZE, KvFormat, pages_for
from torchberry.engine.models import program_of
from torchberry.engine.network.checkpoint import open_checkpoint
from torchberry.engine.network.program import LinearOp


class Arithmetic:
    def __init__(self, folder: Path) -> None:
        program = program_of(open_checkpoint(folder))
        products = [op.weight for op in program.ops if isinstance(op, LinearOp)]
        self._layer_weights = sum(each.outputs * each.inputs for each in products)
        self._head_weights = program.logit_width * program.embedding_width
        self._attended = sum(2 * each.heads * each.head_dim for each in program.attentions)
        self.weights = self._layer_weights + self._head_weights
        """Those that a step reads."""
        self.cache_bytes = program.cache_spec(KvFormat(2)).page_bytes // PAGE_SIZE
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
