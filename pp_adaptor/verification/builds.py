"""States what each library does to an architecture, to undo it on both sides of a comparison."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ..conventions import patterns
from ..conventions.stacks import is_stacked
from ..families.family import Family
from . import views
from .copies import Copy


def plain_copies(copies: list[Copy], family: Family) -> list[Copy]:
    """With the architecture's own keys, experts one by one, and linear weights as [in, out]."""
    build = family.build
    pairs = [(own, plain) for plain, own in reversed(build.keys.items())]
    pairs += [(build.extra_block, "")] * bool(build.extra_block)
    first = min((copy.block for copy in copies if copy.block is not None), default=0)
    plain: list[Copy] = []
    for copy in copies:
        copy = copy.rekeyed(lambda key: patterns.renamed(key, pairs))
        if copy.key.endswith(".weight") and patterns.is_among(build.untransposed, copy.key):
            copy = copy.changed(views.turned)
        if family.library.first_block and first and copy.block is not None:
            numbered = [(f"layers.{copy.block}", f"layers.{copy.block - first}")]
            copy = replace(copy, key=patterns.renamed(copy.key, numbered), block=copy.block - first)
        is_stack = is_stacked(copy.key) and len(copy.main[0].shape) == 3
        plain += _experts_of(copy) if is_stack and not family.match(copy.key) else [copy]
    return plain


def _experts_of(stack: Copy) -> Iterator[Copy]:
    mlp, _, leaf = stack.key.rsplit(".", 2)
    count, _, width = stack.main[0].shape
    for number in range(count):
        expert, stem = stack.changed(partial(views.item, index=number)), f"{mlp}.experts.{number}"
        if leaf in ("weight2", "down_proj"):
            yield replace(expert, key=f"{stem}.down_proj.weight")
            continue
        for name, columns in zip(("gate_proj", "up_proj"), np.array_split(np.arange(width), 2)):
            half = partial(views.picked, axis=1, indices=columns)
            yield expert.changed(half, f"{stem}.{name}.weight")
