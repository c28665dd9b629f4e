"""This module lays out a flex target: what each rank of the job would save, and the metadata.

Flex is Paddle's distributed checkpoint format. A shard is a rank's part of a tensor. Several ranks
may hold the same shard, but only one saves it. A job's dialect is its choice of keys and folders:
a Trainer saves weights, optimizer slots and master weights in a folder each.

To lay out a file is to describe its bytes without writing them. An item is a shard with its
metadata. A stack is one tensor with the matrices of all of a layer's experts.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import product

from ...conventions.stacks import is_stacked
from ...formats.output import OutputFile
from ...formats.paddle_file import NamedArray, lay_out_state_dict_file
from ...model.files import FlexFiles
from ..common import trainer_files
from ..common.layout import WriteContext
from ..common.side_files import lay_out_config_files, lay_out_scheduler_file
from ..common.trainer_rules import warn_of_broken_rules
from .advice import is_for_a_trainer
from .dialect import choose_dialect
from .ema import lay_out_ema_side_files
from .metadata import Shard, lay_out_metadata_file
from .rank_state import StateDictItem, TargetRank, divide_stage

ItemsByRank = list[list[StateDictItem]]
"""These are the shards that each rank of the job holds for one folder."""


def lay_out_files(context: WriteContext) -> Iterator[OutputFile]:
    """Yields every file of the target."""
    if is_for_a_trainer(context):
        warn_of_broken_rules(context)  # The Trainer refuses to start with some parallel degrees.
    for folder, items_by_rank in _collect_items_by_folder(context).items():
        yield from _lay_out_folder(folder, items_by_rank)

    yield from lay_out_config_files(context, tp=context.degrees.mp)
    has_trainer_folders = bool(context.job.get_layout_files(FlexFiles).folders)
    if has_trainer_folders and not context.is_same_layout:
        # A Trainer needs "progress files": the LR scheduler and the step count. If the source is
        # flex too, only the scheduler is written, and any trainer state it has is copied.
        yield from trainer_files.lay_out_progress_files(context)
    else:
        yield from lay_out_scheduler_file(context.model)
    yield from lay_out_ema_side_files(context)
    # A Trainer's ranks each mark a finished save with a signal file. The target follows the source.
    if any(name.startswith("saved_signal") for name in context.layout_specific_files):
        for rank in range(context.degrees.world_size):
            yield trainer_files.lay_out_signal_file(rank)
    yield from trainer_files.lay_out_random_state(context)


def _collect_items_by_folder(context: WriteContext) -> dict[str, ItemsByRank]:
    """Returns, for each folder, what each rank would save into it."""
    degrees = context.degrees
    dialect = choose_dialect(context.job)
    stages = [
        divide_stage(context.list_stage_keys(stage), context.job) for stage in range(degrees.pp)
    ]
    has_flat_stacks = _has_flat_stacks(context)

    @cache  # Data-parallel ranks repeat each other.
    def list_items(stage: int, sharding: int, mp: int, ep: int) -> list[StateDictItem]:
        rank = TargetRank(context.job, dialect, has_flat_stacks, sharding, mp, ep)
        return rank.list_items(stages[stage])

    def make_empty_folder() -> ItemsByRank:
        return [[] for _ in range(degrees.world_size)]

    folders: dict[str, ItemsByRank] = defaultdict(make_empty_folder)
    if context.model.has_optimizer:  # PaddleFormers then saves all its folders, even an empty one.
        for folder in dialect.folders:
            folders[folder] = make_empty_folder()
    positions = product(
        range(degrees.dp), range(degrees.pp), range(degrees.sharding), range(degrees.mp)
    )
    for rank, (dp, stage, sharding, mp) in enumerate(positions):
        rank_in_stage = (dp * degrees.sharding + sharding) * degrees.mp + mp
        for item in list_items(stage, sharding, mp, rank_in_stage % degrees.ep):
            folders[dialect.choose_folder(item.role)][rank].append(item)
    return folders


def _has_flat_stacks(context: WriteContext) -> bool:
    """Returns whether the job saves a stack of experts with its first two axes merged.

    A library, such as PaddleFormers, flattens the stacks that it makes of separate experts. A stack
    that is native to the architecture keeps all three axes. The family, our description of the
    architecture, lists only native stacks, so a stack that it does not match is the library's.
    """
    files = context.job.get_layout_files(FlexFiles)
    if files.has_flat_stacks is not None:  # It is already known from a checkpoint.
        return files.has_flat_stacks
    family = context.family
    # `stacking` is None if the library never stacks separate experts.
    if family is None or family.library.stacking is None:
        return False
    return not any(family.match(key) for key in context.model.full_keys() if is_stacked(key))


def _lay_out_folder(folder: str, items_by_rank: ItemsByRank) -> Iterator[OutputFile]:
    """Yields a data file for each rank, and then the metadata."""
    file_names = [f"{rank}_0.distcp" for rank in range(len(items_by_rank))]
    items: dict[Shard, StateDictItem] = {}
    candidate_files: dict[Shard, list[str]] = defaultdict(list)
    for file_name, rank_items in zip(file_names, items_by_rank):
        for item in rank_items:
            items.setdefault(item.shard, item)
            candidate_files[item.shard].append(file_name)
    files_by_shard = _choose_files(candidate_files)

    state_dicts: dict[str, dict[str, NamedArray]] = {name: {} for name in file_names}
    for shard, file_name in files_by_shard.items():
        state_dicts[file_name][shard.key] = items[shard].named_array
    for file_name, state_dict in state_dicts.items():
        yield lay_out_state_dict_file(folder + file_name, state_dict)

    tensors = {shard.key: item.global_tensor for shard, item in items.items()}
    nested_keys = {shard.key: item.nested_keys for shard, item in items.items()}
    yield lay_out_metadata_file(f"{folder}0.metadata", tensors, files_by_shard.items(), nested_keys)


def _choose_files(candidate_files: dict[Shard, list[str]]) -> dict[Shard, str]:
    """Gives each shard to the candidate file that has the fewest so far, as Paddle does."""
    shard_counts: Counter[str] = Counter()
    files_by_shard = {}
    for shard, file_names in candidate_files.items():
        _, file_name = min([(shard_counts[name], name) for name in file_names])
        shard_counts[file_name] += 1
        files_by_shard[shard] = file_name
    return files_by_shard
