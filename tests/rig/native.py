"""Judges a converted checkpoint by what Paddle's trainer saves and computes itself."""

import dataclasses
from pathlib import Path

import numpy as np
import paddle

from tests.rig.cache import saved_once
from tests.rig.fsdp import ShardedJob, train_sharded
from tests.rig.job import Job
from tests.rig.strategies import Strategy, save_strategy
from tests.rig.train import train

RUNNERS = {Job: train, ShardedJob: train_sharded, Strategy: save_strategy}


def native(job):
    """The checkpoint that this job saves, and its losses afterwards. Do not change the files."""
    return saved_once(job, RUNNERS[type(job)])


def assert_resumes(source, target, path, rtol=5e-6):
    """The target job, resumed from `path`, has the losses of the source job that never stopped."""
    _, expected = native(source)
    losses = RUNNERS[type(target)](dataclasses.replace(target, resume=str(path)))
    assert np.allclose(losses, expected, rtol=rtol, atol=0), f"{losses} != {expected}"


def contents(path):
    """Maps (key, tensor name, dtype, shape) to the value. A buffer's name means nothing."""

    def rows(key, value):
        if isinstance(value, paddle.Tensor):
            name = value.name if "." in value.name else ""
            yield (key, name, str(value.dtype), tuple(value.shape)), value.numpy().tobytes()
        elif isinstance(value, dict):
            yield (key,), None
            for inner, item in value.items():
                yield from rows(f"{key}/{inner}", item)
        else:
            yield (key,), value

    return dict(rows("", paddle.load(str(path))))


def bit_patterns(folder):
    """The distinct non-zero values in a checkpoint: moving and slicing changes none of them."""
    found = set()
    for path in folder.glob("*/model*"):
        for row, value in contents(path).items():
            if isinstance(value, bytes):
                width = "u2" if "16" in row[2] else "u4"
                values = np.unique(np.frombuffer(value, width)).tolist()
                found.update((width, n) for n in values if n)
    return found


def assert_like_native(source, target, path):
    """`path` has the keys, names, dtypes and shapes that `target` saves, and `source`'s bits."""
    path = Path(path)
    (original, _), (saved, _) = native(source), native(target)
    folders = [sorted(p.name for p in root.glob("mp_*")) for root in (path, saved)]
    assert folders[0] == folders[1], f"has the rank folders {folders[0]}"
    metas = {file.read_bytes() for file in original.glob("*/meta_state.pdopt")}
    for folder in folders[0]:
        assert (path / folder / "meta_state.pdopt").read_bytes() in metas, "meta_state changed"
    # Without mp, Paddle seeds each entry by its index, so pipelines of any depth compute the same.
    same_run = source.mp == target.mp == 1 and source.sharding == target.sharding
    same_run &= (source.sharding_kind, source.dp) == (target.sharding_kind, target.dp)
    same_run &= min(source.pp, target.pp) > 1
    for file in sorted(saved.glob("*/model*")):
        part = file.relative_to(saved)
        got, want = contents(path / part), contents(file)
        assert want.keys() <= got.keys(), f"{part} lacks {min(want.keys() - got.keys())}"
        # Whether the last stage's unused shared tensors have state cannot always be known.
        if file.suffix != ".pdopt" or (source.pp > 1 and source.sharding == target.sharding):
            assert got.keys() <= want.keys(), f"{part} also has {min(got.keys() - want.keys())}"
        for row, value in want.items():
            if same_run or not isinstance(value, bytes):
                assert got[row] == value, f"{part}: {row[0]} differs from a native save"
    if not same_run:
        assert bit_patterns(path) <= bit_patterns(original), "holds values that the source lacks"
