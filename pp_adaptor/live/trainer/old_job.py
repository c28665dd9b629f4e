"""Compares the running job with the old one, which has saved the checkpoint.

The *global batch* is the number of samples in one step. *Data ranks* are the ranks that read
different samples. What is known of the old job comes from its training_args.bin, if it has one.
"""

from __future__ import annotations

from collections.abc import Sized
from typing import Any

from paddle.distributed import fleet
from paddle.io import IterableDataset

from ...extract import Extraction
from ...model.notes import Notes


def splits_model_alike(extraction: Extraction) -> bool:
    """Tells whether both jobs have the same tensor and pipeline degrees."""
    old_degrees = extraction.job.degrees
    if extraction.arguments:  # Files that hold whole tensors do not show the degrees.
        old_degrees = extraction.arguments.degrees
    groups = getattr(fleet.fleet, "_hcg", None)  # This is fleet's hybrid communicate group.
    if groups is None:
        return old_degrees.mp == old_degrees.pp == 1
    has_same_mp: bool = old_degrees.mp == groups.get_model_parallel_world_size()
    has_same_pp: bool = old_degrees.pp == groups.get_pipe_parallel_world_size()
    return has_same_mp and has_same_pp


def warn_of_other_data(trainer: Any, extraction: Extraction, step: int, notes: Notes) -> None:
    """Warns if the samples that the Trainer will skip are not those that the old job has used."""
    args = trainer.args
    old_arguments = extraction.arguments
    if old_arguments is None or args.ignore_data_skip:
        return

    old_batch = old_arguments.global_batch_size
    batch = args.train_batch_size * args.gradient_accumulation_steps * args.dataset_world_size
    if old_batch is not None and old_batch != batch:
        notes.add_notice(
            f"warning: the global batch was {old_batch} and is now {batch}, so the place in the "
            f"data shifts: the old job used {step * old_batch} samples, but the Trainer skips "
            f"{step * batch}. To keep the place, change gradient_accumulation_steps or "
            "per_device_train_batch_size."
        )
    _warn_of_other_shuffling(trainer, old_arguments.data_rank_count, notes)


def _warn_of_other_shuffling(trainer: Any, old_ranks: int, notes: Notes) -> None:
    """Warns if the new number of data ranks may change the shuffled order.

    The sampler shuffles a number of samples that is a multiple of the number of data ranks.
    """
    dataset = trainer.train_dataset
    ranks = trainer.args.dataset_world_size
    has_sampler = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
    shuffles = getattr(trainer.args, "dataloader_shuffle", True)
    if old_ranks == ranks or not has_sampler or not shuffles:
        return
    sample_count = len(dataset)
    if sample_count % old_ranks or sample_count % ranks:
        notes.add_notice(
            f"warning: the data ranks go from {old_ranks} to {ranks}, and not both divide the "
            f"{sample_count} samples. So the rest of this epoch may be shuffled differently, "
            "and then repeats some samples and misses others."
        )


def warn_of_old_best_model(
    args: Any, extraction: Extraction, state: dict[str, Any], notes: Notes
) -> None:
    """Warns if the Trainer's own loader may be given a save of the old degrees after training."""
    has_best_model = bool(state.get("best_model_checkpoint"))
    if args.load_best_model_at_end and has_best_model and not splits_model_alike(extraction):
        notes.add_notice(
            "warning: load_best_model_at_end is set, and the best save so far has other degrees. "
            "Unless a later one is better, the Trainer will load that one without pp-adapt."
        )
