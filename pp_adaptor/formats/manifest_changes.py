"""The manifest's `changes` field, which sums up the steps that alter values or keys.

Format 1 has this summary and no steps, so its steps are worked out from it. The summary is still
written, since users' programs may read it.
"""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from ..model import steps
from ..model.request import Request
from ..model.rule import Rule
from ..model.steps import Step


class Changes(Struct, frozen=True, omit_defaults=True):
    weights_only: bool = False
    dtype: str | None = None
    cast_all: bool = False
    vocab_size: int | None = None
    replicas: str | None = None
    rules: list[Rule] = []
    like: bool = False
    shared_copy: str | None = None
    from_ema: bool = False
    merge_lora: str | None = None
    lora_alpha: float | None = None
    untied_head: bool = False
    is_conversion: bool = False
    """Never written. verify sets it for a target that pp-adapt has made from this source."""


def summarise_steps(plan: Sequence[Step], request: Request) -> Changes:
    changes = Changes(
        cast_all=request.cast_all,
        vocab_size=request.dst_vocab_size,
        replicas=request.replicas,
        like=request.like or request.model,
        shared_copy=request.shared_copy,
        lora_alpha=request.lora_alpha,
    )
    for step in plan:
        match step:
            case steps.DropOptimizer():
                changes = replace(changes, weights_only=True)
            case steps.Cast():
                changes = replace(changes, dtype=step.dtype)
            case steps.ResizeVocabulary():
                changes = replace(changes, vocab_size=step.size)
            case steps.ApplyRules():
                changes = replace(changes, rules=step.rules)
            case steps.TakeEma():
                changes = replace(changes, from_ema=True)
            case steps.MergeLora():
                changes = replace(changes, merge_lora=step.adapter)
            case steps.UntieHead():
                changes = replace(changes, untied_head=True)
    return changes
