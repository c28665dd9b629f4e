"""Lets code that insists on a GPU run on the CPU, with a GPU's alignment of 256 bytes."""

import contextlib

import paddle
from paddle.distributed.fleet.meta_parallel.sharding import (
    group_sharded_optimizer_stage2,
    group_sharded_stage3,
    group_sharded_storage,
)
from paddle.distributed.fleet.utils import tensor_fusion_helper


class _CudaBuild:
    """Paddle's core as one module sees it. Changed for all, it would select CUDA kernels."""

    def __getattr__(self, name):
        return getattr(paddle.base.core, name)

    def is_compiled_with_cuda(self):
        return True


def pretend_gpu():
    tensor_fusion_helper.__current_device_type__ = "gpu"
    group_sharded_optimizer_stage2.core = group_sharded_stage3.core = _CudaBuild()
    group_sharded_storage.cvt_to_device = lambda tensor, *_: tensor
    group_sharded_storage.device_guard = lambda *_: contextlib.nullcontext()
    paddle.get_device = lambda: "gpu:0"
    # Callers free the original afterwards, so these must copy, as they do between devices.
    paddle.Tensor.cuda = paddle.Tensor.cpu = lambda tensor, *_, **__: tensor.detach().clone()
    paddle.device.cuda.empty_cache = lambda: None
