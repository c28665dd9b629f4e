"""Reads the index of per-layer files of format 1, which release 0.1.0 wrote.

In format 1, one record held both the model and the job, with plain values in place of facts, and a
table of the guesses among them. The structs here have the shape of that record, and must never
change. It is first made into the records of format 2, which are then migrated in their turn.
"""

from __future__ import annotations

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ..evidence.library import infer_source_library
from ..evidence.pipeline_keys import collect_shared_uses
from ..model.facts import Doubt, Fact, T, assumed, given_or, recorded
from ..model.job import Degrees, ExpertNumbers, Job, NamingRule
from ..model.model import Heads, Layer, Model
from . import format_2
from .format_2 import JobRecord2, LayoutName2, ModelRecord2, ShardingRecord2


class _Guess(Struct):
    """A guess says what was assumed, and which flag would have settled it."""

    text: str
    flag: str
    contradicted: bool = False


class CheckpointRecord1(Struct):
    """This is a checkpoint without its layers and its configs, which were stored apart."""

    layout: LayoutName2
    degrees: Degrees
    indexed: bool
    """`indexed` is set when the keys are a pipeline's."""
    ordered: bool
    """`ordered` is set when the parameters are in the order of the model's state dict."""
    joined: bool
    """`joined` is set when the layout has whole tensors, whose mp parts lie side by side."""
    cuts: tuple[int, ...]
    dualpipe: bool
    blocks: tuple[int, ...]
    sharding: ShardingRecord2
    experts: ExpertNumbers
    naming: NamingRule | None
    tied_head: bool
    has_optimizer: bool
    masters_omitted: bool
    optimizer_extras: dict[str, bytes]
    step: int | None
    epoch: int | None
    family: str
    heads: Heads | None
    dialect: dict[str, str]
    guesses: dict[str, _Guess]
    """The guesses are listed by topic, such as "blocks"."""

    def find_doubt(self, *topics: str) -> Doubt | None:
        """Returns the doubt for the first of these topics that was guessed."""
        for topic in topics:
            if guess := self.guesses.get(topic):
                return Doubt(guess.text, f"Pass {guess.flag}.", guess.contradicted)
        return None

    def make_fact(self, value: T, *topics: str) -> Fact[T]:
        """Returns the value as assumed if one of these topics was guessed, or else as recorded."""
        if doubt := self.find_doubt(*topics):
            return Fact(value, "assumed", doubt)
        return recorded(value)


def migrate_checkpoint(
    record: CheckpointRecord1,
    layers: tuple[Layer, ...],
    config: dict[str, Any] | None,
    lora_settings: dict[str, Any] | None,
) -> tuple[Model, Job]:
    """Returns today's model and job for the record."""
    model = format_2.migrate_model(_make_model_record(record), lora_settings)
    model = replace(model, layers=layers, config=config)
    if record.joined:
        mp = record.degrees.mp
        model = model.map_parameters(lambda _, parameter: parameter.split_into_parts(mp))
    job_record = _make_job_record(record, layers)
    job = format_2.migrate_job(job_record, is_adapter=lora_settings is not None)
    # Format 1 knew nothing of libraries, so the keys and the names must tell.
    parameters = [parameter for _, parameter in model.parameters()]
    library = infer_source_library(model, job, parameters)
    return model, job.replace_library(library)


def _make_model_record(record: CheckpointRecord1) -> ModelRecord2:
    return ModelRecord2(
        family=assumed(record.family),
        has_pipeline_keys=record.indexed,
        has_key_order=record.ordered,
        tied_head=record.tied_head,
        has_optimizer=record.has_optimizer,
        masters_omitted=record.masters_omitted,
        optimizer_extras=record.optimizer_extras,
        step=record.step,
        epoch=record.epoch,
        heads=record.heads,
        caveat=record.find_doubt("form"),
    )


def _make_job_record(record: CheckpointRecord1, layers: tuple[Layer, ...]) -> JobRecord2:
    degrees = record.degrees
    job_record = JobRecord2(
        layout=record.layout,
        pp=record.make_fact(degrees.pp, "pp"),
        vp=record.make_fact(degrees.vp, "vp"),
        mp=record.make_fact(degrees.mp, "mp"),
        sharding=record.make_fact(degrees.sharding, "sharding"),
        dp=record.make_fact(degrees.dp, "dp"),
        ep=record.make_fact(degrees.ep, "ep"),
        ranks=None,
        entries=record.make_fact(record.cuts[-1], "entries"),
        blocks=record.make_fact(record.blocks, "blocks"),
        shared_uses=record.make_fact(collect_shared_uses(layers), "places"),
        cuts=recorded(record.cuts),
        dualpipe=recorded(record.dualpipe),
        keys=recorded("model"),
        naming=given_or(record.naming, assumed("renumber")),
        dealing=record.make_fact(record.sharding, "owners", "buckets"),
        experts=record.make_fact(record.experts, "experts"),
        finds_state="by name",
        dialect=record.dialect,
    )
    if "ranks" in record.dialect:
        job_record = replace(job_record, ranks=recorded(int(record.dialect["ranks"])))
    if record.indexed:
        job_record = replace(job_record, keys=recorded("pipeline"))
    if record.joined and record.dialect.get("state") != "by name":
        job_record = replace(job_record, finds_state="by key")
    return job_record
