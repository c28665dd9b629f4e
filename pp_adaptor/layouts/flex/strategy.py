"""What the boxes and names of a flex checkpoint tell of its strategy, which it does not record."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from ...conventions.names import is_temporary
from ...conventions.patterns import expert_of
from ...conventions.stacks import is_stacked
from ...errors import InputError, either
from ...model.facts import Fact, contradicted, given_or, proved
from ...model.model import WEIGHT, Parameter
from ...model.sharding import ShardingKind, ShardingPlan, Stage3
from .gather import Gathered
from .states import TensorsByRole


def _cut_counts(gathered: Gathered) -> list[int]:
    """Into how many ranges each axis is cut."""
    return [len(set(starts)) for starts in zip(*(shard.corner for shard in gathered.shards))]


def split_axis(gathered: Gathered, mp: int) -> int | None:
    if mp == 1:
        return None
    axes = enumerate(zip(_cut_counts(gathered), gathered.tensor.shape))
    even = [axis for axis, (count, length) in axes if count == mp and length % mp == 0]
    return max(even, default=None)


def sharding_kind(states: Collection[TensorsByRole]) -> ShardingKind:
    shards = (shard for state in states for g in state.values() for shard in g.shards)
    if any(shard.flat_range for shard in shards):
        return "v2"
    # Tensor parallelism leaves some tensors whole. Stage 3 cuts every one.
    weights = [state[WEIGHT] for state in states if WEIGHT in state]
    long = [weight for weight in weights if weight.tensor.shape[:1] > (1,)]
    is_evidence = len(long) > 1 or any(len(weight.tensor.shape) == 1 for weight in long)
    are_all_cut = all(_cut_counts(weight)[0] > 1 for weight in long)
    return "stage3" if is_evidence and are_all_cut else "v1"


def is_cut_by_experts(key: str, gathered: Gathered) -> bool:
    """Stacked experts are dealt along their first axis, which looks like a row layer's split."""
    return is_stacked(key) and max(_cut_counts(gathered)[1:], default=1) == 1


def tensor_degree(
    states: Mapping[str, TensorsByRole], plan: ShardingPlan, told: int | None
) -> Fact[int]:
    """The number of equal column ranges, or failing those of row ranges."""
    tensors = (
        g for k, state in states.items() for g in state.values() if not is_cut_by_experts(k, g)
    )
    columns: Counter[int] = Counter()
    rows: Counter[int] = Counter()
    for gathered in tensors:
        for axis, count in enumerate(_cut_counts(gathered)):
            if count > 1 and len({shard.extent[axis] for shard in gathered.shards}) == 1:
                (columns if axis else rows)[count] += 1
    if isinstance(plan, Stage3):
        rows.clear()
    seen = columns or rows or Counter([1])
    [(commonest, _)] = seen.most_common(1)
    if told is not None and told not in seen:
        raise InputError(
            f"--src_mp is {told}, but the files show mp={commonest}\nLeave the flag out."
        )
    if told is None and len(columns) > 1:
        text = f"tensors are cut into {sorted(columns)} parts by columns, so mp is unclear"
        return contradicted(
            commonest, text, f"Pass the source job's, as --src_mp {either(sorted(columns))}."
        )
    return given_or(told, proved(commonest))


def expert_degree(
    parameters: Iterable[Parameter], states: Mapping[str, TensorsByRole], plan: ShardingPlan
) -> int:
    """Each rank names its own experts from the same numbers, so each name occurs ep times."""
    stacks = (g for key, state in states.items() if is_stacked(key) for g in state.values())
    if not isinstance(plan, Stage3) and (
        cuts := [count for g in stacks for count in _cut_counts(g)[:1]]
    ):
        return max(cuts)
    names = Counter(
        (expert[0], p.name)
        for p in parameters
        if (expert := expert_of(p.key)) and not is_temporary(p.name)
    )
    return min(names.values(), default=1)
