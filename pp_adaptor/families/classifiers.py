"""This module recognises a classifier: a model that ends in a small linear layer over its labels.

That layer takes the place of the language model's output layer. The *task* is to label a whole
sequence or each of its tokens, and a reward model labels a sequence with one number. A *family* is
a YAML description of an architecture, and its `classifier_layers` names the layer for each task.
"""

from __future__ import annotations

from collections.abc import Iterable

from ..conventions.config import Config
from ..model.model import Model
from .family import Family
from .schema import Task

TASKS: tuple[Task, ...] = ("SequenceClassification", "TokenClassification")


def is_classifier_key(key: str, family: Family | None) -> bool:
    """Returns whether the key is that of the weight or the bias of a classifier's last layer."""
    if family is None:
        return False
    layer, _, leaf = key.rpartition(".")
    for names in family.file.classifier_layers.values():
        if layer in names:
            return leaf in ("weight", "bias")
    return False


def find_classifier_layer(keys: Iterable[str], family: Family | None) -> str | None:
    """Returns the name of the last layer, such as `score`, if these keys are a classifier's."""
    for key in keys:
        if key.endswith(".weight") and is_classifier_key(key, family):
            return key.removesuffix(".weight")
    return None


def is_classifier(model: Model, family: Family | None) -> bool:
    """Returns whether the model has a classifier's layer, and is not a language model as well."""
    keys = set(model.full_keys())
    if family is None or find_classifier_layer(keys, family) is None:
        return False
    return family.head not in keys or read_task(model.config) is not None


def read_task(config: Config | None) -> Task | None:
    """Returns the task of the class that the config's `architectures` names, if it has one."""
    class_names = (config or {}).get("architectures")
    if not isinstance(class_names, list):
        return None
    for task in TASKS:
        if any(f"For{task}" in str(name) for name in class_names):
            return task
    return None
