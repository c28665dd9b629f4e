"""An architecture as one library builds it: the rule for each of its keys."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from ..conventions import patterns
from ..model.model import Parameter
from .schema import Build, FamilyFile, Library, TensorRule

HEAD = "lm_head.weight"
LORA_LEAVES = ("lora_A", "lora_B")
LEAVES = ("weight", "bias", *LORA_LEAVES)


class Match(NamedTuple):
    rule: TensorRule
    pattern: str
    names_leaf: bool
    """The pattern names the tensor itself, and not the sublayer that holds it."""


def _under_own_keys(file: FamilyFile, build: Build) -> FamilyFile:
    def own(key: str) -> str:
        return patterns.renamed(key, build.keys.items())

    tied = file.tied and replace(file.tied, table=own(file.tied.table), head=own(file.tied.head))
    return replace(
        file, tied=tied, pipeline=[replace(e, model=own(e.model)) for e in file.pipeline]
    )


class Family:
    def __init__(self, file: FamilyFile, origin: str, library: Library, build: Build) -> None:
        self._described, self.file = file, _under_own_keys(file, build)
        self.name, self.library, self.build = file.name, library, build
        self.origin = origin
        """What to pass as --family to get this family again."""
        self._patterns = [(pattern, rule) for rule in file.tensors for pattern in rule.match]
        self._has_numbers = any(patterns.generalised(p) != p for p, _ in self._patterns)
        self._orders = self._order(False), self._order(True)
        self._matches: dict[str, Match | None] = {}
        self.fusable = {p.rpartition(".")[2]: rule for p, rule in self._patterns if rule.parts}
        """The fused sublayers that it can take apart, by the last component of their keys."""

    @cached_property
    def plain(self) -> Family:
        """The family before its library has renamed anything."""
        return Family(self._described, self.origin, self.library, replace(self.build, keys={}))

    @cached_property
    def head(self) -> str:
        """The key of the output layer's weight."""
        tied = self.file.tied
        match = self.match(tied.head) if tied else None
        if tied and match and (match.rule.vocabulary or match.rule.split == "vocab"):
            return tied.head
        return HEAD

    @property
    def is_always_tied(self) -> bool:
        """Its library ties the output layer to the word table, whatever the config says."""
        return self.build.computes_with.get("tie_word_embeddings") is True

    def fused_among(self, keys: Iterable[str]) -> set[str]:
        return {part for key in keys for part in key.split(".")} & self.fusable.keys()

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
        for order in (self.build.order, self.file.order_with_mp if is_parallel else []):
            moved = iter(order)
            listed = [next(moved) if pattern in order else pattern for pattern in listed]
        return {pattern: place for place, pattern in enumerate(listed)}
