"""Builds a model with the class that a library, such as PaddleFormers, has for its config.

The class is chosen among those that the installed library lists, so no text of a checkpoint is ever
imported. Nothing is loaded with from_pretrained, so nothing is downloaded.
"""

from __future__ import annotations

import importlib
import pkgutil
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NoReturn
from unittest import mock

import numpy as np
import paddle
from paddle.distributed.fleet.meta_parallel import ColumnParallelLinear, RowParallelLinear

from .channel import Message, Refusal

_LEAST_ELEMENTS_TO_SHARE = 1 << 16


class _PlaceholderModule(ModuleType):
    """This stands in for a module that needs a GPU. Its names can be imported, but not used."""

    def __init__(self, name: str, attributes_by_member: Message) -> None:
        super().__init__(name)
        self._attributes_by_member = attributes_by_member

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if _is_availability_check(name):
            return _return_false

        def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
            raise Refusal(f"it needs {self.__name__}.{name}, which cannot be run on CPUs")

        attributes = self._attributes_by_member.get(name, {})
        return type(name, (), {**attributes, "__new__": refuse, "is_available": _return_false})


def _is_availability_check(name: str) -> bool:
    return name.startswith("is_") and name.endswith("_available")


def _return_false(*arguments: Any, **keywords: Any) -> bool:
    return False


def replace_gpu_modules(members_by_module: Mapping[str, Message]) -> None:
    """Puts placeholders in the place of modules that the library imports, and that need a GPU.

    `members_by_module` maps a module's name to its classes, and each class to the attributes that
    the library reads at import time.
    """
    for name, members in members_by_module.items():
        sys.modules[name] = _PlaceholderModule(name, members)


def find_model_class(package: str, model_type: str, class_endings: list[str]) -> Any:
    """Returns the model type's class whose name has one of these endings, tried in order."""
    models = importlib.import_module(f"{package}.transformers")
    folder_names = [entry.name for entry in pkgutil.iter_modules(models.__path__) if entry.ispkg]
    for folder_name in folder_names:
        if folder_name != model_type.replace("-", "_"):
            continue
        module = importlib.import_module(f"{models.__name__}.{folder_name}.modeling")
        for ending in class_endings:
            for name, member in vars(module).items():
                if name.endswith(ending) and getattr(member, "__module__", "") == module.__name__:
                    return member
    raise Refusal(
        f"the installed {package} has no language model of the type {model_type!r}\n"
        "Pass --model, or --python with an environment that has it."
    )


def make_config(model_class: Any, saved_config: Message, settings: Message) -> Any:
    """Returns the library's reading of a config, with the settings that a job would lay over it."""
    config = model_class.config_class.from_dict(saved_config | settings)
    # Some constructors drop such settings, so the libraries' own scripts set them afterwards.
    text_config = getattr(config, "text_config", None)  # A multimodal model nests this.
    for key, value in settings.items():
        setattr(config, key, value)
        if hasattr(text_config, "to_dict"):
            setattr(text_config, key, value)
    return config


def build_without_values(package: str, model_class: Any, config: Any) -> Any:
    """Returns the model, without the library's own pass that gives its weights random values."""
    model_utils = importlib.import_module(f"{package}.transformers.model_utils")
    with model_utils.no_init_weights(), _sharing_equal_tables():
        return model_class(config)


@contextmanager
def _sharing_equal_tables() -> Iterator[None]:
    """Makes the layers that are built in this context share large constants that are equal.

    Each transformer layer may compute rope tables for every position, which can outweigh its
    weights.
    """
    table_by_name: dict[str, Any] = {}
    plain_set = paddle.nn.Layer.__setattr__

    def set_attribute(layer: Any, name: str, value: Any) -> None:
        # The exact type test leaves out parameters, which are a subclass and have no values yet.
        if type(value) is paddle.Tensor and value.size >= _LEAST_ELEMENTS_TO_SHARE:
            earlier = table_by_name.get(name)
            if earlier is not None and earlier.dtype == value.dtype and earlier.equal_all(value):
                value = earlier
            table_by_name[name] = value
        plain_set(layer, name, value)

    with mock.patch.object(paddle.nn.Layer, "__setattr__", set_attribute):
        yield


def add_lora(package: str, model: Any, saved_settings: Message) -> None:
    """Applies the library's LoRAModel, which replaces the sublayers that the settings name."""
    peft = importlib.import_module(f"{package}.peft")
    known_keys = peft.LoRAConfig.__dataclass_fields__
    settings = {key: value for key, value in saved_settings.items() if key in known_keys}
    peft.LoRAModel(model, peft.LoRAConfig(**settings | {"dtype": "float32"}))


def make_linears_whole(model: Any, paths: Collection[str]) -> None:
    """Replaces these parallel linears by unsplit ones, as the experts of a job with ep are."""
    for parent_path, parent in list(model.named_sublayers()):
        for name, linear in list(parent.named_children()):
            if f"{parent_path}.{name}" not in paths:
                continue
            row_count, column_count = linear.weight.shape
            if isinstance(linear, ColumnParallelLinear):
                column_count *= linear.world_size
            elif isinstance(linear, RowParallelLinear):
                row_count *= linear.world_size
            else:
                continue
            has_bias = linear.bias is not None
            setattr(parent, name, paddle.nn.Linear(row_count, column_count, bias_attr=has_bias))


def list_keys_that_loader_transposes(model: Any) -> set[str]:
    """Asks the library which weights it transposes as it loads files in PyTorch's orientation."""
    patterns = getattr(model, "transpose_weight_keys", None)
    if not patterns:
        return set()
    # We pass each matrix as a dummy of shape (1, 2), and see which come back as (2, 1).
    probes = {key: np.empty((1, 2)) for key, t in model.state_dict().items() if t.ndim == 2}
    probes = model.convert_transpose_selected_weights(probes, patterns)
    return {key for key, probe in probes.items() if probe.shape == (2, 1)}
