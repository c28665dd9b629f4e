"""Lists the saves in a run's folder in the order of their steps, and tells which are finished.

A *run* is one training job with its restarts, and its folder is the job's output folder. A *save*
is a checkpoint that the job has written there, in a folder such as checkpoint-500. If each node
saves to its own disk, the run and each of its saves have one folder on every disk.

Only the names and sizes of files decide, and never their times or the order of a listing. So all
ranks of a job, and all commands, come to the same result.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import PurePath

from ..conventions.save_names import EXPORT_SERIES, Progress, SaveName, parse_save_name
from ..errors import InputError, list_some
from ..formats.listing import list_files
from ..formats.manifest import MANIFEST, read_manifest
from ..hints import Hints
from ..layouts.common.source import Source
from ..model.notes import Notes
from ..storage.locations import Location, follow_links, is_file, list_names
from .unfinished import find_missing_part, find_missing_ranks, has_optimizer_files

_NEIGHBOURS_ON_EACH_SIDE = 2
"""A save is compared with this many earlier and later saves, as the nearest may be unfinished."""


@dataclass(frozen=True)
class Save:
    """A save is a folder of a run that is named for a step. It may be unfinished."""

    name: str
    parsed_name: SaveName
    paths: tuple[Location, ...]
    """This is the save's folder, or one folder for each disk if it is spread over several."""

    @property
    def progress(self) -> Progress:
        return self.parsed_name.progress

    @property
    def series(self) -> str:
        return self.parsed_name.series

    @cached_property
    def files(self) -> dict[str, Location]:
        """These are its readable files, by their relative paths."""
        return list_files(self.paths, known_files={})


class Run:
    """A run has the saves that lie in its folder, or in its folder on each node's disk."""

    def __init__(self, roots: Sequence[Location], prefers_exports: bool = False) -> None:
        """Lists the folders.

        PaddleFormers may put exports of its weights beside its saves. The exports count as the
        run's saves only if it has no others, or with `prefers_exports`.
        """
        self.roots = list(roots)
        self.entries = _list_entries(self.roots)
        """`entries` has all the folders that are named like saves, the earliest first."""
        self._prefers_exports = prefers_exports
        self._reason_by_name: dict[str, str] = {}

    def __str__(self) -> str:
        return ", ".join(map(str, self.roots))

    def list_finished_saves(self) -> list[Save]:
        """Returns the finished saves in the order of their steps. One may still be damaged."""
        saves = list(self.walk_back_finished_saves())
        saves.reverse()
        return saves

    def walk_back_finished_saves(self) -> Iterator[Save]:
        """Yields the finished saves from last to first, and inspects each only when reached."""
        for _progress, saves in groupby(reversed(self._saves), key=lambda save: save.progress):
            finished_saves = [save for save in saves if not self.find_reason_to_pass_over(save)]
            if len(finished_saves) > 1:
                names = " and ".join(sorted(save.name for save in finished_saves))
                raise InputError(f"{self}: {names} are saves of one step\nName one of them.")
            yield from finished_saves

    def find_reason_to_pass_over(self, entry: Save) -> str:
        """Says why an entry is no finished save of this run, or returns "" if it is one."""
        if entry.name not in self._reason_by_name:
            if entry in self._saves:
                reason = self._find_sign_of_unfinished(entry)
            else:
                reason = self._explain_other_entry(entry)
            self._reason_by_name[entry.name] = reason
        return self._reason_by_name[entry.name]

    @cached_property
    def _saves(self) -> list[Save]:
        """These are the entries that make up the run, whether they are finished or not."""
        saves_by_series = defaultdict(list)
        for entry in self.entries:
            if not entry.parsed_name.is_temporary and not self._find_converted_sibling(entry):
                saves_by_series[entry.series].append(entry)
        exports = saves_by_series.pop(EXPORT_SERIES, [])
        if not saves_by_series or (exports and self._prefers_exports):
            return exports
        if len(saves_by_series) > 1:
            last_names = [saves[-1].name for saves in saves_by_series.values()]
            raise InputError(
                f"{self} holds the saves of several runs, which end with {list_some(last_names)}\n"
                "Name one save."
            )
        (saves,) = saves_by_series.values()
        return saves

    def _explain_other_entry(self, entry: Save) -> str:
        if entry.parsed_name.is_temporary:
            return "it is unfinished, as its name is a temporary one"
        if source_name := self._find_converted_sibling(entry):
            return f"pp-adapt made it from {source_name}"
        if entry.series == EXPORT_SERIES:
            return "it is an export of the weights alone"
        return "it is no Hugging Face export"

    def _find_converted_sibling(self, entry: Save) -> str:
        """Returns the name of the run's save that the entry was converted from, or ""."""
        try:
            manifest = read_manifest(entry.paths[0] / MANIFEST)
        except (InputError, OSError):  # A job's own save has no manifest.
            return ""
        for source_path in manifest.list_source_paths():
            source = PurePath(source_path)
            if source.name == entry.name or parse_save_name(source.name) is None:
                continue
            # The job may have deleted the source since, or the run may have been moved.
            is_still_here = any(other.name == source.name for other in self.entries)
            if is_still_here or source.parent in [PurePath(str(root)) for root in self.roots]:
                return source.name
        return ""

    def _find_sign_of_unfinished(self, save: Save) -> str:
        if len(save.paths) < len(self.roots):
            roots_with_save = {path.parent for path in save.paths}
            other_roots = [root for root in self.roots if root not in roots_with_save]
            return f"it is not in {list_some(other_roots)}"
        try:
            source = Source(save.paths, Hints(), Notes())
            missing_part = find_missing_part(source, save.series, self._saves_optimizer)
        except (InputError, OSError):
            # The save is damaged, but may well be finished. Reading it will report the damage.
            return ""
        if missing_part:
            return f"it is unfinished, with no {missing_part}"
        if MANIFEST in source.top_names:
            return ""
        for neighbour in self._list_neighbours(save):
            if missing_files := find_missing_ranks(save.files, neighbour.files):
                return f"it is unfinished, as {neighbour.name} also has {missing_files}"
        return ""

    @cached_property
    def _saves_optimizer(self) -> bool:
        """This is false if the job saves only weights, so that no optimizer state is awaited."""
        return any(
            has_optimizer_files(save.files) and MANIFEST not in save.files
            for save in reversed(self._saves)
        )

    def _list_neighbours(self, save: Save) -> list[Save]:
        index = self._saves.index(save)
        earlier_saves = self._saves[:index][-_NEIGHBOURS_ON_EACH_SIDE:]
        later_saves = self._saves[index + 1 :][:_NEIGHBOURS_ON_EACH_SIDE]
        return [*reversed(earlier_saves), *later_saves]


def _list_entries(roots: Sequence[Location]) -> list[Save]:
    """Returns the folders that are named like saves, each with its path on every disk."""
    paths_by_name = defaultdict(list)
    for root in roots:
        for name in list_names(root):
            # A broken link counts, since it may lead to a finished save on a disk that is away.
            if parse_save_name(name) and not is_file(root / name):
                paths_by_name[name].append(root / name)

    entries = []
    for name, paths in paths_by_name.items():
        parsed_name = parse_save_name(name)
        if parsed_name and not _is_link_to_sibling_save(paths[0]):
            entries.append(Save(name, parsed_name, tuple(paths)))
    return sorted(entries, key=lambda entry: (entry.progress, entry.name))


def _is_link_to_sibling_save(path: Location) -> bool:
    """Tells whether a path is a link to a save beside it, which is listed under its own name."""
    real_path = follow_links(path)
    is_link_to_sibling = real_path != path and real_path.parent == path.parent
    return is_link_to_sibling and parse_save_name(real_path.name) is not None
