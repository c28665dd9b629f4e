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
from ...evidence.family import SOME_TRAINER
from ...evidence.owners import told_dealing
from ...families.catalog import family_of
from ...families.entries import in_family_order
from ...model.facts import Doubt, proved, recorded
from ...model.job import Job
from ...model.model import WEIGHT, Model, Parameter, Twin, Value
from ...model.tensor import Tensor
from ..common import trainer_files
from ..common.layout import Listed
from ..common.optimizer_file import MASTERS
from ..common.side_files import read_side_files, with_scheduler
from ..common.source import Source
from . import extras, stages, strategy
from .dialect import (
    BY_KEY,
    BY_NAME,
    EMA_FOLDER,
    FOLDERS,
    MASTER_FOLDER,
    MASTER_ROLE,
    MODEL_FOLDER,
    STATE_FOLDER,
    how_state_is_found,
)
from .gather import METADATA_NAME, Gathered, gather_folder
from .states import NAMED_SLOT, State, by_parameter, tensor_name

_TRAINER_FILE = re.compile(r"training_args\.bin|trainer_state\.\w+|saved_signal_\d+")


def recognises(source: Source) -> bool:
    if source.lone_file:
        return False
    if any(METADATA_NAME.fullmatch(name) or name.endswith(".distcp") for name in source.names):
        return True
    return any(next((root / MODEL_FOLDER).glob("*.metadata"), None) for root in source.roots)


def awaited(source: Source, wants_optimizer: bool) -> str:
    is_flat = MODEL_FOLDER.rstrip("/") not in source.names
    is_trainers = not is_flat and any(map(_TRAINER_FILE.fullmatch, source.names))
    begun = [folder for folder in FOLDERS if folder.rstrip("/") in source.names]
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
    hints, (model, job) = source.hints, read_side_files(source, "flex")
    model = with_scheduler(model, source)
    _note_state_beside(source)
    tensors, masters, folders, ranks = _gather(source)
    states, spelling = by_parameter(tensors, masters)
    extras.add_ema(states, source)
    is_by_name = spelling.get("state") == BY_NAME
    dealing = told_dealing(
        hints, "stage3" if is_by_name else strategy.sharding_kind(states.values())
    )
    if dealing.value.kind == "stage3" and spelling.get("state") == BY_KEY:
        spelling["stage3"] = BY_KEY
    mp = strategy.tensor_degree(states, dealing.value.kind, hints.src_mp)
    parameters, doubt = _parameters(states, mp.value, source), None
    if any(map(extras.lacks_weight, parameters)):
        parameters, doubt = extras.with_weights_from_masters(parameters, model)
        spelling["weights"] = "omitted"
    parameters = _with_stacks_unflattened(parameters, spelling)
    job = replace(
        job,
        library=SOME_TRAINER if folders else job.library,
        keeps_ema=bool(folders),
        mp=mp,
        ep=proved(strategy.expert_degree(parameters, states, dealing.value.kind)),
        ranks=recorded(ranks),
        dealing=dealing,
        saves="whole tensors",
        dialect=job.dialect | spelling | ({"folders": " ".join(folders)} if folders else {}),
    )
    has_state = any(p.state.keys() - {WEIGHT} for p in parameters)
    is_in_order = ranks == 1 and "weights" not in spelling
    model = replace(model, has_key_order=is_in_order, has_optimizer=has_state)
    holders = {key: frozenset().union(*(g.ranks for g in s.values())) for key, s in states.items()}
    model, job = _settled(model, job, stages.stages_of(parameters, holders, hints), source)
    model = model.map(lambda _, parameter: parameter.in_parts(mp.value))
    return replace(model, caveat=_caveat(model, job) or doubt), replace(
        job, finds_state=how_state_is_found(job)
    )


def _note_state_beside(source: Source) -> None:
    root = source.roots[0]
    if f"{root.name}/" == MODEL_FOLDER and (root.parent / STATE_FOLDER).is_dir():
        source.notes.loss(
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
    folders = [folder for folder in FOLDERS if folder.rstrip("/") in source.names]
    folders *= not any(METADATA_NAME.fullmatch(name) for name in source.names)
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
                source.mismatch(f"{source}: {key} is in {folder} and in another folder too")
    return _Folders(tensors, masters, folders, ranks)


def _with_stacks_unflattened(
    parameters: list[Parameter], spelling: dict[str, str]
) -> list[Parameter]:
    stacks = {p.key: p for p in parameters if is_stacked(p.key)}
    shapes = unflattened({key: p.shape for key, p in stacks.items() if p.axis is None})
    if stacks:
        spelling["stacks"] = "flat" if shapes else "as they are"
    return [
        p.map_tensors(partial(Tensor.reshape, shape=shapes[p.key])) if p.key in shapes else p
        for p in parameters
    ]


def _parameters(states: Mapping[str, State], mp: int, source: Source) -> list[Parameter]:
    # Beside real names, a throw-away one marks a buffer. With no real ones it says nothing.
    has_real_names = any(not is_temporary(s[WEIGHT].name) for s in states.values() if WEIGHT in s)
    parameters = []
    for key, state in states.items():
        main = state.get(WEIGHT) or max(state.values(), key=lambda gathered: gathered.tensor.size)
        values: dict[str, Value] = {role: (gathered.tensor,) for role, gathered in state.items()}
        for role, (tensor,) in values.items():
            if tensor.shape != main.tensor.shape and tensor.size != 1:
                source.mismatch(f"{source}: {role} of {key} is {tensor}, but it is {main.tensor}")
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
    twins: list[Twin] = []
    model, job = settle(model, job, held, source.hints, twins)
    # The shared layer's own key holds one stage's values, so only the first stage's are its twin.
    first_stage = [p for layer in model.built_on(0) for p in layer.parameters]
    used = {tensor for p in first_stage for value in p.state.values() for tensor in value}
    for twin in twins:
        if not twin.label.startswith(SHARED):
            source.overlaps.append(twin)  # Keys that were taken for one tensor had better be.
        elif twin.used in used:
            source.twins.append(twin)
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
    shared = [layer.shared for layer in model.layers if layer.shared and layer.parameters[1:]]
    if shared and job.pp.value > 1 and job.vp.value == 1:
        text = f"the source holds the trained values of the shared layer {shared[0]}"
        return Doubt(
            text,
            "Each stage has a copy, and Paddle saves only one, which may be a copy that training "
            "never used. No flag can mend that.",
        )
    return None
