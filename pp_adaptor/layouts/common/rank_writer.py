"""Gives one stage's parameters to its mp and sharding ranks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ...conventions.keys import Keys, each_tensor_once
from ...conventions.sharding import shares
from ...formats.manifest import MANIFEST
from ...formats.output import OutputFile
from ...formats.paddle_file import NamedArray, state_dict_file
from ...model.dtypes import TINY_FLOATS
from ...model.model import WEIGHT, Parameter, get_rank_part
from ...model.sharding import Stage2
from ...model.tensor import Array, FlatRange
from .layout import WriteContext
from .optimizer_file import optimizer_file


class StageWriter:
    def __init__(self, context: WriteContext, keys: Keys) -> None:
        self.model, self.keys = context.model, keys
        self.degree, self.sharding_plan = context.degrees.sharding, context.job.sharding_plan.value
        if any(parameter.main_tensor.dtype in TINY_FLOATS for _, parameter in keys):
            context.notes.add_notice(
                f"a pickle holds float8 as int8: keep {MANIFEST} with it, which records the type"
            )
        self.tensors = each_tensor_once(keys)
        self.shares = shares([p for _, p in self.tensors], self.degree, self.sharding_plan)
        self.held: list[list[tuple[list[str], Parameter, tuple[int, int] | None]]]
        self.held = [[] for _ in range(self.degree)]
        for (own_keys, parameter), share in zip(self.tensors, self.shares):
            for rank, flat_range in share.items() if parameter.is_trained else ():
                self.held[rank].append((own_keys, parameter, flat_range))

    def weights(self, path: str, mp: int, rank: int = 0, keys: Keys | None = None) -> OutputFile:
        def weight(parameter: Parameter) -> NamedArray:
            has_own = len(parameter.copies) == self.degree
            value = parameter.copies[rank] if has_own else parameter.state[WEIGHT]
            return NamedArray(parameter.name, get_rank_part(value, mp))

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
        extras = self.model.optimizer.extras if self.model.optimizer and only is None else {}
        return optimizer_file(
            path,
            tensors,
            extras,
            plain_masters=isinstance(self.sharding_plan, Stage2) and self.degree > 1,
            always_masters=only is not None,
        )


def state_on_rank(
    parameter: Parameter, mp: int, flat_range: tuple[int, int] | None
) -> Mapping[str, Array]:
    state: dict[str, Array] = {}
    for role, value in parameter.state.items():
        tensor = get_rank_part(value, mp)
        is_sliced = flat_range and parameter.is_elementwise(role)
        state[role] = FlatRange(tensor, *flat_range) if flat_range and is_sliced else tensor
    return state
