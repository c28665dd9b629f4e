"""This module handles the side files that a library's Trainer saves, in any of its layouts.

A layout is a format of checkpoint files, and the Trainer's are trainer, unified and flex. Their
side files, which hold no tensors, are the Trainer's state (its step and history), the LR scheduler,
each rank's random state, and files that signal a finished save.

To lay out a file is to describe its bytes without writing them. A `WriteContext` has the
converted model, the source and target jobs, and the user's `request`. A `Source`'s `roots` are the
paths that the user passed, and its `top_names` are the files and folders directly in them.
"""

import re
from collections import Counter
from collections.abc import Iterator

from ...families.catalog import load_libraries
from ...formats.json_file import lay_out_json_file
from ...formats.output import OutputFile
from ...formats.paddle_file import read_paddle_file
from .layout import WriteContext
from .side_files import PICKLED_STATE, SCHEDULER, TRAINER_STATE, lay_out_scheduler_file
from .source import Source

RANK_FILES = r"rng_state(_\d+)?\.pth|saved_signal_\d+|\.\w+\.done\.\d+|\.saving_info"
"""This regular expression matches the random state and the signals, which belong to the ranks."""

# With async_save, a rank writes a file such as .model_weight.done.3 for each kind that it saves.
_DONE_FILE = re.compile(r"\.(?P<kind>\w+)\.done\.-?\d+")


def find_awaited_file(source: Source, wants_optimizer: bool, expected_signals: int) -> str:
    """Returns a file that is still missing from a Trainer's save, or "" if the save is finished.

    The Trainer writes its state, then a signal for each optimizer file, and then the scheduler.
    `expected_signals` is the number of optimizer files, or 0 in a layout that has no signals.
    """
    names = source.top_names
    if _lacks_trainer_state(source, wants_optimizer):
        # A flex checkpoint has a model_state folder, and its Trainer pickles the state.
        return PICKLED_STATE if "model_state" in names else TRAINER_STATE

    signals = [name for name in names if name.startswith("saved_signal_")]
    missing_count = expected_signals - len(signals)
    if missing_count > 0:
        return f"saved_signal file for {missing_count} of its {expected_signals} ranks"

    # Even if only the weights are wanted, a save that has optimizer files ends with the scheduler.
    needs_scheduler = wants_optimizer or expected_signals > 0
    if needs_scheduler and SCHEDULER not in names:
        return SCHEDULER
    return _find_missing_done_file(source)


def _lacks_trainer_state(source: Source, wants_optimizer: bool) -> bool:
    """Returns whether the Trainer's state is missing from a save that should have it."""
    if TRAINER_STATE in source.top_names or PICKLED_STATE in source.top_names:
        return False
    # A plain model, saved outside a checkpoint-N folder, never has the Trainer's state.
    return wants_optimizer or source.roots[0].name.startswith("checkpoint-")


def _find_missing_done_file(source: Source) -> str:
    """Names a kind of async_save's .done files that only some ranks have written, or returns "".

    A job may put those files into another folder, so a save with none counts as finished.
    """
    done_counts: Counter[str] = Counter()
    for name in source.top_names:
        if match := _DONE_FILE.fullmatch(name):
            done_counts[match["kind"]] += 1
    if not done_counts:
        return ""

    saving_info = source.read_if_present(".saving_info", read_paddle_file)
    rank_count = saving_info.get("world_size") if isinstance(saving_info, dict) else None
    if not isinstance(rank_count, int):
        return ""
    for kind, count in done_counts.items():
        if count < rank_count:
            return f".{kind}.done file for every rank"
    return ""


def is_same_job(context: WriteContext) -> bool:
    """Returns whether the target has the layout, the degrees and the ranks of its source."""
    source_job = context.source_job
    if not context.is_same_layout or source_job.degrees != context.degrees:
        return False
    # The rank count is set only where the files show it in place of the degrees, as flex files do.
    source_rank_count = source_job.parallelism.rank_count
    return source_rank_count is None or source_rank_count.value == context.degrees.world_size


def keeps_random_state(context: WriteContext) -> bool:
    """Returns whether the random state is copied. It is valid only for the same ranks."""
    return is_same_job(context) and not context.request.reset_rng


def lay_out_random_state(context: WriteContext) -> Iterator[OutputFile]:
    """Yields copies of the ranks' random state, if that is kept.

    It also removes the copied files and the old signals from `context.layout_specific_files`, since
    the source's files that remain there are reported to the user as left out.
    """
    for name in list(context.layout_specific_files):
        if name.startswith("rng_state") and keeps_random_state(context):
            del context.layout_specific_files[name]
            yield context.copy_source_file(name, name)
        elif name.startswith("saved_signal"):
            del context.layout_specific_files[name]


def lay_out_signal_file(rank: int) -> OutputFile:
    """Returns the file with which a rank signals that it has saved its optimizer state."""
    return OutputFile(f"saved_signal_{rank}", [b"1"])


def lay_out_progress_files(context: WriteContext) -> Iterator[OutputFile]:
    """Yields the files that say how far training has come: the scheduler, and the step.

    The step gets a new file only if the source has no Trainer's state that the target's library
    reads. If the source has a readable one, that is copied with the other side files.
    """
    model = context.model
    yield from lay_out_scheduler_file(model)
    if model.has_optimizer and model.lr_scheduler is None:
        context.notes.add_notice(
            f"the source has no LR scheduler, but the Trainer needs a {SCHEDULER}"
        )

    readable_states = {TRAINER_STATE}
    if load_libraries()[context.job.library.value].reads_pickled_state:
        readable_states.add(PICKLED_STATE)
    if model.step is not None and readable_states.isdisjoint(context.source.files):
        yield lay_out_json_file(TRAINER_STATE, {"global_step": model.step})
