"""Judges a converted checkpoint by what Paddle's trainer saves and computes itself."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import numpy as np
import paddle

from tests.rig.cache import saved_once
from tests.rig.fsdp import ShardedJob, train_sharded
from tests.rig.job import Job
from tests.rig.strategies import Strategy, save_strategy
from tests.rig.train import train

RUNNERS = {Job: train, ShardedJob: train_sharded, Strategy: save_strategy}


def native(job):
    """Returns the checkpoint that this job saves, and its next losses. Do not change the files."""
    return saved_once(job, RUNNERS[type(job)])


def assert_resumes(source, target, path, rtol=5e-6):
    """The target job, resumed from `path`, has the losses of the source job that never stopped."""
    _, expected = native(source)
    losses = RUNNERS[type(target)](dataclasses.replace(target, resume=str(path)))
    assert np.allclose(losses, expected, rtol=rtol, atol=0), f"{losses} != {expected}"


class Place(NamedTuple):
    """A place is where a file has a value. Only a tensor's place has more than a key."""

    key: str
    tensor_name: str = ""
    dtype: str = ""
    shape: tuple = ()


def _flatten(key, value):
    if isinstance(value, paddle.Tensor):
        # A buffer's name has no dot, and means nothing.
        name = value.name if "." in value.name else ""
        yield Place(key, name, str(value.dtype), tuple(value.shape)), value.numpy().tobytes()
    elif isinstance(value, dict):
        yield Place(key), None
        for inner_key, inner_value in value.items():
            yield from _flatten(f"{key}/{inner_key}", inner_value)
    else:
        yield Place(key), value


def contents(path):
    """Maps each place in a file to its value, which for a tensor is its bytes."""
    return dict(_flatten("", paddle.load(str(path))))


def bit_patterns(folder):
    """Returns a checkpoint's distinct non-zero values. Moving and slicing changes none of them."""
    patterns = set()
    for path in folder.glob("*/model*"):
        for place, value in contents(path).items():
            if isinstance(value, bytes):
                width = "u2" if "16" in place.dtype else "u4"
                values = np.unique(np.frombuffer(value, width)).tolist()
                patterns.update((width, n) for n in values if n)
    return patterns


def _list_rank_folders(root):
    return sorted(folder.name for folder in root.glob("mp_*"))


def _is_same_run(source, target):
    """Returns whether the two jobs compute the same bits.

    Without mp, Paddle seeds each entry by its index, so pipelines of any depth compute the same.
    """
    if source.mp > 1 or target.mp > 1:
        return False
    if source.pp == 1 or target.pp == 1:
        return False
    settings = ("sharding", "sharding_kind", "dp")
    return all(getattr(source, name) == getattr(target, name) for name in settings)


def _assert_file_like_native(source, target, path, file_name):
    saved, _ = native(target)
    actual = contents(path / file_name)
    expected = contents(saved / file_name)
    missing = expected.keys() - actual.keys()
    assert not missing, f"{file_name} lacks {min(missing)}"

    # Whether the last stage's unused shared tensors have state cannot always be known.
    is_state_known = source.pp > 1 and source.sharding == target.sharding
    if file_name.suffix != ".pdopt" or is_state_known:
        extra = actual.keys() - expected.keys()
        assert not extra, f"{file_name} also has {min(extra)}"

    is_same_run = _is_same_run(source, target)
    for place, value in expected.items():
        if is_same_run or not isinstance(value, bytes):
            assert actual[place] == value, f"{file_name}: {place.key} differs from a native save"


def assert_like_native(source, target, path):
    """`path` has the keys, names, dtypes and shapes that `target` saves, and `source`'s bits."""
    path = Path(path)
    original, _ = native(source)
    saved, _ = native(target)
    folders = _list_rank_folders(path)
    assert folders == _list_rank_folders(saved), f"has the rank folders {folders}"
    metas = {file.read_bytes() for file in original.glob("*/meta_state.pdopt")}
    for folder in folders:
        assert (path / folder / "meta_state.pdopt").read_bytes() in metas, "meta_state changed"
    for file in sorted(saved.glob("*/model*")):
        _assert_file_like_native(source, target, path, file.relative_to(saved))
    if not _is_same_run(source, target):
        assert bit_patterns(path) <= bit_patterns(original), "holds values that the source lacks"
