"""Compares the bits of one tensor of the model, in all its copies and with all its state.

A layer that pipeline stages share has a copy on each of them. A copy holds one tensor for each of
its roles: the weight, the float32 master weight, the moving average (EMA) and the optimizer's
slots, such as the moments. A tensor is a list of parts, one for each tensor-parallel rank.
A copy's `main_parts` are those of its weight or, if it has none, of a slot of the same shape.

A conversion may add *blank* state, which has the values that a job would initialise it with. It may
also drop state that training never updated. The *trained* copy is one with nonzero moments.

A `Group` lists the copies of one tensor. `Expectations` say what the conversion has done, and
`Findings` collect the result: `differ` records an error, and `accept` an allowed difference.
"""

from __future__ import annotations

from msgspec.structs import replace

from ..families.family import Family
from ..model.model import EMA, MASTER, WEIGHT
from . import views
from .casts import CastRules, Roles
from .copies import CEILING, ON_RANK, Copy, describe_role, is_weight
from .expectations import Expectations
from .findings import Findings
from .matching import Group, GroupPair
from .sides import Side
from .sizes import compare_tensor, get_rank_view
from .views import View


class ValueCheck:
    """Compares pairs of tensors. It never changes, so several threads may use it at once."""

    def __init__(
        self,
        source: Side,
        target_family: Family | None,
        expected: Expectations,
        compares_state: bool,
    ) -> None:
        self._expected = expected
        self._compares_state = compares_state
        self._casts = CastRules(source, target_family, expected)
        self._copies_with_slots = [copy for copy in source.copies if copy.slots]

    def compare_pair(self, pair: GroupPair, findings: Findings) -> None:
        """Compares a tensor's copies, which are right in either of two ways.

        Each stage may keep its own copy from the source, or all may have the source's trained copy.
        """
        source_copies = _keep_first_of_each_stage(pair.source)
        target_copies = _drop_aliases(pair.target)
        target_stages = [copy.layer.stage for copy in _keep_first_of_each_stage(target_copies)]
        # With one source copy both ways are the same, and unequal counts cannot be paired.
        if len(source_copies) == 1 or len(source_copies) != len(target_stages):
            self._compare_with_trained_copy(source_copies, target_copies, findings)
            return

        # The stage numbers may have changed, so the copies are paired in order.
        source_by_stage = dict(zip(target_stages, source_copies))
        origins = [source_by_stage[copy.layer.stage] for copy in target_copies]
        per_stage_findings = findings.make_blank()
        self._compare_copies(origins, target_copies, per_stage_findings)
        if per_stage_findings.differences:
            trained_copy_findings = findings.make_blank()
            self._compare_with_trained_copy(source_copies, target_copies, trained_copy_findings)
            if not trained_copy_findings.differences:
                findings.add(trained_copy_findings)
                return
        findings.add(per_stage_findings)

    def _compare_with_trained_copy(
        self, source_copies: Group, target_copies: Group, findings: Findings
    ) -> None:
        trained_copy = self.choose_trained_copy(source_copies, findings)
        self._compare_copies([trained_copy] * len(target_copies), target_copies, findings)

    def choose_trained_copy(self, copies: Group, findings: Findings) -> Copy:
        """Returns the copy that a conversion keeps, where it keeps one for all stages."""
        first = copies[0]
        if len(copies) == 1:
            return first
        trained_copies = [copy for copy in copies if copy.has_been_trained()]
        if _have_equal_weights(copies):
            return trained_copies[0] if trained_copies else first
        if len(trained_copies) > 1:
            findings.accept(f"lossy: {first.label}: the stages' copies have drifted apart")
            if self._expected.averages_copies:
                return _average_copies(trained_copies)
            return trained_copies[0]

        findings.accept(f"a stage's unused copy of {first.label} is dropped")
        if trained_copies:
            return trained_copies[0]
        return self._choose_by_values(copies)

    def _choose_by_values(self, copies: Group) -> Copy:
        """Chooses among copies whose optimizer state shows no training.

        A copy whose elements are all equal still has its initial value, and so was never used.
        Of the others, the conversion takes the first stage's or the last stage's.
        """
        candidates = [copy for copy in copies if not _is_constant(copy)] or copies
        return candidates[-1] if self._expected.takes_last_stage else candidates[0]

    def _compare_copies(self, origins: Group, target_copies: Group, findings: Findings) -> None:
        """Compares each of the target's copies with the source's copy at the same position."""
        first = target_copies[0]
        self._compare_copy(first.label, origins[0], first, self._compares_state, findings)
        for origin, later in zip(origins[1:], target_copies[1:]):
            label = f"{later.label} on stage {later.layer.stage}"
            # If both copies come from one source copy, the later may be an unused extra one.
            if origin is origins[0] and self._is_unused_copy(later, first):
                findings.accept(f"{label} is unused, and only the target has it")
                continue
            # The job of --like or --model may save a shared layer's state on its first stage alone.
            may_lack_state = self._expected.follows_example and not later.slots
            compares_state = self._compares_state and not may_lack_state
            self._compare_copy(label, origin, later, compares_state, findings)

    def _is_unused_copy(self, later: Copy, first: Copy) -> bool:
        """Tells whether a later stage's copy was never trained, and so differs from the first.

        A training job may save such a copy, so it is allowed unless the expectations forbid it.
        """
        if self._expected.has_only_trained_copies:
            return False
        # Training shows only in the slots, so without any, no copy can be called unused.
        if not first.slots or later.has_been_trained():
            return False
        return not _are_equal(first.main_parts, later.main_parts)

    def _compare_copy(
        self, label: str, source: Copy, target: Copy, compares_state: bool, findings: Findings
    ) -> None:
        expected_roles = self._casts.predict_roles(source, target, findings)
        # A weight with a merged LoRA may round either way. The ceiling is its upper bound.
        weight_ceiling = expected_roles.pop(CEILING, None)
        expected_roles = _adapt_roles_to_sharding_ranks(expected_roles, target)
        for role in sorted(expected_roles.keys() | target.roles.keys()):
            if not (compares_state or is_weight(role)):
                continue
            if role not in expected_roles:
                is_blank = self._is_blank(role, expected_roles, source, target)
                _report_added_role(label, role, is_blank, source, findings)
            elif role not in target.roles:
                self._report_missing_role(label, role, source, target, findings)
            else:
                ceiling = weight_ceiling if role == WEIGHT else None
                role_label = f"{label}: {describe_role(role)}"
                compare_tensor(
                    role_label, expected_roles[role], target.roles[role], findings, ceiling
                )
        if compares_state:
            _check_uncuttable_slots(label, source, target, findings)
        self._check_overflow(f"{label}: {WEIGHT}", source, findings)

    def _report_missing_role(
        self, label: str, role: str, source: Copy, target: Copy, findings: Findings
    ) -> None:
        if role == EMA and self._expected.drops_ema:
            findings.accept("lossy: the EMA state was left out")
        elif source.slots and not target.slots and not source.has_been_trained():
            findings.accept(f"{label}: its zero slots are dropped")
        else:
            findings.differ(f"{label}: the target lacks its {describe_role(role)}")

    def _is_blank(self, role: str, expected_roles: Roles, source: Copy, target: Copy) -> bool:
        """Tells whether a tensor that the conversion added has its initial value."""
        added_parts = target.roles[role]
        if role == MASTER and WEIGHT in expected_roles:
            # A master weight may be taken from before a cast or from after it.
            weights = (source.roles[WEIGHT], expected_roles[WEIGHT])
            return any(_is_widened_weight(added_parts, parts) for parts in weights)
        # An added weight is never blank, and slots may be added only to a parameter that had none.
        if role == WEIGHT or source.slots:
            return False
        # Any slot that does not count the steps is a moment, or like one.
        if target.is_elementwise(role) or role in target.parameter.list_uncuttable_slots():
            return all(map(views.is_zero, added_parts))
        # Adam's beta powers depend on the step count, so an added one must equal that of another
        # parameter in the source.
        others = (copy.roles[role] for copy in self._copies_with_slots if role in copy.roles)
        return any(_are_equal(parts[:1], added_parts) for parts in others)

    def _check_overflow(self, label: str, source: Copy, findings: Findings) -> None:
        """Reports an infinity that a cast has made of a finite weight."""
        dtype = self._expected.dtype
        if dtype is None or (label, "infinity") not in findings.non_finite:
            return
        if "infinity" not in views.scan_for_non_finite(source.main_parts):
            findings.differ(f"{label} overflows to infinity in {dtype}")


def _check_uncuttable_slots(label: str, source: Copy, target: Copy, findings: Findings) -> None:
    """Reports a slot of its own shape that was kept, though a rank now holds another weight."""
    # `parameter` is as the files have it, so its main tensor is one mp rank's part.
    if source.parameter.main_tensor.size == target.parameter.main_tensor.size:
        return
    for role in source.parameter.list_uncuttable_slots():
        if role in target.roles:
            findings.differ(f"{label}: {role} describes the weight as it was cut in the source")


def _report_added_role(
    label: str, role: str, is_blank: bool, source: Copy, findings: Findings
) -> None:
    if not is_blank:
        findings.differ(
            f"{label}: only the target has a {describe_role(role)}, and it is not blank"
        )
    elif role == MASTER and source.slots:
        findings.accept("master weights were added, equal to the weights")
    else:
        findings.accept(f"{label}: zero slots were added")


def _adapt_roles_to_sharding_ranks(expected_roles: Roles, target: Copy) -> Roles:
    """Expects the weight itself on each of the target's sharding ranks, if the ranks change.

    Where each sharding rank has saved the weight too, that rank's tensor has an ON_RANK role.
    """
    source_ranks = [role for role in expected_roles if role.startswith(ON_RANK)]
    target_ranks = [role for role in target.roles if role.startswith(ON_RANK)]
    if source_ranks == target_ranks or WEIGHT not in expected_roles:
        return expected_roles
    roles = {role: parts for role, parts in expected_roles.items() if role not in source_ranks}
    for role in target_ranks:
        roles[role] = expected_roles[WEIGHT]
    return roles


def _keep_first_of_each_stage(group: Group) -> Group:
    first_copies: dict[int, Copy] = {}
    for copy in group:
        first_copies.setdefault(copy.layer.stage, copy)
    return list(first_copies.values())


def _drop_aliases(group: Group) -> Group:
    """Leaves out each later copy that points to the same bytes on disk as the first."""
    first, *later_copies = group
    separate_copies = [c for c in later_copies if c.parameter.state != first.parameter.state]
    return [first, *separate_copies]


def _average_copies(copies: Group) -> Copy:
    roles = {}
    for role in copies[0].roles:
        parts_by_rank = zip(*(copy.roles[role] for copy in copies))
        roles[role] = [views.average(parts) for parts in parts_by_rank]
    return replace(copies[0], roles=roles)


def _have_equal_weights(copies: Group) -> bool:
    return all(_are_equal(copies[0].main_parts, copy.main_parts) for copy in copies[1:])


def _is_widened_weight(master_parts: list[View], weight_parts: list[View]) -> bool:
    return _are_equal([views.cast(part, "float32") for part in weight_parts], master_parts)


def _is_constant(copy: Copy) -> bool:
    return all(map(views.is_constant, copy.main_parts))


def _are_equal(first_parts: list[View], second_parts: list[View]) -> bool:
    """Compares two tensors rank by rank. A list of one view stands for every rank."""
    for rank in range(max(len(first_parts), len(second_parts))):
        if not views.are_equal(get_rank_view(first_parts, rank), get_rank_view(second_parts, rank)):
            return False
    return True
