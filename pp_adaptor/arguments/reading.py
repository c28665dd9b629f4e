"""Turns a file's keys and values into `JobArguments`, as the library's own job would take them.

A *setting* is our name for something that the arguments say, such as "mp". The library's
*spelling* gives the keys for each. A degree is *open* if it takes the ranks that the others leave.
"""

from __future__ import annotations

import json
from typing import cast

from ..errors import InputError
from ..families.argument_schema import DEGREE_SETTINGS
from ..model.arguments import Batch, JobArguments, NeededSwitch, OpenDegree
from ..model.job import Degrees
from ..model.sharding import ShardingKind
from ..option_types import MOST_DEGREE
from .table import Argument, ArgumentTable, normalise_key

_WORDS_FOR_OFF = {"false", "0", "none", "offload"}
"""These words are valid in the argument for the sharding stage, but select no stage."""


def interpret_arguments(table: ArgumentTable, libraries: tuple[str, ...]) -> JobArguments:
    """Returns the job's arguments. The table uses the spelling of the first of `libraries`."""
    spelling = table.spelling
    degrees = _read_degrees(table)
    sharding_kind = _read_sharding_kind(table)
    return JobArguments(
        origin=table.origin,
        libraries=libraries,
        keys=_find_keys(table),
        stated_settings=frozenset(filter(table.list_arguments_of_setting, spelling.keys)),
        written_keys=_find_written_keys(table),
        degrees=Degrees(**{name: degrees.get(name, 1) for name in Degrees().as_dict()}),
        open_degree=_find_open_degree(table, degrees, is_sharding_on=sharding_kind is not None),
        sep=degrees.get("sep", 1),
        cp=degrees.get("cp", 1),
        degrees_held_at_one=_find_degrees_held_at_one(table),
        needed_switches=_list_needed_switches(table),
        needs_hybrid=table.quote_first_met(spelling.needs_hybrid),
        batch=_read_batch(table),
        eval_batch_size=_read_eval_batch_size(table),
        sharding_kind=sharding_kind,
        bucket_mb=table.read_count("bucket_mb"),
        pipe_settings=_read_pipe_settings(table),
        switches=_list_switches(table, "true"),
        switches_off=_list_switches(table, "false"),
        layout=table.choose_answer(spelling.layouts),
        dtype=_read_dtype(table),
        spreads_weights=bool(table.quote_first_met([spelling.spreads_weights])),
        deals_experts_over_dp=bool(table.quote_first_met([spelling.deals_experts_over_dp])),
        has_sequence_parallel=bool(table.quote_first_met([spelling.sequence_parallel])),
        lora_arguments=table.quote_first_met(spelling.trains_lora),
        unwritten_rank_files=table.quote_first_met(spelling.unwritten_rank_files),
        unsupported=table.quote_first_met(spelling.unsupported),
        num_heads=table.read_count("num_heads"),
        model_path=_read_model_path(table),
    )


def _read_degrees(table: ArgumentTable) -> dict[str, int]:
    """Returns the degrees that the file sets, by their settings."""
    degrees = {}
    for setting in DEGREE_SETTINGS:
        degree = table.read_count(setting)
        if degree is None:
            continue
        argument = table.list_arguments_of_setting(setting)[0]
        if degree > MOST_DEGREE and setting != "dp":
            raise InputError(f"{table.origin}: {argument} is above the limit of {MOST_DEGREE:,}")
        if degree > 1 and setting == "expert_mp":
            raise InputError(f"{table.origin}: {argument} cannot start: the Trainer allows only 1")
        degrees[setting] = degree
    return degrees


def _find_keys(table: ArgumentTable) -> dict[str, str]:
    """Returns each setting's key as the file spells it, or the usual key if the file omits it."""
    keys = {}
    for setting, possible_keys in table.spelling.keys.items():
        arguments = table.list_arguments_of_setting(setting)
        keys[setting] = arguments[0].key if arguments else possible_keys[0]
    return keys


def _find_written_keys(table: ArgumentTable) -> dict[str, str]:
    """Maps each argument's normalised name to its whole key, such as `Distributed.mp_degree`."""
    keys: dict[str, str] = {}
    for section in ["", *table.spelling.sections]:
        for argument in table.list_section(section):
            keys.setdefault(normalise_key(argument.key.rpartition(".")[2]), argument.key)
    return keys


def _find_degrees_held_at_one(table: ArgumentTable) -> dict[str, str]:
    cause_by_degree = {}
    for name, conditions in table.spelling.holds_at_one.items():
        if cause := table.quote_first_met(conditions):
            cause_by_degree[name] = cause
    return cause_by_degree


def _list_needed_switches(table: ArgumentTable) -> tuple[NeededSwitch, ...]:
    switches = []
    for rule in table.spelling.switch_rules:
        if cause := table.quote_first_met([rule.when]):
            for name, is_on in rule.needs.items():
                switch = NeededSwitch(degree=rule.degree, name=name, is_on=is_on, cause=cause)
                switches.append(switch)
    return tuple(switches)


def _find_open_degree(
    table: ArgumentTable, degrees: dict[str, int], is_sharding_on: bool
) -> OpenDegree | None:
    takes_remaining_ranks = is_sharding_on and table.spelling.shards_over_remaining_ranks
    if takes_remaining_ranks and "sharding" not in degrees:
        if degrees.get("dp", 1) > 1:
            keys = _find_keys(table)
            raise InputError(
                f"{table.origin}: a Trainer takes no {keys['dp']}, and would shard over all its "
                f"ranks\nGive {keys['sharding']} instead."
            )
        return "sharding"
    if "dp" not in degrees:
        return "dp"
    return None


def _read_sharding_kind(table: ArgumentTable) -> ShardingKind | None:
    kind = table.choose_answer(table.spelling.sharding_kinds)
    if kind:
        return cast(ShardingKind, kind)
    stage_key = table.spelling.keys["stage"][0]
    if table.read_words(stage_key) - _WORDS_FOR_OFF:
        raise InputError(
            f"{table.origin}: {table.find_argument(stage_key)} is no stage of sharding\n"
            "The stages are 1, 2 and 3, which a Trainer calls stage1, stage2 and stage3."
        )
    return None


def _read_batch(table: ArgumentTable) -> Batch | None:
    micro_batch_size = _read_micro_batch_size(table)
    if micro_batch_size is None:
        return None
    if "accumulation_steps" in table.spelling.keys:
        accumulation_steps = table.read_count("accumulation_steps") or 1
        return Batch(micro_batch_size=micro_batch_size, accumulation_steps=accumulation_steps)

    # This library has no argument for accumulation steps. It takes a global batch size, or the
    # batch size of one rank.
    if global_size := table.read_count("global_batch_size"):
        return Batch(
            micro_batch_size=micro_batch_size,
            accumulation_steps=None,
            fixed_global_size=global_size,
        )
    local_size = table.read_count("local_batch_size")
    if local_size is None:
        return None
    if local_size % micro_batch_size:
        keys = _find_keys(table)
        raise InputError(
            f"{table.origin}: {keys['micro_batch_size']}: {micro_batch_size} does not divide "
            f"{keys['local_batch_size']}: {local_size}"
        )
    accumulation_steps = local_size // micro_batch_size
    return Batch(micro_batch_size=micro_batch_size, accumulation_steps=accumulation_steps)


def _read_micro_batch_size(table: ArgumentTable) -> int | None:
    """Returns the micro-batch size. If several keys set it, the first takes priority."""
    for argument in table.list_arguments_of_setting("micro_batch_size"):
        size = table.parse_whole_number(argument)
        if size is not None and size > 0:
            return size
    usual_key = table.spelling.keys["micro_batch_size"][0]
    default = table.spelling.defaults.get(usual_key)
    return int(default) if default else None


def _read_eval_batch_size(table: ArgumentTable) -> int | None:
    if not table.quote_first_met(table.spelling.evaluates):
        return None
    usual_key = table.spelling.keys["eval_batch_size"][0]
    return table.read_count("eval_batch_size") or int(table.spelling.defaults[usual_key])


def _read_pipe_settings(table: ArgumentTable) -> dict[str, str | int]:
    """Returns the pipeline's segmentation method and numbers of empty layers, where given."""
    spelling = table.spelling
    settings: dict[str, str | int] = {}
    method = table.find_argument(spelling.cut_method_key) if spelling.cut_method_key else None
    if method and method.value is not None:
        settings[spelling.cut_method_key] = _parse_cut_method(table, method)
    for key in spelling.empty_layers_keys:
        argument = table.find_argument(key)
        if argument is None or argument.value is None:
            continue
        count = table.parse_whole_number(argument) or 0
        if not 0 <= count <= MOST_DEGREE:
            raise InputError(f"{table.origin}: {argument} is no number of empty layers")
        settings[key] = count
    return settings


def _parse_cut_method(table: ArgumentTable, method: Argument) -> str:
    if isinstance(method.value, str):
        return method.value
    if isinstance(method.value, list) and all(type(item) is int for item in method.value):
        return json.dumps(method.value, separators=(",", ":"))
    raise InputError(f"{table.origin}: {method} is neither a method nor a list of boundaries")


def _list_switches(table: ArgumentTable, state: str) -> frozenset[str]:
    """Returns the names of the arguments that are "true", or "false", in the file or by default."""
    spellings_of_state = {"true": ("true", "1"), "false": ("false", "0")}[state]
    values_by_name = dict(table.spelling.defaults)
    for section in [*table.spelling.sections, ""]:
        for argument in table.list_section(section):
            name = normalise_key(argument.key.rpartition(".")[2])
            is_plain = isinstance(argument.value, int | str)
            values_by_name[name] = str(argument.value).lower() if is_plain else ""
    for key in table.spelling.switch_lists:
        values_by_name |= dict.fromkeys(table.read_words(key), "true")
    return frozenset(name for name, value in values_by_name.items() if value in spellings_of_state)


def _read_dtype(table: ArgumentTable) -> str | None:
    """Returns the type of the weights, unless the file says nothing at all about precision.

    Such a file may well be completed on the command line, so its library's default is not taken.
    """
    cases = table.spelling.dtypes
    precision_keys = {key for case in cases for key in case.when}
    if not any(table.find_argument(key) for key in precision_keys):
        return None
    return table.choose_answer(cases)


def _read_model_path(table: ArgumentTable) -> str | None:
    for argument in table.list_arguments_of_setting("model_path"):
        if isinstance(argument.value, str) and argument.value.strip():
            return argument.value.strip()
    return None
