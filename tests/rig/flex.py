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


def load_whole(path, wanted=None):
    """Maps each key of `wanted` (key: (shape, dtype); by default all) to its whole array.

    bfloat16 comes as uint16. Paddle's loader accepts holes, so a sentinel that is left fails.
    """
    wanted = wanted or shapes_and_dtypes(path)

    def load():
        state = {
            key: paddle.full(shape, SENTINEL).astype(dtype)
            for key, (shape, dtype) in wanted.items()
        }
        dist.load_state_dict(state, str(path))
        holes = [key for key, got in state.items() if (got.astype("float32") == SENTINEL).any()]
        assert not holes, f"{path} does not fill {holes[:3]} ({len(holes)} in all)"
        return {key: tensor.numpy() for key, tensor in state.items()}

    # In a process of its own, since Paddle caches folder listings in module globals.
    return wire.run_ranks(1, load)[0]


def boxes(path):
    """Maps each data file to {key: (offset, local shape, flat range, stored shape, dtype)}."""
    found = {file.name: {} for file in Path(path).glob("*.distcp")}
    stored = {name: paddle.load(str(Path(path, name))) for name in found}
    for index, name in metadata(path).storage_metadata.items():
        tensor = stored[name].pop(index.tensor_key)
        flat = index.flattened_range and tuple(map(int, index.flattened_range))
        box = tuple(index.global_offset), tuple(index.local_shape), flat
        found[name][index.tensor_key] = (*box, tuple(tensor.shape), str(tensor.dtype))
    assert not any(stored.values()), f"{path} holds tensors that its metadata does not list"
    return found


def assert_same_boxes(path, expected):
    """Each file has the keys and boxes of the file of that name in `expected`."""
    got, want = boxes(path), boxes(expected)
    assert got.keys() == want.keys(), f"has the files {sorted(got)}"
    for name in want:
        for key in sorted(got[name].keys() | want[name].keys()):
            ours, theirs = got[name].get(key), want[name].get(key)
            assert ours == theirs, f"{name}: {key} is {ours}, not {theirs}"


def assert_same_tensors(path, expected):
    """Paddle's loader gets the same keys, shapes, dtypes and bits from both checkpoints."""
    wanted = shapes_and_dtypes(expected)
    assert shapes_and_dtypes(path) == wanted, "keys, shapes or dtypes differ"
    got, want = load_whole(path, wanted), load_whole(expected, wanted)
    for key in want:
        assert got[key].tobytes() == want[key].tobytes(), f"{key} differs"


def cuts_of(checkpoint):
    """The boxes of a Trainer's weights. Which rank stores one that all of them hold is free."""
    return {pair for file in boxes(checkpoint / "model_state").values() for pair in file.items()}


def save_whole(path, arrays):
    """As one process saves them."""

    def save():
        dist.save_state_dict({k: paddle.to_tensor(a) for k, a in arrays.items()}, str(path))

    wire.run_ranks(1, save)
