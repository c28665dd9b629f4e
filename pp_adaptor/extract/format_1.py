"""Reads the index of per-layer files of format 1, in which one record held both Model and Job."""

from __future__ import annotations

from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ..evidence.family import source_library
from ..evidence.pipeline_keys import uses_of_shared_layers
from ..model.facts import Doubt, Fact, T, assumed, given_or, recorded
from ..model.job import Degrees, ExpertNumbers, Job, Naming, Sharding
from ..model.model import Layer, Model


class _Guess(Struct):
    text: str
    flag: str
    contradicted: bool = False


class _Held(Struct):
    """The fields that a Job has taken over."""

    layout: str
    degrees: Degrees
    indexed: bool
    ordered: bool
    joined: bool
    cuts: tuple[int, ...]
    dualpipe: bool
    blocks: tuple[int, ...]
    sharding: Sharding
    experts: ExpertNumbers
    naming: Naming | None
    family: str
    dialect: dict[str, str]
    guesses: dict[str, _Guess]

    def doubt(self, *topics: str) -> Doubt | None:
        found = (self.guesses[topic] for topic in topics if topic in self.guesses)
        return next(
            (Doubt(guess.text, f"Pass {guess.flag}.", guess.contradicted) for guess in found), None
        )

    def fact(self, value: T, *topics: str) -> Fact[T]:
        doubt = self.doubt(*topics)
        return Fact(value, "assumed" if doubt else "recorded", doubt)


def migrated(record: dict[str, Any], layers: tuple[Layer, ...]) -> tuple[Model, Job]:
    old = msgspec.convert(record, _Held)
    model = replace(
        msgspec.convert({key: value for key, value in record.items() if key != "family"}, Model),
        layers=layers,
        family=assumed(old.family),
        has_pipeline_keys=old.indexed,
        has_key_order=old.ordered,
        caveat=old.doubt("form"),
    )
    if old.joined:  # Format 1 kept the mp parts of such a source side by side.
        model = model.map(lambda _, parameter: parameter.in_parts(old.degrees.mp))
    job = Job(
        layout=old.layout,
        ranks=recorded(int(old.dialect["ranks"])) if "ranks" in old.dialect else None,
        entries=old.fact(old.cuts[-1], "entries"),
        blocks=old.fact(old.blocks, "blocks"),
        shared_uses=old.fact(uses_of_shared_layers(layers), "places"),
        cuts=old.fact(old.cuts),
        dualpipe=old.fact(old.dualpipe),
        keys=recorded("pipeline" if old.indexed else "model"),
        naming=given_or(old.naming, assumed("renumber")),
        dealing=old.fact(old.sharding, "owners", "buckets"),
        experts=old.fact(old.experts, "experts"),
        saves="whole tensors" if old.joined else "rank by rank",
        finds_state="by key" if old.joined and old.dialect.get("state") != "by name" else "by name",
        dialect=old.dialect,
    )
    job = replace(job, **{name: old.fact(n, name) for name, n in old.degrees.as_dict().items()})
    parameters = [parameter for _, parameter in model.parameters()]
    return model, replace(job, library=source_library(model, job, parameters))
