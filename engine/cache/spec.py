"""What a model keeps in the KV cache for each token, and so how large a page is."""

from dataclasses import dataclass

PAGE_SIZE = 16
"""Tokens."""


def pages_for(token_count: int) -> int:
    return -(-token_count // PAGE_SIZE)


@dataclass(frozen=True)
class PagedLayerSpec:
    """A layer that caches a key and a value for each token and head."""

    kv_heads: int
    key_dim: int
    value_dim: int


@dataclass(frozen=True)
class KvFormat:
    """How a back end keeps one key, or one value."""

    number_bytes: int
    multiple: int = 1
    """Its numbers are padded to a multiple of so many."""
    scale_bytes: int = 0

    def bytes_of(self, dim: int) -> int:
        return self.scale_bytes + self.number_bytes * (dim + -dim % self.multiple)


@dataclass(frozen=True)
class CacheSpec:
    layers: tuple[PagedLayerSpec, ...]
    format: KvFormat

    @property
    def layer_bytes(self) -> list[int]:
        """Each layer's part of a page."""
        size = self.format.bytes_of
        return [PAGE_SIZE * n.kv_heads * (size(n.key_dim) + size(n.value_dim)) for n in self.layers]

    @property
    def page_bytes(self) -> int:
        return sum(self.layer_bytes)
