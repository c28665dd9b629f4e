"""Casts the weights to another floating-point type.

A job that trains in half precision keeps a float32 *master weight* beside each weight, and keeps
some weights only in float32. The model's family, which describes its architecture, marks
the float32 weights that it knows of, such as the routers of experts. A parameter's `state` holds
its weight, its master weight and the optimizer's tensors, each in its tensor-parallel parts.
Its `main_tensor` is the first part of its weight or, without a weight, its largest other tensor.
"""

from __future__ import annotations

from msgspec.structs import replace

from ..conventions.config import read_config_dtype, replace_config_dtype
from ..conventions.patterns import mask_numbers
from ..errors import list_some
from ..families.family import Family
from ..model.dtypes import FLOATS, HALF, QUANTISED, TINY_FLOATS
from ..model.model import MASTER, WEIGHT, Model, Parameter, Value
from ..model.notes import Notes
from .key_lists import list_key_patterns


def cast_weights(
    model: Model,
    family: Family | None,
    dtype: str,
    cast_all: bool,
    for_training: bool,
    notes: Notes,
) -> Model:
    """Casts the model's floating-point weights to `dtype`, and names that type in its config.

    The weights that a job would keep in float32 are not cast, unless `cast_all` is set. With
    `for_training`, they include the norms that Paddle's mixed precision (amp) leaves in float32.
    """
    weights = _find_castable_weights(model, dtype)
    if not cast_all:
        kept_keys = _find_weights_kept_in_float32(model, weights, family, dtype, for_training)
        if kept_keys:
            key_list = list_key_patterns(kept_keys)
            notes.add_notice(f"these stay in float32, unless you pass --cast_all: {key_list}")
        for key in kept_keys:
            del weights[key]
    _note_quantised_weights(model, dtype, notes)
    # A cast counts as lossy if it is to half precision, or from float64.
    loses_precision = any(
        dtype in HALF or weight.main_tensor.dtype == "float64" for weight in weights.values()
    )
    if loses_precision:
        notes.add_loss(f"weights are rounded to {dtype}")

    model = _cast_parameters(model, set(weights), dtype)
    if not model.config:
        return model
    config = replace_config_dtype(model.config, dtype)
    if read_config_dtype(config) is None:
        config["dtype"] = dtype
    return replace(model, config=config)


def _find_castable_weights(model: Model, dtype: str) -> dict[str, Parameter]:
    """Returns the floating-point weights that a cast to `dtype` would change.

    Apart from its bias, the floats of a quantised sublayer are its scales, and are left alone.
    """
    quantised_sublayers = set()
    for key, parameter in model.parameters():
        if parameter.main_tensor.dtype in QUANTISED:
            sublayer, _, _ = key.rpartition(".")
            quantised_sublayers.add(sublayer)

    weights = {}
    for key, parameter in model.parameters():
        if WEIGHT not in parameter.state or parameter.main_tensor.dtype not in FLOATS:
            continue
        sublayer, _, _ = key.rpartition(".")
        if sublayer in quantised_sublayers and not key.endswith("bias"):
            continue
        # A weight that already has this dtype is still recast from its master weight.
        if parameter.main_tensor.dtype != dtype or MASTER in parameter.state:
            weights[key] = parameter
    return weights


def _find_weights_kept_in_float32(
    model: Model,
    weights: dict[str, Parameter],
    family: Family | None,
    dtype: str,
    for_training: bool,
) -> list[str]:
    """Returns the keys of the float32 weights that a job in `dtype` would not cast."""
    float32_keys = [key for key, p in weights.items() if p.main_tensor.dtype == "float32"]
    if any(p.main_tensor.dtype in HALF for _, p in model.parameters()):
        return float32_keys  # The source is in half precision, so its job kept these on purpose.
    return [
        key
        for key in float32_keys
        if _needs_float32(key, weights[key], family, dtype, for_training)
    ]


def _needs_float32(
    key: str, parameter: Parameter, family: Family | None, dtype: str, for_training: bool
) -> bool:
    """Returns whether the family marks this weight as float32, or amp would keep it in float32."""
    tensor_name = parameter.name
    match = family.match(key) if family else None
    if match:
        if match.rule.float32:
            return True
        # Where the files have no tensor names, the family gives their prefix, such as `layer_norm`.
        tensor_name = tensor_name or match.rule.name
    return for_training and _is_skipped_by_amp(tensor_name, dtype)


def _is_skipped_by_amp(tensor_name: str, dtype: str) -> bool:
    """Returns whether paddle.amp.decorate leaves a layer with this tensor name in float32.

    Paddle makes a tensor name, such as `layer_norm_3.w_0`, from the layer's class. Such a layer
    must not be cast: the job keeps no master weight for it, which changes its optimizer keys.
    """
    if "batch_norm" in tensor_name:
        return True
    is_other_norm = "layer_norm" in tensor_name or "instance_norm" in tensor_name
    return is_other_norm and dtype == "float16"


def _note_quantised_weights(model: Model, dtype: str, notes: Notes) -> None:
    """Tells the user of quantised weights, which are not cast: that would ignore their scales."""
    dtype_by_pattern = {}
    for key, parameter in model.parameters():
        if WEIGHT in parameter.state and is_quantised(key, parameter):
            dtype_by_pattern[mask_numbers(key)] = parameter.main_tensor.dtype
    if dtype_by_pattern:
        type_list = ", ".join(sorted(set(dtype_by_pattern.values())))
        notes.add_notice(
            f"--dtype leaves these quantised weights as {type_list}, not {dtype}: "
            f"{list_some(dtype_by_pattern)}"
        )


def is_quantised(key: str, parameter: Parameter) -> bool:
    dtype = parameter.main_tensor.dtype
    if dtype in TINY_FLOATS:
        return True
    # Integers are also used for masks and indices, so an integer tensor's key must name a weight.
    _, _, leaf = key.rpartition(".")
    # MXFP4 checkpoints name their packed weights `*_blocks`.
    is_weight_key = "weight" in leaf or leaf.endswith("_blocks")
    return "int" in dtype and is_weight_key


def restore_float32_weights(model: Model, family: Family, notes: Notes) -> Model:
    """Casts to float32 the half-precision weights that the family's library trains in float32.

    Otherwise the job would train them in half precision, as Paddle's loader silently gives a
    tensor the type that the file has.
    """
    keys = []
    for key, parameter in model.parameters():
        if parameter.main_tensor.dtype not in HALF:
            continue
        match = family.match(key)
        if match and match.rule.float32:
            keys.append(key)
    if keys:
        key_list = list_key_patterns(keys)
        notes.add_notice(f"these become float32, as {family.library.title} trains them: {key_list}")
    return _cast_parameters(model, set(keys), "float32")


def narrow_published_weights(model: Model, family: Family, notes: Notes) -> Model:
    """Gives the type of a half-precision model to the float32 weights that its library holds so."""
    dtypes = {key: parameter.main_tensor.dtype for key, parameter in model.parameters()}
    half_types = set(dtypes.values()) & set(HALF)
    keys = []
    for key, dtype in dtypes.items():
        if dtype == "float32" and (match := family.match(key)) and match.rule.half:
            keys.append(key)
    if not keys or len(half_types) != 1:
        return model
    dtype = half_types.pop()
    notes.add_loss(
        f"these are rounded to {dtype}, as {family.library.title} trains them: "
        f"{list_key_patterns(keys)}"
    )
    return _cast_parameters(model, set(keys), dtype)


def _cast_parameters(model: Model, keys: set[str], dtype: str) -> Model:
    def cast_if_chosen(key: str, parameter: Parameter) -> Parameter:
        if key in keys:
            return cast_parameter(parameter, dtype)
        return parameter

    return model.map_parameters(cast_if_chosen)


def cast_parameter(parameter: Parameter, dtype: str) -> Parameter:
    """Casts one weight, from its master weight if it has one.

    A trained weight that is cast to half precision keeps its exact values as its master weight.
    """
    state = dict(parameter.state)
    exact_value = state.pop(MASTER, state[WEIGHT])
    state[WEIGHT] = _cast_parts(exact_value, dtype)
    if dtype in HALF and parameter.is_trained:
        state[MASTER] = _cast_parts(exact_value, "float32")
    # `copies` are the sharding ranks' own weights, where no optimizer has kept them equal.
    copies = tuple(_cast_parts(copy, dtype) for copy in parameter.copies)
    return replace(parameter, state=state, copies=copies)


def _cast_parts(value: Value, dtype: str) -> Value:
    return tuple(part.cast(dtype) for part in value)
