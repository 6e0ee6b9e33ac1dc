import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchberry.engine.cache.sequence import Segment
from torchberry.engine.cache.spec import pages_for
from torchberry.engine.runners.cuda.metadata import (
    TILE_FIELDS,
    BatchMetadata,
    DeviceMetadata,
    Extent,
)
from torchberry.engine.runners.step import StepInput

PARTS = 64


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 300) | st.integers(1, 131072), min_size=1, max_size=80))
def test_any_contexts_fit_a_graphs_tiles_and_no_two_parts_share_a_result(ends):
    batch = [Segment(range(end), end - 1, end, [0] * pages_for(end), True) for end in ends]
    extent = Extent(80, 80, 80, 80 + PARTS, 0)
    inputs = DeviceMetadata.within(
        torch.from_numpy(BatchMetadata(StepInput.of(batch), 16, PARTS).packed(extent)), extent
    )
    tiles = [tile for tile in inputs.decode_tiles.view(-1, TILE_FIELDS).tolist() if tile[1]]
    results = [first + part for _, _, _, _, part, parts, first, _ in tiles if parts > 1]
    assert len(set(results)) == len(results) and max(results, default=0) < 2 * PARTS
    for row in range(len(ends)):
        parts = tiles[row][5]
        assert [tile[4] for tile in tiles if tile[0] == row] == list(range(parts))
        assert parts <= PARTS
    assert (inputs.slots[len(ends) :] == -1).all()
