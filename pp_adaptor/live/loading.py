"""Puts a stage's weights and optimizer state into Paddle's running objects, one tensor at a time.

A *slot* is a tensor that the optimizer keeps for a parameter, such as `moment1_0`. A *master
weight* is the optimizer's float32 copy of a half-precision weight. A saved parameter's `state`
holds its tensors by *role*: WEIGHT, MASTER or a slot's name. Each of those tensors has a *part* for
each tensor-parallel rank that it is split over. Under sharding, a rank keeps only its *share* of
the slots and master weights. *Live* objects are Paddle's own, in the running job. Sharding
stage 3 cuts large weights into *slices* as well.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import paddle

from ..conventions.keys import Keys, group_keys_by_tensor
from ..conventions.patterns import parse_expert_key
from ..errors import InputError, Problems, list_some
from ..formats.pickle_objects import Scalar
from ..formats.pickle_reader import parse_pickle
from ..layouts.common.deferring_reader import DeferringReader
from ..layouts.common.side_files import SCHEDULER
from ..model.model import MASTER, WEIGHT, Model, Parameter, get_rank_part
from ..model.notes import Notes
from ..model.tensor import Array, FlatRange, Tensor
from ..model.values import Values
from .group_sharded import Slices, find_stage3_slices, is_released
from .late_sharding import cancel_sharding_check, check_sharding_at_first_step, may_be_sharded_later
from .optimizers import create_slots, unwrap_optimizer
from .paddle_objects import find_local_box, get_dtype_name, unwrap_model
from .rank import RunningRank, StateShare, find_own_shares, make_overlap_buffers

LOAD_WEIGHTS_ALONE = "To load the weights alone, pass None for the optimizer."


class TensorLoad(NamedTuple):
    """A load pairs one of Paddle's tensors with the saved values, still unread, that it gets."""

    live_tensor: Any
    saved: Array


class Loader:
    """A loader fills one running rank's model and optimizer from a converted checkpoint."""

    def __init__(
        self, model: Model, keys: Keys, rank: RunningRank, reader: DeferringReader, notes: Notes
    ) -> None:
        """`model` is the checkpoint, already converted to the running job's keys and shapes.

        `keys` has a pair `(state dict key, parameter)` for each key of this pipeline stage.
        """
        self.model = model
        self.rank = rank
        self.reader = reader
        self.notes = notes
        # A tensor with several keys is loaded once, under the first.
        self.parameter_by_key = {
            tensor_keys[0]: parameter for tensor_keys, parameter in group_keys_by_tensor(keys)
        }

    def load(self, live_model: Any, optimizer: Any) -> None:
        """Loads the model, and the optimizer unless it is None. A refusal changes neither."""
        live_tensors = unwrap_model(live_model).state_dict()
        _refuse_fused_fully_shard(live_tensors)
        stage3_slices = find_stage3_slices(live_model, optimizer, live_tensors.values())
        loads = []
        released_tensors = []
        for key, parameter in self.parameter_by_key.items():
            live_tensor = live_tensors[key]
            weight = self._get_saved_weight(parameter)
            if is_released(live_tensor):
                own_slice = FlatRange(weight, *stage3_slices[live_tensor.name])
                loads.append(TensorLoad(live_tensor.fw_storage, own_slice))
                released_tensors.append(live_tensor)
            else:
                loads.append(TensorLoad(live_tensor, weight))
        self._open_files(loads)
        if optimizer is not None:
            make_overlap_buffers(live_model, optimizer)
            loads += self._prepare_optimizer(optimizer, live_tensors, stage3_slices)

        for load in loads:
            self._set_values(load)
        for live_tensor in released_tensors:
            # A Trainer allocates the whole for its own loader, and then copies it over the slice.
            if live_tensor._is_initialized():
                live_tensor._clear_data()

    def _open_files(self, loads: list[TensorLoad]) -> None:
        """Indexes the files that were put off, so that a bad one is refused before any change."""
        for _, saved in loads:
            tensors = saved.split_into_tensors() if isinstance(saved, FlatRange) else [saved]
            for tensor in tensors:
                self.reader.locate(tensor)

    def _set_values(self, load: TensorLoad) -> None:
        """Reads and sets the values, which for a DistTensor are only those that this rank holds."""
        live_tensor, saved = load
        if live_tensor.is_dist() and isinstance(saved, Tensor):
            box = find_local_box(live_tensor)
            if box is None:
                return
            live_tensor = live_tensor._local_value()
            saved = saved.slice_box(box)
        live_tensor.set_value(self._read_array(saved))

    def _get_saved_weight(self, parameter: Parameter) -> Tensor:
        """Returns this tensor-parallel rank's part of the weight."""
        # A tensor that no optimizer step broadcasts, such as a running mean, can differ between
        # sharding ranks. `copies` then has each rank's own value.
        has_copy_for_each_rank = len(parameter.copies) == self.rank.degrees.sharding
        if has_copy_for_each_rank:
            parts = parameter.copies[self.rank.sharding_rank]
        else:
            parts = parameter.state[WEIGHT]
        return get_rank_part(parts, self.rank.mp_rank)

    def _read_array(self, array: Array) -> Values:
        read = self.reader.read_values
        if array.dtype == "bfloat16":  # Paddle takes bfloat16 values as raw bits, in uint16.
            read = self.reader.read_bits
        if isinstance(array, FlatRange):  # This is a range of a flattened tensor.
            pieces = [read(tensor).reshape(-1) for tensor in array.split_into_tensors()]
            return np.concatenate(pieces)
        return np.require(read(array), requirements="C")

    def _prepare_optimizer(
        self, optimizer: Any, live_tensors: Mapping[str, Any], stage3_slices: Slices
    ) -> list[TensorLoad]:
        """Creates the optimizer's state, restores its scheduler, and returns what to load."""
        innermost = unwrap_optimizer(optimizer)
        parameters = list(self.parameter_by_key.values())
        tensors = list(live_tensors.values())
        shares = find_own_shares(optimizer, self.rank, parameters, tensors, stage3_slices)
        scheduler_state = self._read_scheduler_state(innermost)
        cancel_sharding_check(innermost)
        with _restoring_state_on_refusal(innermost):
            loads = self._create_state(optimizer, live_tensors, shares)
            self._open_files(loads)
        if may_be_sharded_later(optimizer):
            other_ranks_names = {p.name for p in parameters if p.is_trained} - shares.keys()
            check_sharding_at_first_step(innermost, other_ranks_names)
        if scheduler_state:
            innermost._learning_rate.set_state_dict(scheduler_state)
        return loads

    def _read_scheduler_state(self, optimizer: Any) -> dict[str, Any] | None:
        """Returns the saved state of the LR scheduler, or None if the job's rate is constant."""
        scheduler = optimizer._learning_rate
        if not isinstance(scheduler, paddle.optimizer.lr.LRScheduler):
            return None
        if self.model.lr_scheduler is None:
            raise InputError(
                "the optimizer has an LR scheduler, but the checkpoint has no state for one\n"
                f"Save that state as {SCHEDULER} in the checkpoint. {LOAD_WEIGHTS_ALONE}"
            )
        state: dict[str, Any] = self._read_nested_values(parse_pickle(self.model.lr_scheduler))
        missing_keys = sorted(scheduler.state_dict().keys() - state.keys())
        if missing_keys:
            raise InputError(f"the checkpoint's LR scheduler has no {list_some(missing_keys)}")
        return state

    def _read_nested_values(self, parsed: Any) -> Any:
        """Replaces the pickle reader's stand-ins for arrays and scalars with their values."""
        if isinstance(parsed, dict):
            return {key: self._read_nested_values(value) for key, value in parsed.items()}
        if isinstance(parsed, list | tuple):
            return type(parsed)(self._read_nested_values(item) for item in parsed)
        if isinstance(parsed, Tensor):
            return self.reader.read_values(parsed)
        if isinstance(parsed, Scalar):
            return parsed.value
        return parsed

    def _create_state(
        self, optimizer: Any, live_tensors: Mapping[str, Any], share_by_name: dict[str, StateShare]
    ) -> list[TensorLoad]:
        """Makes the optimizer create this rank's state, and pairs that with the saved state."""
        # SGD saves no slots at all. A parameter's lack of slots matters only if others have some.
        has_any_slots = any(_get_slot_roles(parameter) for _, parameter in self.model.parameters())
        problems = Problems()
        loads = []
        keys_without_slots = []
        for key, parameter in self.parameter_by_key.items():
            live_tensor = live_tensors[key]
            # A parameter's `name` is Paddle's tensor name, such as `linear_0.w_0`, not its key.
            keeps_state_here = parameter.name in share_by_name
            is_frozen = live_tensor.stop_gradient
            if not keeps_state_here or is_frozen:
                continue
            if has_any_slots and not _get_slot_roles(parameter):
                keys_without_slots.append(key)
                continue
            share = share_by_name[parameter.name]
            live_state = create_slots(optimizer, live_tensor, share)
            with problems.gathering():
                self._check_roles(parameter, live_state)
                for role, slot in live_state.items():
                    loads.append(self._pair_with_saved_state(key, parameter, role, slot, share))
        problems.raise_any()
        for key in keys_without_slots:
            _refuse_future_gradients(key, live_tensors[key])
        return loads

    def _check_roles(self, parameter: Parameter, live_state: dict[str, Any]) -> None:
        """Refuses saved slots that differ from the optimizer's, and notes lost master weights."""
        needed_roles = live_state.keys() - {MASTER}
        saved_roles = _get_slot_roles(parameter)
        if needed_roles != saved_roles:
            raise InputError(
                f"the optimizer needs {_describe_slots(needed_roles)}, "
                f"but the checkpoint has {_describe_slots(saved_roles)}\n{LOAD_WEIGHTS_ALONE}"
            )
        if MASTER in parameter.state and MASTER not in live_state:
            self.notes.add_loss(
                "the optimizer keeps no master weights, so the source's are left out"
            )

    def _pair_with_saved_state(
        self, key: str, parameter: Parameter, role: str, slot: Any, share: StateShare
    ) -> TensorLoad:
        """Pairs a live slot or master weight with this rank's share of the saved one."""
        saved_role = role
        if role not in parameter.state:  # A master weight that was not saved starts as the weight.
            saved_role = WEIGHT
        tensor = get_rank_part(parameter.state[saved_role], self.rank.mp_rank)
        tensor = tensor.cast(get_dtype_name(slot))
        slot_shape = tuple(slot.shape)

        saved: Array = tensor
        # A share is a range of elements, or None for all. A slot such as `beta1_pow_acc_0` is one
        # number for the whole parameter, so it is never sliced.
        if share and parameter.is_elementwise(saved_role):
            start, stop = share
            saved = FlatRange(tensor, start, stop)
        elif tensor.size == 1 and np.prod(slot_shape) == 1:
            saved = tensor.reshape(slot_shape)  # A single number may have the shape [] or [1].
        if saved.shape != slot_shape:
            raise InputError(f"{role} of {key} is {tensor}, but the job's is {slot.shape}")
        return TensorLoad(slot, saved)


def _refuse_fused_fully_shard(live_tensors: Mapping[str, Any]) -> None:
    for key, tensor in live_tensors.items():
        # Paddle gives this attribute to each parameter that it has moved into a fused buffer.
        if hasattr(tensor, "_fusion_buffer"):
            raise InputError(
                f"fully_shard has fused {key} into a buffer, which cannot be loaded\n"
                "Pass it enable_tensor_fusion_and_overlap=False."
            )


def _get_slot_roles(parameter: Parameter) -> set[str]:
    return parameter.state.keys() - {WEIGHT, MASTER}


def _describe_slots(roles: set[str]) -> str:
    if not roles:
        return "no slots"
    return list_some(sorted(roles), most=8)


@contextmanager
def _restoring_state_on_refusal(optimizer: Any) -> Iterator[None]:
    """Lets a `with` body create optimizer state, and undoes that if it raises an InputError."""
    old_attributes = {}
    for name in ("_accumulators_holder", "_master_weights", "_already_create_accumulator"):
        if hasattr(optimizer, name):
            old_attributes[name] = getattr(optimizer, name).copy()
    old_slots = {name: dict(slots) for name, slots in optimizer._accumulators.items()}
    # An earlier set_state_dict may have left state here, which Paddle would put into new slots.
    optimizer._accumulators_holder = {}
    try:
        yield
    except InputError:
        vars(optimizer).update(old_attributes)
        optimizer._accumulators.clear()
        optimizer._accumulators.update(old_slots)
        raise


def _refuse_future_gradients(key: str, live_tensor: Any) -> None:
    """Makes training fail if this parameter ever gets a gradient.

    A parameter that was saved without slots is assumed to be unused. A gradient would prove that
    wrong, and training would then continue with its optimizer state silently reset.
    """
    is_expert = parse_expert_key(key)
    if is_expert:  # An expert that no token has reached yet has no slots, so new ones are right.
        return

    def refuse_gradient(gradient: Any) -> None:
        raise InputError(
            f"{key} is being trained, but the checkpoint had no optimizer state for it"
        )

    live_tensor.register_hook(refuse_gradient)
