"""The step that replaces a model's weights with their mean over several checkpoints.

The conversion's source is the *last* of those checkpoints, and the others are the *earlier* ones.
An *exact weight* is a parameter's master weight if it has one, and otherwise its weight. A `Value`
has one tensor for each tensor-parallel rank, or a single one that is whole.

A tied weight or a shared layer has several *uses*. We take the trained copy of such a tensor from
each checkpoint, and give all uses the same mean, so that what was tied stays tied.
"""

from __future__ import annotations

from msgspec.structs import replace

from ..model import steps
from ..model.dtypes import FLOATS
from ..model.model import MASTER, WEIGHT, Model, Parameter, Value, get_rank_part
from ..model.notes import Notes
from ..model.tensor import Tensor, WeightedMean
from .pairing import list_tensors
from .replicas import Replicas
from .ties import choose_trained_copy
from .work import Work


def take_exact_weights(model: Model, replicas: Replicas, notes: Notes) -> Model:
    """Gives each use of a tensor the exact weight of its trained copy, and no other state."""
    exact_by_key = {}
    for tensor in list_tensors(model):
        trained = tensor.first_use.parameter
        for use in tensor.later_uses:
            trained = choose_trained_copy(tensor.key, trained, use.parameter, replicas, notes)
        for use in tensor.uses:
            exact_by_key[use.key] = trained.state.get(MASTER, trained.state[WEIGHT])

    def take_exact_weight(key: str, parameter: Parameter) -> Parameter:
        return replace(parameter, state={WEIGHT: exact_by_key[key]}, copies=())

    model = model.map_parameters(take_exact_weight)
    return replace(model, optimizer=None, lone_scheduler=None)


def collect_weights(model: Model) -> dict[str, Value]:
    return {key: parameter.state[WEIGHT] for key, parameter in model.parameters()}


def average_weights(step: steps.Average, work: Work) -> None:
    """Gives each floating-point weight, and its master weight, the mean of the exact weights."""
    last_weights = collect_weights(take_exact_weights(work.model, work.replicas, work.notes))
    mean_by_key = {}
    for tensor in list_tensors(work.model):
        if tensor.first_use.parameter.main_tensor.dtype not in FLOATS:
            continue
        values = [weights[tensor.key] for weights in (*work.earlier_weights, last_weights)]
        mean = _average_parts(tensor.key, values, step)
        for use in tensor.uses:
            mean_by_key[use.key] = mean

    def take_mean(key: str, parameter: Parameter) -> Parameter:
        if key not in mean_by_key:
            return parameter
        state = dict(parameter.state)
        for role in state.keys() & {WEIGHT, MASTER}:
            dtype = state[role][0].dtype
            state[role] = tuple(part.cast(dtype) for part in mean_by_key[key])
        # `copies` are the sharding ranks' own versions of the old weight, which no longer apply.
        return replace(parameter, state=state, copies=())

    work.model = work.model.map_parameters(take_mean)
    work.notes.add_loss(f"the weights are the average of {len(step.sources)} checkpoints")


def _average_parts(key: str, values: list[Value], step: steps.Average) -> Value:
    """Returns the mean for each tensor-parallel rank of the last checkpoint."""
    last_value = values[-1]
    # A job gets its weights by rounding its float32 masters. So for training we round the mean to
    # float32 first, and the target's weights are then the rounding of its masters too.
    is_master = step.for_training and last_value[0].dtype != "float64"
    dtype = "float32" if is_master else "float64"
    means = []
    for rank, last_part in enumerate(last_value):
        if last_part.size == 0:
            means.append(last_part)
            continue
        terms = tuple(_view_as_matrix(get_rank_part(value, rank)) for value in values)
        store = WeightedMean(terms, step.weights, dtype, key, step.sources)
        matrix = Tensor.from_store(store, 0, dtype, store.base.shape)
        means.append(matrix.reshape(last_part.shape))
    return tuple(means)


def _view_as_matrix(tensor: Tensor) -> Tensor:
    width = tensor.shape[-1] if tensor.shape else 1
    return tensor.reshape((tensor.size // width, width))
