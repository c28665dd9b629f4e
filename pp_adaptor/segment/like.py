"""Takes keys, names and stages from the target job: from its code, or from a checkpoint of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from ..changes.optimizer_state import widened, with_zero_state
from ..changes.precision import cast_one
from ..conventions import cuts
from ..errors import InputError, Problems, some
from ..model.dtypes import FLOATS, HALF
from ..model.facts import Doubt
from ..model.job import Job
from ..model.model import EMA, MASTER, WEIGHT, Layer, Model, OptimizerEntry, Parameter
from ..model.notes import Notes
from .pairing import Placed, Tied, pair, pair_a_stage
from .replicas import Replicas
from .ties import one_of


class Example(NamedTuple):
    """The model as the target job holds it. Its values do not matter."""

    model: Model
    job: Job
    is_live: bool = False
    """It comes from the job's own code, and not from a checkpoint of the job."""
    only_stage: int | None = None
    """The stage of the running rank that it comes from, if the job has others too."""
    is_running: bool = False
    """It is about to be loaded, so each weight takes the type that it has."""

    @property
    def title(self) -> str:
        return "the job's model" if self.is_live else "the --like checkpoint"

    def lies_here(self, source: Model, old: Job) -> Callable[[Layer], bool]:
        """Tells which of the source's layers are sure to belong to the example's stages."""
        job, stage = self.job, self.only_stage
        numbers = {index: number for number, index in enumerate(old.pipeline.blocks.value)}
        own = {layer.index for layer in self.model.layers}
        shared = {layer.shared_name for layer in self.model.layers}
        blocks, pp = job.pipeline.blocks.value, job.pp.value

        def is_here(layer: Layer) -> bool:
            if stage is None or layer.shared_name:
                return stage is None or layer.shared_name in shared
            if source.has_pipeline_keys and self.model.has_pipeline_keys:
                return (
                    cuts.stage_of(
                        job.pipeline.cuts.value, layer.index, pp, job.pipeline.is_dualpipe.value
                    )
                    == stage
                )
            number = numbers.get(layer.index)
            if number is not None and number >= len(blocks):
                return stage == pp - 1
            return number is not None and blocks[number] in own

        return is_here


def after_example(
    model: Model,
    source: Job,
    target: Job,
    example: Example,
    keeps_optimizer: bool,
    replicas: Replicas,
    notes: Notes,
) -> tuple[Model, Job]:
    """`model` is already split as the example is."""
    like, job, problems = example.model, example.job, Problems()
    taken: dict[tuple[int, str], Parameter] = {}
    for ours, theirs in _pairs(model, source, example, problems):
        for use, parameter in zip(theirs.uses, _copies(ours, theirs, replicas, notes)):
            if example.is_live:
                parameter = _typed_for(use, parameter, example.is_running, notes)
            _check_fit(ours.first.key, parameter, use, example, problems)
            if model.has_optimizer and like.has_optimizer:
                parameter = _with_state_of(parameter, use, use is theirs.first, model, notes)
            wanted = use.parameter
            if keeps_optimizer and wanted.optimizer_entry:
                _check_slots(parameter, wanted.optimizer_entry, problems)
            taken[use.layer.index, use.key] = replace(
                parameter,
                key=wanted.key,
                name=wanted.name,
                tied_to=wanted.tied_to,
                optimizer_entry=wanted.optimizer_entry,
            )
    problems.raise_any()
    layers = (
        e.replace_parameters(taken[e.index, e.prefix + p.key] for p in e.parameters)
        for e in like.layers
    )
    model = replace(
        model, has_pipeline_keys=like.has_pipeline_keys, has_tied_head=like.has_tied_head
    )
    target = target.replace_pipeline(
        entry_count=job.pipeline.entry_count,
        blocks=job.pipeline.blocks,
        shared_uses=job.pipeline.shared_uses,
        cuts=job.pipeline.cuts,
        is_dualpipe=job.pipeline.is_dualpipe,
    )
    return model.replace_layers(layers), target


def _pairs(
    model: Model, source: Job, example: Example, problems: Problems
) -> list[tuple[Tied, Tied]]:
    blocks = source.pipeline.blocks.value, example.job.pipeline.blocks.value
    pairing = (pair if example.only_stage is None else pair_a_stage)(model, example.model, blocks)
    is_here = example.lies_here(model, source)
    if unplaced := some(t.first.key for t in pairing.only_first if is_here(t.first.layer)):
        problems.add(f"{example.title} has no place for {unplaced}")
    if unfilled := some(tied.first.key for tied in pairing.only_second):
        problems.add(f"the source lacks what {example.title} has as {unfilled}")
    return pairing.pairs


def _typed_for(use: Placed, parameter: Parameter, casts_to_fit: bool, notes: Notes) -> Parameter:
    ours, theirs = parameter.main_tensor.dtype, use.parameter.main_tensor.dtype
    if casts_to_fit and ours != theirs and ours in FLOATS and theirs in FLOATS:
        if theirs in HALF or ours == "float64":
            notes.add_loss(f"weights are rounded to {theirs}")
        return cast_one(parameter, theirs)
    if ours in HALF and theirs == "float32":
        text = f"the job casts its model to {ours} after the function has built it"
        notes.assume(Doubt(text, "If so, cast it in the function. If not, pass --dtype float32."))
    return parameter


def _check_fit(
    key: str, parameter: Parameter, use: Placed, example: Example, problems: Problems
) -> None:
    ours, theirs = parameter.main_tensor, use.parameter.main_tensor
    is_cast_later = example.is_live and ours.dtype in HALF and theirs.dtype == "float32"
    is_mistyped = ours.dtype != theirs.dtype and not is_cast_later
    if is_mistyped or ours.shape != theirs.shape:
        advice = "\nPass --dtype." * is_mistyped
        problems.add(f"{key} would be {ours}, but in {example.title} {use.key} is {theirs}{advice}")


def _check_slots(parameter: Parameter, optimizer_entry: OptimizerEntry, problems: Problems) -> None:
    saved = parameter.slots
    if (
        saved
        and optimizer_entry.is_trainable
        and optimizer_entry.slots is not None
        and saved != {*optimizer_entry.slots}
    ):
        problems.add(
            f"the source has the slots {some(sorted(saved), 8)}, but the job's optimizer keeps "
            f"{some(sorted(optimizer_entry.slots), 8) or 'none'}\n"
            "Pass --weights_only to start that optimizer anew."
        )


def _copies(ours: Tied, theirs: Tied, replicas: Replicas, notes: Notes) -> list[Parameter]:
    """A copy for each of their uses: each stage's own if both have as many, and otherwise one."""
    own = [use.parameter for use in ours.uses]
    if len(own) == len(theirs.uses) and theirs.is_apart:
        return own
    merged = own[0]
    for later in own[1:]:
        merged = one_of(ours.first.key, merged, later, replicas, notes)
    return [merged] * len(theirs.uses)


def _with_state_of(
    parameter: Parameter, use: Placed, is_first: bool, model: Model, notes: Notes
) -> Parameter:
    """A later use has optimizer state only if the target job saves some for it."""
    if use.parameter.is_trained and not parameter.is_trained:
        notes.add_notice(
            f"{use.key} gets zero slots: the target job has state for it, and the source none"
        )
        return with_zero_state(parameter, model)
    if parameter.is_trained and not use.parameter.is_trained and not is_first:
        return replace(parameter, state={WEIGHT: parameter.state[WEIGHT]})
    if parameter.is_trained and use.parameter.is_trained:
        return _with_same_slots(parameter, use, notes)
    return parameter


def _with_same_slots(parameter: Parameter, use: Placed, notes: Notes) -> Parameter:
    ours, theirs = parameter.state.keys() - {EMA}, use.parameter.state.keys() - {EMA}
    if theirs - ours == {MASTER} and ours < theirs:
        notes.add_notice("the target job has master weights, so they are made from the weights")
        return replace(parameter, state=parameter.state | {MASTER: widened(parameter)})
    if ours != theirs:
        raise InputError(
            f"{use.key} has {some(sorted(ours), 8)} in the source, "
            f"but {some(sorted(theirs), 8)} in --like\n"
            "The target job has another optimizer, or other options for it."
        )
    return parameter
