"""This module divides a stage's experts over the ranks of expert parallelism (ep), and joins them.

A layer has a list of experts, with keys such as `mlp.experts.5.up_proj.weight`. Each rank builds an
equal run of each list, and numbers it either as in the whole list or *locally*, from 0.

A tensor name, such as `linear_7.w_0`, takes its number from a counter in the process that builds
the tensor. A rank counts only its own experts, so names change when experts come or go. Joined
experts have the names that one process would give if it built them all.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import gcd
from typing import NamedTuple

from msgspec.structs import replace

from ..errors import InputError, list_divisors
from ..model.model import Parameter
from .config import Config
from .names import close_up_tensor_names, parse_counters, renumber_tensor_names, shift_tensor_name
from .patterns import parse_expert_key, replace_expert_number
from .stacks import is_stacked


class ExpertPlace(NamedTuple):
    """A place is the rank that holds an expert, and the expert's number among that rank's."""

    rank: int
    local_number: int


class _RankParameter(NamedTuple):
    """This is a parameter of an expert, with the rank that it comes from."""

    rank: int
    parameter: Parameter


class _JoinedParameter(NamedTuple):
    """This is a parameter of the joined stage, with the place of its name among rank 0's names."""

    parameter: Parameter
    anchor_name: str
    offset: int
    """The parameter takes its number this many places after that of `anchor_name`."""


def is_expert_key(key: str) -> bool:
    """Returns whether a key is that of one expert's tensor, or of a stack of all experts."""
    return parse_expert_key(key) is not None or is_stacked(key)


def count_experts_by_list(keys: Iterable[str]) -> dict[str, int]:
    """Returns how many experts each list has, by the prefix of the list's keys."""
    numbers_by_list = defaultdict(set)
    for key in keys:
        expert = parse_expert_key(key)
        if expert:
            numbers_by_list[expert.list_prefix].add(expert.number)
    return {prefix: len(numbers) for prefix, numbers in numbers_by_list.items()}


def read_expert_count(config: Config | None) -> int | None:
    """Returns `moe_num_experts`, the setting of the models whose tp ranks may divide experts."""
    count = (config or {}).get("moe_num_experts")
    return count if isinstance(count, int) else None


def assign_expert_ranks(keys: Sequence[str], degree: int) -> dict[str, ExpertPlace]:
    """Returns the place of each key that is an expert's, and refuses lists that do not divide."""
    experts = {}
    numbers_by_list = defaultdict(set)
    for key in keys:
        expert = parse_expert_key(key)
        if expert:
            experts[key] = expert
            numbers_by_list[expert.list_prefix].add(expert.number)
    _check_expert_lists(numbers_by_list, degree)

    places = {}
    for key, expert in experts.items():
        experts_per_rank = len(numbers_by_list[expert.list_prefix]) // degree
        rank, local_number = divmod(expert.number, experts_per_rank)
        places[key] = ExpertPlace(rank, local_number)
    return places


def _check_expert_lists(numbers_by_list: dict[str, set[int]], degree: int) -> None:
    """Refuses a list of experts that has a gap, or whose length the degree does not divide."""
    for prefix, numbers in numbers_by_list.items():
        missing_numbers = set(range(len(numbers))) - numbers
        if missing_numbers:
            raise InputError(f"expert {prefix}{min(missing_numbers)} is missing")
        if len(numbers) % degree != 0:
            all_counts = map(len, numbers_by_list.values())
            list_key = prefix.removesuffix(".")
            raise make_indivisible_ep_error(degree, len(numbers), list_key, all_counts)


def make_indivisible_ep_error(
    degree: int, count: int, key: str, all_counts: Iterable[int]
) -> InputError:
    """Returns the error for an ep that does not divide a list, with the degrees that fit all."""
    return InputError(
        f"ep={degree} does not divide the {count} experts of {key}\n"
        f"Choose --dst_ep {list_divisors(gcd(*all_counts))}."
    )


def select_for_expert_rank(
    parameters: Sequence[Parameter], rank: int, degree: int, local_numbers: bool
) -> list[Parameter]:
    """Returns those of a stage's parameters that one rank builds, with its keys and names."""
    places = assign_expert_ranks([parameter.key for parameter in parameters], degree)
    kept_parameters = [p for p in parameters if p.key not in places or places[p.key].rank == rank]
    old_names = (parameter.name for parameter in parameters)
    new_names = close_up_tensor_names(old_names, [p.name for p in kept_parameters])

    rank_parameters = []
    for parameter, name in zip(kept_parameters, new_names):
        key = parameter.key
        if local_numbers and key in places:
            key = replace_expert_number(key, places[key].local_number)
        rank_parameters.append(replace(parameter, key=key, name=name))
    return rank_parameters


def join_expert_ranks(ranks: Sequence[Sequence[Parameter]], local_numbers: bool) -> list[Parameter]:
    """Returns a stage's parameters with the experts of all ranks. Rank 0 gives all the others."""
    unplaced_lists = _collect_expert_lists(ranks, local_numbers)
    joined = []
    for parameter in ranks[0]:
        expert = parse_expert_key(parameter.key)
        if expert is None:
            joined.append(_JoinedParameter(parameter, parameter.name, offset=0))
        elif expert.list_prefix in unplaced_lists:
            # A whole list goes where rank 0 has the first of its experts.
            joined += _anchor_expert_names(unplaced_lists.pop(expert.list_prefix))

    old_names = (parameter.name for parameter in ranks[0])
    anchors = [(item.anchor_name, item.offset) for item in joined]
    new_names = renumber_tensor_names(old_names, anchors)
    parameters = [replace(item.parameter, name=name) for item, name in zip(joined, new_names)]
    # This refuses ranks whose experts do not make up whole lists.
    assign_expert_ranks([parameter.key for parameter in parameters], len(ranks))
    return parameters


def _collect_expert_lists(
    ranks: Sequence[Sequence[Parameter]], local_numbers: bool
) -> dict[str, list[_RankParameter]]:
    """Returns the parameters of each list of experts, rank after rank, under their global keys."""
    experts_per_rank = count_experts_by_list(parameter.key for parameter in ranks[0])
    expert_lists = defaultdict(list)
    for rank, parameters in enumerate(ranks):
        if count_experts_by_list(parameter.key for parameter in parameters) != experts_per_rank:
            raise InputError(f"expert ranks 0 and {rank} hold different numbers of experts")
        for parameter in parameters:
            expert = parse_expert_key(parameter.key)
            if expert is None:
                continue
            number = expert.number
            if local_numbers:
                number += rank * experts_per_rank[expert.list_prefix]
            renumbered = replace(parameter, key=replace_expert_number(parameter.key, number))
            expert_lists[expert.list_prefix].append(_RankParameter(rank, renumbered))
    return expert_lists


def _anchor_expert_names(expert_list: list[_RankParameter]) -> list[_JoinedParameter]:
    """Places the names of one list's experts, so that each rank's follow the previous rank's.

    Every rank has used the same run of numbers for its experts, such as linear_4 to linear_9. Rank
    0 keeps those. The names of the other ranks are anchored to the last of them, linear_9.
    """
    first_rank_numbers = defaultdict(list)
    for rank, parameter in expert_list:
        counters = parse_counters(parameter.name)
        if rank == 0 and counters:
            first_rank_numbers[counters[0].prefix].append(counters[0].number)

    joined = []
    for rank, parameter in expert_list:
        counters = parse_counters(parameter.name)
        if rank == 0 or not counters:
            joined.append(_JoinedParameter(parameter, parameter.name, offset=0))
            continue
        prefix, number = counters[0]
        first_number = min(first_rank_numbers[prefix], default=number)
        last_number = max(first_rank_numbers[prefix], default=number)
        numbers_per_rank = last_number - first_number + 1
        joined_number = number + rank * numbers_per_rank
        anchor_name = shift_tensor_name(parameter.name, {prefix: last_number - number})
        joined.append(_JoinedParameter(parameter, anchor_name, joined_number - last_number))
    return joined
