"""Describes all experts of a job that --model has built, as the target's files must hold them.

Under expert parallelism (ep), the first and the last expert rank of each stage are built. The
*whole stage* has the experts of all ranks, under global numbers. A layout with files for each rank
derives a rank's keys and tensor names from the whole stage. So we name the whole stage's tensors
such that the derived names equal those that the job builds. A rank's expert numbers are *local* if
they count from 0.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from ..conventions.experts import join_expert_ranks, select_for_expert_rank
from ..errors import InputError, list_some
from ..model.job import ExpertNumbers, Job
from ..model.model import WEIGHT, Parameter
from ..model.tensor import Tensor
from .description import StageDescription
from .experts import WholeStage, add_other_ranks_experts


def describe_whole_stages(
    first_ranks: Sequence[StageDescription],
    last_ranks: Sequence[StageDescription],
    target: Job,
    saved_counts: Collection[int],
) -> tuple[list[StageDescription], ExpertNumbers]:
    """Returns each whole stage, and how the job's ranks number their experts.

    `saved_counts` are the numbers of experts per layer that occur in the checkpoint.
    """
    stages = []
    numbering: ExpertNumbers = "replicated"
    for first_rank, last_rank in zip(first_ranks, last_ranks):
        whole = add_other_ranks_experts(first_rank, saved_counts)
        if whole.ep == 1:
            stages.append(first_rank)
            continue
        _check_degree(whole, target.ep.value)
        stage = _name_as_in_one_process(whole, first_rank)
        stages.append(stage)
        # Only files for each rank allow local numbers. Elsewhere a key must be unique across ranks.
        is_local = target.files.is_per_rank and _list_keys(first_rank) == _list_keys(last_rank)
        numbering = "local" if is_local else "global"
        if target.files.is_per_rank:
            _check_rank_follows_from_stage(stage, first_rank, 0, whole.ep, is_local)
            _check_rank_follows_from_stage(stage, last_rank, whole.ep - 1, whole.ep, is_local)
    return stages, numbering


def _check_degree(whole: WholeStage, ep: int) -> None:
    if whole.ep != ep:
        raise InputError(
            f"the job's model divides its experts over {whole.ep} ranks, but the target has "
            f"ep={ep}\nPass --dst_ep {whole.ep}."
        )


def _list_keys(stage: StageDescription) -> list[str]:
    return [tensor.key for tensor in stage.tensors]


def _list_parameters(stage: StageDescription) -> list[Parameter]:
    return [
        Parameter(tensor.key, tensor.name, {WEIGHT: (Tensor(tensor.dtype, tensor.shape),)})
        for tensor in stage.tensors
    ]


def _name_as_in_one_process(whole: WholeStage, first_rank: StageDescription) -> StageDescription:
    """Gives the tensors the names that they would have if one process built all the experts."""
    # All ranks build their experts alike, so the first rank stands in for each of them.
    ranks = [_list_parameters(first_rank)] * whole.ep
    name_by_key = {p.key: p.name for p in join_expert_ranks(ranks, local_numbers=True)}
    tensors = [
        replace(tensor, name=name_by_key.get(tensor.key, ""))
        for tensor in whole.description.tensors
    ]
    return replace(whole.description, tensors=tensors)


def _check_rank_follows_from_stage(
    stage: StageDescription, built: StageDescription, rank: int, ep: int, is_local: bool
) -> None:
    """Refuses a rank whose keys, names or shapes are not those that its files would get."""
    written = select_for_expert_rank(_list_parameters(stage), rank, ep, is_local)
    written_by_key = {parameter.key: (parameter.name, parameter.shape) for parameter in written}
    differing_keys = []
    for tensor in built.tensors:
        name, shape = written_by_key.get(tensor.key, ("", None))
        # Only optimizer state is looked up by name.
        has_wrong_name = tensor.optimizer_entry.is_trainable and name != tensor.name
        if has_wrong_name or shape != tensor.shape:
            differing_keys.append(tensor.key)
    if differing_keys:
        raise InputError(
            f"files for each rank cannot be written as expert rank {rank} builds "
            f"{list_some(differing_keys)}\n"
            "Pass --dst_layout flex or unified, or call pp_adaptor.resume in the job."
        )
