"""Gives one stage's parameters to its mp and sharding ranks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from ..conventions.sharding import shares
from ..formats.output import OutputFile
from ..formats.paddle_file import NamedArray, state_dict_file
from ..model.checkpoint import WEIGHT, Checkpoint, Parameter, on_rank
from ..model.tensor import Array, FlatRange
from ..rules.stages import each_tensor_once
from .optimizer_file import optimizer_file

Keys = Sequence[tuple[str, Parameter]]


class StageWriter:
    def __init__(self, checkpoint: Checkpoint, keys: Keys) -> None:
        self.checkpoint, self.keys = checkpoint, keys
        self.degree = checkpoint.degrees.sharding
        self.tensors = each_tensor_once(keys)
        self.shares = shares([p for _, p in self.tensors], self.degree, checkpoint.sharding)
        self.held: list[list[tuple[list[str], Parameter, tuple[int, int] | None]]]
        self.held = [[] for _ in range(self.degree)]
        for (own_keys, parameter), share in zip(self.tensors, self.shares):
            for rank, flat_range in share.items() if parameter.is_trained else ():
                self.held[rank].append((own_keys, parameter, flat_range))

    def weights(self, path: str, mp: int, rank: int = 0, keys: Keys | None = None) -> OutputFile:
        def weight(parameter: Parameter) -> NamedArray:
            has_own = len(parameter.copies) == self.degree
            value = parameter.copies[rank] if has_own else parameter.state[WEIGHT]
            return NamedArray(parameter.name, on_rank(value, mp))

        return state_dict_file(
            path, {key: weight(p) for key, p in (self.keys if keys is None else keys)}
        )

    def optimizer(
        self, path: str, mp: int, rank: int, only: Iterable[str] | None = None
    ) -> OutputFile:
        """With `only`, the file is that of a further expert rank, and holds just these keys."""
        chosen = None if only is None else set(only)
        tensors = (
            (parameter.name, state_on_rank(parameter, mp, flat_range))
            for keys, parameter, flat_range in self.held[rank]
            if chosen is None or keys[0] in chosen
        )
        return optimizer_file(
            path,
            tensors,
            self.checkpoint.optimizer_extras if only is None else {},
            plain_masters=self.checkpoint.sharding.kind == "stage2" and self.degree > 1,
            always_masters=only is not None,
        )


def state_on_rank(
    parameter: Parameter, mp: int, flat_range: tuple[int, int] | None
) -> Mapping[str, Array]:
    state: dict[str, Array] = {}
    for role, value in parameter.state.items():
        tensor = on_rank(value, mp)
        is_sliced = flat_range and parameter.is_elementwise(role)
        state[role] = FlatRange(tensor, *flat_range) if flat_range and is_sliced else tensor
    return state


def degrees_advice(checkpoint: Checkpoint, spelling: Mapping[str, str]) -> str:
    degrees, sharding = checkpoint.degrees.as_dict(), checkpoint.sharding
    line = "Resume with " + ", ".join(f"{word}={degrees[name]}" for name, word in spelling.items())
    if checkpoint.degrees.sharding == 1 or not checkpoint.has_optimizer:
        return line + "."
    kinds = {
        "v1": "stage 1"
        + ", with FLAGS_sharding_sort_parameters=0" * (sharding.owners == "unsorted"),
        "v2": f"stage 1 with split_param and comm_buffer_size_MB={sharding.bucket_mb}",
    }
    return f"{line}; sharding is {kinds.get(sharding.kind, sharding.kind)}."


KEEP_BATCH = "Keep the global batch size: the trainer finds its place in the data from the step."
