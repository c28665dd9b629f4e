"""Reads and edits checkpoints with Paddle, as a user's script would."""

from contextlib import contextmanager

import paddle


def arrays(path):
    return paddle.load(str(path), return_numpy=True)


@contextmanager
def edit_saved(path):
    state = paddle.load(str(path))
    yield state
    paddle.save(state, str(path))


def set_values(state, key, values):
    """Replaces a tensor, and keeps its name."""
    name = state[key].name
    state[key] = paddle.to_tensor(values)
    state[key].name = name


def flip_bit(path, values):
    """Flips the lowest bit of the last copy of these values in a file."""
    data = bytearray(path.read_bytes())
    data[data.rindex(values.tobytes())] ^= 1
    path.write_bytes(data)


def rank(root, mp=0, sharding=0, pp=0):
    return root / f"mp_{mp:02d}_sharding_{sharding:02d}_pp_{pp:02d}"
