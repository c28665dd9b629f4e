"""Compares a target with its source.

The conversion's steps, such as a cast or a LoRA merge, are replayed on the source. Both sides are
then brought to one form: the same keys, the same fused sublayers and the same tensor-parallel
parts. Their tensors are paired and compared. Last come the configs, the side files (those without
tensors, such as a tokenizer) and the tensor names.

The manifest is the target's record of its conversion. An example is the job that is to load the
target, as --like or --model shows it. An `Extraction` is a checkpoint that has been read, and its
`storage` is its files. `expected` holds the differences that the steps are meant to cause.
A `Side` is a checkpoint with the list of its parameters' saved copies. `findings.differ` records a
failure, and `findings.accept` records something that the user should know but that is no fault.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

from ..errors import list_some
from ..extract import Extraction
from ..model.steps import Step
from .adapter_forms import compare_adapters
from .alone import ExampleJob, check_arrangement, check_duplicates, find_unequal_duplicates
from .config_kept import check_settings_kept, compare_token_ids
from .config_sizes import check_config_sizes
from .copies import list_copies
from .expectations import Expectations
from .findings import Findings
from .lora_jobs import check_lora_files
from .matching import GroupPair, match_tensors
from .means import expect_means, require_one_form
from .names import check_names
from .provenance import find_conversion
from .replay import Replay
from .request import check_request
from .settings import compare_configs, compare_progress
from .side_files import check_side_files
from .sides import Side, are_of_different_kinds
from .step_list import find_own_manifest
from .threads import Threads
from .values import ValueCheck

_MOST_ELEMENTS_OF_SMALL_TENSOR = 1 << 14


def compare_checkpoints(
    source: Extraction,
    target: Extraction,
    plan: Sequence[Step],
    findings: Findings,
    *,
    example: ExampleJob | None,
    adapter: Extraction | None,
    compares_configs: bool,
    averaged: Sequence[Extraction] = (),
) -> None:
    """Replays the plan's steps on the source, and reports where the target differs.

    `adapter` is the LoRA that a step merges, unless the source holds it. `averaged` are the
    checkpoints that a step averages the source with.
    """
    findings.assumptions = _list_open_assumptions(source, target, example)
    with Threads() as threads:
        for label in find_unequal_duplicates(source, threads):
            findings.accept(
                f"{label}: two copies in the source disagree, and the first is compared"
            )
        check_duplicates(target, threads, findings)

        source_side = Side(source, list_copies(source, threads))
        target_side = Side(target, list_copies(target, threads))
        adapter_side = Side(adapter, list_copies(adapter, threads)) if adapter else None
        replay = Replay(plan, source_side, target_side, adapter_side, findings)
        if averaged:
            require_one_form([*averaged, source], replay)
        replay.run()

        comparison = _Comparison(source, replay, threads, example, compares_configs)
        if are_of_different_kinds(source, target):  # For example, just one is a PEFT adapter.
            comparison.compare_adapter_forms()
        else:
            comparison.compare_models(averaged)


def _list_open_assumptions(
    source: Extraction, target: Extraction, example: ExampleJob | None
) -> list[str]:
    """Returns the assumptions of the conversion, which verify cannot settle either."""
    manifest = find_own_manifest(source, target)
    if manifest is None:
        return []
    if example:
        # The target is checked against this job, which settles each assumption that names --model
        # as its remedy.
        return [text for text in manifest.assumptions if "--model" not in text]
    return list(manifest.assumptions)


class _Comparison:
    """Holds the checks that follow the replay."""

    def __init__(
        self,
        source: Extraction,
        replay: Replay,
        threads: Threads,
        example: ExampleJob | None,
        compares_configs: bool,
    ) -> None:
        # This is the source as it was saved. The replay's source side has been changed.
        self.source = source
        self.target = replay.target.checkpoint
        self.replay = replay
        self.expected = replay.expected
        self.findings = replay.findings
        self.threads = threads
        self.example = example
        self.compares_configs = compares_configs
        # This is the target's manifest, if pp-adapt has made the target from this very source.
        self.direct_manifest = find_conversion(source, self.target.storage)

    def compare_adapter_forms(self) -> None:
        """Compares PEFT's adapter with a Paddle library's. Their tensors do not pair one to one."""
        _check_optimizer_is_kept(self.source, self.target, self.expected, self.findings)
        source_side = self.replay.source
        compare_adapters(source_side, self.replay.target, self.expected, self.findings)
        check_request(self.target, self.findings)
        # Side files are checked along with the configs, and that check needs the manifest.
        if self.direct_manifest and self.compares_configs:
            check_side_files(
                source_side.checkpoint,
                self.target.storage,
                self.direct_manifest,
                adapter=None,
                findings=self.findings,
            )

    def compare_models(self, averaged: Sequence[Extraction]) -> None:
        source = self.source
        target = self.target
        _check_optimizer_is_kept(source, target, self.expected, self.findings)
        have_optimizers = source.model.has_optimizer and target.model.has_optimizer
        compares_state = have_optimizers and not self.expected.drops_optimizer

        check_lora_files(source, target, self.findings)
        # This finishes bringing the sides to one form, which may unfuse or rename sublayers.
        has_other_sublayers = self.replay.form.finish()
        pairs = self._pair_tensors()
        if self.expected.average:
            pairs = expect_means(pairs, self.expected.average, averaged, self.replay, self.threads)
        self._compare_values(pairs, compares_state)
        if self.compares_configs:
            self._compare_configs_and_side_files()
        if compares_state:
            is_same_layout = source.layout is target.layout
            compare_progress(source.model, target.model, is_same_layout, self.findings)
        # The source is passed only if the target was converted directly from it.
        direct_source = source if self.direct_manifest else None
        check_arrangement(target, direct_source, self.example, self.findings)
        if compares_state and target.job.files.finds_state_by_name:
            self._check_tensor_names(pairs, has_other_sublayers)

    def _pair_tensors(self) -> list[GroupPair]:
        """Returns the tensors that both sides have, and reports the others."""
        replay = self.replay
        matching = match_tensors(replay.source, replay.target, self.expected.follows_example)
        if matching.only_in_source:
            labels = list_some(group[0].label for group in matching.only_in_source)
            self.findings.differ(f"{self.target.storage} lacks {labels}")
        if matching.only_in_target:
            labels = list_some(group[0].label for group in matching.only_in_target)
            self.findings.differ(f"{self.source.storage} lacks {labels}")
        return matching.pairs

    def _compare_values(self, pairs: list[GroupPair], compares_state: bool) -> None:
        replay = self.replay
        check = ValueCheck(replay.source, replay.target.family, self.expected, compares_state)

        def compare_batch(batch: list[GroupPair]) -> Findings:
            batch_findings = self.findings.make_blank()  # Threads must not share their findings.
            for pair in batch:
                check.compare_pair(pair, batch_findings)
            return batch_findings

        # Small tensors keep a thread in Python, where it would only hold the others up.
        batches = []
        for is_small, neighbours in groupby(pairs, key=_is_small):
            if is_small:
                batches.append(list(neighbours))
            else:
                batches += [[pair] for pair in neighbours]
        for batch_findings in self.threads.map(compare_batch, batches):
            self.findings.add(batch_findings)
        self.findings.warn_of_non_finite()

    def _compare_configs_and_side_files(self) -> None:
        source = self.replay.source
        target = self.replay.target
        findings = self.findings
        compare_configs(source, target, self.expected, findings)
        confirmed_sizes = check_config_sizes(
            source.checkpoint, self.target, self.expected, self.threads, findings
        )
        if self.direct_manifest is None:
            compare_token_ids(source, target, findings)
            return
        check_settings_kept(
            source, target, self.direct_manifest, self.expected, confirmed_sizes, findings
        )
        adapter = self.replay.adapter.checkpoint if self.replay.adapter else None
        check_side_files(
            source.checkpoint, self.target.storage, self.direct_manifest, adapter, findings
        )

    def _check_tensor_names(self, pairs: list[GroupPair], has_other_sublayers: bool) -> None:
        """Checks the names, such as linear_3.w_0, by which a job finds each optimizer state."""
        # With an example, `check_arrangement` has already compared the names with the job's own.
        # The check is also skipped once verification has failed on another difference.
        if self.example or self.findings.differences:
            return
        if self.expected.follows_example:  # The conversion was run with --like or --model.
            self.findings.leave_unchecked("the tensor names, which came from the target job")
        elif has_other_sublayers:
            self.findings.leave_unchecked("the tensor names, which follow a change of form")
        else:
            check_names(self.source, self.target, pairs, self.findings)


def _is_small(pair: GroupPair) -> bool:
    return pair.target[0].parameter.main_tensor.size <= _MOST_ELEMENTS_OF_SMALL_TENSOR


def _check_optimizer_is_kept(
    source: Extraction, target: Extraction, expected: Expectations, findings: Findings
) -> None:
    """Reports optimizer state that only one side has, unless it was meant to be left out."""
    if source.model.has_optimizer == target.model.has_optimizer:
        return
    # `needs_optimizer` means that the target must have the state, whatever its format.
    is_weights_only_layout = (
        not target.job.files.can_hold_optimizer and not expected.needs_optimizer
    )
    if source.model.has_optimizer and (expected.drops_optimizer or is_weights_only_layout):
        findings.accept("lossy: the optimizer state was left out")
    elif not expected.drops_optimizer and (_has_slots(source) or _has_slots(target)):
        # An optimizer without any per-parameter tensors does not count as a difference.
        stateless = target if source.model.has_optimizer else source
        findings.differ(
            f"{stateless.storage} has no optimizer state: --weights_only compares the rest"
        )


def _has_slots(checkpoint: Extraction) -> bool:
    """Tells whether any parameter has optimizer tensors, such as moments."""
    return any(parameter.is_trained for _, parameter in checkpoint.model.parameters())
