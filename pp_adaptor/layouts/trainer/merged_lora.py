"""This module splits a LoRA's one weights file into the parts of its tensor-parallel (tp) ranks.

At pp = 1 the Trainer concatenates those parts in one file, and leaves out the tensor names
that Paddle generates, such as `linear_0.w_0`. The optimizer still has a file for each rank, which
is keyed by those names. Both the split and the names are inferred from the model's family, which
is the description of its architecture, and from the user's `hints`, such as --family.

"Merged" here refers to the tp parts. The LoRA is not merged into its base model.
"""

from __future__ import annotations

from ...errors import NAME_THE_FAMILY, InputError
from ...evidence import infer_model_and_job
from ...families.catalog import load_job_family
from ...families.splits import Splits
from ...families.tensor_names import generate_names_from_family
from ...formats.paddle_file import NamedTensor
from ...model.job import Job
from ...model.model import Model
from ..common.rank_reader import Grid, SavedRank
from ..common.source import Source
from .safe_weights import Weights, has_sequence_parallel_names, make_unnamed_parameters


def split_merged_lora(grid: Grid, model: Model, job: Job, source: Source) -> Grid:
    """Returns `grid[tp_rank][sharding_rank]`, with each rank's own parts and tensor names."""
    source.problems.raise_any()  # Stop here if reading the files has found any faults.
    first_rank = grid[0][0]
    stages = [make_unnamed_parameters(first_rank)]
    # `duplicates` collects second copies of a tensor, which are not needed here.
    model, job = infer_model_and_job(model, job, stages, source.hints, duplicates=[])
    family = load_job_family(model, job)
    if family is None:
        raise InputError(
            f"{source}: only a family can tell how this LoRA is split\n{NAME_THE_FAMILY}"
        )
    # The tensor names in the optimizer's file show whether the job used sequence parallelism.
    is_sequence_parallel = has_sequence_parallel_names(first_rank, source)
    model = generate_names_from_family(model, job, family, is_sequence_parallel)

    tp_degree = len(grid)
    weights_by_tp = _split_weights(model, Splits(model, family), tp_degree, first_rank)
    split_grid = []
    for row, weights in zip(grid, weights_by_tp):
        split_grid.append([SavedRank(rank.path, weights, rank.optimizer) for rank in row])
    return split_grid


def _split_weights(model: Model, splits: Splits, degree: int, rank: SavedRank) -> list[Weights]:
    """Returns the weights of each tp rank. `rank` serves to name the file in an error."""
    weights_by_tp: list[Weights] = [{} for _ in range(degree)]
    for key, parameter in model.parameters():
        split = splits.find_split(key, parameter)
        tensor = parameter.main_tensor
        if split is None or split.axis is None:  # The family has no rule, or says "do not split".
            parts = [tensor] * degree
        elif tensor.shape[split.axis] % degree:
            raise InputError(f"{rank.path}: {key} is {tensor}, which is not {degree} equal parts")
        else:
            parts = list(tensor.split(split.axis, degree))
        for weights, part in zip(weights_by_tp, parts):
            weights[key] = NamedTensor(parameter.name, part)
    return weights_by_tp
