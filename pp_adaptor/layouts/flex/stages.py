"""The stages of a flex checkpoint, as far as they bear on its keys and its tensor names."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, combinations, pairwise

from ...conventions.keys import LOSS, SHARED, block_stem, is_pipeline_key
from ...conventions.names import counters, is_temporary
from ...conventions.patterns import expert_of, is_number
from ...hints import Hints
from ...model.model import WEIGHT, Parameter

ParameterGroup = list[Parameter]
RanksByKey = Mapping[str, frozenset[int]]
"""For each key, the ranks whose files hold some of it."""


def stages_of(
    parameters: Sequence[Parameter], ranks: RanksByKey, hints: Hints
) -> list[ParameterGroup]:
    if not all(is_pipeline_key(p.key) for p in parameters):
        return _in_a_row(_model_groups(parameters), ranks)
    groups: dict[str, ParameterGroup] = defaultdict(list)
    for parameter in parameters:
        groups[parameter.key.partition(".")[0]].append(parameter)
    shared, loss = groups.pop(SHARED, []), groups.pop(LOSS, [])
    chunks = [groups[first] for first in sorted(groups, key=int)]
    if pp := _interleaved_degree(chunks, shared, ranks, hints.src_vp):
        stages = [list(chain(*chunks[stage::pp])) for stage in range(pp)]
    else:
        stages = _in_a_row(chunks, ranks)
    for stage in {0, len(stages) - 1}:
        stages[stage] = [*loss, *shared, *stages[stage]]
    return stages


def names_mislead(stages: Sequence[ParameterGroup]) -> bool:
    """Each tensor has the name that the rank which stored it gave it, and ranks count apart."""
    if len(stages) > 1:
        # A shared layer has the name of either stage, and those differ if others share its counter.
        shared = [p for p in stages[0] if _is_shared(p)]
        others = [p for p in chain(*stages) if not any(_is_alias(p, s) for s in shared)]
        if _numbers(shared).keys() & _numbers(others).keys():
            return True
    for stage in stages:
        firsts: dict[str, Parameter] = {}
        for parameter in (p for p in stage if not is_temporary(p.name)):
            first = firsts.setdefault(parameter.name, parameter)
            if first is not parameter and not _may_be_one_tensor(first, parameter):
                return True
    return False


def _is_shared(parameter: Parameter) -> bool:
    return parameter.key.startswith(f"{SHARED}.")


def _is_alias(parameter: Parameter, shared: Parameter) -> bool:
    """With vp > 1, a shared layer's tensor also has a key in each chunk that uses it."""
    own_key = shared.key.split(".", 2)[2]
    return parameter.shape == shared.shape and parameter.key.split(".", 2)[2:] == [own_key]


def _may_be_one_tensor(first: Parameter, later: Parameter) -> bool:
    if _is_shared(first):
        return _is_alias(later, first)
    is_state_twice = first.is_trained and later.is_trained  # Paddle saves a tied pair's once.
    return first.shape == later.shape and not is_state_twice and not expert_of(later.key)


def _model_groups(parameters: Sequence[Parameter]) -> list[ParameterGroup]:
    """What comes before the blocks with the first, each block, and the rest with the last."""
    stem = block_stem(p.key for p in parameters)
    blocks: dict[int, ParameterGroup] = defaultdict(list)
    before: ParameterGroup = []
    after: ParameterGroup = []
    for parameter in parameters:
        number = parameter.key.removeprefix(stem or "").partition(".")[0]
        if stem is not None and parameter.key.startswith(stem) and is_number(number):
            blocks[int(number)].append(parameter)
        else:
            (after if blocks else before).append(parameter)
    groups = [blocks[number] for number in sorted(blocks)] or [[]]
    groups[0][:0] = before
    # A final norm that has a block's name is on a stage of its own.
    names = {p.name for p in chain(*groups) if not is_temporary(p.name)}
    if any(len(p.shape) == 1 and p.name in names for p in after):
        return [*groups, after]
    groups[-1] += after
    return groups


def _numbers(parameters: Iterable[Parameter]) -> dict[str, list[int]]:
    """For each prefix of the tensor names. Experts are left out: each rank numbers its own."""
    taken = defaultdict(list)
    for parameter in parameters:
        if not expert_of(parameter.key) and (own := counters(parameter.name)):
            prefix, number = own[0]
            taken[prefix].append(number)
    return taken


def _in_a_row(groups: list[ParameterGroup], ranks: RanksByKey) -> list[ParameterGroup]:
    stages = _by_restarting_names(groups)
    return stages if len(stages) > 1 else _by_disjoint_ranks(groups, ranks) or stages


def _by_disjoint_ranks(
    groups: list[ParameterGroup], ranks: RanksByKey
) -> list[ParameterGroup] | None:
    """For jobs whose names run on over the stages, or say nothing."""
    held = [{rank for p in group for rank in ranks[p.key]} for group in groups]
    last_use = {rank: number for number, own in enumerate(held) for rank in own}
    stages: list[ParameterGroup] = []
    end = -1
    for number, group in enumerate(groups):
        if number > end:
            stages.append([])
        stages[-1] += group
        end = max([end, *(last_use[rank] for rank in held[number])])
    # Replicas are dealt to the ranks in turn, so a few of them can look like a stage.
    weights = [sum(WEIGHT in p.state for p in stage) for stage in stages]
    return stages if min(weights, default=0) > len(last_use) else None


def _by_restarting_names(groups: list[ParameterGroup]) -> list[ParameterGroup]:
    """A stage starts where every counter does. A tied tensor repeats its own name alone."""
    stages: list[ParameterGroup] = [[]]
    reached: dict[str, int] = {}
    for group in groups:
        taken = _numbers(group)
        restarts = [min(taken[prefix]) <= reached[prefix] for prefix in taken.keys() & reached]
        if restarts and all(restarts):
            stages.append([])
            reached.clear()
        reached |= {prefix: max(numbers) for prefix, numbers in taken.items()}
        stages[-1] += group
    return stages


def _interleaved_degree(
    chunks: list[ParameterGroup], shared: ParameterGroup, ranks: RanksByKey, told_vp: int | None
) -> int | None:
    """pp, if the keys are those of chunks that take turns over the ranks."""
    if told_vp is not None:
        return len(chunks) // told_vp if told_vp > 1 else None
    if not _has_chunk_keys(chunks, {p.key.split(".")[1] for p in shared}):
        return None
    held = [{rank for p in chunk for rank in ranks[p.key]} for chunk in chunks]
    for pp in range(len(chunks) // 2, 1, -1):
        if len(chunks) % pp == 0:
            stages = [set(chain(*held[stage::pp])) for stage in range(pp)]
            if all(a.isdisjoint(b) for a, b in combinations(stages, 2)):
                return pp
    return None


def _has_chunk_keys(chunks: list[ParameterGroup], shared_names: set[str]) -> bool:
    """Whether each key is <chunk's start>.<offset or shared layer>.…, and no chunks overlap."""
    spans = []
    for chunk in chunks:
        keys = [p.key.split(".") for p in chunk]
        if not all(key[2:] and (is_number(key[1]) or key[1] in shared_names) for key in keys):
            return False
        start = int(keys[0][0])
        last_offset = max((int(key[1]) for key in keys if is_number(key[1])), default=0)
        spans.append(range(start, start + last_offset + 1))
    are_apart = all(span.stop <= following.start for span, following in pairwise(spans))
    return are_apart and any(len(span) > 1 for span in spans)
