"""The side files that several layouts have: config.json, the scheduler, the Trainer's state."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ..errors import InputError
from ..families.catalog import family_of
from ..formats.json_file import json_file, read_json
from ..formats.output import OutputFile
from ..formats.paddle_file import read_saved, unnamed
from ..formats.pickle_writer import dumps
from ..formats.yaml_file import read_yaml
from ..model.checkpoint import Checkpoint, Heads
from ..options import Hints
from ..paths import expanded
from ..rules import reform
from .source import Source

CONFIG, LORA_CONFIG = "config.json", "lora_config.json"
SCHEDULER, TRAINER_STATE = "scheduler.pdparams", "trainer_state.json"
LR_SCHEDULER = "LR_Scheduler"
TIE_ALONE = {"tie_word_embeddings": True}
"""The config of a tied model that came without one: a head's own key does not show a tie."""

_DEGREE_KEYS = {
    "tensor_model_parallel_size": "mp",
    "pipeline_parallel_degree": "pp",
    "pipeline_model_parallel_size": "pp",
    "virtual_pp_degree": "vp",
    "virtual_pipeline_model_parallel_size": "vp",
}


@dataclass(frozen=True)
class _FleetXConfig:
    model: dict[str, Any]


def read_config(path: Path) -> dict[str, Any]:
    if path.suffix.lower() in (".yaml", ".yml"):
        return read_yaml(path, _FleetXConfig, other_keys=True).model
    return read_json(path)


def read_base(source: Source, layout: str) -> Checkpoint:
    """A checkpoint with no layers yet, and what its side files say."""
    config = source.read(CONFIG, read_json) if CONFIG in source.files else None
    is_tied = config == TIE_ALONE
    config = None if is_tied else config
    dialect = {"config": "saved"} if config is not None else {}
    if source.hints.config:
        path = expanded(source.hints.config)
        config = read_config(path / CONFIG if path.is_dir() else path)
    if isinstance(tie := (config or {}).get("tie_word_embeddings"), str):
        raise InputError(
            f"the config's tie_word_embeddings is the text {tie!r}\nRemove the quotes."
        )
    step = (source.look(TRAINER_STATE, read_json) or {}).get("global_step")
    return Checkpoint(
        layout=layout,
        config=config,
        heads=heads_of(config or {}, source.hints),
        lora=source.read(LORA_CONFIG, read_json) if LORA_CONFIG in source.files else None,
        step=step if isinstance(step, int) and abs(step) < 1 << 62 else None,
        tied_head=is_tied,
        dialect=dialect,
    )


def whole_number(config: dict[str, Any], key: str) -> int | None:
    value = config.get(key)
    if value is not None and (not str(value).isdecimal() or not 0 < int(value) < 1 << 40):
        raise InputError(f"the config's {key} is {value!r}: expected a whole number from 1 up")
    return None if value is None else int(value)


def heads_of(config: dict[str, Any], hints: Hints) -> Heads | None:
    query = whole_number(config, "num_attention_heads")
    kv = whole_number(config, "num_key_value_heads")
    for flag, told, found in (
        ("heads", hints.num_heads, query),
        ("kv_heads", hints.num_kv_heads, kv),
    ):
        if told and found and told != found:
            raise InputError(f"--num_{flag} is {told}, but the config says {found}")
    query, kv = query or hints.num_heads, kv or hints.num_kv_heads
    if kv and not query:
        raise InputError("--num_kv_heads needs --num_heads")
    if query and kv and query % kv:
        raise InputError(f"{kv} key and value heads do not divide {query} attention heads")
    return Heads(query, kv or query) if query else None


def with_scheduler(checkpoint: Checkpoint, source: Source) -> Checkpoint:
    """Takes in scheduler.pdparams, which must agree with what the optimizer files hold."""
    if SCHEDULER not in source.files:
        return checkpoint
    state = dumps(unnamed(source.read(SCHEDULER, read_saved)))
    source.problems.raise_any()
    if checkpoint.optimizer_extras.get(LR_SCHEDULER, state) != state:
        source.mismatch(f"{source.where(SCHEDULER)}: it differs from the optimizer's LR_Scheduler")
    return replace(checkpoint, optimizer_extras=checkpoint.optimizer_extras | {LR_SCHEDULER: state})


def scheduler_file(checkpoint: Checkpoint) -> Iterator[OutputFile]:
    if LR_SCHEDULER in checkpoint.optimizer_extras:
        yield OutputFile(SCHEDULER, [checkpoint.optimizer_extras[LR_SCHEDULER]])


def config_files(
    checkpoint: Checkpoint, *, tp: int, pipe: bool | None = None
) -> Iterator[OutputFile]:
    """`tp` is how many files the weights are split over, as from_pretrained takes it."""
    if checkpoint.lora is not None:
        lora_tp = checkpoint.degrees.mp if tp > 1 or checkpoint.layout != "trainer" else -1
        yield json_file(LORA_CONFIG, checkpoint.lora | {"tensor_parallel_degree": lora_tp})
    if checkpoint.config is not None:
        yield json_file(CONFIG, _with_degrees(checkpoint, tp, pipe) | _fuse_flags(checkpoint))
    elif checkpoint.tied_head and any(p.tied_to for _, p in checkpoint.parameters()):
        yield json_file(CONFIG, TIE_ALONE)


def _with_degrees(checkpoint: Checkpoint, tp: int, pipe: bool | None) -> dict[str, Any]:
    config, degrees = dict(checkpoint.config or {}), checkpoint.degrees.as_dict()
    if tp > 1:
        config["tensor_parallel_degree"] = tp
    elif config.get("tensor_parallel_degree") not in (-1, 1):
        config.pop("tensor_parallel_degree", None)
    config |= {key: degrees[degree] for key, degree in _DEGREE_KEYS.items() if key in config}
    if checkpoint.degrees.mp == 1 and config.get("sequence_parallel"):
        config["sequence_parallel"] = False
    if pipe is not None and isinstance(names := config.get("architectures"), list):
        config["architectures"] = [str(n).removesuffix("Pipe") + "Pipe" * pipe for n in names]
    return config


def _fuse_flags(checkpoint: Checkpoint) -> dict[str, bool]:
    family = family_of(checkpoint)
    if family is None or checkpoint.lora is not None:  # A LoRA need not touch what is fused.
        return {}
    fused = reform.fused_sublayers(checkpoint, family)
    return {
        rule.config_flag: whole in fused
        for whole, rule in reform.fusable(family).items()
        if rule.config_flag and (whole in fused or rule.config_flag in (checkpoint.config or {}))
    }
