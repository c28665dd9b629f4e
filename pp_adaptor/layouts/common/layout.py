"""What a layout is: a way of arranging a checkpoint in files."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ...conventions.keys import Keys, stage_keys
from ...families.catalog import family_of
from ...families.family import Family
from ...families.serving import ServingPlan
from ...formats.any_file import tensors_in
from ...formats.output import OutputFile
from ...model.job import Degrees, Job
from ...model.model import Model
from ...model.notes import Notes
from ...model.request import Request
from ...model.tensor import InFile, Tensor
from .advice import Advice
from .assets import Assets
from .capacity import Capacity
from .source import Source

Listed = tuple[str, str, str, Tensor]
"""A file, a key, a tensor name and the tensor."""


@dataclass(frozen=True)
class WriteContext:
    """All that a layout writes from."""

    model: Model
    job: Job
    source_job: Job
    source: Source
    request: Request
    notes: Notes
    serving_plan: ServingPlan | None = None
    folder: str = ""
    """Which of the layout's `folders` is being written."""
    layout_side_files: dict[str, Path] = field(default_factory=dict)
    """The source's side files that belong to this layout. It removes those that it deals with."""
    assets: Assets = field(default_factory=Assets)

    @cached_property
    def family(self) -> Family | None:
        return family_of(self.model, self.job)

    @cached_property
    def degrees(self) -> Degrees:
        return self.job.degrees

    @property
    def is_same_layout(self) -> bool:
        return self.job.layout == self.source_job.layout

    def list_stage_keys(self, stage: int) -> Keys:
        return stage_keys(self.model, self.job, stage)

    def copy_source_file(self, name: str, to: str) -> OutputFile:
        """One of the source's files, as it is."""
        return self.copy_file(self.source.files[name], to)

    def copy_file(self, file: Path, to: str) -> OutputFile:
        """The file is one of the source's, or a borrowed asset."""
        path = str(file)
        size, _ = self.assets.fingerprints.get(path) or self.source.fingerprints[path]
        return OutputFile(to, [Tensor.stored(InFile(path), 0, "uint8", (size,))], path)


class Layout(ABC):
    name: str
    capacity: Capacity
    _tensor_files = "(?!)"
    """A regular expression for the files that a job would load weights or their state from."""
    _own_files = "(?!)"
    """A regular expression for the side files that mean nothing in another layout."""
    _file_options: tuple[str, ...] = ()
    """These are the options about the look of the files that this layout obeys."""

    @abstractmethod
    def recognises_source(self, source: Source) -> bool:
        """By names alone if it can, since `watch` asks this of many folders."""

    @abstractmethod
    def read_checkpoint(self, source: Source) -> tuple[Model, Job]:
        """Indexes the tensors, and has `evidence.settle` work out what the files leave open."""

    @abstractmethod
    def plan_target_job(self, model: Model, pattern: Job, request: Request, notes: Notes) -> Job:
        """The job that it would be written for, which takes after `pattern`.

        Raises InputError if it cannot hold what is wished for.
        """

    @abstractmethod
    def lay_out_files(self, context: WriteContext) -> Iterable[OutputFile]: ...

    @abstractmethod
    def compose_advice(self, context: WriteContext) -> Advice:
        """How to go on from the target."""

    def find_awaited_file(self, source: Source, wants_optimizer: bool) -> str:
        """A file that a finished save has and this one lacks."""
        return ""

    def may_lack_ranks(self, model: Model, job: Job) -> bool:
        """Whether a save looks as if its last stages had not begun to write."""
        return False

    def obeys_option(self, option: str) -> bool:
        return option in self._file_options

    def is_tensor_file(self, name: str) -> bool:
        return bool(re.fullmatch(self._tensor_files, name))

    def is_own_file(self, name: str) -> bool:
        return bool(re.fullmatch(self._own_files, name))

    def takes_side_file(self, name: str, context: WriteContext) -> bool:
        """Whether a file of the source that no layout knows is copied into the target."""
        return not self.is_own_file(name)

    def list_target_folders(self) -> list[str]:
        """The parts of a target that each appear whole, all of one size. "" is the target."""
        return [""]

    def find_surplus_folders(
        self, path: Path, context: WriteContext, overwrite: bool
    ) -> list[Path]:
        """The folders at `path` that are left from an old target, if that is to be replaced."""
        return []

    def get_degrees(self, job: Job) -> Mapping[str, int]:
        return job.degrees.as_dict()

    def spell_stored_key(self, key: str, model: Model, job: Job) -> str:
        return key

    def list_stored_tensors(self, source: Source) -> Iterator[Listed]:
        """For `peek`, once `read` has run."""
        for name in sorted(source.tensor_files):
            yield from ((name, *listed) for listed in tensors_in(source.files[name]))

    def read(self, source: Source) -> tuple[Model, Job]:  # OLD NAME
        return self.read_checkpoint(source)

    def target(self, model: Model, pattern: Job, request: Request, notes: Notes) -> Job:  # OLD NAME
        return self.plan_target_job(model, pattern, request, notes)

    def awaited(self, source: Source, wants_optimizer: bool) -> str:  # OLD NAME
        return self.find_awaited_file(source, wants_optimizer)
