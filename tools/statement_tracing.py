"""Follows a model's mapping statements, to tell what each of Paddle's tensors is made of.

A statement is `names -> names`, and then any options, as in `q^T, k^T, v^T -> qkv, fused_qkv`. Its
results may be the inputs of later ones. A name that no statement has made is a *source*: a tensor
of the Hugging Face folder. Every number in a key becomes `*`, so one block stands for all.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from pp_adaptor.conventions.patterns import mask_numbers

_NUMBER_MACRO = re.compile(r"\$[A-Z_]+")
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[]*\])")
_NOTHING = "_"


@dataclass(frozen=True)
class Recipe:
    """This says how one tensor is made."""

    sources: tuple[str, ...]
    is_transposed: bool = False
    options: frozenset[str] = frozenset()
    """These are the macros and options on the way, such as `fused_ffn` or `dtype='float32'`."""
    is_cut: bool = False
    """This is set if a source is cut into pieces on the way, which may then be reordered."""


def trace_statements(statements: Iterable[str]) -> dict[str, Recipe]:
    """Returns the recipe for each key of Paddle's model that the statements make."""
    recipes = {}
    intermediate_names = set()
    for text in dict.fromkeys(map(_mask_numbers_in_statement, statements)):
        inputs, outputs, options = _parse_statement(text)
        if _NOTHING in (*inputs, *outputs):
            continue
        names = [name.removesuffix("^T") for name in inputs]
        used = [recipes.get(name, Recipe((name,))) for name in names]
        recipe = Recipe(
            sources=tuple(dict.fromkeys(source for part in used for source in part.sources)),
            is_transposed=used[0].is_transposed != inputs[0].endswith("^T"),
            options=frozenset(options).union(*(part.options for part in used)),
            is_cut=len(outputs) > 1 or any(part.is_cut for part in used),
        )
        # A tied output layer is made of the word table, which the model still has.
        if not outputs[0].endswith("lm_head.weight"):
            intermediate_names.update(name for name in names if name in recipes)
        intermediate_names -= set(outputs)
        recipes |= dict.fromkeys(outputs, recipe)
    return {key: recipe for key, recipe in recipes.items() if key not in intermediate_names}


def _mask_numbers_in_statement(statement: str) -> str:
    text = _NUMBER_MACRO.sub("*", statement.replace(" ", ""))
    return re.sub(r"[\w.*]+\.[\w.*]+", lambda name: mask_numbers(name[0]), text)


def _parse_statement(text: str) -> tuple[list[str], list[str], list[str]]:
    """Returns the inputs, the outputs and the options. A macro's name starts with `fused_`."""
    left, _, right = text.partition("->")
    outputs = []
    options = []
    for item in filter(None, _COMMA_OUTSIDE_BRACKETS.split(right)):
        is_option = "=" in item or item.startswith("fused_")
        if is_option:
            options.append(item)
        else:
            outputs.append(item)
    return left.split(","), outputs, options
