"""What a layout is: a reader, a writer, and the traits that the segmenter must know."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..formats.output import OutputFile
from ..model.checkpoint import Checkpoint
from ..model.notes import Notes
from ..model.tensor import Tensor
from ..options import AdaptOptions, ShardingKind
from .source import Source


@dataclass(frozen=True)
class Writing:
    """What a writer has besides the checkpoint to write."""

    source: Checkpoint
    options: AdaptOptions
    notes: Notes
    own_files: dict[str, Tensor]
    """The source's side files that belong to this layout. The writer removes those it carries."""
    paths: Mapping[str, Path]

    def copy(self, name: str, to: str) -> OutputFile:
        return OutputFile(to, [self.source.side_files[name]], str(self.paths[name]))


@dataclass(frozen=True, kw_only=True)
class Layout:
    name: str
    recognises: Callable[[Source], bool]
    read: Callable[[Source], Checkpoint]
    write: Callable[[Checkpoint, Writing], Iterable[OutputFile]]
    advise: Callable[[Checkpoint, Writing], list[str]]
    """How to go on from the target."""

    tensor_files: str
    """A regular expression for the files that a job would load weights or their state from."""
    awaited: Callable[[Source, bool], str] = lambda *_: ""
    """A file that a finished save has and this one lacks. The flag: optimizer state is wanted."""
    own_files: str = "(?!)"
    """A regular expression for the side files that mean nothing in another layout."""
    degrees: tuple[str, ...] = ()
    sharding_kinds: tuple[ShardingKind, ...] = ("v1",)
    records_degrees: bool = True
    keys: Literal["any", "pipeline", "model", "model if known"] = "any"
    joins_ranks: Callable[[Checkpoint], bool] = lambda _: False
    """Whether it lays mp ranks' parts side by side, and so needs to know their axes."""
    keyed_by_name: Callable[[Checkpoint], bool] = lambda _: True
    """Whether optimizer state is found by tensor name."""
    holds_optimizer: Callable[[AdaptOptions], bool] = lambda _: True
    shows_splits: bool = False
    """The files say how each tensor is cut, so they can be rewritten without being understood."""
    stores_shared_once: bool = False
    is_for_trainer: bool = False
    """The job builds PaddleNLP's or PaddleFormers' model classes."""
    lists_whole_tensors: Callable[[Source], Iterable[tuple[str, str, Tensor]]] | None = None
    """Keys, names and tensors for peek, where a file's own would be mere fragments."""
