"""A second opinion on a conversion.

It shares the file readers and the family data with the converter, and nothing of the segmenter or
the changes. Each rule is stated again here, in NumPy.
"""

from __future__ import annotations

from dataclasses import replace

from ..conventions.names import is_buffer
from ..errors import some
from ..extract import Extraction
from ..formats.manifest import Manifest
from ..formats.manifest_changes import Changes
from ..model.files import PeftFiles
from ..model.job import Job
from ..model.model import WEIGHT, Model, ServingRanks
from . import views
from .arithmetic import averaged, dequantised
from .config_kept import check_settings_kept, compare_token_ids
from .config_sizes import check_config_sizes
from .copies import Copy, copies_of
from .findings import Findings
from .forms import Side, to_one_form
from .lora import compare_adapters, merged
from .lora_jobs import check_lora_files, leave_out_frozen_base
from .matching import match
from .names import check_names
from .owners import check_owners
from .placement import check_placement
from .provenance import find_conversion
from .request import check_request
from .settings import compare_configs, compare_progress
from .side_files import check_side_files
from .the_job import check_against_job
from .threads import Threads
from .untying import untie_if_asked
from .values import ValueCheck, spelled


def check_alone(found: Extraction, example: tuple[Model, Job] | None, findings: Findings) -> None:
    """What must hold within one checkpoint, beyond what reading it has checked."""
    _check_places(found, None, example, findings)
    if found.job.pipeline.is_whole.doubt and not example:
        findings.assumptions.append(str(found.job.pipeline.is_whole.doubt))
    with Threads() as reader:
        _check_consistency(found, reader, findings)
        for copy in copies_of(found, reader):
            findings.tensors += len(copy.parameter.state)
            for role, parts in copy.roles.items():
                blocks = ((view.read(box), view.dtype) for view in parts for box in view.boxes())
                for kind in sorted({kind for block in blocks for kind in views.odd_values(*block)}):
                    is_mask = kind == "infinity" and is_buffer(copy.parameter)
                    report = findings.accept if is_mask else findings.differ
                    report(f"{copy.label}: its {spelled(role)} holds {kind}")


def _disagreeing(found: Extraction, reader: Threads) -> list[str]:
    duplicates = [*found.storage.overlaps, *found.storage.duplicates]
    pairs = (
        (t.label, views.stored(reader, t.used), views.stored(reader, t.other)) for t in duplicates
    )
    return list(dict.fromkeys(label for label, *pair in pairs if not views.are_equal(*pair)))


def _check_consistency(found: Extraction, reader: Threads, findings: Findings) -> None:
    for label in _disagreeing(found, reader):
        findings.differ(f"{label}: two copies in {found.storage} disagree")


def _check_places(
    target: Extraction,
    source: Extraction | None,
    example: tuple[Model, Job] | None,
    findings: Findings,
) -> None:
    """`source` is the checkpoint that the target was converted from, if that is at hand."""
    check_request(target, findings)
    if example:
        check_against_job(target, *example, findings)
    else:
        check_placement(target, source, findings)
        check_owners(target, source, findings)


def compare(
    source: Extraction,
    target: Extraction,
    changes: Changes,
    example: tuple[Model, Job] | None,
    findings: Findings,
    adapter: Extraction | None = None,
    with_configs: bool = True,
) -> None:
    """`changes` is what was asked for. The result is worked out anew from that.

    `adapter` is the one to merge, unless the source holds it.
    """
    made = target.manifest.assumptions if target.manifest and changes.is_conversion else []
    # The job shows where everything belongs, but not what a family or a flag says it holds.
    findings.assumptions = [text for text in made if not example or "--model" not in text]
    with_state = _compares_state(source, target, changes, findings)
    conversion = find_conversion(source, target.storage)
    with Threads() as reader:
        for label in _disagreeing(source, reader):
            findings.accept(
                f"{label}: two copies in the source disagree, and the first is compared"
            )
        _check_consistency(target, reader, findings)
        ours, theirs = (Side(found, copies_of(found, reader)) for found in (source, target))
        ours.copies = _computed(ours, adapter, changes, reader, findings)
        if _are_of_different_forms(source, target):
            _compare_adapter_forms(
                ours, theirs, changes, conversion if with_configs else None, findings
            )
            return
        untie_if_asked(ours, theirs, changes, findings)
        check_lora_files(source, target, findings)
        ours.copies = leave_out_frozen_base(ours, theirs, findings)
        is_reformed = to_one_form(ours, theirs, changes, findings)
        pairs, only_ours, only_theirs = match(ours, theirs, changes.like)
        for groups, place in ((only_ours, target), (only_theirs, source)):
            if groups:
                findings.differ(f"{place.storage} lacks {some(group[0].label for group in groups)}")
        check = ValueCheck(
            ours, theirs.family, changes, with_state, target.job.files.can_hold_ema, findings
        )
        for found in reader.map(check.findings_of, pairs):
            findings.add(found)
    findings.accept_odd_values()
    if with_configs:
        _compare_configs_and_side_files(ours, theirs, changes, conversion, adapter, findings)
    if with_state:
        compare_progress(source.model, target.model, source.layout is target.layout, findings)
    _check_places(target, source if conversion else None, example, findings)
    has_names = with_state and target.job.files.finds_state_by_name
    if has_names and not example and not findings.differences:
        if changes.like or is_reformed:
            cause = "came from the target job" if changes.like else "follow a change of form"
            findings.unchecked[f"the tensor names, which {cause}"] = None
        else:
            check_names(source, target, pairs, findings)


def _compare_adapter_forms(
    source: Side, target: Side, changes: Changes, conversion: Manifest | None, findings: Findings
) -> None:
    compare_adapters(source, target, changes, findings)
    check_request(target.found, findings)
    if conversion:
        check_side_files(source.found, target.found.storage, conversion, None, findings)


def _compare_configs_and_side_files(
    source: Side,
    target: Side,
    changes: Changes,
    conversion: Manifest | None,
    adapter: Extraction | None,
    findings: Findings,
) -> None:
    """`conversion` is the target's manifest, if pp-adapt has made the target from this source."""
    compare_configs(source, target, changes, findings)
    with Threads() as reader:
        confirmed_sizes = check_config_sizes(source.found, target.found, changes, reader, findings)
    if conversion:
        check_settings_kept(source, target, conversion, confirmed_sizes, findings)
        check_side_files(source.found, target.found.storage, conversion, adapter, findings)
    else:
        compare_token_ids(source, target, findings)


def _computed(
    source: Side, adapter: Extraction | None, changes: Changes, reader: Threads, findings: Findings
) -> list[Copy]:
    """The source with the weights that it should give, before any of them is moved."""
    copies = averaged(source.copies, changes, findings) if changes.from_ema else source.copies
    if source.is_pytorch:
        weights = {copy.key: copy.main[0] for copy in copies}
        weights = dequantised(weights, source.found.model.config, changes.dtype, findings)
        copies = [replace(c, roles={WEIGHT: [weights[c.key]]}) for c in copies if c.key in weights]
    if not changes.merge_lora:
        return copies
    source.copies = copies
    lora = Side(adapter, copies_of(adapter, reader)) if adapter else source
    return merged(source, lora, changes, findings)


def _are_of_different_forms(source: Extraction, target: Extraction) -> bool:
    """Tells whether just one of the two is PEFT's adapter, or just one is cut for serving."""
    is_one_peft = isinstance(source.job.files, PeftFiles) != isinstance(target.job.files, PeftFiles)
    is_one_cut = isinstance(source.model, ServingRanks) != isinstance(target.model, ServingRanks)
    return is_one_peft or is_one_cut


def _compares_state(
    source: Extraction, target: Extraction, changes: Changes, findings: Findings
) -> bool:
    ours, theirs = source.model.has_optimizer, target.model.has_optimizer
    has_slots = any(p.is_trained for found in (source, target) for _, p in found.model.parameters())
    if ours and not theirs and (changes.weights_only or not target.job.files.can_hold_optimizer):
        findings.accept("lossy: the optimizer state was left out")
    elif ours != theirs and has_slots and not changes.weights_only:
        bare = target if ours else source
        findings.differ(f"{bare.storage} has no optimizer state: --weights_only compares the rest")
    return ours and theirs and not changes.weights_only
