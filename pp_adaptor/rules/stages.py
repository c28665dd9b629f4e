"""From the keys of each stage to layers, and back, whichever way the keys are spelled."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from ..conventions.names import is_temporary
from ..errors import InputError, some
from ..families.catalog import load_family, recognise
from ..families.family import Family
from ..model.checkpoint import WEIGHT, Checkpoint, Parameter, Twin
from ..options import Hints
from . import model_keys, pipeline_keys
from .blocks import with_blocks


def stage_keys(checkpoint: Checkpoint, stage: int) -> list[tuple[str, Parameter]]:
    """What a stage's state dict holds, in order."""
    encode = pipeline_keys.encode if checkpoint.indexed else model_keys.encode
    return list(encode(checkpoint, stage))


def each_tensor_once(keys: Iterable[tuple[str, Parameter]]) -> list[tuple[list[str], Parameter]]:
    """One rank's parameters, each with all of its keys."""
    tensors: dict[object, tuple[list[str], Parameter]] = {}
    identities: dict[str, object] = {}
    for key, parameter in keys:
        unnamed = identities.get(parameter.tied_to, id(parameter))
        identities[key] = unnamed if is_temporary(parameter.name) else parameter.name
        tensors.setdefault(identities[key], ([], parameter))[0].append(key)
    return list(tensors.values())


def arrange(
    base: Checkpoint, stages: Sequence[Sequence[Parameter]], hints: Hints, twins: list[Twin]
) -> Checkpoint:
    """Fills a checkpoint with layers. The parameters come with their full keys."""
    keys = [parameter.key for stage in stages for parameter in stage]
    chosen = hints.family or base.family
    family = load_family(chosen) if chosen else recognise(keys, base.config)
    base = replace(base, family=family.origin if family else "", naming=hints.names)
    odd = [key for key in keys if not pipeline_keys.is_pipeline_key(key)]
    if keys and not odd:
        checkpoint = pipeline_keys.decode(base, stages, hints, twins)
    elif len(stages) > 1 and len(odd) < len(keys):
        raise InputError(f"these keys belong to no entry of the pipeline: {some(odd)}")
    else:
        checkpoint = model_keys.decode(base, stages, family)
        if hints.src_vp not in (None, vp := checkpoint.degrees.vp) and checkpoint.ordered:
            raise InputError(f"--src_vp is {hints.src_vp}, but the keys show vp={vp}")
    checkpoint = _with_ties(with_blocks(checkpoint, hints), twins)
    return checkpoint if checkpoint.indexed else _with_tied_head(checkpoint, family, twins)


def _tied(key: str, first: Parameter, second: Parameter, twins: list[Twin]) -> Parameter:
    for role in first.state.keys() & second.state.keys():
        pairs = zip(first.state[role], second.state[role])
        twins.extend(Twin(f"{second.key}, tied to {key}", a, b) for a, b in pairs if a != b)
    return replace(second, tied_to=key, name=first.name, state=second.state | first.state)


def _with_ties(checkpoint: Checkpoint, twins: list[Twin]) -> Checkpoint:
    """Two keys of one stage with one tensor name are one tensor."""
    firsts: dict[tuple[int, str], tuple[str, Parameter]] = {}

    def linked(stage: int, key: str, parameter: Parameter) -> Parameter:
        if is_temporary(parameter.name):
            return parameter
        first_key, first = firsts.setdefault((stage, parameter.name), (key, parameter))
        if first_key == key or first.shape != parameter.shape:
            return parameter
        return _tied(first_key, first, parameter, twins)

    layers = [
        layer.holding(linked(layer.stage, layer.prefix + p.key, p) for p in layer.parameters)
        for layer in checkpoint.layers
    ]
    return _sharing_state(checkpoint.with_layers(layers))


def _with_tied_head(checkpoint: Checkpoint, family: Family | None, twins: list[Twin]) -> Checkpoint:
    keys = model_keys.tied_keys(checkpoint, family)
    found = dict(checkpoint.parameters())
    if not keys or not family or not family.file.tied or keys[0] not in found:
        return checkpoint
    table, head = found[keys[0]], found.get(keys[1])
    by_default = family.file.tied.by_default and (head is None or checkpoint.config is not None)
    is_told = (checkpoint.config or {}).get("tie_word_embeddings", by_default) is True
    is_tied, checkpoint = is_told or checkpoint.tied_head, replace(checkpoint, tied_head=False)
    if head is None or head.tied_to:
        return replace(checkpoint, tied_head=is_tied or head is not None)
    stages = {e.stage for e in checkpoint.layers if table in e.parameters or head in e.parameters}
    # Flex saves a tied pair's optimizer state once, under the head's key and the table's name.
    is_tied |= head.name.startswith("embedding_") and head.is_trained and not table.is_trained
    own_names = table.name and head.name and len(stages) == 1  # equal names are tied already
    if not is_tied or own_names or table.shape != head.shape:
        return checkpoint
    if len(stages) == 1:
        tied = _tied(keys[0], replace(table, name=table.name or head.name), head, twins)
        # No name vouches for this tie, so the head keeps its own copy until the two are compared.
        tied = replace(tied, state=tied.state | head.state)
    else:
        tied = replace(head, tied_to=keys[0])
    checkpoint = checkpoint.map(lambda key, parameter: tied if key == keys[1] else parameter)
    return _sharing_state(replace(checkpoint, tied_head=True))


def _sharing_state(checkpoint: Checkpoint) -> Checkpoint:
    """Where only the later key of a tensor has its optimizer state, gives it to the first."""
    later = {p.tied_to: p for _, p in checkpoint.parameters() if p.tied_to and p.is_trained}

    def completed(key: str, parameter: Parameter) -> Parameter:
        if key not in later or set(parameter.state) != {WEIGHT}:
            return parameter
        state = later[key].state | parameter.state
        return replace(parameter, name=parameter.name or later[key].name, state=state)

    return checkpoint.map(completed) if later else checkpoint
