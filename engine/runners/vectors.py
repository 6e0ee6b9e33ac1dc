"""What every runner written in torch needs of a batch."""

import numpy as np
import torch

from torchberry.engine.devices.transfers import upload
from torchberry.engine.scheduling.batch import PAGE_SIZE, Segment


def batch_embeddings(batch: list[Segment]) -> dict[int, bytes]:
    """The replaced embeddings, by their row in the whole batch."""
    vectors: dict[int, bytes] = {}
    first_row = 0
    for segment in batch:
        if segment.layout.embeddings:
            vectors |= {first_row + row: vector for row, vector in segment.embeddings.items()}
        first_row += len(segment)
    return vectors


def replace_rows(embedded: torch.Tensor, vectors: dict[int, bytes]) -> None:
    if vectors:
        values = np.frombuffer(bytearray().join(vectors.values()), np.float32)
        rows = upload(values.reshape(len(vectors), -1), embedded.device).to(embedded.dtype)
        embedded.index_copy_(0, upload(np.array(list(vectors)), embedded.device), rows)


def slots_of(segment: Segment, start: int, end: int, device: torch.device) -> torch.Tensor:
    """Where these tokens of the sequence lie, in a cache that has a row for each token."""
    index = np.arange(start, end)
    slots = np.array(segment.pages)[index // PAGE_SIZE] * PAGE_SIZE + index % PAGE_SIZE
    return upload(slots, device)


def page_rows(page: int) -> slice:
    return slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE)
