"""Defines the reports of `stats` and `diff`. `--json` prints these same fields.

A *role* is "weight", "master", "ema", or a slot of the optimizer such as "moment1_0". A *layer* is
a transformer layer, counted from 0. A tensor's *kind* is its key within its layer, with * for an
expert's number and without ".weight", such as `mlp.experts.*.up_proj`.

Norms and largest values leave out NaN and infinity, which are counted instead. JSON has no
infinity, so it has null for an infinite `relative_change`.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

Problem = Literal["not_finite", "negative_moment", "outlier", "misrounded", "untrained_experts"]


@dataclass(frozen=True, kw_only=True, slots=True)
class TensorStats:
    """This describes the values of one whole tensor."""

    key: str
    role: str
    layer: int | None
    """`layer` is None outside the transformer layers, as for the word table."""
    kind: str
    dtype: str
    shape: tuple[int, ...]
    norm: float
    rms: float
    max_abs: float
    nan: int
    inf: int
    zeros: int


@dataclass(frozen=True, kw_only=True)
class LayerStats:
    """This describes all the values of one role in one layer."""

    name: str
    """`name` is the layer's number, or the kind of a tensor outside the layers."""
    role: str
    size: int
    norm: float
    rms: float
    max_abs: float
    nan: int
    inf: int
    zeros: int


@dataclass(frozen=True, kw_only=True)
class Anomaly:
    """An anomaly is something that stands out in a checkpoint."""

    problem: Problem
    key: str
    role: str | None
    text: str
    """`text` describes the whole anomaly in one line."""
    file: str | None = None
    rank: str | None = None
    """`rank` is such as "mp=1 sharding=0 pp=2", where the file's name shows it."""


@dataclass(frozen=True, kw_only=True)
class StatsReport:
    """This reports the values that one checkpoint holds."""

    path: list[str]
    step: int | None
    tensors: list[TensorStats]
    """These are in the model's order."""
    layers: list[LayerStats]
    anomalies: list[Anomaly]
    """The gravest come first."""
    assumptions: list[str]
    notices: list[str]


@dataclass(frozen=True, kw_only=True, slots=True)
class TensorChange:
    """This says how far one whole tensor has moved from A to B."""

    key: str
    role: str
    layer: int | None
    kind: str
    relative_change: float
    """This is the norm of B - A over the norm of A."""
    cosine: float | None
    """The cosine is None if either tensor is all zero."""
    max_difference: float
    non_finite: int
    """In this many places the two differ, and one is NaN or infinite. The figures omit those."""


@dataclass(frozen=True, kw_only=True)
class TotalChange:
    """This says how far all the tensors of one role in a layer, or of one kind, have moved."""

    name: str
    role: str
    relative_change: float
    cosine: float | None
    max_difference: float
    non_finite: int


@dataclass(frozen=True, kw_only=True)
class StepChange:
    """This says how far a run has moved from one of its saves to the next."""

    a: str
    b: str
    """`a` and `b` are the names of the two saves."""
    totals: list[TotalChange]
    layers: list[TotalChange]
    kinds: list[TotalChange]
    most_moved: TensorChange


@dataclass(frozen=True, kw_only=True)
class DiffReport:
    """This reports the change from checkpoint A to checkpoint B.

    For a training run, A and B are the consecutive saves between which the weights changed most.
    """

    a: list[str]
    b: list[str]
    tensors: list[TensorChange]
    """The weights come first and then the optimizer state, each with the most moved on top."""
    totals: list[TotalChange]
    """There is a total over the whole model for each role."""
    layers: list[TotalChange]
    kinds: list[TotalChange]
    steps: list[StepChange] = field(default_factory=list)
    """For a run, there is one of these for each save but the first."""
    plot: str | None = None
    assumptions: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
