"""Reads flex checkpoints with Paddle's own code, to judge the ones that we write."""

from pathlib import Path

import paddle
import paddle.distributed as dist

from tests.rig import wire

SENTINEL = -24576.0  # exact in every float type, and far from any trained value


def metadata(path):
    (file,) = Path(path).glob("*.metadata")
    return paddle.load(str(file))


def shapes_and_dtypes(path):
    """Maps each key to its global shape and its dtype, as the metadata gives them."""
    described = metadata(path).state_dict_metadata
    return {key: (tuple(box.global_shape), box.dtype) for key, (box, *_) in described.items()}


def load_whole(path, requested=None):
    """Returns each key's whole array. `requested` maps keys to (shape, dtype); by default all.

    bfloat16 comes as uint16. Paddle's loader accepts holes, so a sentinel that is left fails.
    """
    requested = requested or shapes_and_dtypes(path)

    def load():
        state = {
            key: paddle.full(shape, SENTINEL).astype(dtype)
            for key, (shape, dtype) in requested.items()
        }
        dist.load_state_dict(state, str(path))
        holes = [
            key for key, tensor in state.items() if (tensor.astype("float32") == SENTINEL).any()
        ]
        assert not holes, f"{path} does not fill {holes[:3]} ({len(holes)} in all)"
        return {key: tensor.numpy() for key, tensor in state.items()}

    # In a process of its own, since Paddle caches folder listings in module globals.
    return wire.run_ranks(1, load)[0]


def boxes(path):
    """Maps each data file to {key: (offset, local shape, flat range, stored shape, dtype)}."""
    boxes_by_file = {file.name: {} for file in Path(path).glob("*.distcp")}
    stored = {name: paddle.load(str(Path(path, name))) for name in boxes_by_file}
    for index, name in metadata(path).storage_metadata.items():
        tensor = stored[name].pop(index.tensor_key)
        flat = index.flattened_range
        if flat:
            flat = tuple(map(int, flat))
        box = (tuple(index.global_offset), tuple(index.local_shape), flat)
        boxes_by_file[name][index.tensor_key] = (*box, tuple(tensor.shape), str(tensor.dtype))
    assert not any(stored.values()), f"{path} holds tensors that its metadata does not list"
    return boxes_by_file


def assert_same_boxes(path, expected):
    """Each file has the keys and boxes of the file of that name in `expected`."""
    actual_files = boxes(path)
    expected_files = boxes(expected)
    assert actual_files.keys() == expected_files.keys(), f"has the files {sorted(actual_files)}"
    for name in expected_files:
        for key in sorted(actual_files[name].keys() | expected_files[name].keys()):
            box = actual_files[name].get(key)
            expected_box = expected_files[name].get(key)
            assert box == expected_box, f"{name}: {key} is {box}, not {expected_box}"


def assert_same_tensors(path, expected):
    """Paddle's loader gets the same keys, shapes, dtypes and bits from both checkpoints."""
    expected_types = shapes_and_dtypes(expected)
    assert shapes_and_dtypes(path) == expected_types, "keys, shapes or dtypes differ"
    arrays = load_whole(path, expected_types)
    expected_arrays = load_whole(expected, expected_types)
    for key in expected_arrays:
        assert arrays[key].tobytes() == expected_arrays[key].tobytes(), f"{key} differs"


def cuts_of(checkpoint):
    """Returns each (key, box) of a Trainer's weights, whichever rank has stored it."""
    pairs = set()
    for file_boxes in boxes(checkpoint / "model_state").values():
        pairs.update(file_boxes.items())
    return pairs


def save_whole(path, arrays):
    """Saves these arrays as a job of one process does."""

    def save():
        dist.save_state_dict({k: paddle.to_tensor(a) for k, a in arrays.items()}, str(path))

    wire.run_ranks(1, save)
