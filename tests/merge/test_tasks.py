"""The merge's tasks: the right bytes under any limits, and each source byte read once."""

import errno
import fcntl
import os
import zlib
from contextlib import contextmanager
from unittest import mock

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pp_adaptor import InputError, merge, split
from pp_adaptor.formats.output import OutputFile
from pp_adaptor.merge import copying, targets, tasks
from pp_adaptor.merge.executing import execute_order
from pp_adaptor.merge.journal import Journal
from pp_adaptor.merge.orders import Order, Receipt
from pp_adaptor.merge.pool import LocalPool
from pp_adaptor.model import stores, values
from pp_adaptor.model.tensor import InFile, Tensor, concatenate, stack
from tests.model.test_tensor import SEEDED, making
from tools.pangu_model import write_model


def write(folder, files, checksum=False):
    """Does each task in this process. Returns each file's bytes, and its CRC by the receipts."""
    paths = [folder / file.path for file in files]
    for path, file in zip(paths, files):
        path.write_bytes(b"?" * file.size)
    crcs = [0] * len(files)
    for task in reversed(tasks.plan_tasks(files)):
        places = {number: (str(paths[number]), files[number].size) for number in task.file_numbers}
        order = msgspec.msgpack.encode(Order(task, places, checksum, must_flush=False))
        receipt = msgspec.msgpack.decode(execute_order(order), type=Receipt)
        receipt.raise_failure()
        for number, share in receipt.crcs.items():
            crcs[number] ^= share
    return [path.read_bytes() for path in paths], crcs


@contextmanager
def limits(task, block, span=1 << 23, open_files=128):
    with (
        mock.patch.multiple(tasks, MIN_TASK_BYTES=task, MAX_TASK_BYTES=task),
        mock.patch.multiple(
            copying, BLOCK_BYTES=block, SPAN_BYTES=span, MOST_PRELOADED_BYTES=2 * span
        ),
        mock.patch.object(copying, "SMALL_CHUNK_BYTES", min(block // 2, copying.SMALL_CHUNK_BYTES)),
        mock.patch.multiple(targets, MOST_OPEN_FILES=open_files),
    ):
        yield


def stored(folder, array, name="source"):
    (folder / name).write_bytes(array.tobytes())
    return Tensor.from_store(InFile(str(folder / name)), 0, array.dtype.name, array.shape)


def noise(*shape):
    return np.random.default_rng(shape).random(shape, "f4")


def draw_files(data, maker):
    """Returns output files whose parts may overlap and repeat, and the bytes of each file."""
    # Each item of the pool is a part of a file, with its values as an array.
    pool = [maker.derived() for _ in range(maker.number(1, 2))]
    pool += [maker.slice(tensor, array) for tensor, array in pool * 2 if array.ndim]
    pool += [(b"literal", np.frombuffer(b"literal", "u1"))]
    pool_indexes = st.lists(st.sampled_from(range(len(pool))), max_size=4)
    files = []
    expected = []
    for number, indexes in enumerate(data.draw(st.lists(pool_indexes, min_size=1, max_size=4))):
        chosen = [pool[index] for index in indexes]
        files.append(OutputFile(f"target_{number}", [part for part, _ in chosen]))
        expected.append(b"".join(array.tobytes() for _, array in chosen))
    return files, expected


@settings(SEEDED, max_examples=150)
@given(st.data(), st.lists(st.sampled_from([8, 40, 150, 1 << 20]), min_size=3, max_size=3))
def test_tasks_write_what_numpy_computes_under_any_limits(data, sizes):
    with making(data) as maker, limits(*sizes, open_files=maker.number(1, 3)):
        files, expected = draw_files(data, maker)
        checksum = data.draw(st.booleans())
        written, crcs = write(maker.folder, files, checksum)
        assert written == expected
        if checksum:
            assert crcs == list(map(zlib.crc32, expected))


@pytest.fixture
def reads(monkeypatch):
    """Returns a list that gains the size of each read of a source."""
    sizes = []
    fill = stores._read_local_file

    def counted_fill(file, start, buffer):
        sizes.append(len(buffer))
        return fill(file, start, buffer)

    monkeypatch.setattr(stores, "_read_local_file", counted_fill)
    return sizes


def heads_of(tensor, rank):
    heads = tensor.reshape((32, 8, 128)).split(0, 32)[rank]
    return [heads.slice(1, 0, 5), heads.slice(1, 5, 8).transpose((0, 2, 1))]


SPLITS = {
    "rows": lambda tensor, rank: [tensor.split(0, 32)[rank]],
    "columns": lambda tensor, rank: [tensor.split(1, 32)[rank]],
    "replicas": lambda tensor, rank: [tensor],
    "repeated columns": lambda tensor, rank: [tensor.split(1, 4)[rank % 4]],
    "cast columns": lambda tensor, rank: [tensor.split(1, 32)[rank].cast("bfloat16")],
    "fused rows": lambda tensor, rank: [
        concatenate([half.split(0, 32)[rank] for half in tensor.split(0, 2)], 0)
    ],
    "repeated fused rows": lambda tensor, rank: [
        concatenate([half.split(0, 8)[rank % 8] for half in tensor.split(0, 2)], 0)
    ],
    "stacked columns": lambda tensor, rank: [
        stack([expert.split(1, 32)[rank] for expert in tensor.split(0, 8)])
    ],
    "heads": heads_of,
}


@pytest.mark.parametrize("sizes", [(1 << 15, 1 << 12), (1 << 25, 1 << 22)], ids=["big", "small"])
@pytest.mark.parametrize("kind", SPLITS)
def test_a_32_way_split_reads_each_source_byte_once(tmp_path, reads, kind, sizes):
    tensor = stored(tmp_path, noise(256, 128))
    files = [OutputFile(f"rank_{rank}", SPLITS[kind](tensor, rank)) for rank in range(32)]
    with limits(*sizes):
        write(tmp_path, files)
    assert sum(reads) == tensor.nbytes


class InProcess(LocalPool):
    def _start_workers(self):
        pass

    def run_tasks(self, tasks, encode):
        return (msgspec.msgpack.decode(execute_order(encode(task)), type=Receipt) for task in tasks)


@pytest.mark.parametrize("sizes", [(1 << 14, 1 << 12), (1 << 25, 1 << 22)], ids=["big", "small"])
def test_a_model_split_32_ways_is_read_once(tmp_path, monkeypatch, reads, sizes):
    lengths = {"num_attention_heads": 32, "num_routed_experts": 3, "num_mtp_layers": 0}
    lengths |= dict.fromkeys(["intermediate_size", "moe_intermediate_size", "vocab_size"], 1024)
    model = write_model(tmp_path / "model", shard_bytes=None, **lengths)
    monkeypatch.setattr(merge, "LocalPool", InProcess)
    with limits(*sizes):
        split(model, tmp_path / "out", attn_tp_size=16, moe_tp_size=32, embed_tp_size=4)
    header = 8 + int.from_bytes((model / "model.safetensors").read_bytes()[:8], "little")
    assert sum(reads) == sum(path.stat().st_size for path in model.iterdir()) - header


def test_no_read_grows_with_the_tensor(tmp_path, reads):
    array = noise(3, 100_000)
    files = [OutputFile("target", [stored(tmp_path, array).slice(1, 1, 99_999).cast("float16")])]
    with limits(1 << 16, 1 << 12):
        assert write(tmp_path, files)[0] == [array[:, 1:-1].astype("f2").tobytes()]
    assert max(reads) <= 1 << 12


def test_many_tiny_tensors_take_one_read_and_one_write(tmp_path, reads, monkeypatch):
    array = noise(600, 8)
    matrices = stored(tmp_path, array).split(0, 200)
    parts = [part for matrix in reversed(matrices) for part in (b"head", matrix.transpose())]
    pwrite = mock.Mock(wraps=os.pwrite)
    monkeypatch.setattr(os, "pwrite", pwrite)
    [written], _ = write(tmp_path, [OutputFile("target", parts)])
    assert written == b"".join(b"head" + m.T.tobytes() for m in reversed(np.split(array, 200)))
    assert reads == [array.nbytes]
    assert pwrite.call_count == 1


def test_a_transposed_fused_weight_is_read_once_and_not_row_by_row(tmp_path, reads, monkeypatch):
    array = noise(400, 300)
    gate, up = stored(tmp_path, array).split(0, 2)
    fused = concatenate([gate.transpose(), up.transpose()], axis=1)
    monkeypatch.setattr(values, "SPAN_BYTES", 1 << 16)
    with limits(1 << 20, 1 << 15, span=1 << 16):
        [written], _ = write(tmp_path, [OutputFile("target", [fused])])
    assert written == array.T.tobytes()
    assert reads == [gate.nbytes, up.nbytes]


def test_a_system_with_no_fadvise_and_short_writes(tmp_path, monkeypatch):
    pwrite = os.pwrite
    monkeypatch.delattr(os, "posix_fadvise", raising=False)
    monkeypatch.setattr(os, "pwrite", lambda file, data, offset: pwrite(file, data[:777], offset))
    array = noise(5000)
    files = [OutputFile("target", [stored(tmp_path, array)])]
    assert write(tmp_path, files)[0] == [array.tobytes()]


def test_a_source_that_ends_early_is_no_silent_hole(tmp_path):
    tensor = stored(tmp_path, noise(5000))
    os.truncate(tmp_path / "source", 10_000)
    with pytest.raises(InputError, match="source: the file became shorter"):
        write(tmp_path, [OutputFile("target", [tensor])])


def test_a_journal_goes_on_after_a_line_that_was_cut_short(tmp_path):
    path = tmp_path / "journal"
    Journal(path).record_receipts([Receipt(0, crcs={0: 7}), Receipt(1, crcs={0: 12345})])
    os.truncate(path, path.stat().st_size - 38)
    Journal(path).record_receipts([Receipt(2, crcs={1: 9})])
    assert Journal(path).partial_crcs == {(0, 0): 7, (2, 1): 9}


@pytest.mark.parametrize("head", [0, 1, 4095, 4096, 5001])
@pytest.mark.parametrize("is_refused", [False, True])
def test_large_writes_at_any_offset(tmp_path, monkeypatch, head, is_refused):
    pwrite = os.pwrite
    array = noise(1100, 1300)

    def only_through_the_cache(file, data, offset):
        if fcntl.fcntl(file, fcntl.F_GETFL) & getattr(os, "O_DIRECT", 0):
            raise OSError(errno.EINVAL, "refused")
        return pwrite(file, data, offset)

    if is_refused:
        monkeypatch.setattr(os, "pwrite", only_through_the_cache)
    tensor = stored(tmp_path, array)
    parts = [
        b"h" * head,
        tensor,
        b"ab",
        tensor.transpose(),
        tensor.slice(1, 7, 900).cast("float16"),
    ]
    expected = [b"h" * head, array, b"ab", array.T.copy(), array[:, 7:900].astype("f2")]
    with limits(1 << 24, 1 << 22):
        (written,), (crc,) = write(tmp_path, [OutputFile("target", parts)], checksum=True)
    assert written == b"".join(expected)
    assert crc == zlib.crc32(written)


@pytest.mark.parametrize("shape", [(2048, 1024), (3, 700, 1024), (5000, 1301), (40, 300_000)])
def test_a_large_tensor_is_turned_in_strips(tmp_path, shape):
    array = noise(*shape)
    order = (0, 2, 1) if len(shape) == 3 else (1, 0)
    files = [OutputFile("target", [stored(tmp_path, array).transpose(order)])]
    assert write(tmp_path, files)[0] == [array.transpose(order).tobytes()]
