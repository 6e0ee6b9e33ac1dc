import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchberry.engine.kernel import binding
from torchberry.engine.sampling import probs


@pytest.mark.parametrize("kernel", [None, *binding.instruction_sets()])
@given(
    seed=st.integers(0, 1000),
    size=st.sampled_from([1, 7, 255, 256, 257, 700, 1024]),
    inverse_temperature=st.sampled_from([1e-30, 0.3, 1.0, 25.0, 1e30]),
)
def test_every_kernel_weighs_and_filters_as_the_formula_does(
    kernel, seed, size, inverse_temperature
):
    random = np.random.default_rng(seed)
    scores = np.round(random.normal(size=size) * 12).astype(np.float32) / 4  # with many ties
    scores[1:][random.random(size - 1) < 0.1] = -np.inf
    right = np.exp((scores.astype(np.float64) - scores.max()) * inverse_temperature)

    def check():
        padded = np.pad(right, (0, -size % probs.BLOCK)).reshape(-1, probs.BLOCK)
        np.testing.assert_allclose(ours.blocks, padded, rtol=2e-5, atol=1e-37)
        np.testing.assert_allclose(ours.sums, padded.sum(1), rtol=2e-5, atol=1e-35)
        assert not ours.blocks[padded == 0].any()

    ours = probs.Probs(scores, scores.max(), inverse_temperature, kernel and binding.Passes(kernel))
    check()
    id, ranking = int(random.integers(size)), np.argsort(-scores, kind="stable").tolist()
    ours.keep_ahead(scores[id], id)
    right[ranking[ranking.index(id) :]] = 0
    check()
    ours.keep_from(0.05)
    right[right < 0.05] = 0
    check()
