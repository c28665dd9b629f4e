"""Builds the error message for tensors that have no split rule, with a draft of a family file.

A *family file* describes an architecture in YAML. Each of its *rules* says how tensor parallelism
(mp) splits the tensors whose keys match a pattern. A tensor that is split along the wrong axis may
still load, so a split is never guessed: the user completes the draft, by choosing each split.

A *full key*, such as `3.mlp.up_proj.weight`, is a layer's prefix followed by `parameter.key`.
"""

import math
from collections.abc import Sequence

import yaml

from ..conventions.patterns import mask_numbers
from ..model.dtypes import FLOATS
from ..model.model import Parameter
from ..text import escape_controls
from .family import USUAL_LEAVES, Family


def describe_missing_rules(
    uncovered: Sequence[tuple[str, Parameter]], family: Family | None
) -> str:
    """Returns the refusal. `uncovered` has the full key and parameter of all that lack a rule."""
    if family:
        cause = f"the family {family.name} has no rule"
    else:
        cause = "no family has a rule"
    lines = [f"mp changes, but {cause} for these keys, and a wrong split would be silent:"]
    # Keys that differ only in their numbers get one line.
    tensor_by_key = {mask_numbers(key): parameter.main_tensor for key, parameter in uncovered}
    for key, tensor in tensor_by_key.items():
        lines.append(f"  {escape_controls(key)}  {tensor}")
    lines.append("With --model, the splits are found by running the job's own model.")
    lines.append(
        "Save this as my_model.yaml, give each a split (column, row, vocab or replicated), "
        "and pass --family my_model.yaml:"
    )
    for line in _draft_family_file(uncovered, family):
        lines.append(f"  {line}")
    return "\n".join(lines)


def _draft_family_file(
    uncovered: Sequence[tuple[str, Parameter]], family: Family | None
) -> list[str]:
    """Returns the lines of a family file that has a rule to fill in for each kind of parameter."""
    lines = [*start_family_file(family), "tensors:"]
    patterns = [_suggest_pattern(key, parameter) for key, parameter in uncovered]
    for pattern in dict.fromkeys(patterns):  # A dict keeps the first of each, in order.
        lines.append(f"  - {{match: {quote_for_yaml(pattern)}, split: CHOOSE}}")
    return lines


def start_family_file(family: Family | None) -> list[str]:
    """Returns the first lines of a file that extends this family, if there is one."""
    lines = ["name: my_model"]
    if family:
        # `origin` is a built-in family's name, which needs no quotes, or a file's path, which may.
        base = family.origin if family.origin.isidentifier() else quote_for_yaml(family.origin)
        lines.append(f"extends: {base}")
    return lines


def _suggest_pattern(full_key: str, parameter: Parameter) -> str:
    """Returns a pattern that covers the parameter, in this layer and in others like it."""
    sublayer, _, leaf = parameter.key.rpartition(".")  # Such as `mlp.up_proj` and `weight`.
    # A rule for a sublayer covers only its weight, bias and LoRA factors, and none that is
    # quantised. For any other tensor, the pattern has to include the leaf.
    if leaf not in USUAL_LEAVES:
        return mask_numbers(parameter.key)
    is_quantised = parameter.main_tensor.dtype not in FLOATS
    if sublayer:
        return mask_numbers(parameter.key if is_quantised else sublayer)
    # The tensor lies in no sublayer, as in `5.weight`. The pattern needs the layer's prefix, `5`,
    # since the pattern `weight` would match every weight of the model.
    if is_quantised:
        return full_key
    layer_prefix, _, _ = full_key.rpartition(".")
    return layer_prefix or full_key


def quote_for_yaml(text: str) -> str:
    """Returns the text in double quotes and on one line, with whatever YAML needs escaped."""
    return yaml.safe_dump(text, default_style='"', allow_unicode=True, width=math.inf).rstrip("\n")
