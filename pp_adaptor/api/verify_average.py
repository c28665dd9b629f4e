"""Finds the checkpoints that a target is the average of, for `verify`.

The user names the *last* of them as the source. The *earlier* ones are those of --averaged, or else
those that the target's manifest records. That text cannot be trusted, so it is never opened as a
path, and only chooses among the entries of folders that are listed anyway.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from ..errors import InputError
from ..evidence.recorded_splits import restore_splits
from ..extract import Extraction, extract
from ..model.notes import Notes
from ..model.steps import Average, Step, find_step
from ..paths import AnyPath, list_paths
from ..storage.locations import Location, list_names
from ..verification.findings import Findings
from ..verification.provenance import find_conversion
from .adapters import find_recorded_adapter_path
from .options import VerifyOptions, copy_hints


def settle_average(
    plan: list[Step],
    source: Extraction,
    target: Extraction,
    options: VerifyOptions,
    findings: Findings,
) -> list[Step]:
    """Returns the plan to verify. Its Average step is dropped if the source was not averaged.

    Such a source may be the same average, computed in another way, which the target should equal.
    """
    average = find_step(plan, Average)
    if average is None:
        if options.averaged:
            raise InputError(
                f"--averaged is given, but {target.storage} has no record of being an average\n"
                "Leave the flag out."
            )
        return plan
    if len(average.sources) < 2 or len(average.weights) != len(average.sources):
        raise InputError(f"{target.storage}: its manifest's Average step is damaged")
    *earlier_paths, last_path = average.sources
    root = source.storage.roots[0]
    has_last_name = root.name == PurePath(last_path).name and str(root) not in earlier_paths
    if options.averaged or (has_last_name and find_conversion(source, target.storage)):
        if options.run:
            raise InputError(
                "--run compares two models, and an average differs from each of its sources\n"
                "Leave out --run. To prove an export by running, average into a Paddle folder "
                "first, export that with `adapt`, and run `pp-adapt verify MEAN EXPORT --run`."
            )
        return plan
    if str(root) in earlier_paths:
        raise InputError(
            f"{target.storage} is an average, and {root} is not its last source\n"
            f"Pass {last_path} as the source."
        )
    findings.accept(
        f"the target is an average, but the source is not its last source, {last_path}, so the two "
        "are compared as they are. If that has been renamed, pass the others as --averaged."
    )
    return [step for step in plan if step is not average]


def read_earlier_sources(
    plan: list[Step], source: Extraction, target: Extraction, options: VerifyOptions
) -> Iterator[Extraction]:
    """Yields the earlier sources of the plan's average in their order, if it has one."""
    average = find_step(plan, Average)
    if average is None:
        return
    recorded_paths = average.sources[:-1]
    found_paths: Sequence[AnyPath | Sequence[AnyPath]]
    if options.averaged:
        found_paths = list_paths(options.averaged)
        if len(found_paths) != len(recorded_paths):
            raise InputError(
                f"--averaged names {len(found_paths)}, but the earlier sources number "
                f"{len(recorded_paths)}: {', '.join(recorded_paths)}\nPass each, in that order."
            )
    else:
        found_paths = [_find_source(path, average, source, target) for path in recorded_paths]
    for paths in found_paths:
        earlier = extract(paths, copy_hints(options), Notes(), needs_optimizer=False)
        # The manifest's splits were found by running the last source's model. They also apply to an
        # earlier source with the same mp.
        if target.manifest and earlier.job.mp.value == source.job.mp.value:
            model = restore_splits(earlier.model, target.manifest.source_splits)
            earlier = dataclasses.replace(earlier, model=model)
        yield earlier


def _find_source(
    recorded_path: str, average: Average, source: Extraction, target: Extraction
) -> list[Location]:
    """Returns the paths of an earlier source, one for each disk that holds a part of it."""
    recorded = PurePath(recorded_path)
    if recorded.parent == PurePath(average.sources[-1]).parent:
        # This source was in the same folder as the last source. Looking beside the last source
        # finds it even if that folder has been moved.
        siblings = []
        for root in source.storage.roots:
            names = [name for name in list_names(root.parent) if name == recorded.name]
            siblings += [root.parent / name for name in names]
        if siblings:
            return siblings
    roots = [*source.storage.roots, *target.storage.roots]
    if path := find_recorded_adapter_path(recorded_path, roots):
        return [path]
    raise InputError(
        f"{target.storage} is an average, and one of its sources lay at {recorded_path}\n"
        "Pass each source but the last as --averaged, in their order. Or verify the target alone."
    )
