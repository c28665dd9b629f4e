"""Works out which form of a model the target job has, from an example of that job."""

from __future__ import annotations

from msgspec.structs import replace

from ..evidence.family import builder_of, libraries_with
from ..families.catalog import builds_of
from ..families.family import Family
from ..families.splits import Splits
from ..model.model import Model, Parameter
from ..model.tensor import Tensor
from .like import Example


def find_example_library(example: Example) -> str | None:
    """The library whose build of the family has the example's keys, if one has their root.

    A model of the user's own may have one library's root and another's sublayers. The sublayers
    decide, since layers are paired whatever their root is.
    """
    keys = list(example.model.full_keys())
    if not libraries_with(keys, example.model):
        return None
    builds = builds_of(example.model.family.value)

    def count_known_keys(library: str) -> int:
        return sum(builds[library].match(key) is not None for key in keys)

    library_by_root = builder_of(example.model, example.job)
    return max([library_by_root, *builds], key=count_known_keys)


def orient_head_like_example(model: Model, family: Family | None, example: Example) -> Model:
    """Transposes the output layer where the example's shape shows that it lies the other way."""
    if family is None or family.file.tied is None:
        return model
    head_key = family.file.tied.head
    head = dict(model.parameters()).get(head_key)
    example_head = dict(example.model.parameters()).get(head_key)
    if head is None or example_head is None or head.tied_to:
        return model
    is_transposed = head.shape != example_head.shape and head.shape == example_head.shape[::-1]
    if not is_transposed or Splits(model, family).vocabulary_axis(head_key, head) is None:
        return model

    def transpose_head(key: str, parameter: Parameter) -> Parameter:
        if key != head_key:
            return parameter
        transposed = parameter.map_tensors(Tensor.transpose)
        if parameter.axis is None:
            return transposed
        return replace(transposed, axis=1 - parameter.axis)

    return model.map(transpose_head)
