"""Hands a checkpoint's weights to the ranks of a running model, as that model's loader would.

A rank gets its own tensor-parallel part of each weight, unchanged but for its type, which becomes
float32. A pipeline's keys are spelled as they are without virtual stages, such as `5.mlp.weight`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ...conventions.block_scales import SCALES_SUFFIX
from ...conventions.keys import WRAPPER_PREFIX
from ...errors import list_some
from ...extract import Extraction
from ...layouts.common.turned_weights import transpose_weights
from ...model.dtypes import FLOATS
from ...model.model import WEIGHT, Model, Value, get_rank_part
from ...model.tensor import Tensor
from ...model.values import Reader, find_numpy_dtype
from ..runner.channel import Array, Channel
from ..runner.weights import WantedTensor

_MOST_ELEMENTS_AT_A_TIME = 1 << 22


class SavedWeight(NamedTuple):
    """This is one stage's copy of a weight. Only a layer that stages share has several."""

    stage: int
    value: Value


WeightsByKey = dict[str, list[SavedWeight]]


def collect_weights(model: Model) -> WeightsByKey:
    weights: WeightsByKey = {}
    for layer in model.layers:
        for parameter in layer.parameters:
            if WEIGHT in parameter.state:
                key = (layer.prefix + parameter.key).removeprefix(WRAPPER_PREFIX)
                copy = SavedWeight(layer.stage, parameter.state[WEIGHT])
                weights.setdefault(key, []).append(copy)
    return weights


def collect_stored_weights(checkpoint: Extraction) -> WeightsByKey:
    """Returns the weights as the files store them, for a loader that does its own transposing.

    Our reader and writer transpose by the same family data. A mistake in that data would cancel
    out, so we undo the reader's transposes.
    """
    sublayers = checkpoint.storage.transposed_sublayers

    def undo_transpose(key: str, copy: SavedWeight) -> SavedWeight:
        parts = [transpose_weights({key: part}, sublayers)[key] for part in copy.value]
        return SavedWeight(copy.stage, tuple(parts))

    return {
        key: [undo_transpose(key, copy) for copy in copies]
        for key, copies in collect_weights(checkpoint.model).items()
    }


@dataclass
class WeightServer:
    """A server answers the ranks of one run, and remembers which weights they have used."""

    weights: WeightsByKey
    reader: Reader
    rounded_dtype: str | None = None
    """If this is set, each weight is first rounded to this type. FP8 scales are not rounded."""
    used_keys: set[str] = field(default_factory=set)
    _wanted_by_rank: dict[int, list[WantedTensor]] = field(default_factory=dict)

    def answer_tensors(self, rank: int, wanted: list[WantedTensor], channel: Channel) -> None:
        """Tells a rank whether the checkpoint has all that its model needs."""
        self._wanted_by_rank[rank] = wanted
        unsaved_numbers = []
        missing_keys = []
        misshapen_keys = []
        for number, tensor in enumerate(wanted):
            part = self._find_part(rank, tensor)
            if part is None and tensor.is_buffer:
                unsaved_numbers.append(number)
            elif part is None:
                missing_keys.append(tensor.keys[0])
            elif list(part.shape) != tensor.shape:
                misshapen_keys.append(f"{tensor.keys[0]} as {list(part.shape)}, not {tensor.shape}")
        problem = ""
        if missing_keys:
            problem = f"the model has weights that the checkpoint lacks: {list_some(missing_keys)}"
        elif misshapen_keys:
            problem = f"the checkpoint has {list_some(misshapen_keys, most=2)}"
        channel.send("answer", problem=problem, unsaved_numbers=unsaved_numbers)

    def send_weight(self, rank: int, number: int, channel: Channel) -> None:
        wanted = self._wanted_by_rank[rank][number]
        part = self._find_part(rank, wanted)
        if part is None:
            raise LookupError(f"a rank has asked for {wanted.keys[0]}, which it knows is not saved")
        self.used_keys.update(wanted.keys)
        is_weight = part.dtype in FLOATS and not wanted.keys[0].endswith(SCALES_SUFFIX)
        if self.rounded_dtype and is_weight:
            part = part.cast(self.rounded_dtype)
        dtype = "float32" if part.dtype in FLOATS else find_numpy_dtype(part.dtype).name
        channel.send_array_in_pieces(dtype, part.shape, self._read_in_pieces(part))

    def list_unused_keys(self) -> list[str]:
        return [key for key in self.weights if key not in self.used_keys]

    def _find_part(self, rank: int, wanted: WantedTensor) -> Tensor | None:
        for key in wanted.keys:
            if key in self.weights:
                return get_rank_part(_choose_copy(self.weights[key], wanted.stage).value, rank)
        return None

    def _read_in_pieces(self, tensor: Tensor) -> Iterator[Array]:
        if tensor.size <= _MOST_ELEMENTS_AT_A_TIME:
            yield self.reader.read_values(tensor)
            return
        row_count = tensor.shape[0]
        rows_at_a_time = max(_MOST_ELEMENTS_AT_A_TIME * row_count // tensor.size, 1)
        for start in range(0, row_count, rows_at_a_time):
            rows = tensor.slice(0, start, min(start + rows_at_a_time, row_count))
            yield self.reader.read_values(rows)


def _choose_copy(copies: list[SavedWeight], stage: int) -> SavedWeight:
    """Returns the copy that this stage saved.

    The model may be run with other stages than it was saved with. If the stage saved no copy, stage
    0 takes the first copy, and any later stage takes the last.
    """
    for copy in copies:
        if copy.stage == stage:
            return copy
    return copies[0] if stage == 0 else copies[-1]
