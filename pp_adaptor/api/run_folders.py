"""Replaces each run's folder among a command's options with the save that it stands for.

A *run* is one training job, and a *save* is a checkpoint in its folder, such as checkpoint-500.
`extract` takes the last finished save by itself. This module is for the options whose paths are
used in other ways too, and for `verify`, which must find the save that a target was made from.

A target's *manifest* records the paths that it was made from. That text cannot be trusted, so it is
never opened as a path, and only chooses among the run's saves.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePath

from ..conventions.save_names import parse_save_name
from ..errors import InputError, list_some
from ..extract.runs import Run, Save
from ..extract.save_choice import choose_checkpoint, choose_config, find_run, take_last_save
from ..formats.manifest import MANIFEST, Manifest, read_manifest
from ..hints import Hints
from ..layouts import serving
from ..layouts.common.source import Source
from ..model.notes import Notes
from ..model.steps import MergeLora, find_step
from ..paths import AnyPath, expand_location, list_paths
from ..storage.locations import follow_links, is_folder
from .options import AdaptOptions, VerifyOptions


def choose_saves_to_adapt(options: AdaptOptions, notes: Notes) -> AdaptOptions:
    """Returns the options with a save for any run that --like, --merge_lora or --job names."""
    like = _choose_last_save(options.like, notes)
    merge_lora = _choose_last_save(options.merge_lora, notes)
    job = _choose_last_save(options.job, notes)
    return dataclasses.replace(options, like=like, merge_lora=merge_lora, job=job)


def choose_saves_to_verify(options: VerifyOptions, notes: Notes) -> VerifyOptions:
    """Returns the options with a save for each run.

    A run may have saved again since the target was made. So the source and the adapter are the
    saves that the target's manifest names, and not the last ones.
    """
    target_path = _choose_last_save(options.dst, notes)
    manifest = _read_target_manifest(target_path) if target_path else None
    merge_lora = options.merge_lora
    if merge_lora:
        merge_lora = _choose_adapter(merge_lora, manifest, notes)
    return dataclasses.replace(
        options,
        src=_choose_source(options.src, manifest, notes),
        dst=target_path,
        merge_lora=merge_lora,
        like=_choose_last_save(options.like, notes),
        job=_choose_last_save(options.job, notes),
        config=choose_config(options, notes).config,
    )


def _choose_last_save(path: AnyPath | None, notes: Notes) -> AnyPath | None:
    if not path or not is_folder(expand_location(path)):
        return path
    return choose_checkpoint(path, notes).paths[0]


def _read_target_manifest(path: AnyPath) -> Manifest | None:
    """Returns the target's manifest, or its first rank's if `split` wrote it, or None."""
    with suppress(InputError):  # The comparison reports a damaged target.
        target = Source(path, Hints(), Notes())
        folders = list(serving.find_rank_folders(target).values()) or [target]
        return folders[0].read_if_present(MANIFEST, read_manifest)
    return None


def _choose_source(
    paths: AnyPath | Sequence[AnyPath], manifest: Manifest | None, notes: Notes
) -> Sequence[AnyPath]:
    run = find_run(paths, notes)
    if run is None:
        return list_paths(paths)
    if manifest is None:
        return take_last_save(run, notes).paths
    return _take_recorded_save(run, manifest.list_source_paths(), manifest.facts.step, notes).paths


def _choose_adapter(path: AnyPath, manifest: Manifest | None, notes: Notes) -> AnyPath:
    run = find_run(path, notes)
    if run is None:
        return path
    merge = find_step(manifest.list_steps(), MergeLora) if manifest else None
    recorded_paths = [merge.adapter] if merge else []
    return _take_recorded_save(run, recorded_paths, None, notes).paths[0]


def _take_recorded_save(
    run: Run, recorded_paths: Sequence[str], step: int | None, notes: Notes
) -> Save:
    """Returns the save that a target was made from, or the last if the target does not tell."""
    recorded_names = [PurePath(path).name for path in recorded_paths]
    if save := _find_save_by_name(run, recorded_names):
        notes.add_choice(f"took {save.name}, the save in {run} that the target was made from")
        return save

    save_names = sorted({name for name in recorded_names if parse_save_name(name)})
    if save_names:
        raise InputError(
            f"the target was made from {list_some(save_names)}, which {run} does not hold\n"
            "Name that save, or verify the target alone."
        )

    # The target may have been made from an earlier conversion, which kept the save's step.
    saves_of_step = [save for save in run.list_finished_saves() if save.progress.step == step]
    if len(saves_of_step) == 1:
        (save,) = saves_of_step
        notes.add_choice(f"took {save.name}, the save in {run} that has the target's step")
        return save
    return take_last_save(run, notes)


def _find_save_by_name(run: Run, names: Sequence[str]) -> Save | None:
    for entry in run.entries:
        # A manifest has the name of the folder that a link leads to.
        real_name = follow_links(entry.paths[0]).name
        if entry.name in names or real_name in names:
            return entry
    return None
