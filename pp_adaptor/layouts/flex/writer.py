"""Writes what each rank of the target job would save, and the metadata."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import chain, product
from math import ceil

from ...conventions import experts
from ...conventions.keys import Keys, each_tensor_once
from ...conventions.sharding import shares
from ...conventions.stacks import is_stacked
from ...formats.output import OutputFile
from ...formats.paddle_file import NamedArray, state_dict_file
from ...model.boxes import origin, with_item
from ...model.files import FlexFiles
from ...model.job import Job
from ...model.model import EMA, MASTER, WEIGHT, Parameter, get_rank_part
from ...model.sharding import Stage3
from ...model.tensor import FlatRange, Tensor
from ..common import trainer_files
from ..common.layout import WriteContext
from ..common.side_files import config_files, scheduler_file
from ..common.trainer_rules import warn_of_broken_rules
from . import extras
from .advice import is_for_a_trainer
from .dialect import Dialect
from .metadata import Shard, Whole, metadata_file

ElementRange = tuple[int, int]


@dataclass(frozen=True)
class _StateDictItem:
    """One entry of a rank's state dict."""

    role: str
    shard: Shard
    whole: Whole
    path: tuple[str, ...]
    named: NamedArray


def write(context: WriteContext) -> Iterator[OutputFile]:
    if is_for_a_trainer(context):
        warn_of_broken_rules(context)
    for folder, ranks in _state_dicts(context, Dialect.of(context.job)).items():
        yield from _folder_files(folder, ranks)
    yield from config_files(context, tp=context.degrees.mp)
    has_folders = bool(context.job.get_layout_files(FlexFiles).folders)
    is_trainers = has_folders and not context.is_same_layout
    yield from (
        trainer_files.progress_files(context) if is_trainers else scheduler_file(context.model)
    )
    yield from extras.ema_files(context)
    if any(name.startswith("saved_signal") for name in context.layout_side_files):
        yield from map(trainer_files.signal_file, range(context.degrees.world_size))
    yield from trainer_files.random_state_files(context)


def _state_dicts(context: WriteContext, dialect: Dialect) -> dict[str, list[list[_StateDictItem]]]:
    """For each folder, what each rank saves into it."""
    degrees = context.degrees
    folders: dict[str, list[list[_StateDictItem]]] = {}

    def ranks_of(folder: str) -> list[list[_StateDictItem]]:
        if folder not in folders:
            folders[folder] = [[] for _ in range(degrees.world_size)]
        return folders[folder]

    @cache
    def state_dict(stage: int, sharding: int, mp: int, ep: int) -> list[_StateDictItem]:
        return _Rank(context.job, dialect, flat_stacks, sharding, mp, ep).holds(keys[stage])

    for folder in dialect.folders if context.model.has_optimizer else ():
        ranks_of(folder)  # PaddleFormers saves all three, even if one is empty.
    keys = [context.list_stage_keys(stage) for stage in range(degrees.pp)]
    flat_stacks = _has_flat_stacks(context)
    axes = (degrees.dp, degrees.pp, degrees.sharding, degrees.mp)
    for rank, (dp, stage, sharding, mp) in enumerate(product(*map(range, axes))):
        place_in_stage = (dp * degrees.sharding + sharding) * degrees.mp + mp
        for held in state_dict(stage, sharding, mp, place_in_stage % degrees.ep):
            ranks_of(dialect.folder(held.role))[rank].append(held)
    return folders


def _has_flat_stacks(context: WriteContext) -> bool:
    """Only the stacks that the architecture itself has are saved with all three axes."""
    files = context.job.get_layout_files(FlexFiles)
    if files.has_flat_stacks is not None:
        return files.has_flat_stacks
    family, stacks = context.family, filter(is_stacked, context.model.full_keys())
    if family is None or family.library.stacking is None:
        return False
    return not any(map(family.match, stacks))


def _folder_files(folder: str, ranks: list[list[_StateDictItem]]) -> Iterator[OutputFile]:
    """As Paddle does, gives a shard that several ranks hold to the file with the fewest so far."""
    holders: dict[Shard, list[str]] = defaultdict(list)
    first: dict[Shard, _StateDictItem] = {}
    files: dict[str, dict[str, NamedArray]] = {f"{rank}_0.distcp": {} for rank in range(len(ranks))}
    for name, rank in zip(files, ranks):
        for held in rank:
            holders[held.shard].append(name)
            first.setdefault(held.shard, held)
    loads: Counter[str] = Counter()
    stored = []
    for shard, held in first.items():
        name = min(holders[shard], key=lambda name: (loads[name], name))
        loads[name] += 1
        files[name][shard.key] = held.named
        stored.append((shard, name))
    yield from (state_dict_file(folder + name, state) for name, state in files.items())
    tensors = {shard.key: held.whole for shard, held in first.items()}
    nesting = {shard.key: held.path for shard, held in first.items()}
    yield metadata_file(f"{folder}0.metadata", tensors, stored, nesting)


@dataclass(frozen=True)
class _Rank:
    job: Job
    dialect: Dialect
    has_flat_stacks: bool
    sharding: int
    mp: int
    ep: int

    def holds(self, keys: Keys) -> list[_StateDictItem]:
        """Its weights, then its optimizer state slot by slot, then its master weights."""
        homes = self._expert_homes(keys)
        keys = [(key, p) for key, p in keys if homes.get(key, self.ep) == self.ep]
        weights = (self._held(key, p, role, None) for key, p in keys for role in self._unsharded(p))
        state = (
            self._held(key, parameter, role, flat_range)
            for key, parameter, flat_range in self._optimized(keys, homes)
            for role in parameter.state.keys() - {WEIGHT, *self._unsharded(parameter)}
        )
        return sorted(filter(None, chain(weights, state)), key=lambda held: _order(held.role))

    def _unsharded(self, parameter: Parameter) -> list[str]:
        """The EMA state is held as the tensor is that it averages."""
        roles = (
            [WEIGHT, EMA]
            if MASTER not in parameter.state
            else [WEIGHT] * (not self.dialect.omits_weights)
        )
        return [role for role in roles if role in parameter.state]

    def _expert_homes(self, keys: Keys) -> dict[str, int]:
        degree = self.job.ep.value
        if degree == 1 or self.job.experts.value == "replicated":
            return {}
        places = experts.expert_ranks([key for key, _ in keys], degree)
        stacks = {key: p.shape[0] for key, p in keys if is_stacked(key) and p.shape}
        for key, count in stacks.items():
            if count % degree:
                raise experts.indivisible(degree, count, key, stacks.values())
        return {key: rank for key, (rank, _) in places.items()} | dict.fromkeys(stacks, self.ep)

    def _optimized(
        self, keys: Keys, homes: Mapping[str, int]
    ) -> Iterator[tuple[str, Parameter, ElementRange | None]]:
        """The parameters of whose optimizer state it has all, or a flat range."""
        sharding, tensors = self.job.sharding_plan.value, each_tensor_once(keys)
        dealt = shares([p for _, p in tensors], self.job.sharding.value, sharding)
        for (own_keys, parameter), share in zip(tensors, dealt):
            key, size = min(own_keys), parameter.main_tensor.size
            # An expert lives on only some sharding ranks, so each of those keeps all its state.
            if key in homes or isinstance(sharding, Stage3):
                yield key, parameter, None
            elif self.sharding in share:
                padded = share[self.sharding]
                if padded is None:
                    yield key, parameter, None
                elif padded[0] < size:
                    yield key, parameter, (padded[0], min(padded[1], size))

    def _held(
        self, key: str, parameter: Parameter, role: str, flat_range: ElementRange | None
    ) -> _StateDictItem | None:
        value = parameter.state[role]
        tensor = get_rank_part(value, self.mp)
        is_stack = is_stacked(key) and parameter.is_elementwise(role)
        if is_stack and self.has_flat_stacks and len(tensor.shape) == 3 and "lora" not in key:
            tensor = tensor.reshape((tensor.shape[0] * tensor.shape[1], tensor.shape[2]))
        corner, shape = origin(len(tensor.shape)), tensor.shape
        if not parameter.is_elementwise(role):
            flat_range = None
        elif is_stack and self.job.ep.value > 1 and self.job.experts.value != "replicated":
            tensor = tensor.split(0, self.job.ep.value)[self.ep]
            corner = with_item(corner, 0, self.ep * tensor.shape[0])
        else:
            axis = parameter.axis if len(value) > 1 else None
            if axis is not None:
                corner = with_item(corner, axis, self.mp * shape[axis])
                shape = with_item(shape, axis, len(value) * shape[axis])
            if (free := self._stage3_axis(tensor, axis)) is not None:
                rows = ceil(shape[free] / self.job.sharding.value)
                start = self.sharding * rows
                if start >= shape[free]:
                    return None
                tensor = tensor.slice(free, start, min(start + rows, shape[free]))
                corner = with_item(corner, free, start)
        path = self.dialect.path(key, parameter, role)
        array = FlatRange(tensor, *flat_range) if flat_range else tensor
        return _StateDictItem(
            role,
            Shard(".".join(path), corner, tensor.shape, flat_range),
            Whole(tensor.dtype, shape),
            path,
            NamedArray(self.dialect.name(parameter, role), array),
        )

    def _stage3_axis(self, tensor: Tensor, mp_axis: int | None) -> int | None:
        """Stage 3 cuts the first axis that mp has left whole."""
        if not isinstance(self.job.sharding_plan.value, Stage3) or not tensor.size:
            return None
        return next((axis for axis in range(len(tensor.shape)) if axis != mp_axis), None)


def _order(role: str) -> tuple[bool, bool, bool, str]:
    return role != WEIGHT, role == MASTER, "pow_acc" in role, role
