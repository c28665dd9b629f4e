"""Rearranges the tensors that a library stores differently from the family's plain form.

A *family* describes an architecture, and its *build* for a library may list *rearrangements*. Each
lays some plain tensors side by side on their last axis, may reorder that axis, and cuts it into the
tensors that the library builds. Optimizer state follows the weights. No tensor may be split over
ranks. The *plain* form is the one that is the same for every library.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace

from ..conventions import fused, patterns
from ..conventions.combining import combine_parameters
from ..conventions.sizes import compute_size
from ..errors import PASS_THE_RIGHT_CONFIG, InputError, list_some
from ..families.family import LORA_LEAVES, Family
from ..families.schema import Rearrangement
from ..model.model import Model, Parameter
from ..model.tensor import Tensor, concatenate
from .editing import EditedParameter, edit_layers


def rearrange_for_library(model: Model, family: Family) -> Model:
    for rearrangement in family.build.rearranged:
        model = _Rearranger(rearrangement, model, is_undoing=False).rearrange_model()
    return model


def undo_rearrangements(model: Model, family: Family) -> Model:
    for rearrangement in reversed(family.build.rearranged):
        model = _Rearranger(rearrangement, model, is_undoing=True).rearrange_model()
    return model


class _Rearranger:
    """This applies one rearrangement to a model, in either direction."""

    def __init__(self, rearrangement: Rearrangement, model: Model, is_undoing: bool) -> None:
        self._rearrangement = rearrangement
        self._model = model
        self._is_undoing = is_undoing
        self._old_patterns = rearrangement.plain
        self._new_patterns = rearrangement.built or rearrangement.plain
        if is_undoing:
            self._old_patterns, self._new_patterns = self._new_patterns, self._old_patterns

    def rearrange_model(self) -> Model:
        return edit_layers(self._model, self._rearrange_layer)

    def _rearrange_layer(self, parameters: list[Parameter]) -> Iterator[EditedParameter]:
        parameters_by_key = {parameter.key: parameter for parameter in parameters}
        used_keys = set()
        for parameter in parameters:
            if parameter.key in used_keys:
                continue
            matches = (patterns.find_in_key(old, parameter.key) for old in self._old_patterns)
            match = next(filter(None, matches), None)
            if match is None:
                yield EditedParameter(parameter)
                continue
            old_keys = [patterns.replace_match(match, old) for old in self._old_patterns]
            new_keys = [patterns.replace_match(match, new) for new in self._new_patterns]
            _refuse_unfit_keys(old_keys, parameters_by_key)
            used_keys.update(old_keys)
            group = [parameters_by_key[key] for key in old_keys]
            whole = combine_parameters(parameter.key, group, partial(self._join, parameter.key))
            for number, key in enumerate(new_keys):
                part = whole.map_tensors(partial(self._cut, key, number))
                yield EditedParameter(replace(part, key=key, name=""))

    def _join(self, key: str, tensors: list[Tensor]) -> Tensor:
        """Lays the old tensors side by side, and puts the last axis in its new order."""
        has_axes = all(tensor.shape for tensor in tensors)
        kinds = {(tensor.dtype, tensor.shape[:-1]) for tensor in tensors}
        if has_axes and len(kinds) == 1:
            whole = concatenate(tensors, -1)
            pieces = fused.cut_by_widths(whole, -1, self._compute_widths(len(tensors), key), key)
            if [piece.shape for piece in pieces] == [tensor.shape for tensor in tensors]:
                return self._transpose_grid(whole, key)
        raise InputError(
            f"{key}: {list_some(map(str, tensors))} do not fit the sizes in the config\n"
            f"{PASS_THE_RIGHT_CONFIG}"
        )

    def _cut(self, key: str, number: int, whole: Tensor) -> Tensor:
        widths = self._compute_widths(len(self._new_patterns), key)
        return fused.cut_by_widths(whole, -1, widths, key)[number]

    def _compute_widths(self, tensor_count: int, key: str) -> list[int]:
        """Returns the relative widths of the tensors on one side of the rearrangement."""
        formulas = self._rearrangement.widths
        if len(formulas) != tensor_count:  # This side is one tensor, or its widths are equal.
            return [1] * tensor_count
        return [compute_size(formula, self._model.config, key) for formula in formulas]

    def _transpose_grid(self, whole: Tensor, key: str) -> Tensor:
        """Reorders the last axis from [groups, rows, columns] to [groups, columns, rows]."""
        if not self._rearrangement.grid:
            return whole
        config = self._model.config
        groups, rows, columns = (compute_size(n, config, key) for n in self._rearrangement.grid)
        if self._is_undoing:
            rows, columns = columns, rows
        cell_count = groups * rows * columns
        if whole.shape[-1] % cell_count != 0:
            raise InputError(
                f"{key}: {whole} cannot be parted into {cell_count} equal pieces\n"
                f"{PASS_THE_RIGHT_CONFIG}"
            )
        cells = whole.split(-1, cell_count)
        new_cells = []
        for start in range(0, cell_count, rows * columns):
            group = cells[start : start + rows * columns]
            for column in range(columns):
                new_cells += group[column::columns]
        return concatenate(new_cells, -1)


def _refuse_unfit_keys(keys: list[str], parameters_by_key: dict[str, Parameter]) -> None:
    """Refuses to rearrange these keys if they are a LoRA's, or if the layer lacks one of them."""
    if keys[0].endswith(LORA_LEAVES):
        raise InputError(
            f"{keys[0]}: a LoRA cannot follow its weight into another order\n"
            "Merge it into its model first, with --merge_lora."
        )
    missing_keys = [key for key in keys if key not in parameters_by_key]
    if missing_keys:
        raise InputError(f"cannot join {list_some(keys)}: there is no {list_some(missing_keys)}")
