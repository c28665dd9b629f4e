"""Gives one stage's parameters to its mp and sharding ranks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ...conventions.keys import Keys, each_tensor_once
from ...conventions.sharding import shares
from ...formats.manifest import MANIFEST
from ...formats.output import OutputFile
from ...formats.paddle_file import NamedArray, state_dict_file
from ...model.dtypes import TINY_FLOATS
from ...model.model import WEIGHT, Parameter, on_rank
from ...model.tensor import Array, FlatRange
from .layout import Writing
from .optimizer_file import optimizer_file


class StageWriter:
    def __init__(self, writing: Writing, keys: Keys) -> None:
        self.model, self.keys = writing.model, keys
        self.degree, self.dealing = writing.degrees.sharding, writing.job.dealing.value
        if any(parameter.first.dtype in TINY_FLOATS for _, parameter in keys):
            writing.notes.notice(
                f"a pickle holds float8 as int8: keep {MANIFEST} with it, which records the type"
            )
        self.tensors = each_tensor_once(keys)
        self.shares = shares([p for _, p in self.tensors], self.degree, self.dealing)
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
            self.model.optimizer_extras if only is None else {},
            plain_masters=self.dealing.kind == "stage2" and self.degree > 1,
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


def degrees_advice(writing: Writing, spelling: Mapping[str, str]) -> str:
    degrees, sharding = writing.degrees.as_dict(), writing.job.dealing.value
    named = (name for name in spelling if name != "ep" or degrees["ep"] > 1)
    verb = "Resume" if writing.model.has_optimizer else "Load it in a job"
    line = f"{verb} with " + ", ".join(f"{spelling[name]}={degrees[name]}" for name in named)
    if (
        writing.degrees.sharding == 1
        or writing.job.finds_state != "by name"
        or not writing.model.has_optimizer
    ):
        return line + "."
    kinds = {
        "v1": "stage 1"
        + ", with FLAGS_sharding_sort_parameters=0" * (sharding.owners == "unsorted"),
        "v2": f"stage 1 with split_param and comm_buffer_size_MB={sharding.bucket_mb}",
    }
    return f"{line}; sharding is {kinds.get(sharding.kind, sharding.kind)}."


KEEP_BATCH = "Keep the global batch size: the trainer finds its place in the data from the step."
