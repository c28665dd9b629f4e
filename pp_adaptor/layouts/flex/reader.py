"""Makes a checkpoint of a flex folder, or of PaddleFormers' three."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from ...conventions.keys import SHARED
from ...conventions.names import counters, is_temporary
from ...conventions.stacks import is_stacked, unflattened
from ...errors import some
from ...evidence import settle
from ...evidence.owners import make_hinted_plan
from ...families.catalog import family_of
from ...families.entries import in_family_order
from ...model.facts import Doubt, proved, recorded
from ...model.files import FlexFiles
from ...model.job import Job
from ...model.model import WEIGHT, Duplicate, Model, Optimizer, Parameter, Value
from ...model.sharding import Stage3
from ...model.tensor import Tensor
from ..common import trainer_files
from ..common.layout import Listed
from ..common.optimizer_file import MASTERS
from ..common.side_files import add_scheduler, read_scheduler, read_side_files
from ..common.source import Source
from . import extras, stages, strategy
from .dialect import (
    EMA_FOLDER,
    FOLDERS,
    MASTER_FOLDER,
    MASTER_ROLE,
    MODEL_FOLDER,
    STATE_FOLDER,
    choose_state_keys,
)
from .gather import METADATA_NAME, Gathered, gather_folder
from .states import NAMED_SLOT, TensorsByRole, by_parameter, tensor_name

_TRAINER_FILE = re.compile(r"training_args\.bin|trainer_state\.\w+|saved_signal_\d+")


def recognises(source: Source) -> bool:
    if source.lone_file:
        return False
    if any(METADATA_NAME.fullmatch(name) or name.endswith(".distcp") for name in source.top_names):
        return True
    return any(next((root / MODEL_FOLDER).glob("*.metadata"), None) for root in source.roots)


def awaited(source: Source, wants_optimizer: bool) -> str:
    is_flat = MODEL_FOLDER.rstrip("/") not in source.top_names
    is_trainers = not is_flat and any(map(_TRAINER_FILE.fullmatch, source.top_names))
    begun = [folder for folder in FOLDERS if folder.rstrip("/") in source.top_names]
    for folder in [""] if is_flat else FOLDERS if is_trainers and wants_optimizer else begun:
        names = (name.removeprefix(folder) for name in source.files if name.startswith(folder))
        if not any(map(METADATA_NAME.fullmatch, names)):
            return f"{folder}0.metadata"
    ranks = sum(n.startswith(STATE_FOLDER) and n.endswith(".distcp") for n in source.files)
    return trainer_files.awaited(source, wants_optimizer, ranks) if is_trainers else ""


def whole_tensors(source: Source) -> Iterator[Listed]:
    """A file's own would be mere fragments."""
    for folder, tensors in (
        ("", _gather(source).tensors),
        (EMA_FOLDER, extras.ema_tensors(source)),
    ):
        yield from ((folder, key, whole.name, whole.tensor) for key, whole in tensors.items())


def read(source: Source) -> tuple[Model, Job]:
    hints = source.hints
    model, job = read_side_files(source, FlexFiles())
    scheduler = read_scheduler(source)
    _note_state_beside(source)
    tensors, masters, folders, ranks = _gather(source)
    states, files = by_parameter(tensors, masters)
    files = replace(files, folders=tuple(folders), has_config=job.files.has_config)
    extras.add_ema(states, source)
    is_by_name = files.saved_state_by == "name"
    plan = make_hinted_plan(
        hints, "stage3" if is_by_name else strategy.sharding_kind(states.values())
    )
    if isinstance(plan.value, Stage3) and files.saved_state_by == "key":
        files = replace(files, stage3_uses_keys=True)
    mp = strategy.tensor_degree(states, plan.value, hints.src_mp)
    parameters, doubt = _parameters(states, mp.value, source), None
    if any(map(extras.lacks_weight, parameters)):
        parameters, doubt = extras.with_weights_from_masters(parameters, model)
        files = replace(files, omits_weights=True)
    parameters, has_flat_stacks = _unflatten_stacks(parameters)
    files = replace(files, has_flat_stacks=has_flat_stacks)
    ep = proved(strategy.expert_degree(parameters, states, plan.value))
    job = replace(job, files=files, runs_trainer=bool(folders), sharding_plan=plan)
    job = job.replace_parallelism(mp=mp, ep=ep, rank_count=recorded(ranks))
    if any(p.state.keys() - {WEIGHT} for p in parameters):
        model = replace(model, optimizer=Optimizer())
    model = add_scheduler(model, scheduler, source)
    model = replace(model, has_key_order=ranks == 1 and not files.omits_weights)
    holders = {key: frozenset().union(*(g.ranks for g in s.values())) for key, s in states.items()}
    model, job = _settled(model, job, stages.stages_of(parameters, holders, hints), source)
    model = model.map_parameters(lambda _, parameter: parameter.split_into_parts(mp.value))
    return replace(model, caveat=_caveat(model, job) or doubt), choose_state_keys(job)


def _note_state_beside(source: Source) -> None:
    root = source.roots[0]
    if f"{root.name}/" == MODEL_FOLDER and (root.parent / STATE_FOLDER).is_dir():
        source.notes.add_loss(
            f"the optimizer state in {root.parent / STATE_FOLDER} is left out\n"
            "To keep it, pass the folder above as the source."
        )


class _Folders(NamedTuple):
    tensors: dict[str, Gathered]
    masters: set[str]
    names: list[str]
    """Empty for a checkpoint that is one folder."""
    ranks: int


def _gather(source: Source) -> _Folders:
    folders = [folder for folder in FOLDERS if folder.rstrip("/") in source.top_names]
    folders *= not any(METADATA_NAME.fullmatch(name) for name in source.top_names)
    tensors: dict[str, Gathered] = {}
    masters = set()
    for folder in folders or [""]:
        found, ranks = gather_folder(source, folder)
        for key, gathered in found.items():
            if folder == MASTER_FOLDER and key in tensors:  # under its weight's very key
                key = f"{key}.{MASTER_ROLE}"
                gathered = gathered._replace(nesting=(key,))
            if folder == MASTER_FOLDER and not counters(key.rpartition(MASTERS + ".")[2]):
                masters.add(key)
            if tensors.setdefault(key, gathered) is not gathered:
                source.add_mismatch(f"{source}: {key} is in {folder} and in another folder too")
    return _Folders(tensors, masters, folders, ranks)


def _unflatten_stacks(parameters: list[Parameter]) -> tuple[list[Parameter], bool | None]:
    """Gives expert stacks three axes, and tells whether they were flat, if there are any."""
    stacks = {p.key: p for p in parameters if is_stacked(p.key)}
    shapes = unflattened({key: p.shape for key, p in stacks.items() if p.axis is None})
    if not stacks:
        return parameters, None
    parameters = [
        p.map_tensors(partial(Tensor.reshape, shape=shapes[p.key])) if p.key in shapes else p
        for p in parameters
    ]
    return parameters, bool(shapes)


def _parameters(states: Mapping[str, TensorsByRole], mp: int, source: Source) -> list[Parameter]:
    # Beside real names, a throw-away one marks a buffer. With no real ones it says nothing.
    has_real_names = any(not is_temporary(s[WEIGHT].name) for s in states.values() if WEIGHT in s)
    parameters = []
    for key, state in states.items():
        main = state.get(WEIGHT) or max(state.values(), key=lambda gathered: gathered.tensor.size)
        values: dict[str, Value] = {role: (gathered.tensor,) for role, gathered in state.items()}
        for role, (tensor,) in values.items():
            if tensor.shape != main.tensor.shape and tensor.size != 1:
                source.add_mismatch(
                    f"{source}: {role} of {key} is {tensor}, but it is {main.tensor}"
                )
        name = tensor_name(state)
        if is_temporary(name) and not has_real_names:
            name = ""
        axis = None if strategy.is_cut_by_experts(key, main) else strategy.split_axis(main, mp)
        parameters.append(Parameter(key, name, values, axis=axis))
    source.problems.raise_any()
    return parameters


def _settled(
    model: Model, job: Job, held: list[list[Parameter]], source: Source
) -> tuple[Model, Job]:
    if stages.names_mislead(held):
        held = [[replace(p, name="") for p in stage] for stage in held]
    duplicates: list[Duplicate] = []
    model, job = settle(model, job, held, source.hints, duplicates)
    # The shared layer's own key holds one stage's values, so it duplicates only the first stage's.
    first_stage = [p for layer in model.list_built_layers(0) for p in layer.parameters]
    used = {tensor for p in first_stage for value in p.state.values() for tensor in value}
    for duplicate in duplicates:
        if not duplicate.label.startswith(SHARED):
            source.overlaps.append(duplicate)  # Keys that were taken for one tensor had better be.
        elif duplicate.used in used:
            source.duplicates.append(duplicate)
    # The metadata lists the experts of several ranks rank by rank, after all else.
    if job.ep.value > 1 and (family := family_of(model, job)):
        model = in_family_order(model, family, job.mp.value)
    return model, job


def _caveat(model: Model, job: Job) -> Doubt | None:
    """What stands in the way of another layout."""
    if unlinked := [key for key, _ in model.parameters() if NAMED_SLOT.fullmatch(key)]:
        text = f"nothing in the files says whose optimizer state this is: {some(unlinked, 2)}"
        return Doubt(text, "Pass --dst_layout flex, which keeps the keys as they are.", True)
    if lacking := [key for key, p in model.parameters() if WEIGHT not in p.state]:
        text = f"the checkpoint has optimizer state, but no weights, for {some(lacking, 2)}"
        return Doubt(text, "Pass --dst_layout flex, or a folder that has both.", True)
    shared = [
        layer.shared_name for layer in model.layers if layer.shared_name and layer.parameters[1:]
    ]
    if shared and job.pp.value > 1 and job.vp.value == 1:
        text = f"the source holds the trained values of the shared layer {shared[0]}"
        return Doubt(
            text,
            "Each stage has a copy, and Paddle saves only one, which may be a copy that training "
            "never used. No flag can mend that.",
        )
    return None
