"""Lazy tensors against NumPy, and their casts against Paddle's."""

import hashlib
import tempfile
import weakref
from contextlib import contextmanager
from math import prod
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pp_adaptor import InputError
from pp_adaptor.model import boxes, comparing, stores, values
from pp_adaptor.model.tensor import (
    FlatRange,
    InFile,
    InMemory,
    InText,
    Tensor,
    average_copies,
    concatenate,
    stack,
)
from pp_adaptor.model.values import Reader, find_numpy_dtype

SEEDED = settings(
    derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
SHAPES = st.lists(st.sampled_from([1, 2, 3, 4, 6, 6, 0]), max_size=4).map(tuple)
DTYPES = ["float32", "bfloat16", "float64", "uint8", "complex128"]


def in_memory(array):
    return Tensor.from_store(InMemory(array.tobytes()), 0, array.dtype.name, array.shape)


def read(tensor, local_panel_bytes=0):
    with Reader(local_panel_bytes) as reader:
        return reader.read_values(tensor)


class Maker:
    """Draws a lazy tensor, with the array that NumPy makes by the same steps."""

    def __init__(self, draw, folder):
        self.draw = draw
        self.folder = folder
        self.count = 0

    def number(self, least, most):
        return self.draw(st.integers(least, most))

    def stored(self, shape, dtype):
        self.count += 1
        # Small whole numbers, which every type holds exactly.
        numbers = np.random.default_rng(self.count).integers(1, 250, shape)
        array = np.asarray(numbers).astype(find_numpy_dtype(dtype))
        if self.draw(st.booleans()):
            return self._in_store(array), array
        return self._in_store(array.T).transpose(), array

    def _in_store(self, array):
        data = b"odd" + array.tobytes()
        path = self.folder / f"source_{self.count}"
        kind = self.draw(st.sampled_from([InFile, InFile, InText, InMemory]))
        if kind is InFile:
            path.write_bytes(data)
            store = InFile(str(path))
        elif kind is InText:
            text = data.decode("latin-1").encode()
            path.write_bytes(b"head" + text + b"tail")
            store = InText(str(path), 4, len(text), len(data))
        else:
            store = InMemory(data)
        return Tensor.from_store(store, 3, array.dtype.name, array.shape)

    def derived(self):
        tensor, array = self.stored(self.draw(SHAPES), self.draw(st.sampled_from(DTYPES)))
        if tensor.dtype == "float64" and self.draw(st.booleans()):
            other, other_array = self.stored(tensor.shape, tensor.dtype)
            tensor = average_copies([tensor, other])
            array = np.asarray((array + other_array) / 2)
        for _ in range(self.number(0, 5)):
            steps = [self.reshape, self.transpose, self.stack]
            if array.ndim:
                steps += [self.slice, self.pad, self.concatenate]
            tensor, array = self.draw(st.sampled_from(steps))(tensor, array)
        if tensor.dtype != "complex128" and self.draw(st.booleans()):
            dtype = self.draw(st.sampled_from(["float16", "bfloat16", "float32"]))
            tensor = tensor.cast(dtype)
            array = array.astype("f4").astype(find_numpy_dtype(dtype))
        return tensor, array

    def slice(self, tensor, array):
        axis = self.number(-array.ndim, array.ndim - 1)
        length = array.shape[axis]
        start = self.number(0, length // 2)
        stop = length - self.number(0, length // 2)
        return tensor.slice(axis, start, stop), array.take(range(start, stop), axis)

    def pad(self, tensor, array):
        axis = self.number(0, array.ndim - 1)
        extra = self.number(1, 3)
        zeros = np.zeros(boxes.replace_at_axis(array.shape, axis, extra), array.dtype)
        return tensor.resize(axis, array.shape[axis] + extra), np.concatenate([array, zeros], axis)

    def concatenate(self, tensor, array):
        axis = self.number(0, array.ndim - 1)
        shape = boxes.replace_at_axis(array.shape, axis, self.number(0, 4))
        other, other_array = self.stored(shape, tensor.dtype)
        return concatenate([other, tensor], axis), np.concatenate([other_array, array], axis)

    def stack(self, tensor, array):
        other, other_array = self.stored(array.shape, tensor.dtype)
        return stack([tensor, other]), np.stack([array, other_array])

    def transpose(self, tensor, array):
        order = self.draw(st.permutations(range(array.ndim)))
        return tensor.transpose(order), array.transpose(order)

    def reshape(self, tensor, array):
        shape = []
        left = array.size
        for _ in range(self.number(0, 3)):
            divisors = [n for n in range(1, max(left, 1) + 1) if left % n == 0]
            shape.append(self.draw(st.sampled_from(divisors)))
            left //= shape[-1]
        if left != 1:
            shape.append(left)
        shape = tuple(shape)
        return tensor.reshape(shape), array.reshape(shape)


@contextmanager
def making(data):
    """Yields a Maker, under limits that are tiny or ample."""
    limits = st.sampled_from([16, 48, 200, 1 << 20])
    span = data.draw(limits)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.multiple(values, SPAN_BYTES=span, STRIP_BYTES=span),
        mock.patch.object(comparing, "BLOCK_BYTES", data.draw(limits)),
        mock.patch.object(stores, "TEXT_BLOCK", data.draw(st.sampled_from([7, 1 << 18]))),
    ):
        yield Maker(data.draw, Path(folder))


@settings(SEEDED, max_examples=300)
@given(st.data())
def test_any_chain_of_operations_reads_as_numpy_computes_it(data):
    with making(data) as maker:
        tensor, array = maker.derived()
        actual = read(tensor, local_panel_bytes=data.draw(st.sampled_from([0, 100, 1 << 20])))
        assert (actual.shape, actual.dtype) == (array.shape, array.dtype)
        assert actual.tobytes() == array.tobytes()
        assert comparing.compute_md5(tensor) == hashlib.md5(array.tobytes()).hexdigest()


@settings(SEEDED, max_examples=80)
@given(st.data())
def test_a_flat_range_is_a_slice_of_the_flattened_and_padded_array(data):
    with making(data) as maker:
        tensor, array = maker.derived()
        start = maker.number(0, array.size + 2)
        stop = maker.number(start, array.size + 5)
        padded = np.concatenate([array.ravel(), np.zeros(5, array.dtype)])
        actual = b"".join(
            read(part).tobytes() for part in FlatRange(tensor, start, stop).split_into_tensors()
        )
        assert actual == padded[start:stop].tobytes()


@SEEDED
@given(SHAPES, st.integers(1, 40))
def test_bounded_boxes_cover_an_array_in_order(shape, most):
    array = np.arange(prod(shape)).reshape(shape)
    actual = []
    for corner, extent in boxes.split_into_boxes(shape, most):
        assert prod(extent) <= most
        actual += array[tuple(slice(a, a + n) for a, n in zip(corner, extent))].ravel().tolist()
    assert actual == list(range(array.size))


@SEEDED
@given(st.lists(st.tuples(*[st.integers(0, 3), st.integers(1, 4)] * 2), min_size=1, max_size=3))
def test_an_overlap_and_what_is_left_make_up_a_box(axes):
    def cells(box):
        corner, extent = box
        return [tuple(np.add(corner, index)) for index in np.ndindex(*extent)]

    corner, extent, other_corner, other_extent = zip(*axes)
    box = (corner, extent)
    other = (other_corner, other_extent)
    common = boxes.intersect_boxes(box, other)
    common_cells = cells(common) if common else []
    assert set(common_cells) == set(cells(box)) & set(cells(other))
    if common:
        rest = [cell for part in boxes.subtract_box(box, common) for cell in cells(part)]
        assert sorted(rest + cells(common)) == cells(box)


def test_a_mean_of_means_weighs_each_by_its_share():
    one, two, six = (in_memory(np.float32([number])) for number in (1, 2, 6))
    assert read(average_copies([average_copies([one, two]), six])) == 3.75


def test_a_mean_with_padding_counts_the_zeros():
    assert read(average_copies([in_memory(np.float32([3])), Tensor("float32", (1,))])) == 1.5


def test_a_part_beside_a_mean_keeps_every_bit():
    special_values = np.uint32([0x80000000, 0x7F800001]).view(
        "f4"
    )  # minus zero, and a signalling NaN
    averaged = average_copies([in_memory(np.float32([1])), in_memory(np.float32([2]))])
    actual = read(concatenate([in_memory(special_values), averaged], 0))
    assert actual.tobytes() == special_values.tobytes() + np.float32(1.5).tobytes()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrowing_rounds_as_paddle_does(dtype):
    # Every upper half, with lower halves at and around the ties of both types.
    lower = [0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF]
    wide = (np.arange(1 << 16, dtype="u4")[:, None] << 16 | np.uint32(lower)).view("f4").ravel()
    numbers = wide[~np.isnan(wide)]
    if dtype == "float16":
        # Paddle's CPU kernel makes subnormals of these, where IEEE 754 and we have zero.
        is_mistaken = (abs(numbers) > 2.0**-89) & (abs(numbers) < 2.0**-77)
        assert not read(in_memory(numbers[is_mistaken]).cast(dtype)).any()
        numbers = numbers[~is_mistaken]
    expected = paddle.to_tensor(numbers).cast(dtype).numpy().view("u2")
    np.testing.assert_array_equal(read(in_memory(numbers).cast(dtype)).view("u2"), expected)
    assert np.isnan(read(in_memory(wide[np.isnan(wide)]).cast(dtype)).astype("f4")).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_widening_is_exact_as_in_paddle(dtype):
    bits = np.arange(1 << 16, dtype="u2")
    stored_values = bits if dtype == "bfloat16" else bits.view("f2")
    in_paddle = paddle.to_tensor(stored_values)
    actual = read(in_memory(bits.view(find_numpy_dtype(dtype))).cast("float32"))
    np.testing.assert_array_equal(actual, in_paddle.cast("float32").numpy())


def test_a_file_that_became_shorter_is_an_error(tmp_path):
    (tmp_path / "short").write_bytes(bytes(10))
    with pytest.raises(InputError, match="short: the file became shorter"):
        read(Tensor.from_store(InFile(str(tmp_path / "short")), 0, "float32", (3,)))


def test_a_reader_is_freed_with_its_panels_without_the_garbage_collector(monkeypatch):
    monkeypatch.setattr(values, "SPAN_BYTES", 64)
    columns = in_memory(np.ones((8, 8), "float32")).slice(1, 0, 1)
    with Reader(local_panel_bytes=1 << 10) as reader:
        assert reader.read_values(columns).all()
    reference = weakref.ref(reader)
    del reader
    assert reference() is None
