"""Brings a source and its target to one form, in which their tensors can be paired.

The same weights can be stored in many forms: under PyTorch's keys or those of a Paddle library,
whole or in tensor-parallel (mp) parts, and with sublayers such as q, k and v fused or apart. What
must be undone is worked out from the two sides, since the target may have no manifest.

A family describes an architecture, and a build is a family as one library builds it. The plain form
has the architecture's own keys, without a library's renames and fusions. A `Side` is the source or
the target. Its `copies` are each pipeline stage's copies of the parameters, with tensors by role
(weight, master weight or optimizer slot). The plan lists the conversion's steps, and rules are the
user's edits from a rules file. `mp` and `model.family` are Facts: a `.value` and how it is known.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from ..evidence.family import load_build
from ..families.catalog import (
    find_fusions_unknown_to_transformers,
    is_translatable,
    load_job_family,
)
from ..families.family import Family
from ..model import steps
from ..model.rule import Rule
from ..model.steps import Step, find_step
from . import views
from .builds import undo_library_build, undo_rearrangement
from .classifiers import match_classifier_layer
from .copies import Copy
from .expectations import Expectations
from .findings import Findings
from .lora_jobs import leave_out_frozen_base
from .pytorch_form import (
    add_router_biases,
    convert_to_paddle_keys,
    match_pytorch_head,
    pair_rope_as_pytorch,
)
from .rules import apply_rule, unfuse_sublayers
from .sides import Side, are_of_different_kinds

_SHAPE_CHANGING_STEPS = (steps.ApplyRules, steps.ResizeVocabulary, steps.MergeLora)
"""Verify redoes these steps on whole tensors, if the conversion did them on whole tensors."""


class CommonForm:
    """Changes the copies of both sides, in three phases.

    `prepare` gives both sides Paddle's keys, and joins their parts if need be. Rules and a new
    vocabulary size then change the source. Last, `finish` undoes what the sides still differ in.
    """

    def __init__(
        self,
        source: Side,
        target: Side,
        plan: Sequence[Step],
        expected: Expectations,
        findings: Findings,
    ) -> None:
        self._source = source
        self._target = target
        self._expected = expected
        """`expected` says what the conversion was meant to do, such as averaging replicas."""
        self._findings = findings
        """`findings` collects the results. Its `accept` records a note that is not a failure."""
        self._has_rules = find_step(plan, steps.ApplyRules) is not None
        self._is_resized = find_step(plan, steps.ResizeVocabulary) is not None
        self._needs_whole_tensors = any(
            step.needs_whole_tensors for step in plan if isinstance(step, _SHAPE_CHANGING_STEPS)
        )
        self._needs_plain_form = False
        self._keeps_replicas = False
        self._is_prepared = False
        self._can_be_matched = False
        """This is set once the sides look like one model, whose tensors are worth pairing."""
        self._do_builds_differ = False
        """This is set if two different libraries have built the sides."""

    def require_whole_tensors(self) -> None:
        self._needs_whole_tensors = True

    def require_plain_form(self) -> None:
        """Has all forms undone, so that the target ends in one form whatever its source has."""
        self._needs_plain_form = True
        self._needs_whole_tensors = True

    def keep_replicas(self) -> None:
        """Has a join leave each rank's replica of an unsplit tensor in the source."""
        self._keeps_replicas = True

    def drop_frozen_base(self) -> None:
        """Drops the source's base model, if the target is just the adapter extracted from it."""
        self._source.copies = leave_out_frozen_base(self._source, self._target, self._findings)

    def prepare(self) -> None:
        """Gives both sides Paddle's keys, and whole tensors if need be. Later calls do nothing.

        It also does nothing if only one side is a PEFT adapter, or only one is split for serving,
        since their tensors do not pair one to one. `adapter_forms.py` compares such adapters by
        what they compute, so whatever a rule has changed in them shows as a difference.
        """
        source = self._source
        target = self._target
        if self._is_prepared or are_of_different_kinds(source.checkpoint, target.checkpoint):
            return
        self._is_prepared = True
        self.drop_frozen_base()
        self._assign_families()
        self._give_paddle_keys()
        # Rules can rename any key, so with rules, keys that look unrelated prove nothing.
        self._can_be_matched = self._has_rules or _are_related(source, target)
        if not self._can_be_matched:
            return
        self._do_builds_differ = self._needs_plain_form or _are_built_differently(source, target)
        if self._needs_whole_tensors or self._do_builds_differ or _do_parts_differ(source, target):
            self._join_tensor_parallel()

    def apply_rules(self, rules: Sequence[Rule]) -> None:
        self.prepare()
        if not self._can_be_matched:
            return
        source = self._source
        for rule in rules:
            source.copies = apply_rule(rule, source, self._findings)
        # The rules may have renamed the keys into another family's. But if the builds differ, the
        # source keeps its own, which `finish` has yet to undo.
        if not self._do_builds_differ:
            source.family = self._target.family or source.family

    def resize_vocabulary(self, size: int) -> None:
        self.prepare()
        if not self._can_be_matched:
            return
        split_rules = self._source.make_tp_split_rules()
        copies = []
        for copy in self._source.copies:
            axis = split_rules.find_vocabulary_axis(copy)
            if axis is not None and copy.shape[axis] != size:
                self._findings.accept(f"lossy: the vocabulary now has {size} rows")
                copy = copy.map_views(partial(views.resize_axis, axis=axis, length=size))
            copies.append(copy)
        self._source.copies = copies

    def finish(self) -> bool:
        """Undoes the differences of build and fusion that are left between the sides.

        Returns whether sublayers may have come, gone or been renamed.
        """
        self.prepare()
        if not self._can_be_matched:
            return False
        source = self._source
        target = self._target
        if self._do_builds_differ:
            _convert_to_plain_form(source)
            _convert_to_plain_form(target)
        fused_in_source = _find_fused_only_in(source, target)
        unfuse_sublayers(source, fused_in_source)
        fused_in_target = _find_fused_only_in(target, source)
        unfuse_sublayers(target, fused_in_target)
        # Libraries differ in how they transpose the output layer and in which buffers they save,
        # so both sides are brought to PyTorch's convention.
        if self._do_builds_differ or source.is_pytorch != target.is_pytorch:
            match_pytorch_head(source)
            match_pytorch_head(target)
            match_classifier_layer(source)
            match_classifier_layer(target)
        if source.is_pytorch != target.is_pytorch:
            pair_rope_as_pytorch(source)
            pair_rope_as_pytorch(target)
        if target.is_pytorch and not source.is_pytorch:
            add_router_biases(source)
        has_other_fusions = bool(fused_in_source or fused_in_target)
        return has_other_fusions or self._do_builds_differ or self._has_rules

    def _assign_families(self) -> None:
        """Gives each side its family and head counts, or the other side's where it has none."""
        source = self._source
        target = self._target
        source_family = _find_family(source)
        target_family = _find_family(target)
        source.family = source_family
        # Rules may rename keys, so the target's family need not fit the source until they have run.
        if source_family is None and not self._has_rules:
            source.family = target_family
        target.family = target_family or source_family
        source.heads = source.checkpoint.model.heads or target.checkpoint.model.heads
        target.heads = source.heads
        source.config = source.checkpoint.model.config or target.checkpoint.model.config
        target.config = target.checkpoint.model.config or source.config

    def _give_paddle_keys(self) -> None:
        if not self._needs_paddle_keys():
            return
        for side in (self._source, self._target):
            if side.is_pytorch:
                convert_to_paddle_keys(side, self._findings)

    def _needs_paddle_keys(self) -> bool:
        """Tells whether to translate PyTorch's keys. Two unchanged PyTorch models keep theirs."""
        model = self._source.checkpoint.model
        if self._needs_plain_form or not (self._source.is_pytorch and self._target.is_pytorch):
            return True
        # Rules and resizing are redone under Paddle's keys, if the family can translate to those.
        family = self._source.family
        has_paddles_rules = self._has_rules and not (family and family.file.edits_as_in_0_2_0)
        if (has_paddles_rules or self._is_resized) and is_translatable(model):
            return True
        # Sublayers that transformers cannot load fused are taken apart under Paddle's keys.
        return bool(find_fusions_unknown_to_transformers(model))

    def _join_tensor_parallel(self) -> None:
        """Joins each side's split tensors, and keeps one replica of the source's unsplit ones.

        If both sides have the same mp, a tensor that no family knows is left in its parts, and is
        compared rank by rank. So is one whose sections are sized by a config, if that is lacking.
        """
        source = self._source
        has_same_degree = source.checkpoint.job.mp.value == self._target.checkpoint.job.mp.value
        has_configs = all(side.checkpoint.model.config for side in (source, self._target))
        for side in (source, self._target):
            split_rules = side.make_tp_split_rules()
            copies = []
            for copy in side.copies:
                rule = split_rules.find_rule(copy) if has_same_degree else None
                is_known = rule is not None and (has_configs or not rule.widths_from)
                if not has_same_degree or is_known:
                    copy = split_rules.join_parts(copy)
                    if side is source and not self._keeps_replicas:
                        copy = self._keep_one_replica(copy)
                copies.append(copy)
            side.copies = copies

    def _keep_one_replica(self, copy: Copy) -> Copy:
        if all(len(replicas) == 1 for replicas in copy.roles.values()):
            return copy
        roles = {}
        for role, replicas in copy.roles.items():
            chosen = replicas[0]
            if not all(views.are_equal(chosen, other) for other in replicas[1:]):
                choice = "the first"
                if self._expected.averages_copies and "float" in chosen.dtype:
                    chosen = views.average(replicas)
                    choice = "their mean"
                self._findings.accept(
                    f"lossy: {copy.label}: its copies on the mp ranks differ, and {choice} is taken"
                )
            roles[role] = [chosen]
        return replace(copy, roles=roles)


def _find_family(side: Side) -> Family | None:
    """Returns the family as the side's library builds it, or in its plain form for PyTorch."""
    model = side.checkpoint.model
    job = side.checkpoint.job
    if not side.is_pytorch:
        return load_build(model, job)
    family = load_job_family(model, job)
    return family.plain if family else None


def _are_related(source: Side, target: Side) -> bool:
    """Tells whether these may be one model. Fusing changes a few keys, but never most of them."""
    if source.checkpoint.model.family.value == target.checkpoint.model.family.value:
        return True
    source_endings = _collect_key_endings(source)
    target_endings = _collect_key_endings(target)
    shared_count = len(source_endings & target_endings)
    return 2 * shared_count >= min(len(source_endings), len(target_endings))


def _collect_key_endings(side: Side) -> set[tuple[str, ...]]:
    """Returns the last two words of each key, such as `q_proj` and `weight`."""
    return {tuple(copy.key.split(".")[-2:]) for copy in side.copies}


def _are_built_differently(source: Side, target: Side) -> bool:
    """Tells whether the sides are one architecture, as two different libraries build it."""
    if not (source.family and target.family) or source.family.name != target.family.name:
        return False
    if source.is_pytorch or target.is_pytorch:
        return source.is_pytorch != target.is_pytorch
    # The root is the first word of the keys, and `build.keys` lists what a library renames.
    has_same_root = source.family.file.root == target.family.file.root
    if has_same_root and source.family.build.keys == target.family.build.keys:
        return False
    # A pipeline's keys have numbers in place of the names that the libraries differ in. So
    # all that can still differ is which sublayers each library always fuses.
    if source.checkpoint.model.has_pipeline_keys or target.checkpoint.model.has_pipeline_keys:
        return source.family.build.fused != target.family.build.fused
    return True


def _do_parts_differ(source: Side, target: Side) -> bool:
    """Tells whether a source rank's part of a tensor may differ from the same target rank's."""
    source_job = source.checkpoint.job
    target_job = target.checkpoint.job
    if source_job.mp.value != target_job.mp.value:
        return True
    # Some formats store one tensor for all ranks, not a part per rank, so they are compared whole.
    if source_job.files.has_whole_tensors or target_job.files.has_whole_tensors:
        return True
    return bool(_find_fused_only_in(source, target) or _find_fused_only_in(target, source))


def _find_fused_only_in(side: Side, other_side: Side) -> set[str]:
    """Returns the names of this side's fused sublayers that the other side has in another form."""
    if side.family is None:
        return set()
    fusable = side.family.fusable
    other_modules = other_side.collect_module_names()
    fused_names = set()
    for name in side.collect_module_names() & fusable.keys():
        # The other side may have it unfused (`q_proj`), or fused under another name.
        other_forms = {*fusable[name].parts, *fusable}
        if name not in other_modules and other_modules & other_forms:
            fused_names.add(name)
    return fused_names


def _convert_to_plain_form(side: Side) -> None:
    """Undoes a library's build. Libraries fuse in different orders, so every fusion is undone."""
    if side.family is None or side.is_pytorch:
        return
    side.copies = undo_library_build(side.copies, side.family)
    unfuse_sublayers(side, side.collect_module_names() & side.family.fusable.keys())
    for rearrangement in reversed(side.family.build.rearranged):
        side.copies = undo_rearrangement(side.copies, rearrangement, side.config)
    side.family = side.family.plain
