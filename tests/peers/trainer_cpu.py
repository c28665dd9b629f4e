"""What the libraries' Trainers need on CPUs beyond the rig's transport.

Only collectives and missing kernels are stood in for. Models, naming, saving and loading
stay the library's.
"""

import os

import numpy as np
import paddle
from paddle.distributed import collective, fleet
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.meta_parallel import tensor_parallel
from paddle.distributed.fleet.utils import sequence_parallel_utils, tensor_fusion_helper

from tests.rig import wire
from tests.rig.bfloat16 import MASTER_WEIGHT, MULTI_PRECISION


def _gather(self, tensor, outs, root, *_):
    parts = self._exchange(wire.read(tensor))
    if self.ranks[root] == self.post.rank:
        for out, part in zip(outs, parts):
            wire.write(out, part)
    return wire.Done()


def _all_to_all(self, out, tensor, *_):
    place_in_group = self.ranks.index(self.post.rank)
    count = len(self.ranks)
    sent = self._exchange(wire.read(tensor))
    return wire.write(out, np.concatenate([np.split(part, count)[place_in_group] for part in sent]))


def _reduce_scatter(self, out, tensor, op, *_):
    parts = np.split(self._reduced(tensor, op), len(self.ranks))
    return wire.write(out, parts[self.ranks.index(self.post.rank)])


def _gather_sequence(x):
    group = fleet.get_hybrid_communicate_group().get_model_parallel_group()
    return paddle.to_tensor(np.concatenate(group.process_group._exchange(wire.read(x))))


def join():
    """Adds the missing collectives. Each rank calls it before it makes its training arguments."""
    os.environ["PADDLE_RANK_IN_NODE"] = os.environ["PADDLE_TRAINER_ID"]
    wire.QueueGroup.allreduce = lambda self, x: self.all_reduce(x, paddle.base.core.ReduceOp.SUM)
    wire.QueueGroup.gather = _gather
    wire.QueueGroup.all_to_all_single = _all_to_all
    wire.QueueGroup.reduce_scatter_tensor = _reduce_scatter
    sequence_parallel_utils.all_gather = _gather_sequence
    # The models use this alias. Paddle's own kernel would open a TCP store, and wait on it.
    collective._c_concat = mp_ops._c_concat
    # split_param pads as a GPU job would.
    tensor_fusion_helper.get_current_device_type = lambda: "gpu"
    # Loading experts with load_sharded_model moves their state to a GPU.
    paddle.Tensor.cuda = lambda self: self.clone()
    # The reducer wants a C++ process group. With experts the Trainer reduces by itself.
    paddle.DataParallel.init_reducer = lambda self: None
    # This refuses CPUs, and is idle here: the ranks of a group read the same batch.
    tensor_parallel.broadcast_input_data = lambda hcg, *inputs, **named: (inputs, named)


def keep_in_bfloat16(model):
    """Stores parameters in bfloat16. CPUs lack its kernels, so layers see widened copies."""
    # amp.decorate does this on a GPU, and nothing on a CPU. MoE gates ask to be left in float32.
    for layer in model.sublayers():
        for parameter in layer.parameters(include_sublayers=False):
            if layer._cast_to_low_precision:
                narrow = parameter.astype("bfloat16")
                narrow._share_buffer_to(parameter)
                parameter.get_tensor()._share_data_with(narrow.get_tensor())

    call = paddle.nn.Layer.__call__
    look_up = paddle.nn.Layer.__getattr__
    adamw = paddle._C_ops.adamw_
    depth = 0

    def call_and_count_depth(layer, *args, **kwargs):
        nonlocal depth
        depth += 1
        try:
            return call(layer, *args, **kwargs)
        finally:
            depth -= 1

    def look_up_widened(layer, name):
        value = look_up(layer, name)
        if not (depth and isinstance(value, paddle.Tensor) and value.dtype == paddle.bfloat16):
            return value
        wide = value.astype("float32")
        wide.is_distributed = getattr(value, "is_distributed", False)
        return wide

    def adamw_on_master(param, grad, *rest):
        master = rest[MASTER_WEIGHT]
        if master is None:
            return adamw(param, grad, *rest)
        rest = list(rest)
        rest[MASTER_WEIGHT] = None
        rest[MULTI_PRECISION] = False
        outputs = adamw(master, grad.astype("float32"), *rest)
        paddle.assign(master.astype("bfloat16"), param)
        return outputs

    paddle.nn.Layer.__call__ = call_and_count_depth
    paddle.nn.Layer.__getattr__ = look_up_widened
    paddle._C_ops.adamw_ = adamw_on_master
