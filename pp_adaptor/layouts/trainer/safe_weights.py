"""This module reads per-rank weights that a Trainer has saved as safetensors.

Such a file has no order of keys and no tensor names, and may hold linear weights transposed, as
PyTorch has them. But the optimizer's files are keyed by tensor name, such as `linear_0.w_0`. So
the names are inferred from the model's family, which is the description of its architecture.

A grid has the ranks of one pipeline stage, as `grid[tp_rank][sharding_rank]`. The source's `hints`
are what the user has said about it, such as --family.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from itertools import chain

from msgspec.structs import replace

from ...errors import InputError
from ...evidence import infer_model_and_job
from ...families.catalog import load_job_family
from ...families.tensor_names import generate_names_from_family
from ...formats.paddle_file import NamedTensor, read_state_dict
from ...model.job import Job
from ...model.model import WEIGHT, Model, Parameter
from ..common.rank_reader import Grid, SavedRank
from ..common.shards import PYTORCH_TAG, read_format_tag
from ..common.source import Source
from ..common.turned_weights import require_transposed_sublayers, transpose_weights
from .file_names import SAFETENSORS_STEM

Weights = dict[str, NamedTensor]


def restore_pickled_form(grids: list[Grid], model: Model, job: Job, source: Source) -> list[Grid]:
    """Returns each stage's ranks with the weights that a .pdparams file would have held."""
    source.problems.raise_any()  # Errors from reading the files were collected until now.
    if read_format_tag(source, SAFETENSORS_STEM) == PYTORCH_TAG:
        keys = chain.from_iterable(rank.weights for rank in _list_first_ranks(grids))
        transposed_sublayers = require_transposed_sublayers(keys, model, job, source)
        transpose = partial(_transpose_weights, transposed_sublayers)
        grids = [_change_weights(grid, transpose) for grid in grids]

    first_ranks = _list_first_ranks(grids)
    has_optimizer = bool(first_ranks[0].optimizer)
    if not has_optimizer or all(_has_tensor_names(rank) for rank in first_ranks):
        return grids
    names_by_stage = _derive_tensor_names(first_ranks, model, job, source)
    return [
        _change_weights(grid, partial(_name_weights, names))
        for grid, names in zip(grids, names_by_stage)
    ]


def make_unnamed_parameters(rank: SavedRank) -> list[Parameter]:
    """Returns a rank's weights as parameters, which is enough to recognise the model's family."""
    return [Parameter(key, "", {WEIGHT: (weight.tensor,)}) for key, weight in rank.weights.items()]


def has_sequence_parallel_names(rank: SavedRank, source: Source) -> bool:
    """Returns whether a rank's optimizer file shows sequence-parallel layers.

    Paddle names a tensor after its layer's class, and those layers have classes of their own.
    """
    if not rank.optimizer:
        return False
    optimizer_state = source.read_if_present(rank.optimizer, read_state_dict) or {}
    return any("sequence_parallel" in key for key in optimizer_state)


def _list_first_ranks(grids: list[Grid]) -> list[SavedRank]:
    """Returns the first rank of each stage. The other ranks of a stage have the same keys."""
    return [grid[0][0] for grid in grids]


def _has_tensor_names(rank: SavedRank) -> bool:
    """Returns whether all of a rank's weights have names, as they do from a model_meta.json."""
    return all(weight.name for weight in rank.weights.values())


def _change_weights(grid: Grid, change: Callable[[Weights], Weights]) -> Grid:
    """Applies a change to the weights of each rank.

    Ranks that shared one dictionary of weights still share one afterwards. `RankReader` takes a
    shared dictionary to mean that those ranks saved no separate copies of the weights.
    """
    changed_weights_by_id: dict[int, Weights] = {}
    changed_grid = []
    for row in grid:
        changed_row = []
        for rank in row:
            weights_id = id(rank.weights)
            if weights_id not in changed_weights_by_id:
                changed_weights_by_id[weights_id] = change(rank.weights)
            changed_row.append(dataclasses.replace(rank, weights=changed_weights_by_id[weights_id]))
        changed_grid.append(changed_row)
    return changed_grid


def _transpose_weights(transposed_sublayers: list[str], weights: Weights) -> Weights:
    """Transposes the weights of the listed sublayers back to Paddle's order of axes.

    A weight that only model_meta.json declares has no data (`pieces`), and needs no transposing.
    """
    stored_tensors = {key: weight.tensor for key, weight in weights.items() if weight.tensor.pieces}
    tensors = transpose_weights(stored_tensors, transposed_sublayers)
    return {
        key: NamedTensor(weight.name, tensors.get(key, weight.tensor))
        for key, weight in weights.items()
    }


def _name_weights(names: dict[str, str], weights: Weights) -> Weights:
    """Returns the weights under their tensor names, in the order of `names`."""
    named_weights = {}
    for key, name in names.items():
        if key in weights:
            named_weights[key] = NamedTensor(name, weights[key].tensor)
    # A key that the stage's first rank lacks is kept, so that the reader reports it.
    for key, weight in weights.items():
        named_weights.setdefault(key, weight)
    return named_weights


def _derive_tensor_names(
    first_ranks: list[SavedRank], model: Model, job: Job, source: Source
) -> list[dict[str, str]]:
    """Returns each stage's tensor names by key, in the model's order."""
    stages = [make_unnamed_parameters(rank) for rank in first_ranks]
    model = replace(model, has_key_order=False)
    # `duplicates` collects second copies of a tensor, which are not needed here.
    model, job = infer_model_and_job(model, job, stages, source.hints, duplicates=[])
    family = load_job_family(model, job)
    if family is None:
        raise InputError(
            f"{source}: only a family can tell which optimizer state is which weight's\n"
            "Pass --family, or --weights_only."
        )
    source.notes.rely_on(model.family)  # If the family is a guess, this tells the user so.
    is_sequence_parallel = has_sequence_parallel_names(first_ranks[0], source)
    model = generate_names_from_family(model, job, family, is_sequence_parallel)

    all_names = {key: parameter.name for key, parameter in model.parameters()}
    names_by_stage = []
    for stage in range(len(first_ranks)):
        names = {}
        for layer in model.list_built_layers(stage):  # This lists a shared layer only once.
            for parameter in layer.parameters:
                name = parameter.name
                if not name:  # A tied parameter takes the name of the one that it is tied to.
                    name = all_names.get(parameter.tied_to, "")
                names[layer.prefix + parameter.key] = name
        names_by_stage.append(names)
    return names_by_stage
