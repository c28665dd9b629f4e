"""Reads family and library files, and works out a family as one library builds it."""

from __future__ import annotations

import dataclasses
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from ..errors import InputError, either
from ..formats.yaml_file import read_yaml
from ..model.job import Job
from ..model.model import Model
from ..paths import AnyPath, expanded
from .family import HEAD, Family
from .schema import Build, FamilyFile, Library, TensorRule

FOLDER = Path(__file__).parent
ROOT = "model"
"""The key root under which a family file describes its architecture."""
OWN_CODE, USUAL_TRAINER, TRANSFORMERS = "paddle", "paddlenlp", "transformers"


@cache
def _files(folder: Path) -> dict[str, Path]:
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def shipped_names() -> list[str]:
    return list(_files(FOLDER))


def shipped() -> list[Family]:
    return [load_family(name) for name in shipped_names()]


@cache
def libraries() -> dict[str, Library]:
    return {name: read_yaml(path, Library) for name, path in _files(FOLDER / "libraries").items()}


def load_family(name: AnyPath, library: str = "") -> Family:
    """A library that the family does not list is taken to build it as the first one does."""
    return _family(_lineage(_locate(str(name), Path())), library)


def family_of(model: Model, job: Job) -> Family | None:
    return load_family(model.family.value, job.library.value) if model.family.value else None


def is_translatable(model: Model) -> bool:
    """Whether its family says how Paddle's form of it differs from that of transformers."""
    return bool(model.family.value and load_family(model.family.value).file.huggingface)


_Lineage = tuple[tuple[Path, int], ...]
"""A family's file and those that it extends, oldest first, each with its time of change."""


def _lineage(path: Path, younger: _Lineage = ()) -> _Lineage:
    own = path, path.stat().st_mtime_ns
    if own in younger:
        raise InputError(f"{path}: the family extends itself")
    base = _read(*own).extends
    return _lineage(_locate(base, path.parent), (own, *younger)) if base else (own, *younger)


@lru_cache
def _read(path: Path, modified: int) -> FamilyFile:
    file = read_yaml(path, FamilyFile)
    if unknown := file.libraries.keys() - libraries().keys():
        raise InputError(f"{path}: {min(unknown)} is no library\nChoose {either(libraries())}.")
    return file


def _locate(name: str, folder: Path) -> Path:
    plain = "".join(filter(str.isalnum, name.lower()))
    for stem, path in _files(FOLDER).items():
        if stem.replace("_", "") == plain:
            return path
    if not (path := folder / expanded(name)).is_file():
        known = either(shipped_names())
        raise InputError(f"{name} is neither a family nor a file\nThe families: {known}.")
    return path.resolve()


@lru_cache
def _family(lineage: _Lineage, library: str) -> Family:
    file = None
    for path, modified in lineage:
        own = _read(path, modified)
        file = _extended(file, own) if file else own
        if own.libraries:
            chosen = library if library in own.libraries else next(iter(own.libraries))
            file = _built(file, libraries()[chosen], own.libraries[chosen])
    file = file or FamilyFile("")
    builder = libraries()[library or next(iter(file.libraries), OWN_CODE)]
    return Family(file, path.stem if path.parent == FOLDER else str(path), builder)


def _extended(base: FamilyFile, file: FamilyFile) -> FamilyFile:
    given = {f.name: value for f in dataclasses.fields(file) if (value := getattr(file, f.name))}
    own: dict[str, Any] = {"model_types": file.model_types, "signature": file.signature}
    if file.root and file.root != base.root:
        own["huggingface"] = file.huggingface  # whose keys are spelled under the root
    own |= {"tensors": base.tensors + file.tensors, "libraries": base.libraries | file.libraries}
    return replace(base, **given | own)


def _built(file: FamilyFile, library: Library, build: Build) -> FamilyFile:
    def as_built(pattern: str, rule: TensorRule) -> TensorRule:
        if HEAD.startswith(f"{pattern}.") and library.head == "hidden_by_vocab":
            rule = replace(rule, split="column", vocabulary=True) if rule.split == "vocab" else rule
        return replace(
            rule,
            match=[pattern],
            whole_if_indivisible=rule.whole_if_indivisible or pattern in build.whole_if_indivisible,
            config_flag=build.config_flags.get(pattern, rule.config_flag),
            trainer_name=build.names.get(pattern, rule.trainer_name),
            trainer_pipe_name=build.pipe_names.get(pattern, rule.trainer_pipe_name),
        )

    rules = [*file.tensors, *build.tensors]
    return replace(
        _under_root(file, build.root or file.root or library.root.replace("{family}", file.name)),
        tensors=[as_built(pattern, rule) for rule in rules for pattern in rule.match],
        architecture=build.architecture or file.architecture,
        order_with_mp=build.order_with_mp or file.order_with_mp,
        assumed_with_mp=build.assumed_with_mp or file.assumed_with_mp,
        vocab_multiple=file.vocab_multiple or library.vocab_multiple,
    )


def _under_root(file: FamilyFile, root: str) -> FamilyFile:
    old, spec = file.root or ROOT, file.huggingface

    def moved(key: str) -> str:
        return root + key.removeprefix(old) if key.startswith(f"{old}.") else key

    if spec and root != old:
        keys = {moved(ours): theirs for ours, theirs in spec.keys.items()}
        spec = replace(spec, keys=keys if keys and old not in keys else {root: ROOT})
    return replace(
        file,
        root=root,
        pipeline=[replace(entry, model=moved(entry.model)) for entry in file.pipeline],
        tied=file.tied and replace(file.tied, table=moved(file.tied.table)),
        huggingface=spec,
    )
