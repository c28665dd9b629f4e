"""The split command, which cuts a Hugging Face model into one folder for each inference rank.

It runs `adapt`, with those folders as the target's format, which is called the serving layout. Its
flags are those of the splitting scripts that come with such models, and it reads the same YAML file
as their *runner*, the program that serves the model. Attention, the experts and the vocabulary each
have their own *size*: their tensor-parallel degree, as in `attn_tp_size`.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from math import lcm

from ..errors import InputError, Problems, list_divisors, refusing_unreadable_files
from ..families.serving import SIZE_NAMES
from ..formats.yaml_file import read_yaml
from ..layouts.huggingface import HuggingFaceLayout
from ..layouts.serving import ServingLayout
from ..option_types import MOST_DEGREE, MOST_RANKS
from ..paths import AnyPath, expand_path
from .adapt import run_adapt
from .listener import Listener
from .options import AdaptOptions, RunOptions, SplitOptions
from .reports import AdaptReport


@dataclass(frozen=True)
class _RunnerSizes:
    """These are the sizes under `parallel_config` in a runner's YAML file."""

    attn_tp_size: int | None = None
    moe_tp_size: int | None = None
    embed_tp_size: int | None = None


@dataclass(frozen=True)
class _RunnerFile:
    """This is the only part of a runner's YAML file that matters here."""

    parallel_config: _RunnerSizes = field(default_factory=_RunnerSizes)


def run_split(options: SplitOptions, listener: Listener) -> AdaptReport:
    with refusing_unreadable_files():
        sizes = _choose_sizes(options)
    # The default is the smallest number of ranks that every size divides.
    world_size = options.world_size or lcm(*sizes.values())
    _check_world_size(world_size, sizes, options)
    ranks = _list_ranks_of_node(world_size, options)
    return run_adapt(
        _make_adapt_options(options),
        listener,
        source_layout=HuggingFaceLayout(),
        target_layout=ServingLayout(sizes, world_size, ranks, options.dtype),
    )


def _make_adapt_options(options: SplitOptions) -> AdaptOptions:
    run_options = {
        option.name: getattr(options, option.name) for option in dataclasses.fields(RunOptions)
    }
    return AdaptOptions(
        options.model_path,
        options.output_path,
        family=options.family,
        dtype=options.dtype,
        cast_all=options.cast_all,
        **run_options,
    )


def _read_runner_sizes(path: AnyPath | None) -> _RunnerSizes:
    if path is None:
        return _RunnerSizes()
    # `other_keys` lets the file have keys that `_RunnerFile` does not declare.
    return read_yaml(expand_path(path), _RunnerFile, other_keys=True).parallel_config


def _choose_sizes(options: SplitOptions) -> dict[str, int]:
    """Returns the sizes by their short names, such as "attn", from the flags or the YAML file."""
    source_path = options.origin_yaml_file_path
    target_path = options.new_yaml_file_path
    source_sizes = _read_runner_sizes(source_path)
    target_sizes = _read_runner_sizes(target_path)
    problems = Problems()
    sizes = {}
    for name in SIZE_NAMES:
        key = f"{name}_tp_size"
        source_size = getattr(source_sizes, key)
        if source_size not in (None, 1):
            problems.add(f"{source_path}: {key} is {source_size}, but the source must be whole")
        flag_size = getattr(options, key)
        file_size = getattr(target_sizes, key)
        with problems.gathering():
            sizes[name] = _choose_size(key, flag_size, file_size, target_path)
    problems.raise_any()
    return sizes


def _choose_size(
    key: str, flag_size: int | None, file_size: int | None, path: AnyPath | None
) -> int:
    """Returns the size that the flag or the YAML file gives. If both give one, they must agree."""
    if flag_size:
        if file_size not in (None, flag_size):
            raise InputError(f"--{key} is {flag_size}, but {path} says {file_size}")
        return flag_size
    if file_size is None:
        file = path or "a --new_yaml_file_path"
        raise InputError(
            f"{key} is not given\nPass --{key}, or put it under parallel_config in {file}."
        )
    if not 1 <= file_size <= MOST_DEGREE:
        raise InputError(
            f"{path}: {key} is {file_size}, and must be 1 or more, up to {MOST_DEGREE:,}"
        )
    return file_size


def _check_world_size(world_size: int, sizes: dict[str, int], options: SplitOptions) -> None:
    """Refuses a number of ranks that does not suit the sizes, or the nodes that share the work."""
    problems = Problems()
    if world_size > MOST_RANKS:
        problems.add(
            f"these sizes need {world_size:,} ranks, and at most {MOST_RANKS:,} are written"
        )
    for name, size in sizes.items():
        if world_size % size != 0:
            problems.add(
                f"--world_size {world_size} is no multiple of {name}_tp_size={size}\n"
                f"Choose a multiple of {lcm(*sizes.values())}."
            )
    if world_size % options.node_num != 0:
        problems.add(
            f"--node_num {options.node_num} does not divide --world_size {world_size}\n"
            f"Choose --node_num {list_divisors(world_size)}."
        )
    if options.node_rank >= options.node_num:
        problems.add(
            f"--node_rank is {options.node_rank}, but must be below --node_num {options.node_num}"
        )
    problems.raise_any()


def _list_ranks_of_node(world_size: int, options: SplitOptions) -> range:
    """Returns the ranks whose folders this node writes."""
    ranks_per_node = world_size // options.node_num
    first_rank = options.node_rank * ranks_per_node
    return range(first_rank, first_rank + ranks_per_node)
