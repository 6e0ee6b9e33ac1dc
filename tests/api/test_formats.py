import json

from hypothesis import given
from hypothesis import strategies as st

from torchberry.api.formats import partial_value

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text('a1e"\\é🍓')
VALUES = st.recursive(
    SCALARS, lambda v: st.lists(v) | st.dictionaries(st.text("ab"), v), max_leaves=6
)


def begins(part, whole):
    if isinstance(part, dict):
        return all(begins(value, whole[key]) for key, value in part.items())
    if isinstance(part, list):
        return all(map(begins, part, whole))
    return whole.startswith(part) if isinstance(part, str) else part == whole


@given(VALUES, st.booleans())
def test_the_value_of_a_text_that_is_cut_anywhere_only_grows(value, escapes):
    text, before = json.dumps([value], ensure_ascii=escapes), []
    for cut in range(1, len(text) + 1):
        part = partial_value(text[:cut])
        assert part is not None
        assert begins(before, part)
        before = part
    assert before == [value]
    assert partial_value(json.dumps(value), is_whole=True) == value


def test_a_number_past_a_float_s_range_can_still_be_sent_as_json():
    assert json.dumps(partial_value("[1e999, 1]"), allow_nan=False) == "[null, 1]"
