"""Compares the bits of one tensor of the model, in all its uses and with all its state."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from msgspec.structs import replace

from ..errors import InputError
from ..formats.manifest import Changes
from ..formats.pickle_reader import parse_pickle
from ..model.checkpoint import MASTER, WEIGHT, Checkpoint, Parameter, Value, on_rank
from ..model.notes import Notes
from ..model.values import Reader, is_zero, same_bits
from ..rules.pairing import Tied
from ..segment.replicas import Replicas
from ..segment.ties import one_of
from .findings import Findings


def compare_extras(source: Checkpoint, target: Checkpoint, findings: Findings) -> None:
    for key in sorted(source.optimizer_extras.keys() | target.optimizer_extras.keys()):
        saved = [c.optimizer_extras.get(key) for c in (source, target)]
        if saved[0] != saved[1]:
            first, second = (str(parse_pickle(data))[:120] if data else "missing" for data in saved)
            findings.differ(f"{key} differs: {first} against {second}")
    for name in ("step", "epoch"):
        ours, theirs = getattr(source, name), getattr(target, name)
        is_lost = theirs is None and source.layout == target.layout == "fleet"
        if ours is not None and ours != theirs and (theirs is not None or is_lost):
            findings.differ(f"the {name} differs: {ours} against {theirs}")


@dataclass
class ValueCheck:
    reader: Reader
    findings: Findings
    with_state: bool
    changes: Changes
    scalars: dict[str, list[Value]]
    """The source's beta powers and the like, by role, which added slots must take theirs from."""

    def compare(self, ours: Tied, theirs: Tied) -> None:
        """Each stage keeps its own copy, or all have the one that training used."""
        own = [use.parameter for use in ours.uses]
        if not (len(own) == len(theirs.uses) > 1 and ours.is_apart and theirs.is_apart):
            self._compare_uses([self._merged(ours)] * len(theirs.uses), theirs, has_one_copy=True)
            return
        as_own, as_merged = (dataclasses.replace(self, findings=Findings()) for _ in range(2))
        as_own._compare_uses(own, theirs)
        found = as_own.findings
        if found.differences:  # The target may have come by way of a layout with one copy.
            as_merged._compare_uses([as_merged._merged(ours)] * len(own), theirs)
            found = found if as_merged.findings.differences else as_merged.findings
        self.findings.add(found)

    def _compare_uses(
        self, expected: list[Parameter], theirs: Tied, has_one_copy: bool = False
    ) -> None:
        first, key = theirs.first.parameter, f"{theirs.first.key} (a later use)"
        self._compare(theirs.first.key, expected[0], first)
        for wanted, (_, later) in zip(expected[1:], theirs.later):
            if wanted is expected[0] and later.state == first.state:
                continue
            if has_one_copy and self._was_never_trained(later, first):
                self.findings.accept(f"{key} is unused, and only the target has it")
            elif self.changes.like and not later.is_trained:  # as the target job itself saves it
                self._compare(key, replace(wanted, state={WEIGHT: wanted.state[WEIGHT]}), later)
            else:
                self._compare(key, wanted, later)

    def _was_never_trained(self, later: Parameter, first: Parameter) -> bool:
        """A tied copy keeps up with the first. One that no step reads stays as it was made."""
        if self.changes.like or not first.is_trained or WEIGHT not in later.state:
            return False
        is_idle = not later.is_trained or self._is_blank(later)
        return is_idle and not self._equal(first.state[WEIGHT], later.state[WEIGHT])

    def _merged(self, ours: Tied) -> Parameter:
        notes, merged = Notes(), ours.first.parameter
        replicas = Replicas(self.reader, self.changes.replicas, notes)
        for later in ours.later:
            try:
                merged = one_of(ours.first.key, merged, later.parameter, replicas, notes)
            except InputError as error:
                self.findings.differ(str(error).splitlines()[0])
        for line in (*notes.notices, *(f"lossy: {loss}" for loss in notes.losses)):
            self.findings.accept(line)
        return merged

    def _compare(self, key: str, ours: Parameter, theirs: Parameter) -> None:
        roles = {role for role in (*ours.state, *theirs.state) if self.with_state or role == WEIGHT}
        for role in sorted(roles):
            if role not in ours.state:
                self._check_added(key, role, ours, theirs)
            elif role in theirs.state:
                self._same(f"{key}: {_spelled(role)}", ours.state[role], theirs.state[role])
            elif not theirs.is_trained and self._is_blank(ours):
                self.findings.accept(f"{key}: its zero slots are dropped")
            else:
                self.findings.differ(f"{key}: the target lacks its {_spelled(role)}")
        has_own = len(ours.copies) == len(theirs.copies)
        for rank, copy in enumerate(theirs.copies):
            if copy != theirs.state[WEIGHT] and WEIGHT in ours.state:
                expected = ours.copies[rank] if has_own else ours.state[WEIGHT]
                self._same(f"{key} on sharding rank {rank}", expected, copy)

    def _is_blank(self, parameter: Parameter) -> bool:
        roles = parameter.state.keys() - {WEIGHT, MASTER}
        moments = [t for r in roles if parameter.is_elementwise(r) for t in parameter.state[r]]
        return bool(moments) and all(is_zero(self.reader, moment) for moment in moments)

    def _check_added(self, key: str, role: str, ours: Parameter, theirs: Parameter) -> None:
        value = theirs.state[role]
        if role == MASTER and WEIGHT in ours.state:
            is_harmless = self._equal(tuple(t.cast("float32") for t in ours.state[WEIGHT]), value)
        elif role == WEIGHT or ours.is_trained:
            is_harmless = False
        elif theirs.is_elementwise(role):
            is_harmless = all(is_zero(self.reader, tensor) for tensor in value)
        else:
            is_harmless = any(self._equal(known, value) for known in self.scalars.get(role, ()))
        if not is_harmless:
            self.findings.differ(
                f"{key}: only the target has a {_spelled(role)}, and it is not blank"
            )
        elif role == MASTER and ours.is_trained:
            self.findings.accept("master weights were added, equal to the weights")
        else:
            self.findings.accept(f"{key}: zero slots were added")

    def _equal(self, ours: Value, theirs: Value) -> bool:
        ranks = range(max(len(ours), len(theirs)))
        return all(same_bits(self.reader, on_rank(ours, n), on_rank(theirs, n)) for n in ranks)

    def _same(self, label: str, ours: Value, theirs: Value) -> None:
        self.findings.tensors += 1
        self.findings.bytes += sum(tensor.nbytes for tensor in theirs)
        if not self._equal(ours, theirs):
            kinds = f": {ours[0]} against {theirs[0]}" if str(ours[0]) != str(theirs[0]) else ""
            self.findings.differ(f"{label} differs{kinds}")


def _spelled(role: str) -> str:
    return "master weight" if role == MASTER else role


def scalars_of(checkpoint: Checkpoint) -> dict[str, list[Value]]:
    found: dict[str, dict[Value, None]] = {}
    for _, parameter in checkpoint.parameters():
        for role, value in parameter.state.items():
            if not parameter.is_elementwise(role):
                found.setdefault(role, {})[value] = None
    return {role: list(values) for role, values in found.items()}
