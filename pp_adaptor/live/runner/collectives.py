"""Lets Paddle's tensor-parallel layers communicate on CPUs, between forked ranks.

Paddle's own backend for CPUs lacks the calls that those layers make. So each group of ranks is
given a stand-in for its ProcessGroup, and the three operations that bypass that are replaced. The
layers' own code runs as it is. Only forward passes are supported.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle
from paddle.distributed import collective
from paddle.distributed.communication.group import Group
from paddle.distributed.fleet.layers.mpu import mp_ops

from .channel import Array
from .ranks import Rank

_REDUCERS = {
    "SUM": np.add,
    "AVG": np.add,
    "MAX": np.maximum,
    "MIN": np.minimum,
    "PRODUCT": np.multiply,
}


class _FinishedTask:
    """This stands in for the task that a collective returns."""

    def wait(self) -> None:
        return None


class _IdleGroup:
    """This stands in for a group in which no data need be sent, such as the pipeline's."""

    def name(self) -> str:
        return "GLOO"

    def __getattr__(self, name: str) -> Any:
        return lambda *arguments, **options: _FinishedTask()


class _TensorParallelGroup:
    """This has the calls of Paddle's ProcessGroup, for the ranks of one stage."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank

    def __getattr__(self, name: str) -> Any:
        if name.endswith("_on_calc_stream"):  # A CPU has no streams.
            return getattr(self, name.removesuffix("_on_calc_stream"))
        if self._rank.count == 1:  # At mp=1 there is no other rank to send anything to.
            return getattr(_IdleGroup(), name)
        raise NotImplementedError(f"the collective {name} cannot be run on CPUs")

    def name(self) -> str:
        return "GLOO"

    def gather_parts(self, tensor: Any) -> list[Array]:
        return self._rank.exchange(tensor.numpy())

    def _reduce_parts(self, tensor: Any, operation: Any) -> Array:
        total: Array = functools.reduce(_REDUCERS[operation.name], self.gather_parts(tensor))
        if operation.name == "AVG":
            return total / self._rank.count
        return total

    def _take_own_rows(self, array: Array) -> Array:
        return np.split(array, self._rank.count)[self._rank.number]

    def barrier(self, *_: Any) -> _FinishedTask:
        self._rank.exchange(None)
        return _FinishedTask()

    def broadcast(self, tensor: Any, root: int, *_: Any) -> _FinishedTask:
        return _overwrite(tensor, self.gather_parts(tensor)[root])

    def all_reduce(self, tensor: Any, operation: Any, *_: Any) -> _FinishedTask:
        return _overwrite(tensor, self._reduce_parts(tensor, operation))

    def all_gather(self, first: Any, second: Any, *_: Any) -> _FinishedTask:
        """Paddle has two forms of this: (list of outputs, input), and (input, one output)."""
        if not isinstance(first, list):
            return self.all_gather_into_tensor(second, first)
        first[:] = [paddle.to_tensor(part) for part in self.gather_parts(second)]
        return _FinishedTask()

    def all_gather_into_tensor(self, output: Any, tensor: Any, *_: Any) -> _FinishedTask:
        return _overwrite(output, np.stack(self.gather_parts(tensor)))

    def reduce_scatter_tensor(
        self, output: Any, tensor: Any, operation: Any, *_: Any
    ) -> _FinishedTask:
        return _overwrite(output, self._take_own_rows(self._reduce_parts(tensor, operation)))

    def reduce_scatter(
        self, output: Any, tensors: list[Any], operation: Any, *_: Any
    ) -> _FinishedTask:
        return self.reduce_scatter_tensor(output, paddle.stack(tensors), operation)

    def all_to_all_single(self, output: Any, tensor: Any, *options: Any) -> _FinishedTask:
        split_sizes = [option for option in options if isinstance(option, list)]
        if any(len(set(sizes)) > 1 for sizes in split_sizes):
            raise NotImplementedError("an all-to-all of unequal parts cannot be run on CPUs")
        own_rows = [self._take_own_rows(part) for part in self.gather_parts(tensor)]
        return _overwrite(output, np.concatenate(own_rows))

    all_to_all_tensor = all_to_all_single


def _overwrite(tensor: Any, values: Array) -> _FinishedTask:
    paddle.assign(paddle.to_tensor(values.reshape(tensor.shape)), tensor)
    return _FinishedTask()


class Collectives:
    """This routes the collectives of one process. Its groups are idle until `connected` is entered.

    A model is built without them, since its weights have no values to send yet.
    """

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._group = _TensorParallelGroup(rank)
        self._is_connected = False
        # From now on, reading any `group.process_group` calls `_choose_process_group(group)`.
        Group.process_group = property(self._choose_process_group)
        Group.backend = "GLOO"
        paddle._C_ops.c_identity = lambda tensor, *_: tensor
        # Libraries use the names in `collective`, and Paddle's own layers those in `mp_ops`.
        for module in (mp_ops, collective):
            module._c_concat = self._join_last_axis
            module._c_split = self._take_own_columns

    @contextmanager
    def connected(self) -> Iterator[None]:
        self._is_connected = True
        try:
            yield
        finally:
            self._is_connected = False

    def _choose_process_group(self, group: Any) -> Any:
        # Of all groups, only a tensor-parallel (tp) one has `mp` ranks with consecutive numbers.
        mp = self._rank.count
        first_rank = group.ranks[0]
        is_tp_group = list(group.ranks) == list(range(first_rank, first_rank + mp))
        # There is no exception for mp=1, since a gather must still copy its input to its output.
        if self._is_connected and is_tp_group:
            return self._group
        return _IdleGroup()

    def _join_last_axis(self, tensor: Any, group: Any = None) -> Any:
        if group is not None and group.nranks == 1:
            return tensor
        return paddle.to_tensor(np.concatenate(self._group.gather_parts(tensor), axis=-1))

    def _take_own_columns(self, tensor: Any, group: Any = None) -> Any:
        if group is not None and group.nranks == 1:
            return tensor
        return paddle.split(tensor, self._rank.count, axis=-1)[self._rank.number].contiguous()
