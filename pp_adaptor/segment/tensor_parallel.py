"""Joins the mp ranks' parts into whole tensors, and splits whole tensors over mp ranks."""

from __future__ import annotations

from msgspec.structs import replace

from ..conventions import patterns
from ..errors import InputError, Problems, either, some
from ..families.catalog import family_of
from ..families.draft import asking_for_rules
from ..families.family import Family
from ..families.splits import Split, Splits
from ..layouts import LAYOUTS
from ..model.checkpoint import Checkpoint, Parameter, Value
from ..model.notes import Guess, Notes
from .replicas import Replicas


def gathered(checkpoint: Checkpoint, replicas: Replicas, notes: Notes) -> Checkpoint:
    mp, family = checkpoint.degrees.mp, family_of(checkpoint)
    notes.assume(checkpoint.guesses.get("mp"))
    whole = replace(checkpoint, degrees=replace(checkpoint.degrees, mp=1), joined=False)
    if mp == 1:
        return whole
    splits, problems = Splits(checkpoint, family), Problems()
    if checkpoint.joined:
        shows_splits = LAYOUTS[checkpoint.layout].shows_splits

        def unscrambled(key: str, parameter: Parameter) -> Parameter:
            if shows_splits and parameter.axis is None:  # With ep, experts stay whole at any mp.
                return parameter
            return _unscrambled(splits.find(key, parameter), key, parameter, mp, notes)

        return whole.map(unscrambled)
    _refuse_uncovered(checkpoint, splits, family)

    def joined(key: str, parameter: Parameter) -> Parameter:
        def settled(value: Value) -> Value:
            return (replicas.settled(key, value),)

        split = splits.find(key, parameter)
        with problems.gathering():
            if split and _was_split(split, parameter, checkpoint, replicas):
                return parameter.map(lambda value: (split.together(value),), settled)
            return parameter.map(settled, settled)
        return parameter

    whole = whole.map(joined)
    problems.raise_any()
    return whole


def _unscrambled(
    split: Split | None, key: str, parameter: Parameter, mp: int, notes: Notes
) -> Parameter:
    """A fused tensor's parts were laid side by side: [gate0 up0 gate1 up1]."""
    if split is None and parameter.axis is not None and parameter.axis == len(parameter.shape) - 1:
        notes.notice(
            f"warning: no family covers {patterns.generalised(key)}. If it fuses gate and up, "
            f"it stays in the order of mp={mp}, which is wrong at any other. Pass --family."
        )
    if split is None or split.axis is None or len(split.widths) == 1:
        return parameter
    if parameter.shape[axis := split.axis] % mp:
        raise InputError(f"{key} is {parameter.first}, which is not {mp} equal parts")
    return parameter.map_tensors(lambda tensor: split.together(tensor.split(axis, mp)))


def _was_split(
    split: Split, parameter: Parameter, checkpoint: Checkpoint, replicas: Replicas
) -> bool:
    return split.axis is not None and not _was_left_whole(split, parameter, checkpoint, replicas)


def _was_left_whole(
    split: Split, parameter: Parameter, checkpoint: Checkpoint, replicas: Replicas
) -> bool:
    if not split.rule.whole_if_indivisible or split.axis is None:
        return False
    if split.rule.heads == "kv" and checkpoint.heads:
        return checkpoint.heads.kv % checkpoint.degrees.mp != 0
    length = parameter.shape[split.axis]
    if split.vocabulary_axis is not None and length % checkpoint.degrees.mp == 0:
        return False
    if split.vocabulary_axis is not None and length == (checkpoint.config or {}).get("vocab_size"):
        return True
    value = next(v for role, v in parameter.state.items() if parameter.is_elementwise(role))
    return replicas.are_equal(value) and not replicas.is_zero(value[0])


def scattered(
    checkpoint: Checkpoint, mp: int, notes: Notes, *, whole_experts: bool = False
) -> Checkpoint:
    """`checkpoint` has whole tensors."""
    if mp == 1:
        return checkpoint.map(lambda _, p: p if p.axis is None else replace(p, axis=None))
    family = family_of(checkpoint)
    splits, problems = Splits(checkpoint, family), Problems()
    _refuse_uncovered(checkpoint, splits, family)

    def apart(key: str, parameter: Parameter) -> Parameter:
        split = splits.find(key, parameter)
        is_whole = whole_experts and patterns.expert_of(key)
        with problems.gathering():
            if split and not is_whole and _is_divided(split, parameter, checkpoint, mp, notes):
                return replace(
                    parameter.map(lambda value: split.apart(value[0], mp)), axis=split.axis
                )
        return replace(parameter, axis=None)

    parted = checkpoint.map(apart)
    problems.raise_any()
    return replace(parted, degrees=replace(checkpoint.degrees, mp=mp))


def as_saved(checkpoint: Checkpoint) -> Checkpoint:
    """Parts a flex checkpoint's tensors where its own boxes do, which needs no family."""
    mp = checkpoint.degrees.mp

    def apart(_: str, parameter: Parameter) -> Parameter:
        axis = parameter.axis
        return parameter if axis is None else parameter.map(lambda v: tuple(v[0].split(axis, mp)))

    return replace(checkpoint.map(apart), joined=False)


def _is_divided(
    split: Split, parameter: Parameter, checkpoint: Checkpoint, mp: int, notes: Notes
) -> bool:
    if split.axis is None:
        return False
    rule, heads = split.rule, checkpoint.heads
    # Only PaddleNLP's models leave a tensor whole, and they all have a config.
    may_stay_whole = rule.whole_if_indivisible and checkpoint.config is not None
    if rule.heads and heads is None:
        notes.assume(
            Guess(f"mp={mp} divides the attention heads", "--config, --num_heads, --num_kv_heads")
        )
    elif rule.heads and heads and (count := getattr(heads, rule.heads)) % mp:
        if may_stay_whole:
            notes.notice(
                f"mp={mp} does not divide {count} key and value heads, so k and v stay whole"
            )
            return False
        kind = "key and value" if rule.heads == "kv" and heads.kv < heads.query else "attention"
        divisors = [n for n in range(1, count + 1) if count % n == 0]
        raise InputError(
            f"mp={mp} does not divide the {count} {kind} heads\nChoose --dst_mp {either(divisors)}."
        )
    if split.vocabulary_axis is not None and may_stay_whole and parameter.shape[split.axis] % mp:
        notes.notice(f"mp={mp} does not divide the vocabulary, so its tensors stay whole")
        return False
    return True


def _refuse_uncovered(checkpoint: Checkpoint, splits: Splits, family: Family | None) -> None:
    parameters = list(checkpoint.parameters())
    odd = [
        f"{role} of {key}"
        for key, p in parameters
        for role, value in p.state.items()
        if value[0].size > 1 and not p.is_elementwise(role)
    ]
    if odd:
        raise InputError(f"no rule can split state that is not of its weight's shape: {some(odd)}")
    if uncovered := [(key, p) for key, p in parameters if splits.rule(key, p) is None]:
        raise InputError(asking_for_rules(uncovered, family))
