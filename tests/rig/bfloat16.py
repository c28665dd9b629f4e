"""Mixed precision on a CPU: bfloat16 parameters with float32 master weights."""

import paddle
import paddle.nn.functional as F
from paddle.distributed.fleet.layers.mpu import mp_ops

# These are places among the arguments of Paddle's adamw_ that follow the gradient.
MASTER_WEIGHT = 6
MULTI_PRECISION = -3


def _widen(value):
    if getattr(value, "dtype", None) == paddle.bfloat16:
        return value.astype("float32")
    return value


def _widen_arguments(operation):
    """Returns an operation that gets float32 copies of its bfloat16 arguments."""

    def call_in_float32(*arguments, **options):
        wide_arguments = [_widen(value) for value in arguments]
        wide_options = {name: _widen(value) for name, value in options.items()}
        return operation(*wide_arguments, **wide_options)

    return call_in_float32


def keep_in_bfloat16(model):
    """Stores parameters in bfloat16. CPUs lack its kernels, so arithmetic widens them."""

    for name in ("linear", "layer_norm", "embedding"):
        setattr(F, name, _widen_arguments(getattr(F, name)))
    paddle.nn.layer.norm.layer_norm = F.layer_norm
    mp_ops._c_lookup_table = _widen_arguments(mp_ops._c_lookup_table)
    add = _widen_arguments(paddle.add)  # Stage 3 adds up its gradients with it.
    paddle.add = lambda x, y: add(x, y).astype(x.dtype)
    for layer in model.sublayers():
        if callable(vars(layer).get("linear")):
            layer.linear = _widen_arguments(layer.linear)
    for parameter in model.parameters():
        narrow = parameter.astype("bfloat16")
        narrow._share_buffer_to(parameter)
        parameter.get_tensor()._share_data_with(narrow.get_tensor())
    adamw = paddle._C_ops.adamw_

    def adamw_on_master(param, grad, *rest):
        master = rest[MASTER_WEIGHT]
        rest = list(rest)
        rest[MASTER_WEIGHT] = None
        rest[MULTI_PRECISION] = False
        outputs = adamw(master, grad.astype("float32"), *rest)
        paddle.assign(master.astype("bfloat16"), param)
        return outputs

    paddle._C_ops.adamw_ = adamw_on_master
