"""Decides whether the family's word on the order within a fused weight can be trusted.

No shape shows how a model reads a fused weight. A config's model type does not show it either,
since anyone can write a model of their own for a published config.
"""

from __future__ import annotations

from collections.abc import Collection

from ..families.catalog import TRANSFORMERS, load_family
from ..families.family import Family
from ..hints import Hints
from ..model.facts import Doubt
from ..model.job import Job
from ..model.model import Model
from ..model.notes import Notes
from ..model.rule import FusedOrder
from .family import CONFIG_SETTLES, builder_of, is_library_shown

_ORDERS_IN_WORDS = {
    "by_head": "q, k and v head by head",
    "by_kv_group": "q, k and v by groups of heads",
    "gated_kv_group": "gated q, k and v by groups of heads",
    "gate_then_up": "the gate and then the up projection",
    "thirds": "q, k and v as three equal parts",
    "q_then_k_then_v": "all of q, then of k, then of v",
}


def is_known_to_follow_family(model: Model, job: Job, keys: Collection[str], hints: Hints) -> bool:
    """Whether the user, an earlier conversion or the library's traces vouch for the family."""
    if model.family.is_given or job.library.value == TRANSFORMERS:
        return True
    recalled = hints.recall_follows_family()
    if recalled:
        return True
    # The library's traces in a converted checkpoint are of our own making, and prove nothing.
    if recalled is False and not hints.src_library:
        return False
    if not model.family.value or not is_library_shown(model, job, keys):
        return False
    family = load_family(model.family.value, builder_of(model, job))
    return family.fused_among(keys) <= _sublayers_fused_by_library(family)


def _sublayers_fused_by_library(family: Family) -> set[str]:
    """The sublayers that the library's own model fuses, always or where its config says so."""
    if family.file.huggingface and family.file.huggingface.fuse_on_import:
        return set(family.fusable)
    sublayers = set(family.build.fused)
    for rule in family.file.tensors:
        if rule.config_flag:
            sublayers.update(pattern.rpartition(".")[2] for pattern in rule.match)
    return sublayers


def find_fused_orders(model: Model, family: Family | None) -> dict[str, FusedOrder]:
    """The order that the family gives for each of the model's fused sublayers, by its name."""
    if family is None:
        return {}
    orders = {}
    for key in model.full_keys():
        match = family.match(key)
        order = match and match.rule.order(model.heads)
        if match and order:
            orders[match.pattern.rpartition(".")[2]] = order
    return orders


def doubt_fused_orders(model: Model, family: Family | None, notes: Notes) -> bool:
    """Notes each fused order that is only assumed. Returns whether there was one."""
    if family is None or model.family.is_given:
        return False
    remedy = f"If so, pass --family {family.origin}. If not, describe it in a family file."
    if model.family.is_assumed:
        reason = "whose keys look like this model's"
        if model.config is None:
            remedy += CONFIG_SETTLES
    elif not model.follows_family:
        reason = "which the config names, though the model's code may be your own"
    else:
        return False
    orders = find_fused_orders(model, family)
    for sublayer, order in orders.items():
        holds = _ORDERS_IN_WORDS[order]
        text = f"each {sublayer} holds {holds}, as in the family {family.name}, {reason}"
        notes.assume(Doubt(text, remedy))
    return bool(orders)
