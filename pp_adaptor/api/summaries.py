"""Describes a checkpoint, for reports and for the manifest."""

from __future__ import annotations

from ..formats.manifest import Facts
from ..formats.number_lists import spell_numbers, spell_table
from ..model.checkpoint import LOSS_INDEX, WEIGHT, Checkpoint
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
    """What this conversion went by, as values of the flags that would say so."""
    hints = _pipeline_facts(target) if target.indexed else {}
    if target.has_optimizer:
        hints |= _optimizer_facts(target, numbering)
    if target.layout == "fleet":
        hints |= {"src_pp": target.degrees.pp, "sharding": target.degrees.sharding}
    if target.degrees.ep > 1:
        hints["src_experts"] = target.experts
    if target.heads:
        hints |= {"num_heads": target.heads.query, "num_kv_heads": target.heads.kv}
    hints["family"] = target.family
    return Facts({name: value for name, value in hints.items() if value}, target.step, target.epoch)


def _pipeline_facts(target: Checkpoint) -> dict[str, str | int]:
    """A guess that the source contradicted stays open."""
    doubted = {topic for topic, guess in target.guesses.items() if guess.contradicted}
    uses: dict[str, list[int]] = {}
    for layer in target.layers:
        if layer.shared:
            uses.setdefault(layer.shared, []).append(layer.index)
    return {
        "src_vp": target.degrees.vp,
        "blocks": "" if "blocks" in doubted else spell_numbers(target.blocks),
        "shared_at": "" if "places" in doubted else spell_table(uses),
        "num_entries": "" if doubted & {"places", "entries"} else target.cuts[-1],
    }


def _optimizer_facts(target: Checkpoint, numbering: Numbering | None) -> dict[str, str | int]:
    hints: dict[str, str | int] = {}
    if numbering:
        hints["names"] = "keep" if numbering.naming == "keep" else ""
        hints["name_steps"] = spell_table({p: [n] for p, n in numbering.hidden_steps().items()})
    if target.degrees.sharding > 1:
        hints["src_sharding_kind"] = target.sharding.kind
        hints["bucket_mb"] = target.sharding.bucket_mb if target.sharding.kind == "v2" else ""
    trained = {key for key, parameter in target.parameters() if parameter.is_trained}
    busy = {e.stage for e in target.layers if any(p.is_trained for p in e.parameters)}
    if trained:  # A stage with no state at all would be taken for a damaged one.
        idle = (
            e.prefix + p.key for e in target.layers if e.stage not in busy for p in e.parameters
        )
        hints["frozen"] = ",".join(key for key in idle if key not in trained)
    return hints
