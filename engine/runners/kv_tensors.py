"""The KV cache of every runner that computes in torch."""

from collections import Counter
from collections.abc import Iterable

import torch

from torchberry.engine.cache.spec import PAGE_SIZE, CacheSpec


class KvTensors:
    def __init__(
        self, spec: CacheSpec, page_count: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        shapes = [
            (each.kv_heads, dim) for each in spec.layers for dim in (each.key_dim, each.value_dim)
        ]
        # All that have one shape lie in one block, so that one call copies a page of them all.
        self.blocks = [
            torch.empty((count, page_count, PAGE_SIZE, *shape), dtype=dtype, device=device)
            for shape, count in Counter(shapes).items()
        ]
        unused = {tuple(block.shape[3:]): iter(block.flatten(1, 2)) for block in self.blocks}
        stores = [next(unused[shape]) for shape in shapes]
        self.layers = list(zip(stores[::2], stores[1::2], strict=True))
        """Each layer's keys and values, as [slot, head, dimension]."""

    def copy_pages(self, copies: Iterable[tuple[int, int]]) -> None:
        for source, target in copies:
            for block in self.blocks:
                block[:, target] = block[:, source]
