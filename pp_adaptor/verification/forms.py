"""Brings a source and its target to one form: what the target should be, and what it is."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ..conventions import patterns
from ..errors import NAME_THE_FAMILY, InputError
from ..evidence.family import build_of
from ..extract import Extraction
from ..families.catalog import TRANSFORMERS, family_of, is_translatable, left_fused
from ..families.family import HEAD, Family
from ..formats.manifest_changes import Changes
from ..model.model import Heads
from . import views
from .builds import plain_copies
from .copies import Copy
from .findings import Findings
from .whole import Rules, fused, unfused

_ORDERS = dict(
    zip("ABCDE", ("by_head", "by_kv_group", "gate_then_up", "thirds", "q_then_k_then_v"))
)


@dataclass
class Side:
    found: Extraction
    copies: list[Copy]
    family: Family | None = None
    heads: Heads | None = None

    @property
    def rules(self) -> Rules:
        return Rules(self.family, self.heads, self.copies)

    @property
    def is_pytorch(self) -> bool:
        return self.found.job.library.value == TRANSFORMERS

    @property
    def components(self) -> set[str]:
        return {part for copy in self.copies for part in copy.key.split(".")}


def to_one_form(source: Side, target: Side, changes: Changes, findings: Findings) -> bool:
    """Changes both sides' copies. Returns whether sublayers have come, gone or been renamed."""
    _share_knowledge(source, target, changes)
    _leave_pytorch(source, target, changes, findings)
    if not changes.rules and not _are_related(source, target):
        return False
    is_rebuilt = _are_built_otherwise(source, target)
    if is_rebuilt or _needs_whole_tensors(source, target, changes):
        _make_whole(source, target, changes, findings)
    for rule in changes.rules:
        source.copies = _after_rule(source, asdict(rule), findings)
    if changes.rules and not is_rebuilt:
        source.family = target.family or source.family
    if is_rebuilt:
        _make_plain(source)
        _make_plain(target)
    is_fused_otherwise = _unfuse_what_differs(source, target) | _unfuse_what_differs(target, source)
    if changes.vocab_size:
        _resize(source, changes.vocab_size, findings)
    if is_rebuilt or source.is_pytorch != target.is_pytorch:
        _turn_head(source)
        _turn_head(target)
    return is_fused_otherwise or is_rebuilt or bool(changes.rules)


def _leave_pytorch(source: Side, target: Side, changes: Changes, findings: Findings) -> None:
    """Two of PyTorch's folders are compared as they are, unless the model has changed."""
    is_reformed = (changes.rules or changes.vocab_size) and is_translatable(source.found.model)
    are_both_pytorch = source.is_pytorch and target.is_pytorch
    if is_reformed or not are_both_pytorch or left_fused(source.found.model):
        for side in (side for side in (source, target) if side.is_pytorch):
            side.copies = list(_under_paddles_keys(side, findings))
            _unfuse(side, left_fused(side.found.model))


def _are_built_otherwise(source: Side, target: Side) -> bool:
    if not (source.family and target.family) or source.family.name != target.family.name:
        return False
    if source.is_pytorch or target.is_pytorch:
        return source.is_pytorch != target.is_pytorch
    ours, theirs = source.family, target.family
    styles = {side.found.model.has_pipeline_keys for side in (source, target)}
    is_spelled_alike = (ours.file.root, ours.build.keys) == (theirs.file.root, theirs.build.keys)
    return not is_spelled_alike and (styles == {False} or ours.build.fused != theirs.build.fused)


def _make_plain(side: Side) -> None:
    """Two libraries can fuse the same sublayers in different orders, so all are taken apart."""
    if side.family and not side.is_pytorch:
        side.copies = plain_copies(side.copies, side.family)
        _unfuse(side, side.components & side.family.fusable.keys())
        side.family = side.family.plain


def _are_related(source: Side, target: Side) -> bool:
    """Fusing changes a few of a model's keys. Where most differ, it is another model."""
    ours, theirs = ({tuple(c.key.split(".")[-2:]) for c in s.copies} for s in (source, target))
    is_one_family = source.found.model.family.value == target.found.model.family.value
    return is_one_family or 2 * len(ours & theirs) >= min(len(ours), len(theirs))


def _family_of(side: Side) -> Family | None:
    """PyTorch's side is brought to the plain form, whichever library the other side has."""
    model, job = side.found.model, side.found.job
    if side.is_pytorch:
        family = family_of(model, job)
        return family and family.plain
    return build_of(model, job)


def _share_knowledge(source: Side, target: Side, changes: Changes) -> None:
    families = [_family_of(side) for side in (source, target)]
    source.family = families[0] or (None if changes.rules else families[1])
    target.family = families[1] or families[0]
    source.heads = target.heads = source.found.model.heads or target.found.model.heads


def _under_paddles_keys(side: Side, findings: Findings) -> Iterator[Copy]:
    """Keys and axes as Paddle has them, except that the head stays [vocabulary, hidden]."""
    spec = side.family.file.huggingface if side.family else None
    if side.family is None or spec is None:
        raise InputError(
            f"{side.found.storage}: no family says how Paddle spells it\n{NAME_THE_FAMILY}"
        )
    pairs = [*spec.aliases.items(), *((b, a) for a, b in reversed(spec.keys.items()))]
    root = next(iter(spec.keys.values()), side.family.file.root).partition(".")[0] + "."
    missing_root = root * (
        not spec.aliases and not any(c.key.startswith(root) for c in side.copies)
    )
    their_head = patterns.renamed(side.family.head, spec.keys.items())
    for copy in side.copies:
        if patterns.is_among(spec.ignored, copy.key):
            findings.accept("buffers that transformers computes for itself are not compared")
            continue
        key = patterns.renamed(
            copy.key if copy.key == their_head else missing_root + copy.key, pairs
        )
        is_linear = len(copy.main[0].shape) == 2 and patterns.is_among(spec.transposed, key)
        is_linear &= key != side.family.head
        copy = copy.changed(views.turned if is_linear else lambda view: view, key)
        whole = next((name for name in spec.fused if patterns.find(name, key)), None)
        if whole is None:
            yield copy
        else:
            keys = [
                patterns.renamed(key, [(whole, part)]) for part in side.family.fusable[whole].parts
            ]
            yield from unfused(
                copy, keys, _ORDERS.get(spec.fused[whole], spec.fused[whole]), side.heads
            )


def _turn_head(paddles: Side) -> None:
    if paddles.is_pytorch:
        return
    rules, spec = paddles.rules, paddles.family and paddles.family.file.huggingface
    head = paddles.family.plain.head if paddles.family else HEAD

    def is_hidden_first(copy: Copy) -> bool:
        is_head = copy.key == head or (paddles.found.model.has_pipeline_keys and copy.block is None)
        return is_head and len(copy.main[0].shape) == 2 and rules.vocabulary_axis(copy) == 1

    kept = (c for c in paddles.copies if not (spec and patterns.is_among(spec.ignored, c.key)))
    paddles.copies = [c.changed(views.turned) if is_hidden_first(c) else c for c in kept]


def _needs_whole_tensors(source: Side, target: Side, changes: Changes) -> bool:
    """Otherwise each rank's part is compared with that of the same rank."""
    jobs = source.found.job, target.found.job
    return (
        jobs[0].mp.value != jobs[1].mp.value
        or any(job.files.has_whole_tensors for job in jobs)
        or any(not (rule.rename or rule.drop) for rule in changes.rules)
        or changes.vocab_size is not None
        or changes.merge_lora is not None
        or bool(_only_fused_in(source, target) or _only_fused_in(target, source))
    )


def _make_whole(source: Side, target: Side, changes: Changes, findings: Findings) -> None:
    is_same_mp = source.found.job.mp.value == target.found.job.mp.value
    for side in (source, target):
        rules = side.rules
        side.copies = [
            copy if is_same_mp and rules.rule(copy) is None else rules.whole(copy)
            for copy in side.copies
        ]
    rules = source.rules
    source.copies = [
        c if is_same_mp and rules.rule(c) is None else _with_one_replica(c, changes, findings)
        for c in source.copies
    ]


def _with_one_replica(copy: Copy, changes: Changes, findings: Findings) -> Copy:
    roles = {}
    for role, (first, *others) in copy.roles.items():
        roles[role] = [first]
        if not all(views.are_equal(first, other) for other in others):
            is_mean = changes.replicas == "mean" and "float" in first.dtype
            roles[role] = [views.mean([first, *others]) if is_mean else first]
            taken = "their mean" if is_mean else "the first"
            findings.accept(
                f"lossy: {copy.label}: its copies on the mp ranks differ, and {taken} is taken"
            )
    return replace(copy, roles=roles)


def _only_fused_in(side: Side, other: Side) -> set[str]:
    fusable, theirs = side.family.fusable if side.family else {}, other.components
    own = (side.components & fusable.keys()) - theirs
    return {name for name in own if theirs & {*fusable[name].parts, *(fusable.keys() - {name})}}


def _unfuse_what_differs(side: Side, other: Side) -> bool:
    names = _only_fused_in(side, other)
    _unfuse(side, names)
    return bool(names)


def _unfuse(side: Side, names: set[str]) -> None:
    for name in names:
        rule = side.family.fusable[name] if side.family else None
        if rule:
            step = {"unfuse": name, "into": rule.parts, "order": rule.order(side.heads)}
            side.copies = _after_rule(side, step, Findings())


def _resize(source: Side, size: int, findings: Findings) -> None:
    rules = source.rules

    def resized(copy: Copy) -> Copy:
        axis = rules.vocabulary_axis(copy)
        if axis is None or copy.main[0].shape[axis] == size:
            return copy
        findings.accept(f"lossy: the vocabulary now has {size} rows")
        return copy.changed(partial(views.resized, axis=axis, length=size))

    source.copies = list(map(resized, source.copies))


def _after_rule(side: Side, rule: dict[str, Any], findings: Findings) -> list[Copy]:
    order = str(rule.get("order") or rule.get("layout"))
    order = _ORDERS.get(order, order)
    if rule.get("rename"):
        pairs = [(rule["rename"], rule["to"])]
        return [copy.rekeyed(lambda key: patterns.renamed(key, pairs)) for copy in side.copies]
    if rule.get("fuse"):
        return list(_fused(side, rule["fuse"], rule["to"], order))
    verb = next(
        v for v in ("drop", "unfuse", "take", "transpose", "merge_last_axes") if rule.get(v)
    )
    copies = []
    for copy in side.copies:
        if not patterns.find(rule[verb], copy.key):
            copies.append(copy)
            continue
        if verb in ("drop", "take"):
            findings.accept(f"lossy: a rule {verb}s {'a part of ' * (verb == 'take')}{rule[verb]}")
        if verb == "unfuse":
            keys = [patterns.renamed(copy.key, [(rule[verb], part)]) for part in rule["into"]]
            copies += unfused(copy, keys, order, side.heads)
        elif verb != "drop":
            copies.append(copy.changed(partial(_reshaped, rule)))
    return copies


def _reshaped(rule: dict[str, Any], view: views.View) -> views.View:
    if not rule.get("take"):
        return views.turned(view) if rule.get("transpose") else views.with_last_axes_merged(view)
    axis = rule.get("axis", -1) % len(view.shape)
    return views.picked(
        view, axis, np.array_split(np.arange(view.shape[axis]), rule["of"])[rule["part"]]
    )


def _fused(side: Side, parts: list[str], into: str, order: str) -> Iterator[Copy]:
    by_key = {(copy.layer.index, copy.key): copy for copy in side.copies}
    for copy in side.copies:
        if found := patterns.find(parts[0], copy.key):
            group = [by_key[copy.layer.index, patterns.substitute(found, part)] for part in parts]
            key = patterns.substitute(found, into)
            roles = {
                role: [fused([c.roles[role][0] for c in group], order, side.heads, key)]
                for role in filter(copy.is_elementwise, copy.roles)
            }
            yield replace(copy, key=key, roles=copy.roles | roles)
        elif not patterns.is_among(parts, copy.key):
            yield copy
