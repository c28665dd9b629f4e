"""Reads the Trainer's and Hugging Face's files with their own libraries, to compare them."""

import json
from pathlib import Path

import ml_dtypes  # noqa: F401 (lets NumPy, and so safetensors, spell bfloat16)
import numpy as np
import paddle
from safetensors.numpy import load_file

from pp_adaptor import adapt, verify

NAMES = "StructuredToParameterName@@"


def convert(source, target, **flags):
    report = adapt(source, target, workers=1, **flags)
    assert verify(source, target).differences == []
    return report


def read_json(path):
    return json.loads(Path(path).read_text())


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(read_json(path) | changes))


def indexed_tensors(folder, stem="model"):
    """Returns the tensors that a safetensors index lists."""
    weight_map = read_json(folder / f"{stem}.safetensors.index.json")["weight_map"]
    files = {name: load_file(folder / name) for name in set(weight_map.values())}
    return {key: files[name][key] for key, name in weight_map.items()}


def saved_tensors(path):
    """Returns a paddle.save file's arrays, and the tensor name of each that has one."""
    saved = paddle.load(str(path), return_numpy=True, keep_name_table=True)
    names = saved.pop(NAMES, {})
    saved |= {f"master/{name}": array for name, array in saved.pop("master_weights", {}).items()}
    return {key: a for key, a in saved.items() if isinstance(a, np.ndarray)}, names


def contents(folder):
    """Returns every array of a checkpoint, by its file or index and its key."""
    arrays = {}
    for path in sorted(folder.iterdir()):
        if path.name.endswith(".safetensors.index.json"):
            stem = path.name.partition(".")[0]
            arrays |= {(stem, key): a for key, a in indexed_tensors(folder, stem).items()}
        elif path.suffix in (".pdparams", ".pdopt"):
            arrays |= {(path.name, key): array for key, array in saved_tensors(path)[0].items()}
    return arrays


def outline(folder):
    """Returns what a job needs to find: files, keys, dtypes, shapes and tensor names."""
    names = {path.name: saved_tensors(path)[1] for path in folder.glob("model_state*.pdparams")}
    return {
        (file, key): (array.dtype, array.shape, names.get(file, {}).get(key))
        for (file, key), array in contents(folder).items()
    }


def assert_same_arrays(actual, expected):
    assert actual.keys() == expected.keys()
    for key, array in expected.items():
        assert (actual[key].dtype, actual[key].shape) == (array.dtype, array.shape), key
        assert actual[key].tobytes() == array.tobytes(), key


def flip_a_bit(folder, pattern):
    """Changes the largest tensor of the first file that matches."""
    path = sorted(folder.glob(pattern))[0]
    if path.suffix == ".safetensors":
        arrays = load_file(path)
    else:
        arrays, _ = saved_tensors(path)
    largest = max(arrays.values(), key=lambda array: array.size)
    data = bytearray(path.read_bytes())
    data[data.index(largest.tobytes())] ^= 1
    path.write_bytes(data)


def published_tensors(folder):
    """Returns the tensors of a Hugging Face folder, with an index or without."""
    tensors = {}
    for file in folder.glob("model*.safetensors"):
        tensors |= load_file(file)
    return tensors
