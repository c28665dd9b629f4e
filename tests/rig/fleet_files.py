"""Saves and loads one rank's folder of the fleet layout, as PaddleFleetX does."""

from pathlib import Path

import paddle
from paddle.distributed import fleet


def rank_folder(root):
    hcg = fleet.get_hybrid_communicate_group()
    mp = hcg.get_model_parallel_rank()
    sharding = hcg.get_sharding_parallel_rank()
    return Path(root, f"mp_{mp:02d}_sharding_{sharding:02d}_pp_{hcg.get_stage_id():02d}")


def save(root, model, optimizer, step):
    if fleet.get_hybrid_communicate_group().get_data_parallel_rank() > 0:
        return
    folder = rank_folder(root)
    paddle.save(model.state_dict(), str(folder / "model.pdparams"))
    paddle.save(optimizer.state_dict(), str(folder / "model_state.pdopt"))
    meta = {"epoch": 0, "step": step, "cuda_rng_state": paddle.get_rng_state()}
    paddle.save(meta, str(folder / "meta_state.pdopt"))


def load(root, model, optimizer):
    """Returns the step. Stricter than Paddle, which only warns of a missing or misshapen weight."""
    folder = rank_folder(root)
    weights = paddle.load(str(folder / "model.pdparams"))
    missing = [key for key in model.state_dict() if key not in weights]
    assert not missing, f"{folder.name} lacks {missing[:3]} ({len(missing)} in all)"
    for key, tensor in model.state_dict().items():
        assert weights[key].shape == tensor.shape, f"{folder.name}: {key} has the wrong shape"
    model.set_state_dict(weights)
    optimizer.set_state_dict(paddle.load(str(folder / "model_state.pdopt")))
    return paddle.load(str(folder / "meta_state.pdopt"))["step"]
