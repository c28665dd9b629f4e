"""A four-block MLP and a four-expert MoE, saved as flex checkpoints under any strategy.

Weights and gradients are drawn from each tensor's key, so every strategy saves the same
global tensors, bit for bit.
"""

import dataclasses
import zlib
from functools import partial

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

from tests.rig import wire, zoo
from tests.rig.job import Job
from tests.rig.train import join_fleet

BLOCKS = 4
EXPERTS = 4
HIDDEN = 8


@dataclasses.dataclass(frozen=True)
class Strategy:
    model: str = "mlp"  # mlp, moe
    tp: int = 1
    dp: int = 1
    pp: int = 1
    ep: int = 1  # divides tp * dp; above 1, experts are whole and tp does not split them
    optimizer: bool = True
    save: str = ""

    @property
    def world(self):
        return self.tp * self.dp * self.pp


class Expert(nn.Layer):
    def __init__(self, split):
        super().__init__()
        if split:
            column = partial(zoo.column, bias=False)
            row = partial(zoo.row, bias=False)
        else:
            column = row = partial(nn.Linear, bias_attr=False)
        self.gate_proj = column(HIDDEN, 2 * HIDDEN)
        self.up_proj = column(HIDDEN, 2 * HIDDEN)
        self.down_proj = row(2 * HIDDEN, HIDDEN)


class MoEBlock(nn.Layer):
    def __init__(self, numbers, split):
        super().__init__()
        self.mlp = nn.Layer()
        self.mlp.gate = nn.Linear(HIDDEN, EXPERTS, bias_attr=False)
        self.mlp.experts = nn.LayerDict({str(number): Expert(split) for number in numbers})


def _build(strategy):
    hcg = join_fleet(Job(mp=strategy.tp, dp=strategy.dp, pp=strategy.pp))
    # As in Paddle's expert topology, ep is the fastest axis among a stage's ranks.
    place = hcg.get_data_parallel_rank() * strategy.tp + hcg.get_model_parallel_rank()
    experts = np.split(np.arange(EXPERTS), strategy.ep)[place % strategy.ep]
    blocks = np.split(np.arange(BLOCKS), strategy.pp)[hcg.get_stage_id()]

    def block():
        if strategy.model == "mlp":
            return zoo.MLPBlock(HIDDEN)
        return MoEBlock(experts, split=strategy.ep == 1)

    return nn.LayerDict({str(number): block() for number in blocks})


def _draw_local_part(seed, weight):
    """Returns this rank's part of a whole tensor that depends on the seed alone."""
    whole = np.random.default_rng(zlib.crc32(seed.encode())).normal(size=weight.global_shape)
    box = tuple(slice(at, at + n) for at, n in zip(weight.global_offset, weight.local_shape))
    return paddle.to_tensor(whole[box].astype("float32"))


def _save_rank(strategy):
    model = _build(strategy)
    state = model.sharded_state_dict()
    for key, weight in state.items():
        weight.local_tensor.set_value(_draw_local_part(key, weight))
        weight.local_tensor.grad = _draw_local_part(f"{key}@grad", weight)
    if strategy.optimizer:
        optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
        optimizer.step()
        state |= optimizer.sharded_state_dict(state)
    dist.save_state_dict(state, strategy.save)


def save_strategy(strategy):
    assert strategy.tp * strategy.dp % strategy.ep == 0, "ep must divide a stage's ranks"
    wire.run_ranks(strategy.world, lambda: _save_rank(strategy))
