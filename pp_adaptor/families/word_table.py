"""Finds a model's word table, and tells whether it serves as the output layer too.

The family names the table. For a Hugging Face model of no family, the config and the shapes do.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from ..conventions.config import Config, of_the_text, tie_setting
from ..conventions.keys import NUMBERED
from ..model.boxes import Shape
from ..model.model import Model
from .family import HEAD
from .spelling import Spelling

_CLASS_WITHOUT_HEAD = re.compile(r".*(Classification|QuestionAnswering|(?<!Head)Model)")
_ROOTS_WITH_USUAL_HEAD = ("model.", "transformer.")
"""Nearly every decoder of transformers under these roots calls its output layer lm_head."""


def find_tables(model: Model, spelling: Spelling, plain_keys: Mapping[str, str]) -> list[str]:
    """Returns the full keys of the word table and of its copies, the model's own first."""
    named = [key for key, plain_key in plain_keys.items() if spelling.is_table(plain_key)]
    if named or not spelling.is_pytorch:
        return sorted(named, key=lambda key: bool(NUMBERED.fullmatch(key)))
    matrices = _outer_matrices(model)
    vocabulary = of_the_text(model.config or {}).get("vocab_size")
    if vocabulary not in [rows for rows, _ in matrices.values()]:  # It may have been padded.
        vocabulary = max((rows for rows, _ in matrices.values()), default=0)
    return [key for key, (rows, _) in matrices.items() if rows == vocabulary != 0]


def is_tied(model: Model, spelling: Spelling, tables: list[str]) -> bool:
    """Returns whether the output layer is the word table. `tables` comes from `find_tables`."""
    if not spelling.is_pytorch:
        return model.has_tied_head or any(layer.shared_name for layer in model.layers)
    config = model.config or {}
    if not tables or lacks_output_layer(config):
        return False
    if model.has_tied_head:
        return True
    setting = tie_setting(config)
    if setting is not None:
        return setting
    # transformers leaves a default out of the config, and a tied output layer out of the files.
    return not has_head_of_its_own(model, tables[0])


def has_head_of_its_own(model: Model, table: str) -> bool:
    """Returns whether a Hugging Face model stores an output layer beside its word table."""
    matrices = _outer_matrices(model)
    if any(key.endswith(HEAD) for key in matrices):  # It may have fewer rows than the table.
        return True
    shape = matrices.pop(table, None)
    is_encoder_decoder = (model.config or {}).get("is_encoder_decoder")  # Each half has a table.
    return shape in matrices.values() and not is_encoder_decoder


def lacks_output_layer(config: Config) -> bool:
    """Returns whether the config names a class of transformers that predicts no words."""
    classes = config.get("architectures")
    if not isinstance(classes, list) or not classes or "auto_map" in config:
        return False
    return all(_CLASS_WITHOUT_HEAD.fullmatch(str(name)) for name in classes)


def can_have_usual_head(model: Model, table: str, is_head_named: bool) -> bool:
    """Returns whether a model of no family may be taken to compute the same with an lm_head."""
    if (model.config or {}).get("is_encoder_decoder"):  # T5 scales its output only if it is tied.
        return False
    return is_head_named or table.startswith(_ROOTS_WITH_USUAL_HEAD)


def _outer_matrices(model: Model) -> dict[str, Shape]:
    return {
        key: parameter.shape
        for key, parameter in model.parameters()
        if len(parameter.shape) == 2 and not NUMBERED.fullmatch(key)
    }
