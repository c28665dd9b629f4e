"""Writes a family file's rules for splits that are known tensor by tensor.

A *split* says how tensor parallelism (mp) divides one tensor. A *rule* gives a split to the keys
whose ends match a *pattern*, and usually covers a whole sublayer. Each rule here gets the shortest
pattern that covers nothing with another split, so blocks that differ get rules of their own.

Passing a file as --family vouches for its rules. So where a split is unknown, or only assumed, the
rule says CHOOSE, and the file cannot be used until the user has replaced that with a split.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from ..conventions.patterns import find_suffix, mask_numbers
from ..model.dtypes import FLOATS
from ..model.model import Model, Parameter
from ..model.splitting import TensorSplit
from ..text import escape_controls
from .draft import quote_for_yaml
from .family import USUAL_LEAVES, Family, Match, score_match
from .splits import Splits

_CHOOSE = "split: CHOOSE"
# For each word that a rule's `split` may be, these are the tensors of a sublayer that it splits.
_SPLIT_LEAVES_BY_WORD = {
    "replicated": (),
    "column": ("weight", "bias", "lora_B"),
    "row": ("weight", "lora_A"),
}


class _Subject(NamedTuple):
    """A subject is what one rule is about: a sublayer, or a tensor that needs its own rule."""

    path: str
    path_in_layer: str
    is_tensor: bool
    fields: str
    """These are the rule's fields after `match`, as YAML."""
    comment: str
    keys: list[str]
    needs_rule: bool
    """This is false if the family that the file extends already says the same."""


def draft_rules(model: Model, family: Family | None) -> list[str]:
    """Returns a line for each rule that the file needs, beyond those of the family it extends."""
    subjects = _SubjectMaker(model, family).list_subjects()
    # A pattern can only match the keys that end in one of its last two components.
    subjects_by_name = defaultdict(list)
    for subject in subjects:
        for name in {component for key in subject.keys for component in key.split(".")[-2:]}:
            subjects_by_name[mask_numbers(name)].append(subject)
    fields_by_pattern: dict[str, set[str]] = {}

    def is_unambiguous(pattern: str) -> bool:
        if pattern not in fields_by_pattern:
            others = subjects_by_name[mask_numbers(pattern.rpartition(".")[2])]
            fields_by_pattern[pattern] = {s.fields for s in others if _does_cover(pattern, s)}
        return len(fields_by_pattern[pattern]) == 1

    line_by_pattern: dict[str, str] = {}
    for subject in subjects:
        if not subject.needs_rule:
            continue
        patterns = [p for p in _list_patterns(subject) if _outranks_family(p, subject, family)]
        pattern = next(filter(is_unambiguous, patterns), subject.path)
        line = f"- {{match: {quote_for_yaml(pattern)}, {subject.fields}}}"
        if subject.comment:
            line += f"  # {escape_controls(' '.join(subject.comment.split()))}"
        line_by_pattern.setdefault(pattern, line)
    return list(line_by_pattern.values())


def _list_patterns(subject: _Subject) -> list[str]:
    """Returns patterns from the most general to the most exact."""
    if not subject.path_in_layer or subject.path_in_layer in USUAL_LEAVES:
        return [subject.path]  # Anything shorter would match sublayers all over the model.
    in_layer = subject.path_in_layer
    in_any_layer = subject.path.removesuffix(in_layer) + mask_numbers(in_layer)
    return [
        mask_numbers(in_layer),
        in_layer,
        mask_numbers(subject.path),
        in_any_layer,
        subject.path,
    ]


def _does_cover(pattern: str, subject: _Subject) -> bool:
    for key in subject.keys:
        sublayer, _, leaf = key.rpartition(".")
        if find_suffix(pattern, key) or (leaf in USUAL_LEAVES and find_suffix(pattern, sublayer)):
            return True
    return False


def _outranks_family(pattern: str, subject: _Subject, family: Family | None) -> bool:
    """Tells whether no rule of the extended family matches the subject better than this pattern."""
    for key in subject.keys:
        match = family.match(key) if family else None
        if match and score_match(match) > score_match(
            Match(match.rule, pattern, subject.is_tensor)
        ):
            return False
    return True


class _SubjectMaker:
    def __init__(self, model: Model, family: Family | None) -> None:
        self._model = model
        self._splits = Splits(model, family)
        self._vocabulary_keys = _find_vocabulary_keys(model)

    def list_subjects(self) -> list[_Subject]:
        subjects = []
        for layer in self._model.layers:
            parameters_by_sublayer = defaultdict(list)
            for parameter in layer.parameters:
                sublayer, _, leaf = parameter.key.rpartition(".")
                # A sublayer's rule covers only usual leaves, such as its weight, and no quantised
                # tensors. Any other tensor forms a group of its own, under its whole key.
                is_usual = leaf in USUAL_LEAVES and parameter.main_tensor.dtype in FLOATS
                parameters_by_sublayer[sublayer if is_usual else parameter.key].append(parameter)
            for path, parameters in parameters_by_sublayer.items():
                subjects += self._make_subjects(layer.prefix, path, parameters)
        return subjects

    def _make_subjects(self, prefix: str, path: str, parameters: list[Parameter]) -> list[_Subject]:
        """Returns one subject for a sublayer if one rule fits it, or else one for each tensor."""
        by_key = {prefix + parameter.key: parameter for parameter in parameters}
        is_sublayer = path != parameters[0].key and bool(prefix + path)
        fields = self._describe_sublayer(by_key) if is_sublayer else None
        if fields:
            return [self._make_subject((prefix + path).rstrip("."), path, fields, by_key)]
        return [
            self._make_subject(key, p.key, self._describe_tensor(key, p), {key: p})
            for key, p in by_key.items()
        ]

    def _make_subject(
        self, path: str, path_in_layer: str, fields: str, by_key: dict[str, Parameter]
    ) -> _Subject:
        comment = ""
        if fields == _CHOOSE:
            reasons = [p.split.reason for p in by_key.values() if p.split and p.split.reason]
            comment = f"A rank has {next(iter(by_key.values())).main_tensor}."
            if reasons:
                comment += f" It would be split {reasons[0]}"
        needs_rule = not all(self._does_family_suffice(*item) for item in by_key.items())
        keys = list(by_key)
        return _Subject(path, path_in_layer, path in by_key, fields, comment, keys, needs_rule)

    def _does_family_suffice(self, key: str, parameter: Parameter) -> bool:
        """Tells whether the extended family already gives this tensor the right split."""
        split = parameter.split
        if split is None or (split.basis == "given" and split.reason):
            return self._splits.find_family_rule(key, parameter) is not None
        family_split = self._splits.describe_family_split(key, parameter)
        if family_split is None or split.reason:
            return False
        rule = self._splits.find_family_rule(key, parameter)
        keeps_whole = not split.whole_at or (rule is not None and rule.whole_if_indivisible)
        return keeps_whole and split.has_order_of(family_split)

    def _describe_sublayer(self, by_key: dict[str, Parameter]) -> str | None:
        """Returns the fields of one rule that gives each of these tensors its split.

        It returns _CHOOSE if a split is unknown or not proved, and None if no single rule fits.
        """
        splits = [p.split for p in by_key.values() if p.split and not p.split.reason]
        if len(splits) < len(by_key):
            return _CHOOSE
        options = {_describe_options(split) for split in splits if split.axis is not None}
        if len(options) > 1:
            return None
        word = next((w for w in _SPLIT_LEAVES_BY_WORD if _does_word_fit(w, by_key)), None)
        if word is None:
            return None
        fields = f"split: {word}{''.join(options)}"
        if self._vocabulary_keys.isdisjoint(by_key):
            return fields
        if word == "row" and len(by_key) == 1:
            return fields.replace("row", "vocab", 1)
        return f"{fields}, vocabulary: true" if word != "row" else None

    def _describe_tensor(self, key: str, parameter: Parameter) -> str:
        split = parameter.split
        if split is None or split.reason:
            return _CHOOSE
        fields = "split: replicated"
        if split.axis is not None:
            fields = f"split: axis, axis: {split.axis}{_describe_options(split)}"
        return f"{fields}, vocabulary: true" if key in self._vocabulary_keys else fields


def _does_word_fit(word: str, parameter_by_key: dict[str, Parameter]) -> bool:
    """Tells whether `split: <word>` would split each tensor of a sublayer on its known axis."""
    for key, parameter in parameter_by_key.items():
        axis = None
        if key.rpartition(".")[2] in _SPLIT_LEAVES_BY_WORD[word] and parameter.shape:
            axis = len(parameter.shape) - 1 if word == "column" else 0
        if parameter.split is None or parameter.split.axis != axis:
            return False
        if word == "row" and len(parameter.shape) > 2:  # A convolution's axis 0 is its outputs.
            return False
    return True


def _describe_options(split: TensorSplit) -> str:
    options = ""
    if len(split.widths) > 1:
        options += f", widths: {list(split.widths)}"
    if split.most_parts:
        options += f", most_parts: {list(split.most_parts)}"
    if split.whole_at:
        options += f", whole_at: {split.whole_at}"
    return options


def _find_vocabulary_keys(model: Model) -> set[str]:
    """Returns the keys of all tensors with a vocabulary axis, or an empty set if we are unsure.

    --dst_vocab_size resizes only the tensors that a family file marks, so we mark all or none.
    """
    splits = {key: parameter.split for key, parameter in model.parameters() if parameter.split}
    padded_keys = {key for key, split in splits.items() if split.vocabulary_axis is not None}
    first_key, table = next(model.parameters())
    is_table = "embedding" in table.name and len(table.shape) == 2
    if padded_keys or not is_table or table.split is None or table.split.axis != 0:
        return padded_keys

    # No split names a vocabulary axis, so we look for axes as long as the table. We trust such a
    # match only in the table itself and in the last layer.
    size = table.split.compute_whole_shape(table.shape, table.part_count)[0]
    last_layer = model.layers[-1]
    usual_keys = {first_key, *(last_layer.prefix + p.key for p in last_layer.parameters)}
    keys = set()
    for key, parameter in model.parameters():
        split = parameter.split
        if split is None:
            return set()
        shape = split.compute_whole_shape(parameter.shape, parameter.part_count)
        if size not in shape:
            continue
        is_plain_slice = split.axis == shape.index(size) and len(split.widths) == 1
        if key not in usual_keys or not is_plain_slice or shape.count(size) > 1:
            return set()
        keys.add(key)
    return keys
