"""verify compares arrays bit for bit, however they lie in memory."""

from itertools import product

import numpy as np
import pytest

from pp_adaptor.verification.views import have_same_bits


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "complex128"])
@pytest.mark.parametrize("shape", [(64, 512), (33, 601), (5000, 3), (2, 40, 300)])
def test_one_changed_element_of_a_transposed_array_is_found(shape, dtype):
    values = np.random.default_rng(0).integers(1, 200, shape).astype(dtype)
    transposed = np.ascontiguousarray(values.swapaxes(-1, -2)).swapaxes(-1, -2)
    assert have_same_bits(transposed, values)
    assert have_same_bits(values, transposed)

    first_middle_and_last = [(0, length // 2, length - 1) for length in shape]
    for place in product(*first_middle_and_last):
        changed = values.copy()
        changed[place] = 0
        assert not have_same_bits(transposed, changed), place
