import collections

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchberry.engine.cache.sequence import Segment
from torchberry.engine.cache.spec import pages_for
from torchberry.engine.runners.cuda import metadata
from torchberry.engine.runners.cuda.metadata import DeviceMetadata, Extent, packed
from torchberry.engine.runners.step import StepInput

PASTS = st.integers(0, 300) | st.integers(0, 131072)
ROWS = st.just(1) | st.integers(1, 20) | st.integers(1, 700)


def laid_out(spans):
    batch = [Segment(range(p + n), p, p + n, [0] * pages_for(p + n), True) for p, n in spans]
    extent = Extent(sum(map(len, batch)) + 1, any(rows > 1 for _, rows in spans))
    return DeviceMetadata.within(torch.from_numpy(packed(StepInput.of(batch), extent)), extent)


def entries(section, fields):
    return section[1:][: section[0] * fields].view(int(section[0]), fields).tolist()


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(st.tuples(PASTS, ROWS), min_size=1, max_size=20))
def test_any_batch_fits_its_extent_and_each_part_of_a_row_has_its_own_result(spans):
    inputs, results = laid_out(spans), collections.defaultdict(dict)
    tiles = entries(inputs.decode_tiles, 8) + entries(inputs.prompt_tiles, 8)
    positions = [past + index for past, rows in spans for index in range(rows)]
    for first, count, past, _, _, part, parts, partial in tiles:
        assert positions[first : first + count] == list(range(past, past + count))
        for token in range(count):
            assert part not in results[first + token]
            results[first + token][part] = partial + part * count + token if parts > 1 else None
    merged = {
        row: {part: first + part * stride for part in range(parts)}
        for row, first, stride, parts in entries(inputs.splits, 4)
    }
    assert results == {row: merged.get(row, {0: None}) for row in range(len(positions))}
    used = [place for own in merged.values() for place in own.values()]
    assert len(set(used)) == len(used) and max(used, default=0) < metadata.MAX_PARTIALS
    assert max(map(len, results.values())) <= metadata.MAX_PARTS
    assert inputs.slots[len(positions)] == inputs.window_slots[len(positions)] == -1


def test_a_short_chunk_on_a_long_context_is_split_and_a_long_prompt_is_not():
    assert laid_out([(32000, 16)]).prompt_tiles[0] == 64
    assert laid_out([(0, 8192)]).splits[0] == 0
