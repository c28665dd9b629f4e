"""Reads family and library files, and works out a family as one library builds it."""

from __future__ import annotations

import dataclasses
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, TypeVar

from ..conventions import patterns
from ..errors import InputError, either
from ..formats.yaml_file import read_yaml
from ..model.job import Job
from ..model.model import Model
from ..paths import AnyPath, expanded
from .family import HEAD, Family
from .schema import Build, FamilyFile, Launch, Library, TensorRule

FOLDER = Path(__file__).parent
ROOT = "model"
"""The key root under which a family file describes its architecture."""
OWN_CODE, USUAL_TRAINER, TRANSFORMERS = "paddle", "paddlenlp", "transformers"
_Record = TypeVar("_Record", Build, Launch, Library, FamilyFile)


@cache
def _files(folder: Path) -> dict[str, Path]:
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def shipped_names() -> list[str]:
    return list(_files(FOLDER))


def shipped() -> list[Family]:
    return [load_family(name) for name in shipped_names()]


@cache
def libraries() -> dict[str, Library]:
    own = {name: read_yaml(path, Library) for name, path in _files(FOLDER / "libraries").items()}
    return {
        name: _overlaid(own[library.extends], library) if library.extends else library
        for name, library in own.items()
    }


def paddles_libraries() -> list[str]:
    return sorted(_files(FOLDER / "libraries").keys() - {TRANSFORMERS})


def builds_of(name: str) -> dict[str, Family]:
    """The family as each of the libraries that it lists builds it."""
    return {library: load_family(name, library) for library in load_family(name).file.libraries}


def load_family(name: AnyPath, library: str = "") -> Family:
    """A library that the family does not list is taken to build it as the first one does."""
    return _family(_lineage(_locate(str(name), Path())), library)


def family_of(model: Model, job: Job) -> Family | None:
    return load_family(model.family.value, job.library.value) if model.family.value else None


def is_of_a_trainers_library(model: Model, job: Job) -> bool:
    """Returns whether a Trainer saved the model, or a library with a Trainer builds its family."""
    builders = load_family(model.family.value).file.libraries if model.family.value else {}
    return any(libraries()[name].trainer for name in [job.library.value, *builders])


def is_translatable(model: Model) -> bool:
    """Whether its family says how Paddle's form of it differs from that of transformers."""
    return bool(model.family.value and load_family(model.family.value).file.huggingface)


def left_fused(model: Model) -> set[str]:
    """The sublayers that PaddleFormers' export has left fused, which transformers cannot load."""
    family = load_family(model.family.value) if model.family.value else None
    if family is None or family.file.huggingface is None:
        return set()
    return family.fused_among(model.full_keys()) - family.file.huggingface.fused.keys()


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


@lru_cache(maxsize=512)
def _family(lineage: _Lineage, library: str) -> Family:
    file, build, is_built = FamilyFile(""), Build(), True
    for path, modified in lineage:
        own = _read(path, modified)
        # A file that lists no libraries spells its keys as its base is built.
        if not (own.libraries or is_built):
            file, build = _built_by(file, library)
        file, is_built = _extended(file, own), not own.libraries
    if not is_built:
        file, build = _built_by(file, library)
    builder = libraries()[library or next(iter(file.libraries), OWN_CODE)]
    return Family(file, path.stem if path.parent == FOLDER else str(path), builder, build)


def _given(record: _Record) -> dict[str, Any]:
    return {f.name: value for f in dataclasses.fields(record) if (value := getattr(record, f.name))}


def _overlaid(base: _Record, over: _Record) -> _Record:
    """Tables are merged, and tensor rules added. Any other value takes the place of the base's."""
    values = _given(over)
    for name, value in values.items():
        if isinstance(value, dict):
            values[name] = getattr(base, name) | value
        elif name in ("builds", "launch"):
            values[name] = _overlaid(getattr(base, name), value)
        elif name == "tensors":
            values[name] = getattr(base, name) + value
    return replace(base, **values)


def _extended(base: FamilyFile, file: FamilyFile) -> FamilyFile:
    own: dict[str, Any] = {"model_types": file.model_types, "signature": file.signature}
    if file.root and file.root != base.root:
        own["huggingface"] = file.huggingface  # whose keys are spelled under the root
    if file.libraries:
        own["libraries"] = {
            name: _overlaid(base.libraries.get(name, Build()), build)
            for name, build in file.libraries.items()
        }
    return replace(_overlaid(base, file), **own)


def _built_by(file: FamilyFile, name: str) -> tuple[FamilyFile, Build]:
    name = name if name in file.libraries else next(iter(file.libraries))
    build = _overlaid(libraries()[name].builds, file.libraries[name])
    return _built(file, libraries()[name], build), build


def _built(file: FamilyFile, library: Library, build: Build) -> FamilyFile:
    def as_built(pattern: str, rule: TensorRule) -> TensorRule:
        if HEAD.startswith(f"{pattern}.") and library.head == "hidden_by_vocab":
            rule = replace(rule, split="column", vocabulary=True) if rule.split == "vocab" else rule
        return replace(
            rule,
            # The architecture's own key is covered too, for a model on its way to or from it.
            match=list(dict.fromkeys([pattern, patterns.renamed(pattern, build.keys.items())])),
            whole_if_indivisible=rule.whole_if_indivisible or pattern in build.whole_if_indivisible,
            config_flag=build.config_flags.get(pattern, rule.config_flag),
            trainer_name=build.names.get(pattern, rule.trainer_name),
            trainer_pipe_name=build.pipe_names.get(pattern, rule.trainer_pipe_name),
        )

    rules = _with_parts([*file.tensors, *build.tensors])
    root = build.root or file.root or library.root.replace("{family}", file.name) or ROOT
    if build.computes_with.get("tie_word_embeddings") is False:
        file = replace(file, tied=None)
    usual_class = file.huggingface.architecture if file.huggingface else ""
    return replace(
        _under_root(file, root),
        tensors=[as_built(pattern, rule) for rule in rules for pattern in rule.match],
        architecture=build.architecture or file.architecture or usual_class,
        order_with_mp=build.order_with_mp or file.order_with_mp,
        assumed_with_mp=build.assumed_with_mp or file.assumed_with_mp,
        vocab_multiple=file.vocab_multiple or library.vocab_multiple,
    )


def _with_parts(rules: list[TensorRule]) -> list[TensorRule]:
    """The parts of a fused sublayer are split as it is, unless they have rules of their own."""
    listed = {pattern for rule in rules for pattern in rule.match}
    parts = {p.rpartition(".")[2]: rule.parts for rule in rules for p in rule.match if rule.parts}
    completed = []
    for rule in rules:
        completed.append(rule)
        for stem, dot, whole in (pattern.rpartition(".") for pattern in rule.match):
            for number, part in enumerate(parts.get(whole, ()) if rule.fused else ()):
                heads = "query" if rule.heads and number == 0 else rule.heads
                if stem + dot + part not in listed:
                    completed.append(TensorRule([stem + dot + part], rule.split, heads=heads))
    return completed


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
