"""This module lists the files of a checkpoint that is being read, and records what reading finds.

A layout, which is a format of checkpoint files, claims the files that it understands with
`Source.read`. The unclaimed files are side files, such as a tokenizer or a log, and may be
copied into the target. A manifest is the record that pp-adapt leaves in each of its targets.

An inference model is a graph that Paddle has exported for deployment, and is refused as a source.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ...errors import InputError, Mismatch, Problems
from ...evidence.owners import StageState
from ...formats.file_kinds import is_log_or_note
from ...formats.inference_model import refuse_inference_file, refuse_inference_prefix
from ...formats.manifest import MANIFEST, UNFINISHED_MARK
from ...hints import Hints
from ...model.fingerprints import Fingerprints, take_fingerprints
from ...model.job import Degrees
from ...model.model import Duplicate, Value
from ...model.notes import Notes
from ...model.tensor import Tensor
from ...paths import AnyPath, list_paths, resolve_location
from ...storage.locations import Location, have_same_bytes, is_file, is_name_taken, list_names
from ...storage.urls import Url
from ...text import is_plain_text
from .deferred import IndexFile
from .reading_ahead import ReadAhead

T = TypeVar("T")

_ADAPTER_CONFIGS = {
    "adapter_model.safetensors": "adapter_config.json",
    "lora_model_state.pdparams": "lora_config.json",
}
"""An adapter's tensor file needs the config of this name beside it."""


class _Preview(NamedTuple):
    """This is what a reader has made of a file, with the file's size and time just before."""

    fingerprints: Fingerprints
    contents: Any


class Source:
    """A source is a checkpoint's folder, or a folder from each node, or a single file.

    Its files are found by listing, and are known by their relative paths. So a name that is read
    from inside a checkpoint can only choose among the files that are really there.
    """

    def __init__(
        self,
        paths: AnyPath | Sequence[AnyPath],
        hints: Hints,
        notes: Notes,
        *,
        wants_duplicates: bool = False,
        has_live_model: bool = False,
    ) -> None:
        resolved_paths = [resolve_location(path) for path in list_paths(paths)]
        self.roots = list(dict.fromkeys(resolved_paths))
        """`roots` has the paths that the user gave, in their order, and each of them once."""
        self.hints = hints
        """`hints` has what the user has said about the source, in flags such as --src_pp."""
        self.notes = notes
        """`notes` collects the messages for the user that do not stop the conversion."""
        self.problems = Problems()
        """`problems` collects faults, so that the user is told of them all at once."""
        self.has_live_model = has_live_model
        """This is set if the job's own model will be built, which reveals any missing stage."""
        self.wants_duplicates = wants_duplicates
        """This is set if the caller will compare the copies of each tensor."""

        self.hides_slots = False
        """This asks a layout to pass over the slots that lie in one file with weights."""
        self.hides_masters = False
        """This asks it to pass over such master weights as well."""
        self.own_blocks: Collection[int] | None = None
        """For a running rank, these number its blocks. A layout may then index only their share."""
        self.is_partly_indexed = False
        """A layout sets this if it does so."""
        self.deferred_files: dict[str, IndexFile] = {}
        """These files are indexed only once a `DeferringReader` needs them."""

        self.irregular_files: dict[str, Location] = {}
        """These are broken links and the like. A layout's own files must not be among them."""
        self.claimed_files: dict[str, None] = {}
        """These are the relative paths that `read` has claimed, as an ordered set."""
        self.tensor_files: dict[str, None] = {}
        """These are the claimed files that hold tensors, also as an ordered set."""
        self.fingerprints: Fingerprints = {}
        """`fingerprints` has each file's size and mtime from when reading began."""
        self.stage_states: list[StageState] = []
        """These say which sharding ranks hold the optimizer state of each pipeline stage."""
        self.duplicates: list[Duplicate] = []
        """These pair each unused copy of a tensor with the used one, for an optional comparison."""
        self.overlaps: list[Duplicate] = []
        """These copies, such as overlapping shards, must be equal, or the checkpoint is corrupt."""
        self.state_copies: list[tuple[str, Value]] = []
        """Each has a label, and the ranks' copies of an optimizer tensor. The first was used."""
        self.state_notes = Notes()
        """These have the assumptions that matter only if the optimizer state is used."""
        self.transposed_sublayers: list[str] = []
        """The reader has transposed the weights of these patterns, as a family told it to."""
        self._previews: dict[tuple[str, object], _Preview] = {}

        self._check_roots()
        self.lone_file: str | None = None
        """`lone_file` is the file's name if the user gave one file, and not a folder."""
        if self.roots[0].is_file():
            self.lone_file = self.roots[0].name
            refuse_inference_file(self.roots[0])

    def __str__(self) -> str:
        return ", ".join(map(str, self.roots))

    def _check_roots(self) -> None:
        """Refuses paths that are neither one regular file nor all folders."""
        for root in self.roots:
            if not root.exists():
                refuse_inference_prefix(root)
                raise InputError(f"{root}: no such file or folder")
            is_lone_file = len(self.roots) == 1 and root.is_file()
            if not root.is_dir() and not is_lone_file:
                raise InputError(f"{root}: expected a folder")

    @property
    def is_unfinished_target(self) -> bool:
        """This is set if a conversion is still writing these files, or was stopped while it did."""
        if self.lone_file:
            return is_name_taken(self.roots[0].with_name(f"{self.lone_file}.{UNFINISHED_MARK}"))
        return UNFINISHED_MARK in self.top_names

    def refuse_unfinished_target(self) -> None:
        if self.is_unfinished_target:
            raise InputError(
                f"{self}: the conversion that writes it has not finished\n"
                "Wait for that to end, or run its command again."
            )

    @cached_property
    def top_names(self) -> list[str]:
        """These are the roots' top-level entries, which identify the layout without a full walk."""
        if self.lone_file:
            return list(self.files)
        names: set[str] = set()
        for root in self.roots:
            names.update(list_names(root))
        return sorted(names)

    @cached_property
    def files(self) -> dict[str, Location]:
        """These are all regular files of the source, at any depth, by their relative paths."""
        if self.lone_file:
            return self._list_file_and_companions(self.roots[0])
        files: dict[str, Location] = {}
        for root in self.roots:
            for name, path in self._list_root(root):
                first_path = files.setdefault(name, path)
                if first_path != path and not have_same_bytes(first_path, path):
                    self.problems.add(
                        f"{first_path} and {path} differ\nThey are not of one checkpoint."
                    )
        self.problems.raise_any()
        return dict(sorted(files.items()))

    def _list_root(self, root: Location) -> Sequence[tuple[str, Location]]:
        if isinstance(root, Path):
            return self._walk_folder(root, prefix="", ancestors=(root,))
        files = []
        for name, url in root.list_files_below().items():
            if is_plain_text(name):
                files.append((name, url))
            else:
                self.notes.add_notice(f"{name!a} is left out: its name is not plain text")
        return files

    def _walk_folder(
        self, folder: Path, prefix: str, ancestors: tuple[Path, ...]
    ) -> list[tuple[str, Path]]:
        """Returns the name and path of each regular file under a folder, and records the others.

        `ancestors` are the folders that the walk is inside of. A link that leads back to one of
        them is not followed, since the walk would never end.
        """
        files = []
        for entry_name in os.listdir(folder):
            path = folder / entry_name
            name = prefix + entry_name
            if not is_plain_text(name):
                self.notes.add_notice(f"{name!a} is left out: its name is not plain text")
            elif entry_name == "lost+found" or _is_unreadable_log(name, path):
                self.notes.add_notice(f"{name} is left out: this user may not read it")
            elif _is_regular_file(path):
                files.append((name, path))
            elif not os.path.isdir(path) or name.endswith((".pdopt", ".pdparams")):
                # A folder counts as irregular too, if it has the name of a tensor file.
                self.irregular_files[name] = path
            elif not _leads_back(path, ancestors):
                files += self._walk_folder(path, f"{name}/", (*ancestors, path.resolve()))
        return files

    def _list_file_and_companions(self, file: Location) -> dict[str, Location]:
        """Returns a lone file, and the optimizer file, configs and manifest that lie beside it."""
        companions = {
            f"{file.stem}.pdopt": file.with_suffix(".pdopt"),
            "config.json": file.with_name("config.json"),
        }
        if adapter_config := _ADAPTER_CONFIGS.get(file.name):
            companions[adapter_config] = file.with_name(adapter_config)
        companions[MANIFEST] = file.with_name(f"{file.name}.{MANIFEST}")

        files = {}
        for name, path in companions.items():
            if not is_name_taken(path):
                continue
            if _is_regular_file(path):
                files[name] = path
            else:
                self.irregular_files[name] = path
        files[file.name] = file
        return files

    def begin_reading(self, is_needed: Callable[[str], object]) -> None:
        """Records each file's size and mtime, and refuses a broken link in place of a needed file.

        If the optimizer files were links to a disk that is not mounted, the checkpoint would
        otherwise seem to have no optimizer state.
        """
        self.fingerprints = take_fingerprints(self.files.values())
        for name, path in self.irregular_files.items():
            fault = "a broken link" if path.is_symlink() else "no regular file"
            if is_needed(name):
                self.problems.add(f"{path}: it is {fault}")
            else:
                self.notes.add_notice(f"{name} is left out: it is {fault}")
        self.problems.raise_any()

    def hide_files(self, pattern: re.Pattern[str]) -> None:
        """Makes the source behave as if the files that match were not there."""
        self.top_names = [name for name in self.top_names if not pattern.fullmatch(name)]
        self.files = _drop_matching_files(self.files, pattern)
        self.irregular_files = _drop_matching_files(self.irregular_files, pattern)

    def locate(self, name: str) -> Location:
        """Returns a file's path for a message, or where it should be if it is missing."""
        return self.files.get(name) or self.roots[0] / name

    def read(
        self, name: str, reader: Callable[[Location], T], *, tensors: bool = False
    ) -> T | None:
        """Reads a file with `reader`, and claims it, so that it is no longer a side file.

        If the file is missing or bad, this adds a problem and returns None. `tensors` says that the
        file holds tensors, so that the `peek` command lists them.
        """
        self.claimed_files[name] = None
        if name not in self.files:
            self.problems.add(f"{self.locate(name)}: the file is missing")
            return None
        if tensors:
            self.tensor_files[name] = None
        return self.read_if_present(name, reader)

    def read_if_present(self, name: str, reader: Callable[[Location], T]) -> T | None:
        """Reads a file without claiming it, so a side file stays one.

        Returns None if the file is absent or bad. Only a bad file adds a problem.
        """
        if name not in self.files:
            return None
        preview = self._previews.pop((name, reader), None)
        # A running job may have written the file again since its preview.
        if preview and preview.fingerprints == take_fingerprints([self.files[name]]):
            contents: T = preview.contents
            return contents
        with self.problems.gathering():
            try:
                if isinstance(self.files[name], Url):
                    return self._read_ahead.read_file(name, reader)
                return reader(self.files[name])
            except OSError as error:
                raise InputError(f"{self.files[name]}: {error.strerror}") from None
        return None  # The reader's error has been added to the problems.

    def preview(self, name: str, reader: Callable[[Location], T]) -> T | None:
        """Does what `read_if_present` does, and keeps the result for the file's next reading."""
        if name not in self.files:
            return None
        fingerprints = take_fingerprints([self.files[name]])
        contents = self.read_if_present(name, reader)
        if contents is not None:
            self._previews[name, reader] = _Preview(fingerprints, contents)
        return contents

    @cached_property
    def _read_ahead(self) -> ReadAhead:
        return ReadAhead(self.files)

    def check_degree_flags(self, degrees: Degrees) -> None:
        """Adds a problem for each flag about the source's degrees that its files contradict."""
        self._check_degree_flag("--src_pp", self.hints.src_pp, "pp", degrees.pp)
        self._check_degree_flag("--src_mp", self.hints.src_mp, "mp", degrees.mp)
        self._check_degree_flag("--sharding", self.hints.sharding, "sharding", degrees.sharding)

    def _check_degree_flag(self, flag: str, value: int | None, name: str, degree: int) -> None:
        if value is None or value == degree:
            return
        remedy = "Rank files may be missing." if value > degree else "Leave the flag out."
        self.problems.add(f"{flag} is {value}, but {self} has {name}={degree}\n{remedy}")

    def add_mismatch(self, problem: str) -> None:
        """Adds a problem with files that can be read, but do not fit each other."""
        self.problems.add(problem, Mismatch)

    def add_duplicate(self, label: str, used: Tensor, other: Tensor) -> None:
        """Records that `other` should equal the tensor that was used, if the caller compares."""
        if self.wants_duplicates and used is not other:
            self.duplicates.append(Duplicate(label, used, other))

    def list_side_files(self) -> dict[str, Location]:
        """Returns the files that reading has not claimed, other than pp-adapt's own manifest."""
        return {
            name: path
            for name, path in self.files.items()
            if name not in self.claimed_files and name != MANIFEST
        }

    def fingerprint_claimed_files(self) -> Fingerprints:
        """Returns the size and mtime of each claimed file, from when reading began."""
        paths = [str(self.files[name]) for name in self.claimed_files if name in self.files]
        return {path: self.fingerprints[path] for path in paths}

    def list_log_and_note_paths(self) -> frozenset[str]:
        """Returns the side files that no job loads, such as logs, which may change at any time."""
        side_files = self.list_side_files()
        return frozenset(str(path) for name, path in side_files.items() if is_log_or_note(name))


def _drop_matching_files(
    files: dict[str, Location], pattern: re.Pattern[str]
) -> dict[str, Location]:
    return {name: path for name, path in files.items() if not pattern.fullmatch(name)}


def _leads_back(folder: Path, ancestors: tuple[Path, ...]) -> bool:
    """Returns whether a folder is a link to one of the ancestors, or to a folder above one."""
    real_folder = folder.resolve()
    return any(ancestor.is_relative_to(real_folder) for ancestor in ancestors)


def _is_unreadable_log(name: str, path: Path) -> bool:
    return is_log_or_note(name) and os.path.isfile(path) and not os.access(path, os.R_OK)


def _is_regular_file(path: Location) -> bool:
    """Returns whether a path is a regular file, or a link to one."""
    # In a folder that may be listed but not entered, isfile would answer no, and so hide the
    # files. lstat raises there.
    if isinstance(path, Path):
        path.lstat()
    return is_file(path)
