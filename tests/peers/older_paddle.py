"""Two behaviours that PaddleNLP's MoE layers, written for an older Paddle, rely on.

Under Paddle 3.3 those layers raise a type or shape error. Neither patch changes a value.
"""

from contextlib import contextmanager
from unittest import mock

import paddle


@contextmanager
def older_paddle():
    cumsum = paddle.cumsum
    where = paddle.where

    def cumsum_keeping_dtype(x, *args, **kwargs):
        """Qwen2-MoE's router multiplies the result by its int32 input."""
        return cumsum(x, *args, **kwargs).astype(x.dtype)

    def where_giving_columns(condition, *args, **kwargs):
        """Mixtral broadcasts what it looks up with these indices over the hidden axis."""
        if args or kwargs:
            return where(condition, *args, **kwargs)
        return tuple(index.reshape([-1, 1]) for index in where(condition))

    with mock.patch.multiple(paddle, cumsum=cumsum_keeping_dtype, where=where_giving_columns):
        yield
