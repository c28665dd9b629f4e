"""Compares the bits of one tensor of the model, in all its copies and with all its state."""

from __future__ import annotations

from copy import copy as shallow_copy
from dataclasses import dataclass, replace
from itertools import cycle

from ..families.family import Family
from ..formats.manifest_changes import Changes
from ..model.dtypes import HALF, QUANTISED
from ..model.model import EMA, MASTER, WEIGHT
from . import views
from .copies import CEILING, ON_RANK, Copy
from .findings import Findings
from .forms import Side
from .matching import Group
from .sizes import same
from .views import View


def spelled(role: str) -> str:
    return "master weight" if role == MASTER else role


def _are_equal(ours: list[View], theirs: list[View]) -> bool:
    ranks = zip(range(max(len(ours), len(theirs))), cycle(ours), cycle(theirs))
    return all(views.are_equal(first, second) for _, first, second in ranks)


@dataclass
class ValueCheck:
    source: Side
    target_family: Family | None
    changes: Changes
    with_state: bool
    keeps_ema: bool
    findings: Findings

    def __post_init__(self) -> None:
        dtypes = {copy.key: copy.main[0].dtype for copy in self.source.copies}
        self.is_mixed = not set(HALF).isdisjoint(dtypes.values())
        self.quantised = {key.rpartition(".")[0] for key, t in dtypes.items() if t in QUANTISED}
        self.trained = [copy for copy in self.source.copies if copy.slots]

    def findings_of(self, pair: tuple[Group, Group]) -> Findings:
        """Changes nothing, so that several threads may call it."""
        own = self._apart()
        own._compare_groups(*pair)
        return own.findings

    def _compare_groups(self, ours: Group, theirs: Group) -> None:
        """Each stage keeps its own copy, or all have the one that training used."""
        ours, theirs = (
            _one_a_stage(ours),
            [theirs[0], *(c for c in theirs[1:] if _is_own(c, theirs))],
        )
        if len(ours) == 1 or len(ours) != len(_one_a_stage(theirs)):
            self._compare_all([self._trained_copy(ours)] * len(theirs), theirs)
            return
        stages = {c.layer.stage: own for c, own in zip(_one_a_stage(theirs), ours)}
        as_own, as_one = self._apart(), self._apart()
        as_own._compare_all([stages[copy.layer.stage] for copy in theirs], theirs)
        if as_own.findings.differences:
            as_one._compare_all([as_one._trained_copy(ours)] * len(theirs), theirs)
        is_one = as_own.findings.differences and not as_one.findings.differences
        self.findings.add(as_one.findings if is_one else as_own.findings)

    def _apart(self) -> ValueCheck:
        own = shallow_copy(self)
        own.findings = self.findings.blank()
        return own

    def _trained_copy(self, copies: Group) -> Copy:
        first = copies[0]
        if all(_are_equal(first.main, copy.main) for copy in copies[1:]):
            return next((copy for copy in copies if len(copies) > 1 and copy.has_moved), first)
        moved = [copy for copy in copies if copy.has_moved]
        if len(moved) > 1:
            self.findings.accept(f"lossy: {first.label}: the stages' copies have drifted apart")
            if self.changes.replicas != "mean":
                return moved[0]
            means = {
                r: list(map(views.mean, zip(*(c.roles[r] for c in moved)))) for r in moved[0].roles
            }
            return replace(moved[0], roles=means)
        self.findings.accept(f"a stage's unused copy of {first.label} is dropped")
        varied = [copy for copy in copies if not all(map(views.is_constant, copy.main))]
        candidates = moved or varied or copies
        return candidates[-1 if self.changes.shared_copy == "last" else 0]

    def _compare_all(self, expected: Group, theirs: Group) -> None:
        self._compare(theirs[0].label, expected[0], theirs[0])
        for wanted, later in zip(expected[1:], theirs[1:]):
            label = f"{later.label} on stage {later.layer.stage}"
            if wanted is expected[0] and self._was_never_used(later, theirs[0]):
                self.findings.accept(f"{label} is unused, and only the target has it")
            elif self.changes.like and not later.slots:  # as the target job itself saves it
                self._compare(label, wanted, later, with_state=False)
            else:
                self._compare(label, wanted, later)

    def _was_never_used(self, later: Copy, first: Copy) -> bool:
        """Only a job's own save has such a copy. A conversion gives every stage the trained one."""
        is_idle = not self.changes.is_conversion and bool(first.slots) and not later.has_moved
        return is_idle and not _are_equal(first.main, later.main)

    def _compare(self, label: str, ours: Copy, theirs: Copy, with_state: bool = True) -> None:
        expected = self._cast(ours, theirs)
        ceilings = {WEIGHT: expected.pop(CEILING, None)}
        ranks = [
            [role for role in roles if role.startswith(ON_RANK)]
            for roles in (expected, theirs.roles)
        ]
        if ranks[0] != ranks[1] and WEIGHT in expected:
            expected = {role: parts for role, parts in expected.items() if role not in ranks[0]}
            expected |= dict.fromkeys(ranks[1], expected[WEIGHT])
        for role in sorted(expected.keys() | theirs.roles.keys()):
            if not (role.startswith(WEIGHT) or (self.with_state and with_state)):
                continue
            if role not in expected:
                self._check_added(label, role, expected, ours, theirs)
            elif role in theirs.roles:
                pair = expected[role], theirs.roles[role]
                same(f"{label}: {spelled(role)}", *pair, self.findings, ceilings.get(role))
            elif role == EMA and not self.keeps_ema:
                self.findings.accept("lossy: the EMA state was left out")
            elif ours.slots and not theirs.slots and not ours.has_moved:
                self.findings.accept(f"{label}: its zero slots are dropped")
            else:
                self.findings.differ(f"{label}: the target lacks its {spelled(role)}")
        self._check_overflow(f"{label}: {WEIGHT}", ours)

    def _cast(self, ours: Copy, theirs: Copy) -> dict[str, list[View]]:
        dtype, roles = self.changes.dtype, dict(ours.roles)
        if self._is_widened_router(ours, theirs):
            self.findings.accept("routers are widened to float32, which changes no value")
            return {role: [views.cast(v, "float32") for v in own] for role, own in roles.items()}
        if dtype is None or WEIGHT not in roles or self._may_stay(ours, theirs):
            return roles
        exact = roles.pop(MASTER, roles[WEIGHT])
        roles[WEIGHT] = exact
        for role in [role for role in roles if role.startswith(WEIGHT)]:
            roles[role] = [views.cast(view, dtype) for view in roles[role]]
        if dtype in HALF:
            self.findings.accept(f"lossy: weights are rounded to {dtype}")
            if ours.slots or MASTER in ours.roles:
                roles[MASTER] = [views.cast(view, "float32") for view in exact]
        return roles

    def _is_widened_router(self, ours: Copy, theirs: Copy) -> bool:
        is_wider = ours.main[0].dtype in HALF and theirs.main[0].dtype == "float32"
        if not (is_wider and self.source.is_pytorch and self.target_family):
            return False
        # The target's library decides which tensors it keeps in float32.
        match = self.target_family.match(theirs.key)
        return match is not None and match.rule.float32

    def _may_stay(self, ours: Copy, theirs: Copy) -> bool:
        """Whether a cast leaves this tensor alone."""
        old, family = ours.main[0].dtype, self.source.family
        is_scale = ours.key.rpartition(".")[0] in self.quantised and not ours.key.endswith("bias")
        if not old.endswith(("16", "32", "64")) or "float" not in old or is_scale:
            return True
        found = family.match(ours.key) if family else None
        names = ours.parameter.name + theirs.parameter.name + (found.rule.name if found else "")
        is_wide = self.is_mixed or "_norm" in names or bool(found and found.rule.float32)
        return old == theirs.main[0].dtype == "float32" and is_wide and not self.changes.cast_all

    def _check_overflow(self, label: str, ours: Copy) -> None:
        if self.changes.dtype and (label, "infinity") in self.findings.odd_values:
            blocks = ((view.read(box), view.dtype) for view in ours.main for box in view.boxes())
            if not any("infinity" in views.odd_values(*block) for block in blocks):
                self.findings.differ(f"{label} overflows to infinity in {self.changes.dtype}")

    def _check_added(
        self, label: str, role: str, expected: dict[str, list[View]], ours: Copy, theirs: Copy
    ) -> None:
        added = theirs.roles[role]
        if role == MASTER and WEIGHT in expected:
            origins = (ours.roles[WEIGHT], expected[WEIGHT])
            is_harmless = any(
                _are_equal([views.cast(v, "float32") for v in o], added) for o in origins
            )
        elif role == WEIGHT or ours.slots:
            is_harmless = False
        elif theirs.is_elementwise(role):
            is_harmless = all(map(views.is_zero, added))
        else:  # The beta powers of another parameter.
            others = (copy.roles[role] for copy in self.trained if role in copy.roles)
            is_harmless = any(_are_equal(other[:1], added) for other in others)
        if not is_harmless:
            self.findings.differ(
                f"{label}: only the target has a {spelled(role)}, and it is not blank"
            )
        elif role == MASTER and ours.slots:
            self.findings.accept("master weights were added, equal to the weights")
        else:
            self.findings.accept(f"{label}: zero slots were added")


def _one_a_stage(group: Group) -> Group:
    return list({copy.layer.stage: copy for copy in reversed(group)}.values())[::-1]


def _is_own(copy: Copy, group: Group) -> bool:
    """Whether it has bytes of its own in the files."""
    return copy.parameter.state != group[0].parameter.state
