"""Pairs the last layers of two classifiers, and checks that the target's config builds that layer.

A classifier ends in a linear layer over its labels, usually `score`, and has no language model's
head. Its task is to label a sequence or each token. A `Side` is the source or the target, its
`copies` are its parameters, and its `family` describes its architecture.
"""

from __future__ import annotations

from msgspec.structs import replace

from ..conventions.config import Config
from ..families.catalog import find_fusions_unknown_to_transformers
from ..families.classifiers import find_classifier_layer, is_classifier_key, read_task
from . import views
from .findings import Findings
from .sides import Side

_COMMON_LAYER = "score"
_DEFAULT_LABEL_COUNT = 2


def is_classifier(side: Side) -> bool:
    """Tells whether the side has a classifier's layer, and is not a language model as well."""
    keys = set(side.checkpoint.model.full_keys())
    if side.family is None or find_classifier_layer(keys, side.family) is None:
        return False
    return side.family.head not in keys or read_task(side.checkpoint.model.config) is not None


def match_classifier_layer(side: Side) -> None:
    """Renames a classifier's layer to `score`, and transposes its weight to [hidden, labels].

    This is done to the source and to the target, so that their layers can be compared.
    """
    if not is_classifier(side):
        return
    copies = []
    for copy in side.copies:
        if is_classifier_key(copy.key, side.family):
            _, _, leaf = copy.key.rpartition(".")
            copy = replace(copy, key=f"{_COMMON_LAYER}.{leaf}")
            if len(copy.shape) == 2 and _find_label_axis(copy.shape, side) == 0:
                copy = copy.map_views(views.transpose)
        copies.append(copy)
    side.copies = copies


def _find_label_axis(shape: tuple[int, ...], side: Side) -> int:
    rows, columns = shape
    if rows != columns:
        return 1 if rows == _measure_hidden_size(side) else 0
    # A square weight does not show its orientation, so we go by who saved it. An export by
    # PaddleFormers, which leaves sublayers fused, also leaves this weight untransposed.
    is_saved_by_paddle = not side.is_pytorch or find_fusions_unknown_to_transformers(
        side.checkpoint.model
    )
    return 1 if is_saved_by_paddle else 0


def _measure_hidden_size(side: Side) -> int | None:
    """Returns the width of the word table."""
    for copy in side.copies:
        match = side.family.match(copy.key) if side.family else None
        if match and match.rule.has_row_for_each_token and copy.shape:
            return copy.shape[-1]
    return None


def check_classifier(source: Side, target: Side, findings: Findings) -> None:
    """Records each way in which a library would not build the target as the source's classifier."""
    config = target.checkpoint.model.config
    if config is None or not is_classifier(target):
        return
    source_task = read_task(source.checkpoint.model.config)
    task = read_task(config)
    if source_task and task != source_task:
        findings.differ(
            f"the source is a model for {source_task}, "
            f"but the target's config has architectures={config.get('architectures')}"
        )
    # We check only a conversion to or from PyTorch. Otherwise a fault may come from the source.
    elif source.is_pytorch != target.is_pytorch:
        _check_class(target, config, findings)
        _check_layer(target, config, findings)


def _check_class(target: Side, config: Config, findings: Findings) -> None:
    class_names = config.get("architectures")
    is_known = read_task(config) is not None
    if is_known and target.is_pytorch and target.family and target.family.file.huggingface:
        known_names = target.family.file.huggingface.classifiers
        is_known = any(class_names == [name] for name in known_names)
    if not is_known:
        findings.differ(f"the target is a classifier, but has architectures={class_names}")


def _check_layer(target: Side, config: Config, findings: Findings) -> None:
    """Compares the layer that the config describes with the one that the target holds."""
    parameters = dict(target.checkpoint.model.parameters())
    layer = find_classifier_layer(parameters, target.family)
    shape = parameters[f"{layer}.weight"].shape
    label_count = config.get("num_labels") or _DEFAULT_LABEL_COUNT
    if isinstance(config.get("id2label"), dict):
        label_count = len(config["id2label"])
    label_axis = 0 if target.is_pytorch else 1
    if len(shape) != 2 or str(shape[label_axis]) != str(label_count):
        findings.differ(
            f"the target's config has {label_count} labels, but {layer}.weight is {list(shape)}"
        )
    if not target.is_pytorch:
        return
    builds_bias = read_task(config) == "TokenClassification" and bool(
        config.get("token_classification_bias", True)
    )
    if builds_bias != (f"{layer}.bias" in parameters):
        findings.differ(f"the target's config and its tensors disagree on {layer}.bias")
