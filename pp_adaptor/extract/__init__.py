"""Finds a checkpoint's layout and indexes it. Only headers are read."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ..errors import InputError, some
from ..evidence.memory import remembered
from ..formats.file_kinds import is_companion
from ..formats.manifest import MANIFEST, Manifest, read_manifest
from ..hints import Hints
from ..layouts import LAYOUTS, find_layout, is_tensor_file_of_any_layout
from ..layouts.common.layout import Layout
from ..layouts.common.source import Source
from ..model.dtypes import DTYPES
from ..model.job import Job
from ..model.model import Model, Parameter
from ..model.notes import Notes
from ..paths import AnyPath

_OPTIMIZER_FILE = re.compile(r"(?!.*meta_state\.pdopt).*\.pdopt")


@dataclass(frozen=True)
class Extraction:
    model: Model
    job: Job
    layout: Layout
    storage: Source
    """`storage` is the checkpoint's files, with what reading them has turned up."""
    manifest: Manifest | None
    """The checkpoint's own, if it has one and the files are still those that it describes."""


def extract(
    paths: AnyPath | Sequence[AnyPath],
    hints: Hints,
    notes: Notes,
    *,
    layout: Layout | None = None,
    wants_duplicates: bool = False,
    needs_optimizer: bool = True,
    has_live_model: bool = False,
) -> Extraction:
    """Without `needs_optimizer`, the weights are rescued from beside bad optimizer files."""
    source = Source(
        paths, hints, notes, wants_duplicates=wants_duplicates, has_live_model=has_live_model
    )
    try:
        return _extract(source, layout)
    except InputError as error:
        if needs_optimizer:
            raise
        source = Source(
            paths, hints, notes, wants_duplicates=wants_duplicates, has_live_model=has_live_model
        )
        source.hide_files(_OPTIMIZER_FILE)
        found = _extract(source, layout)
        notes.add_loss(f"the optimizer files are not used: {error.problems[0].splitlines()[0]}")
        return found


def _extract(source: Source, known_layout: Layout | None) -> Extraction:
    layout = known_layout or find_layout(source)
    source.begin_reading(_is_part_of_a_checkpoint)
    manifest, faults = _manifest(source)
    if manifest and not faults:
        source.hints = remembered(source.hints, manifest.facts)
        layout = known_layout or LAYOUTS.get(manifest.layout, layout)
    model, job = layout.read(source)
    if job.files.is_per_rank:
        source.check_degree_flags(job.degrees)
        if manifest and faults:
            _refuse_lost_ranks(model, job, manifest, source)
    source.problems.raise_any()
    if not model.layers:
        raise InputError(f"{source}: the checkpoint holds no tensors")
    if faults:
        source.notes.add_notice(
            f"{MANIFEST} is not used: {some(faults, 2)} changed after it was written"
        )
        manifest = None
    if manifest and manifest.facts.float8:
        model = _with_float8(model, manifest.facts.float8)
    return Extraction(_with_progress(model, manifest), job, layout, source, manifest)


def _is_part_of_a_checkpoint(name: str) -> bool:
    return name.endswith(".pdopt") or is_companion(name) or is_tensor_file_of_any_layout(name)


def _manifest(source: Source) -> tuple[Manifest | None, dict[str, str]]:
    if MANIFEST not in source.files:
        return None, {}
    manifest = read_manifest(source.files[MANIFEST])
    if source.lone_file and source.lone_file not in manifest.files:
        return None, {}
    return manifest, manifest.faults(source.files)


def _with_progress(model: Model, manifest: Manifest | None) -> Model:
    """Not every layout has a place for the step and the epoch."""
    if manifest and model.step in (None, manifest.facts.step) and model.epoch is None:
        return replace(model, step=manifest.facts.step, epoch=manifest.facts.epoch)
    return model


def _with_float8(model: Model, dtypes: dict[str, str]) -> Model:
    """A pickle holds these as int8, and only the manifest knows better."""

    def retyped(key: str, parameter: Parameter) -> Parameter:
        dtype = dtypes.get(key, "")
        if parameter.main_tensor.dtype != "int8" or not (
            dtype in DTYPES and dtype.startswith("float8")
        ):
            return parameter
        return parameter.map_tensors(lambda t: t.reinterpret(dtype) if t.dtype == "int8" else t)

    return model.map_parameters(retyped)


def _refuse_lost_ranks(model: Model, job: Job, manifest: Manifest, source: Source) -> None:
    """The ranks that are left can look like a whole checkpoint of a lower degree."""
    found, hints = job.degrees.as_dict(), source.hints
    told = {"pp": hints.src_pp, "mp": hints.src_mp, "sharding": hints.sharding}
    for name, flag in told.items():
        written = manifest.degrees.get(name, 1)
        if not flag and written > found[name] and (name != "sharding" or model.has_optimizer):
            source.problems.add(
                f"{source}: it was written with {name}={written}, but ranks are missing"
            )
