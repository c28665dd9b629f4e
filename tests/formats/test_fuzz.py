"""Mutated samples give a clear error or a correct read, and never a hang or a traceback.

Each campaign runs in a process with capped memory and CPU time. For a longer one:

    python -m tests.formats.test_fuzz files|folders FIRST_SEED LAST_SEED
"""

import io
import json
import pickle
import pickletools
import random
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import safetensors

import pp_adaptor
from pp_adaptor import InputError
from pp_adaptor.formats.pickle_objects import Instance, Scalar
from pp_adaptor.formats.pickle_reader import read_pickle
from pp_adaptor.formats.pickle_writer import dump_pickle
from pp_adaptor.formats.safetensors import read_safetensors
from pp_adaptor.model.tensor import Tensor
from pp_adaptor.model.values import Reader
from tests.support import ROOT, SAMPLES

pytestmark = pytest.mark.slow

CASE_SECONDS = 10
MEMORY_BYTES = 1 << 31
PICKLES = (".pdparams", ".pdopt", ".distcp", ".metadata")
ODD_VALUES = [None, True, -1, 0, 1, 3, 1 << 40, 0.5, "", "x", [], [1], {}, {"x": 1}]
ODD_TENSORS = [Tensor("float32", ()), Tensor("int64", (3,)), Tensor("float32", (0, 2, 1))]


@cache
def opcode_positions(data):
    return [position for _, _, position in pickletools.genops(data)]


def mutate_bytes(data, suffix, rng):
    """Aims at the structure, since most of a file is payload that any bytes would do for."""
    if suffix in PICKLES:
        places = opcode_positions(data)
    else:
        places = range(min(len(data), 8 + int.from_bytes(data[:8], "little")))
    changed = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at = min(rng.choice(places) + rng.choice([0, 0, 1, 2, 9]), len(data) - 1)
        other = rng.choice(places)
        # Each choice is how many bytes go, and what takes their place.
        length, new = rng.choice(
            [
                (1, bytes([data[at] ^ 1 << rng.randrange(8)])),
                (1, bytes([data[at] ^ 1])),
                (1, data[other : other + 1]),
                (1, rng.randbytes(1)),
                (4, b"\xff\xff\xff\x7f"),
                (rng.randrange(1, 20), b""),
                (0, data[other : other + rng.randrange(1, 40)]),
                (len(data), b""),
            ]
        )
        changed[at : at + length] = new
    return bytes(changed)


def mutate_leaf(value, rng, odd_values):
    if type(value) is int and rng.random() < 0.5:
        return value + rng.choice([-1, 1, 100])
    return rng.choice(odd_values)


def mutate_tree(value, rng, odd_values):
    """Returns a well-formed value with one thing wrong, which gets past the parser."""
    if isinstance(value, Instance):
        return Instance(value.module, value.name, mutate_tree(value.state, rng, odd_values))
    if not isinstance(value, dict | list | tuple) or not value or rng.random() < 0.08:
        return mutate_leaf(value, rng, odd_values)
    if isinstance(value, dict):
        return dict(mutate_items(list(value.items()), rng, odd_values))
    items = mutate_items(list(enumerate(value)), rng, odd_values)
    return type(value)(item for _, item in items)


def mutate_items(items, rng, odd_values):
    """Drops or changes one of a list of (key, value) pairs, and returns the list."""
    at = rng.randrange(len(items))
    key, item = items.pop(at)
    how = rng.choice(["drop", "swap", "key", "descend", "descend", "descend", "descend"])
    if how == "swap":
        _, other_item = rng.choice(items or [(key, None)])
        items.insert(at, (key, other_item))
    elif how == "key":
        items.insert(at, (mutate_key(key, rng, odd_values), item))
    elif how == "descend":
        items.insert(at, (key, mutate_tree(item, rng, odd_values)))
    return items


def mutate_key(key, rng, odd_values):
    if isinstance(key, Instance):
        return mutate_tree(key, rng, odd_values)
    words = str(key).split(".")
    words[rng.randrange(len(words))] = rng.choice(["", "0", "7", "99999999999", "x", "²"])
    return rng.choice([".".join(words), ".".join(words), 5])


def mutate_file(path, rng):
    if path.suffix == ".json" and rng.random() < 0.8:
        return json.dumps(mutate_tree(json.loads(path.read_bytes()), rng, ODD_VALUES)).encode()
    if path.suffix in PICKLES and rng.random() < 0.7:
        return dump_pickle(mutate_tree(read_pickle(path), rng, ODD_VALUES + ODD_TENSORS))
    return mutate_bytes(path.read_bytes(), path.suffix, rng)


def make_comparable(value, reader):
    """Returns one form for a value, whether we have read it or Python has."""
    if isinstance(value, Tensor):
        return value.shape, reader.read_bits(value).tobytes()
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    if isinstance(value, Scalar | np.generic):
        return bytes(value.data)
    if isinstance(value, dict):
        return [make_comparable(item, reader) for item in value.items()]
    if isinstance(value, list | tuple):
        return [make_comparable(item, reader) for item in value]
    return repr(value)


class Oracle(pickle._Unpickler):
    """Python's reader, but for a dtype's state: NumPy trusts its flags, and may then crash."""

    def load_build(self):
        if isinstance(self.stack[-2], np.dtype):
            self.stack.pop()
        else:
            super().load_build()

    dispatch = pickle._Unpickler.dispatch | {pickle.BUILD[0]: load_build}


def check_pickle(path):
    with Reader() as reader:
        our_reading = make_comparable(read_pickle(path), reader)
        if b"paddle." in path.read_bytes():  # Its classes are not imported here.
            return
        try:
            # Safe, since our reader has just found only allowed globals.
            reference = Oracle(io.BytesIO(path.read_bytes()), encoding="latin1").load()
        except Exception:  # We ignore frames, and fields that say nothing of the values.
            return
        assert our_reading == make_comparable(reference, reader)


def check_safetensors(path):
    with Reader() as reader:
        our_reading = {
            key: make_comparable(t, reader) for key, t in read_safetensors(path).tensors.items()
        }
    reference = safetensors.deserialize(path.read_bytes())
    assert our_reading == {
        key: (tuple(entry["shape"]), bytes(entry["data"])) for key, entry in reference
    }


@cache
def sample_files(folder, *suffixes):
    return sorted(path for path in folder.rglob("*") if path.suffix in suffixes)


@cache
def sample_folders():
    folders = []
    for path in SAMPLES.iterdir():
        if path.name in ("flex", "trainer"):
            folders.extend(path.iterdir())
        elif path.is_dir():
            folders.append(path)
    return sorted(folders)


def fuzz_file(rng, scratch):
    suffix = rng.choice([*PICKLES, ".safetensors"])
    data = rng.choice(sample_files(SAMPLES, suffix)).read_bytes()
    if suffix == ".distcp" and rng.random() < 0.5:
        data = pickle.dumps(pickle.loads(data), protocol=2)
    path = scratch / f"mutant{suffix}"
    path.write_bytes(mutate_bytes(data, suffix, rng))
    if suffix in PICKLES:
        check_pickle(path)
    else:
        check_safetensors(path)
    pp_adaptor.peek(path, md5=True)


def fuzz_folder(rng, scratch):
    sample = rng.choice(sample_folders())
    source = shutil.copytree(sample, scratch / "source")
    suffixes = [*PICKLES, ".safetensors", ".json"]
    if "flex" in sample.parts and rng.random() < 0.5:
        suffixes = [".metadata"]
    victim = rng.choice(sample_files(sample, *suffixes))
    (source / victim.relative_to(sample)).write_bytes(mutate_file(victim, rng))
    pp_adaptor.peek(source, md5=True)
    flags = rng.choice([{}, {}, {"dst_pp": 1}, {"dst_mp": 1}, {"dst_layout": "single"}])
    pp_adaptor.adapt(source, scratch / "target", dry_run=True, **flags)


def give_up(*_):
    raise SystemExit(f"no answer after {CASE_SECONDS} s of CPU time")


def run_campaign(fuzz, seeds):
    """Counts the outcomes. A crash is told on stderr, with its seed."""
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGPROF, give_up)
    outcomes = Counter()
    for seed in seeds:
        signal.setitimer(signal.ITIMER_PROF, CASE_SECONDS)
        try:
            with tempfile.TemporaryDirectory() as scratch:
                fuzz(random.Random(seed), Path(scratch))
            outcomes["read"] += 1
        except InputError:
            outcomes["refused"] += 1
        except (Exception, SystemExit):
            outcomes["crashed"] += 1
            print(f"seed {seed}: {traceback.format_exc(-4)}", file=sys.stderr)
    signal.setitimer(signal.ITIMER_PROF, 0)
    return outcomes


@pytest.mark.parametrize(("kind", "count"), [("files", 600), ("folders", 200)])
def test_mutants_are_read_or_refused(kind, count):
    command = [sys.executable, "-m", "tests.formats.test_fuzz", kind, "1", str(count)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout).keys() == {"read", "refused"}, done.stderr


if __name__ == "__main__":
    kind, first, last = sys.argv[1:]
    fuzz = {"files": fuzz_file, "folders": fuzz_folder}[kind]
    print(json.dumps(run_campaign(fuzz, range(int(first), int(last) + 1))))
