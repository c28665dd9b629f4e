"""The side files that both of the Trainer's layouts, and PaddleFormers' flex one, have."""

import re
from collections import Counter
from collections.abc import Iterator

from ...families.catalog import libraries
from ...formats.json_file import json_file
from ...formats.output import OutputFile
from ...formats.paddle_file import read_saved
from .layout import WriteContext
from .side_files import PICKLED_STATE, SCHEDULER, TRAINER_STATE, scheduler_file
from .source import Source

RANK_FILES = r"rng_state(_\d+)?\.pth|saved_signal_\d+|\.\w+\.done\.\d+|\.saving_info"


_DONE = re.compile(r"\.(\w+)\.done\.-?\d+")


def awaited(source: Source, wants_optimizer: bool, signals: int) -> str:
    """The Trainer writes its state, then a signal for each optimizer file, then the scheduler."""
    names = source.top_names
    is_plain_model = not wants_optimizer and not source.roots[0].name.startswith("checkpoint-")
    if not is_plain_model and not {TRAINER_STATE, PICKLED_STATE} & set(names):
        return TRAINER_STATE if "model_state" not in names else PICKLED_STATE
    if (found := sum(name.startswith("saved_signal_") for name in names)) < signals:
        return f"saved_signal file for {signals - found} of its {signals} ranks"
    if (wants_optimizer or signals) and SCHEDULER not in names:
        return SCHEDULER
    return _awaited_in_background(source)


def _awaited_in_background(source: Source) -> str:
    """With async_save each rank signs for each kind of file, here or in a folder of its own."""
    done = Counter(found[1] for name in source.top_names if (found := _DONE.fullmatch(name)))
    saving = source.read_if_present(".saving_info", read_saved) if done else None
    ranks = saving.get("world_size") if isinstance(saving, dict) else None
    short = (kind for kind, count in done.items() if isinstance(ranks, int) and count < ranks)
    return next((f".{kind}.done file for every rank" for kind in short), "")


def is_same_job(context: WriteContext) -> bool:
    old, ranks = context.source_job, context.degrees.world_size
    has_same_ranks = old.degrees == context.degrees and (
        not old.parallelism.rank_count or old.parallelism.rank_count.value == ranks
    )
    return context.is_same_layout and has_same_ranks


def keeps_random_state(context: WriteContext) -> bool:
    return is_same_job(context) and not context.request.reset_rng


def random_state_files(context: WriteContext) -> Iterator[OutputFile]:
    """Each rank's state belongs to its place in the old layout, so only the same job takes it."""
    for name in list(context.layout_side_files):
        if name.startswith("rng_state") and keeps_random_state(context):
            del context.layout_side_files[name]
            yield context.copy_source_file(name, name)
        elif name.startswith("saved_signal"):
            del context.layout_side_files[name]


def signal_file(rank: int) -> OutputFile:
    return OutputFile(f"saved_signal_{rank}", [b"1"])


def progress_files(context: WriteContext) -> Iterator[OutputFile]:
    model = context.model
    yield from scheduler_file(model)
    if model.has_optimizer and model.lr_scheduler is None:
        context.notes.add_notice(
            f"the source has no LR scheduler, but the Trainer needs a {SCHEDULER}"
        )
    reads_pickle = libraries()[context.job.library.value].reads_pickled_state
    readable = {TRAINER_STATE, PICKLED_STATE} if reads_pickle else {TRAINER_STATE}
    if model.step is not None and readable.isdisjoint(context.source.files):
        yield json_file(TRAINER_STATE, {"global_step": model.step})
