"""Makes a checkpoint of a flex folder, or of PaddleFormers' three."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from ...conventions.names import is_temporary
from ...errors import some
from ...families.catalog import family_of
from ...model.checkpoint import WEIGHT, Checkpoint, Degrees, Parameter, Sharding, Twin, Value
from ...model.notes import Guess
from ...model.tensor import Tensor
from ...rules import model_keys
from ...rules.pipeline_keys import SHARED
from ...rules.stages import arrange
from .. import trainer_files
from ..side_files import read_base, with_scheduler
from ..source import Source
from . import stages, strategy
from .dialect import (
    BY_KEY,
    BY_NAME,
    FOLDERS,
    MASTER_FOLDER,
    MASTER_ROLE,
    MODEL_FOLDER,
    STATE_FOLDER,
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


def whole_tensors(source: Source) -> Iterator[tuple[str, str, Tensor]]:
    tensors, _ = _gather(source)
    return ((key, gathered.name, gathered.tensor) for key, gathered in tensors.items())


def read(source: Source) -> Checkpoint:
    hints, base = source.hints, with_scheduler(read_base(source, "flex"), source)
    tensors, dialect = _gather(source)
    states, spelling = by_parameter(tensors)
    kind = hints.src_sharding_kind or (
        "stage3" if spelling.get("state") == BY_NAME else strategy.sharding_kind(states.values())
    )
    if kind == "stage3" and spelling.get("state") == BY_KEY:
        spelling["stage3"] = BY_KEY
    mp, mp_guess = strategy.tensor_degree(tensors.values(), kind, hints.src_mp)
    parameters = _parameters(states, mp, source)
    base = replace(
        base,
        degrees=Degrees(mp=mp, ep=strategy.expert_degree(parameters)),
        joined=True,
        ordered=dialect["ranks"] == "1",
        has_optimizer=any(parameter.is_trained for parameter in parameters),
        sharding=Sharding(kind, hints.owners or "sorted", hints.bucket_mb or 256),
        dialect=base.dialect | dialect | spelling,
        guesses={"mp": mp_guess} if mp_guess else {},
    )
    ranks = {
        key: frozenset(rank for gathered in state.values() for rank in gathered.ranks)
        for key, state in states.items()
    }
    return _with_doubts(_arranged(base, stages.stages_of(parameters, ranks, hints), source))


def _gather(source: Source) -> tuple[dict[str, Gathered], dict[str, str]]:
    """The tensors of all folders, and the dialect's entries for the folders and the ranks."""
    folders = [folder for folder in FOLDERS if folder.rstrip("/") in source.names]
    is_flat = not folders or any(METADATA_NAME.fullmatch(name) for name in source.names)
    tensors: dict[str, Gathered] = {}
    dialect = {} if is_flat else {"folders": " ".join(folders)}
    for folder in [""] if is_flat else folders:
        found, ranks = gather_folder(source, folder)
        dialect["ranks"] = str(ranks)
        for key, gathered in found.items():
            if folder == MASTER_FOLDER and key in tensors:  # under its weight's very key
                key = f"{key}.{MASTER_ROLE}"
                gathered = gathered._replace(nesting=(key,))
            if tensors.setdefault(key, gathered) is not gathered:
                source.mismatch(f"{source}: {key} is in {folder} and in another folder too")
    return tensors, dialect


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


def _arranged(base: Checkpoint, held: list[list[Parameter]], source: Source) -> Checkpoint:
    if stages.names_mislead(held):
        held = [[replace(p, name="") for p in stage] for stage in held]
    twins: list[Twin] = []
    checkpoint = arrange(base, held, source.hints, twins)
    # The shared layer's own key holds one stage's values, so only the first stage's are its twin.
    first_stage = [p for layer in checkpoint.built_on(0) for p in layer.parameters]
    used = {tensor for p in first_stage for value in p.state.values() for tensor in value}
    for twin in twins:
        if not twin.label.startswith(SHARED):
            source.overlaps.append(twin)  # Keys that were taken for one tensor had better be.
        elif twin.used in used:
            source.twins.append(twin)
    return _with_experts_in_order(checkpoint)


def _with_experts_in_order(checkpoint: Checkpoint) -> Checkpoint:
    """The metadata lists the experts of several ranks rank by rank, after all else."""
    family, mp = family_of(checkpoint), checkpoint.degrees.mp
    if family is None or checkpoint.degrees.ep == 1:
        return checkpoint
    layers = (model_keys.in_family_order(layer, family, mp) for layer in checkpoint.layers)
    return checkpoint.with_layers(layers)


def _with_doubts(checkpoint: Checkpoint) -> Checkpoint:
    doubt = _doubt(checkpoint)
    return replace(checkpoint, guesses=checkpoint.guesses | ({"form": doubt} if doubt else {}))


def _doubt(checkpoint: Checkpoint) -> Guess | None:
    """What stands in the way of another layout."""
    if unlinked := [key for key, _ in checkpoint.parameters() if NAMED_SLOT.fullmatch(key)]:
        text = f"nothing in the files says whose optimizer state this is: {some(unlinked, 2)}"
        return Guess(text, "--dst_layout flex, which keeps the keys as they are", True)
    if lacking := [key for key, p in checkpoint.parameters() if WEIGHT not in p.state]:
        text = f"the checkpoint has optimizer state, but no weights, for {some(lacking, 2)}"
        return Guess(text, "--dst_layout flex, or a folder that has both", True)
    shared = [layer.shared for layer in checkpoint.layers if layer.shared and layer.parameters[1:]]
    if shared and checkpoint.degrees.pp > 1 and checkpoint.degrees.vp == 1:
        text = f"of the stages' copies of {shared[0]}, Paddle saved the trained ones"
        return Guess(text, "no flag: flex keeps one copy, and may pick an unused one")
    return None
