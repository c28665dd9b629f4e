"""Finds the keys that name one and the same tensor.

Such keys are *tied*. The usual pair is the *table*, the word embedding, and the *head*, the output
layer. A checkpoint saves a tied tensor under each key, and does not say that they are one. On one
stage the tensor name shows it, since both keys then have, say, `embedding_0.w_0`. Across stages, or
in files without tensor names, only the config's `tie_word_embeddings` and the family can tell.

The later key's parameter gets the first key as its `tied_to`. If both are on one stage, its own
tensors are appended to `duplicates`, so that they can be compared with the first key's.

A parameter's *state* is all of its tensors, each under its *role*: the weight, the master weight,
or an optimizer slot such as `moment1_0`. It `is_trained` if it has any optimizer state.
A *family* is a YAML description of an architecture, and its `file.tied` names the pair's keys.
A model's `has_tied_head` records the verdict that its head uses the table.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from ..conventions.config import read_tie_setting
from ..conventions.names import is_temporary
from ..families.catalog import TRANSFORMERS, load_job_family
from ..families.classifiers import find_classifier_layer
from ..families.entries import find_block_stem, find_table_and_head_keys, move_to_model_root
from ..families.family import Family
from ..model.job import Job
from ..model.model import MASTER, Duplicate, Model, Parameter


def tie_by_tensor_name(model: Model, duplicates: list[Duplicate]) -> Model:
    """Ties the keys of each stage that have the same tensor name and shape."""
    first_by_stage_and_name: dict[tuple[int, str], tuple[str, Parameter]] = {}

    def tie_if_repeated(stage: int, key: str, parameter: Parameter) -> Parameter:
        if is_temporary(parameter.name):  # A name such as `generated_tensor_0` proves nothing.
            return parameter
        stage_and_name = (stage, parameter.name)
        first_key, first = first_by_stage_and_name.setdefault(stage_and_name, (key, parameter))
        if first_key == key or first.shape != parameter.shape:
            return parameter
        duplicates.extend(_list_duplicates(parameter, first_key, first))
        return replace(parameter, tied_to=first_key, state=parameter.state | first.state)

    layers = []
    for layer in model.layers:
        parameters = [
            tie_if_repeated(layer.stage, layer.prefix + p.key, p) for p in layer.parameters
        ]
        layers.append(layer.replace_parameters(parameters))
    return _give_state_to_first_keys(model.replace_layers(layers))


def drop_unfounded_tie(model: Model, job: Job) -> Model:
    """Clears `has_tied_head` where it rests only on a saved config that --config has overridden.

    If the saved config says tied and --config says untied, the model arrives with `has_tied_head`
    set: the files are taken to hold one tensor, of which a later step gives the head its own copy.
    But a Paddle library may have ignored the saved setting, and built two tensors all along.
    """
    is_configured_untied = read_tie_setting(model.config or {}) is False
    if not is_configured_untied:
        return model
    if job.library.value == TRANSFORMERS:
        return model  # The step that unties such a model checks for itself whether it has a head.
    if model.has_pipeline_keys:
        return replace(model, has_tied_head=False)  # In a pipeline, a shared layer shows any tie.
    family = load_job_family(model, job)
    if family is None or family.file.tied is None:
        return replace(model, has_tied_head=False)  # Nothing says that this model can be tied.
    return model  # `tie_head_to_table` clears the flag if the head's name or shape refutes it.


def restore_tied_table(
    stages: Sequence[Sequence[Parameter]], model: Model, family: Family | None
) -> Sequence[Sequence[Parameter]]:
    """Returns the stages with the table added, if it was saved only under the head's key.

    Some checkpoints hold master weights in place of weights. An optimizer keeps one master weight
    for a tied pair, so one of the two keys is then missing. This requires a single stage.
    """
    if family is None or family.file.tied is None or len(stages) > 1:
        return stages
    tie = family.file.tied
    parameters = {parameter.key: parameter for parameter in stages[0]}
    head = parameters.get(tie.head)
    if head is None or MASTER not in head.state:
        return stages
    # The family may say `llama.embed_tokens.weight` where the model, whose blocks' keys start with
    # `model.layers.`, has `model.embed_tokens.weight`.
    table_key = move_to_model_root(tie.table, family, find_block_stem(parameters, family))
    if table_key in parameters or not _is_table_itself(head, tie.table, model, family):
        return stages
    table = replace(head, key=table_key)
    return [[table, *stages[0]]]


def _is_table_itself(head: Parameter, family_table_key: str, model: Model, family: Family) -> bool:
    """Tells whether the head has the tensor name of a table, or is declared to be tied."""
    table_match = family.match(family_table_key)
    if table_match is None:
        return False
    table_name_prefix = table_match.rule.name  # This is `embedding` for `embedding_0.w_0`.
    has_name_of_table = head.name.startswith(table_name_prefix)
    return has_name_of_table or _is_declared_tied(model, by_default=False)


def tie_head_to_table(model: Model, family: Family | None, duplicates: list[Duplicate]) -> Model:
    """Decides whether the head is tied to the table, and ties their parameters if it is."""
    keys = find_table_and_head_keys(model, family)
    if not keys or not family or not family.file.tied:
        return model
    table_key, head_key = keys
    parameters = dict(model.parameters())
    if table_key not in parameters:
        return model
    by_default = family.file.tied.by_default
    head = parameters.get(head_key)
    if head is None and find_classifier_layer(parameters, family):
        # A classifier has no head, though its config keeps the language model's setting.
        return replace(model, has_tied_head=False)
    if head is None:
        return replace(model, has_tied_head=_is_declared_tied(model, by_default))
    if head.tied_to:
        return replace(model, has_tied_head=True)
    # The default holds for a config that omits the setting. With no config at all, the job may have
    # had either setting, and a head under its own key may well be a tensor of its own.
    has_config = model.config is not None
    is_declared = _is_declared_tied(model, by_default=by_default and has_config)
    return _tie_saved_head(model, table_key, head_key, is_declared, duplicates)


def _tie_saved_head(
    model: Model, table_key: str, head_key: str, is_declared: bool, duplicates: list[Duplicate]
) -> Model:
    """Ties a head that has a key of its own, unless the files show that it is another tensor."""
    parameters = dict(model.parameters())
    table = parameters[table_key]
    head = parameters[head_key]
    is_on_one_stage = _is_on_one_stage(model, table, head)
    # On one stage, two names mean two tensors: equal names would have been tied already.
    has_two_names = is_on_one_stage and bool(table.name and head.name)
    may_be_tied = not has_two_names and table.shape == head.shape
    has_evidence = is_declared or _has_state_of_table(head, table)
    if not (may_be_tied and has_evidence):
        return replace(model, has_tied_head=False)

    if is_on_one_stage:
        duplicates.extend(_list_duplicates(head, table_key, table))
        # No tensor name proves this tie, so the head keeps its own tensors until they are compared.
        state = dict(head.state)
        for role, value in table.state.items():
            state.setdefault(role, value)
        tied_head = replace(head, tied_to=table_key, name=table.name or head.name, state=state)
    else:
        # Each stage keeps its own copy and name. The copies are compared if a conversion brings
        # them onto one stage.
        tied_head = replace(head, tied_to=table_key)

    def replace_head(key: str, parameter: Parameter) -> Parameter:
        return tied_head if key == head_key else parameter

    model = replace(model.map_parameters(replace_head), has_tied_head=True)
    return _give_state_to_first_keys(model)


def _is_on_one_stage(model: Model, table: Parameter, head: Parameter) -> bool:
    stages = set()
    for layer in model.layers:
        if table in layer.parameters or head in layer.parameters:
            stages.add(layer.stage)
    return len(stages) == 1


def _has_state_of_table(head: Parameter, table: Parameter) -> bool:
    """Tells whether the head holds the optimizer state that belongs to the table.

    The flex layout saves a tied pair's optimizer state once, under the head's key and the table's
    tensor name.
    """
    return head.name.startswith("embedding_") and head.is_trained and not table.is_trained


def _is_declared_tied(model: Model, by_default: bool) -> bool:
    """Tells whether the model or its config says tied. A missing setting means `by_default`."""
    setting = (model.config or {}).get("tie_word_embeddings", by_default)
    return model.has_tied_head or setting is True


def _list_duplicates(parameter: Parameter, first_key: str, first: Parameter) -> list[Duplicate]:
    """Returns the pairs of tensors that must have equal values if the two parameters are tied."""
    label = f"{parameter.key}, tied to {first_key}"
    duplicates = []
    for role in first.state.keys() & parameter.state.keys():
        for first_part, part in zip(first.state[role], parameter.state[role]):
            is_same_place_in_files = first_part == part  # This reads no values.
            if not is_same_place_in_files:
                duplicates.append(Duplicate(label, first_part, part, role))
    return duplicates


def _give_state_to_first_keys(model: Model) -> Model:
    """Gives a tied tensor's optimizer state to its first key, where only a later key has it."""
    trained_by_first_key = {}
    for _, parameter in model.parameters():
        if parameter.tied_to and parameter.is_trained:
            trained_by_first_key[parameter.tied_to] = parameter
    if not trained_by_first_key:
        return model

    def add_state(key: str, parameter: Parameter) -> Parameter:
        trained = trained_by_first_key.get(key)
        if trained is None or parameter.is_trained:
            return parameter
        state = trained.state | parameter.state
        return replace(parameter, name=parameter.name or trained.name, state=state)

    return model.map_parameters(add_state)
