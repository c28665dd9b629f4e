"""Orders the plans, best first: by their global batch size, and then by how much they change.

A user who has lost GPUs wants the same training at about the same speed. So a change costs more
the more it alters the traffic between GPUs, or the memory that activations take.
"""

from __future__ import annotations

from math import log2

from ..model.arguments import JobArguments
from .old_job import OldJob
from .trials import Trial

GPUS_IN_A_NODE = 8

_COST_BY_DEGREE = {"ep": 3.0, "mp": 2.0, "pp": 1.0, "vp": 0.5, "sharding": 0.25, "dp": 0.25}
"""A degree costs this much for changing at all, and as much again for each factor of two."""
_COST_OF_NEW_PARALLELISM = 1.0
"""This is the cost of sharding where there was none, and of dp where the job had only sharding."""
_COST_OF_UNEVEN_CUT = 1.0
_COST_OF_NEW_DATA_ORDER = 1.0
_COST_OF_MICRO_BATCH = 0.5
_COST_OF_TWICE_THE_MEMORY = 2.0


def rate_plan(
    arguments: JobArguments, trial: Trial, old_job: OldJob, old_trial: Trial | None
) -> tuple[float, ...]:
    """Returns a value that sorts better plans first."""
    batch_difference = 0
    if old_job.global_batch_size and arguments.global_batch_size:
        batch_difference = abs(arguments.global_batch_size - old_job.global_batch_size)
    cost = _measure_change(arguments, old_job.arguments)
    if trial.is_cut_unevenly:
        cost += _COST_OF_UNEVEN_CUT
    if old_job.keeps_data_order(arguments) is False:
        cost += _COST_OF_NEW_DATA_ORDER
    if old_trial and trial.memory.total > old_trial.memory.total > 0:
        cost += _COST_OF_TWICE_THE_MEMORY * log2(trial.memory.total / old_trial.memory.total)
    return (
        batch_difference,
        len(trial.warnings),
        _splits_tensors_across_nodes(arguments, old_job.arguments),
        round(cost, 6),
        trial.memory.total,
    )


def _splits_tensors_across_nodes(new: JobArguments, old: JobArguments) -> bool:
    """Tells whether some tensor-parallel group would lie in two nodes, which is slow."""
    mp = new.degrees.mp
    if mp == old.degrees.mp or new.world_size <= GPUS_IN_A_NODE:
        return False
    return GPUS_IN_A_NODE % mp != 0


def _measure_change(new: JobArguments, old: JobArguments) -> float:
    old_degrees = old.degrees.as_dict()
    cost = 0.0
    for name, degree in new.degrees.as_dict().items():
        if name != old.open_degree:
            cost += _COST_BY_DEGREE[name] * _measure_distance(degree, old_degrees[name])

    had_dp = old.degrees.dp > 1 or old.sharding_kind is None
    may_have_sharded = old.degrees.sharding > 1 or old.open_degree is not None
    if new.degrees.sharding > 1 and (old.sharding_kind is None or not may_have_sharded):
        cost += _COST_OF_NEW_PARALLELISM
    if new.degrees.dp > 1 and not had_dp and may_have_sharded:
        cost += _COST_OF_NEW_PARALLELISM
    if new.batch and old.batch:
        distance = _measure_distance(new.batch.micro_batch_size, old.batch.micro_batch_size)
        cost += _COST_OF_MICRO_BATCH * distance
    return cost


def _measure_distance(new_value: int, old_value: int) -> float:
    """Returns 0 for no change, and otherwise 1 plus the number of doublings between the values."""
    if new_value == old_value:
        return 0
    return 1 + abs(log2(new_value / old_value))
