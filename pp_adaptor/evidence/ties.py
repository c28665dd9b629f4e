"""Finds the keys that name one and the same tensor."""

from collections.abc import Sequence

from msgspec.structs import replace

from ..conventions.config import tie_setting
from ..conventions.names import is_temporary
from ..families.catalog import TRANSFORMERS, family_of
from ..families.entries import rooted, stem_of, tied_keys
from ..families.family import Family
from ..model.job import Job
from ..model.model import MASTER, Duplicate, Model, Parameter


def _tied(key: str, first: Parameter, second: Parameter, duplicates: list[Duplicate]) -> Parameter:
    for role in first.state.keys() & second.state.keys():
        pairs = zip(first.state[role], second.state[role])
        duplicates.extend(
            Duplicate(f"{second.key}, tied to {key}", a, b) for a, b in pairs if a != b
        )
    return replace(second, tied_to=key, name=first.name, state=second.state | first.state)


def with_ties(model: Model, duplicates: list[Duplicate]) -> Model:
    """Two keys of one stage with one tensor name are one tensor."""
    firsts: dict[tuple[int, str], tuple[str, Parameter]] = {}

    def linked(stage: int, key: str, parameter: Parameter) -> Parameter:
        if is_temporary(parameter.name):
            return parameter
        first_key, first = firsts.setdefault((stage, parameter.name), (key, parameter))
        if first_key == key or first.shape != parameter.shape:
            return parameter
        return _tied(first_key, first, parameter, duplicates)

    layers = [
        layer.replace_parameters(
            linked(layer.stage, layer.prefix + p.key, p) for p in layer.parameters
        )
        for layer in model.layers
    ]
    return _sharing_state(model.replace_layers(layers))


def without_impossible_tie(model: Model, job: Job) -> Model:
    """A saved config may say tied, where the library ignores that and --config corrects it."""
    if job.library.value == TRANSFORMERS or tie_setting(model.config or {}) is not False:
        return model
    family = family_of(model, job)
    if family and family.file.tied and not model.has_pipeline_keys:
        return model
    return replace(model, has_tied_head=False)


def with_table_of_tied_head(
    stages: Sequence[Sequence[Parameter]], model: Model, family: Family | None
) -> Sequence[Sequence[Parameter]]:
    """A save that has master weights alone has a tied pair once, under the head's key."""
    tied = family.file.tied if family else None
    if family is None or tied is None or len(stages) > 1:
        return stages
    found, rule = {parameter.key: parameter for parameter in stages[0]}, family.match(tied.table)
    head, table = found.get(tied.head), rooted(tied.table, family, stem_of(found, family))
    if head is None or MASTER not in head.state or table in found or rule is None:
        return stages
    is_tied = head.name.startswith(rule.rule.name) or _is_said_to_be_tied(model, False, True)
    return [[replace(head, key=table), *stages[0]]] if is_tied else stages


def with_tied_head(model: Model, family: Family | None, duplicates: list[Duplicate]) -> Model:
    keys, found = tied_keys(model, family), dict(model.parameters())
    if not keys or not family or not family.file.tied or keys[0] not in found:
        return model
    table, head = found[keys[0]], found.get(keys[1])
    is_tied = _is_said_to_be_tied(model, family.file.tied.by_default, head is not None)
    if head is None or head.tied_to:
        return replace(model, has_tied_head=is_tied or head is not None)
    stages = {e.stage for e in model.layers if table in e.parameters or head in e.parameters}
    if not _are_one_tensor(table, head, is_tied, len(stages) == 1):
        return replace(model, has_tied_head=False)
    tied = replace(head, tied_to=keys[0])
    if len(stages) == 1:
        tied = _tied(keys[0], replace(table, name=table.name or head.name), head, duplicates)
        # No name vouches for this tie, so the head keeps its own copy until the two are compared.
        tied = replace(tied, state=tied.state | head.state)
    model = model.map_parameters(lambda key, parameter: tied if key == keys[1] else parameter)
    return _sharing_state(replace(model, has_tied_head=True))


def _is_said_to_be_tied(model: Model, by_default: bool, has_head_key: bool) -> bool:
    """Without a config, a head of its own outweighs the family's default."""
    usual = by_default and (not has_head_key or model.config is not None)
    return model.has_tied_head or (model.config or {}).get("tie_word_embeddings", usual) is True


def _are_one_tensor(table: Parameter, head: Parameter, is_told: bool, on_one_stage: bool) -> bool:
    # Flex saves a tied pair's optimizer state once, under the head's key and the table's name.
    is_shown = head.name.startswith("embedding_") and head.is_trained and not table.is_trained
    have_own_names = table.name and head.name and on_one_stage  # Equal names are tied already.
    return (is_told or is_shown) and not have_own_names and table.shape == head.shape


def _sharing_state(model: Model) -> Model:
    """Where only the later key of a tensor has its optimizer state, gives it to the first."""
    later = {p.tied_to: p for _, p in model.parameters() if p.tied_to and p.is_trained}

    def completed(key: str, parameter: Parameter) -> Parameter:
        if key not in later or parameter.is_trained:
            return parameter
        state = later[key].state | parameter.state
        return replace(parameter, name=parameter.name or later[key].name, state=state)

    return model.map_parameters(completed) if later else model
