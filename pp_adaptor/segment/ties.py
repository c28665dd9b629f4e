"""Merges the copies of a tensor that a model uses in several places.

A PipelineLayer has *shared layers*, each of which appears several times in its list of layers.
Any other model has *tied weights*, where one tensor appears under several keys. The usual case of
both is the embedding table, which also serves as the output layer, or *head*.

Each pipeline stage that uses such a tensor keeps a copy of it. Uses that end up on the same stage
must become one tensor again. Their copies can differ, since a stage may build a whole shared layer
and train only a part of it.

A parameter's `state` holds all of its tensors by *role*: the weight, the master weight, and each
*slot* of the optimizer, such as `moment1_0`. Each role has one *part* for each tensor-parallel
rank. A *tensor name*, such as `linear_6.w_0`, is the optimizer's key for a parameter's slots.

`replicas` reads and compares tensor data. A `Doubt` is an assumption to report to the user.
`parameter.tied_to` is the key that a parameter is tied to. `parameter.copies` has nothing to do
with stages: it holds the sharding ranks' own weights, and is cleared when the state is replaced.
"""

from __future__ import annotations

from msgspec.structs import replace

from ..errors import InputError
from ..families.catalog import load_job_family
from ..families.entries import find_table_and_head_keys
from ..model.facts import Doubt
from ..model.job import Job
from ..model.model import WEIGHT, Layer, Model, Parameter
from ..model.notes import Notes
from .pairing import TensorUse, find_in_first_use
from .replicas import Replicas


def choose_trained_copy(
    key: str, first: Parameter, later: Parameter, replicas: Replicas, notes: Notes
) -> Parameter:
    """Returns the one parameter that replaces an earlier and a later stage's copies of a tensor.

    It has the state of the copy that was trained. If both were trained, they must agree.
    """
    if first.state == later.state:
        return first
    is_first_trained = _has_nonzero_slots(first, replicas)
    is_later_trained = _has_nonzero_slots(later, replicas)
    if is_first_trained and is_later_trained:
        return _merge_trained_copies(key, first, later, replicas)
    if not is_later_trained and _have_equal_weights(first, later, replicas):
        return first
    if not is_first_trained and not is_later_trained:
        is_later_trained = _guess_whether_later_is_trained(key, first, later, replicas, notes)
    if is_later_trained:
        notes.add_notice(f"the first stage's unused copy of {key} is dropped")
        return replace(first, state=later.state, copies=())
    notes.add_notice(f"a later stage's unused copy of {key} is dropped")
    return first


def _has_nonzero_slots(parameter: Parameter, replicas: Replicas) -> bool:
    """Tells whether the optimizer's slots, such as Adam's moments, show any training.

    It is not enough that they exist: a sharded job gives an unused tensor slots, which stay zero.
    """
    for role in parameter.slots:
        if not parameter.is_elementwise(role):  # Adam's powers of beta are nonzero from the start.
            continue
        if not all(replicas.is_zero(part) for part in parameter.state[role]):
            return True
    return False


def _have_equal_weights(first: Parameter, later: Parameter, replicas: Replicas) -> bool:
    first_parts = first.state.get(WEIGHT, ())
    later_parts = later.state.get(WEIGHT, ())
    return all(replicas.are_equal(copies) for copies in zip(first_parts, later_parts))


def _guess_whether_later_is_trained(
    key: str, first: Parameter, later: Parameter, replicas: Replicas, notes: Notes
) -> bool:
    """Decides between copies that differ, and have no slots to show which of them was trained.

    A weight whose elements are all equal still has its initial value, so the other copy is the
    trained one. If neither or both are constant, --shared_copy decides. It defaults to the first.
    """
    is_first_constant = all(replicas.is_constant(part) for part in first.state[WEIGHT])
    is_later_constant = all(replicas.is_constant(part) for part in later.state[WEIGHT])
    if is_first_constant != is_later_constant:
        return is_first_constant
    if replicas.shared_copy is None:
        text = f"the job uses the first stage's copy of {key}, which differs from a later stage's"
        notes.assume(Doubt(text, "If it uses the later one, pass --shared_copy last."))
    return replicas.shared_copy == "last"


def _merge_trained_copies(
    key: str, first: Parameter, later: Parameter, replicas: Replicas
) -> Parameter:
    """Merges the two copies of the weight, and of each piece of state that both have."""
    label = f"{key}, which stages share"
    state = dict(first.state)
    for role in filter(replicas.needs_role, first.state.keys() & later.state.keys()):
        copies_of_each_part = zip(first.state[role], later.state[role])
        state[role] = tuple(replicas.merge_copies(label, copies) for copies in copies_of_each_part)
    return replace(first, state=state)


def merge_shared_layers(
    model: Model, replicas: Replicas, notes: Notes, *, across_stages: bool
) -> Model:
    """Gives the same tensors to the uses of a shared layer on each stage, or on all stages."""

    def identify_group(layer: Layer) -> tuple[str, int | None]:
        """Returns a value that is equal for the uses that are to have the same tensors."""
        stage = None if across_stages else layer.stage
        return layer.shared_name, stage

    merged_by_group: dict[tuple[str, int | None], Layer] = {}
    for layer in model.layers:
        if not layer.shared_name:
            continue
        group = identify_group(layer)
        if group in merged_by_group:
            merged_by_group[group] = _merge_uses(merged_by_group[group], layer, replicas, notes)
        else:
            merged_by_group[group] = layer

    layers = []
    for layer in model.layers:
        if layer.shared_name:
            layers.append(_take_merged_state(layer, merged_by_group[identify_group(layer)]))
        else:
            layers.append(layer)
    return model.replace_layers(layers)


def _merge_uses(first_use: Layer, later_use: Layer, replicas: Replicas, notes: Notes) -> Layer:
    """Returns a shared layer's first use, with the trained copy of each tensor that both have."""
    parameter_by_key = {parameter.key: parameter for parameter in first_use.parameters}
    for later in later_use.parameters:
        first = find_in_first_use(later, first_use)
        if first is None:
            raise InputError(
                f"only a later use of a shared layer has {later_use.prefix}{later.key}"
            )
        full_key = later_use.prefix + first.key
        parameter_by_key[first.key] = choose_trained_copy(full_key, first, later, replicas, notes)
    return first_use.replace_parameters(parameter_by_key.values())


def _take_merged_state(layer: Layer, merged_layer: Layer) -> Layer:
    """Gives one use of a shared layer the merged tensors.

    A stage builds the layer once, so a use on the same stage takes the very same parameters. A use
    on another stage keeps its own keys and tensor names.
    """
    if layer.stage == merged_layer.stage:
        return layer.replace_parameters(merged_layer.parameters)
    parameters = []
    for parameter in layer.parameters:
        merged = find_in_first_use(parameter, merged_layer) or parameter
        parameters.append(replace(parameter, state=merged.state, copies=()))
    return layer.replace_parameters(parameters)


def merge_tied_weights(model: Model, replicas: Replicas, notes: Notes) -> Model:
    """Gives tied keys that are on one stage the same state and the same tensor name."""
    use_by_key = _find_first_use_of_each_key(model)

    def is_tied_within_stage(key: str, parameter: Parameter) -> bool:
        if not parameter.tied_to:
            return False
        return use_by_key[parameter.tied_to].layer.stage == use_by_key[key].layer.stage

    merged_by_key: dict[str, Parameter] = {}
    for key, later in model.parameters():
        if is_tied_within_stage(key, later):
            first_key = later.tied_to
            first = merged_by_key.get(first_key, use_by_key[first_key].parameter)
            merged_by_key[first_key] = choose_trained_copy(first_key, first, later, replicas, notes)
    if not merged_by_key:
        return model

    def take_merged_weight(key: str, parameter: Parameter) -> Parameter:
        if is_tied_within_stage(key, parameter):
            merged = merged_by_key[parameter.tied_to]
            return replace(merged, key=parameter.key, tied_to=parameter.tied_to)
        if key in merged_by_key:
            return replace(parameter, state=merged_by_key[key].state)
        return parameter

    return model.map_parameters(take_merged_weight)


def _find_first_use_of_each_key(model: Model) -> dict[str, TensorUse]:
    """Returns each key's layer and parameter. If a key repeats (a shared layer), the first wins."""
    use_by_key: dict[str, TensorUse] = {}
    for layer in model.layers:
        for parameter in layer.parameters:
            use_by_key.setdefault(layer.prefix + parameter.key, TensorUse(layer, parameter))
    return use_by_key


def add_tied_head_key(model: Model, job: Job) -> Model:
    """Lists a tied output layer under a key of its own, as a Trainer's models do.

    Nothing changes if the head is not tied, if its key is unknown, or if it already has that key.
    """
    table_and_head_keys = find_table_and_head_keys(model, load_job_family(model, job))
    if not model.has_tied_head or table_and_head_keys is None:
        return model
    table_key, head_key = table_and_head_keys
    parameter_by_key = dict(model.parameters())
    if head_key in parameter_by_key:
        return model
    head = replace(parameter_by_key[table_key], key=head_key, tied_to=table_key)
    last_index = job.pipeline.entry_count.value - 1  # The head is last in the pipeline.
    # Each stage numbers its own tensor names. The head has the embedding table's tensor name, so it
    # is put on that table's stage.
    table_stage = model.layers[0].stage
    return model.replace_layers([*model.layers, Layer(last_index, table_stage, (head,))])


def drop_contradicting_head(model: Model, job: Job, replicas: Replicas, notes: Notes) -> Model:
    """Replaces the head with the embedding table, if the two differ though the config ties them.

    A Hugging Face folder can be like that. The user is told, unless --shared_copy decides it.
    """
    table_and_head_keys = find_table_and_head_keys(model, load_job_family(model, job))
    has_shared_copy_option = replicas.shared_copy is not None
    if not model.has_tied_head or table_and_head_keys is None or has_shared_copy_option:
        return model
    table_key, head_key = table_and_head_keys
    parameter_by_key = dict(model.parameters())
    table = parameter_by_key.get(table_key)
    head = parameter_by_key.get(head_key)
    if table is None or head is None or not _are_trained_and_different(table, head, replicas):
        return model
    text = (
        f"the model is tied, as its config has it, so {head_key} is dropped, "
        "although it differs from the word table"
    )
    remedy = (
        "transformers 5 keeps both. To do so, pass a --config whose tie_word_embeddings is false."
    )
    notes.assume(Doubt(text, remedy))

    def replace_head(key: str, parameter: Parameter) -> Parameter:
        if key == head_key:
            return replace(head, state=table.state)
        return parameter

    return model.map_parameters(replace_head)


def _are_trained_and_different(table: Parameter, head: Parameter, replicas: Replicas) -> bool:
    """Tells whether two weights of one shape differ, and both look trained (are not constant)."""
    if table.shape != head.shape:
        return False
    weights = [table.main_tensor, head.main_tensor]
    if replicas.are_equal(weights):
        return False
    return not any(replicas.is_constant(weight) for weight in weights)
