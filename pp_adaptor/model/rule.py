"""One entry of the file that --rules takes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

FusedOrder = Literal[
    "by_head", "by_kv_group", "gated_kv_group", "gate_then_up", "thirds", "q_then_k_then_v",
    "A", "B", "C", "D", "E",
]  # fmt: skip
"""These are the ways to lay several weights side by side. `conventions/fused.py` explains them."""

_ARGUMENTS_BY_VERB = {
    "rename": {"to"},
    "drop": set(),
    "transpose": set(),
    "merge_last_axes": set(),
    "take": {"part", "of"},
    "fuse": {"to", "order"},
    "unfuse": {"into", "order"},
}
_ARGUMENTS = ("to", "into", "order", "part", "of")


@dataclass(frozen=True)
class Rule:
    """A rule has one verb, whose value is a pattern of keys, and that verb's arguments."""

    rename: str = ""
    drop: str = ""
    transpose: str = ""
    merge_last_axes: str = ""
    take: str = ""
    fuse: list[str] = field(default_factory=list)
    unfuse: str = ""

    to: str | None = None
    into: list[str] | None = None
    order: FusedOrder | None = None
    layout: FusedOrder | None = None
    """This is what version 0.1.0 called `order`."""
    part: int | None = None
    of: int | None = None
    axis: int = -1

    def __post_init__(self) -> None:
        object.__setattr__(self, "order", self.order or self.layout)
        verbs = [verb for verb in _ARGUMENTS_BY_VERB if getattr(self, verb)]
        if len(verbs) != 1:
            raise ValueError(f"a rule needs exactly one of {', '.join(_ARGUMENTS_BY_VERB)}")
        needed_arguments = _ARGUMENTS_BY_VERB[self.verb]
        given_arguments = {name for name in _ARGUMENTS if getattr(self, name) is not None}
        if given_arguments != needed_arguments:
            listing = " and ".join(sorted(needed_arguments)) or "no more"
            raise ValueError(f"{self.verb} takes {listing}")
        if self.take and not 0 <= (self.part or 0) < (self.of or 0):
            raise ValueError("`part` counts from 0, and must be less than `of`")

    @property
    def verb(self) -> str:
        return next(verb for verb in _ARGUMENTS_BY_VERB if getattr(self, verb))

    @property
    def patterns(self) -> list[str]:
        return self.fuse or [getattr(self, self.verb)]

    @property
    def needs_whole_tensors(self) -> bool:
        """Renaming and dropping work as well on each tensor-parallel rank's part."""
        return not (self.rename or self.drop)
