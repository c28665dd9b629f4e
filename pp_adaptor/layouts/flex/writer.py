"""Writes what each rank of the target job would save, and the metadata."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import prod

from ...errors import InputError
from ...formats.output import OutputFile
from ...formats.paddle_file import NamedArray, state_dict_file
from ...model.boxes import origin, with_item
from ...model.checkpoint import MASTER, WEIGHT, Checkpoint, Parameter, on_rank
from ...model.tensor import Array, FlatRange
from ...rules import experts
from ...rules.sharding import shares
from ...rules.stages import each_tensor_once, stage_keys
from .. import trainer_files
from ..layout import Writing
from ..rank_writer import KEEP_BATCH
from ..side_files import config_files, scheduler_file
from .dialect import MODEL_FOLDER, Dialect
from .metadata import Shard, Whole, metadata_file


@dataclass(frozen=True)
class _Held:
    """One entry of a rank's state dict."""

    shard: Shard
    whole: Whole
    path: tuple[str, ...]
    named: NamedArray


def write(target: Checkpoint, writing: Writing) -> Iterator[OutputFile]:
    dialect, degrees = Dialect.of(target), target.degrees
    if dialect.by_name and degrees.pp > 1:
        raise InputError("a stage 3 job has no pipeline\nPass --dst_sharding_kind v1 or v2.")
    folders: dict[str, list[list[_Held]]] = defaultdict(
        lambda: [[] for _ in range(target.degrees.world_size)]
    )
    keys = [stage_keys(target, stage) for stage in range(degrees.pp)]
    alike: dict[tuple[int, ...], list[tuple[str, _Held]]] = {}
    places = product(
        range(degrees.dp), range(degrees.pp), range(degrees.sharding), range(degrees.mp)
    )
    for rank, (dp, stage, sharding, mp) in enumerate(places):
        ep = ((dp * degrees.sharding + sharding) * degrees.mp + mp) % degrees.ep
        if (place := (stage, sharding, mp, ep)) not in alike:
            alike[place] = list(_Rank(target, dialect, sharding, mp, ep).holds(keys[stage]))
        for folder, held in alike[place]:
            folders[folder][rank].append(held)
    kept = target.dialect.get("folders", "").split() if target.has_optimizer else [MODEL_FOLDER]
    for folder in sorted({*folders, *kept}) if dialect.has_folders else [""]:
        yield from _folder_files(folder, folders[folder])
    if "config" in writing.source.dialect:
        yield from config_files(target, tp=degrees.mp)
    yield from scheduler_file(target)
    if any(name.startswith("saved_signal") for name in writing.own_files):
        yield from map(trainer_files.signal_file, range(target.degrees.world_size))
    yield from trainer_files.random_state_files(target, writing)


def _folder_files(folder: str, ranks: list[list[_Held]]) -> Iterator[OutputFile]:
    """As Paddle does, gives a shard that several ranks hold to the file with the fewest so far."""
    holders: dict[Shard, list[str]] = defaultdict(list)
    first: dict[Shard, _Held] = {}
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
    target: Checkpoint
    dialect: Dialect
    sharding: int
    mp: int
    ep: int

    def holds(self, keys: list[tuple[str, Parameter]]) -> Iterator[tuple[str, _Held]]:
        """Its weights, then its optimizer state slot by slot, each with its folder."""
        degrees, sharding = self.target.degrees, self.target.sharding
        is_spread = degrees.ep > 1 and self.target.experts != "replicated"
        homes = experts.expert_ranks([key for key, _ in keys], degrees.ep) if is_spread else {}
        keys = [(key, p) for key, p in keys if key not in homes or homes[key][0] == self.ep]
        by_role: dict[str, list[_Held | None]] = defaultdict(list)
        by_role[WEIGHT] = [self._held(key, p, WEIGHT, None) for key, p in keys if WEIGHT in p.state]
        tensors = each_tensor_once(keys)
        dealt = shares([p for _, p in tensors], degrees.sharding, sharding)
        for (own_keys, parameter), share in zip(tensors, dealt):
            # An expert lives on only some sharding ranks, so each of those keeps all its state.
            is_own = own_keys[0] in homes or sharding.kind == "stage3"
            if is_own or self.sharding in share:
                flat_range = None if is_own else share[self.sharding]
                if not flat_range or flat_range[0] < parameter.first.size:
                    for role in parameter.state.keys() - {WEIGHT}:
                        by_role[role].append(self._held(min(own_keys), parameter, role, flat_range))
        for role in sorted(by_role, key=lambda r: (r != WEIGHT, r == MASTER, "pow_acc" in r, r)):
            yield from ((self.dialect.folder(role), held) for held in by_role[role] if held)

    def _held(
        self, key: str, parameter: Parameter, role: str, flat_range: tuple[int, int] | None
    ) -> _Held | None:
        value = parameter.state[role]
        tensor, is_elementwise = on_rank(value, self.mp), parameter.is_elementwise(role)
        corner, shape = origin(len(tensor.shape)), tensor.shape
        axis = parameter.axis if len(value) > 1 and is_elementwise else None
        if axis is not None:
            corner = with_item(corner, axis, self.mp * shape[axis])
            shape = with_item(shape, axis, len(value) * shape[axis])
        free = next((a for a in range(len(shape)) if a != axis), None)
        if (
            self.target.sharding.kind == "stage3"
            and is_elementwise
            and free is not None
            and tensor.size
        ):
            rows = -(-shape[free] // self.target.degrees.sharding)
            start = self.sharding * rows
            if start >= shape[free]:
                return None
            tensor = tensor.slice(free, start, min(start + rows, shape[free]))
            corner = with_item(corner, free, start)
        array: Array = tensor
        flat_range = flat_range if is_elementwise else None
        if flat_range:
            flat_range = flat_range[0], min(flat_range[1], prod(tensor.shape))
            array = FlatRange(tensor, *flat_range)
        path = self.dialect.path(key, parameter, role)
        shard = Shard(".".join(path), corner, tensor.shape, flat_range)
        named = NamedArray(self.dialect.name(parameter, role), array)
        return _Held(shard, Whole(tensor.dtype, shape), path, named)


def advise(target: Checkpoint, writing: Writing) -> list[str]:
    lines = [
        f"Load with paddle.distributed.load_state_dict of Paddle 3.3, on {target.degrees.world_size} "
        f"rank(s) with {target.degrees}."
    ]
    return [*lines, KEEP_BATCH] if target.has_optimizer else lines
