"""Puts one stage together from the files of its mp and sharding ranks."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from msgspec.structs import replace

from ...conventions import sharding
from ...conventions.names import is_buffer, is_temporary
from ...errors import some
from ...evidence.owners import StageState, infer_source_plan
from ...formats.paddle_file import Named, read_state_dict
from ...formats.pickle_objects import Scalar
from ...formats.pickle_reader import parse_pickle
from ...model.facts import OR_MODEL
from ...model.job import Job
from ...model.model import MASTER, WEIGHT, Model, Optimizer, Parameter, Value
from ...model.sharding import ShardingKind
from ...model.tensor import Tensor, concatenate
from .optimizer_file import OptimizerState, parse_optimizer
from .source import Source


@dataclass(frozen=True)
class SavedRank:
    path: Path
    weights: dict[str, Named]
    optimizer: str | None
    """The name of its optimizer file, if the checkpoint has any."""
    is_sound: bool = True
    """False if its weights could not be read. That has been reported."""
    others: frozenset[str] = frozenset()
    """The tensor names in its optimizer file that are read with another group of ranks."""


Grid = list[list[SavedRank]]
"""By mp rank, then by sharding rank."""


class RankReader:
    def __init__(self, source: Source, sharding_degree: int) -> None:
        self.source, self.degree = source, sharding_degree
        self.stage_states: list[StageState] = []
        self.stateless: list[Path] = []
        self.extras: tuple[Path, dict[str, bytes]] | None = None
        self.has_slices = self.has_plain_masters = self.is_flat = False

    def stage(
        self, grid: Sequence[Sequence[SavedRank]], *, experts_only: bool = False
    ) -> list[Parameter]:
        """`grid` is by mp rank, then by sharding rank. Parameters keep their full keys."""
        first = grid[0][0]
        states = [[self._optimizer(rank, experts_only) for rank in row] for row in grid]
        if not self._can_be_joined(list(chain(*grid)), list(chain(*states))):
            return []
        holders = [_holders(row) for row in states]
        self.is_flat |= self.degree > 1 and _has_flat_state(first, holders[0])
        parameters = [self._parameter(key, grid, holders) for key in first.weights]
        self._check_slots(parameters, first)
        if not experts_only:
            self._note_holdings(first, parameters, holders[0])
        return parameters

    def _can_be_joined(self, ranks: list[SavedRank], states: list[OptimizerState | None]) -> bool:
        if any(not r.is_sound or (r.optimizer and not state) for r, state in zip(ranks, states)):
            return False
        agreements = [self._agrees(rank, ranks[0]) for rank in ranks]  # Each reports its fault.
        return all(agreements)

    def _note_holdings(
        self, first: SavedRank, parameters: list[Parameter], holders: dict[str, _Held]
    ) -> None:
        lengths = {
            name: {rank: _largest(state.tensors[name]).size for rank, state in held.items()}
            for name, held in holders.items()
        }
        if first.optimizer and not lengths and not all(map(is_buffer, parameters)):
            self.stateless.append(self.source.locate(first.optimizer))
        self.stage_states.append(StageState(str(first.path), parameters, lengths))

    def finish(self, model: Model, job: Job) -> tuple[Model, Job]:
        """Raises what was found wrong, and tells how the checkpoint is sharded."""
        self.source.stage_states = self.stage_states
        is_explained = self.source.hints.frozen or self.source.has_live_model
        if any(stage.lengths for stage in self.stage_states) and not is_explained:
            for path in self.stateless:
                self.source.add_mismatch(
                    f"{path}: it has no state for any parameter, though other stages have\n"
                    "If the whole stage is frozen, name its entries or keys, as in --frozen 3,4. "
                    + OR_MODEL
                )
        self.source.problems.raise_any()
        shown: ShardingKind | None
        shown = "stage2" if self.has_plain_masters else "v2" if self.is_flat else None
        kind = "stage3" if self.has_slices else shown
        plan = infer_source_plan(self.stage_states, self.degree, kind, self.source.hints)
        if self.extras is not None:
            model = replace(model, optimizer=Optimizer(extras=self.extras[1]))
        return model, replace(job, sharding_plan=plan)

    def _agrees(self, rank: SavedRank, first: SavedRank) -> bool:
        if rank.weights is first.weights:
            return True
        if odd := rank.weights.keys() ^ first.weights.keys():
            self.source.add_mismatch(
                f"{rank.path} and {first.path} differ in keys: {some(sorted(odd))}"
            )
            return False
        for key, theirs in first.weights.items():
            own = rank.weights[key]
            same_name = own.name == theirs.name or is_temporary(theirs.name)
            mine, other = own.tensor, theirs.tensor
            if not same_name or (mine.dtype, mine.shape) != (other.dtype, other.shape):
                self.source.add_mismatch(
                    f"{rank.path}: {key} is {own.name} {mine}, "
                    f"but in {first.path} it is {theirs.name} {other}"
                )
                return False
        return True

    def _optimizer(self, rank: SavedRank, experts_only: bool) -> OptimizerState | None:
        if rank.optimizer is None:
            return None
        if not rank.is_sound:
            self.source.read(rank.optimizer, read_state_dict)  # for the problems of its own
            return None
        names = {weight.name for weight in rank.weights.values()} | rank.others
        state = self.source.read(
            rank.optimizer,
            lambda path: parse_optimizer(path, read_state_dict(path), names),
            tensors=True,
        )
        if state is None:
            return None
        for name in rank.others:
            state.tensors.pop(name, None)
        self.has_slices |= state.has_slices
        self.has_plain_masters |= state.has_plain_masters
        if not experts_only:
            self.extras = first, extras = self.extras or (state.path, state.extras)
            for key in sorted(extras.keys() | state.extras.keys()):
                if extras.get(key) != state.extras.get(key):
                    self.source.add_mismatch(
                        f"{state.path}: its {key} is {_described(state.extras.get(key))}, "
                        f"but that of {first} is {_described(extras.get(key))}\n"
                        "The ranks were not saved at the same step."
                    )
        return state

    def _parameter(
        self, key: str, grid: Sequence[Sequence[SavedRank]], holders: list[dict[str, _Held]]
    ) -> Parameter:
        name = grid[0][0].weights[key].name
        bare = Parameter(key, name, {WEIGHT: (grid[0][0].weights[key].tensor,)})
        held = [of_rank.get(name, {}) for of_rank in holders]
        # Only the owner's weight is sure to be current: it is broadcast after the step.
        owner = next(iter(held[0])) if len(held[0]) == 1 else 0
        states = [self._state(bare, of_rank) for of_rank in held]
        for row, own in zip(grid, states):
            if own.keys() != states[0].keys():
                odd = some(sorted(own.keys() ^ states[0].keys()))
                self.source.add_mismatch(f"{row[0].path}: only some mp ranks have {odd} for {key}")
                return bare

        def weights(rank: int) -> Value:
            return tuple(row[rank].weights[key].tensor for row in grid)

        state = {WEIGHT: weights(owner)} | {r: tuple(s[r] for s in states) for r in states[0]}
        has_copies = self.degree > 1 and grid[0][0].weights is not grid[0][1].weights
        if has_copies and not held[0]:
            return Parameter(key, name, state, copies=tuple(map(weights, range(self.degree))))
        for row in grid if has_copies and self.source.wants_duplicates else ():
            for rank in row:
                used, other = row[owner].weights[key].tensor, rank.weights[key].tensor
                self.source.add_duplicate(f"{key} in {rank.path}", used, other)
        return Parameter(key, name, state)

    def _state(self, bare: Parameter, held: _Held) -> dict[str, Tensor]:
        """One mp rank's optimizer state of a parameter, whole."""
        parts: dict[str, list[Tensor]] = defaultdict(list)
        for state in held.values():
            for role, tensor in state.tensors[bare.name].items():
                parts[role].append(tensor)
        path = next(iter(held.values())).path if held else None
        if odd := [role for role, tensors in parts.items() if len(tensors) != len(held)]:
            self.source.add_mismatch(
                f"{path}: only some ranks that hold {bare.key} have {some(odd)}"
            )
        return {role: self._whole(bare, role, tensors, path) for role, tensors in parts.items()}

    def _whole(self, bare: Parameter, role: str, parts: list[Tensor], path: Path | None) -> Tensor:
        weight, first = bare.main_tensor, parts[0]
        is_sliced = all(len(part.shape) == 1 and part.dtype == first.dtype for part in parts)
        if self.is_flat and is_sliced and "pow_acc" not in role:
            rule = sharding.stage3_length if self.has_slices else sharding.bucket_length
            is_padded = sum(part.size for part in parts) == rule(bare, self.degree)
            # Stage 3 leaves small parameters whole, and their copies can add up by chance.
            if is_padded and (first.shape != weight.shape or not self.has_slices):
                return concatenate(parts, 0).resize(0, weight.size).reshape(weight.shape)
        is_scalar = first.size == 1 and role != MASTER and not role.startswith(("moment", "velo"))
        for part in parts:
            if part.shape != weight.shape and not (is_scalar and part.size == 1):
                found = " + ".join(map(str, parts))
                self.source.add_mismatch(
                    f"{path}: {role} of {bare.name} ({bare.key}) is {found}, "
                    f"but the weight is {weight}"
                )
            self.source.add_duplicate(f"{role} of {bare.key} on another sharding rank", first, part)
        return first

    def _check_slots(self, parameters: list[Parameter], rank: SavedRank) -> None:
        """The trainer restarts a missing slot from zero, and need not say so."""
        kinds = Counter(frozenset(p.slots) for p in parameters)
        fullest = max(kinds, key=len, default=frozenset())
        for parameter in parameters:
            if parameter.is_trained and (slots := parameter.slots) < fullest:
                self.source.add_mismatch(
                    f"{self.source.locate(rank.optimizer or '')}: {parameter.name} "
                    f"({parameter.key}) lacks {some(sorted(fullest - slots))}"
                )


_Held = dict[int, OptimizerState]


def _holders(row: Sequence[OptimizerState | None]) -> dict[str, _Held]:
    """For each tensor name, the sharding ranks that have state for it."""
    holders: dict[str, _Held] = defaultdict(dict)
    for rank, state in enumerate(row):
        if state:
            for name in state.tensors:
                holders[name][rank] = state
    return holders


def _has_flat_state(rank: SavedRank, holders: dict[str, _Held]) -> bool:
    return any(
        len(shape := _largest(state.tensors[weight.name]).shape) == 1
        and shape != weight.tensor.shape
        for weight in rank.weights.values()
        for state in holders.get(weight.name, {}).values()
    )


def _largest(state: dict[str, Tensor]) -> Tensor:
    return max(state.values(), key=lambda tensor: tensor.size)


def _described(pickled: bytes | None) -> str:
    value = parse_pickle(pickled) if pickled else "missing"
    if isinstance(value, dict):
        value = {k: v.value if isinstance(v, Scalar) else v for k, v in value.items()}
    return str(value)[:120]
