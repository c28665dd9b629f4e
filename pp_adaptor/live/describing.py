"""Reads a description off Paddle's objects, wrapped by fleet or bare."""

from __future__ import annotations

from typing import Any

import paddle
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer, SharedLayerDesc

from ..errors import InputError
from ..model.model import MASTER, OptimizerEntry
from .description import Held, PipelineEntry, Stage

_WRAPPERS = ("MetaParallelBase", "DataParallel", "MixPrecisionLayer")


def is_a(thing: object, *class_names: str) -> bool:
    """By name, since Paddle moves these classes from one version to the next."""
    return any(kind.__name__ in class_names for kind in type(thing).__mro__)


def bare_model(model: Any) -> Any:
    if not isinstance(model, paddle.nn.Layer):
        raise InputError(f"expected a Paddle model, found {type(model).__name__}")
    while is_a(model, *_WRAPPERS):
        model = model._layers
    return model


def wrappings(optimizer: Any) -> list[Any]:
    """The optimizer and each one inside it. The last does the arithmetic."""
    chain = [optimizer]
    while inner := getattr(chain[-1], "__dict__", {}).get("_inner_opt"):
        chain.append(inner)
    if is_a(chain[-1], "GroupShardedOptimizerStage2", "GroupShardedOptimizerStage3"):
        raise InputError("a stage 2 or 3 optimizer is not supported\nConvert with adapt instead.")
    if not isinstance(chain[-1], paddle.optimizer.Optimizer):
        raise InputError(f"expected a Paddle optimizer, found {type(chain[-1]).__name__}")
    return chain


def listed_parameters(optimizer: Any) -> list[Any]:
    listed = optimizer._parameter_list or []
    groups = (item["params"] if isinstance(item, dict) else [item] for item in listed)
    return [parameter for group in groups for parameter in group]


def dtype_of(tensor: Any) -> str:
    return str(tensor.dtype).rpartition(".")[2].lower()


def create_slots(
    optimizer: Any, tensor: Any, part: tuple[int, int] | None = None
) -> dict[str, Any]:
    """Has the optimizer make a parameter's slots, as its first step would. Returns them by role."""
    if part:  # The job makes its own slice only in that step.
        name, tensor = tensor.name, paddle.zeros([part[1] - part[0]], tensor.dtype)
        tensor.name = name
    with paddle.utils.unique_name.guard(), paddle.no_grad():
        optimizer._create_accumulators(paddle.base.default_main_program().global_block(), [tensor])
    master = getattr(optimizer, "_master_weights", {}).get(tensor.name)
    owner = tensor.name if master is None else master.name
    slots = {f"{k}_0": held[owner] for k, held in optimizer._accumulators.items() if owner in held}
    return slots if master is None else slots | {MASTER: master}


def slots_of(optimizer: Any) -> tuple[str, ...]:
    """Leaves state in the optimizer, so it is only for one that will never take a step."""
    return tuple(create_slots(wrappings(optimizer)[-1], paddle.zeros([1])))


def describe(model: Any, optimizer: Any, stage: int, slots: tuple[str, ...] | None = None) -> Stage:
    """`optimizer` may be None."""
    model, places = bare_model(model), {}
    if optimizer is not None:
        listed = listed_parameters(wrappings(optimizer)[0])
        places = {parameter.name: place for place, parameter in enumerate(listed)}

    def held(key: str, tensor: Any) -> Held:
        is_updated = (
            tensor.name in places if optimizer is not None else is_a(tensor, "EagerParamBase")
        )
        optimizer_entry = OptimizerEntry(
            is_updated and not tensor.stop_gradient, places.get(tensor.name), slots
        )
        is_split = bool(getattr(tensor, "is_distributed", False))
        shape = tuple(tensor.shape)
        read_by = calling_packages.get(tensor.name, "")
        return Held(key, tensor.name, dtype_of(tensor), shape, is_split, optimizer_entry, read_by)

    calling_packages = _find_calling_packages(model)
    tensors = [held(key, tensor) for key, tensor in model.state_dict().items()]
    if not isinstance(model, PipelineLayer):
        return Stage(stage, tensors)
    dualpipe = getattr(model, "_use_dualpipev", False)
    return Stage(
        model._stage_id,
        tensors,
        [_entry(entry) for entry in model._layers_desc],
        tuple(model.segment_parts),
        2 if dualpipe else model.get_num_virtual_stages(),
        dualpipe,
    )


def _find_calling_packages(model: Any) -> dict[str, str]:
    """For each tensor name, the package that defines `forward` of the layer around its sublayer."""
    packages = {}
    for layer in model.sublayers(include_self=True):
        module = getattr(type(layer).forward, "__module__", None) or ""
        for sublayer in layer.children():
            for parameter in sublayer.parameters(include_sublayers=False):
                packages[parameter.name] = module.partition(".")[0]
    return packages


def _entry(entry: Any) -> PipelineEntry:
    if isinstance(entry, SharedLayerDesc):
        return PipelineEntry("", entry.layer_name, entry.forward_func is not None)
    if isinstance(entry, LayerDesc):
        built = getattr(entry, "layer_func", None) or entry.layer_spec.layer
        return PipelineEntry(getattr(built, "__name__", str(built)))
    return PipelineEntry(type(entry).__name__ if isinstance(entry, paddle.nn.Layer) else "")
