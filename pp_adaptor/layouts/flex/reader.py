"""Tells the weights of a flex checkpoint from their optimizer state."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from ...errors import some
from ...model.checkpoint import (
    MASTER,
    WEIGHT,
    Checkpoint,
    Degrees,
    Parameter,
    Sharding,
    Twin,
    Value,
)
from ...model.notes import Guess
from ...model.tensor import Tensor
from ...rules import model_keys
from ...rules.family import family_of
from ...rules.names import is_temporary
from ...rules.stages import arrange
from ..optimizer_file import MASTERS, split_slot
from ..side_files import read_base, with_scheduler
from ..source import Source
from . import strategy
from .dialect import FOLDERS, MASTER_FOLDER, MASTER_ROLE, MODEL_FOLDER
from .gather import METADATA_NAME, Gathered, gather_folder

_ANY_SLOT = re.compile(r"_?[a-z][a-z0-9_]*_\d+")
_USUAL_SLOT = r"(?:moment\d?(?:_max)?|beta\d_pow_acc|velocity)_\d+"
_NAMED_SLOT = re.compile(rf"(.+?)(?:_fp32_master_\d+)?_{_USUAL_SLOT}")

States = dict[str, dict[str, Gathered]]


def recognises(source: Source) -> bool:
    if source.lone_file:
        return False
    if any(METADATA_NAME.fullmatch(name) or name.endswith(".distcp") for name in source.names):
        return True
    return any(next((root / MODEL_FOLDER).glob("*.metadata"), None) for root in source.roots)


def _gather(source: Source) -> tuple[dict[str, Gathered], dict[str, str]]:
    folders = [folder for folder in FOLDERS if folder[:-1] in source.names]
    is_flat = any(METADATA_NAME.fullmatch(name) for name in source.names) or not folders
    tensors: dict[str, Gathered] = {}
    dialect = {} if is_flat else {"folders": " ".join(folders)}
    for folder in [""] if is_flat else folders:
        found, ranks = gather_folder(source, folder)
        dialect["ranks"] = str(ranks)
        for key, gathered in found.items():
            is_bare_master = folder == MASTER_FOLDER and key in tensors
            tensors[f"{key}.{MASTER_ROLE}" if is_bare_master else key] = gathered
    return tensors, dialect


def whole_tensors(source: Source) -> Iterator[tuple[str, str, Tensor]]:
    return ((key, found.name, found.tensor) for key, found in _gather(source)[0].items())


def _sorted_by_parameter(tensors: dict[str, Gathered], dialect: dict[str, str]) -> States:
    """Notes in `dialect` how the keys were spelled."""
    inner = {gathered.nesting[-1]: key for key, gathered in tensors.items()}
    slots: dict[str, tuple[str, str, str]] = {}
    for key, gathered in tensors.items():
        stem, _, role = gathered.nesting[-1].rpartition(".")
        group = ".".join(gathered.nesting[:-1])
        is_usual = bool(re.fullmatch(_USUAL_SLOT, role)) or f"{stem}.moment1_0" in inner
        if stem and _ANY_SLOT.fullmatch(role) and (stem in inner or is_usual):
            slots[key] = inner.get(stem, stem), MASTER if role == MASTER_ROLE else role, group
            dialect["state"] = "by key"
    slots |= _slots_by_name({k: g for k, g in tensors.items() if k not in slots}, dialect)
    groups = {".".join(g.nesting[:-1]) for key, g in tensors.items() if key not in slots}
    weights_in = groups.pop() if len(groups) == 1 else ""
    weights = [key for key in tensors if key not in slots]
    if dialect.get("state") == "by name" and all(key.startswith("model.") for key in weights):
        weights_in = weights_in or "model"
    dialect["weights in"] = weights_in
    states: States = defaultdict(dict)
    for key in [*weights, *slots]:
        owner, role, group = slots.get(key, (key, WEIGHT, ""))
        states[owner.removeprefix(f"{weights_in}.") if weights_in else owner][role] = tensors[key]
        if role != WEIGHT:
            dialect.setdefault("state in", group)
    return states


def _slots_by_name(
    tensors: dict[str, Gathered], dialect: dict[str, str]
) -> dict[str, tuple[str, str, str]]:
    """The name table in the data files is the only link from such a slot to its weight."""
    owners: dict[str, str] = {}
    for key, gathered in tensors.items():
        if not is_temporary(gathered.name) and not key.endswith(gathered.name):
            owners.setdefault(gathered.name, key)
    slots = {}
    for key in tensors:
        parts = key.split(".")
        for depth in range(min(len(parts), 3)):
            group, rest = ".".join(parts[:depth]), ".".join(parts[depth:])
            if rest.startswith(f"{MASTERS}.") and rest[len(MASTERS) + 1 :] in owners:
                slots[key] = owners[rest[len(MASTERS) + 1 :]], MASTER, group
            elif slot := split_slot(rest, owners):
                slots[key] = owners[slot[0]], slot[2], group
    if slots:
        dialect["state"] = "by name"
    return slots


def _name(state: dict[str, Gathered]) -> str:
    """Some jobs save weights under throw-away names, but their slots still show the real one."""
    shown = (found[1] for g in state.values() if (found := _NAMED_SLOT.fullmatch(g.name)))
    return next(shown, state[WEIGHT].name if WEIGHT in state else "")


def read(source: Source) -> Checkpoint:
    base = read_base(source, "flex")
    tensors, dialect = _gather(source)
    states = _sorted_by_parameter(tensors, dialect)
    weights = [state[WEIGHT] for state in states.values() if WEIGHT in state]
    is_by_name = dialect.get("state") == "by name"
    kind = "stage3" if is_by_name else strategy.sharding_kind(list(tensors.values()), weights)
    kind = source.hints.src_sharding_kind or kind
    mp, mp_guess = strategy.tensor_degree(tensors.values(), kind, source.hints.src_mp)
    has_real_names = any(not is_temporary(weight.name) for weight in weights)
    parameters = []
    for key, state in states.items():
        largest = state.get(WEIGHT) or max(state.values(), key=lambda g: g.tensor.size)
        name = _name(state) if has_real_names or not is_temporary(_name(state)) else ""
        values: dict[str, Value] = {role: (gathered.tensor,) for role, gathered in state.items()}
        parameters.append(Parameter(key, name, values, axis=strategy.split_axis(largest, mp)))
        for role, gathered in state.items():
            if gathered.tensor.shape != largest.tensor.shape and gathered.tensor.size != 1:
                source.mismatch(
                    f"{source}: {role} of {key} is {gathered.tensor}, but {key} is {largest.tensor}"
                )
    base = replace(
        with_scheduler(base, source),
        degrees=Degrees(mp=mp),
        joined=True,
        ordered=dialect["ranks"] == "1",
        has_optimizer=any(parameter.is_trained for parameter in parameters),
        sharding=Sharding(kind, source.hints.owners or "sorted", source.hints.bucket_mb or 256),
        dialect=base.dialect | dialect,
        guesses={"mp": mp_guess} if mp_guess else {},
    )
    source.problems.raise_any()
    ranks = {
        key: frozenset[int]().union(*(g.ranks for g in s.values())) for key, s in states.items()
    }
    twins: list[Twin] = []
    stages = strategy.stages_of(parameters, ranks, source.hints)
    checkpoint = _as_one_process_names_them(arrange(base, stages, source.hints, twins))
    # The shared layer's own key holds one stage's values, so only the first stage's are its twin.
    first_stage = {
        t for e in checkpoint.built_on(0) for p in e.parameters for v in p.state.values() for t in v
    }
    source.twins += [twin for twin in twins if twin.used in first_stage]
    return _with_doubts(checkpoint)


def _as_one_process_names_them(checkpoint: Checkpoint) -> Checkpoint:
    """Drops the names that would mislead, and orders the keys that came from several ranks."""
    family, layers = family_of(checkpoint), list(checkpoint.layers)
    for n, layer in enumerate(layers):
        if layer.shared and checkpoint.degrees.vp == 1:
            layers[n] = replace(layer, stage=0)  # The files have one copy for all its uses.
    has_repeats = any(
        count > 1
        for layer in layers
        for name, count in Counter(p.name for p in layer.parameters if not p.tied_to).items()
        if not is_temporary(name)
    )
    if family and has_repeats:  # Experts of several ranks, which the metadata lists rank by rank.
        layers = [
            model_keys.in_family_order(layer, family, checkpoint.degrees.mp) for layer in layers
        ]
    checkpoint = checkpoint.with_layers(layers)
    return checkpoint.map(lambda _, p: replace(p, name="")) if has_repeats else checkpoint


def _with_doubts(checkpoint: Checkpoint) -> Checkpoint:
    guess = None
    if unlinked := [key for key, p in checkpoint.parameters() if _NAMED_SLOT.fullmatch(key)]:
        text = f"nothing in the files says whose optimizer state this is: {some(unlinked, 2)}"
        guess = Guess(text, "--dst_layout flex, which keeps the keys as they are", True)
    elif lacking := [key for key, p in checkpoint.parameters() if WEIGHT not in p.state]:
        text = f"the checkpoint has optimizer state, but no weights, for {some(lacking, 2)}"
        guess = Guess(text, "--dst_layout flex, or a folder that has both", True)
    elif checkpoint.degrees.pp > 1 and checkpoint.degrees.vp == 1:
        for shared in (e for e in checkpoint.layers if e.shared and len(e.parameters) > 1):
            text = f"of the stages' copies of {shared.shared}, Paddle saved the trained ones"
            guess = Guess(text, "no flag: flex keeps one copy, and may pick an unused one")
    return (
        replace(checkpoint, guesses=checkpoint.guesses | {"form": guess}) if guess else checkpoint
    )
