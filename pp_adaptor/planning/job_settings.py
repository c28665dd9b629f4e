"""Spells a plan as the keys and values that turn the old job's file into the new job's.

Only what has to change is listed, under the keys that the file itself uses.
"""

from __future__ import annotations

from collections.abc import Mapping

from ..arguments.spellings import get_spelling
from ..families.catalog import DEFAULT_TRAINER_LIBRARY, load_libraries
from ..families.library_schema import Library
from ..model.arguments import JobArguments

Settings = dict[str, bool | int | str]
"""These are values by key. A key inside a section of the file has a path with dots."""

_SWITCH_STATES = {"True": True, "False": False}


def spell_settings(old: JobArguments, new: JobArguments) -> Settings:
    """Returns the settings to change in the file of `old` to get `new`.

    `old` is the job as its file states it, so one of its degrees may still be unset (open).
    """
    settings = _spell_degrees(old, new)
    settings |= _spell_sharding(old, new)
    for switch in sorted((old.switches ^ new.switches) - _list_flags_of_configs()):
        settings[switch] = switch in new.switches
    for key, value in new.pipe_settings.items():
        if value != old.pipe_settings.get(key):
            settings[key] = value
    settings |= _spell_batch(old, new)
    return {locate_key(old, key): value for key, value in settings.items()}


def spell_all_settings(new: JobArguments) -> Settings:
    """Returns the degrees and the batch of `new`, for a file whose present values are unknown."""
    keys = get_spelling(new.library).keys
    values = new.degrees.as_dict()
    del values["dp"]  # A job works it out from its GPUs.
    if new.deals_experts_over_dp or not load_libraries()[new.library].has_expert_degree:
        del values["ep"]
    if new.batch and new.accumulation_steps:
        values["micro_batch_size"] = new.batch.micro_batch_size
        values["accumulation_steps"] = new.accumulation_steps
    settings: Settings = {keys[name][0]: value for name, value in values.items() if name in keys}

    launch = load_libraries()[new.library].launch
    # The library's launch arguments are text, in which a switch is "True" or "False".
    texts = dict(launch.with_ep) if new.degrees.ep > 1 else {}
    if new.degrees.mp == 1:
        texts |= dict.fromkeys(launch.switches_needing_mp, "False")
    if new.degrees.sharding > 1 and new.sharding_kind:
        texts |= launch.sharding.get(new.sharding_kind, {})
    elif new.world_size == 1:  # A Trainer of one rank refuses any stage of sharding.
        texts[keys["stage"][0]] = ""
    for key, text in texts.items():
        settings[key] = _SWITCH_STATES.get(text, text)
    return settings


def find_library_of_keys(arguments: JobArguments) -> Library:
    """Returns the library whose argument names the job uses.

    That is the job's own library, unless an old release of it used the default library's names.
    """
    libraries = load_libraries()
    _, _, mp_key = arguments.get_key("mp").lower().rpartition(".")
    for name in (arguments.library, DEFAULT_TRAINER_LIBRARY):
        if libraries[name].arguments.get("mp") == mp_key:
            return libraries[name]
    return libraries[arguments.library]


def locate_key(arguments: JobArguments, key: str) -> str:
    """Returns a key as the file spells it, or else in the section where the file should have it."""
    if "." in key:
        return key
    if key in arguments.written_keys:
        return arguments.written_keys[key]
    for setting in ("mp", "pp", "sharding", "accumulation_steps", "output"):
        if setting in arguments.stated_settings:
            section, dot, _ = arguments.keys[setting].rpartition(".")
            return section + dot + key
    return key


def _list_flags_of_configs() -> set[str]:
    """Returns the switches that a job may have from its model's config. No plan changes them."""
    return {library.launch.flag_requiring_sharding for library in load_libraries().values()}


def _spell_degrees(old: JobArguments, new: JobArguments) -> Settings:
    old_degrees = old.degrees.as_dict()
    settings: Settings = {}
    for name in ("mp", "pp", "vp", "sharding", "dp", "ep"):
        degree = getattr(new.degrees, name)
        if name == "dp":  # A job works it out from its GPUs, unless its file has a number for it.
            is_stated = name in old.stated_settings and old.open_degree != name
            is_needed = degree != old_degrees[name] and is_stated
        elif name == "sharding":  # Once sharding is on, an unset degree would take all the GPUs.
            is_needed = degree != old_degrees[name] or old.open_degree == name
        else:
            is_needed = degree != old_degrees[name]
        if is_needed:
            settings[old.keys[name]] = degree
    return settings


def _spell_sharding(old: JobArguments, new: JobArguments) -> Settings:
    """Returns the stage of sharding, if it changes. A switch says whether stage 1 is V1 or V2."""
    stage_key = old.keys["stage"]
    if new.sharding_kind is None:
        return {stage_key: ""} if old.sharding_kind else {}
    launch = find_library_of_keys(old).launch
    new_stage = _get_stage(launch.sharding.get(new.sharding_kind, {}), stage_key)
    old_stage = _get_stage(launch.sharding.get(old.sharding_kind or "", {}), stage_key)
    if new_stage is None or new_stage == old_stage:
        return {}
    return {stage_key: int(new_stage) if new_stage.isdecimal() else new_stage}


def _get_stage(launch_arguments: Mapping[str, str], stage_key: str) -> str | None:
    """Returns the sharding stage in launch arguments. Any section in `stage_key` is ignored."""
    for key, value in launch_arguments.items():
        if stage_key.lower().endswith(key.lower()):
            return value
    return None


def _spell_batch(old: JobArguments, new: JobArguments) -> Settings:
    steps = new.accumulation_steps
    if old.batch is None or new.batch is None or steps is None:
        return {}
    micro_size = new.batch.micro_batch_size
    settings: Settings = {}
    if micro_size != old.batch.micro_batch_size:
        settings[old.keys["micro_batch_size"]] = micro_size
    # With a pipeline, a Trainer's micro-batch size for evaluation must equal that for training.
    was_evaluated_alike = old.eval_batch_size == old.batch.micro_batch_size
    must_evaluate_alike = new.degrees.pp > 1 or was_evaluated_alike
    if must_evaluate_alike and old.eval_batch_size not in (None, micro_size):
        settings[old.keys["eval_batch_size"]] = micro_size

    if "accumulation_steps" in old.keys:
        if steps != old.batch.accumulation_steps:
            settings[old.keys["accumulation_steps"]] = steps
        return settings
    # This library has no argument for accumulation steps. It takes the batch size of one rank, the
    # global batch size, or both.
    if "local_batch_size" in old.stated_settings:
        settings[old.keys["local_batch_size"]] = micro_size * steps
    if new.batch.fixed_global_size and new.batch.fixed_global_size != old.batch.fixed_global_size:
        settings[old.keys["global_batch_size"]] = new.batch.fixed_global_size
    return settings
