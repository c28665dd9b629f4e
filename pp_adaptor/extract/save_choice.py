"""Takes a run's folder to mean its last finished save, and tells the user which that is.

A *run* is one training job with its restarts, and a *save* is a checkpoint in its folder, such as
checkpoint-500. A save that is finished and damaged is taken all the same, so that reading it fails.
Only the user may decide to go on from an older step.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from ..arguments.saved import SAVED_ARGUMENTS
from ..conventions.save_names import parse_save_name
from ..errors import InputError, list_some
from ..formats.manifest import MANIFEST
from ..hints import Hints
from ..layouts import is_checkpoint_folder, recognise_layout
from ..layouts.common.side_files import CONFIG
from ..layouts.common.source import Source
from ..model.notes import Notes
from ..paths import AnyPath, list_paths, resolve_location
from ..storage.locations import exists, follow_links, is_link, is_name_taken, list_names
from ..storage.urls import Url
from .runs import Run, Save
from .unfinished import has_optimizer_files

_LATEST_LINK = "latest"
_MOST_EXPLAINED_SAVES = 4
_LEAST_SECONDS_BETWEEN_SAVES = 60
"""Folders whose times are closer than this were likely copied, and not saved one after another."""


@dataclass(frozen=True)
class Choice:
    """A choice has the paths of one checkpoint, and the run that it was chosen from, if any."""

    paths: Sequence[AnyPath]
    run: Run | None = None

    def add_remedy(self, error: InputError) -> InputError:
        """Returns an error from reading the save, with advice on how to use the save before it."""
        if self.run is None:
            return error
        with suppress(InputError):  # The walk raises if two earlier saves have the same step.
            saves = self.run.walk_back_finished_saves()
            last_save = next(saves, None)
            earlier_save = next(saves, None)
            if last_save and earlier_save:
                *problems, last_problem = error.problems
                remedy = (
                    f"{last_save.name} is the run's last finished save. To go back to the one "
                    f"before it, name {list_some(earlier_save.paths)}."
                )
                return type(error)(*problems, f"{last_problem}\n{remedy}")
        return error


def choose_checkpoint(
    paths: AnyPath | Sequence[AnyPath], notes: Notes, prefers_exports: bool = False
) -> Choice:
    """Chooses the last finished save if the paths are a run's, and otherwise keeps them."""
    run = find_run(paths, notes, prefers_exports)
    if run is None:
        return Choice(list_paths(paths))
    return Choice(take_last_save(run, notes).paths, run)


def choose_config(hints: Hints, notes: Notes) -> Hints:
    """Returns the hints with a run's last finished save for --config, if that names the run."""
    if not hints.config:
        return hints
    path = resolve_location(hints.config)
    if not path.is_dir() or is_name_taken(path / CONFIG):
        return hints
    choice = choose_checkpoint(hints.config, notes)
    return dataclasses.replace(hints, config=choice.paths[0])


def find_run(
    paths: AnyPath | Sequence[AnyPath], notes: Notes, prefers_exports: bool = False
) -> Run | None:
    """Returns the run whose folders these are, or None if they are no run's.

    A folder that is itself a checkpoint is no run's, even if it holds saves too.
    """
    source = Source(paths, Hints(), Notes())
    if source.lone_file:
        return None
    run = Run(source.roots, prefers_exports)
    if not run.entries:
        return None
    _refuse_run_among_other_folders(run)
    if recognise_layout(source):
        _mention_save_inside_checkpoint(run, notes)
        return None
    return run


def take_last_save(run: Run, notes: Notes) -> Save:
    """Returns the last finished save, and notes the choice and any folder that may be later."""
    save = next(run.walk_back_finished_saves(), None)
    if save is None:
        lines = [f"{run}: the run has no finished save", *_explain_entries(run, run.entries)]
        lines.append("Wait until the job has saved. If one of these is whole, name it.")
        raise InputError("\n".join(lines))

    notes.add_choice(f"took {save.name}, the last finished save in {run}")
    later_entries = []
    for entry in run.entries:
        # Another entry of the same step, such as its export, holds no more training.
        if entry.progress > save.progress:
            later_entries.append(entry)
    for line in _explain_entries(run, later_entries):
        notes.add_choice(line)
    _mention_missing_optimizer(save, notes)
    _mention_newer_folder(run, save, notes)
    _mention_latest_link(run, save, notes)
    _mention_checkpoints_without_step(run, notes)
    return save


def _explain_entries(run: Run, entries: Sequence[Save]) -> list[str]:
    """Returns lines that say why these entries are passed over, the last entry first."""
    last_first = list(reversed(entries))
    lines = []
    for entry in last_first[:_MOST_EXPLAINED_SAVES]:
        lines.append(f"passed over {entry.name}: {run.find_reason_to_pass_over(entry)}")
    if other_entries := last_first[_MOST_EXPLAINED_SAVES:]:
        lines.append(f"also passed over {list_some(entry.name for entry in other_entries)}")
    return lines


def _refuse_run_among_other_folders(run: Run) -> None:
    """Refuses paths that mix a run's folder with a folder that holds no saves.

    We could not tell which of the run's saves belongs with the other folder.
    """
    roots_with_saves = {path.parent for entry in run.entries for path in entry.paths}
    other_roots = [root for root in run.roots if root not in roots_with_saves]
    if not other_roots:
        return
    for root in run.roots:
        if root in roots_with_saves and not is_checkpoint_folder(root):
            raise InputError(
                f"{root} is a run's folder, but {list_some(other_roots)} holds no saves\n"
                "Name the run's folder on every disk, or one save's folder on every disk."
            )


def _mention_save_inside_checkpoint(run: Run, notes: Notes) -> None:
    """Tells of the last save in a folder in which a Trainer has also left its final model."""
    with suppress(InputError):  # The saves are not used, so their faults must stop nothing.
        if save := next(run.walk_back_finished_saves(), None):
            notes.add_choice(
                f"took {run} itself, as it is a checkpoint. "
                f"For the run's last finished save, name {list_some(save.paths)}."
            )


def _mention_missing_optimizer(save: Save, notes: Notes) -> None:
    """Notes a Trainer's save without optimizer state, which may be a first save in progress."""
    is_saved_by_trainer = SAVED_ARGUMENTS in save.files and MANIFEST not in save.files
    if is_saved_by_trainer and not has_optimizer_files(save.files):
        notes.add_choice(
            "no save of this run has optimizer state. "
            f"If the job does save that, {save.name} is unfinished."
        )


def _mention_newer_folder(run: Run, save: Save, notes: Notes) -> None:
    """Tells of a lower step that was saved later, as by a job that went back or started anew."""
    with suppress(OSError):  # The job may be deleting its old saves.
        save_time = save.paths[0].stat().st_mtime
        earlier_entries = [entry for entry in run.entries if entry.progress < save.progress]
        for entry in reversed(earlier_entries):
            is_newer = entry.paths[0].stat().st_mtime > save_time + _LEAST_SECONDS_BETWEEN_SAVES
            if is_newer and not run.find_reason_to_pass_over(entry):
                notes.add_choice(
                    f"{entry.name} has a lower step, but changed after {save.name}. "
                    "If the job went back or started anew, name the save that you mean."
                )
                return


def _mention_latest_link(run: Run, save: Save, notes: Notes) -> None:
    root = run.roots[0]
    if isinstance(root, Url):  # A bucket has no links.
        return
    for name in sorted(list_names(root)):
        is_latest_link = name.lower() == _LATEST_LINK and os.path.islink(root / name)
        if is_latest_link and follow_links(root / name) != follow_links(save.paths[0]):
            destination = os.readlink(root / name)
            notes.add_choice(f"did not follow the link {name}, which leads to {destination}")


def _mention_checkpoints_without_step(run: Run, notes: Notes) -> None:
    """Tells of folders such as `final`, which may be later than every save."""
    root = run.roots[0]
    names = []
    for name in sorted(list_names(root)):
        path = root / name
        if name.startswith(".") or parse_save_name(name) or is_link(path):
            continue
        is_converted = exists(path / MANIFEST)
        if not is_converted and is_checkpoint_folder(path):
            names.append(name)
    if names:
        notes.add_choice(f"passed over {list_some(names)}: only a name with a step is a save's")
