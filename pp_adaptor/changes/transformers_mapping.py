"""These helpers are shared by the import from Hugging Face transformers and the export to it.

A *family* describes an architecture, and the `huggingface` section of its file is the *mapping*:
the keys that transformers renames, the weights that it transposes or fuses, and its config. The
*head* is the output layer.
"""

from __future__ import annotations

from ..conventions import patterns
from ..families.classifiers import is_classifier_key
from ..families.family import Family
from ..families.schema import HuggingFace
from ..model.model import Model, Parameter
from ..model.notes import Notes
from ..model.tensor import Tensor

DESCRIBE_THE_MODEL = (
    "Describe it in a family file with a huggingface section, and pass that as --family."
)


def note_library_warning(family: Family, notes: Notes) -> None:
    """Passes on the family file's warning about this library's model, if it has one."""
    if family.build.warning:
        notes.add_notice(f"warning: {family.build.warning}")


def has_place(key: str, family: Family, is_classifier: bool) -> bool:
    """Returns whether the family has this tensor. A classifier's layer needs `is_classifier`."""
    if is_classifier_key(key, family):
        return is_classifier
    return family.match(key) is not None


def transpose_linear_weights(
    model: Model, mapping: HuggingFace, head_key: str, transposes_head: bool
) -> Model:
    """Converts linear weights between Paddle's [in, out] and PyTorch's [out, in], either way."""

    def transpose_if_linear(key: str, parameter: Parameter) -> Parameter:
        if key == head_key:
            is_linear = transposes_head
        else:
            is_linear = patterns.has_any_pattern(mapping.transposed, key)
        if is_linear and len(parameter.shape) == 2:
            return parameter.map_tensors(Tensor.transpose)
        return parameter

    return model.map_parameters(transpose_if_linear)
