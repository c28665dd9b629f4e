"""States what a LoRA adds to each weight, in float64, to check a merge or another form of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..conventions.config import Config
from ..conventions.lora import factor_of, is_rslora, keeps_tie
from ..conventions.lora_settings import ModuleSetting
from ..conventions.stacks import expert_keys, is_stacked
from ..errors import InputError, some
from ..evidence.family import build_of
from ..families import word_table
from ..families.spelling import is_tied_by_config, plain_keys, spelling_of
from ..formats.manifest_changes import Changes
from ..model.model import WEIGHT, get_lora_settings
from . import views
from .copies import CEILING, Copy
from .findings import Findings
from .forms import Side
from .sizes import same
from .untying import untie_source
from .views import NumpyArray, Slices, View
from .whole import Rules, columns_of_parts, fused

_PROBES = 4


class _Factors(NamedTuple):
    a: View
    b: View
    scale: float
    is_of_table: bool = False

    def product(self, error: float = 0.0) -> View:
        """Shifted by `error` times the most that the sum of its terms' sizes can be."""

        def read(box: Slices) -> NumpyArray:
            rank = slice(0, self.a.shape[-1])
            a = self.a.read((*box[:-1], rank)).astype(np.float64)
            b = self.b.read((*box[:-2], rank, box[-1])).astype(np.float64) * self.scale
            with np.errstate(all="ignore"):
                rows, columns = (
                    np.linalg.norm(x, axis=n, keepdims=True) for x, n in ((a, -1), (b, -2))
                )
                shift = error * (rank.stop + 2) * rows
                return np.asarray(np.concatenate([a, shift], -1) @ np.concatenate([b, columns], -2))

        return View("float64", (*self.a.shape[:-1], self.b.shape[-1]), read)


class _Weights:
    """One side's whole tensors, by their plain keys."""

    def __init__(self, side: Side, told_alpha: float | None) -> None:
        model, job = side.found.model, side.found.job
        self.spelling = spelling_of(model, job, build_of(model, job))
        self.config = {"lora_alpha": told_alpha} | get_lora_settings(model)
        self.alphas = ModuleSetting(self.config, "lora_alpha")
        self.rules = Rules(self.spelling.family, model.heads, side.copies)
        self.keys = plain_keys(model, job, self.spelling)
        self.copies = [self.rules.whole(copy) for copy in side.copies]
        found = {copy.key: copy.roles[WEIGHT][0] for copy in self.copies}
        self.pairs = dict(
            self._pair(key, found) for key in found if key[-1] == "A" and factor_of(key)
        )
        others = [copy for copy in self.copies if not factor_of(copy.key)]
        if not side.is_pytorch and any(self.keys[copy.key] in self.pairs for copy in others):
            others = [copy for copy in others if copy.slots]  # The rest is the frozen base.
        self.trained = {
            self.keys[c.key]: self.as_plain(self.keys[c.key], c.main[0]) for c in others
        }
        if self.spelling.is_tied:
            self.share_tied_tensor()

    def share_tied_tensor(self) -> None:
        """A tied pair may be saved under either of its keys, and counts under both."""
        keys = self.spelling.table, self.spelling.head
        for key, other in (keys, keys[::-1]):
            if key and other and key in self.trained:
                self.trained.setdefault(other, views.turned(self.trained[key]))

    def _pair(self, key: str, found: dict[str, View]) -> tuple[str, _Factors]:
        own, plain, b = factor_of(key), factor_of(self.keys[key]), found.get(f"{key[:-1]}B")
        alpha = self.alphas.look_up(own.weight) if own else None
        if alpha is None:
            raise InputError(
                "nothing says how the adapter is scaled\nPass --lora_alpha. PaddleFormers' "
                "commands use twice the rank, whatever their YAML says."
            )
        if not (own and plain and b) or found[key].shape[-1:] != b.shape[-2:-1]:
            raise InputError(f"{key} has no other half that fits it")
        scale = alpha * found[key].shape[-1] ** (-0.5 if is_rslora(self.config) else -1)
        return plain.weight, _Factors(found[key], b, scale, own.is_of_table)

    def add_head(self, head: Copy) -> None:
        """Takes in an output layer that has just been untied."""
        self.spelling = replace(self.spelling, is_tied=False, head_has_word_rows=None)
        self.keys[head.key] = self.spelling.head
        others = [copy for copy in self.copies if copy.key != head.key]
        self.copies = [*others, self.rules.whole(head)]

    def as_plain(self, key: str, view: View) -> View:
        return views.turned(view) if len(view.shape) == 2 and self.spelling.is_turned(key) else view

    def take_apart(self, stays: Callable[[str], bool]) -> None:
        for key in [key for key in self.pairs if not stays(key) and is_stacked(key)]:
            pile = self.pairs.pop(key)
            for number in range(pile.a.shape[0]):
                keys, a, b = expert_keys(key, number), *(views.item(v, number) for v in pile[:2])
                halves = zip(keys, np.array_split(np.arange(b.shape[1]), len(keys)))
                self.pairs |= {
                    k: _Factors(a, views.picked(b, 1, own), pile.scale) for k, own in halves
                }
        for key in [key for key in self.pairs if not stays(key) and self.spelling.fusion(key)]:
            pair = self.pairs.pop(key)
            self.pairs |= {k: pair._replace(b=b) for k, b in self.parts(key, pair.b).items()}
        for key in [key for key in self.trained if not stays(key) and self.spelling.fusion(key)]:
            self.trained |= self.parts(key, self.trained.pop(key))

    def parts(self, key: str, view: View) -> dict[str, View]:
        order, keys = self.spelling.fusion(key) or ("", [])
        columns = columns_of_parts(order, view.shape[-1], self.spelling.heads, key)
        return {k: views.picked(view, len(view.shape) - 1, own) for k, own in zip(keys, columns)}


def merged(source: Side, lora: Side, changes: Changes, findings: Findings) -> list[Copy]:
    """The source's whole tensors, each changed one with the least and the most that it may be.

    If the adapter parts a tied pair, the source's config is changed to say so.
    """
    base, adapter = _Weights(source, changes.lora_alpha), _Weights(lora, changes.lora_alpha)
    present = set(base.keys.values())
    adapter.take_apart(
        lambda key: key in present and base.spelling.fusion(key) == adapter.spelling.fusion(key)
    )
    if lora is source:
        adapter.trained = {}
    elif table := _settle_tie(source, base, adapter):
        untie_source(source, base.spelling, table, findings)
        base.add_head(source.copies[-1])
    merger = _ReferenceMerger(base, adapter, changes.dtype)
    copies = [merger.copy(copy) for copy in base.copies if not factor_of(copy.key)]
    if strays := sorted({*adapter.pairs, *adapter.trained} - merger.used):
        findings.differ(f"the adapter has tensors for {some(strays)}, which the source lacks")
    findings.accept("lossy: an adapter is merged, and each sum may be rounded either way")
    findings.is_exact = False
    return copies


def _settle_tie(source: Side, base: _Weights, adapter: _Weights) -> str | None:
    """Gives a tied base's keys their one new value, or returns the table's key if there are two."""
    model, head = source.found.model, base.spelling.head
    tables = word_table.find_tables(model, base.spelling, base.keys)
    tied_keys = {head, *(base.keys[key] for key in tables)}
    if not tables or not word_table.is_tied(model, base.spelling, tables):
        return None
    if tied_keys & adapter.pairs.keys():
        return tables[0]
    values = {key: view for key, view in adapter.trained.items() if key in tied_keys}
    if not values:
        return None
    if head in values and adapter.spelling.is_turned(head) is not None:
        values[head] = views.turned(values[head])
    table, *others = values.values()
    if adapter.spelling.is_pytorch:
        stands_for_both = keeps_tie(adapter.config)
    else:
        stands_for_both = adapter.spelling.is_tied is not False
    if not (others or stands_for_both) or not all(views.are_equal(table, v) for v in others):
        return tables[0]
    adapter.trained = {key: view for key, view in adapter.trained.items() if key not in tied_keys}
    for key in tied_keys.intersection(base.keys.values()):
        is_plain_head = key == head and base.spelling.is_turned(head) is not None
        adapter.trained[key] = views.turned(table) if is_plain_head else table
    return None


class _ReferenceMerger:
    def __init__(self, base: _Weights, adapter: _Weights, dtype: str | None) -> None:
        self.base, self.adapter, self.dtype = base, adapter, dtype
        self.used: set[str] = set()

    def copy(self, copy: Copy) -> Copy:
        key, weight = self.base.keys[copy.key], copy.roles[WEIGHT][0]
        is_turned = self.base.spelling.is_turned(key)
        if is_turned is None and (pair := self.adapter.pairs.get(key)):
            is_turned = not (pair.is_of_table or self.adapter.config.get("fan_in_fan_out"))
        turn = views.turned if is_turned and len(weight.shape) == 2 else lambda view: view
        plain = turn(weight)
        low, high = (self._value(key, plain, error) for error in (-(2.0**-23), 2.0**-23))
        if low is plain:
            return replace(
                copy, roles={r: v for r, v in copy.roles.items() if r.startswith(WEIGHT)}
            )
        # A cast that is asked for comes later, and rounds the float32 sum.
        dtype = "float32" if self.dtype else weight.dtype
        low, high = (turn(views.cast(view, dtype)) for view in (low, high))
        return replace(copy, roles={WEIGHT: [low], CEILING: [high]})

    def _value(self, key: str, view: View, error: float) -> View:
        """The very same view where the adapter leaves the tensor alone, and else a float32 one."""
        adapter, fusion = self.adapter, self.base.spelling.fusion(key)
        if key in adapter.pairs or key in adapter.trained:
            self.used.add(key)
            return self._sum(key, view, error)
        if fusion and any(k in adapter.pairs or k in adapter.trained for k in fusion.parts):
            parts = self._values(self.base.parts(key, view), error)
            return fused(parts, fusion.order, self.base.spelling.heads, key)
        if is_stacked(key) and len(view.shape) == 3:
            keys = [expert_keys(key, number) for number in range(view.shape[0])]
            if any(k in adapter.pairs for own in keys for k in own):
                experts = (views.item(view, number) for number in range(len(keys)))
                return views.stacked(list(map(partial(self._expert, error), keys, experts)))
        return view

    def _values(self, parts: dict[str, View], error: float) -> list[View]:
        return [views.cast(self._value(*part, error), "float32") for part in parts.items()]

    def _expert(self, error: float, keys: list[str], matrix: View) -> View:
        halves = zip(keys, np.array_split(np.arange(matrix.shape[1]), len(keys)))
        parts = {key: views.picked(matrix, 1, own) for key, own in halves}
        return views.joined(self._values(parts, error), 1)

    def _sum(self, key: str, view: View, error: float) -> View:
        start, pair = self.adapter.trained.get(key, view), self.adapter.pairs.get(key)
        added = pair.product(error) if pair else views.zeros("float64", start.shape)
        if not view.shape == start.shape == added.shape:
            raise InputError(f"the adapter does not fit {key}, which is {view}")
        if pair is None:
            return views.cast(replace(start), "float32")
        start = views.cast(views.cast(start, view.dtype), "float64")
        total = View("float64", view.shape, lambda box: start.read(box) + added.read(box))
        return views.cast(total, "float32")


def compare_adapters(source: Side, target: Side, changes: Changes, findings: Findings) -> None:
    """By what they compute, since either may be fused, or padded to a higher rank."""
    if changes.dtype:
        findings.accept(f"lossy: weights are rounded to {changes.dtype}")
        rounded = partial(views.cast, dtype=changes.dtype)
        source = replace(source, copies=[copy.changed(rounded) for copy in source.copies])
    ours, theirs = (_Weights(side, changes.lora_alpha) for side in (source, target))
    if theirs.spelling.is_tied and keeps_tie(ours.config):
        ours.share_tied_tensor()
    if not target.is_pytorch:
        config = target.found.model.config or {}
        _check_tied_pair(theirs, config, findings)
        _check_fused_layers(theirs, config, findings)
    alike = {*ours.pairs, *ours.trained} & {*theirs.pairs, *theirs.trained}
    alike = {key for key in alike if ours.spelling.fusion(key) == theirs.spelling.fusion(key)}
    ours.take_apart(alike.__contains__)
    theirs.take_apart(alike.__contains__)
    findings.is_exact = False
    for key in dict.fromkeys([*ours.pairs, *theirs.pairs]):
        old, new = ours.pairs.get(key), theirs.pairs.get(key)
        if old and new:
            low, high = (_probed(old).product(error) for error in (-1e-13, 1e-13))
            same(f"the adapter of {key}", [low], [_probed(new).product()], findings, [high])
        elif old or (new and not views.is_zero(new.b)):
            findings.differ(f"only {(source if old else target).found.storage} adapts {key}")
    for key in dict.fromkeys([*ours.trained, *theirs.trained]):
        if key in ours.trained and key in theirs.trained:
            same(key, [ours.trained[key]], [theirs.trained[key]], findings)
        else:
            findings.differ(
                f"only {(source if key in ours.trained else target).found.storage} has {key}"
            )


def _check_tied_pair(adapter: _Weights, config: Config, findings: Findings) -> None:
    """A tied model loads both keys into one tensor, which is [vocabulary, hidden]."""
    spelling = adapter.spelling
    if not (config and is_tied_by_config(config, spelling.family)):
        return
    if spelling.table not in adapter.trained or spelling.head not in adapter.trained:
        return
    head = views.turned(adapter.trained[spelling.head])
    is_the_table = views.are_equal(head, adapter.trained[spelling.table])
    if not (spelling.is_turned(spelling.head) and is_the_table):
        findings.differ("the target's config is tied, but its output layer is not its word table")


def _check_fused_layers(adapter: _Weights, config: Config, findings: Findings) -> None:
    """A library ignores the LoRA of a sublayer that its config does not have it build."""
    family = adapter.spelling.family
    modules = {part for key in adapter.pairs for part in key.split(".")}
    for name, rule in family.fusable.items() if family else ():
        if rule.config_flag not in config:
            continue
        unbuilt = set(rule.parts) if config[rule.config_flag] else {name}
        if ignored := sorted(modules & unbuilt):
            findings.differ(
                f"the target adapts {some(ignored)}, which a model with "
                f"{rule.config_flag}={config[rule.config_flag]} does not have"
            )


def _probed(pair: _Factors) -> _Factors:
    """Its product is the answer to a few random inputs, which is far smaller than the weight."""
    a = pair.a.read(tuple(slice(0, length) for length in pair.a.shape)).astype(np.float64)
    answers = np.random.default_rng(0).standard_normal((_PROBES, a.shape[-2])) @ a
    return pair._replace(a=View("float64", answers.shape, answers.__getitem__))
