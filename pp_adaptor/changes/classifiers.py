"""Moves a classifier's last layer, its class and its labels from one library to another.

A *classifier* has a small linear layer, usually `score`, in place of a language model's output
layer. Its *task* is to label a sequence, as a reward model does, or each token. Paddle holds the
layer's weight as [hidden, labels], and PyTorch as [labels, hidden].

A *family* describes an architecture, and its `huggingface` section is the *mapping*. The models
here have whole tensors, under the family's own keys.
"""

from __future__ import annotations

from dataclasses import dataclass

from ..conventions.config import Config, read_whole_number
from ..errors import PASS_THE_RIGHT_CONFIG, InputError
from ..families.classifiers import find_classifier_layer, is_classifier, read_task
from ..families.family import Family
from ..families.schema import HuggingFace, Task
from ..families.splits import Splits
from ..model.facts import Doubt
from ..model.model import Model, Parameter
from ..model.notes import Notes
from ..model.tensor import Tensor
from .editing import rename_keys

_BIAS_SETTING = "token_classification_bias"
_LABEL_SETTINGS = ("num_labels", "id2label", "label2id")
PEFT_TASK_TYPES: dict[Task, str] = {
    "SequenceClassification": "SEQ_CLS",
    "TokenClassification": "TOKEN_CLS",
}


@dataclass(frozen=True)
class Classifier:
    """This describes a classifier's last layer, as the source has it."""

    task: Task
    layer: str
    label_count: int
    has_bias: bool
    has_label_rows: bool
    """This is set if the weight is [labels, hidden]."""


def find_classifier(
    model: Model, family: Family, notes: Notes, *, is_saved_by_pytorch: bool = False
) -> Classifier | None:
    """Returns the model's classifier, or None if it is a language model."""
    parameters = dict(model.parameters())
    layer = find_classifier_layer(parameters, family)
    if layer is None or not is_classifier(model, family):
        return None

    weight = parameters[f"{layer}.weight"]
    hidden_size = Splits(model, family).hidden_size
    if len(weight.shape) != 2 or hidden_size not in weight.shape:
        raise InputError(
            f"{layer}.weight is {weight.main_tensor}, but the hidden size is {hidden_size}\n"
            "A classifier's weight has one axis of that size, and one for its labels."
        )
    rows, columns = weight.shape
    # PaddleFormers does not transpose this weight in its own exports. So the shape is trusted, and
    # only a square weight is judged by who saved it.
    if rows == columns:
        has_label_rows = is_saved_by_pytorch
    else:
        has_label_rows = columns == hidden_size
    has_bias = f"{layer}.bias" in parameters
    task = read_task(model.config) or _infer_task(layer, has_bias, family, notes)
    if layer not in family.file.classifier_layers.get(task, []):
        raise InputError(
            f"a model for {task} has no place for {layer}.weight\n{PASS_THE_RIGHT_CONFIG}"
        )
    return Classifier(
        task=task,
        layer=layer,
        label_count=rows if has_label_rows else columns,
        has_bias=has_bias,
        has_label_rows=has_label_rows,
    )


def find_adapters_classifier(
    adapter: Model, family: Family, task_type: object, notes: Notes
) -> Classifier | None:
    """Returns the classifier whose layer an adapter in Paddle's form has trained, if any.

    PEFT's `task_type` goes before the config, which is often that of the base language model.
    """
    parameters = dict(adapter.parameters())
    layer = find_classifier_layer(parameters, family)
    if layer is None or not is_classifier(adapter, family):
        return None
    has_bias = f"{layer}.bias" in parameters
    stated_task = next((task for task, name in PEFT_TASK_TYPES.items() if name == task_type), None)
    task = stated_task or read_task(adapter.config) or _infer_task(layer, has_bias, family, notes)
    label_count = parameters[f"{layer}.weight"].shape[-1]
    return Classifier(task, layer, label_count, has_bias, has_label_rows=False)


def _infer_task(layer: str, has_bias: bool, family: Family, notes: Notes) -> Task:
    """Returns the task of a job whose config is still that of the model it started from."""
    tasks = [task for task, layers in family.file.classifier_layers.items() if layer in layers]
    if len(tasks) == 1:
        return tasks[0]
    if has_bias:  # No library gives the layer a bias in a classifier of sequences.
        return "TokenClassification"
    notes.assume(
        Doubt(
            f"{layer} labels whole sequences, since the config names no classifier",
            "Pass a --config whose architectures has the job's class, which ends in "
            "ForSequenceClassification or ForTokenClassification.",
        )
    )
    return "SequenceClassification"


def orient_weight(model: Model, classifier: Classifier, *, with_label_rows: bool) -> Model:
    """Makes the weight [labels, hidden], or else [hidden, labels]."""
    if classifier.has_label_rows == with_label_rows:
        return model

    def transpose_weight(key: str, parameter: Parameter) -> Parameter:
        if key == f"{classifier.layer}.weight":
            return parameter.map_tensors(Tensor.transpose)
        return parameter

    return model.map_parameters(transpose_weight)


def find_transformers_class(classifier: Classifier, mapping: HuggingFace) -> str | None:
    for name in mapping.classifiers:
        if name.endswith(classifier.task):
            return name
    return None


def export_layer(model: Model, classifier: Classifier, family: Family) -> Model:
    """Gives the layer the name and the axes that it has in transformers."""
    model = orient_weight(model, classifier, with_label_rows=True)
    new_layer = _get_usual_layer_name(classifier, family)

    def rename_key(key: str) -> str:
        layer, _, leaf = key.rpartition(".")
        return f"{new_layer}.{leaf}" if layer == classifier.layer else key

    return rename_keys(model, rename_key)


def _get_usual_layer_name(classifier: Classifier, family: Family) -> str:
    """Returns the name that transformers, and Paddle's own classes, give the last layer."""
    usual_name, *_other_names = family.file.classifier_layers[classifier.task]
    return usual_name


def export_settings(classifier: Classifier, config: Config, mapping: HuggingFace) -> Config:
    """Returns the settings with which transformers builds this classifier."""
    class_name = find_transformers_class(classifier, mapping)
    if class_name is None:
        raise InputError(
            f"transformers has no class for {classifier.task} of the type {mapping.model_type}, "
            f"so it has no place for {classifier.layer}.weight\n"
            "If yours has one, list it under huggingface.classifiers in a family file, and pass "
            "that as --family."
        )
    if classifier.has_bias and classifier.task == "SequenceClassification":
        raise InputError(
            f"{class_name} has no place for {classifier.layer}.bias\n"
            "It adds a constant to each score. To do without that, drop it with --rules."
        )
    settings = {"architectures": [class_name]} | _check_or_make_labels(classifier, config)
    has_other_bias = config.get(_BIAS_SETTING, True) != classifier.has_bias
    if classifier.task == "TokenClassification" and has_other_bias:
        settings[_BIAS_SETTING] = classifier.has_bias
    return settings


def import_settings(classifier: Classifier, config: Config, family: Family) -> Config:
    """Returns the settings with which the family's Paddle library builds this classifier."""
    class_name = _name_paddle_class(classifier, family)
    mapping = family.file.huggingface
    # If the library has no such class, the config names one that exists, and still shows the task.
    if mapping and class_name not in family.build.classifiers:
        class_name = find_transformers_class(classifier, mapping) or class_name
    return {"architectures": [class_name]} | _check_or_make_labels(classifier, config)


def fit_base_config(classifier: Classifier, config: Config, family: Family) -> Config:
    """Returns a base model's config for an adapter's classifier, whose labels may be others."""
    if set(_count_stated_labels(config).values()) - {None, classifier.label_count}:
        config = {key: value for key, value in config.items() if key not in _LABEL_SETTINGS}
    return config | import_settings(classifier, config, family)


def _name_paddle_class(classifier: Classifier, family: Family) -> str:
    return family.file.architecture.removesuffix("ForCausalLM") + f"For{classifier.task}"


def note_library_class(model: Model, family: Family | None, notes: Notes) -> None:
    """Tells the user if the library lacks a class for this classifier, or differs on its bias."""
    classifier = find_classifier(model, family, notes) if family else None
    if family is None or classifier is None:
        return
    title = family.library.title
    class_name = _name_paddle_class(classifier, family)
    builds_bias_by_class = family.build.classifiers
    builds_bias = builds_bias_by_class.get(class_name, False)
    usual_layer = _get_usual_layer_name(classifier, family)
    if class_name not in builds_bias_by_class or classifier.layer != usual_layer:
        notes.add_notice(
            f"{title} has no class for this classifier: build the model without its head, and add "
            f"a Linear called {classifier.layer}, with {classifier.label_count} outputs"
        )
    elif classifier.has_bias and not builds_bias:
        notes.add_notice(
            f"warning: {title} builds {class_name} without {classifier.layer}.bias, so the target "
            "computes something else unless the job adds that bias to its model"
        )
    elif builds_bias and not classifier.has_bias:
        notes.add_notice(
            f"warning: {title} builds {class_name} with {classifier.layer}.bias, which the source "
            "lacks: the job must start it at zero"
        )


def _count_stated_labels(config: Config) -> dict[str, int | None]:
    counts = {"num_labels": read_whole_number(config, "num_labels")}
    if isinstance(config.get("id2label"), dict):
        counts["id2label"] = len(config["id2label"])
    return counts


def _check_or_make_labels(classifier: Classifier, config: Config) -> Config:
    """Returns labels for a config that has none, and refuses one that counts them wrongly."""
    stated_counts = _count_stated_labels(config)
    for key, count in stated_counts.items():
        if count not in (None, classifier.label_count):
            raise InputError(
                f"the config's {key} gives {count} labels, but {classifier.layer}.weight has "
                f"{classifier.label_count}\n{PASS_THE_RIGHT_CONFIG}"
            )
    if any(stated_counts.values()):
        return {}
    # Every library would otherwise build two labels.
    labels = [f"LABEL_{number}" for number in range(classifier.label_count)]
    return {
        "id2label": {str(number): label for number, label in enumerate(labels)},
        "label2id": {label: number for number, label in enumerate(labels)},
    }
