"""Reads the index of per-layer files of format 2, which release 0.2.0 wrote.

Format 2 had one type of model, and one flat record for the job, with the layout's settings as
texts in a `dialect`. The structs here have the shapes of those records, and must never change.
The records of the layers themselves have the same shape in formats 1 to 3.
"""

from __future__ import annotations

from typing import Any, Literal, get_args

from msgspec import Struct
from msgspec.structs import replace

from ..families.catalog import TRANSFORMERS
from ..model.facts import Doubt, Fact, assumed
from ..model.files import (
    FleetFiles,
    FlexFiles,
    HuggingFaceFiles,
    LayoutFiles,
    PeftFiles,
    ServingFiles,
    SingleFiles,
    TrainerFiles,
    UnifiedFiles,
    Wrapping,
)
from ..model.job import (
    ExpertNumbers,
    Job,
    KeyStyle,
    Method,
    NamingRule,
    Parallelism,
    Pipeline,
    TensorNaming,
)
from ..model.model import (
    LR_SCHEDULER,
    FullModel,
    Heads,
    Model,
    Optimizer,
    make_adapter,
)
from ..model.sharding import OwnerRule, ShardingKind, ShardingPlan, make_sharding_plan

LayoutName2 = Literal[
    "fleet", "trainer", "unified", "flex", "single", "huggingface", "peft", "serving"
]


class ShardingRecord2(Struct, frozen=True):
    """Every kind of sharding had both settings, whether or not they bore on it."""

    kind: ShardingKind = "v1"
    owners: OwnerRule = "sorted"
    bucket_mb: int = 256


class ModelRecord2(Struct, frozen=True, kw_only=True):
    """This is a model without its layers and its configs, which were stored apart."""

    family: Fact[str]
    has_pipeline_keys: bool
    has_key_order: bool
    tied_head: bool
    has_optimizer: bool
    masters_omitted: bool
    optimizer_extras: dict[str, bytes]
    step: int | None
    epoch: int | None
    heads: Heads | None
    caveat: Doubt | None


class JobRecord2(Struct, frozen=True, kw_only=True):
    """This is a job, without those of its fields that follow from its layout and its dialect."""

    layout: LayoutName2
    library: Fact[str] = assumed("")
    pp: Fact[int]
    vp: Fact[int]
    mp: Fact[int]
    sharding: Fact[int]
    dp: Fact[int]
    ep: Fact[int]
    ranks: Fact[int] | None
    entries: Fact[int]
    blocks: Fact[tuple[int, ...]]
    shared_uses: Fact[dict[str, tuple[int, ...]]]
    method: Fact[Method] = assumed("layer")
    cuts: Fact[tuple[int, ...]]
    dualpipe: Fact[bool]
    is_whole: Fact[bool] = assumed(True)
    keys: Fact[KeyStyle]
    naming: Fact[NamingRule]
    name_steps: Fact[dict[str, int]] = assumed({})
    dealing: Fact[ShardingRecord2]
    """`dealing` is the sharding plan, which gives the optimizer state to the sharding ranks."""
    experts: Fact[ExpertNumbers]
    rules_out_sequence_parallel: bool = False
    finds_state: Literal["by name", "by key", "never"]
    dialect: dict[str, str]


def migrate_model(record: ModelRecord2, lora_settings: dict[str, Any] | None) -> Model:
    """Returns today's model for the record, still without its layers and its config."""
    model = FullModel(
        family=record.family,
        has_pipeline_keys=record.has_pipeline_keys,
        has_key_order=record.has_key_order,
        has_tied_head=record.tied_head,
        step=record.step,
        epoch=record.epoch,
        heads=record.heads,
        caveat=record.caveat,
    )
    if record.has_optimizer:
        model = replace(model, optimizer=Optimizer(record.optimizer_extras, record.masters_omitted))
    else:
        model = replace(model, lone_scheduler=record.optimizer_extras.get(LR_SCHEDULER))
    if lora_settings is None:
        return model
    return make_adapter(model, lora_settings)


def migrate_job(record: JobRecord2, is_adapter: bool) -> Job:
    """Returns today's job for the record."""
    library = record.library
    # Format 2 called the library of any Trainer's layout recorded, even if it was only a default.
    runs_trainer = library.is_recorded and library.value != TRANSFORMERS
    if runs_trainer:
        library = assumed(library.value)
    parallelism = Parallelism(
        pp=record.pp,
        vp=record.vp,
        mp=record.mp,
        sharding=record.sharding,
        dp=record.dp,
        ep=record.ep,
        rank_count=record.ranks,
    )
    pipeline = Pipeline(
        entry_count=record.entries,
        blocks=record.blocks,
        shared_uses=record.shared_uses,
        method=record.method,
        cuts=record.cuts,
        is_dualpipe=record.dualpipe,
        is_whole=record.is_whole,
    )
    naming = TensorNaming(
        rule=record.naming,
        steps=record.name_steps,
        rules_out_sequence_parallel=record.rules_out_sequence_parallel,
    )
    files = _migrate_files(record, is_adapter)
    return Job(
        files=replace(files, has_config="config" in record.dialect),
        library=library,
        runs_trainer=runs_trainer,
        parallelism=parallelism,
        pipeline=pipeline,
        key_style=record.keys,
        naming=naming,
        sharding_plan=_migrate_sharding(record.dealing),
        experts=record.experts,
    )


def _migrate_sharding(fact: Fact[ShardingRecord2]) -> Fact[ShardingPlan]:
    records = [fact.value, *fact.alternatives]
    plans = [make_sharding_plan(record.kind, record.owners, record.bucket_mb) for record in records]
    plan, *alternatives = plans
    return Fact(plan, fact.basis, fact.doubt, tuple(alternatives))


def _migrate_files(record: JobRecord2, is_adapter: bool) -> LayoutFiles:
    """Returns the settings of the record's layout, from the texts in its dialect."""
    dialect = record.dialect
    if record.layout == "fleet":
        return _migrate_fleet_files(dialect)
    if record.layout == "trainer":
        return TrainerFiles(
            is_sharded_model="sharded_model" in dialect,
            has_moe_suffix="moe" in dialect,
            has_adapter_files=is_adapter,
        )
    if record.layout == "unified":
        return UnifiedFiles(weights_format=dialect.get("tag"), has_adapter_files=is_adapter)
    if record.layout == "flex":
        return _migrate_flex_files(record)
    if record.layout == "single":
        return SingleFiles(is_for_weights_alone=record.finds_state == "never")
    if record.layout == "huggingface":
        return HuggingFaceFiles()
    if record.layout == "peft":
        return PeftFiles()
    return ServingFiles(sizes={name: int(size) for name, size in dialect.items()})


def _migrate_fleet_files(dialect: dict[str, str]) -> FleetFiles:
    prefixes = {name: dialect[name] for name in get_args(Wrapping) if name in dialect}
    return FleetFiles(has_rank_folders=dialect.get("folders") != "no", key_prefixes=prefixes)


def _migrate_flex_files(record: JobRecord2) -> FlexFiles:
    dialect = record.dialect
    files = FlexFiles(
        folders=tuple(dialect.get("folders", "").split()),
        uses_tensor_names=record.finds_state == "by name",
        stage3_uses_keys=dialect.get("stage3") == "by key",
        weights_group=dialect.get("weights in"),
        state_group=dialect.get("state in"),
        master_suffix=dialect.get("master suffix"),
        omits_weights=dialect.get("weights") == "omitted",
    )
    if dialect.get("state") == "by name":
        files = replace(files, saved_state_by="name")
    elif dialect.get("state") == "by key":
        files = replace(files, saved_state_by="key")
    if "stacks" in dialect:
        files = replace(files, has_flat_stacks=dialect["stacks"] == "flat")
    return files
