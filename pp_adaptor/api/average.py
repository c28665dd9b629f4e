"""The average command, which writes the weighted mean of several checkpoints of one model.

It is a conversion of the *last* source, with one more step at its start. That step replaces the
weights with their means, for which the *earlier* sources are brought to the last one's form:
its keys, fused weights and tensor-parallel parts.
"""

from __future__ import annotations

import dataclasses
import time

from msgspec.structs import replace

from ..errors import InputError, refusing_unreadable_files
from ..extract import extract
from ..merge.delivery import Origin
from ..model import steps
from ..model.fingerprints import Fingerprints
from ..model.job import Job
from ..model.model import Value
from ..model.notes import Notes
from ..option_types import describe_options
from ..segment.plan import Plan
from ..storage.locations import Location
from .adapt import provide_workers
from .average_choice import Term, choose_terms
from .average_sources import check_can_be_averaged, read_earlier_weights
from .conversion import Conversion
from .inputs import Inputs
from .listener import Listener
from .options import AdaptOptions, AverageOptions, copy_hints
from .places import check_destination
from .reports import AdaptReport


def run_average(options: AverageOptions, listener: Listener) -> AdaptReport:
    """Writes the average or, in a dry run, only plans to. Returns the report."""
    started = time.monotonic()
    with provide_workers(options) as workers:
        with refusing_unreadable_files():
            conversion = Averaging(options, listener)
        if workers is None:  # This is a dry run.
            report = conversion.rehearse()
        else:
            report = conversion.perform(workers, listener)
    seconds = round(time.monotonic() - started, 3)
    return dataclasses.replace(report, seconds=seconds)


class Averaging(Conversion):
    """An averaging is a conversion that also reads, and guards, the earlier sources."""

    def __init__(self, options: AverageOptions, listener: Listener) -> None:
        if options.replicas == "mean":
            raise InputError(
                "--replicas mean would round a mean of means\nPass --replicas first, or convert "
                "each source with `pp-adapt adapt --replicas mean` beforehand."
            )
        notes = Notes()
        self.terms = choose_terms(options, notes)
        self.keeps_optimizer = options.keep_optimizer
        self.earlier_fingerprints: Fingerprints = {}
        adapt_options = _make_adapt_options(options, self.terms[-1])
        super().__init__(adapt_options, listener=listener, notes=notes)
        check_destination(self.destination, list(self.origin.roots), self.origin, self.options)

    def _make_plan(self, inputs: Inputs, defaults_job: Job, listener: Listener) -> Plan:
        """Plans the last source's conversion, and puts the average before its changes of form."""
        self.request = replace(self.request, average=True)
        if self._must_name_tensor_degree():
            self.request = replace(self.request, dst_mp=self.checkpoint.job.mp.value)
        check_can_be_averaged(self.checkpoint.model, str(self.terms[-1]), self.notes)
        plan = super()._make_plan(inputs, defaults_job, listener)
        if self.keeps_optimizer:
            self._check_optimizer_can_be_kept(plan.target)
        earlier_weights = [self._read_earlier_source(term) for term in self.terms[:-1]]
        average = steps.Average(
            sources=tuple(map(str, self.terms)),
            weights=tuple(term.weight for term in self.terms),
            for_training=self.keeps_optimizer,
        )
        planned_steps = list(plan.steps)
        # ChooseCopies picks the copy of each shared layer to average, so it must stay first.
        position = 1 if steps.find_step(planned_steps, steps.ChooseCopies) else 0
        planned_steps.insert(position, average)
        return dataclasses.replace(plan, steps=planned_steps, earlier_weights=earlier_weights)

    def _must_name_tensor_degree(self) -> bool:
        """Tells whether to request the source's mp, which a whole-tensor layout would not keep.

        The order within a fused weight depends on mp, so the average keeps the source's mp unless
        an option describes another target.
        """
        job = self.checkpoint.job
        request = self.request
        if request.dst_mp or request.dst_world_size or request.like or request.model or request.job:
            return False
        return self.layout.name == job.layout and job.files.has_whole_tensors and job.mp.value > 1

    def _read_earlier_source(self, term: Term) -> dict[str, Value]:
        """Returns an earlier source's weights as lazy tensors, which take little memory."""
        earlier = extract(term.paths, copy_hints(self.options), Notes(), needs_optimizer=False)
        self.earlier_fingerprints.update(earlier.storage.fingerprint_claimed_files())
        last_name = str(self.terms[-1])
        return read_earlier_weights(earlier, self.checkpoint, last_name, self.request, self.notes)

    def _check_optimizer_can_be_kept(self, target: Job) -> None:
        if not self.checkpoint.model.has_optimizer:
            raise InputError(
                f"--keep_optimizer finds no optimizer state in {self.terms[-1]}, the last source\n"
                "Leave the flag out, or end with a source that has it."
            )
        if not target.files.can_hold_optimizer:
            raise InputError(
                f"--keep_optimizer is given, but this {target.layout} target holds weights alone\n"
                "Leave the flag out, or choose another --dst_layout."
            )

    def _make_origin(self, inputs: Inputs, watched_folder: Location | None) -> Origin:
        origin = super()._make_origin(inputs, watched_folder)
        roots = [path for term in self.terms for path in term.paths]
        fingerprints = {**self.earlier_fingerprints, **origin.fingerprints}
        return dataclasses.replace(origin, roots=roots, fingerprints=fingerprints)


def _make_adapt_options(options: AverageOptions, last: Term) -> AdaptOptions:
    values = {o.name: getattr(options, o.name) for o in describe_options(AdaptOptions)}
    values["src_path"] = last.paths
    values["weights_only"] = not options.keep_optimizer
    return AdaptOptions(**values)
