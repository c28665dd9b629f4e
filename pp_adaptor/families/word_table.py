"""This module finds a model's word table, and tells whether it serves as the output layer too.

The *word table* is the embedding of the vocabulary. The output layer, or *head*, is *tied* if it is
the same tensor. The model's *family*, a YAML description of its architecture, gives the table's
key. For a Hugging Face model that has no family, it is inferred from the config and shapes.

A `Spelling` says how one checkpoint names its weights. A *block* is a numbered transformer layer.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from ..conventions.config import Config, flatten_text_config, read_tie_setting
from ..conventions.keys import NUMBERED_KEY
from ..model.boxes import Shape
from ..model.model import Model
from .family import HEAD_KEY
from .spelling import Spelling

# This matches classes such as BertForTokenClassification and LlamaModel, but not GPT2LMHeadModel.
_CLASS_WITHOUT_HEAD = re.compile(r".*(Classification|QuestionAnswering|(?<!Head)Model)")
# Nearly every decoder of transformers whose keys start like this calls its output layer lm_head.
_ROOTS_WITH_USUAL_HEAD = ("model.", "transformer.", "language_model.model.")


def find_tables(model: Model, spelling: Spelling, plain_keys: Mapping[str, str]) -> list[str]:
    """Returns the full keys of the word table and of its copies, the model's own first.

    `plain_keys` gives, for each full key, the key that the family has for the same weight.
    """
    table_keys = [key for key, plain_key in plain_keys.items() if spelling.is_table(plain_key)]
    if not table_keys and spelling.is_pytorch:  # A Hugging Face model may give it any key.
        return _find_tables_by_shape(model)
    # A table within a block is the copy of a multi-token prediction layer, so it goes last.
    return sorted(table_keys, key=_is_in_block)


def _find_tables_by_shape(model: Model) -> list[str]:
    """Returns the keys of the matrices outside the blocks that have a row for each token."""
    row_counts = {key: rows for key, (rows, _) in _find_outer_matrices(model).items()}
    vocabulary_size = flatten_text_config(model.config or {}).get("vocab_size")
    if vocabulary_size not in row_counts.values():  # The table may have been padded.
        vocabulary_size = max(row_counts.values(), default=0)
    if vocabulary_size == 0:
        return []
    return [key for key, rows in row_counts.items() if rows == vocabulary_size]


def find_vocabulary_axes(
    model: Model, spelling: Spelling, plain_keys: Mapping[str, str]
) -> dict[str, int]:
    """Returns the axis over the vocabulary of each table and output layer, the word table first."""
    shapes = {key: parameter.shape for key, parameter in model.parameters()}
    tables = [key for key in find_tables(model, spelling, plain_keys) if len(shapes[key]) == 2]
    if not tables:
        return {}
    axes = dict.fromkeys(tables, 0)
    head_key = spelling.output_layer_key
    head_bias_key = head_key.removesuffix("weight") + "bias"
    for key, plain_key in plain_keys.items():
        if plain_key == head_key and spelling.is_transposed(head_key) is False:
            axes[key] = len(shapes[key]) - 1
        elif f".{plain_key}".endswith((f".{head_key}", f".{head_bias_key}")):
            axes[key] = 0
    size = shapes[tables[0]][0]
    return {key: axis for key, axis in axes.items() if shapes[key] and shapes[key][axis] == size}


def is_head_tied(model: Model, spelling: Spelling, tables: list[str]) -> bool:
    """Returns whether the output layer is the word table. `tables` comes from `find_tables`."""
    if not spelling.is_pytorch:
        # `has_tied_head` is set if a tie was detected when the checkpoint was read. A Paddle
        # pipeline may instead tie the two by putting the table in a layer that stages share.
        return model.has_tied_head or any(layer.shared_name for layer in model.layers)
    config = model.config or {}
    if not tables or lacks_output_layer(config):
        return False
    if model.has_tied_head:
        return True
    setting = read_tie_setting(config)
    if setting is not None:
        return setting
    # transformers omits the setting if it has the class's default value, which may be either. But
    # it never saves a tied output layer, so the files decide.
    return not has_head_of_its_own(model, tables[0])


def has_head_of_its_own(model: Model, table: str) -> bool:
    """Returns whether a Hugging Face model stores an output layer separately from `table`."""
    shapes = _find_outer_matrices(model)
    # The key is tried before the shape, since an lm_head may have fewer rows than the table.
    if any(key.endswith(HEAD_KEY) for key in shapes):
        return True
    if _is_encoder_decoder(model):  # Its encoder and its decoder may each have a table.
        return False
    # Any other matrix of the table's shape is assumed to be an output layer.
    table_shape = shapes.pop(table, None)
    return table_shape in shapes.values()


def lacks_output_layer(config: Config) -> bool:
    """Returns whether the config names only transformers classes that have no LM head."""
    classes = config.get("architectures")
    # A model with `auto_map` brings its own code, whose class names follow no rule.
    if not isinstance(classes, list) or not classes or "auto_map" in config:
        return False
    return all(_CLASS_WITHOUT_HEAD.fullmatch(str(name)) for name in classes)


def can_untie_as_lm_head(model: Model, table: str, is_head_named: bool) -> bool:
    """Returns whether a tied model without a family can safely be given a separate lm_head.

    `is_head_named` is set if the caller already knows that the output layer is called lm_head.
    """
    if _is_encoder_decoder(model):  # T5 scales its output only if it is tied.
        return False
    return is_head_named or table.startswith(_ROOTS_WITH_USUAL_HEAD)


def _is_encoder_decoder(model: Model) -> bool:
    config = model.config or {}
    return bool(config.get("is_encoder_decoder"))


def _is_in_block(key: str) -> bool:
    return NUMBERED_KEY.fullmatch(key) is not None


def _find_outer_matrices(model: Model) -> dict[str, Shape]:
    """Returns the shapes of the matrices that lie outside the numbered blocks, by full key."""
    return {
        key: parameter.shape
        for key, parameter in model.parameters()
        if len(parameter.shape) == 2 and not _is_in_block(key)
    }
