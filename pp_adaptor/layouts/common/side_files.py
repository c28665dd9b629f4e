"""This module handles the small files that several layouts keep beside their tensors.

These are the model's config.json, a LoRA's config, the state of the LR scheduler, and the
Trainer's state, which has the training step.

To *lay out* a file is to describe its bytes without writing them. The tensor-parallel degree is
called `tp` in a config and `mp` in a job. A *Pipe class* is a library's pipelined form of a model.
`source.hints` are the command-line options that describe the source. A job's settings are *facts*:
each has a `.value`, and says how that is known. A *family* describes an architecture.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from ...conventions.config import read_head_counts, read_tie_setting
from ...errors import InputError
from ...evidence.owners import make_hinted_plan
from ...families.catalog import DEFAULT_TRAINER_LIBRARY, load_libraries
from ...families.classifiers import is_classifier
from ...families.family import Family
from ...formats.json_file import lay_out_json_file, read_json
from ...formats.output import OutputFile
from ...formats.paddle_file import read_paddle_file, unwrap_tensors
from ...formats.pickle_objects import Instance
from ...formats.pickle_writer import dump_pickle
from ...formats.yaml_file import read_yaml
from ...model.facts import recorded
from ...model.files import LayoutFiles
from ...model.job import Degrees, Job
from ...model.model import LR_SCHEDULER, Adapter, Model, get_lora_settings
from ...paths import expand_location
from ...storage.locations import Location
from .layout import WriteContext
from .model_type import LORA_CONFIG, make_empty_model
from .source import Source

CONFIG = "config.json"
SCHEDULER = "scheduler.pdparams"
TRAINER_STATE = "trainer_state.json"
PICKLED_STATE = "trainer_state.bin"
"""Some Trainers pickle their state into this file, and write no JSON."""

_TIE_ONLY_CONFIG = {"tie_word_embeddings": True}
"""This is the whole config that is written for a tied model that came without one.

It is needed because the keys alone do not show that the head is tied to the embedding.
"""
_STEP_LIMIT = 2**62
"""A step this large is no real one, and might not fit the 64 bits in which it is stored."""

# A model's class is named like LlamaForCausalLM, then perhaps Pipe, then perhaps Deprecated.
_CLASS_ENDING = re.compile(r"(?:Pipe)?(?P<deprecated>(?:Deprecated)?)$")


@dataclass(frozen=True)
class _FleetXConfig:
    """A YAML file of PaddleFleetX has the model's settings in a section of their own."""

    model: dict[str, Any]


def read_side_files(
    source: Source,
    files: LayoutFiles,
    *,
    has_adapter_files: bool = False,
    lora_settings_name: str = LORA_CONFIG,
) -> tuple[Model, Job]:
    """Returns a model with no layers yet and a job of one rank, as the side files describe them.

    `files` holds the layout's own settings, which become part of the job.
    """
    saved_config = None
    if CONFIG in source.files:
        saved_config = source.read(CONFIG, read_json)
    # This marks a head that is tied to the embedding although `config` may not say so. It is only
    # the initial value of `has_tied_head`: ordinary ties are detected once the tensors are read.
    has_hidden_tie = saved_config == _TIE_ONLY_CONFIG
    if has_hidden_tie:  # An earlier conversion wrote this file, and the model has no real config.
        saved_config = None

    config = saved_config
    if source.hints.config:
        config = _read_given_config(expand_location(source.hints.config))
        if read_tie_setting(saved_config or {}) and read_tie_setting(config) is False:
            # The user's config unties the head, but the files still hold one tensor for both.
            has_hidden_tie = True
    _refuse_quoted_tie_setting(config or {})

    step = _read_step(source)
    heads = read_head_counts(config or {}, source.hints.num_heads, source.hints.num_kv_heads)
    model = make_empty_model(source, has_adapter_files, lora_settings_name)
    model = replace(model, config=config, heads=heads, step=step, has_tied_head=has_hidden_tie)
    files = replace(files, has_config=saved_config is not None)
    # The sharding plan comes from the command-line options, and defaults to stage 1 V1.
    return model, Job(files=files, sharding_plan=make_hinted_plan(source.hints))


def _read_given_config(path: Location) -> dict[str, Any]:
    """Reads --config, which names a JSON file, a folder with one, or PaddleFleetX's YAML."""
    if path.is_dir():
        return read_json(path / CONFIG)
    if path.suffix.lower() in (".yaml", ".yml"):
        return read_yaml(path, _FleetXConfig, other_keys=True).model
    return read_json(path)


def _refuse_quoted_tie_setting(config: dict[str, Any]) -> None:
    """Refuses a string in place of true or false, since even "false" would count as true."""
    setting = config.get("tie_word_embeddings")
    if isinstance(setting, str):
        raise InputError(
            f"the config's tie_word_embeddings is the text {setting!r}\nRemove the quotes."
        )


def _read_step(source: Source) -> int | None:
    """Returns the step in the Trainer's state, if the source has a usable one."""
    state = source.read_if_present(TRAINER_STATE, read_json)
    if not state:
        state = source.read_if_present(PICKLED_STATE, _read_pickled_state) or {}
    step = state.get("global_step")
    if isinstance(step, int) and abs(step) < _STEP_LIMIT:
        return step
    return None


def _read_pickled_state(path: Location) -> dict[str, Any]:
    """Returns the fields of a pickled TrainerState.

    No tensor depends on them, so a file that the safe pickle reader refuses counts as empty.
    """
    try:
        content = read_paddle_file(path)
    except InputError:
        return {}
    if isinstance(content, Instance) and isinstance(content.state, dict):
        return content.state
    return {}


def list_tp_keys() -> list[str]:
    """Returns the keys under which the libraries put the tensor degree in their configs.

    A library's `arguments` map our name for each degree, such as "mp", to its own. Only the
    libraries that have a Trainer are included.
    """
    return sorted(
        {library.arguments["mp"] for library in load_libraries().values() if library.trainer}
    )


def find_recorded_tp(config: dict[str, Any]) -> int:
    """Returns the tensor degree that a config records under any library's key, or else 1."""
    tp = 1
    for key in list_tp_keys():
        value = config.get(key)
        if isinstance(value, int):
            tp = max(tp, value)
    return tp


def record_degrees(job: Job, degrees: Degrees) -> Job:
    """Returns the job with these degrees, as facts that the names of the files record."""
    facts = {name: recorded(degree) for name, degree in degrees.as_dict().items()}
    return job.replace_parallelism(**facts)


def read_scheduler(source: Source) -> bytes | None:
    """Returns the pickled state in scheduler.pdparams, if the checkpoint has that file."""
    if SCHEDULER not in source.files:
        return None
    content = source.read(SCHEDULER, read_paddle_file)
    state = dump_pickle(unwrap_tensors(content))
    source.problems.raise_any()
    return state


def add_scheduler(model: Model, state: bytes | None, source: Source) -> Model:
    """Returns the model with an LR scheduler's state, which must agree with its optimizer's."""
    if state is None:
        return model
    if model.optimizer is None:
        return replace(model, lone_scheduler=state)  # There is no optimizer to store it in.
    if model.lr_scheduler not in (None, state):
        source.add_mismatch(
            f"{source.locate(SCHEDULER)}: it differs from the optimizer's LR_Scheduler"
        )
    # `extras` holds the optimizer's pickled entries that belong to no parameter.
    extras = model.optimizer.extras | {LR_SCHEDULER: state}
    return replace(model, optimizer=replace(model.optimizer, extras=extras))


def lay_out_scheduler_file(model: Model) -> Iterator[OutputFile]:
    """Yields scheduler.pdparams, if the model has the state of an LR scheduler."""
    if model.lr_scheduler is not None:
        yield OutputFile(SCHEDULER, [model.lr_scheduler])


def lay_out_config_files(
    context: WriteContext, *, tp: int, pipe: bool | None = None, lora_tp: int | None = None
) -> Iterator[OutputFile]:
    """Yields the LoRA's config and the model's, where it has them, corrected for the target.

    `tp` is the number of files that the weights are split over, which from_pretrained takes from
    the config. `lora_tp` is the same for a LoRA's config, and defaults to the job's mp. `pipe` says
    whether the config is to name the model's Pipe class. With None, the class stays as it is.
    """
    model = context.model
    # A LoRA without settings gets no lora_config.json. The file would hold only the degree, and
    # from_pretrained cannot load an adapter from that.
    if lora_settings := get_lora_settings(model):
        lora_config = dict(lora_settings)
        for key in _choose_tp_keys(lora_settings, context.job):
            lora_config[key] = lora_tp or context.degrees.mp
        yield lay_out_json_file(LORA_CONFIG, lora_config)

    if model.config is not None:
        config = dict(model.config)
        _set_tp(config, tp, context.job)
        _set_other_degrees(config, context.degrees)
        # No library has a Pipe class for a classifier, so none is made up for it.
        if pipe is not None and not (pipe and is_classifier(model, context.family)):
            _set_class_names(config, is_pipe=pipe)
        config |= _find_fusion_flags(model, context.family)
        yield lay_out_json_file(CONFIG, config)
    elif model.has_tied_head and any(parameter.tied_to for _, parameter in model.parameters()):
        # There is no config, the head is tied, and some parameter aliases another (`tied_to`).
        yield lay_out_json_file(CONFIG, _TIE_ONLY_CONFIG)


def _choose_tp_keys(config: dict[str, Any], job: Job) -> list[str]:
    """Returns the tensor-degree keys to set: any in the config, plus the job's library's key."""
    argument_names = load_libraries()[job.library.value].arguments
    if not argument_names:  # This library has no names of its own for the degrees.
        argument_names = load_libraries()[DEFAULT_TRAINER_LIBRARY].arguments
    return [key for key in list_tp_keys() if key in config or key == argument_names["mp"]]


def _set_tp(config: dict[str, Any], tp: int, job: Job) -> None:
    """Puts a tensor degree above 1 into the config, or takes a stale one out."""
    if tp > 1:
        for key in _choose_tp_keys(config, job):
            config[key] = tp
        return
    for key in list_tp_keys():
        # The libraries read both -1 and 1 as "not split", so those may stay.
        if config.get(key) not in (-1, 1):
            config.pop(key, None)


def _set_other_degrees(config: dict[str, Any], degrees: Degrees) -> None:
    """Corrects the degrees other than mp and sharding that the config already has."""
    degrees_by_name = degrees.as_dict()
    for library in load_libraries().values():
        for name, key in library.arguments.items():
            if key in config and name not in ("mp", "sharding"):
                config[key] = degrees_by_name[name]
    # Sequence parallelism runs over the mp ranks, so it needs more than one of them.
    if degrees.mp == 1 and config.get("sequence_parallel"):
        config["sequence_parallel"] = False


def _set_class_names(config: dict[str, Any], *, is_pipe: bool) -> None:
    """Adds Pipe to the names of the model's classes, or takes it out."""
    names = config.get("architectures")
    if not isinstance(names, list):
        return
    ending = r"Pipe\g<deprecated>" if is_pipe else r"\g<deprecated>"
    config["architectures"] = [_CLASS_ENDING.sub(ending, str(name), count=1) for name in names]


def _find_fusion_flags(model: Model, family: Family | None) -> dict[str, bool]:
    """Returns the config's flags that say which weights are fused, such as fuse_attention_qkv.

    A flag that is off is returned only if the config has it already.
    """
    # A LoRA need not touch the weights that are fused, so its keys do not show what is fused.
    if family is None or isinstance(model, Adapter):
        return {}
    config = model.config or {}
    fused_sublayers = family.find_fused_sublayers(model.full_keys())
    flags = {}
    for sublayer, rule in family.fusable.items():  # Such as qkv_proj.
        is_fused = sublayer in fused_sublayers
        if rule.config_flag and (is_fused or rule.config_flag in config):
            flags[rule.config_flag] = is_fused
    return flags
