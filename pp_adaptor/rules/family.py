"""Finds a model's family, and the family's rule for a key."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError, either
from ..formats.yaml_file import read_yaml
from ..model.checkpoint import Checkpoint, Parameter
from ..options import AnyPath
from ..paths import expanded
from . import patterns
from .family_schema import FamilyFile, TensorRule

SHIPPED = Path(__file__).parent.parent / "families"
LORA_LEAVES = ("lora_A", "lora_B")
LEAVES = ("weight", "bias", *LORA_LEAVES)


class Match(NamedTuple):
    rule: TensorRule
    pattern: str
    names_leaf: bool
    """The pattern names the tensor itself, and not the sublayer that holds it."""


class Family:
    def __init__(self, file: FamilyFile, origin: str) -> None:
        self.file, self.name = file, file.name
        self.origin = origin
        """What to pass as --family to get this family again."""
        self._patterns = [(pattern, rule) for rule in file.tensors for pattern in rule.match]
        self._has_numbers = any(patterns.generalised(p) != p for p, _ in self._patterns)
        self._orders = self._order(False), self._order(True)
        self._matches: dict[str, Match | None] = {}

    def match(self, key: str) -> Match | None:
        """The longest pattern that ends the key, or ends the sublayer of a usual leaf."""
        if not self._has_numbers:
            key = patterns.generalised(key)
        if key not in self._matches:
            self._matches[key] = self._search(key)
        return self._matches[key]

    def _search(self, key: str) -> Match | None:
        sublayer, _, leaf = key.rpartition(".")
        best, best_length = None, (0, 0)
        for pattern, rule in self._patterns:
            names_leaf = bool(patterns.find_suffix(pattern, key))
            if names_leaf or (leaf in LEAVES and patterns.find_suffix(pattern, sublayer)):
                length = (pattern.count(".") + 2 - names_leaf, names_leaf - pattern.count("*"))
                if length >= best_length:  # a later rule overrides an inherited one
                    best, best_length = Match(rule, pattern, names_leaf), length
        return best

    def match_parameter(self, key: str, parameter: Parameter) -> Match | None:
        """An entry that is itself the output layer has the bare key `weight`. Its name tells."""
        found = self.match(key)
        if found is None and "." not in parameter.key:
            prefix = parameter.name.rpartition("_")[0].partition(".")[0].rpartition("_")[0]
            for pattern, rule in self._patterns:
                if prefix and prefix in (rule.trainer_name, rule.trainer_pipe_name):
                    return Match(rule, pattern, False)
        return found

    def position(self, key: str, mp: int) -> tuple[Any, ...]:
        """Sorts one layer's keys as the model lists them: experts one by one, by number."""
        found = self.match(key)
        order = self._orders[mp > 1]
        if found is None:
            return len(order), patterns.natural(key)
        stem, star, _ = found.pattern.partition("*")
        group = next(n for p, n in order.items() if p.startswith(stem + star)) if star else None
        own, leaf = order[found.pattern], key.rpartition(".")[2]
        numbers = [part for part in patterns.natural(key) if part[0] >= 0]
        return own if group is None else group, numbers, own, (*LEAVES, leaf).index(leaf)

    def _order(self, is_parallel: bool) -> dict[str, int]:
        listed = list(dict.fromkeys(pattern for pattern, _ in self._patterns))
        if is_parallel:
            moved = iter(self.file.order_with_mp)
            listed = [next(moved) if p in self.file.order_with_mp else p for p in listed]
        return {pattern: place for place, pattern in enumerate(listed)}


@cache
def shipped() -> dict[str, Family]:
    return {path.stem: Family(_read(path), path.stem) for path in sorted(SHIPPED.glob("*.yaml"))}


def _read(path: Path, seen: tuple[Path, ...] = ()) -> FamilyFile:
    file = read_yaml(path, FamilyFile)
    if not file.extends:
        return file
    if path in seen:
        raise InputError(f"{path}: the family extends itself")
    base = _read(_locate(file.extends, path.parent), (*seen, path))
    given = {f.name: value for f in dataclasses.fields(file) if (value := getattr(file, f.name))}
    own: dict[str, Any] = {"model_types": file.model_types, "signature": file.signature}
    if file.root and file.root != base.root:
        own["huggingface"] = file.huggingface  # whose keys are spelled under the root
    own["tensors"] = base.tensors + file.tensors
    return dataclasses.replace(base, **given | own)


def _locate(name: str, folder: Path) -> Path:
    known = {path.stem: path for path in sorted(SHIPPED.glob("*.yaml"))}
    plain = "".join(filter(str.isalnum, name.lower()))
    for stem, path in known.items():
        if stem.replace("_", "") == plain:
            return path
    if not (path := folder / expanded(name)).is_file():
        raise InputError(f"{name} is neither a family nor a file\nThe families: {either(known)}.")
    return path.resolve()


def load_family(name: AnyPath) -> Family:
    path = _locate(str(name), Path())
    return shipped()[path.stem] if path.parent == SHIPPED else Family(_read(path), str(path))


def family_of(checkpoint: Checkpoint) -> Family | None:
    return load_family(checkpoint.family) if checkpoint.family else None


def recognise(keys: Iterable[str], config: dict[str, Any] | None) -> Family | None:
    """The family whose signature the keys show. The config's model type decides among several."""
    shapes = {patterns.generalised(key) for key in keys}
    model_type = (config or {}).get("model_type")

    def shows(choices: str) -> bool:
        return any(patterns.find(p.strip(), key) for p in choices.split("|") for key in shapes)

    def fit(family: Family) -> tuple[bool, bool, int, int]:
        signature = family.file.signature
        is_shown = bool(signature) and all(map(shows, signature))
        covered = sum(family.match(key) is not None for key in shapes) if is_shown else 0
        has_root = any(key.startswith(f"{family.file.root}.") for key in shapes)
        return model_type in family.file.model_types, is_shown, covered + has_root, len(signature)

    fits = {family: fit(family) for family in shipped().values()}
    best = max(fits, key=fits.__getitem__)
    return best if any(fits[best][:2]) else None
