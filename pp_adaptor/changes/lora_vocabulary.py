"""Deals with what an adapter has done to the vocabulary: a new size, and single trained rows.

The *table* is the embedding table, and the *head* is the output layer. A delta's `trained` tensors
replace the base's tensors. They are stored under *plain* keys, which are the same in every library.
`plain_key_map` maps each of the base's keys to its plain key.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from msgspec.structs import replace

from ..conventions.config import replace_text_setting
from ..conventions.lora import is_out_by_in
from ..errors import InputError, list_some
from ..families import word_table
from ..families.spelling import Spelling
from ..model.model import Model, Parameter
from ..model.notes import Notes
from ..model.tensor import Tensor, assemble
from .adapters import AreEqual, LoraDelta, TokenRows


def resize_to_adapter(
    model: Model,
    spelling: Spelling,
    plain_key_map: Mapping[str, str],
    delta: LoraDelta,
    notes: Notes,
) -> Model:
    """Resizes the base to the vocabulary of the adapter's table. The merge fills in the values."""
    axes = word_table.find_vocabulary_axes(model, spelling, plain_key_map)
    if not axes:
        return model
    table_key = next(iter(axes))  # The embedding table is listed first.
    old_table = dict(model.parameters())[table_key]
    new_table = delta.trained.get(plain_key_map[table_key])
    # A table of another width is not a resized table. The merge refuses it later.
    if new_table is None or new_table.shape[1:] != old_table.shape[1:]:
        return model
    old_size = old_table.shape[0]
    size = new_table.shape[0]
    if size == old_size:
        return model

    missing_keys = [key for key in axes if plain_key_map[key] not in delta.trained]
    if missing_keys:
        raise InputError(
            f"the adapter has a vocabulary of {size} where the source has {old_size}, but it "
            f"lacks {list_some(missing_keys)} at that size\nMerge it into the resized model that "
            "it was trained on, or save it with save_embedding_layers=True."
        )

    def resize_parameter(key: str, parameter: Parameter) -> Parameter:
        if key not in axes:
            return parameter
        return parameter.map_tensors(lambda tensor: tensor.resize(axes[key], size))

    notes.add_notice(f"the vocabulary has the adapter's {size} rows, and not the base's {old_size}")
    model = model.map_parameters(resize_parameter)
    if not model.config:
        return model
    return replace(model, config=replace_text_setting(model.config, "vocab_size", size))


def fill_in_token_rows(
    model: Model,
    spelling: Spelling,
    plain_key_map: Mapping[str, str],
    delta: LoraDelta,
    are_equal: AreEqual,
) -> LoraDelta:
    """Returns the delta with its single trained rows written into whole trained tensors."""
    if not delta.token_rows:
        return delta
    weights = {plain_key_map[key]: parameter.main_tensor for key, parameter in model.parameters()}
    table_keys = word_table.find_tables(model, spelling, plain_key_map)
    is_tied = bool(table_keys) and word_table.is_head_tied(model, spelling, table_keys)
    head_key = spelling.output_layer_key

    token_rows = dict(delta.token_rows)
    if is_tied:
        _drop_rows_of_tied_head(token_rows, plain_key_map[table_keys[0]], head_key, are_equal)

    trained = dict(delta.trained)
    for key, rows in token_rows.items():
        table = trained.get(key, weights.get(key))
        if table is None or key in delta.updates:
            raise _make_token_rows_error(key)
        if key == head_key:
            if key in trained:
                table = _reorient_head(table, delta)
            elif spelling.is_transposed(key) is False:
                table = table.transpose()
            trained[key] = _reorient_head(_replace_rows(key, table, rows), delta)
            continue
        trained[key] = _replace_rows(key, table, rows)
        if is_tied and key == plain_key_map[table_keys[0]]:  # PEFT gives a tied head these rows.
            head = _reorient_head(trained[head_key], delta) if head_key in trained else table
            if head_key in delta.updates or not are_equal([table, head]):
                raise _make_token_rows_error(key)
            trained[head_key] = _reorient_head(trained[key], delta)
    return dataclasses.replace(delta, trained=trained, token_rows={})


def give_head_frozen_table(delta: LoraDelta, table_key: str, head_key: str) -> LoraDelta:
    """Copies the table to a tied head, if PEFT has saved the frozen table beneath a LoRA.

    The LoRA adapts only the table, so the head keeps the frozen values. These differ from the
    base's if the vocabulary was resized.
    """
    has_frozen_table = table_key in delta.updates and table_key in delta.trained
    if not delta.spelling.is_pytorch or not has_frozen_table or head_key in delta.trained:
        return delta
    head = _reorient_head(delta.trained[table_key], delta)
    return dataclasses.replace(delta, trained=delta.trained | {head_key: head})


def _reorient_head(head: Tensor, delta: LoraDelta) -> Tensor:
    """Converts a head from [vocabulary, hidden] to the orientation in the delta, or back."""
    head_key = delta.spelling.output_layer_key
    is_transposed = delta.spelling.is_transposed(head_key)
    if is_transposed is None:  # Without a family, only an adapted weight is held as [in, out].
        is_transposed = head_key in delta.updates and is_out_by_in(delta.config, is_of_table=False)
    return head.transpose() if is_transposed else head


def _drop_rows_of_tied_head(
    token_rows: dict[str, TokenRows], table_key: str, head_key: str, are_equal: AreEqual
) -> None:
    """Drops the head's trained rows, which PEFT may save as a duplicate of the tied table's."""
    head_rows = token_rows.pop(head_key, None)
    if head_rows is None:
        return
    table_rows = token_rows.get(table_key)
    if table_rows is None or table_rows.indices != head_rows.indices:
        raise _make_token_rows_error(head_key)
    if not are_equal([table_rows.values, head_rows.values]):
        raise _make_token_rows_error(head_key)


def _make_token_rows_error(key: str) -> InputError:
    return InputError(
        f"the adapter has trainable_token_indices for {key}, which the source lacks, or which the "
        "adapter also changes in another way\nMerge it in the library that trained it."
    )


def _replace_rows(key: str, table: Tensor, rows: TokenRows) -> Tensor:
    if len(table.shape) != 2 or rows.values.shape != (len(rows.indices), table.shape[1]):
        raise InputError(
            f"the adapter has {rows.values} for {len(rows.indices)} rows of {key}, which is {table}"
        )
    row_count = table.shape[0]
    if max(rows.indices) >= row_count:
        raise InputError(
            f"the adapter has trained row {max(rows.indices)} of {key}, which has {row_count}\n"
            "Merge it into the resized model that it was trained on, or save it with "
            "save_embedding_layers=True."
        )
    parts = []
    start = 0
    indices_and_positions = [(index, position) for position, index in enumerate(rows.indices)]
    for index, position in sorted(indices_and_positions):
        parts.append(((start, 0), table.slice(0, start, index)))
        parts.append(((index, 0), rows.values.slice(0, position, position + 1)))
        start = index + 1
    parts.append(((start, 0), table.slice(0, start, row_count)))
    return assemble(table.dtype, table.shape, parts)
