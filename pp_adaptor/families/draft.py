"""Words the refusal to guess a split, with a family file to start from."""

import math
from collections.abc import Sequence

import yaml

from ..conventions.patterns import generalised
from ..model.dtypes import FLOATS
from ..model.model import Parameter
from ..text import escape_controls
from .family import LEAVES, Family


def _pattern(key: str, parameter: Parameter) -> str:
    sublayer, _, leaf = parameter.key.rpartition(".")
    if leaf not in LEAVES or parameter.main_tensor.dtype not in FLOATS:
        return generalised(parameter.key)
    # An entry that is itself the layer goes by its index: `weight` would match every sublayer's.
    return generalised(sublayer) or key.rpartition(".")[0] or key


def _quote_for_yaml(text: str) -> str:
    return yaml.safe_dump(text, default_style='"', allow_unicode=True, width=math.inf).rstrip("\n")


def _spell_origin(origin: str) -> str:
    """The origin is the name of a shipped family, or the path of a family file."""
    return origin if origin.isidentifier() else _quote_for_yaml(origin)


def asking_for_rules(uncovered: Sequence[tuple[str, Parameter]], family: Family | None) -> str:
    kinds = {generalised(key): parameter.main_tensor for key, parameter in uncovered}
    patterns = dict.fromkeys(_pattern(key, parameter) for key, parameter in uncovered)
    lacking = f"the family {family.name} has no" if family else "no family has a"
    lines = [
        f"mp changes, but {lacking} rule for these keys, and a wrong split would be silent:",
        *(f"  {escape_controls(key)}  {tensor}" for key, tensor in kinds.items()),
        "Save this as my_model.yaml, give each a split (column, row, vocab or replicated), "
        "and pass --family my_model.yaml:",
        "  name: my_model",
        *([f"  extends: {_spell_origin(family.origin)}"] if family else []),
        "  tensors:",
        *(f"    - {{match: {_quote_for_yaml(pattern)}, split: CHOOSE}}" for pattern in patterns),
    ]
    return "\n".join(lines)
