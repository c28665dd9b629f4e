"""Reads all that a conversion starts from: the source, any adapter, --job, --like and --rules.

`extract` only indexes a checkpoint: it finds each tensor's key, shape and place in the files.
*Hints* are the flags that describe a checkpoint, and its *manifest* is its pp-adapt.json.
`Notes` collects the notices and assumptions that are reported to the user.
"""

from __future__ import annotations

from dataclasses import dataclass

from ..changes.rules import read_rules
from ..errors import InputError
from ..extract import Extraction, extract
from ..formats.manifest import MANIFEST
from ..hints import Hints
from ..layouts.common.layout import Layout
from ..model.arguments import JobArguments
from ..model.notes import Notes
from ..model.rule import Rule
from ..model.values import Reader
from ..paths import expand_path
from ..segment.example import Example
from ..segment.replicas import Replicas, list_roles_of_weights, refuse_disagreeing_overlaps
from ..storage.locations import Location
from .adapters import read_adapter
from .examples import read_like_example
from .job_arguments import GPUS_WITHOUT_JOB, add_hints_of_job, load_job_arguments
from .job_options import apply_arguments
from .options import AdaptOptions, copy_hints


@dataclass(frozen=True)
class Inputs:
    """These are the checkpoints and the rules that the options name, as they have been read."""

    source: Extraction
    adapter: Extraction | None
    """This is the adapter that --merge_lora names, unless that is the source itself."""
    like_example: Example | None
    """This is the --like checkpoint, whose keys and stages the target is to have."""
    rules: list[Rule]
    options: AdaptOptions
    """These are the options with all that the arguments of --job add to them."""
    job_arguments: JobArguments | None

    @property
    def roots(self) -> list[Location]:
        """These are the input paths: the source's, and then the adapter's."""
        if self.adapter is None:
            return self.source.storage.roots
        return [*self.source.storage.roots, *self.adapter.storage.roots]


def read_inputs(options: AdaptOptions, source_layout: Layout | None, notes: Notes) -> Inputs:
    if options.job:
        options = add_hints_of_job(options, options.job)
    elif options.gpus:
        raise InputError(GPUS_WITHOUT_JOB)
    drops_optimizer = options.weights_only or options.merge_lora
    source = extract(
        options.src_path,
        copy_hints(options),
        notes,
        layout=source_layout,
        needs_optimizer=not drops_optimizer,
        # With --model, the job's own model is at hand, so the checks for lost files are relaxed.
        has_live_model=bool(options.model),
    )
    _note_inherited_assumptions(source, notes)
    needed_roles = None
    if drops_optimizer:
        needed_roles = list_roles_of_weights(casts=bool(options.dtype), takes_ema=options.from_ema)
    # An overlap is a part of a tensor that two of the source's files both hold. With --replicas,
    # the user has accepted that the two may differ.
    with Reader() as reader:
        if options.replicas is None:
            refuse_disagreeing_overlaps(reader, source.storage.overlaps, needed_roles)
        if not drops_optimizer:
            check_joined_state(source, reader, notes, accepts_drift=bool(options.replicas))

    job_arguments = None
    if options.job:
        file_arguments = load_job_arguments(options.job, source, notes, options.dst_library)
        options = apply_arguments(options, file_arguments, source, notes)
        job_arguments = options.arguments

    adapter = None
    if options.merge_lora:
        adapter = read_adapter(options.merge_lora, source, notes)
    # The --like checkpoint is the target job's, so it is read with the target's kind of sharding.
    like_hints = Hints(family=options.family, src_sharding_kind=options.dst_sharding_kind)
    like_example = read_like_example(options.like, options.model, like_hints)
    rules = []
    if options.rules:
        rules = read_rules(expand_path(options.rules))
    return Inputs(source, adapter, like_example, rules, options, job_arguments)


def check_joined_state(
    source: Extraction, reader: Reader, notes: Notes, accepts_drift: bool = False
) -> None:
    """Compares the copies of state that reading has passed over, and tells what it assumed."""
    replicas = Replicas(reader, "first" if accepts_drift else None, notes)
    for label, copies in source.storage.state_copies:
        replicas.merge_copies(label, copies)
    notes.assumptions += source.storage.state_notes.assumptions


def _note_inherited_assumptions(source: Extraction, notes: Notes) -> None:
    """Tells the user if the source was itself written by a conversion that assumed something."""
    if source.manifest is None or not source.manifest.assumptions:
        return
    count = len(source.manifest.assumptions)
    assumptions = "1 assumption" if count == 1 else f"{count} assumptions"
    notes.add_notice(
        f"the source is itself a conversion, which rests on {assumptions} that its {MANIFEST} lists"
    )
