"""Our safetensors against the library's, and each refusal."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from pp_adaptor import InputError, adapt, peek, verify
from pp_adaptor.formats.safetensors import (
    is_safetensors,
    lay_out_safetensors_file,
    read_safetensors,
)
from pp_adaptor.model.dtypes import ITEM_SIZE
from pp_adaptor.model.tensor import Tensor
from tests.formats.test_pickle import KEYS, arrays, assert_same, contents
from tests.model.test_tensor import SEEDED

STATES = st.dictionaries(KEYS, arrays().filter(lambda array: array.dtype != "c16"), max_size=5)


@SEEDED
@given(STATES)
def test_what_the_library_saves_is_read_and_written_back_for_it(state):
    with tempfile.TemporaryDirectory() as folder:
        by_library = Path(folder, "by_library")
        rewritten = Path(folder, "rewritten")
        safetensors.numpy.save_file(state, by_library, {"format": "np"})
        assert is_safetensors(by_library)
        saved = read_safetensors(by_library)
        assert saved.metadata == {"format": "np"}
        assert saved.tensors.keys() == state.keys()
        rewritten.write_bytes(contents(lay_out_safetensors_file("", saved.tensors, "np", "U16")))
        loaded = safetensors.numpy.load_file(rewritten)
        assert loaded.keys() == state.keys()
        for key, tensor in read_safetensors(rewritten).tensors.items():
            assert_same(saved.tensors[key], state[key])
            assert_same(tensor, loaded[key])
            assert loaded[key].tobytes() == state[key].tobytes()
            assert all(piece.offset % ITEM_SIZE[tensor.dtype] == 0 for piece in tensor.pieces)


@pytest.mark.parametrize(
    ("dtype", "tag"),
    [("bfloat16", "BF16"), ("float8_e4m3fn", "F8_E4M3"), ("float8_e5m2", "F8_E5M2")],
)
def test_types_that_numpy_lacks(tmp_path, dtype, tag):
    data = contents(lay_out_safetensors_file("", {"w": Tensor(dtype, (2, 3))}, "pt"))
    [(_, entry)] = safetensors.deserialize(data)
    assert (entry["dtype"], entry["shape"]) == (tag, [2, 3])
    (tmp_path / "file").write_bytes(data)
    assert read_safetensors(tmp_path / "file").tensors["w"].dtype == dtype


def test_a_type_that_the_format_lacks():
    with pytest.raises(InputError, match="w: safetensors cannot hold complex128"):
        lay_out_safetensors_file("", {"w": Tensor("complex128", (1,))}, "np")


def entry(start, stop, **changes):
    return {"dtype": "F32", "shape": [(stop - start) // 4], "data_offsets": [start, stop]} | changes


def make_file(header, size=8):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(size)


DEFECTS = {
    "empty": (b"", "the file is empty"),
    "lfs pointer": (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "half a length": (b"\x10\0\0", "truncated"),
    "oversized header": (np.uint64(1 << 40).tobytes() + b"{}", "header is oversized"),
    "half a header": (make_file({"a": entry(0, 8)})[:20], "truncated"),
    "no JSON": (make_file(b"{oops"), "not JSON"),
    "no UTF-8": (make_file(b'{"\xff": 1}'), "not JSON"),
    "half a surrogate": (make_file({"\ud800": entry(0, 8)}), "not JSON"),
    "deep JSON": (make_file(b"[" * 100_000), "not JSON"),
    "no object": (make_file([]), "not a JSON object"),
    "bad metadata": (make_file({"__metadata__": 3}, 0), "__metadata__ is not an object"),
    "no offsets": (make_file({"a": {"dtype": "F32", "shape": [2]}}), "a lacks"),
    "unknown dtype": (make_file({"a": entry(0, 8, dtype="F33")}), "a has the unknown dtype F33"),
    "wrong shape": (make_file({"a": entry(0, 8, shape=[3])}), "a takes 8 bytes"),
    "negative shape": (make_file({"a": entry(0, 8, shape=[-1, -2])}), "a takes 8 bytes"),
    "reversed offsets": (make_file({"a": entry(8, 0, shape=[2])}), "a takes -8 bytes"),
    "negative offset": (make_file({"a": entry(-4, 8)}), "a, at offset -4, overlaps the header"),
    "overlap": (make_file({"a": entry(0, 8), "b": entry(4, 8)}), "b, at offset 4, overlaps a"),
    "gap": (make_file({"a": entry(0, 4), "b": entry(8, 12)}, 12), "b, .* leaves a gap after a"),
    "truncated data": (make_file({"a": entry(0, 12)}), "a runs past the end.*truncated"),
    "trailing bytes": (make_file({"a": entry(0, 4)}), "last 4 bytes belong to no tensor"),
    "key twice": (
        make_file(json.dumps({"a": entry(0, 4), "b": entry(4, 8)}).replace('"b"', '"a"').encode()),
        "lists a twice",
    ),
}


@pytest.mark.parametrize("defect", DEFECTS)
def test_a_defect_is_refused_as_by_the_library(tmp_path, defect):
    data, cause = DEFECTS[defect]
    (tmp_path / "model.safetensors").write_bytes(data)
    with pytest.raises(InputError, match=f"model.safetensors: .*{cause}"):
        read_safetensors(tmp_path / "model.safetensors")
    with pytest.raises(safetensors.SafetensorError):
        safetensors.deserialize(data)


@pytest.mark.parametrize(
    ("tag", "shape"), [("F8_E8M0", [2, 4]), ("F8_E4M3FNUZ", [8]), ("F4", [2, 8])]
)
def test_the_newer_types_are_listed_and_copied(tag, shape, tmp_path):
    entry = {"dtype": tag, "shape": shape, "data_offsets": [0, 8]}
    header = json.dumps({"__metadata__": {"format": "pt"}, "w": entry}).encode()
    source = tmp_path / "in.safetensors"
    target = tmp_path / "out.safetensors"
    source.write_bytes(len(header).to_bytes(8, "little") + header + bytes(range(8)))
    assert peek(source).bytes == 8
    adapt(source, target)
    assert safetensors.deserialize(target.read_bytes()) == safetensors.deserialize(
        source.read_bytes()
    )
    assert verify(source, target).ok
