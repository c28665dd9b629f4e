"""The files of a checkpoint that is being read, and what reading them turns up."""

from __future__ import annotations

import filecmp
import os
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from ...errors import InputError, Mismatch, Problems
from ...evidence.owners import StageState
from ...formats.file_kinds import is_loose
from ...formats.inference_model import refuse_inference_file, refuse_inference_prefix
from ...formats.manifest import MANIFEST
from ...hints import Hints
from ...model.fingerprints import Fingerprints, take_fingerprints
from ...model.job import Degrees
from ...model.model import Duplicate
from ...model.notes import Notes
from ...model.tensor import Tensor
from ...paths import AnyPath, absolute, as_list
from ...text import is_plain_text

T = TypeVar("T")
_CONFIGS_OF = {
    "adapter_model.safetensors": ["adapter_config.json"],
    "lora_model_state.pdparams": ["lora_config.json"],
}


class Source:
    """Files are found by listing, and known by their relative paths.

    So a name inside a checkpoint can only choose among the files that are really there.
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
        self.roots = list(dict.fromkeys(map(absolute, as_list(paths))))
        self.irregular_files: dict[str, Path] = {}
        """Broken links and the like. A layout's own files must not be among them."""
        self.hints, self.notes, self.problems = hints, notes, Problems()
        self.taken_names: dict[str, None] = {}
        self.tensor_files: dict[str, None] = {}
        self.fingerprints: Fingerprints = {}
        self.stage_states: list[StageState] = []
        self.has_live_model = has_live_model
        """The job's own model will show if a stage is missing, or has lost its optimizer state."""
        self.wants_duplicates = wants_duplicates
        self.duplicates: list[Duplicate] = []
        self.overlaps: list[Duplicate] = []
        """These duplicates must agree for the checkpoint to mean anything."""
        for root in self.roots:
            if not root.exists():
                refuse_inference_prefix(root)
                raise InputError(f"{root}: no such file or folder")
            if not root.is_dir() and (len(self.roots) > 1 or not root.is_file()):
                raise InputError(f"{root}: expected a folder")
        self.lone_file = self.roots[0].name if self.roots[0].is_file() else None
        if self.lone_file:
            refuse_inference_file(self.roots[0])

    def __str__(self) -> str:
        return ", ".join(map(str, self.roots))

    @cached_property
    def top_names(self) -> list[str]:
        """What lies at the top. That is enough to tell the layout, and quick in any folder."""
        if self.lone_file:
            return list(self.files)
        return sorted({name for root in self.roots for name in os.listdir(root)})

    @cached_property
    def files(self) -> dict[str, Path]:
        if self.lone_file:
            return self._beside(self.roots[0])
        files: dict[str, Path] = {}
        for root in self.roots:
            for name, path in self._walk(root, "", (root,)):
                first = files.setdefault(name, path)
                if first != path and not filecmp.cmp(first, path, shallow=False):
                    self.problems.add(f"{first} and {path} differ\nThey are not of one checkpoint.")
        self.problems.raise_any()
        return dict(sorted(files.items()))

    def _walk(self, folder: Path, prefix: str, above: tuple[Path, ...]) -> list[tuple[str, Path]]:
        found = []
        for own_name in os.listdir(folder):
            path, name = folder / own_name, prefix + own_name
            if not is_plain_text(name):
                self.notes.add_notice(f"{name!a} is left out: its name is not plain text")
            elif own_name == "lost+found" or _is_unreadable_log(name, path):
                self.notes.add_notice(f"{name} is left out: this user may not read it")
            elif _is_file(path):
                found.append((name, path))
            elif not os.path.isdir(path) or name.endswith((".pdopt", ".pdparams")):
                self.irregular_files[name] = path
            elif not any(seen.is_relative_to(path.resolve()) for seen in above):
                found += self._walk(path, name + "/", (*above, path.resolve()))
        return found

    def _beside(self, file: Path) -> dict[str, Path]:
        companions = {
            f"{file.stem}.pdopt": file.with_suffix(".pdopt"),
            "config.json": file.with_name("config.json"),
            **{name: file.with_name(name) for name in _CONFIGS_OF.get(file.name, ())},
            MANIFEST: file.with_name(f"{file.name}.{MANIFEST}"),
        }
        there = {name: path for name, path in companions.items() if os.path.lexists(path)}
        self.irregular_files = {name: path for name, path in there.items() if not _is_file(path)}
        return {n: path for n, path in there.items() if n not in self.irregular_files} | {
            file.name: file
        }

    def begin_reading(self, is_needed: Callable[[str], object]) -> None:
        """Notes each file's size and time, and refuses a broken link in place of a needed one.

        Optimizer files on a disk that is not mounted would otherwise look like none.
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
        """Goes on as if these files were not there."""
        self.top_names = [name for name in self.top_names if not pattern.fullmatch(name)]
        self.files = {n: path for n, path in self.files.items() if not pattern.fullmatch(n)}
        self.irregular_files = {
            n: p for n, p in self.irregular_files.items() if not pattern.fullmatch(n)
        }

    def locate(self, name: str) -> Path:
        """For messages: the file need not exist."""
        return self.files.get(name) or self.roots[0] / name

    def read(self, name: str, reader: Callable[[Path], T], *, tensors: bool = False) -> T | None:
        """Takes a file out of the side files. None, and a problem, if it is missing or bad."""
        self.taken_names[name] = None
        if name not in self.files:
            self.problems.add(f"{self.locate(name)}: the file is missing")
            return None
        if tensors:
            self.tensor_files[name] = None
        return self.read_if_present(name, reader)

    def read_if_present(self, name: str, reader: Callable[[Path], T]) -> T | None:
        """Reads a side file, if it is there, and leaves it a side file."""
        if name in self.files:
            with self.problems.gathering():
                try:
                    return reader(self.files[name])
                except OSError as error:
                    raise InputError(f"{self.files[name]}: {error.strerror}") from None
        return None

    def check_degree_flags(self, degrees: Degrees) -> None:
        for flag, name in (("src_pp", "pp"), ("src_mp", "mp"), ("sharding", "sharding")):
            told, found = getattr(self.hints, flag), getattr(degrees, name)
            if told not in (None, found):
                advice = "Rank files may be missing." if told > found else "Leave the flag out."
                self.problems.add(f"--{flag} is {told}, but {self} has {name}={found}\n{advice}")

    def add_mismatch(self, problem: str) -> None:
        self.problems.add(problem, Mismatch)

    def add_duplicate(self, label: str, used: Tensor, other: Tensor) -> None:
        if self.wants_duplicates and used is not other:
            self.duplicates.append(Duplicate(label, used, other))

    def list_side_files(self) -> dict[str, Path]:
        """The files that reading has not taken."""
        return {
            n: path for n, path in self.files.items() if n not in self.taken_names and n != MANIFEST
        }

    def fingerprint_taken_files(self) -> Fingerprints:
        """Those of the files that reading has taken."""
        paths = (str(self.files[name]) for name in self.taken_names if name in self.files)
        return {path: self.fingerprints[path] for path in paths}

    def list_loose_paths(self) -> frozenset[str]:
        """The paths of the side files that may change freely."""
        return frozenset(
            str(path) for name, path in self.list_side_files().items() if is_loose(name)
        )


def _is_unreadable_log(name: str, path: Path) -> bool:
    return is_loose(name) and os.path.isfile(path) and not os.access(path, os.R_OK)


def _is_file(path: Path) -> bool:
    """Raises where the folder may be listed but not entered, which would hide its files."""
    path.lstat()
    return os.path.isfile(path)
