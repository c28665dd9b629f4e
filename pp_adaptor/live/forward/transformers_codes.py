"""Describes how transformers runs a Hugging Face folder, with PEFT if there is an adapter.

The runner gets the tensors under the keys of the files, and the settings without those that name
code, a path or a download.
"""

from __future__ import annotations

from typing import Any

from ...conventions.block_scales import (
    QUANTISATION_KEY,
    SCALES_SUFFIX,
    pair_scales_with_weights,
    read_block_size,
)
from ...errors import InputError, list_some
from ...extract import Extraction
from ...families.catalog import TRANSFORMERS
from ...formats.safetensors import read_safetensors
from ...model.dtypes import FLOAT4_PAIR, FLOATS, TINY_FLOATS
from ...model.model import Adapter, get_lora_settings
from ...model.tensor import Tensor
from ..runner.channel import Message
from .passes import ModelCode
from .saved_weights import SavedWeight

_ADAPTER_FILE = "adapter_model.safetensors"
_FLOAT8_TYPES = tuple(dtype for dtype in TINY_FLOATS if dtype != FLOAT4_PAIR)
_REMARK_ON_OWN_CODE = "by running, the code that auto_map names: transformers' own class was run"

_SETTINGS_WITH_EXTERNAL_REFERENCES = {
    # A library would import what these name, or download it.
    "attn_implementation",
    "auto_map",
    "auto_mapping",
    "custom_pipelines",
    "experts_implementation",
    "megatron_config",
    "megatron_core",
    QUANTISATION_KEY,
    # These name a file or another model.
    "architecture",
    "backbone",
    "base_model_name_or_path",
    "corda_config",
    "name_or_path",
    "revision",
    "transformers_weights",
    # These are looked up in PyTorch by name. The runner computes in float32 in any case.
    "dtype",
    "torch_dtype",
}


def is_of_transformers(checkpoint: Extraction) -> bool:
    """Tells whether this is a Hugging Face folder or a PEFT adapter."""
    return checkpoint.job.library.value == TRANSFORMERS


def make_transformers_code(checkpoint: Extraction, adapter: Extraction | None = None) -> ModelCode:
    """Returns the way to run a Hugging Face folder, with a PEFT adapter on it if one is given."""
    config = checkpoint.model.config
    if isinstance(checkpoint.model, Adapter):
        raise InputError("it is an adapter\nPass --base with the model that it adapts.")
    if not config:
        raise InputError("it has no config.json, from which transformers builds a model")
    tensors = {key: parameter.main_tensor for key, parameter in checkpoint.model.parameters()}
    tensors = _give_scales_usual_keys(tensors)
    _refuse_other_quantisation(config, tensors)
    request: Message = {
        "task": "torch_forward",
        "config": _drop_external_references(config) | {"use_cache": False, "return_dict": True},
        "tensors": _describe_tensors(tensors),
        "block_size": read_block_size(config),
        "adapter": None,
    }
    title = "transformers"
    packages = ["torch", "transformers"]
    if adapter:
        # We read the raw file. Our layout reader renames and transposes, which PEFT must do here.
        adapter_tensors = read_safetensors(adapter.storage.locate(_ADAPTER_FILE)).tensors
        request["adapter"] = {
            "settings": _read_adapter_settings(adapter),
            "tensors": _describe_tensors(adapter_tensors),
        }
        tensors |= adapter_tensors
        title = "transformers and PEFT"
        packages.append("peft")
    # There is one stage and one rank, so each weight has one copy of one part.
    weights = {
        key: [SavedWeight(stage=0, value=(_widen_float8(tensor),))]
        for key, tensor in tensors.items()
    }
    remarks = (_REMARK_ON_OWN_CODE,) if config.get("auto_map") else ()
    return ModelCode(
        title=title,
        packages=tuple(packages),
        mp=1,
        request=request,
        weights=weights,
        remarks=remarks,
    )


def _give_scales_usual_keys(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Puts the scales of each FP8 weight under the one key by which the runner knows them."""
    weight_keys = pair_scales_with_weights({key: tensor.dtype for key, tensor in tensors.items()})
    renamed_tensors = {}
    for key, tensor in tensors.items():
        if key in weight_keys:
            key = weight_keys[key] + SCALES_SUFFIX
        renamed_tensors[key] = tensor
    return renamed_tensors


def _refuse_other_quantisation(config: Message, tensors: dict[str, Tensor]) -> None:
    """Refuses quantised weights other than block-scaled FP8, the only kind that we dequantise."""
    is_block_scaled = read_block_size(config) is not None
    if config.get(QUANTISATION_KEY) and not is_block_scaled:
        raise InputError("it is quantised, and of such models only block-scaled FP8 is run")
    unscaled_keys = []
    for key, tensor in tensors.items():
        has_scales = is_block_scaled and key + SCALES_SUFFIX in tensors
        is_scale = is_block_scaled and key.endswith(SCALES_SUFFIX)
        if tensor.dtype == FLOAT4_PAIR:
            raise InputError(f"{key} has 4-bit floats, and only block-scaled FP8 is run")
        if tensor.dtype in _FLOAT8_TYPES and not (has_scales or is_scale):
            unscaled_keys.append(key)
    if unscaled_keys:
        raise InputError(f"it has FP8 weights without block scales: {list_some(unscaled_keys)}")


def _read_adapter_settings(adapter: Extraction) -> Message:
    settings = get_lora_settings(adapter.model)
    if settings.get("peft_type") != "LORA":
        raise InputError(
            f"{adapter.storage}: expected an adapter_config.json whose peft_type is LORA, "
            f"found {settings.get('peft_type')!r}"
        )
    kept_settings: Message = _drop_external_references(settings)
    # These two are kept unfiltered: their keys are module paths, which may equal a dropped name.
    for key in ("rank_pattern", "alpha_pattern"):
        kept_settings[key] = settings.get(key) or {}
    return kept_settings


def _drop_external_references(settings: Any) -> Any:
    """Returns the settings without private ones or any that name code or files, at any depth."""
    if isinstance(settings, list):
        return [_drop_external_references(item) for item in settings]
    if not isinstance(settings, dict):
        return settings
    return {
        key: _drop_external_references(value)
        for key, value in settings.items()
        if key not in _SETTINGS_WITH_EXTERNAL_REFERENCES and not key.startswith("_")
    }


def _describe_tensors(tensors: dict[str, Tensor]) -> Message:
    """Returns the type in which the runner gets each tensor, and its shape."""
    descriptions = {}
    for key, tensor in tensors.items():
        is_float = tensor.dtype in (*FLOATS, *_FLOAT8_TYPES)
        descriptions[key] = ["float32" if is_float else tensor.dtype, list(tensor.shape)]
    return descriptions


def _widen_float8(tensor: Tensor) -> Tensor:
    """Returns the tensor in a type that the runner's NumPy has."""
    return tensor.cast("float32") if tensor.dtype in _FLOAT8_TYPES else tensor
