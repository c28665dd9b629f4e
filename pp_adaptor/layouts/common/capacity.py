"""Makes a target's Job of the user's request, within what a layout can hold."""

from __future__ import annotations

from dataclasses import dataclass

from msgspec.structs import replace

from ...errors import InputError, Problems, either
from ...evidence import owners
from ...evidence.family import libraries_with, roots_by_library, usual_library
from ...families.catalog import TRANSFORMERS, libraries
from ...model.facts import Fact, assumed, given, given_or, proved
from ...model.files import LayoutFiles
from ...model.job import Degrees, ExpertNumbers, Job, KeyStyle, TensorNaming
from ...model.model import Model
from ...model.notes import Notes
from ...model.request import Request
from ...model.sharding import ShardingKind
from ...option_types import MOST_RANKS

_EXPERT_NUMBERS = (
    "If each rank counts its own from 0, pass --dst_experts local. If each holds them all, "
    "pass --dst_experts replicated."
)
_DESCRIBE_BUILDS = "Pass --config, or a --family with a libraries section."


@dataclass(frozen=True)
class Capacity:
    """What a layout can hold."""

    files_type: type[LayoutFiles]
    degrees: tuple[str, ...] = ()
    sharding_kinds: tuple[ShardingKind, ...] = ("v1",)
    keeps_degrees: bool = True
    """A degree that is not given stays as it is, where the source records it. Otherwise it is 1."""

    @property
    def layout(self) -> str:
        return self.files_type.layout

    def job(self, model: Model, pattern: Job, request: Request, notes: Notes) -> Job:
        kind = self._sharding_kind(pattern, request, notes)
        library = _library(model, pattern, request)
        job = Job(
            files=pattern.get_layout_files(self.files_type),
            library=library,
            runs_trainer=pattern.runs_trainer and library.value == pattern.library.value,
            key_style=given_or(request.dst_keys, assumed(pattern.key_style.value)),
            naming=TensorNaming(rules_out_sequence_parallel=request.no_sequence_parallel),
            sharding_plan=owners.choose_target_plan(
                pattern.sharding_plan, kind, request.owners, request.bucket_mb
            ),
            experts=given_or(request.dst_experts, assumed(pattern.experts.value)),
        )
        return job.replace_parallelism(**self._degrees(pattern, request, notes))

    def _degrees(self, pattern: Job, request: Request, notes: Notes) -> dict[str, Fact[int]]:
        is_recorded = self.keeps_degrees and pattern.files.is_per_rank
        kept = pattern.degrees if is_recorded or request.like else Degrees()
        problems, found = Problems(), {}
        for name, usual in kept.as_dict().items():
            told = request.degrees.get(name)
            found[name] = given_or(told, assumed(usual)) if name in self.degrees else proved(1)
            is_known = request.like and (is_recorded or name in ("mp", "vp"))
            if is_known and told not in (None, usual):
                problems.add(
                    f"--dst_{name} is {told}, but the --like checkpoint has {name}={usual}\n"
                    "Leave the flag out."
                )
        if found["pp"].value == 1 < found["vp"].value:
            if "vp" in request.degrees:
                problems.add(
                    f"--dst_vp {found['vp'].value} needs a pipeline\nPass --dst_pp 2 or more."
                )
            notes.add_notice("vp becomes 1: a single stage has no virtual stages")
            found["vp"] = proved(1)
        problems.raise_any()
        return found

    def _sharding_kind(self, pattern: Job, request: Request, notes: Notes) -> ShardingKind:
        kind, told = pattern.sharding_plan.value.kind, request.dst_sharding_kind
        if told and told not in self.sharding_kinds:
            raise InputError(
                f"the {self.layout} layout is not written as {told}\n"
                f"Choose --dst_sharding_kind {either(self.sharding_kinds)}."
            )
        has_no_pipeline = kind in ("stage2", "stage3") and request.degrees.get("pp", 1) > 1
        # In flex, stage3 means a ShardingStage3 job. A group-sharded one loads state as V1 keys it.
        is_other_stage3 = kind == "stage3" and pattern.layout != self.layout
        if told or (kind in self.sharding_kinds and not has_no_pipeline and not is_other_stage3):
            return told or kind
        if "sharding" in self.degrees:
            notes.add_notice(f"the source is sharded as {kind}, and the target as stage 1 V1")
        return "v1"

    def rank_by_rank(self, model: Model, pattern: Job, request: Request, notes: Notes) -> Job:
        """For a layout that has files for each rank, expert ranks included."""
        job = self.job(model, pattern, request, notes)
        self.check_ranks(job, job.degrees.world_size * job.ep.value, request)
        if model.has_optimizer and not request.drops_optimizer and job.sharding.value > 1:
            job = replace(job, sharding_plan=owners.relied_on(job.sharding_plan, model, notes))
        if job.ep.value > 1 == pattern.ep.value and not request.dst_experts:
            numbers: ExpertNumbers = job.experts.value
            text = f"the target job's expert numbers are {numbers}"
            job = replace(job, experts=assumed(numbers, text, _EXPERT_NUMBERS))
            notes.rely_on(job.experts)
        notes.assume(model.caveat)
        return job

    def check_ranks(self, job: Job, ranks: int, request: Request) -> None:
        if ranks > MOST_RANKS:
            raise InputError(
                f"{job.degrees} is {ranks:,} ranks, and at most {MOST_RANKS:,} are written"
            )
        if request.dst_world_size not in (None, ranks):
            raise InputError(
                f"--dst_world_size is {request.dst_world_size}, "
                f"but {job.degrees} is {ranks} ranks\n"
                f"In the {self.layout} layout, name the degrees themselves."
            )

    def model_keys(self, request: Request) -> Fact[KeyStyle]:
        if request.dst_keys == "pipeline":
            raise InputError(
                f"the {self.layout} layout has the unpipelined model's keys\nLeave out --dst_keys."
            )
        return given("model")


def _library(model: Model, pattern: Job, request: Request) -> Fact[str]:
    told, builders = request.dst_library, roots_by_library(model)
    if told in (None, pattern.library.value):
        is_pytorch = pattern.library.value == TRANSFORMERS
        return assumed(usual_library(model, trainer=True)) if is_pytorch else pattern.library
    if not told or told not in builders:
        whose = f"the family {model.family.value}" if model.family.value else "a model of no family"
        advice = f"Choose --dst_library {either(builders)}." if builders else _DESCRIBE_BUILDS
        raise InputError(f"nothing says how {told} builds {whose}\n{advice}")
    return given(told)


def assign_trainer(model: Model, job: Job, request: Request) -> Job:
    """Returns the job with a library that has a Trainer, for a layout that only Trainers read."""
    if libraries()[job.library.value].trainer:
        return replace(job, runs_trainer=True)
    if request.dst_library:
        raise InputError(
            f"{request.dst_library} has no Trainer to read the {job.layout} layout\n"
            "Pass --dst_layout fleet or flex, or leave out --dst_library."
        )
    fitting = [*libraries_with(model.full_keys(), model), usual_library(model, trainer=True)]
    library = next(name for name in fitting if libraries()[name].trainer)
    return replace(job, library=assumed(library), runs_trainer=True)
