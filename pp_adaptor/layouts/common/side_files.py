"""The side files that several layouts have: config.json, the scheduler, the Trainer's state."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ...conventions.config import heads_of, tie_setting
from ...errors import InputError
from ...evidence.owners import told_dealing
from ...families.catalog import USUAL_TRAINER, libraries
from ...families.family import Family
from ...formats.json_file import json_file, read_json
from ...formats.output import OutputFile
from ...formats.paddle_file import read_saved, unnamed
from ...formats.pickle_objects import Instance
from ...formats.pickle_writer import dumps
from ...formats.yaml_file import read_yaml
from ...model.facts import recorded
from ...model.job import Degrees, Job
from ...model.model import Model
from ...paths import expanded
from .layout import Writing
from .source import Source

CONFIG, LORA_CONFIG = "config.json", "lora_config.json"
SCHEDULER, TRAINER_STATE = "scheduler.pdparams", "trainer_state.json"
PICKLED_STATE = "trainer_state.bin"
LR_SCHEDULER = "LR_Scheduler"
_CLASS_ENDING = re.compile(r"(?:Pipe)?((?:Deprecated)?)$")
TIE_ALONE = {"tie_word_embeddings": True}
"""The config of a tied model that came without one: a head's own key does not show a tie."""


@dataclass(frozen=True)
class _FleetXConfig:
    model: dict[str, Any]


def read_config(path: Path) -> dict[str, Any]:
    if path.suffix.lower() in (".yaml", ".yml"):
        return read_yaml(path, _FleetXConfig, other_keys=True).model
    return read_json(path)


def _read_state(path: Path) -> dict[str, Any]:
    """Nothing depends on the step, so a state of a class that is not on the allow-list is none."""
    try:
        saved = read_saved(path)
    except InputError:
        return {}
    return saved.state if isinstance(saved, Instance) and isinstance(saved.state, dict) else {}


def tp_keys() -> list[str]:
    """What the libraries call the tensor degree in their configs."""
    return sorted({library.arguments["mp"] for library in libraries().values() if library.trainer})


def recorded_tp(config: dict[str, Any]) -> int:
    return max([1, *(n for key in tp_keys() if isinstance(n := config.get(key), int))])


def _tp_key(writing: Writing) -> str:
    own = libraries()[writing.job.library.value].arguments
    return (own or libraries()[USUAL_TRAINER].arguments)["mp"]


def read_side_files(source: Source, layout: str) -> tuple[Model, Job]:
    """A model with no layers yet, and a job of one rank, with what the side files say of them."""
    config = source.read(CONFIG, read_json) if CONFIG in source.files else None
    is_tied = config == TIE_ALONE
    config = None if is_tied else config
    dialect = {"config": "saved"} if config is not None else {}
    if source.hints.config:
        path = expanded(source.hints.config)
        was_tied = tie_setting(config or {})
        config = read_config(path / CONFIG if path.is_dir() else path)
        if was_tied and tie_setting(config) is False:  # The files still hold one tensor for both.
            is_tied = True
    if isinstance(tie := (config or {}).get("tie_word_embeddings"), str):
        raise InputError(
            f"the config's tie_word_embeddings is the text {tie!r}\nRemove the quotes."
        )
    state = source.look(TRAINER_STATE, read_json) or source.look(PICKLED_STATE, _read_state) or {}
    step = state.get("global_step")
    model = Model(
        config=config,
        heads=heads_of(config or {}, source.hints.num_heads, source.hints.num_kv_heads),
        lora=source.read(LORA_CONFIG, read_json) if LORA_CONFIG in source.files else None,
        step=step if isinstance(step, int) and abs(step) < 1 << 62 else None,
        tied_head=is_tied,
    )
    return model, Job(layout=layout, dealing=told_dealing(source.hints), dialect=dialect)


def with_degrees(job: Job, degrees: Degrees) -> Job:
    """For degrees that the files' names record."""
    return replace(job, **{name: recorded(n) for name, n in degrees.as_dict().items()})


def with_scheduler(model: Model, source: Source) -> Model:
    """Takes in scheduler.pdparams, which must agree with what the optimizer files hold."""
    if SCHEDULER not in source.files:
        return model
    state = dumps(unnamed(source.read(SCHEDULER, read_saved)))
    source.problems.raise_any()
    if model.optimizer_extras.get(LR_SCHEDULER, state) != state:
        source.mismatch(f"{source.where(SCHEDULER)}: it differs from the optimizer's LR_Scheduler")
    return replace(model, optimizer_extras=model.optimizer_extras | {LR_SCHEDULER: state})


def scheduler_file(model: Model) -> Iterator[OutputFile]:
    if LR_SCHEDULER in model.optimizer_extras:
        yield OutputFile(SCHEDULER, [model.optimizer_extras[LR_SCHEDULER]])


def config_files(
    writing: Writing, *, tp: int, pipe: bool | None = None, lora_tp: int | None = None
) -> Iterator[OutputFile]:
    """`tp` is how many files the weights are split over, as from_pretrained takes it."""
    model = writing.model
    if model.lora:  # With the degree alone in it, from_pretrained would load no adapter.
        keys = [key for key in tp_keys() if key in model.lora or key == _tp_key(writing)]
        yield json_file(
            LORA_CONFIG, model.lora | dict.fromkeys(keys, lora_tp or writing.degrees.mp)
        )
    if model.config is not None:
        yield json_file(
            CONFIG, _for_degrees(writing, tp, pipe) | _fuse_flags(model, writing.family)
        )
    elif model.tied_head and any(p.tied_to for _, p in model.parameters()):
        yield json_file(CONFIG, TIE_ALONE)


def _for_degrees(writing: Writing, tp: int, pipe: bool | None) -> dict[str, Any]:
    config, degrees = dict(writing.model.config or {}), writing.degrees.as_dict()
    for key in tp_keys():
        if tp > 1 and (key in config or key == _tp_key(writing)):
            config[key] = tp
        elif config.get(key) not in (-1, 1):
            config.pop(key, None)
    config |= {
        key: degrees[degree]
        for library in libraries().values()
        for degree, key in library.arguments.items()
        if key in config and degree not in ("mp", "sharding")
    }
    if writing.degrees.mp == 1 and config.get("sequence_parallel"):
        config["sequence_parallel"] = False
    if pipe is not None and isinstance(names := config.get("architectures"), list):
        config["architectures"] = [
            _CLASS_ENDING.sub("Pipe" * pipe + r"\1", str(n), 1) for n in names
        ]
    return config


def _fuse_flags(model: Model, family: Family | None) -> dict[str, bool]:
    if family is None or model.lora is not None:  # A LoRA need not touch what is fused.
        return {}
    fused = family.fused_among(model.full_keys())
    return {
        rule.config_flag: whole in fused
        for whole, rule in family.fusable.items()
        if rule.config_flag and (whole in fused or rule.config_flag in (model.config or {}))
    }
