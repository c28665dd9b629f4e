"""The pickle reader against paddle.save, the writer against paddle.load, and each refusal."""

import os
import pickle
import struct
import tempfile
import tracemalloc
from collections import OrderedDict
from pathlib import Path

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pp_adaptor import InputError
from pp_adaptor.formats import pickle_reader, pickle_values
from pp_adaptor.formats.paddle_file import (
    BIG_PARTS,
    NAME_TABLE,
    NamedArray,
    NamedTensor,
    lay_out_state_dict_file,
    read_paddle_file,
    read_tensors,
    walk_leaves,
)
from pp_adaptor.formats.pickle_objects import Scalar
from pp_adaptor.formats.pickle_reader import parse_pickle, read_pickle
from pp_adaptor.formats.pickle_writer import Pickled, dump_pickle
from pp_adaptor.model.tensor import Tensor
from tests.model.test_tensor import SEEDED, read

PROTOCOLS = [2, 3, 4]
CODES = ["f8", "f4", "f2", "u2", "i8", "i4", "i2", "i1", "u1", "?", "c8", "c16"]
MATRIX = np.arange(600, dtype="f4").reshape(20, 30)


@st.composite
def arrays(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 5, 17, 0]), max_size=3))
    numbers = np.random.default_rng(draw(st.integers(0, 99))).integers(0, 30_000, shape)
    return np.asarray(numbers).astype(draw(st.sampled_from(CODES)))


KEYS = st.text("ab._é层", min_size=1, max_size=5) | st.just("long" * 100)
STATES = st.dictionaries(KEYS, arrays(), min_size=1, max_size=4)
ATOMS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.integers(-(2**200), 2**200),
    st.floats(),
    st.text(),
    st.binary(),
    st.sampled_from(["é" * 300, b"\xff" * 300, 2**31, -(2**31)]),
)
PLAIN = st.recursive(
    ATOMS,
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.dictionaries(KEYS | st.integers() | st.tuples(st.integers(), KEYS), inner),
        st.dictionaries(KEYS, inner).map(OrderedDict),
    ),
    max_leaves=12,
)


def assert_same(tensor, array):
    assert tensor.shape == array.shape
    expected_dtype = "bfloat16" if array.dtype == "u2" else array.dtype.name
    assert tensor.dtype == expected_dtype
    assert read(tensor).tobytes() == array.tobytes()


def make_comparable(saved):
    """Returns what paddle.load gave, in a form that compares."""
    if isinstance(saved, dict):
        return [(key, make_comparable(value)) for key, value in saved.items()]
    if isinstance(saved, paddle.Tensor):
        return saved.name, saved.dtype, saved.shape, saved.numpy().tobytes()
    return saved


def contents(file):
    """Returns the bytes that the merge would write for an output file."""
    chunks = []
    for part in file.parts:
        if isinstance(part, bytes):
            chunks.append(part)
        else:
            chunks.append(read(part).tobytes())
    return b"".join(chunks)


def prepare_for_writer(saved):
    if isinstance(saved, NamedTensor):
        return NamedArray(saved.name, saved.tensor)
    if isinstance(saved, dict) and "last_lr" not in saved:
        return {key: prepare_for_writer(value) for key, value in saved.items()}
    return Pickled(dump_pickle(saved))


@pytest.fixture
def file(tmp_path):
    """Writes bytes as they are, and anything else as a pickle."""

    def write(value, protocol=4):
        path = tmp_path / "model.pdparams"
        data = value if isinstance(value, bytes) else pickle.dumps(value, protocol)
        path.write_bytes(data)
        return path

    return write


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("extra", [None, "LR_Scheduler", "master_weights", "step"])
@settings(SEEDED, max_examples=15)
@given(state=STATES)
def test_what_paddle_saves_is_read_and_written_back_for_paddle(protocol, extra, state):
    tensors = {key: paddle.to_tensor(array) for key, array in state.items()}
    extras = {
        "LR_Scheduler": {"last_epoch": 3, "last_lr": np.float64(0.1)},
        "master_weights": {"w": paddle.to_tensor(MATRIX)},
        "step": 7,
    }
    saved = dict(tensors)
    if extra:
        saved[extra] = extras[extra]
    with tempfile.TemporaryDirectory() as folder:
        by_paddle = Path(folder, "by_paddle")
        rewritten = Path(folder, "rewritten")
        paddle.save(saved, str(by_paddle), protocol)
        loaded = read_paddle_file(by_paddle)
        for key, array in state.items():
            assert loaded[key].name == tensors[key].name
            assert_same(loaded[key].tensor, array)
        rewritten.write_bytes(contents(lay_out_state_dict_file("", prepare_for_writer(loaded))))
        assert make_comparable(paddle.load(str(rewritten))) == make_comparable(
            paddle.load(str(by_paddle))
        )
        assert (NAME_TABLE in read_pickle(rewritten)) == (NAME_TABLE in read_pickle(by_paddle))
        assert b"numpy._core" not in rewritten.read_bytes()


@SEEDED
@given(PLAIN, st.sampled_from(PROTOCOLS))
def test_plain_values_are_read_and_written_as_by_python(value, protocol):
    assert repr(parse_pickle(pickle.dumps(value, protocol))) == repr(value)
    assert repr(pickle.loads(dump_pickle(value))) == repr(value)


def test_sets():
    assert pickle.loads(dump_pickle(parse_pickle(pickle.dumps({1, "a"}, 4)))) == {1, "a"}


@pytest.mark.parametrize("protocol", PROTOCOLS)
class TestTraits:
    def test_fortran_order(self, file, protocol):
        array = np.asfortranarray(MATRIX.reshape(4, 5, 30))
        tensor = read_pickle(file(array, protocol))
        assert tensor.plain_piece is None
        assert_same(tensor, array)
        np.testing.assert_array_equal(pickle.loads(dump_pickle(tensor)), array)

    def test_no_dimensions_and_no_elements(self, file, protocol):
        arrays = [np.array(2.5, "f4"), np.zeros((3, 0), "i8")]
        for tensor, array in zip(read_pickle(file(arrays, protocol)), arrays, strict=True):
            assert_same(tensor, array)

    def test_an_empty_dict(self, tmp_path, protocol):
        paddle.save({}, str(tmp_path / "empty"), protocol)
        assert read_paddle_file(tmp_path / "empty") == {}

    def test_an_array_and_its_name_shared_through_the_memo(self, file, protocol):
        table = {"embed": "w_0", "head": "w_0"}
        loaded = read_tensors(file({"embed": MATRIX, "head": MATRIX, NAME_TABLE: table}, protocol))
        assert loaded["embed"] == loaded["head"]
        assert loaded["head"].name == "w_0"
        assert_same(loaded["head"].tensor, MATRIX)

    def test_big_parts_are_joined_in_their_place(self, file, protocol):
        saved = {
            "small": MATRIX[0],
            NAME_TABLE: {"big": "w_0", "small": "b_0"},
            "big@@.0": MATRIX.ravel()[:401],
            "big@@.1": MATRIX.ravel()[401:],
            BIG_PARTS: {"big": {"OriginShape": MATRIX.shape, "slices": ["big@@.0", "big@@.1"]}},
        }
        path = file(saved, protocol)
        loaded = read_tensors(path)
        assert list(loaded) == ["big", "small"]
        assert_same(loaded["big"].tensor, paddle.load(str(path))["big"].numpy())

    def test_a_dense_tensor_is_an_eval_that_is_never_called(self, tmp_path, protocol):
        path = tmp_path / "dense"
        owner = paddle.to_tensor(MATRIX)
        paddle.save([owner.value().get_tensor()], str(path), protocol)
        assert b"eval" in path.read_bytes()
        assert_same(read_pickle(path)[0], MATRIX)

    @pytest.mark.parametrize("code", CODES)
    def test_a_numpy_scalar_keeps_its_type(self, protocol, code):
        number = np.array(-3).astype(code)[()]
        loaded = parse_pickle(pickle.dumps(number, protocol))
        assert isinstance(loaded, Scalar)
        assert loaded.value == number
        assert repr(pickle.loads(dump_pickle(loaded))) == repr(number)

    def test_tensors_in_nested_lists_are_found(self, file, protocol):
        loaded = dict(walk_leaves(read_paddle_file(file({"a": [[MATRIX]], "n": [[1]]}, protocol))))
        assert loaded["n",] == [[1]]
        assert_same(loaded["a", "0", "0"].tensor, MATRIX)


@pytest.mark.parametrize("module", [b"numpy.core", b"numpy._core"])
def test_both_spellings_of_numpy(file, module):
    data = pickle.dumps(MATRIX, 3).replace(b"numpy._core", b"numpy.core")
    assert_same(read_pickle(file(data.replace(b"numpy.core", module))), MATRIX)


@pytest.mark.parametrize("array", [MATRIX, MATRIX[0, :3]], ids=["long", "short"])
def test_python_2_strings(file, array):
    data = (
        b"\x80\x02ccollections\nOrderedDict\n]](U\x01w"
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01M" + struct.pack("<H", array.size) + b"\x85cnumpy\ndtype\nU\x02f4K\x00K\x01\x87R"
        b"(K\x03U\x01<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
        b"\x89T" + struct.pack("<I", array.nbytes) + array.tobytes() + b"tbea\x85R."
    )
    assert_same(read_tensors(file(data))["w"].tensor, pickle.loads(data, encoding="latin1")["w"])


def test_float8_is_stored_as_int8(tmp_path):
    tensor = paddle.to_tensor(MATRIX / 8).cast("float8_e4m3fn")
    paddle.save({"w": tensor}, str(tmp_path / "model"))
    assert_same(read_tensors(tmp_path / "model")["w"].tensor, tensor.numpy())


def test_an_array_over_4_gib_is_indexed_without_being_read(tmp_path):
    path = tmp_path / "sparse"
    shape = (5, 1 << 28)
    file = lay_out_state_dict_file("", {"w": NamedArray("w_0", Tensor("float32", shape))})
    head, tensor, tail = file.parts
    with path.open("wb") as sparse:
        sparse.write(head)
        sparse.seek(tensor.nbytes, os.SEEK_CUR)
        sparse.write(tail)
    tracemalloc.start()
    loaded = read_tensors(path)["w"]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (loaded.name, loaded.tensor.shape) == ("w_0", shape)
    assert peak < 1 << 20


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def make_array_call(shape, payload):
    function, arguments, state = MATRIX.__reduce__()
    return Call(function, arguments, (1, shape, state[2], False, payload))


def doubled(times):
    value = [1]
    for _ in range(times):
        value = [value, value]
    return value


START = b"\x80\x04"
# Each defect is the file's bytes, or a value to pickle, and the cause that must be named.
DEFECTS = {
    "empty": (b"", "the file is empty"),
    "lfs pointer": (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "web page": (b"<!DOCTYPE html><html>", "web page"),
    "zip": (b"PK\x03\x04" + bytes(60), "zip archive"),
    "zeros": (bytes(100), "byte 0 is 0x00"),
    "other global": (Call(os.getcwd, ()), "calls posix.getcwd, which is not on the allow-list"),
    "attribute of a global": (START + b"cnumpy.core\nmultiarray.scalar\n.", "allow-list"),
    "other eval": (Call(eval, ("1 + 1",)), "builtins.eval"),
    "eval with more names": (Call(eval, ("data", {"data": MATRIX, "x": 1})), "builtins.eval"),
    "ndarray called": (Call(np.ndarray, ((1 << 40,),)), "calls numpy.ndarray"),
    "global as a value": ([np.dtype], "holds numpy.dtype as a value"),
    "other codec": (START + b"c_codecs\nencode\n\x8c\x01a\x8c\x03hex\x86R.", "_codecs.encode"),
    "tuple of a list": (Call(tuple, ([1],)), "builtins.tuple"),
    "object array": (np.array([None]), "'O8', which is no tensor type"),
    "big-endian": (MATRIX.astype(">f4"), "big-endian"),
    "short payload": (
        make_array_call((100,), bytes(396)),
        "holds 396 bytes, but its shape needs 400",
    ),
    "huge shape": (make_array_call((1 << 40, 1 << 40), b""), "shape or type is damaged"),
    "negative shape": (make_array_call((-1, -1), bytes(4)), "shape or type is damaged"),
    "too many axes": (make_array_call((1,) * 33, bytes(4)), "shape or type is damaged"),
    "array never built": (Call(*MATRIX.__reduce__()[:2]), "damaged"),
    "short scalar": (Call(np.float32(1).__reduce__()[0], (np.dtype("f4"), b"1")), "scalar"),
    "huge claim": (START + b"\x8e" + struct.pack("<Q", 1 << 62) + b".", "truncated"),
    "huge integer": (1 << 9000, "integer of 1126 bytes"),
    "deep marks": (START + b"(" * 200, "nested more than 100 deep"),
    "deep tuples": (START + b"N" + b"\x85" * 100_000 + b".", "nested more than 100 deep"),
    "cycle": (START + b"]\x94h\x00a.", "nested more than 100 deep"),
    "memo that doubles": (doubled(60), "repeats its own parts"),
    "memo of a long string": (["x" * 100_000] * 10_000, "repeats its own parts"),
    "nested key": ({((1,),): 1}, "key that is neither"),
    "unknown memo": (START + b"h\x05.", "damaged"),
    # Python's loader would take these otherwise, and so might call what this reader has not seen.
    "two kinds of memo": (START + b"]q\x00\x94.", "damaged"),
    "a mark dropped": (START + b"NN(0t0.", "damaged"),
    "early stop": (START + b"}(\x8c\x01aK\x01.", "damaged"),
    "bad name table": ({NAME_TABLE: 3}, "table of tensor names or parts"),
    "missing part": ({BIG_PARTS: {"w": {"OriginShape": (2,), "slices": ["w@@.0"]}}}, "parts"),
    "no dict": ([1], "expected a state dict, found list"),
    "no tensor": ({"w": 1}, "expected a tensor at w, found int"),
}


@pytest.mark.parametrize("defect", DEFECTS)
def test_a_defect_is_refused_with_the_file_and_the_cause(file, defect):
    value, cause = DEFECTS[defect]
    with pytest.raises(InputError, match=f"model.pdparams: .*{cause}"):
        read_tensors(file(value))


def test_a_refused_global_is_not_called(file, tmp_path):
    with pytest.raises(InputError, match="mkdir"):
        read_pickle(file(Call(os.mkdir, (str(tmp_path / "made"),))))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_every_truncation_is_called_one(file, protocol):
    data = pickle.dumps({"w": MATRIX[:4], "n": 1.5}, protocol)
    for length in range(1, len(data)):
        with pytest.raises(InputError, match="the file is truncated"):
            read_pickle(file(data[:length]))


@pytest.mark.parametrize(
    ("limit", "cause"), [("MAX_OPCODES", "than 500 opcodes"), ("MAX_STRING_BYTES", "of 600 bytes")]
)
def test_a_limit_is_enforced(file, monkeypatch, limit, cause):
    value = ["x" * 600, *range(600)]
    assert read_pickle(file(value)) == value
    module = pickle_reader if limit == "MAX_OPCODES" else pickle_values
    monkeypatch.setattr(module, limit, 500)
    with pytest.raises(InputError, match=cause):
        read_pickle(file(value))


@pytest.mark.parametrize(("text", "cause"), [("é" * 399, "holds 399"), ("层" * 200, "is damaged")])
def test_damaged_protocol_2_text_is_found_when_it_is_read(file, text, cause):
    tensor = read_pickle(file(make_array_call((100,), text), 2))
    with pytest.raises(InputError, match=f"model.pdparams: the array at byte .* {cause}"):
        read(tensor)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_token_may_lie_across_the_edge_of_a_window(file, protocol):
    values = [-7, 300, -70_000, 1 << 40, 0.5, "é" * 40, "x" * 150, b"abc", b"z" * 30, (1, 2), None]
    for shift in range(0, 330, 3):
        saved = [*["y" * 100 + str(n) for n in range(35)], *[1] * shift, *values, OrderedDict(a=1)]
        assert read_pickle(file(saved, protocol)) == saved


SMALL_VALUES = st.none() | st.booleans() | st.integers(0, 70_000) | st.sampled_from(["a", "dtype"])
ROWS = st.lists(SMALL_VALUES | st.lists(SMALL_VALUES, max_size=4).map(tuple), max_size=20)


@SEEDED
@given(st.lists(ROWS, min_size=1, max_size=3), st.sampled_from(PROTOCOLS))
def test_runs_of_constants_that_come_again_read_as_python_reads_them(rows, protocol):
    # Copies have the same opcodes again, and the originals are then fetched from the memo.
    copies = [[pickle.loads(pickle.dumps(item)) for item in row] for row in rows * 30]
    value = [copies, [list(row) for row in copies]]
    assert repr(parse_pickle(pickle.dumps(value, protocol))) == repr(value)
    assert repr(parse_pickle(dump_pickle(value))) == repr(value)


def test_a_place_in_the_memo_that_is_filled_again_gives_its_new_value():
    store = pickle.BINPUT + b"\0" + pickle.POP
    fetch_twice = pickle.MARK + (pickle.BINGET + b"\0") * 2 + pickle.TUPLE
    opcodes = [pickle.NEWTRUE, store, fetch_twice, pickle.NONE, store, fetch_twice, pickle.TUPLE2]
    data = pickle.PROTO + b"\2" + b"".join(opcodes) + pickle.STOP
    assert parse_pickle(data) == pickle.loads(data) == ((True, True), (None, None))
