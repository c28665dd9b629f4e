"""Tests the order of a table, such as a word embedding, at rows that the inputs do not look up.

A few token ids reach few rows, and the ranks may hold the others in any order. So one id in the
inputs is exchanged for another, and the two rows of the table are exchanged too. If the ranks hold
the other row where we suppose, the output stays as it was. The rows to test are the *edges*, at
which one rank's part ends or the next one begins.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from ..inputs import Inputs
from ..ranks import Rank
from .orders import list_edges
from .proving import AGREEMENT
from .snapshots import is_activation
from .tensors import Bundle

MeasureOn = Callable[[Inputs], float]
"""This replays the table's call on these inputs, and returns the output's difference."""


def compare_edge_rows(
    table: Bundle, inputs: Inputs, measure_on: MeasureOn, rank: Rank
) -> bool | None:
    """Tells whether the rows at the edges agree. It returns None if no input holds the ids.

    `table` is the split weight, with the order in which we suppose that the ranks hold its rows.
    """
    edge_rows = [edge.start for edge in list_edges(table.order, table.lengths, width=1)]
    id_tensors = _list_integer_tensors([inputs.arguments, inputs.keywords])
    # The ranks must all replay the same calls, so they all use rank 0's choice.
    used_rows = [_choose_used_row(ids, table, edge_rows) for ids in id_tensors]
    used_rows = rank.exchange(used_rows)[0]

    for ids, used_row in zip(id_tensors, used_rows):
        if used_row is None or not edge_rows:
            continue
        if measure_on(_exchange_ids(inputs, ids, used_row, edge_rows[0])) <= AGREEMENT:
            continue  # Exchanging them had no effect, so these are not ids. They may be labels.
        return all(_agrees_at(table, inputs, ids, (used_row, row), measure_on) for row in edge_rows)
    return None


def _agrees_at(
    table: Bundle, inputs: Inputs, ids: Any, rows: tuple[int, int], measure_on: MeasureOn
) -> bool:
    table.exchanged_indices = rows
    try:
        return measure_on(_exchange_ids(inputs, ids, *rows)) <= AGREEMENT
    finally:
        table.exchanged_indices = None


def _choose_used_row(ids: Any, table: Bundle, edge_rows: list[int]) -> int | None:
    """Returns an id from the middle of those in use, since the extreme ones are often special."""
    values = np.unique(ids.numpy()).tolist()
    rows = [row for row in values if 0 <= row < table.lengths.whole and row not in edge_rows]
    return rows[len(rows) // 2] if rows else None


def _list_integer_tensors(value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _list_integer_tensors(item)]
    if is_activation(value) and value.dtype in (paddle.int32, paddle.int64):
        return [value]
    return []


def _exchange_ids(inputs: Inputs, ids: Any, first_id: int, second_id: int) -> Inputs:
    """Returns the inputs with a copy of this tensor, in which the two ids have changed places."""
    old_values = ids.numpy()
    new_values = old_values.copy()
    new_values[old_values == first_id] = second_id
    new_values[old_values == second_id] = first_id

    def replace_ids(value: Any) -> Any:
        if value is ids:
            return paddle.to_tensor(new_values)
        if type(value) is dict:
            return {key: replace_ids(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(replace_ids(item) for item in value)
        return value

    return Inputs(replace_ids(inputs.arguments), replace_ids(inputs.keywords))
