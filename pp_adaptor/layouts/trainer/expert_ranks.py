"""Joins a stage's moeNN files. Each has the dense weights, and some or all of the experts."""

from __future__ import annotations

from ...conventions import experts
from ...conventions.patterns import expert_of
from ...errors import InputError
from ...model.facts import Fact, assumed, contradicted, given_or, proved
from ...model.job import ExpertNumbers
from ...model.model import WEIGHT, Parameter
from ..common.source import Source

ByExpertRank = list[list[Parameter]]


def numbering_of(
    stages: list[ByExpertRank], has_optimizer: bool, told: ExpertNumbers | None
) -> Fact[ExpertNumbers]:
    if len(stages[0]) == 1:
        return given_or(told, assumed("global"))
    found: ExpertNumbers
    if any({p.key for p in ranks[0]} != {p.key for p in ranks[1]} for ranks in stages):
        found = "global"
    elif has_optimizer:
        has_state = any(p.is_trained for ranks in stages for p in ranks[1])
        found = "local" if has_state else "replicated"
    elif told in ("local", "replicated"):
        found = told
    else:
        text = "the ranks have the same expert numbers: they may hold copies, or their own experts"
        return contradicted("local", text, "Pass --src_experts local or replicated.")
    if told not in (None, found):
        raise InputError(f"--src_experts is {told}, but in the files they are {found}")
    return given_or(told, proved(found))


def joined(ranks: ByExpertRank, numbering: ExpertNumbers, source: Source) -> list[Parameter]:
    common = {p.key: p for p in ranks[0] if numbering == "replicated" or not expert_of(p.key)}
    for moe, parameters in enumerate(ranks[1:], 1):
        for parameter in parameters:
            if parameter.key in common:
                _check_copy(common[parameter.key], parameter, f"moe{moe:02d}", source)
            elif not expert_of(parameter.key):
                raise InputError(f"{source}: moe{moe:02d} has {parameter.key}, and moe00 has not")
    if len(ranks) == 1 or numbering == "replicated":
        return ranks[0]
    return experts.all_experts(ranks, numbering == "local")


def _check_copy(first: Parameter, copy: Parameter, rank: str, source: Source) -> None:
    if copy.is_trained:
        raise InputError(
            f"{source}: {rank} trains its own {copy.key}, which is under no "
            "`experts.<number>`, so it cannot be told which experts that holds"
        )
    for used, other in zip(first.state[WEIGHT], copy.state[WEIGHT]):
        if other.pieces:  # save_sharded_model may have left the copy out
            source.add_duplicate(f"{copy.key} on {rank}", used, other)
