"""This module infers a job's degrees and its kind of sharding, which a flex checkpoint omits.

A flex checkpoint is what `paddle.distributed.save_state_dict` writes. The degrees are inferred from
how its tensors are cut into shards. Tensor parallelism (mp) cuts some tensors into equal pieces, by
columns or by rows. Stage 3 sharding cuts every tensor by rows. Stage 1 sharding has two versions:
V1 keeps each parameter's optimizer state whole, and V2 saves ranges of the flattened state. Expert
parallelism (ep) cuts a stack (one tensor with all of a layer's experts) along its first axis.

`states` maps each parameter's key to its tensors by role: weight, master weight or optimizer slot.
`plan` is the job's kind of sharding, with its settings. A `Fact` is a value and how it is known,
such as given or proved. A `GatheredTensor` is a whole tensor with its shards, each with an offset
(`corner`) and a shape (`extent`).
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping

from ...conventions.names import is_temporary
from ...conventions.patterns import parse_expert_key
from ...conventions.stacks import is_stacked
from ...errors import InputError, list_alternatives
from ...model.facts import Fact, contradicted, given_or, proved
from ...model.model import WEIGHT, Parameter
from ...model.sharding import ShardingKind, ShardingPlan, Stage3
from .gather import GatheredTensor
from .states import TensorsByRole
from .tiling import count_pieces_by_axis


def infer_sharding_kind(states: Collection[TensorsByRole]) -> ShardingKind:
    """Returns the kind of sharding that the shards show. An unsharded job counts as V1."""
    for state in states:
        for gathered in state.values():
            if any(shard.flat_range for shard in gathered.shards):
                return "v2"
    weights = [state[WEIGHT] for state in states if WEIGHT in state]
    return "stage3" if _are_cut_as_by_stage3(weights) else "v1"


def _are_cut_as_by_stage3(weights: list[GatheredTensor]) -> bool:
    """Returns whether every weight is cut by rows, which tensor parallelism alone would not do."""
    cuttable_weights = []
    for weight in weights:
        shape = weight.tensor.shape
        if shape and shape[0] > 1:
            cuttable_weights.append(weight)
    if not cuttable_weights:
        return False
    if len(cuttable_weights) == 1 and len(cuttable_weights[0].tensor.shape) > 1:
        return False  # A lone matrix may as well belong to a row-parallel layer.
    return all(_count_pieces(weight)[0] > 1 for weight in cuttable_weights)


def infer_tensor_degree(
    states: Mapping[str, TensorsByRole], plan: ShardingPlan, given_mp: int | None
) -> Fact[int]:
    """Returns mp, which is the number of equal pieces into which tensors are cut by columns.

    If no tensor is cut by columns, the cuts by rows count, unless stage 3 sharding has made them.
    """
    column_degrees: Counter[int] = Counter()
    row_degrees: Counter[int] = Counter()
    for axis, piece_count in _find_even_cuts(states):
        if axis > 0:
            column_degrees[piece_count] += 1
        elif not isinstance(plan, Stage3):
            row_degrees[piece_count] += 1
    if column_degrees:
        degrees = column_degrees
    elif row_degrees:
        degrees = row_degrees
    else:
        degrees = Counter([1])  # No cut shows tensor parallelism, so mp is 1.
    commonest_degree, _ = degrees.most_common(1)[0]

    if given_mp is not None and given_mp not in degrees:
        raise InputError(
            f"--src_mp is {given_mp}, but the files show mp={commonest_degree}\nLeave the flag out."
        )
    if given_mp is None and len(column_degrees) > 1:
        candidates = sorted(column_degrees)
        # This raises nothing yet. Only a conversion that relies on mp is refused, with this text.
        return contradicted(
            commonest_degree,
            f"tensors are cut into {candidates} parts by columns, so mp is unclear",
            f"Pass the source job's, as --src_mp {list_alternatives(candidates)}.",
        )
    return given_or(given_mp, proved(commonest_degree))


def _find_even_cuts(states: Mapping[str, TensorsByRole]) -> Iterator[tuple[int, int]]:
    """Yields an axis and its number of pieces, wherever a tensor is cut into equal pieces."""
    for key, state in states.items():
        for gathered in state.values():
            if len(gathered.shards) == 1 or _is_stack_cut_only_by_ep(key, gathered):
                continue
            for axis, piece_count in enumerate(_count_pieces(gathered)):
                if piece_count == 1:
                    continue
                lengths = {shard.extent[axis] for shard in gathered.shards}
                if len(lengths) == 1:
                    yield axis, piece_count


def find_split_axis(key: str, gathered: GatheredTensor, mp: int) -> int | None:
    """Returns the axis that tensor parallelism has split.

    That is the last one cut `mp` ways, since stage 3 or ep may happen to cut axis 0 as many ways.
    """
    if mp == 1 or len(gathered.shards) == 1 or _is_stack_cut_only_by_ep(key, gathered):
        return None
    split_axis = None
    for axis, piece_count in enumerate(_count_pieces(gathered)):
        if piece_count == mp and gathered.tensor.shape[axis] % mp == 0:
            split_axis = axis
    return split_axis


def infer_expert_degree(
    parameters: Iterable[Parameter], states: Mapping[str, TensorsByRole], plan: ShardingPlan
) -> int:
    """Returns ep, from the cuts of the stacks or else from the tensor names of the experts."""
    if not isinstance(plan, Stage3):  # Stage 3 cuts the first axis of a stack too.
        piece_counts = _count_pieces_of_stacks(states)
        if piece_counts:
            # We take the largest count, since a slot such as Adam's power of beta is never cut.
            return max(piece_counts)

    # All ep ranks start their name counters at the same value, and each builds only its own
    # experts. So a tensor name (`linear_4.w_0`) occurs ep times in a layer's list of experts.
    name_counts: Counter[tuple[str, str]] = Counter()
    for parameter in parameters:
        expert = parse_expert_key(parameter.key)
        # A temporary name is empty or of the kind that any tensor gets, so it is not counted.
        if expert and not is_temporary(parameter.name):
            list_key, _ = expert
            name_counts[list_key, parameter.name] += 1
    # Expert parallelism repeats every name, so ep cannot exceed the count of the rarest one.
    return min(name_counts.values(), default=1)


def _count_pieces_of_stacks(states: Mapping[str, TensorsByRole]) -> list[int]:
    """Returns, for each tensor of each stack, into how many pieces its first axis is cut."""
    first_axis_counts = []
    for key, state in states.items():
        if not is_stacked(key):
            continue
        for gathered in state.values():
            if piece_counts := _count_pieces(gathered):
                first_axis_counts.append(piece_counts[0])
    return first_axis_counts


def _is_stack_cut_only_by_ep(key: str, gathered: GatheredTensor) -> bool:
    """Returns whether a tensor is a stack that is cut along no axis but its first.

    Such a cut looks like that of a row-parallel layer, but says nothing of mp.
    """
    return is_stacked(key) and all(count == 1 for count in _count_pieces(gathered)[1:])


def _count_pieces(gathered: GatheredTensor) -> list[int]:
    """Returns into how many pieces each axis of a tensor is cut."""
    return count_pieces_by_axis([shard.corner for shard in gathered.shards])
