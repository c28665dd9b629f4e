"""What the API returns. `--json` prints these same fields."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class StageSummary:
    stage: int
    entries: list[int]
    """The pipeline entries on this stage that have parameters."""
    blocks: int
    parameters: int
    bytes: int
    layers: list[int] = field(default_factory=list)
    """Which of the model's blocks it has, counting from 0."""


@dataclass(frozen=True, kw_only=True)
class AdaptReport:
    status: Literal["planned", "written", "unchanged"]
    """`unchanged`: the target was already there, whole."""
    source: list[str]
    target: str
    source_layout: str
    source_degrees: dict[str, int]
    layout: str
    degrees: dict[str, int]
    family: str | None = None
    is_family_assumed: bool = False
    """Only its keys look like that family's."""
    source_library: str | None = None
    library: str | None = None
    cuts: list[int] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)
    """Each step of the conversion is one sentence here, in their order."""
    source_stages: list[StageSummary] = field(default_factory=list)
    stages: list[StageSummary] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    losses: list[str] = field(default_factory=list)
    next_steps: list[str] = field(default_factory=list)
    """These lines say what the user must do to go on from this target. The command prints them."""
    advice: list[str] = field(default_factory=list)
    """This is the full advice: the next steps one by one, and then the general remarks."""
    files: int
    bytes: int
    bytes_free: int
    bytes_written: int = 0
    """By this run: less than `bytes` when it resumed another."""
    bytes_shared: int = 0
    """Of `bytes`, those that lie in the source's own disk blocks, and take no new space."""
    seconds: float = 0.0


@dataclass(frozen=True)
class TensorSummary:
    file: str
    key: str
    name: str
    dtype: str
    shape: list[int]
    md5: str | None = None


@dataclass(frozen=True, kw_only=True)
class PeekReport:
    path: list[str]
    layout: str
    """A layout's name, `serving`, or `file`."""
    degrees: dict[str, int | None] = field(default_factory=dict)
    unknown_degrees: list[str] = field(default_factory=list)
    """Those that the files do not show. `degrees` has None for them."""
    sharding_kind: str | None = None
    family: str | None = None
    is_family_assumed: bool = False
    library: str | None = None
    step: int | None = None
    dtypes: list[str]
    optimizer: str | None = None
    slots: list[str] = field(default_factory=list)
    master_weights: bool = False
    lr_scheduler: bool = False
    bytes: int
    tensor_count: int
    stages: list[StageSummary] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    values: dict[str, str] = field(default_factory=dict)
    """What a lone file holds besides tensors."""
    tensors: list[TensorSummary] = field(default_factory=list)


@dataclass(frozen=True)
class TensorDifference:
    tensor: str
    absolute: float
    """The largest difference. It is infinite, and null in JSON, where only one side is finite."""
    relative: float
    """The largest difference over the larger of its two values."""
    share: float
    """Of the elements that differ, from 0 to 1."""


@dataclass(frozen=True, kw_only=True)
class VerifyReport:
    ok: bool
    differences: list[str]
    notes: list[str]
    assumptions: list[str] = field(default_factory=list)
    """Those of the conversion. The verdict holds only if they do."""
    unchecked: list[str] = field(default_factory=list)
    sizes: list[TensorDifference] = field(default_factory=list)
    """Of the tensors whose values differ, within the tolerance or not. The worst is first."""
    is_exact: bool = True
    """No tolerance was needed, and no sum had to be allowed its rounding."""
    tensors: int
    bytes: int

    def __bool__(self) -> bool:
        return self.ok


JobStatus = Literal["planned", "written", "unchanged", "refused", "failed", "waiting", "skipped"]


@dataclass(frozen=True, kw_only=True)
class JobRecord:
    """One conversion of `batch` or `watch`."""

    source: list[str]
    target: str | None
    status: JobStatus
    bytes: int = 0
    bytes_written: int = 0
    bytes_shared: int = 0
    seconds: float = 0.0
    assumptions: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    losses: list[str] = field(default_factory=list)
    error: str | None = None
    traceback: str | None = None
    """Of an error that pp-adapt did not raise on purpose."""
