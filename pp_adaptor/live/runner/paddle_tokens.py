"""Chooses token ids for a Paddle model that starts with an embedding, where --inputs gives none."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from .channel import Refusal
from .inputs import Inputs, make_token_ids
from .paddle_model import PaddleModel

_USUAL_TOKEN_COUNTS = (256, 64, 16, 8)
_TOKEN_COUNTS = range(3, 1024 + 1)
"""Fewer tokens would show too little, and more would take too long."""
_MOST_ATTEMPTS = 24
_PASS_INPUTS = "Pass --inputs FILE.py:FUNCTION, which returns the arguments of one forward call."


class Tokens(NamedTuple):
    """This says how many token ids are run, and from how large a vocabulary."""

    token_count: int
    vocabulary_size: int


def run_on_tokens(
    model: PaddleModel,
    run: Callable[[Inputs], object],
    vocabulary_limit: int | None = None,
    first_count: int | None = None,
) -> Tokens:
    """Calls `run` with token ids of one length after another, and returns the first that works.

    Only a model's code knows which lengths it accepts. Every rank fails in the same way, so all
    ranks try the same lengths. `first_count` is a length to try before the others. All ids stay
    below `vocabulary_limit`, so that a model with that smaller vocabulary can run them too.
    """
    word_table, *other_tables = _list_embeddings(model)
    vocabulary_size = min(_count_rows(word_table), vocabulary_limit or _count_rows(word_table))
    # Any further table may hold positions, and then limits the length or even fixes it.
    table_lengths = {_count_rows(table) for table in other_tables}.intersection(_TOKEN_COUNTS)
    counts = sorted(table_lengths.union(_USUAL_TOKEN_COUNTS), reverse=True)
    if first_count:
        counts = list(dict.fromkeys([first_count, *counts]))
    errors: list[Exception] = []
    while len(errors) < min(len(counts), _MOST_ATTEMPTS):
        count = counts[len(errors)]  # Each earlier count has added one error.
        try:
            run(make_token_ids(count, vocabulary_size))
        except Exception as error:
            errors.append(error)
            counts += [number for number in _list_lengths_in(error) if number not in counts]
        else:
            return Tokens(count, vocabulary_size)
    # We report the commonest error, since one that is independent of the length recurs most.
    texts = [str(failure) for failure in errors]
    commonest_text = max(texts, key=texts.count)
    commonest_error = errors[texts.index(commonest_text)]
    # `explain_exception` appends the remedy to its message.
    vars(commonest_error)["remedy"] = f"It was given token ids. {_PASS_INPUTS}"
    raise commonest_error


def _list_lengths_in(error: Exception) -> list[int]:
    """Returns the numbers in an error's first line. A shape error may name the required length."""
    first_line = str(error).strip().partition("\n")[0]
    numbers = dict.fromkeys(map(int, re.findall(r"\b[0-9]{1,4}\b", first_line)))
    return [number for number in numbers if number in _TOKEN_COUNTS]


def _list_embeddings(model: PaddleModel) -> list[Any]:
    weighted_sublayers = [layer for _, layer in model.list_sublayers() if layer._parameters]
    # We assume that the first sublayer listed is the first to run. Paddle lists a pipeline's
    # shared layers before all others, but the first of those is usually the embedding anyway.
    if not weighted_sublayers or not _is_embedding(weighted_sublayers[0]):
        raise Refusal(
            f"it does not start with an embedding, so its inputs are not known\n{_PASS_INPUTS}"
        )
    return list(filter(_is_embedding, weighted_sublayers))


def _is_embedding(sublayer: Any) -> bool:
    has_table = sublayer._parameters.get("weight") is not None
    return has_table and any("Embedding" in cls.__name__ for cls in type(sublayer).__mro__)


def _count_rows(embedding: Any) -> int:
    """Returns the rows of the whole table, of which a tensor-parallel rank may hold a part."""
    row_count = getattr(embedding, "origin_num_embeddings", None)
    return int(row_count or embedding._parameters["weight"].shape[0])
