"""Checks that the target's tensors have the names by which its job will look for their state.

A name is a prefix and a number. Each stage counts each prefix on its own, entry after entry. So the
steps between the source's entries must come back between the same entries in the target.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from ..extract import Extraction
from ..model.job import Job
from ..model.model import Adapter
from .copies import Copy
from .findings import Findings
from .matching import Group, GroupPair

_NEW_NEIGHBOURS = "the tensor names of layers that share a stage for the first time"
_NAME = re.compile(r"(.+?)_(\d+)(\.[wb]_\d+)(_deepcopy_\d+)*")
_PADDLES_OWN = re.compile(r"linear|embedding|create_parameter|conv\w+|\w+_norm\w*")


@dataclass
class _EntryNumbers:
    """The numbers that one entry has taken from one counter, by key."""

    identity: str
    numbers: dict[str, int]
    label: str
    is_block: bool

    @cached_property
    def low(self) -> int:
        return min(self.numbers.values())

    @cached_property
    def shape(self) -> frozenset[tuple[str, int]]:
        return frozenset((key, number - self.low) for key, number in self.numbers.items())


NumbersByStage = list[list[_EntryNumbers]]


def check_names(
    source: Extraction, target: Extraction, pairs: list[GroupPair], findings: Findings
) -> None:
    trained = [(ours, theirs) for ours, theirs in pairs if any(copy.slots for copy in theirs)]
    if _builds_other_classes(source, target, trained):
        findings.unchecked["the tensor names, since the two jobs build other classes of layer"] = (
            None
        )
        return
    for ours, theirs in trained:
        old, new = ours[0].parameter.name, theirs[0].parameter.name
        if _stem(old) != _stem(new):
            findings.differ(f"{theirs[0].label} is named {new}, which cannot come from {old}")
    before, after = (_by_prefix([(pair[0][0], pair[side]) for pair in pairs]) for side in (0, 1))
    for prefix in sorted(before.keys() & after.keys()):
        _check_counter(prefix, before[prefix], after[prefix], source.job, target.job, findings)


def _stem(name: str) -> str:
    return re.sub(r"_\d+(?=\.[wb]_|_deepcopy|$)", "", name)


def _builds_other_classes(
    source: Extraction, target: Extraction, pairs: Sequence[tuple[Group, Group]]
) -> bool:
    old, new = source.job, target.job
    names = [copy.parameter.name for pair in pairs for group in pair for copy in group]
    depends_on_mp = any("parallel" in name for name in names) or source.model.config is not None
    return (
        not all(names)
        or isinstance(source.model, Adapter)
        or isinstance(target.model, Adapter)
        or old.library != new.library
        or (old.files.has_whole_tensors and not source.model.has_pipeline_keys)
        or (depends_on_mp and (old.mp.value > 1) != (new.mp.value > 1))
        or any(
            _stem(a[0].parameter.name).count("_pipe") != _stem(b[0].parameter.name).count("_pipe")
            for a, b in pairs
        )
    )


def _by_prefix(groups: list[tuple[Copy, Group]]) -> dict[str, NumbersByStage]:
    """For each prefix and stage, the entries in the order of construction."""
    found: dict[str, dict[int, dict[tuple[int, str], _EntryNumbers]]] = defaultdict(
        lambda: defaultdict(dict)
    )
    for origin, group in groups:
        identity = origin.layer.shared_name or str(origin.layer.index)
        for copy in {c.layer.stage: c for c in reversed(group) if not c.tied_to}.values():
            name = _NAME.fullmatch(copy.parameter.name)
            if name and copy.layer.index >= 0:
                blank = _EntryNumbers(identity, {}, copy.label, origin.block is not None)
                entry = found[name[1]][copy.layer.stage].setdefault(
                    (copy.layer.index, identity), blank
                )
                entry.numbers[origin.parameter.key] = int(name[2])
    return {
        prefix: [[entries[place] for place in sorted(entries)] for entries in stages.values()]
        for prefix, stages in found.items()
    }


def _check_counter(
    prefix: str,
    before: NumbersByStage,
    after: NumbersByStage,
    old: Job,
    new: Job,
    findings: Findings,
) -> None:
    known = {(entry.identity, entry.low) for stage in before for entry in stage}
    moved = [
        entry for stage in after for entry in stage if (entry.identity, entry.low) not in known
    ]
    restarts = len({low for _, low in known}) < len(known)
    is_shown = len({frozenset(entry.identity for entry in stage) for stage in before}) > 1
    if "keep" in (old.naming.rule.value, new.naming.rule.value) or (is_shown and not restarts):
        faults = [f"{entry.label} has not kept its name" for entry in moved]
    elif not (is_shown or moved or _PADDLES_OWN.fullmatch(prefix)):
        faults = []  # Its author may have chosen these names.
    else:
        step = (new.naming.steps.value | old.naming.steps.value).get(prefix)
        faults = list(_faults_in_counting(prefix, before, after, step, findings))
    for fault in faults:
        findings.differ(f"{fault}, so the job will look for its state under another")


def _faults_in_counting(
    prefix: str,
    before: NumbersByStage,
    after: NumbersByStage,
    block_step: int | None,
    findings: Findings,
) -> Iterator[str]:
    # A ready-made layer was built before all others, on every rank, and keeps its number.
    ready = {b.identity: b.low for stage in before for b in stage if b.low < stage[0].low}
    shapes = {entry.identity: entry.shape for stage in before for entry in stage}
    before = [[entry for entry in stage if entry.identity not in ready] for stage in before]
    source_steps = _NumberSteps(before)
    first_numbers = {stage[0].low for stage in before if stage}
    for stage in after:
        for entry in stage:
            if (
                entry.shape != shapes.get(entry.identity)
                or ready.get(entry.identity, entry.low) != entry.low
            ):
                yield f"{entry.label} is numbered otherwise than in the source"
        counted = [entry for entry in stage if entry.identity not in ready]
        if counted and counted[0].low not in first_numbers:
            yield f"{counted[0].label} starts its stage's {prefix} names at {counted[0].low}"
        for first, second in pairwise(counted):
            step, seen = second.low - first.low, source_steps.look_up(first, second)
            if first.is_block and second.is_block and block_step:
                seen = {block_step}
            if step not in seen if seen else second.low <= max(first.numbers.values()):
                yield f"{second.label} has a name {step} numbers after that of the entry before it"
            elif not seen:
                findings.unchecked[_NEW_NEIGHBOURS] = None


class _NumberSteps:
    """How far the numbers advance between the entries that are neighbours in the source."""

    def __init__(self, stages: NumbersByStage) -> None:
        self._by_identity: dict[Hashable, set[int]] = defaultdict(set)
        self._by_shape: dict[Hashable, set[int]] = defaultdict(set)
        for stage in stages:
            for first, second in pairwise(stage):
                step = second.low - first.low
                self._by_identity[first.identity, second.identity].add(step)
                self._by_shape[first.shape, second.shape].add(step)

    def look_up(self, first: _EntryNumbers, second: _EntryNumbers) -> set[int]:
        """Returns the steps between these very entries, or else between like ones."""
        exact_steps = self._by_identity.get((first.identity, second.identity))
        return exact_steps or self._by_shape.get((first.shape, second.shape), set())
