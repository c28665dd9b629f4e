"""This module mends a tied head that the Trainer has not joined over the tp ranks.

The *head* is the output layer, and a *tied* one is the same tensor as the word *table*. A Trainer
joins only the keys that its model lists. If that list lacks the head, the save has the whole table,
and under the head's key just one rank's rows. Their merged optimizer state has the same defect.
"""

from __future__ import annotations

from msgspec.structs import replace

from ...errors import InputError
from ...families.catalog import load_job_family
from ...families.entries import find_table_and_head_keys
from ...model.job import Job
from ...model.model import Model, Parameter
from ...model.tensor import Tensor


def mend_tied_head(parameters: list[Parameter], model: Model, job: Job) -> list[Parameter] | None:
    """Returns the parameters with the table under the head's key, or None if the head is sound.

    `model` and `job` were inferred from these parameters, which have their full keys.
    """
    keys = find_table_and_head_keys(model, load_job_family(model, job))
    if keys is None:
        return None
    parameter_by_key = {parameter.key: parameter for parameter in parameters}
    table, head = map(parameter_by_key.get, keys)
    if table is None or head is None or not _is_one_ranks_part(head.main_tensor, table.main_tensor):
        return None
    if head.is_trained and not table.is_trained:
        raise InputError(
            f"only one tp rank's rows of the optimizer state of {head.key} were saved\n"
            "Pass --weights_only, since the weights are whole."
        )
    parameter_by_key[head.key] = replace(table, key=head.key)
    return list(parameter_by_key.values())


def _is_one_ranks_part(head: Tensor, table: Tensor) -> bool:
    if len(table.shape) != 2 or head.shape[1:] != table.shape[1:]:
        return False
    head_rows = head.shape[0]
    table_rows = table.shape[0]
    if not 0 < head_rows < table_rows or table_rows % head_rows != 0:
        return False
    # These load NumPy, which `peek` should not wait for.
    from ...model.comparing import have_same_bits
    from ...model.values import Reader

    # Only the values distinguish one rank's rows of the table from a separate, smaller head.
    parts = table.split(axis=0, count=table_rows // head_rows)
    with Reader() as reader:
        return any(have_same_bits(reader, head, part) for part in parts)
