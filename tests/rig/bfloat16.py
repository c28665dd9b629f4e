"""Mixed precision on a CPU: bfloat16 parameters with float32 master weights."""

import paddle
import paddle.nn.functional as F
from paddle.distributed.fleet.layers.mpu import mp_ops


def keep_in_bfloat16(model):
    """Stores parameters in bfloat16. CPUs lack its kernels, so arithmetic widens them."""

    def widened(op):
        def wide(v):
            return v.astype("float32") if getattr(v, "dtype", None) == paddle.bfloat16 else v

        return lambda *a, **k: op(*map(wide, a), **{n: wide(v) for n, v in k.items()})

    for name in ("linear", "layer_norm", "embedding"):
        setattr(F, name, widened(getattr(F, name)))
    paddle.nn.layer.norm.layer_norm = F.layer_norm
    mp_ops._c_lookup_table = widened(mp_ops._c_lookup_table)
    add = widened(paddle.add)  # stage 3 adds up its gradients with it
    paddle.add = lambda x, y: add(x, y).astype(x.dtype)
    for layer in model.sublayers():
        if callable(vars(layer).get("linear")):
            layer.linear = widened(layer.linear)
    for parameter in model.parameters():
        narrow = parameter.astype("bfloat16")
        narrow._share_buffer_to(parameter)
        parameter.get_tensor()._share_data_with(narrow.get_tensor())
    adamw = paddle._C_ops.adamw_

    def adamw_on_master(param, grad, *rest):
        rest, master = list(rest), rest[6]
        rest[6], rest[-3] = None, False
        outputs = adamw(master, grad.astype("float32"), *rest)
        paddle.assign(master.astype("bfloat16"), param)
        return outputs

    paddle._C_ops.adamw_ = adamw_on_master
