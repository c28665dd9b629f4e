"""Describes a checkpoint, for reports and for the manifest."""

from __future__ import annotations

from ..formats.manifest import Facts
from ..model.checkpoint import LOSS_INDEX, WEIGHT, Checkpoint
from ..rules.flag_values import spell_numbers, spell_table
from ..rules.numbering import Numbering
from ..rules.stages import each_tensor_once, stage_keys
from .reports import StageSummary


def stage_summaries(checkpoint: Checkpoint) -> list[StageSummary]:
    blocks = set(checkpoint.blocks)

    def summary(stage: int) -> StageSummary:
        own = {e.index for e in checkpoint.layers if e.stage == stage and e.index != LOSS_INDEX}
        held = [parameter for _, parameter in each_tensor_once(stage_keys(checkpoint, stage))]
        elements = sum(tensor.size for p in held for tensor in p.state.get(WEIGHT, ()))
        return StageSummary(
            stage, sorted(own), len(own & blocks), elements, sum(p.nbytes for p in held)
        )

    return [summary(stage) for stage in range(checkpoint.degrees.pp)]


def facts_of(target: Checkpoint, numbering: Numbering | None) -> Facts:
    """The guesses that this conversion went by. Those that the source contradicted stay open."""
    hints: dict[str, str | int] = {}

    def is_settled(topic: str) -> bool:
        return not any(name == topic and g.contradicted for name, g in target.guesses.items())

    if target.indexed:
        uses: dict[str, list[int]] = {}
        for layer in filter(lambda layer: layer.shared, target.layers):
            uses.setdefault(layer.shared, []).append(layer.index)
        if target.blocks and is_settled("blocks"):
            hints["blocks"] = spell_numbers(target.blocks)
        if is_settled("places"):
            hints |= {"shared_at": spell_table(uses)} if uses else {}
            hints |= {"num_entries": target.cuts[-1]} if is_settled("entries") else {}
        hints["src_vp"] = target.degrees.vp
    if numbering and target.has_optimizer:
        steps = {prefix: [step] for prefix, step in numbering.hidden_steps().items()}
        hints |= {"names": "keep"} if numbering.naming == "keep" else {}
        hints |= {"name_steps": spell_table(steps)} if steps else {}
    if target.has_optimizer and target.degrees.sharding > 1:
        hints["src_sharding_kind"] = target.sharding.kind
        if target.sharding.kind == "v2":
            hints["bucket_mb"] = target.sharding.bucket_mb
    stages = {layer.stage for layer in target.layers}
    trained = {e.stage for e in target.layers if any(p.is_trained for p in e.parameters)}
    if trained and trained != stages:
        hints["frozen"] = ",".join(key for key, p in target.parameters() if not p.is_trained)
    if target.degrees.ep > 1:
        hints["src_experts"] = target.experts
    if target.heads:
        hints |= {"num_heads": target.heads.query, "num_kv_heads": target.heads.kv}
    if target.family:
        hints["family"] = target.family
    return Facts(hints, target.step, target.epoch)
