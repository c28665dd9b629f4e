"""This module infers the pipeline stages of a flex checkpoint, which does not record them.

A flex checkpoint is what `paddle.distributed.save_state_dict` writes. `pp` is the number of stages,
and `vp` is the virtual pipeline degree. `hints` has the user's options, such as --src_vp.

There are two clues. One is which ranks have saved each parameter. The other is the tensor names:
Paddle calls a weight `linear_3.w_0` after a counter that each process keeps for the prefix
`linear`, so the numbers start again on each stage.

A PipelineLayer is a list of entries, and its keys are `<entry>.<rest>`. With vp > 1 the entries
are cut into chunks that go to the stages round-robin, and the keys are
`<the chunk's first entry>.<offset in the chunk>.<rest>`. A layer that stages share has the keys
`shared_layers.<name>.<rest>`. Other jobs save the keys of the unpipelined model. A key's words are
its dotted components.

A block is a transformer layer, and the stem is what precedes its number in a key, such as
`llama.layers.`. A temporary name is empty, or generic and not a layer's, and so is no clue.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, combinations, pairwise

from ...conventions.keys import (
    LOSS_LAYER_KEY,
    SHARED_LAYERS_KEY,
    find_commonest_stem,
    is_pipeline_key,
)
from ...conventions.names import is_temporary, parse_counters
from ...conventions.patterns import is_number, parse_expert_key
from ...hints import Hints
from ...model.model import WEIGHT, Parameter

ParameterGroup = list[Parameter]
"""A group has parameters that lie on one stage: those of an entry, a chunk, a block or a stage."""

RanksByKey = Mapping[str, frozenset[int]]
"""This mapping has, for each parameter's key, the ranks whose files hold some of it."""


def split_into_stages(
    parameters: Sequence[Parameter], ranks: RanksByKey, hints: Hints
) -> list[ParameterGroup]:
    """Returns the parameters of each stage. Without signs of a pipeline there is one stage."""
    if not all(is_pipeline_key(parameter.key) for parameter in parameters):
        return _cut_into_stages(_group_by_block(parameters), ranks)

    groups_by_first_word: dict[str, ParameterGroup] = defaultdict(list)
    for parameter in parameters:
        first_word, _, _ = parameter.key.partition(".")
        groups_by_first_word[first_word].append(parameter)
    shared_parameters = groups_by_first_word.pop(SHARED_LAYERS_KEY, [])
    loss_parameters = groups_by_first_word.pop(LOSS_LAYER_KEY, [])
    groups = [groups_by_first_word[number] for number in sorted(groups_by_first_word, key=int)]

    pp = _find_interleaved_degree(groups, shared_parameters, ranks, hints.src_vp)
    if pp:
        stages = [list(chain(*groups[stage::pp])) for stage in range(pp)]
    else:
        stages = _cut_into_stages(groups, ranks)
    # The keys of shared layers and of the loss name no entry, and so no stage. They go to both
    # ends, where a tied embedding and head lie.
    for stage in {0, len(stages) - 1}:
        stages[stage] = [*loss_parameters, *shared_parameters, *stages[stage]]
    return stages


def are_names_misleading(stages: Sequence[ParameterGroup]) -> bool:
    """Returns whether a saved tensor name may differ from the one that a stage used for it.

    The saved name comes from the rank that happened to store the tensor, and each rank has its
    own counters.
    """
    if len(stages) > 1 and _is_shared_name_ambiguous(stages):
        return True
    return any(_has_clashing_names(stage) for stage in stages)


def _is_shared_name_ambiguous(stages: Sequence[ParameterGroup]) -> bool:
    """Returns whether the stages may have given different names to a layer that they share.

    That happens when other layers take their numbers from the same counter.
    """
    shared_parameters = [parameter for parameter in stages[0] if _is_shared(parameter)]
    other_parameters = []
    for parameter in chain(*stages):
        if not any(_is_alias(parameter, shared) for shared in shared_parameters):
            other_parameters.append(parameter)
    shared_prefixes = _collect_name_numbers(shared_parameters).keys()
    other_prefixes = _collect_name_numbers(other_parameters).keys()
    return not shared_prefixes.isdisjoint(other_prefixes)


def _has_clashing_names(stage: ParameterGroup) -> bool:
    """Returns whether two different tensors of a stage have the same name."""
    first_by_name: dict[str, Parameter] = {}
    for parameter in stage:
        if is_temporary(parameter.name):
            continue
        first = first_by_name.setdefault(parameter.name, parameter)
        if first is not parameter and not _may_be_one_tensor(first, parameter):
            return True
    return False


def _is_shared(parameter: Parameter) -> bool:
    return parameter.key.startswith(f"{SHARED_LAYERS_KEY}.")


def _is_alias(parameter: Parameter, shared: Parameter) -> bool:
    """Returns whether a parameter is a shared layer's tensor, under that key or another.

    With vp > 1 such a tensor also has a key in each chunk that uses it. The keys then differ only
    in their first two words, as `shared_layers.embed.weight` and `0.embed.weight` do.
    """
    _, _, *shared_words = shared.key.split(".")
    words = parameter.key.split(".")
    return parameter.shape == shared.shape and words[2:] == shared_words


def _may_be_one_tensor(first: Parameter, later: Parameter) -> bool:
    """Returns whether two parameters that have the same tensor name may be tied."""
    if _is_shared(first):
        return _is_alias(later, first)
    both_have_optimizer_state = first.is_trained and later.is_trained
    if both_have_optimizer_state:  # Paddle saves the state of a tied pair only once.
        return False
    # Each rank numbers its own experts, so different experts can have the same name and shape.
    return first.shape == later.shape and not parse_expert_key(later.key)


def _group_by_block(parameters: Sequence[Parameter]) -> list[ParameterGroup]:
    """Returns a group for each block of an unpipelined model, such as `llama.layers.3`.

    What comes before the blocks joins the first, and what comes after them usually the last.
    """
    stem = find_commonest_stem(parameter.key for parameter in parameters)
    blocks: dict[int, ParameterGroup] = defaultdict(list)
    leading: ParameterGroup = []
    trailing: ParameterGroup = []
    for parameter in parameters:
        number = _find_block_number(parameter.key, stem)
        if number is not None:
            blocks[number].append(parameter)
        elif blocks:
            trailing.append(parameter)
        else:
            leading.append(parameter)
    if not blocks:
        return [leading]

    groups = [blocks[number] for number in sorted(blocks)]
    groups[0] = leading + groups[0]
    if _repeats_norm_name(trailing, chain(*groups)):
        groups.append(trailing)
    else:
        groups[-1] += trailing
    return groups


def _find_block_number(key: str, stem: str | None) -> int | None:
    """Returns the number that follows the blocks' stem in a key, if the key lies in a block."""
    if stem is None or not key.startswith(stem):
        return None
    word, _, _ = key.removeprefix(stem).partition(".")
    return int(word) if is_number(word) else None


def _repeats_norm_name(trailing: ParameterGroup, earlier: Iterable[Parameter]) -> bool:
    """Returns whether a final norm has an earlier tensor's name, and therefore starts a stage.

    Only tensors with one axis are looked at, since a tied head repeats a name even on one stage.
    """
    names = {parameter.name for parameter in earlier if not is_temporary(parameter.name)}
    return any(len(parameter.shape) == 1 and parameter.name in names for parameter in trailing)


def _collect_name_numbers(parameters: Iterable[Parameter]) -> dict[str, list[int]]:
    """Returns the numbers in the generated tensor names, by prefix.

    Experts are left out, since each rank numbers its own.
    """
    numbers_by_prefix = defaultdict(list)
    for parameter in parameters:
        if parse_expert_key(parameter.key):
            continue
        if name_counters := parse_counters(parameter.name):
            # The first is the layer's counter, such as ("linear", 3). Any others count deep copies.
            prefix, number = name_counters[0]
            numbers_by_prefix[prefix].append(number)
    return numbers_by_prefix


def _collect_ranks(group: ParameterGroup, ranks: RanksByKey) -> set[int]:
    """Returns the ranks whose files hold some of a group."""
    group_ranks: set[int] = set()
    for parameter in group:
        group_ranks.update(ranks[parameter.key])
    return group_ranks


def _cut_into_stages(groups: list[ParameterGroup], ranks: RanksByKey) -> list[ParameterGroup]:
    """Joins consecutive groups into stages, by their tensor names or else by their ranks."""
    stages_by_names = _cut_where_names_restart(groups)
    if len(stages_by_names) > 1:
        return stages_by_names
    # In some jobs the numbering continues across stages, or the names have no counters.
    stages_by_ranks = _cut_between_disjoint_ranks(groups, ranks)
    if stages_by_ranks:
        return stages_by_ranks
    return stages_by_names


def _cut_where_names_restart(groups: list[ParameterGroup]) -> list[ParameterGroup]:
    """Starts a new stage at each group in which every counter starts again.

    One counter is not enough, since a tied tensor repeats its name within a stage.
    """
    stages: list[ParameterGroup] = [[]]
    highest_numbers: dict[str, int] = {}
    for group in groups:
        numbers = _collect_name_numbers(group)
        prefixes = numbers.keys() & highest_numbers.keys()
        if prefixes and all(min(numbers[p]) <= highest_numbers[p] for p in prefixes):
            stages.append([])
            highest_numbers.clear()
        for prefix in numbers:
            highest_numbers[prefix] = max(numbers[prefix])
        stages[-1] += group
    return stages


def _cut_between_disjoint_ranks(
    groups: list[ParameterGroup], ranks: RanksByKey
) -> list[ParameterGroup] | None:
    """Starts a new stage wherever no rank holds both an earlier group and a later one.

    Returns None if a stage is too small to be sure of. Paddle assigns replicated weights to the
    ranks round-robin, so a few weights of one rank can look like a stage.
    """
    ranks_by_group = [_collect_ranks(group, ranks) for group in groups]
    last_group_by_rank = {}
    for number, group_ranks in enumerate(ranks_by_group):
        for rank in group_ranks:
            last_group_by_rank[rank] = number

    stages: list[ParameterGroup] = []
    last_group_of_stage = -1
    for number, group in enumerate(groups):
        if number > last_group_of_stage:
            stages.append([])
        stages[-1] += group
        for rank in ranks_by_group[number]:
            last_group_of_stage = max(last_group_of_stage, last_group_by_rank[rank])

    rank_count = len(last_group_by_rank)
    # With more weights than ranks, a stage has had at least one full round of that assignment.
    if any(_count_weights(stage) <= rank_count for stage in stages):
        return None
    return stages


def _count_weights(group: ParameterGroup) -> int:
    """Counts the parameters that have a saved weight, and not just optimizer state."""
    return len([parameter for parameter in group if WEIGHT in parameter.state])


def _find_interleaved_degree(
    chunks: list[ParameterGroup],
    shared_parameters: ParameterGroup,
    ranks: RanksByKey,
    given_vp: int | None,
) -> int | None:
    """Returns pp if the groups are the chunks of a job with vp > 1, and otherwise None."""
    if given_vp is not None:
        return len(chunks) // given_vp if given_vp > 1 else None
    if not _has_chunk_keys(chunks, shared_parameters):
        return None
    ranks_by_chunk = [_collect_ranks(chunk, ranks) for chunk in chunks]
    most_stages = len(chunks) // 2  # Each stage has two chunks or more.
    for pp in range(most_stages, 1, -1):
        if len(chunks) % pp == 0 and _are_stages_disjoint(ranks_by_chunk, pp):
            return pp
    return None


def _are_stages_disjoint(ranks_by_chunk: list[set[int]], pp: int) -> bool:
    """Returns whether no rank is on two stages, if the chunks go round-robin to `pp` stages."""
    ranks_by_stage = [set(chain(*ranks_by_chunk[stage::pp])) for stage in range(pp)]
    return all(first.isdisjoint(second) for first, second in combinations(ranks_by_stage, 2))


def _has_chunk_keys(groups: list[ParameterGroup], shared_parameters: ParameterGroup) -> bool:
    """Returns whether the keys are those of chunks which do not overlap, and not of entries."""
    shared_names = set()
    for parameter in shared_parameters:
        _, shared_name, *_ = parameter.key.split(".")
        shared_names.add(shared_name)
    spans = []
    for group in groups:
        span = _find_entries_of_chunk(group, shared_names)
        if span is None:
            return False
        spans.append(span)
    are_apart = all(span.stop <= next_span.start for span, next_span in pairwise(spans))
    # If every span is one entry, the keys could as well be those of a job with vp = 1.
    return are_apart and any(len(span) > 1 for span in spans)


def _find_entries_of_chunk(group: ParameterGroup, shared_names: set[str]) -> range | None:
    """Returns the entries that a group spans if it is a chunk, or None if it cannot be one.

    In a chunk's key, the second word is an offset or the name of a shared layer.
    """
    last_offset = 0
    for parameter in group:
        words = parameter.key.split(".", 2)
        if len(words) < 3:
            return None
        first_entry, offset, _ = words
        if is_number(offset):
            last_offset = max(last_offset, int(offset))
        elif offset not in shared_names:
            return None
    start = int(first_entry)
    return range(start, start + last_offset + 1)
