"""Experts over ranks. Without a layout, a layer holds them all, named as one process would."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import gcd

from msgspec.structs import replace

from ..errors import InputError, divisors
from ..model.model import Parameter
from .names import after_insertions_and_removals, counters, shifted
from .patterns import expert_of, with_expert
from .stacks import is_stacked


def is_of_experts(key: str) -> bool:
    return bool(expert_of(key)) or is_stacked(key)


def expert_counts(keys: Iterable[str]) -> dict[str, int]:
    """For each list of experts, how many it has."""
    numbers = defaultdict(set)
    for key in keys:
        if expert := expert_of(key):
            numbers[expert[0]].add(expert[1])
    return {stem: len(found) for stem, found in numbers.items()}


def expert_ranks(keys: Sequence[str], degree: int) -> dict[str, tuple[int, int]]:
    """For each key of an expert: the rank that holds it, and its number there."""
    found = {key: expert for key in keys if (expert := expert_of(key))}
    numbers = defaultdict(set)
    for stem, number in found.values():
        numbers[stem].add(number)
    for stem, held in numbers.items():
        if len(held) != max(held) + 1:
            missing = next(n for n in range(len(held) + 1) if n not in held)
            raise InputError(f"expert {stem}{missing} is missing")
        if len(held) % degree:
            raise indivisible(degree, len(held), stem[:-1], map(len, numbers.values()))
    return {key: divmod(n, len(numbers[stem]) // degree) for key, (stem, n) in found.items()}


def indivisible(degree: int, count: int, key: str, all_counts: Iterable[int]) -> InputError:
    return InputError(
        f"ep={degree} does not divide the {count} experts of {key}\n"
        f"Choose --dst_ep {divisors(gcd(*all_counts))}."
    )


def on_expert_rank(
    parameters: Sequence[Parameter], rank: int, degree: int, local_numbers: bool
) -> list[Parameter]:
    """What one rank builds of a stage. Its counters count only its own experts."""
    ranks = expert_ranks([p.key for p in parameters], degree)
    own = [p for p in parameters if p.key not in ranks or ranks[p.key][0] == rank]
    names = after_insertions_and_removals((p.name for p in parameters), [(p.name, 0) for p in own])

    def key_of(key: str) -> str:
        return with_expert(key, ranks[key][1]) if local_numbers and key in ranks else key

    return [replace(p, key=key_of(p.key), name=name) for p, name in zip(own, names)]


def all_experts(ranks: Sequence[Sequence[Parameter]], local_numbers: bool) -> list[Parameter]:
    """Undoes on_expert_rank. The first rank gives what is no expert's."""
    counts = expert_counts(p.key for p in ranks[0])
    lists: dict[str, list[tuple[int, Parameter]]] = defaultdict(list)
    for rank, parameters in enumerate(ranks):
        if expert_counts(p.key for p in parameters) != counts:
            raise InputError(f"expert ranks 0 and {rank} hold different numbers of experts")
        for parameter in parameters:
            if expert := expert_of(parameter.key):
                stem, number = expert
                number += rank * counts[stem] if local_numbers else 0
                lists[stem].append(
                    (rank, replace(parameter, key=with_expert(parameter.key, number)))
                )
    placed: list[tuple[Parameter, str, int]] = []
    for parameter in ranks[0]:
        if (expert := expert_of(parameter.key)) is None:
            placed.append((parameter, parameter.name, 0))
        elif expert[0] in lists:
            placed += _after_first_rank(lists.pop(expert[0]))
    names = after_insertions_and_removals(
        (p.name for p in ranks[0]), [(name, extra) for _, name, extra in placed]
    )
    merged = [replace(p, name=name) for (p, _, _), name in zip(placed, names)]
    expert_ranks([p.key for p in merged], len(ranks))
    return merged


def _after_first_rank(experts: list[tuple[int, Parameter]]) -> list[tuple[Parameter, str, int]]:
    """Each other rank's numbers follow the last that the first rank's experts took."""
    taken = defaultdict(list)
    for rank, parameter in experts:
        for prefix, number in counters(parameter.name)[:1] if rank == 0 else ():
            taken[prefix].append(number)
    placed = []
    for rank, parameter in experts:
        name, extra = parameter.name, 0
        for prefix, number in counters(name)[:1] if rank else ():
            low, high = min(taken[prefix], default=number), max(taken[prefix], default=number)
            name = shifted(name, {prefix: high - number})
            extra = number + rank * (high - low + 1) - high
        placed.append((parameter, name, extra))
    return placed
