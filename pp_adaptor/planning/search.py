"""Finds the plans for a number of GPUs and, if none keeps the global batch size, says why.

A *plan* is a job that obeys its library's rules, and that the converter has accepted in a *trial*.
The *data ranks* are the dp × sharding ranks, which share each step's samples equally.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from msgspec.structs import replace

from ..arguments.rules import find_broken_rules
from ..errors import InputError, format_gpus, list_alternatives
from ..model.arguments import JobArguments
from ..option_types import MOST_RANKS
from .candidates import ModelFacts, describe_held_degrees, list_candidates
from .old_job import OldJob
from .ranking import GPUS_IN_A_NODE, rate_plan
from .trials import Trial, Trials

_MOST_LISTED_REFUSALS = 4


@dataclass(frozen=True)
class FoundPlan:
    """This is a job that can start, with what the converter has made of it."""

    arguments: JobArguments
    trial: Trial


@dataclass
class Findings:
    """These are the plans for one number of GPUs, best first."""

    plans: list[FoundPlan]
    oversized_plans: list[FoundPlan] = field(default_factory=list)
    """These do not fit in a GPU's memory, and are left out of `plans` in favour of some that do."""
    why_batch_changes: str = ""
    nearest_gpus: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Search:
    """A search looks for jobs that go on from one checkpoint, on any number of GPUs."""

    old_job: OldJob
    model: ModelFacts
    trials: Trials
    gpu_memory: int | None

    @cached_property
    def _old_outcome(self) -> Trial | InputError | None:
        if self.old_job.world_size is None:
            return None
        try:
            return self.trials.try_job(self.old_job.arguments)
        except InputError as refusal:
            return refusal

    @property
    def old_trial(self) -> Trial | None:
        """This is the trial of the old job itself, if its world size is known and it passes."""
        return self._old_outcome if isinstance(self._old_outcome, Trial) else None

    @property
    def old_refusal(self) -> str:
        """This is why the converter would refuse even the old job, if it would."""
        return self._old_outcome.problems[0] if isinstance(self._old_outcome, InputError) else ""

    def fits_in_memory(self, plan: FoundPlan) -> bool:
        return self.gpu_memory is None or plan.trial.memory.total <= self.gpu_memory

    def find_plans(self, gpus: int) -> Findings:
        """Returns the plans for this many GPUs, or refuses a number on which no job can start."""
        plans = []
        refusals = []
        for candidate in list_candidates(self.old_job, self.model, gpus):
            try:
                plans.append(self._try_candidate(candidate))
            except InputError as refusal:
                refusals.append((candidate, refusal.problems[0]))
        if not plans:
            reasons = self._list_reasons(refusals)
            reasons += [f"- {limit}" for limit in describe_held_degrees(self.old_job.arguments)]
            reasons = reasons or ["Its arguments allow no degrees that make them."]
            raise InputError("\n".join([f"no job can start on {format_gpus(gpus)}", *reasons]))

        plans.sort(key=lambda p: rate_plan(p.arguments, p.trial, self.old_job, self.old_trial))
        findings = Findings([plan for plan in plans if self.fits_in_memory(plan)])
        has_fitting_plan = bool(findings.plans)
        if has_fitting_plan:
            findings.oversized_plans = [plan for plan in plans if not self.fits_in_memory(plan)]
        else:
            findings.plans = plans

        if self.old_job.keeps_batch(findings.plans[0].arguments) is False:
            findings.why_batch_changes = self._explain_other_batch(gpus, findings, refusals)
            findings.nearest_gpus = self._find_nearest_gpus(gpus, must_fit=has_fitting_plan)
        return findings

    def _try_candidate(self, candidate: JobArguments) -> FoundPlan:
        if broken_rules := find_broken_rules(candidate):
            raise InputError(*broken_rules)
        trial = self.trials.try_job(candidate)
        pipe_settings = candidate.pipe_settings | trial.pipe_settings
        return FoundPlan(replace(candidate, pipe_settings=pipe_settings), trial)

    def _explain_other_batch(
        self, gpus: int, findings: Findings, refusals: list[tuple[JobArguments, str]]
    ) -> str:
        batch_size = self.old_job.global_batch_size
        rank_counts = sorted({plan.arguments.data_rank_count for plan in findings.plans})
        lines = [
            f"no plan for {format_gpus(gpus)} keeps the global batch size of {batch_size}",
            f"The number of data ranks (dp × sharding) must divide it, and in these plans that is "
            f"{list_alternatives(rank_counts)}.",
        ]
        refusals = [(job, problem) for job, problem in refusals if self.old_job.keeps_batch(job)]
        reasons = self._list_reasons(refusals)
        if any(self.old_job.keeps_batch(plan.arguments) for plan in findings.oversized_plans):
            reasons.insert(0, "- those that can start do not fit in --gpu_memory")
        if reasons:
            lines += ["Other degrees would keep it, but:", *reasons]
        return "\n".join(lines)

    def _find_nearest_gpus(self, gpus: int, must_fit: bool) -> list[int]:
        """Returns the nearest GPU counts below and above `gpus` that keep the global batch size.

        If `gpus` is more than one node, the nearest such counts that fill whole nodes are included
        too.
        """
        # Above this, a count would be of no help to someone who has `gpus`.
        limit = min(max(2 * gpus, self.old_job.world_size or 0, GPUS_IN_A_NODE), MOST_RANKS)
        ranges = [range(gpus - 1, 0, -1), range(gpus + 1, limit + 1)]
        searches: list[Iterable[int]] = list(ranges)
        if gpus > GPUS_IN_A_NODE:
            for counts in ranges:
                searches.append([count for count in counts if count % GPUS_IN_A_NODE == 0])

        nearest_counts = set()
        for search in searches:
            for count in search:
                if self._can_keep_batch(count, must_fit):
                    nearest_counts.add(count)
                    break
        return sorted(nearest_counts)

    def _can_keep_batch(self, gpus: int, must_fit: bool) -> bool:
        for candidate in list_candidates(self.old_job, self.model, gpus, keeps_batch=True):
            try:
                plan = self._try_candidate(candidate)
            except InputError:
                continue
            fits = not must_fit or self.fits_in_memory(plan)
            if fits and self.old_job.keeps_batch(plan.arguments):
                return True
        return False

    def _list_reasons(self, refusals: list[tuple[JobArguments, str]]) -> list[str]:
        """Returns the causes of the first few refusals, without their advice on flags."""
        # Refusals of candidates with a new ep are left out. The same degrees were also tried
        # without ep, and that refusal is easier for the user to follow.
        familiar_eps = (1, self.old_job.arguments.degrees.ep)
        problems = [problem for job, problem in refusals if job.degrees.ep in familiar_eps]
        causes = dict.fromkeys(problem.splitlines()[0] for problem in problems)
        return [f"- {cause}" for cause in causes][:_MOST_LISTED_REFUSALS]
