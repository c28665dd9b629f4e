"""Any part of a computed matrix, however it is cut or turned, has the values of the whole."""

import msgspec
import numpy as np
import pytest

from pp_adaptor.model import arithmetic, values
from pp_adaptor.model.tensor import BlockScaled, InFile, InMemory, LowRankSum, RescaledSum, Tensor
from pp_adaptor.model.values import Reader


def draw_matrix(*shape):
    array = np.random.default_rng(shape).integers(-9, 9, shape).astype("float32")
    return array, Tensor.from_store(InMemory(array.tobytes()), 0, "float32", shape)


W, BASE = draw_matrix(12, 10)
A, LEFT = draw_matrix(12, 3)
B, RIGHT = draw_matrix(3, 10)
S, SCALES = draw_matrix(3, 4)
G, GAINS = draw_matrix(1, 10)
MATRICES = [
    (RescaledSum(BASE, LEFT, RIGHT, 0.5, GAINS), (W + 0.5 * A @ B) * G),
    (LowRankSum(BASE, LEFT, RIGHT, 0.5), W + 0.5 * A @ B),
    (BlockScaled(BASE, SCALES, (5, 3)), W * np.kron(S, np.ones((5, 3)))[:12, :10]),
]
# Each step is done to a lazy tensor, and then to an array.
STEPS = [
    (lambda t: t.slice_box(((3, 2), (8, 5))), lambda a: a[3:11, 2:7]),
    (lambda t: t.transpose().slice(1, 4, 11), lambda a: a.T[:, 4:11]),
    (lambda t: t.slice(1, 7, 8), lambda a: a[:, 7:8]),
    (lambda t: t.slice(0, 6, 7).transpose(), lambda a: a[6:7].T),
    (lambda t: t.reshape((120,)).slice(0, 17, 64), lambda a: a.reshape(-1)[17:64]),
    (lambda t: t.reshape((8, 15)).slice(1, 4, 13), lambda a: a.reshape(8, 15)[:, 4:13]),
    (lambda t: t.reshape((3, 4, 2, 5)).transpose(), lambda a: a.reshape(3, 4, 2, 5).T),
    (lambda t: t.transpose().reshape((120,)).slice(0, 5, 99), lambda a: a.T.reshape(-1)[5:99]),
]


@pytest.mark.parametrize(("store", "whole"), MATRICES, ids=["rescaled", "sum", "scaled"])
@pytest.mark.parametrize(("lazily", "in_numpy"), STEPS)
@pytest.mark.parametrize("strip", [8, 100, 1 << 20])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_part(store, whole, lazily, in_numpy, strip, dtype, monkeypatch):
    monkeypatch.setattr(values, "SPAN_BYTES", strip)
    monkeypatch.setattr(arithmetic, "BAND_ELEMENTS", 25)
    with Reader() as reader:
        part = reader.read_values(lazily(Tensor.from_computed_store(store, dtype)))
    np.testing.assert_array_equal(part, in_numpy(whole).astype(dtype))


@pytest.mark.parametrize(("lazily", "in_numpy"), STEPS)
def test_each_overflow_of_a_part_is_counted_once(lazily, in_numpy, monkeypatch):
    monkeypatch.setattr(arithmetic, "BAND_ELEMENTS", 25)
    store = LowRankSum(BASE, LEFT, RIGHT, 2000)
    with Reader() as reader:
        reader.read_values(lazily(Tensor.from_computed_store(store, "float16")))
    is_too_large = abs(in_numpy(W + 2000 * A @ B)) >= 65520
    assert reader.overflowed == np.count_nonzero(is_too_large) > 0


def test_released_stores_keep_the_form_that_their_manifests_have_digested():
    """Otherwise a finished target of version 0.2.0 would not be known for its own conversion."""
    matrix = Tensor.from_store(InFile("file"), 8, "float32", (2, 2))
    piece = [["file", "file"], "float32", 8, [8, 4], [0, 0], [2, 2], 1]
    encoded = ["float32", [2, 2], [piece]]
    stores = [LowRankSum(matrix, matrix, matrix, 0.5), BlockScaled(matrix, matrix, (1, 1))]
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(stores)) == [
        ["sum", encoded, encoded, encoded, 0.5],
        ["scaled", encoded, encoded, [1, 1]],
    ]
