"""Builds and loads a model with transformers, and adds an adapter to it with PEFT.

Neither library is given a path or a name. They get settings and tensors, so they have nothing to
open, import or download. A class is chosen only from transformers' own tables.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from .channel import Message, Refusal
from .torch_weights import LeavingMissingWeightsEmpty

_CLASS_TABLES = (
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
)
"""Each table maps a model type to one or more class names. Earlier tables are preferred."""
_MOST_LISTED_KEYS = 3


def load_model(settings: Message, state_dict: dict[str, Any]) -> Any:
    """Returns the model in float32, and refuses a state dict that does not fill all of it."""
    model_class = _choose_class(settings)
    # The loader chooses its renamings by the model type, which must be the class's own.
    settings = settings | {"model_type": model_class.config_class.model_type}
    with LeavingMissingWeightsEmpty():
        model, report = model_class.from_pretrained(
            None,
            config=model_class.config_class.from_dict(settings),
            state_dict=state_dict,
            dtype=torch.float32,
            # The other implementations leave out some settings, such as a cap on the scores.
            attn_implementation="eager",
            experts_implementation="eager",
            ignore_mismatched_sizes=True,  # They are then reported, and refused below.
            output_loading_info=True,
        )
    misshapen_keys = [
        f"{key} as {list(saved_shape)}, not {list(needed_shape)}"
        for key, saved_shape, needed_shape in report["mismatched_keys"]
    ]
    if misshapen_keys:
        raise Refusal(f"the checkpoint has {_list_some(misshapen_keys)}")
    # The report leaves out the keys that a class has marked as optional.
    _refuse_missing_keys({*report["missing_keys"], *_list_empty_weights(model)}, "checkpoint")
    return model


def _choose_class(settings: Message) -> Any:
    """Returns the class that `architectures` lists, or else the usual one for the model type."""
    model_type = settings.get("model_type")
    names_of_type = [name for table in _CLASS_TABLES for name in _list_names(table, model_type)]
    # An unknown model type may be a known architecture under a new name, so we allow any class.
    known_names = names_of_type or [
        name for table in _CLASS_TABLES for kind in table for name in _list_names(table, kind)
    ]
    architectures = settings.get("architectures") or []
    listed_names = [name for name in known_names if name in architectures]
    names = listed_names or names_of_type
    if not names:
        raise Refusal(
            f"transformers {transformers.__version__} has no class for the model type "
            f"{model_type!r}, and code that comes with a checkpoint is never run\n"
            "Pass --python with an environment whose transformers has one."
        )
    return getattr(transformers, names[0])


def _list_names(table: Any, model_type: Any) -> list[str]:
    names = table.get(model_type, ())
    return [names] if isinstance(names, str) else list(names)


def add_adapter(model: Any, settings: Message, state_dict: dict[str, Any]) -> Any:
    """Returns the model with a LoRA added. It refuses missing or unexpected adapter tensors."""
    import peft

    config = peft.LoraConfig.from_peft_type(**settings)
    adapted_model = peft.get_peft_model(model, config, low_cpu_mem_usage=True)
    report = peft.set_peft_model_state_dict(adapted_model, state_dict, low_cpu_mem_usage=True)
    if report.unexpected_keys:
        raise Refusal(f"PEFT has no place for the adapter's {_list_some(report.unexpected_keys)}")
    _refuse_missing_keys(_list_empty_weights(adapted_model), "adapter")
    # The adapter's layers are now inside the model, whose sublayers keep their paths.
    return adapted_model.eval().get_base_model()


def _list_empty_weights(model: Any) -> list[str]:
    return [key for key, weight in model.named_parameters() if weight.is_meta]


def _refuse_missing_keys(keys: Iterable[str], holder: str) -> None:
    if listed_keys := _list_some(keys):
        raise Refusal(f"the model has weights that the {holder} lacks: {listed_keys}")


def _list_some(texts: Iterable[str]) -> str:
    sorted_texts = sorted(texts)
    listed = ", ".join(sorted_texts[:_MOST_LISTED_KEYS])
    if len(sorted_texts) > _MOST_LISTED_KEYS:
        listed += f" and {len(sorted_texts) - _MOST_LISTED_KEYS} more"
    return listed
