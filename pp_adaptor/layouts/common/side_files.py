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
from ...evidence.owners import make_hinted_plan
from ...families.catalog import USUAL_TRAINER, libraries
from ...families.family import Family
from ...formats.json_file import json_file, read_json
from ...formats.output import OutputFile
from ...formats.paddle_file import read_saved, unnamed
from ...formats.pickle_objects import Instance
from ...formats.pickle_writer import dumps
from ...formats.yaml_file import read_yaml
from ...model.facts import recorded
from ...model.files import LayoutFiles
from ...model.job import Degrees, Job
from ...model.model import LR_SCHEDULER, Adapter, Model, get_lora_settings
from ...paths import expanded
from .layout import WriteContext
from .model_type import LORA_CONFIG, start_model
from .source import Source

CONFIG = "config.json"
SCHEDULER, TRAINER_STATE = "scheduler.pdparams", "trainer_state.json"
PICKLED_STATE = "trainer_state.bin"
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


def _tp_key(context: WriteContext) -> str:
    own = libraries()[context.job.library.value].arguments
    return (own or libraries()[USUAL_TRAINER].arguments)["mp"]


def read_side_files(
    source: Source,
    files: LayoutFiles,
    *,
    has_adapter_files: bool = False,
    lora_settings_name: str = LORA_CONFIG,
) -> tuple[Model, Job]:
    """A model with no layers yet, and a job of one rank, with what the side files say of them."""
    config = source.read(CONFIG, read_json) if CONFIG in source.files else None
    is_tied = config == TIE_ALONE
    config = None if is_tied else config
    files = replace(files, has_config=config is not None)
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
    state = (
        source.read_if_present(TRAINER_STATE, read_json)
        or source.read_if_present(PICKLED_STATE, _read_state)
        or {}
    )
    step = state.get("global_step")
    heads = heads_of(config or {}, source.hints.num_heads, source.hints.num_kv_heads)
    model = replace(
        start_model(source, has_adapter_files, lora_settings_name),
        config=config,
        heads=heads,
        step=step if isinstance(step, int) and abs(step) < 1 << 62 else None,
        has_tied_head=is_tied,
    )
    return model, Job(files=files, sharding_plan=make_hinted_plan(source.hints))


def with_degrees(job: Job, degrees: Degrees) -> Job:
    """For degrees that the files' names record."""
    return job.replace_parallelism(**{name: recorded(n) for name, n in degrees.as_dict().items()})


def read_scheduler(source: Source) -> bytes | None:
    """Returns the pickled state in scheduler.pdparams, if the checkpoint has that file."""
    if SCHEDULER not in source.files:
        return None
    state = dumps(unnamed(source.read(SCHEDULER, read_saved)))
    source.problems.raise_any()
    return state


def add_scheduler(model: Model, state: bytes | None, source: Source) -> Model:
    """Gives the model that state, which must agree with what its optimizer files hold."""
    if state is None:
        return model
    if model.optimizer is None:
        return replace(model, lone_scheduler=state)
    if model.lr_scheduler not in (None, state):
        source.add_mismatch(
            f"{source.locate(SCHEDULER)}: it differs from the optimizer's LR_Scheduler"
        )
    extras = model.optimizer.extras | {LR_SCHEDULER: state}
    return replace(model, optimizer=replace(model.optimizer, extras=extras))


def scheduler_file(model: Model) -> Iterator[OutputFile]:
    if model.lr_scheduler is not None:
        yield OutputFile(SCHEDULER, [model.lr_scheduler])


def config_files(
    context: WriteContext, *, tp: int, pipe: bool | None = None, lora_tp: int | None = None
) -> Iterator[OutputFile]:
    """`tp` is how many files the weights are split over, as from_pretrained takes it."""
    model = context.model
    settings = get_lora_settings(model)
    if settings:  # With the degree alone in it, from_pretrained would load no adapter.
        keys = [key for key in tp_keys() if key in settings or key == _tp_key(context)]
        yield json_file(LORA_CONFIG, settings | dict.fromkeys(keys, lora_tp or context.degrees.mp))
    if model.config is not None:
        yield json_file(
            CONFIG, _for_degrees(context, tp, pipe) | _fuse_flags(model, context.family)
        )
    elif model.has_tied_head and any(p.tied_to for _, p in model.parameters()):
        yield json_file(CONFIG, TIE_ALONE)


def _for_degrees(context: WriteContext, tp: int, pipe: bool | None) -> dict[str, Any]:
    config, degrees = dict(context.model.config or {}), context.degrees.as_dict()
    for key in tp_keys():
        if tp > 1 and (key in config or key == _tp_key(context)):
            config[key] = tp
        elif config.get(key) not in (-1, 1):
            config.pop(key, None)
    config |= {
        key: degrees[degree]
        for library in libraries().values()
        for degree, key in library.arguments.items()
        if key in config and degree not in ("mp", "sharding")
    }
    if context.degrees.mp == 1 and config.get("sequence_parallel"):
        config["sequence_parallel"] = False
    if pipe is not None and isinstance(names := config.get("architectures"), list):
        config["architectures"] = [
            _CLASS_ENDING.sub("Pipe" * pipe + r"\1", str(n), 1) for n in names
        ]
    return config


def _fuse_flags(model: Model, family: Family | None) -> dict[str, bool]:
    if family is None or isinstance(model, Adapter):  # A LoRA need not touch what is fused.
        return {}
    fused = family.fused_among(model.full_keys())
    return {
        rule.config_flag: whole in fused
        for whole, rule in family.fusable.items()
        if rule.config_flag and (whole in fused or rule.config_flag in (model.config or {}))
    }
