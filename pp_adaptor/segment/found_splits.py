"""Chooses the split of each tensor from what the job's own model shows.

A *split* says how tensor parallelism (mp) divides one tensor. The *example* is the target job's
model, from --model or `resume`. Its shapes, beside the source's, show each split's axis. Only
running it shows the order within a fused weight. Where running has not, we fall back on the rule of
the model's *family*, or else on plain slices, and the split's `reason` says so.

The source's parameters get the splits of its degree, and the example's those of the target's.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from ..conventions.experts import is_expert_key
from ..families.catalog import load_job_family
from ..families.splits import Splits
from ..model.boxes import Shape
from ..model.facts import Basis
from ..model.model import Model
from ..model.splitting import TensorSplit
from .example import Example
from .pairing import TensorPair, pair_with_example
from .work import Checkpoint

_BASES_FROM_THE_WEAKEST: list[Basis] = ["assumed", "given", "recorded", "proved"]


class FoundSplit(NamedTuple):
    """This is the split that running the model has found for one tensor at one mp degree."""

    shape: Shape
    """This is the shape of one rank's part."""
    split: TensorSplit
    cause: str = ""
    """This says why the split is only the best guess. It is empty if the split is proved."""
    is_refuted: bool = False
    """This is set if running has shown the guess to be wrong, and has found nothing better."""


@dataclass
class FoundSplits:
    """These are the results of running the model, by mp degree and then by the example's key."""

    by_degree: dict[int, dict[str, FoundSplit]] = field(default_factory=dict)
    failure: str = ""
    """This says why a degree has no results."""


class SplitModels(NamedTuple):
    """These are the source and the example, with splits on their parameters."""

    source: Checkpoint
    example: Example
    vocabulary_size: int | None = None
    """This is the target's size, if the model pads its vocabulary differently at the new degree."""


class _Side(NamedTuple):
    """A side is one tensor in the source or the target: one rank's shape, and the mp degree."""

    shape: Shape
    degree: int


def choose_splits(
    source: Checkpoint, example: Example, found: FoundSplits, vocabulary_size: int | None = None
) -> SplitModels:
    """Chooses the splits for a source that the example's own code has built at another degree.

    `vocabulary_size` is the value of --dst_vocab_size.
    """
    chooser = _Chooser(source, example, found)
    source_splits: dict[str, TensorSplit] = {}
    target_splits: dict[str, TensorSplit] = {}
    padded_size = None
    has_expert_ranks = source.job.ep.value > 1 or example.job.ep.value > 1
    for pair in pair_with_example(source.model, source.job, example).pairs:
        if has_expert_ranks and is_expert_key(pair.source.key):
            # Whether mp splits an expert depends on ep too, and the model was not run with ep.
            continue
        splits = chooser.choose_for_pair(pair)
        if splits is None:
            continue
        source_split, target_split = splits
        source_shape = source_split.compute_whole_shape(*chooser.get_source_side(pair))
        target_shape = target_split.compute_whole_shape(*chooser.get_target_side(pair))
        axis = _find_differing_axis(source_shape, target_shape)
        # If the whole shapes still differ on one axis, the vocabulary may be padded or resized.
        if axis is not None:
            is_padded = axis in (source_split.vocabulary_axis, target_split.vocabulary_axis)
            if is_padded or target_shape[axis] == vocabulary_size:
                source_split = replace(source_split, vocabulary_axis=axis)
                target_split = replace(target_split, vocabulary_axis=axis)
                padded_size = target_shape[axis]
        source_splits |= {use.key: source_split for use in pair.source.uses}
        target_splits |= {use.key: target_split for use in pair.example.uses}
    return SplitModels(
        source._replace(model=set_splits(source.model, source_splits)),
        example._replace(model=set_splits(example.model, target_splits)),
        padded_size,
    )


def set_splits(model: Model, split_by_key: dict[str, TensorSplit]) -> Model:
    """Returns the model with these splits. Its other parameters stay as they are."""
    return model.map_parameters(
        lambda key, parameter: replace(parameter, split=split_by_key.get(key, parameter.split))
    )


class _Chooser:
    def __init__(self, source: Checkpoint, example: Example, found: FoundSplits) -> None:
        self._example = example
        self._found = found
        self._family = load_job_family(source.model, source.job)
        self._family_splits = Splits(source.model, self._family)
        are_built_by_library = source.model.follows_family and example.model.follows_family
        self._is_family_trusted = source.model.family.is_given or are_built_by_library
        # Unless the model was run, it can correct a family's axes, but not its fused orders.
        self._has_run = bool(found.by_degree) or not example.is_resuming
        self._is_same_degree = source.job.mp.value == example.job.mp.value

    def get_source_side(self, pair: TensorPair) -> _Side:
        parameter = pair.source.first_use.parameter
        return _Side(parameter.shape, parameter.part_count)

    def get_target_side(self, pair: TensorPair) -> _Side:
        return _Side(pair.example.first_use.parameter.shape, self._example.job.mp.value)

    def choose_for_pair(self, pair: TensorPair) -> tuple[TensorSplit, TensorSplit] | None:
        """Returns the splits at the two degrees, or None to leave the tensor to its family."""
        source = self.get_source_side(pair)
        target = self.get_target_side(pair)
        if len(source.shape) != len(target.shape):
            return None
        # A side at mp=1 shows no split, so it takes the other side's.
        sides = [side for side in (source, target) if side.degree > 1] or [source]
        splits = []
        for side in sides:
            split = self._choose_for_side(pair, side)
            if split is None:
                return None
            splits.append(split)
        if len(splits) == 1:
            return splits[0], splits[0]
        return _reconcile(splits[0], source.degree, splits[1], target.degree)

    def _choose_for_side(self, pair: TensorPair, side: _Side) -> TensorSplit | None:
        """Returns the split at one side's degree, or None to leave the tensor to its family."""
        parameter = pair.source.first_use.parameter
        family_split = self._family_splits.describe_family_split(pair.source.key, parameter)
        result = self._found.by_degree.get(side.degree, {}).get(pair.example.key)
        if result and result.shape != side.shape:
            if family_split:
                return None  # Different code built the source, and the family may describe it.
            if result.split.axis is None:
                result = None  # The --model function may build its model for one degree only.
        if result:
            split = result.split
        elif shown_split := self._find_split_in_shapes(pair, family_split):
            split = shown_split
        else:
            return None

        if split.is_whole_at(side.degree):
            if family_split and self._may_stay_whole(pair):
                return self._keep_whole_at(family_split, side.degree)
            # No run has a result, but the shapes show a replicated tensor, which needs no run.
            if result is None and split.axis is None:
                return None if _is_replicated(family_split) and not self._has_run else split
        if result and not result.cause:  # Running the model has proved the split.
            return split
        return self._fall_back(pair, split, family_split, result)

    def _may_stay_whole(self, pair: TensorPair) -> bool:
        parameter = pair.source.first_use.parameter
        rule = self._family_splits.find_family_rule(pair.source.key, parameter)
        return rule is not None and rule.whole_if_indivisible

    def _keep_whole_at(self, family_split: TensorSplit, degree: int) -> TensorSplit | None:
        """Returns the family's split, kept whole at this degree. None defers to the family."""
        if not self._has_run or degree == 1:
            return None
        return replace(family_split, whole_at=degree)

    def _find_split_in_shapes(
        self, pair: TensorPair, family_split: TensorSplit | None
    ) -> TensorSplit | None:
        """Returns the plain split on the axis that the two sides' shapes show, if they show one."""
        source = self.get_source_side(pair)
        target = self.get_target_side(pair)
        example_parameter = pair.example.first_use.parameter
        declared_axis = example_parameter.axis
        if self._is_same_degree:  # The parts go back to the same ranks, in whatever order.
            is_split_by_hand = declared_axis is None and example_parameter.part_count > 1
            if family_split or is_split_by_hand or source.shape != target.shape:
                return None
            return TensorSplit(declared_axis, "assumed")
        if source.shape == target.shape:
            # An axis that is split, and yet keeps its length, is padded or has a repeated head.
            return TensorSplit(None, "proved") if declared_axis is None else None

        axis = _find_differing_axis(source.shape, target.shape)
        if axis is None:
            return None
        # Either both sides are split (whole_at=0), or one side keeps the tensor whole.
        for whole_at in (0, source.degree, target.degree):
            split = TensorSplit(axis, "assumed", whole_at=whole_at if whole_at > 1 else 0)
            if split.compute_whole_shape(*source) == split.compute_whole_shape(*target):
                return split
        if family_split is None and axis == declared_axis:
            return TensorSplit(axis, "assumed")  # The vocabulary may be about to be resized.
        return None

    def _fall_back(
        self,
        pair: TensorPair,
        guess: TensorSplit,
        family_split: TensorSplit | None,
        result: FoundSplit | None,
    ) -> TensorSplit | None:
        """Returns the best available split for a tensor whose split no run has proved.

        In order, we prefer a proof from an earlier conversion, a proof at another degree, the
        family's rule, and the guess. None leaves the tensor to its family.
        """
        cause = result.cause if result else self._found.failure
        cause = cause or "the model does not build them as the checkpoint has them at each degree"
        is_refuted = result is not None and result.is_refuted
        recorded_split = pair.source.first_use.parameter.split
        has_proof = recorded_split is not None and recorded_split.is_proved and not is_refuted
        if recorded_split and has_proof and recorded_split.axis == guess.axis:
            return replace(recorded_split, whole_at=guess.whole_at or recorded_split.whole_at)
        if proved_split := self._find_proof_at_other_degree(pair, guess):
            reason = f"as at another degree, since {cause}"
            return replace(proved_split, basis="assumed", whole_at=guess.whole_at, reason=reason)

        if self._family and family_split and family_split.axis == guess.axis:
            if not self._has_run:
                return None
            basis: Basis = "given" if self._is_family_trusted and not is_refuted else "assumed"
            reason = f"as in the family {self._family.name}, since {cause}"
            if family_split.widths != guess.widths or family_split.most_parts:
                guess = replace(
                    guess, widths=family_split.widths, most_parts=family_split.most_parts
                )
            return replace(guess, basis=basis, reason=reason)
        if family_split and family_split.axis is None and guess.axis is None:
            return None
        manner = "in plain slices"
        if len(guess.widths) > 1:
            manner = f"as fused parts of widths {':'.join(map(str, guess.widths))}"
        return replace(guess, basis="assumed", reason=f"{manner}, since {cause}")

    def _find_proof_at_other_degree(
        self, pair: TensorPair, guess: TensorSplit
    ) -> TensorSplit | None:
        for results in self._found.by_degree.values():
            result = results.get(pair.example.key)
            if result is None or result.cause or guess.most_parts:
                continue
            if result.split.axis == guess.axis:
                return result.split
        return None


def _is_replicated(split: TensorSplit | None) -> bool:
    return split is not None and split.axis is None


def _reconcile(
    source: TensorSplit, source_degree: int, target: TensorSplit, target_degree: int
) -> tuple[TensorSplit, TensorSplit]:
    """Returns the source's and the target's split, made equal if one split fits both degrees.

    A single split can be used again in a later conversion.
    """
    weaker = min(source, target, key=lambda split: _BASES_FROM_THE_WEAKEST.index(split.basis))
    vocabulary_axis = source.vocabulary_axis
    if vocabulary_axis is None:
        vocabulary_axis = target.vocabulary_axis
    candidates = [
        source,
        target,
        replace(source, whole_at=target_degree),
        replace(target, whole_at=source_degree),
    ]
    for split in candidates:
        fits_source = split.moves_values_like(source, source_degree)
        if fits_source and split.moves_values_like(target, target_degree):
            split = replace(
                split, basis=weaker.basis, reason=weaker.reason, vocabulary_axis=vocabulary_axis
            )
            return split, split
    reason = f"as at one of mp={source_degree} and mp={target_degree}, since those two differ"
    return (
        replace(source, reason=source.reason or reason),
        replace(target, reason=target.reason or reason),
    )


def _find_differing_axis(first: Shape, second: Shape) -> int | None:
    """Returns the axis on which two shapes differ, if there is exactly one."""
    axes = [axis for axis, (a, b) in enumerate(zip(first, second)) if a != b]
    return axes[0] if len(axes) == 1 else None
