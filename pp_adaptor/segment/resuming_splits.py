"""Chooses the splits for `resume`, which has the job's model but cannot run it at another degree.

A *split* says how tensor parallelism (mp) divides one tensor. The running model is the *example*.
Its shapes show each split's axis, but not the order within a *fused* weight, which holds several
matrices side by side. So where no family says otherwise, a weight is assumed not to be fused, and
is refused if its width suggests that it is.

A Linear's weight is [inputs, outputs]. mp splits a *column* layer's outputs, which then become the
inputs of a *row* layer.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from msgspec.structs import replace

from ..errors import InputError, list_some
from ..families.catalog import load_job_family
from ..families.family import LORA_LEAVES
from ..families.splits import Splits
from ..model.model import Layer, Model, Parameter
from ..model.splitting import TensorSplit
from .example import Example
from .found_splits import FoundSplits, SplitModels, choose_splits
from .pairing import pair_with_example
from .work import Checkpoint

_CANNOT_RUN = "a running job cannot try its model at another degree"


class _SplitMatrix(NamedTuple):
    key: str
    is_column: bool
    length: int
    """This is the length of the split axis on one rank."""
    is_assumed: bool


def choose_splits_for_resuming(source: Checkpoint, example: Example) -> SplitModels:
    models = choose_splits(source, example, FoundSplits(failure=_CANNOT_RUN))
    mp = example.job.mp.value
    # Files that record the axes can be joined for mp=1 without a family, with only a warning.
    is_plain_join = mp == 1 and source.job.files.has_whole_tensors
    if source.job.mp.value != mp and not is_plain_join:
        _refuse_weights_that_look_fused(models.source)
    source_model = _set_aside_other_stages(models.source, example)
    return SplitModels(source._replace(model=source_model), models.example)


def _refuse_weights_that_look_fused(source: Checkpoint) -> None:
    splits = Splits(source.model, load_job_family(source.model, source.job))
    keys = []
    for layer in source.model.layers:
        for matrices in _group_matrices_by_parent(layer, splits):
            keys += [m.key for m in matrices if m.is_assumed and _looks_fused(m, matrices)]
    if keys:
        raise InputError(
            f"mp changes, and no family says how it splits {list_some(keys)}, whose widths "
            "suggest that they are fused\n"
            "`pp-adapt family CHECKPOINT --model FILE.py:FUNCTION` finds their order by running "
            "the model. Pass the file that it prints as `family`."
        )


def _group_matrices_by_parent(layer: Layer, splits: Splits) -> list[list[_SplitMatrix]]:
    """Groups a layer's split matrices by their parent: `mlp` for `mlp.up.weight`."""
    groups = defaultdict(list)
    for parameter in layer.parameters:
        key = layer.prefix + parameter.key
        split = parameter.split or splits.describe_family_split(key, parameter)
        if split is None or split.axis is None or len(parameter.shape) != 2:
            continue
        *path, leaf = parameter.key.split(".")
        is_in_sublayer = leaf == "weight" or leaf in LORA_LEAVES
        parent = tuple(path[:-1] if is_in_sublayer else path)
        length = parameter.shape[split.axis]
        groups[parent].append(_SplitMatrix(key, split.axis == 1, length, split.basis == "assumed"))
    return list(groups.values())


def _looks_fused(matrix: _SplitMatrix, siblings: list[_SplitMatrix]) -> bool:
    """Tells whether a matrix's split axis has a length that an unfused layer would not have."""
    row_lengths = [other.length for other in siblings if not other.is_column]
    column_lengths = [other.length for other in siblings if other.is_column]
    if not row_lengths or not column_lengths:  # It is a word table or an output layer.
        return False
    if not matrix.is_column:  # A fused row layer takes several layers' outputs side by side.
        return matrix.length > max(column_lengths)
    if matrix.length in row_lengths:
        return False
    # With grouped queries, k and v are narrower than the row layer, and as wide as each other.
    has_twin = column_lengths.count(matrix.length) > 1
    return not (has_twin and any(length % matrix.length == 0 for length in row_lengths))


def _set_aside_other_stages(source: Checkpoint, example: Example) -> Model:
    """Marks as unsplit the tensors that this rank will not load, if their splits are unknown.

    Each keeps only its first rank's part, so that it does not stop the conversion.
    """
    splits = Splits(source.model, load_job_family(source.model, source.job))
    unpaired_tensors = pair_with_example(source.model, source.job, example).only_in_source
    unpaired_keys = {use.key for tensor in unpaired_tensors for use in tensor.uses}

    def keep_first_part(key: str, parameter: Parameter) -> Parameter:
        if key not in unpaired_keys or splits.find_rule(key, parameter):
            return parameter
        parameter = parameter.map_values(lambda parts: parts[:1], lambda copies: copies[:1])
        return replace(parameter, axis=None, split=TensorSplit(None, "assumed"))

    return source.model.map_parameters(keep_first_part)
