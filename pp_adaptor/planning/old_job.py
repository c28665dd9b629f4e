"""Works out the job that a plan is to stay close to: its degrees, and its global batch size.

A job's file leaves one degree *open*, which takes the GPUs that the others leave. So the file
alone shows neither the *world size*, which is the number of GPUs, nor the global batch size.

A converted checkpoint has a *copy* of its source's training_args.bin. The copy gives the global
batch size that the saved step refers to. The degrees come from the tensor files instead.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from ..arguments.rules import quote_degree, settle_world_size
from ..arguments.saved import SAVED_ARGUMENTS
from ..errors import InputError, format_gpus
from ..extract import Extraction
from ..formats.manifest import MANIFEST
from ..model.arguments import JobArguments
from ..model.facts import Doubt
from ..model.notes import Notes
from .job_of_files import count_ranks_by_files, describe_job_of_files, find_contradicting_degrees
from .job_settings import find_library_of_keys

_PASS_OLD_GPUS = "Pass the number of GPUs that it had as --src_gpus."


@dataclass(frozen=True)
class OldJob:
    """This is what is known of the job that saved the checkpoint."""

    arguments: JobArguments
    """No degree is open if the world size is known.

    `arguments.keys` is empty if the arguments were inferred from the checkpoint's tensor files.
    """
    global_batch_size: int | None
    """This is the global batch size that a plan should keep, if it is known."""
    data_rank_count: int | None
    """This many ranks have shared the samples of each step so far, if that is known."""

    @property
    def has_arguments(self) -> bool:
        return bool(self.arguments.keys)

    @property
    def world_size(self) -> int | None:
        if self.arguments.open_degree:
            return None
        return self.arguments.world_size

    def keeps_batch(self, new: JobArguments) -> bool | None:
        """Tells whether a new job has this one's global batch size, or None if that is unknown."""
        if self.global_batch_size is None:
            return None
        return new.global_batch_size == self.global_batch_size

    def keeps_data_order(self, new: JobArguments) -> bool | None:
        """Tells whether a new job's steps get the same samples, or None if that is unknown.

        A Trainer's sampler fits the dataset to the number of data ranks before it shuffles.
        """
        keeps_batch = self.keeps_batch(new)
        if not keeps_batch:
            return keeps_batch
        if self.data_rank_count is None:
            return None
        return new.data_rank_count == self.data_rank_count


def find_old_job(
    stated: JobArguments | None, source: Extraction, old_gpus: int | None, notes: Notes
) -> OldJob:
    """Returns the old job, by its `stated` arguments, or else by what the checkpoint shows."""
    if stated is None:
        return _find_job_of_files(source, old_gpus, notes)

    is_converted = MANIFEST in source.storage.files
    shown_degrees = {}
    # The files can contradict the stated degrees only if they hold optimizer state, since any job
    # may start from weights alone. With a converted checkpoint, --src_gpus says that the stated job
    # ran before the conversion, so its degrees may differ from the files'.
    if source.model.has_optimizer and not (is_converted and old_gpus):
        shown_degrees = find_contradicting_degrees(stated, source)
    arguments = stated
    if shown_degrees:
        arguments = _take_degrees_of_files(stated, shown_degrees, source, old_gpus, notes)
    arguments = _settle_old_world_size(arguments, source, old_gpus, notes)
    if arguments.degrees.pp == 1:  # The libraries ignore vp without a pipeline.
        arguments = arguments.replace_degrees(vp=1)

    # If the job file contradicts a converted checkpoint, that job never ran on the checkpoint's
    # ranks, so its global batch size cannot be computed from them.
    can_use_stated_batch = not (is_converted and shown_degrees)
    stated_size = arguments.global_batch_size if can_use_stated_batch else None
    saved = source.arguments
    is_step_from_before_conversion = is_converted and source.model.has_optimizer
    prefers_saved_batch = stated_size is None or is_step_from_before_conversion
    if saved and saved.global_batch_size and prefers_saved_batch:
        old_job = _make_old_job(saved, arguments)
    elif can_use_stated_batch:
        old_job = _make_old_job(arguments, arguments)
    else:
        old_job = _make_old_job(None, arguments)
    _note_doubts_about_batch(old_job, stated_size, source, notes)
    return old_job


def _make_old_job(trained: JobArguments | None, arguments: JobArguments) -> OldJob:
    """Returns the old job with `arguments`, and the batch size and data ranks of `trained`.

    `trained` is the job that trained up to the saved step, or None if that job is unknown.
    """
    if trained is None:
        return OldJob(arguments, global_batch_size=None, data_rank_count=None)
    data_rank_count = None if trained.open_degree else trained.data_rank_count
    return OldJob(arguments, trained.global_batch_size, data_rank_count)


def _find_job_of_files(source: Extraction, old_gpus: int | None, notes: Notes) -> OldJob:
    arguments = describe_job_of_files(source)
    copy = source.arguments
    if copy is None or copy.global_batch_size is None:
        notes.add_notice(
            "the checkpoint has no arguments of its job, so the plans have no batch settings\n"
            "Pass the job's YAML or JSON file as --job."
        )
        return _make_old_job(None, arguments)

    notes.assume(
        Doubt(
            f"the step was counted in the global batch size of {copy.global_batch_size} from "
            f"{SAVED_ARGUMENTS}, though the files have been laid out for another job",
            "Pass the job's YAML or JSON file as --job, which has its other arguments checked too.",
        )
    )
    arguments = replace(arguments, batch=copy.batch)
    if not source.job.is_library_settled:
        arguments = replace(arguments, libraries=copy.libraries)
    if old_gpus:
        arguments = settle_world_size(arguments, old_gpus)
    elif rank_count := count_ranks_by_files(arguments, source):
        with suppress(InputError):  # The number of GPUs then stays unknown.
            arguments = settle_world_size(arguments, rank_count)
    return _make_old_job(copy, arguments)


def _take_degrees_of_files(
    stated: JobArguments,
    shown_degrees: dict[str, int],
    source: Extraction,
    old_gpus: int | None,
    notes: Notes,
) -> JobArguments:
    """Returns the stated arguments with the degrees that the files show instead, and warns."""
    stated_text = " and ".join(quote_degree(stated, name) for name in shown_degrees)
    shown_text = " and ".join(f"{name}={degree}" for name, degree in shown_degrees.items())
    conflict = f"{stated.origin} has {stated_text}, but the checkpoint's files have {shown_text}"

    arguments = stated.replace_degrees(**shown_degrees)
    if arguments.open_degree is None:
        arguments = replace(arguments.replace_degrees(dp=1), open_degree="dp")
    if shown_degrees.get("mp") == 1:
        idle_switches = find_library_of_keys(stated).launch.switches_needing_mp
        arguments = replace(arguments, switches=arguments.switches.difference(idle_switches))
    if arguments.degrees.sharding > 1 and arguments.sharding_kind is None:
        arguments = replace(arguments, sharding_kind="v1")
    if old_gpus and old_gpus % arguments.world_size:
        raise InputError(
            f"{conflict}, which --src_gpus {old_gpus} cannot run\n"
            "Pass the file and the number of GPUs of the job that saved the checkpoint."
        )
    notes.add_notice(
        f"warning: {conflict}, so the old job is taken to have had that\n"
        "If this is another job's file, its batch may be wrong too. Pass the old job's own."
    )
    return arguments


def _settle_old_world_size(
    arguments: JobArguments, source: Extraction, old_gpus: int | None, notes: Notes
) -> JobArguments:
    if old_gpus:
        return settle_world_size(arguments, old_gpus)
    if arguments.open_degree is None:
        return arguments

    if saving_rank_count := _count_saving_ranks(arguments, source):
        try:
            return settle_world_size(arguments, saving_rank_count)
        except InputError:
            notes.add_notice(
                f"the checkpoint was saved on {format_gpus(saving_rank_count)}, on which the job "
                f"of {arguments.origin} cannot start"
            )
    # A job that names all its other degrees was most likely written for exactly that many GPUs.
    if arguments.open_degree == "dp" and arguments.world_size > 1:
        text = f"the old job had {arguments.world_size} GPUs, and so dp=1"
        notes.assume(Doubt(text, "If it had more, pass their number as --src_gpus."))
        return settle_world_size(arguments, arguments.world_size)
    return arguments


def _count_saving_ranks(arguments: JobArguments, source: Extraction) -> int | None:
    """Returns the world size of the job that saved the checkpoint, if anything in it shows that."""
    saved = source.arguments
    if source.has_own_arguments and saved and saved.open_degree is None:
        return saved.world_size
    return count_ranks_by_files(arguments, source)


def _note_doubts_about_batch(
    old_job: OldJob, stated_size: int | None, source: Extraction, notes: Notes
) -> None:
    origin = old_job.arguments.origin
    saved_size = source.arguments.global_batch_size if source.arguments else None
    if old_job.arguments.batch is None:
        notes.add_notice(f"{origin} gives no batch size, so the plans have none")
    elif old_job.global_batch_size is None:
        notes.add_notice(
            "warning: nothing shows on how many GPUs the old job ran, so its global batch size is "
            f"unknown, and the plans leave its batch settings as they are\n{_PASS_OLD_GPUS}"
        )
    elif old_job.global_batch_size != stated_size:
        notes.add_notice(
            f"the plans keep the global batch size of {saved_size} from {SAVED_ARGUMENTS}, in "
            "which the checkpoint's step was counted"
        )
    elif source.has_own_arguments and saved_size not in (None, stated_size):
        notes.add_notice(
            f"warning: the checkpoint was trained with a global batch size of {saved_size}, "
            f"but {origin} gives {stated_size}, and the plans keep that\n"
            "If the job's command line overruled its file, put those values in the file."
        )
