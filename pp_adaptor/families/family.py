"""A Family is an architecture as one library builds it. It finds the rule for each key.

A *library*, such as PaddleNLP, is a code base that implements the architecture. Its *build* is what
it does differently from the family's YAML file, such as renaming keys.

A rule says how tensor parallelism (mp) splits a sublayer, and has *patterns*: runs of a key's
dotted components, in which * stands for any one. A key's last component is its *leaf*, such as
`weight`. A pattern usually names the sublayer before the leaf, but may include the leaf.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from ..conventions import patterns
from ..conventions.config import TIE_KEY
from ..errors import InputError
from ..model.model import Parameter
from .library_schema import Library
from .schema import Build, FamilyFile, HuggingFace, TensorRule

HEAD_KEY = "lm_head.weight"
"""This is the usual key of the output layer's weight."""
LORA_LEAVES = ("lora_A", "lora_B")
USUAL_LEAVES = ("weight", "bias", *LORA_LEAVES)
"""A sublayer's rule covers these tensors of it, which the sublayer lists in this order."""
MTP_ONLY_SUBLAYERS = ("eh_proj", "enorm")
"""Only a block for multi-token prediction has either of these sublayers."""


class Match(NamedTuple):
    """A match is the rule that covers a key, with the pattern by which it does."""

    rule: TensorRule
    pattern: str
    includes_leaf: bool
    """This is set if the pattern includes the leaf: `q_proj.weight`, and not just `q_proj`."""


class Family:
    """This holds a family's file, its library, and that library's build of it."""

    def __init__(self, file: FamilyFile, origin: str, library: Library, build: Build) -> None:
        self._plain_file = file
        self.file = _rename_keys_for_build(file, build)
        self.name = file.name
        self.origin = origin
        """This is the name or path to pass as --family, to get this family again."""
        self.library = library
        self.build = build

        self.fusable: dict[str, TensorRule] = {}
        """This maps the name of a fused sublayer, such as `qkv_proj`, to its rule."""
        self._patterns_and_rules: list[tuple[str, TensorRule]] = []
        for rule in file.tensors:
            for pattern in rule.match:
                self._patterns_and_rules.append((pattern, rule))
                if rule.parts:  # Only a fused sublayer has parts, such as `q_proj`.
                    _, _, sublayer_name = pattern.rpartition(".")
                    self.fusable[sublayer_name] = rule

        all_patterns = [pattern for pattern, _ in self._patterns_and_rules]
        self._has_numbered_patterns = any(patterns.mask_numbers(p) != p for p in all_patterns)
        # A pattern's place is its position in the order in which the model constructs sublayers.
        self._places = _assign_places(all_patterns, [build.order])
        self._places_with_mp = _assign_places(all_patterns, [build.order, file.order_with_mp])
        self._match_cache: dict[str, Match | None] = {}
        self._sort_key_cache: dict[tuple[str, bool], tuple[Any, ...]] = {}

    @cached_property
    def plain(self) -> Family:
        """This is the family without the library's renamed sublayers (`build.keys`).

        Keys still start with the library's own first component, such as `llama` or `model`.
        """
        return Family(self._plain_file, self.origin, self.library, replace(self.build, keys={}))

    @cached_property
    def head(self) -> str:
        """This is the key of the output layer's weight."""
        tied = self.file.tied
        if tied is None:
            return HEAD_KEY
        # The file's `tied` section names the embedding (`table`) and the output layer (`head`).
        # A user's file may name any tied tensor there, so we use that key only if its rule shows
        # that it runs over the vocabulary.
        match = self.match(tied.head)
        if match and (match.rule.vocabulary or match.rule.split == "vocab"):
            return tied.head
        return HEAD_KEY

    @property
    def is_always_tied(self) -> bool:
        """This is true if the output layer is the embedding table, whatever the config says."""
        return self.build.fixed_settings.get(TIE_KEY) is True

    @property
    def keeps_transformers_keys(self) -> bool:
        """This is true if the library renames the family's keys just as transformers does."""
        mapping = self.file.huggingface
        return mapping is not None and bool(mapping.keys) and self.build.keys == mapping.keys

    @property
    def export_mapping(self) -> HuggingFace | None:
        """This says what an export to transformers does, if the family has one."""
        return self.file.huggingface or self.file.export_only

    def find_fused_sublayers(self, keys: Iterable[str]) -> set[str]:
        """Returns the names of the family's fused sublayers that occur in these keys."""
        return patterns.collect_components(keys) & self.fusable.keys()

    def match(self, key: str) -> Match | None:
        """Returns the rule whose pattern covers the most of the key's end, or None if none does."""
        if not self._has_numbered_patterns:
            # No pattern names a number, so `layers.0.mlp` and `layers.1.mlp` have the same rule,
            # and can share one item of the cache.
            key = patterns.mask_numbers(key)
        if key not in self._match_cache:
            self._match_cache[key] = self._find_best_match(key)
        return self._match_cache[key]

    def _find_best_match(self, key: str) -> Match | None:
        sublayer, _, leaf = key.rpartition(".")
        matches = []
        for pattern, rule in self._patterns_and_rules:
            if patterns.find_suffix(pattern, key):
                matches.append(Match(rule, pattern, includes_leaf=True))
            elif leaf in USUAL_LEAVES and patterns.find_suffix(pattern, sublayer):
                matches.append(Match(rule, pattern, includes_leaf=False))
        # Among equals the last rule wins, so that a file overrides the family that it extends.
        return max(reversed(matches), key=score_match, default=None)

    def match_parameter(self, key: str, parameter: Parameter) -> Match | None:
        """Returns the rule for a key, or else the one that the parameter's tensor name points to.

        A pipeline may give its output layer a key such as `33.weight`, which no pattern matches.
        Then the tensor name that Paddle generated from the layer's class identifies it.

        A parameter that is tied to a replicated one gets that one's rule, whatever its own key.
        """
        tied_match = self.match(parameter.tied_to) if parameter.tied_to else None
        if tied_match and tied_match.rule.split == "replicated":
            return tied_match  # It is the same tensor as one that every rank holds whole.
        match = self.match(key)
        if match is not None:
            return match
        # `key` is the full key. `parameter.key` is relative to its layer: `weight` for `33.weight`.
        if "." in parameter.key:
            return None  # The tensor name comes from a sublayer's class, and not from the layer's.
        # The tensor name `llama_lm_head_0.w_0` has the prefix `llama_lm_head`.
        name_without_index, _, _ = parameter.name.rpartition("_")  # llama_lm_head_0.w
        layer_name, _, _ = name_without_index.partition(".")  # llama_lm_head_0
        prefix, _, _ = layer_name.rpartition("_")
        if not prefix:
            return None
        for pattern, rule in self._patterns_and_rules:
            # A Trainer's model uses `trainer_name` as the prefix, or `trainer_pipe_name` under pp.
            if prefix in (rule.trainer_name, rule.trainer_pipe_name):
                # A file that extends the family may have a later rule for the same pattern.
                last_rule_by_pattern = dict(self._patterns_and_rules)
                return Match(last_rule_by_pattern[pattern], pattern, includes_leaf=False)
        return None

    def make_sort_key(self, key: str, mp: int) -> tuple[Any, ...]:
        """Returns a value that sorts one layer's keys in the order in which the model builds them.

        That is the order of the rules, except that one expert is built whole before the next.
        Keys that have no rule come last.
        """
        cache_key = (key, mp > 1)  # Every layer has the same keys.
        if cache_key not in self._sort_key_cache:
            self._sort_key_cache[cache_key] = self._compute_sort_key(key, mp)
        return self._sort_key_cache[cache_key]

    def _compute_sort_key(self, key: str, mp: int) -> tuple[Any, ...]:
        places = self._places_with_mp if mp > 1 else self._places
        match = self.match(key)
        if match is None:
            return len(places), patterns.make_natural_sort_key(key)
        if match.pattern not in places:
            # `_assign_places` has put a misspelt pattern of a reordering in this one's place.
            raise InputError(
                f"the family {self.name} has a pattern in order or order_with_mp that no rule has\n"
                "Spell each pattern there exactly as in the `match` of its rule."
            )
        layer_list_place = _find_layer_list_place(match.pattern, places)
        numbers = [int(component) for component in key.split(".") if patterns.is_number(component)]
        _, _, leaf = key.rpartition(".")
        leaf_place = USUAL_LEAVES.index(leaf) if leaf in USUAL_LEAVES else len(USUAL_LEAVES)
        # With the numbers before the pattern's place, all of `experts.0` precedes `experts.1`.
        return layer_list_place, numbers, places[match.pattern], leaf_place


def _rename_keys_for_build(file: FamilyFile, build: Build) -> FamilyFile:
    """Returns the file with the library's own keys in its `tied` and `pipeline` sections.

    The rules need no renaming, since each already lists the library's pattern beside the plain one.
    """

    def rename_key(key: str) -> str:
        return patterns.replace_patterns(key, build.keys.items())

    tied = file.tied
    if tied:
        tied = replace(tied, table=rename_key(tied.table), head=rename_key(tied.head))
    pipeline = [replace(entry, model=rename_key(entry.model)) for entry in file.pipeline]
    return replace(file, tied=tied, pipeline=pipeline)


def score_match(match: Match) -> tuple[int, int]:
    """Ranks a match by how many components of the key it covers, and then by how exact it is.

    Each star makes a pattern less exact, and naming the leaf makes it more so.
    """
    covered_count = len(match.pattern.split("."))
    exactness = -match.pattern.count("*")
    if match.includes_leaf:
        exactness += 1
    else:
        covered_count += 1  # A sublayer's pattern covers the leaf as well.
    return covered_count, exactness


def _assign_places(all_patterns: list[str], reorderings: list[list[str]]) -> dict[str, int]:
    """Returns the place of each pattern in the order in which the model builds its sublayers.

    The patterns in a reordering trade places among themselves, and all others stay where they are.
    So the reordering [c, a] turns [a, b, c] into [c, b, a].
    """
    # A dict keeps the first of each pattern, in order.
    ordered_patterns = list(dict.fromkeys(all_patterns))
    for reordering in reorderings:
        places = [place for place, pattern in enumerate(ordered_patterns) if pattern in reordering]
        for place, pattern in zip(places, reordering):
            ordered_patterns[place] = pattern
    return {pattern: place for place, pattern in enumerate(ordered_patterns)}


def _find_layer_list_place(pattern: str, places: dict[str, int]) -> int:
    """Returns the place at which the pattern's LayerList, such as `experts`, starts.

    For `experts.*.up_proj`, that is the place of the first pattern that starts with `experts.*`.
    A pattern without a star lies in no list, and has its own place.
    """
    before_star, star, _ = pattern.partition("*")
    if star:
        list_prefix = before_star + star
        for other_pattern, place in places.items():
            if other_pattern.startswith(list_prefix):
                return place
    return places[pattern]
