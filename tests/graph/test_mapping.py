import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ports.graph import mapping
from ports.tolerances import relative_error


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.integers(1, 4))
def test_a_dense_kernel_absorbs_the_flatten_order(features, units):
    random = np.random.default_rng(0)
    x = random.normal(size=(3, *features))
    kernel = random.normal(size=(x[0].size, units))
    way = mapping.kernel_after_flatten(tuple(features), units)
    channels_first = np.moveaxis(x, -1, 1).reshape(3, -1)
    assert np.allclose(channels_first @ way.to_torch(kernel).T, x.reshape(3, -1) @ kernel)
    assert np.array_equal(way.to_keras(way.to_torch(kernel)), kernel)


def test_nothing_incomparable_counts_as_close():
    assert relative_error([1, 2.2], [1, 2]) == np.float64(2.2 - 2) / 2
    for actual, expected in ([np.nan], [np.nan]), ([], []), ([[1], [1]], [1, 1]), ([np.inf], [1]):
        assert relative_error(actual, expected) == np.inf
