"""Makes a checkpoint of a flex folder, or of PaddleFormers' three."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from ...conventions.keys import SHARED
from ...conventions.names import is_temporary
from ...errors import some
from ...evidence import settle
from ...evidence.owners import told_dealing
from ...families.catalog import family_of
from ...families.entries import in_family_order
from ...model.facts import Doubt, proved, recorded
from ...model.job import Job
from ...model.model import WEIGHT, Model, Parameter, Twin, Value
from ..common import trainer_files
from ..common.layout import Listed
from ..common.side_files import read_side_files, with_scheduler
from ..common.source import Source
from . import stages, strategy
from .dialect import (
    BY_KEY,
    BY_NAME,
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
    return (("", key, whole.name, whole.tensor) for key, whole in _gather(source)[0].items())


def read(source: Source) -> tuple[Model, Job]:
    hints, (model, job) = source.hints, read_side_files(source, "flex")
    model = with_scheduler(model, source)
    tensors, folders, ranks = _gather(source)
    states, spelling = by_parameter(tensors)
    is_by_name = spelling.get("state") == BY_NAME
    dealing = told_dealing(
        hints, "stage3" if is_by_name else strategy.sharding_kind(states.values())
    )
    if dealing.value.kind == "stage3" and spelling.get("state") == BY_KEY:
        spelling["stage3"] = BY_KEY
    mp = strategy.tensor_degree(tensors.values(), dealing.value.kind, hints.src_mp)
    parameters = _parameters(states, mp.value, source)
    job = replace(
        job,
        mp=mp,
        ep=proved(strategy.expert_degree(parameters)),
        ranks=recorded(ranks),
        dealing=dealing,
        saves="whole tensors",
        dialect=job.dialect | folders | spelling,
    )
    model = replace(
        model, has_key_order=ranks == 1, has_optimizer=any(p.is_trained for p in parameters)
    )
    holders = {key: frozenset().union(*(g.ranks for g in s.values())) for key, s in states.items()}
    model, job = _settled(model, job, stages.stages_of(parameters, holders, hints), source)
    model = model.map(lambda _, parameter: parameter.in_parts(mp.value))
    return replace(model, caveat=_caveat(model, job)), replace(
        job, finds_state=how_state_is_found(job)
    )


def _gather(source: Source) -> tuple[dict[str, Gathered], dict[str, str], int]:
    """The tensors of all folders, the dialect's entry for the folders, and how many ranks saved."""
    folders = [folder for folder in FOLDERS if folder.rstrip("/") in source.names]
    is_flat = not folders or any(METADATA_NAME.fullmatch(name) for name in source.names)
    tensors: dict[str, Gathered] = {}
    dialect = {} if is_flat else {"folders": " ".join(folders)}
    for folder in [""] if is_flat else folders:
        found, ranks = gather_folder(source, folder)
        for key, gathered in found.items():
            if folder == MASTER_FOLDER and key in tensors:  # under its weight's very key
                key = f"{key}.{MASTER_ROLE}"
                gathered = gathered._replace(nesting=(key,))
            if tensors.setdefault(key, gathered) is not gathered:
                source.mismatch(f"{source}: {key} is in {folder} and in another folder too")
    return tensors, dialect, ranks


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
        parameters.append(Parameter(key, name, values, axis=strategy.split_axis(main, mp)))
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
        text = f"of the stages' copies of {shared[0]}, Paddle saved the trained ones"
        return Doubt(
            text, "Flex keeps one copy, and may pick an unused one. No flag can mend that."
        )
    return None
