"""Finds a checkpoint's layout and indexes it. Only headers are read."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from ..errors import InputError, some
from ..families.catalog import shipped_names
from ..formats.file_kinds import is_companion, is_loose
from ..formats.manifest import MANIFEST, Manifest, read_manifest
from ..layouts import LAYOUTS, find_layout, is_tensor_file_of_any_layout
from ..layouts.layout import Layout
from ..layouts.source import Source
from ..model.checkpoint import Checkpoint
from ..model.fingerprints import Fingerprints, take_fingerprints
from ..model.notes import Notes
from ..options import AnyPath, Hints, describe

_OPTIMIZER_FILE = re.compile(r"(?!.*meta_state\.pdopt).*\.pdopt")
_OVERRULED_BY = {"blocks": "transformer_layer_num", "num_kv_heads": "num_heads"}


@dataclass(frozen=True)
class Extraction:
    checkpoint: Checkpoint
    layout: Layout
    source: Source
    manifest: Manifest | None
    """The checkpoint's own, if it has one and the files are still those that it describes."""
    fingerprints: Fingerprints

    @property
    def loose(self) -> frozenset[str]:
        """The paths of the side files that may change freely."""
        names = filter(is_loose, self.checkpoint.side_files)
        return frozenset(str(self.source.files[name]) for name in names)


def extract(
    paths: AnyPath | Sequence[AnyPath],
    hints: Hints,
    notes: Notes,
    *,
    twins: bool = False,
    needs_optimizer: bool = True,
) -> Extraction:
    """Without `needs_optimizer`, the weights are rescued from beside bad optimizer files."""
    source = Source(paths, hints, notes)
    source.wants_twins = twins
    try:
        return _extract(source)
    except InputError as error:
        if needs_optimizer:
            raise
        source = Source(paths, hints, notes)
        source.wants_twins = twins
        source.hide(_OPTIMIZER_FILE)
        found = _extract(source)
        notes.loss(f"the optimizer files are not used: {error.problems[0].splitlines()[0]}")
        return found


def _extract(source: Source) -> Extraction:
    hints, notes = source.hints, source.notes
    layout = find_layout(source)
    source.check_not_files(_is_part_of_a_checkpoint)
    fingerprints = take_fingerprints(source.files.values())
    manifest, faults = _manifest(source)
    if manifest and not faults:
        source.hints = _remembered(hints, manifest)
        layout = LAYOUTS.get(manifest.layout, layout)
    checkpoint = layout.read(source)
    if layout.records_degrees:
        source.check_flags(checkpoint.degrees)
        if manifest and faults:
            _refuse_lost_ranks(checkpoint, manifest, source)
    source.problems.raise_any()
    if not checkpoint.layers:
        raise InputError(f"{source}: the checkpoint holds no tensors")
    if manifest and faults:
        notes.notice(f"{MANIFEST} is not used: {some(faults, 2)} changed after it was written")
        manifest = None
    if manifest and checkpoint.step in (None, manifest.facts.step) and checkpoint.epoch is None:
        checkpoint = replace(checkpoint, step=manifest.facts.step, epoch=manifest.facts.epoch)
    checkpoint = replace(checkpoint, side_files=source.side_files())
    return Extraction(checkpoint, layout, source, manifest, fingerprints)


def _is_part_of_a_checkpoint(name: str) -> bool:
    is_optimizer = name.endswith(".pdopt")
    return is_optimizer or is_companion(name) or is_tensor_file_of_any_layout(name)


def _manifest(source: Source) -> tuple[Manifest | None, dict[str, str]]:
    if MANIFEST not in source.files:
        return None, {}
    manifest = read_manifest(source.files[MANIFEST])
    if source.lone_file and source.lone_file not in manifest.files:
        return None, {}
    return manifest, manifest.faults(source.files)


def _remembered(hints: Hints, manifest: Manifest) -> Hints:
    """The hints, with what the conversion that made this checkpoint knew where they are silent."""
    given = {field.name: getattr(hints, field.name) for field in dataclasses.fields(Hints)}
    facts = {
        name: value
        for name, value in manifest.facts.hints.items()
        if name in given and given[name] is None and not given.get(_OVERRULED_BY.get(name, ""))
    }
    if hints.config:
        facts = {name: value for name, value in facts.items() if not name.endswith("heads")}
    # A manifest may name a family that we ship, but its text never becomes a path.
    facts.pop("config", None)
    if facts.get("family") not in shipped_names():
        facts.pop("family", None)
    kinds = {option.name: option.type for option in describe(Hints)}
    try:
        return Hints(**given | {name: msgspec.convert(v, kinds[name]) for name, v in facts.items()})
    except msgspec.ValidationError as error:
        raise InputError(f"{MANIFEST}: its facts are damaged: {error}") from None


def _refuse_lost_ranks(checkpoint: Checkpoint, manifest: Manifest, source: Source) -> None:
    """The ranks that are left can look like a whole checkpoint of a lower degree."""
    found, hints = checkpoint.degrees.as_dict(), source.hints
    told = {"pp": hints.src_pp, "mp": hints.src_mp, "sharding": hints.sharding}
    for name, flag in told.items():
        written = manifest.degrees.get(name, 1)
        if not flag and written > found[name] and (name != "sharding" or checkpoint.has_optimizer):
            source.problems.add(
                f"{source}: it was written with {name}={written}, but ranks are missing"
            )
