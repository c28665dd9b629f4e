"""Tries a job by planning and running its conversion, without laying out or writing a file.

Such a *trial* applies the rules of the model: tp must divide its heads and its vocabulary, pp × vp
its layers, and ep its experts. It also yields what each of the job's stages would hold.

Every job gets its own target and its own list of steps, which is cheap. Running the steps is not,
so jobs share that work. The *joining* steps, up to the tensor-parallel split, hardly depend on the
job. The *splitting* steps run once for each tensor degree, and the *placing* steps once for each
pipeline at that degree.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from msgspec.structs import replace

from ..changes.lora_jobs import check_lora_target, mark_lora_job
from ..conventions.experts import make_indivisible_ep_error
from ..errors import InputError
from ..extract import Extraction
from ..families.catalog import load_libraries
from ..layouts import LAYOUTS
from ..layouts.common.layout import Layout, WriteContext
from ..model import steps
from ..model.arguments import JobArguments
from ..model.job import Job
from ..model.model import Model
from ..model.notes import Notes
from ..model.request import Request
from ..model.values import Reader
from ..segment.plan import plan_conversion
from ..segment.run import finish_work, run_steps, start_work
from ..segment.target import choose_layout, choose_target_job
from ..segment.work import Checkpoint, Work
from .memory import (
    ExpertDivision,
    RankMemory,
    Stage,
    list_distinct_stages,
    measure_fullest_rank,
)
from .pipelines import LibraryCut, PipeSettingValues, cut_as_library
from .thinning import ThinnedModel

Steps = list[steps.Step]

_Result = TypeVar("_Result")
_PLACEMENT_STEPS = (steps.SpellKeys, steps.PlaceOnStages)
_LAYOUT_OF_ANY_DEGREES = "flex"


class Converter(Protocol):
    """This is what the `adapt` command adds to a conversion's steps, before and after them."""

    def make_request(self, arguments: JobArguments, notes: Notes) -> Request:
        """Returns the request for a target that the job resumes from, or refuses the job."""

    def check_target(self, arguments: JobArguments, context: WriteContext) -> None:
        """Refuses a converted model that the job would not load."""


@dataclass(frozen=True)
class Trial:
    """This is what the converter has made of one job."""

    target: Job
    memory: RankMemory
    pipe_settings: PipeSettingValues
    """The job needs these other settings for its pipeline's cut."""
    is_cut_unevenly: bool
    notes: Notes

    @property
    def warnings(self) -> list[str]:
        return [notice for notice in self.notes.notices if notice.startswith("warning: ")]


class _Placement(NamedTuple):
    """This is the result of all the steps. Jobs that differ only in dp or sharding may share it."""

    stages: frozenset[Stage]
    cut: LibraryCut
    notes: Notes


class Trials:
    """This tries jobs on one checkpoint, and remembers the work that they have in common."""

    def __init__(
        self, source: Extraction, thinned: ThinnedModel, converter: Converter, reader: Reader
    ) -> None:
        self._source_job = source.job
        self._storage = source.storage
        self._thinned = thinned
        self._converter = converter
        self._reader = reader
        self._models_by_layout: dict[str, Model] = {}
        self._works: dict[Hashable, Work | InputError] = {}
        self._placements: dict[Hashable, _Placement | InputError] = {}

    def try_job(self, arguments: JobArguments) -> Trial:
        """Returns the trial of a job, or raises the InputError with which it is refused."""
        notes = Notes()
        request = self._converter.make_request(arguments, notes)
        layout = choose_layout(request, self._source_job)
        target, placement = self._convert(arguments, layout, request, notes)
        notes = _merge_notes(notes, placement.notes)
        running_job = target
        if "pp" not in layout.capacity.degrees:
            # These files load at any degrees, so their conversion says nothing of the job's ranks.
            running_job, placement = self._convert_for_ranks(arguments, request, target)

        experts = _divide_experts(arguments, target)
        self._check_expert_counts(experts.ep)
        sharding_plan = running_job.sharding_plan.value
        memory = measure_fullest_rank(
            placement.stages, arguments.degrees.sharding, sharding_plan, experts
        )
        return Trial(target, memory, placement.cut.new_settings, placement.cut.is_uneven, notes)

    def _check_expert_counts(self, ep: int) -> None:
        expert_counts = self._thinned.expert_counts
        for count in sorted(expert_counts):
            if count % ep:
                raise make_indivisible_ep_error(ep, count, "a layer", expert_counts)

    def _convert_for_ranks(
        self, arguments: JobArguments, request: Request, target: Job
    ) -> tuple[Job, _Placement]:
        """Tries the conversion into a layout that has all the job's degrees."""
        degrees = arguments.degrees
        request = replace(
            request,
            dst_layout=_LAYOUT_OF_ANY_DEGREES,
            dst_mp=degrees.mp,
            dst_pp=degrees.pp,
            dst_vp=degrees.vp,
            dst_sharding=degrees.sharding,
            dst_dp=degrees.dp,
            dst_ep=degrees.ep if load_libraries()[target.library.value].has_expert_degree else 1,
            dst_sharding_kind=arguments.sharding_kind or "v1",
            dst_world_size=None,
        )
        layout = LAYOUTS[_LAYOUT_OF_ANY_DEGREES]
        return self._convert(arguments, layout, request, Notes(), is_written=False)

    def _convert(
        self,
        arguments: JobArguments,
        layout: Layout,
        request: Request,
        notes: Notes,
        is_written: bool = True,
    ) -> tuple[Job, _Placement]:
        """Plans a conversion as `adapt` does, and runs the steps that no earlier job has run.

        `is_written` is false if the conversion only serves to measure the ranks' memory. The checks
        of a real target are then skipped.
        """
        if layout.name not in self._models_by_layout:
            model = mark_lora_job(self._thinned.model, self._source_job, layout.name, rules=())
            self._models_by_layout[layout.name] = model
        source = Checkpoint(self._models_by_layout[layout.name], self._source_job)
        target = choose_target_job(layout, source.model, source.job, request, notes)
        plan = plan_conversion(source, target, request)
        joining, splitting, placing = _group_steps(plan.steps)

        # Each cache key holds the steps so far, and the parts of the target that those steps read.
        degrees = target.degrees
        joining_key = (layout.name, repr(joining), degrees.mp > 1, degrees.ep > 1)
        splitting_key = (joining_key, repr(splitting), degrees.mp)
        placing_key: Hashable = (splitting_key, repr(placing), repr(target.key_style))
        if source.model.has_optimizer and degrees.sharding > 1:
            placing_key = (placing_key, repr(target.sharding_plan))

        def run_joining() -> Work:
            work = start_work(plan, source, request, self._reader, Notes())
            run_steps(joining, work)
            return work

        def run_splitting() -> Work:
            joined_work = _recall_or_run(self._works, joining_key, run_joining)
            work = _fork_work(joined_work, target, request)
            run_steps(splitting, work)
            return work

        def run_placing() -> _Placement:
            split_work = _recall_or_run(self._works, splitting_key, run_splitting)
            work = _fork_work(split_work, target, request)
            return self._place_on_stages(arguments, work, placing, is_written)

        return target, _recall_or_run(self._placements, placing_key, run_placing)

    def _place_on_stages(
        self,
        arguments: JobArguments,
        work: Work,
        placement_steps: Steps,
        is_written: bool,
    ) -> _Placement:
        cut = LibraryCut()
        for step in placement_steps:
            if isinstance(step, steps.PlaceOnStages):
                cut = cut_as_library(work, step.pipe_settings)
                if cut.stages and not is_written:
                    continue
                if step.pipe_settings is not None:
                    step = replace(step, pipe_settings=step.pipe_settings | cut.new_settings)
            run_steps([step], work)
        result = finish_work(work)
        if is_written:
            check_lora_target(result.model, self._source_job, result.job, work.notes)
            context = WriteContext(
                result.model, result.job, self._source_job, self._storage, work.request, work.notes
            )
            self._converter.check_target(arguments, context)

        model = result.model
        if cut.stages and result.job.files.has_whole_tensors:
            # Files of whole tensors may assign layers to any stage. The job's memory depends on how
            # its own Pipe class cuts the model, so that cut is measured.
            layers = zip(model.layers, cut.stages)
            model = model.replace_layers(replace(layer, stage=stage) for layer, stage in layers)
        stages = list_distinct_stages(model, result.job, self._thinned.experts_represented)
        if any(not stage_tensors for stage_tensors in stages):
            raise InputError(f"at pp={result.job.pp.value} a stage would have no weights")
        return _Placement(stages, cut, work.notes)


def _group_steps(all_steps: Steps) -> tuple[Steps, Steps, Steps]:
    """Divides the steps into the joining steps, the splitting steps and the placing steps."""

    def find_first(kinds: tuple[type, ...]) -> int:
        places = [place for place, step in enumerate(all_steps) if isinstance(step, kinds)]
        return min(places, default=len(all_steps))

    splitting_start = find_first((steps.SplitTensorParallel, *_PLACEMENT_STEPS))
    placing_start = find_first(_PLACEMENT_STEPS)
    return (
        all_steps[:splitting_start],
        all_steps[splitting_start:placing_start],
        all_steps[placing_start:],
    )


def _recall_or_run(
    results: dict[Hashable, _Result | InputError], key: Hashable, run: Callable[[], _Result]
) -> _Result:
    """Returns what `run` gave for this key, or raises its refusal. It runs once for each key."""
    if key not in results:
        try:
            results[key] = run()
        except InputError as refusal:
            results[key] = refusal
    result = results[key]
    if isinstance(result, InputError):
        raise InputError(*result.problems)
    return result


def _fork_work(work: Work, target: Job, request: Request) -> Work:
    """Returns a copy of a conversion's state, which goes on for another target."""
    notes = copy.deepcopy(work.notes)
    replicas = copy.copy(work.replicas)
    replicas.notes = notes
    return dataclasses.replace(work, target=target, request=request, notes=notes, replicas=replicas)


def _merge_notes(first: Notes, second: Notes) -> Notes:
    return Notes(
        assumptions=list(dict.fromkeys(first.assumptions + second.assumptions)),
        notices=list(dict.fromkeys(first.notices + second.notices)),
        losses=list(dict.fromkeys(first.losses + second.losses)),
    )


def _divide_experts(arguments: JobArguments, target: Job) -> ExpertDivision:
    """Returns over how many ranks the job deals its experts, and how many hold the same ones."""
    degrees = arguments.degrees
    if degrees.ep == 1:
        is_dealt_over_dp = arguments.deals_experts_over_dp and target.experts.value != "replicated"
        return ExpertDivision(degrees.dp if is_dealt_over_dp else 1, degrees.sharding)
    if load_libraries()[target.library.value].has_expert_degree:
        stage_rank_count = arguments.world_size // degrees.pp
        return ExpertDivision(degrees.ep, stage_rank_count // degrees.ep)
    return ExpertDivision(degrees.ep, max(degrees.sharding // degrees.ep, 1))
