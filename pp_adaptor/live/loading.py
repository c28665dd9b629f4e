"""Puts a stage's weights and optimizer state into Paddle's objects, one tensor at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle

from ..conventions.keys import Keys, each_tensor_once
from ..conventions.patterns import expert_of
from ..errors import InputError, Problems, some
from ..formats.pickle_objects import Scalar
from ..formats.pickle_reader import parse_pickle
from ..layouts.common.side_files import SCHEDULER
from ..model.model import MASTER, WEIGHT, Model, Parameter, get_rank_part
from ..model.notes import Notes
from ..model.tensor import Array, FlatRange, Tensor
from ..model.values import Reader, Values
from .describing import bare_model, create_slots, dtype_of, wrappings
from .rank import Range, RunningRank, own_shares

Filling = list[tuple[Any, Array]]
"""Paddle's tensors, each with what it is to hold."""


class Loader:
    def __init__(
        self, model: Model, keys: Keys, rank: RunningRank, reader: Reader, notes: Notes
    ) -> None:
        self.model, self.rank, self.reader, self.notes = model, rank, reader, notes
        self.parameters = {own[0]: parameter for own, parameter in each_tensor_once(keys)}

    def load(self, live_model: Any, optimizer: Any) -> None:
        """Nothing is changed until everything is known to have a source."""
        tensors = bare_model(live_model).state_dict()
        filling: Filling = [(tensors[key], self._weight(p)) for key, p in self.parameters.items()]
        if optimizer is not None:
            inner = wrappings(optimizer)[-1]
            held = list(self.parameters.values())
            own = own_shares(optimizer, self.rank, held, list(tensors.values()))
            schedule = self._schedule(inner)
            with _undone_on_error(inner):
                filling += self._slots(inner, tensors, own)
            if schedule:
                inner._learning_rate.set_state_dict(schedule)
        for tensor, array in filling:
            tensor.set_value(self._values(array))

    def _weight(self, parameter: Parameter) -> Tensor:
        has_own = len(parameter.copies) == self.rank.degrees.sharding
        value = parameter.copies[self.rank.sharding] if has_own else parameter.state[WEIGHT]
        return get_rank_part(value, self.rank.mp)

    def _values(self, array: Array) -> Values:
        # Paddle takes bfloat16 as uint16.
        read = self.reader.bits if array.dtype == "bfloat16" else self.reader.values
        if isinstance(array, FlatRange):
            return np.concatenate([read(part).reshape(-1) for part in array.parts()])
        return np.require(read(array), requirements="C")

    def _schedule(self, optimizer: Any) -> dict[str, Any] | None:
        if not isinstance(optimizer._learning_rate, paddle.optimizer.lr.LRScheduler):
            return None
        if self.model.lr_scheduler is None:
            raise InputError(
                "the optimizer has an LR scheduler, but the checkpoint has no state for one\n"
                f"Save that state as {SCHEDULER} in the checkpoint. "
                "To load the weights alone, pass None for the optimizer."
            )
        state: dict[str, Any] = self._plain(parse_pickle(self.model.lr_scheduler))
        if lacking := optimizer._learning_rate.state_dict().keys() - state.keys():
            raise InputError(f"the checkpoint's LR scheduler has no {some(sorted(lacking))}")
        return state

    def _plain(self, saved: Any) -> Any:
        if isinstance(saved, dict):
            return {key: self._plain(value) for key, value in saved.items()}
        if isinstance(saved, list | tuple):
            return type(saved)(map(self._plain, saved))
        if isinstance(saved, Tensor):
            return self.reader.values(saved)
        return saved.value if isinstance(saved, Scalar) else saved

    def _slots(self, optimizer: Any, tensors: Mapping[str, Any], own: dict[str, Range]) -> Filling:
        problems, filling, stateless = Problems(), [], []
        has_slots = any(_slot_roles(parameter) for _, parameter in self.model.parameters())
        for key, parameter in self.parameters.items():
            if parameter.name not in own or tensors[key].stop_gradient:
                continue
            if has_slots and not _slot_roles(parameter):
                stateless.append(key)
                continue
            slots = create_slots(optimizer, tensors[key], own[parameter.name])
            with problems.gathering():
                filling += self._paired(key, parameter, slots, own[parameter.name])
        problems.raise_any()
        for key in stateless:
            _expect_no_gradient(key, tensors[key])
        return filling

    def _paired(
        self, key: str, parameter: Parameter, slots: dict[str, Any], part: Range
    ) -> Filling:
        wanted, found = slots.keys() - {MASTER}, _slot_roles(parameter)
        if wanted != found:
            raise InputError(
                f"the optimizer needs {some(sorted(wanted), 8) or 'no slots'}, "
                f"but the checkpoint has {some(sorted(found), 8) or 'no slots'}\n"
                "To load the weights alone, pass None for the optimizer."
            )
        if MASTER in parameter.state and MASTER not in slots:
            self.notes.add_loss(
                "the optimizer keeps no master weights, so the source's are left out"
            )
        filling: Filling = []
        for role, slot in slots.items():
            saved = role if role in parameter.state else WEIGHT  # A new master weight.
            tensor = get_rank_part(parameter.state[saved], self.rank.mp).cast(dtype_of(slot))
            is_sliced = part and parameter.is_elementwise(saved)
            array: Array = FlatRange(tensor, *part) if part and is_sliced else tensor
            if array.shape != tuple(slot.shape):
                if is_sliced or not tensor.size == np.prod(slot.shape) == 1:
                    raise InputError(f"{role} of {key} is {tensor}, but the job's is {slot.shape}")
                array = tensor.reshape(tuple(slot.shape))
            filling.append((slot, array))
        return filling


def _slot_roles(parameter: Parameter) -> set[str]:
    return parameter.state.keys() - {WEIGHT, MASTER}


@contextmanager
def _undone_on_error(optimizer: Any) -> Iterator[None]:
    """Also empties what set_state_dict may have left for the first step to find."""
    names = ("_accumulators_holder", "_master_weights", "_already_create_accumulator")
    before = {name: getattr(optimizer, name).copy() for name in names if hasattr(optimizer, name)}
    slots = {role: dict(held) for role, held in optimizer._accumulators.items()}
    optimizer._accumulators_holder = {}
    try:
        yield
    except InputError:
        vars(optimizer).update(before)
        optimizer._accumulators.clear()
        optimizer._accumulators.update(slots)
        raise


def _expect_no_gradient(key: str, tensor: Any) -> None:
    """A parameter without slots is taken to be unused. Only a step can show that it is not."""

    def refuse(_: Any) -> None:
        raise InputError(
            f"{key} is being trained, but the checkpoint had no optimizer state for it"
        )

    if not expert_of(key):  # No token may have reached it yet, and then new slots are right.
        tensor.register_hook(refuse)
