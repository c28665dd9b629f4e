"""Saves and loads a rank's part of a flex checkpoint, with Paddle's own calls."""

from pathlib import Path

import paddle
import paddle.distributed as dist


def _group_state_by_folder(layout, layers, optimizer):
    weights = layers.sharded_state_dict()
    state = optimizer.sharded_state_dict(weights)
    if layout != "flex_folders":
        return {"": weights | state}
    masters = {key: state.pop(key) for key in list(state) if key.endswith(".w_0")}
    folders = {"model_state": weights, "optimizer_state": state}
    if masters:
        folders["master_weight"] = masters
    return folders


def save(root, layout, layers, optimizer):
    for name, state in _group_state_by_folder(layout, layers, optimizer).items():
        dist.save_state_dict(state, str(Path(root, name)))


def load(root, layout, layers, optimizer):
    """The optimizer must have taken a step: Paddle loads only into slots that exist."""
    for name, state in _group_state_by_folder(layout, layers, optimizer).items():
        tensors = {key: value.local_tensor for key, value in state.items()}
        load_strictly(state, Path(root, name), tensors)


def load_strictly(state, path, tensors):
    """Paddle's loader accepts holes, so `tensors`, the local parts of `state`, start as NaN."""
    with paddle.no_grad():
        for tensor in tensors.values():
            paddle.assign(paddle.full(tensor.shape, float("nan")).astype(tensor.dtype), tensor)
    dist.load_state_dict(state, str(path))
    holes = [key for key, tensor in tensors.items() if tensor.astype("float32").isnan().any()]
    assert not holes, f"{path} does not fill {holes[:3]} ({len(holes)} in all)"
