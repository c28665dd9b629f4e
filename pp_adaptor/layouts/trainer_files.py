"""The side files that both of the Trainer's layouts, and PaddleFormers' flex one, have."""

from collections.abc import Iterator

from ..formats.json_file import json_file
from ..formats.output import OutputFile
from ..model.checkpoint import Checkpoint
from .layout import Writing
from .side_files import LR_SCHEDULER, SCHEDULER, TRAINER_STATE, scheduler_file

RANK_FILES = r"rng_state(_\d+)?\.pth|saved_signal_\d+|\.\w+\.done\.\d+|\.saving_info"


def keeps_random_state(target: Checkpoint, writing: Writing) -> bool:
    source = writing.source
    is_same_job = (source.layout, source.degrees) == (target.layout, target.degrees)
    ranks = str(target.degrees.world_size)
    return (
        is_same_job
        and source.dialect.get("ranks", ranks) == ranks
        and not writing.options.reset_rng
    )


def random_state_files(target: Checkpoint, writing: Writing) -> Iterator[OutputFile]:
    """Each rank's state belongs to its place in the old layout, so only the same job takes it."""
    for name in list(writing.own_files):
        if name.startswith("rng_state") and keeps_random_state(target, writing):
            yield OutputFile(name, [writing.own_files.pop(name)])
        elif name.startswith("saved_signal"):
            del writing.own_files[name]


def signal_file(rank: int) -> OutputFile:
    return OutputFile(f"saved_signal_{rank}", [b"1"])


def progress_files(target: Checkpoint, writing: Writing) -> Iterator[OutputFile]:
    yield from scheduler_file(target)
    if target.has_optimizer and LR_SCHEDULER not in target.optimizer_extras:
        writing.notes.notice(f"the source has no LR scheduler, but the Trainer needs a {SCHEDULER}")
    if target.step is not None and TRAINER_STATE not in target.side_files:
        yield json_file(TRAINER_STATE, {"global_step": target.step})


def random_state_advice(target: Checkpoint, writing: Writing) -> str:
    if keeps_random_state(target, writing):
        return "Random state is copied."
    return "Random state cannot be converted and is left out: the job starts it from its seed."
