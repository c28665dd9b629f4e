"""Starts the runner to find the splits of the --model function's model, and reads its results.

A *split* says how tensor parallelism (mp) divides one tensor. `runner/splits/` explains the method.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ..conventions.patterns import mask_numbers
from ..model.boxes import Shape
from ..model.splitting import TensorSplit
from ..segment.found_splits import FoundSplit, FoundSplits
from .processes import RunnerFailure, start_runner
from .runner.channel import Message
from .user_processes import make_temporary_folder, resolve_function

OnProgress = Callable[[int, int, int], None]
"""This is given the degree that is being searched, the number of weights done, and their total."""

_MOST_SEEDS = 4


class _RunnersTensor(Struct, frozen=True):
    """This is what the runner says of one tensor at one degree."""

    shape: Shape
    whole_shape: Shape | None
    axis: int | None = None
    stretches: tuple[tuple[int, int], ...] = ()
    """Each stretch of the split axis has a length, and a number of different parts."""
    outcome: str = "proved"
    failed_path: str = ""


@dataclass(frozen=True, kw_only=True)
class ModelFunction:
    """This is the user's code, as --model and --inputs name it."""

    function: str
    inputs: str | None
    pp: int


def find_splits_by_running(
    code: ModelFunction,
    degrees: Sequence[int],
    hints: Sequence[tuple[int, ...]],
    on_progress: OnProgress,
) -> FoundSplits:
    """Returns the splits at these degrees. A model's failure is recorded in them, not raised.

    Each hint is the relative widths of some fused weight's parts. The hints are tried even if
    nothing in the code suggests them.
    """
    request = {
        "task": "splits.task",
        "function": resolve_function("--model", code.function),
        "inputs": resolve_function("--inputs", code.inputs) if code.inputs else None,
        "pp": code.pp,
        "hints": hints,
        "degrees": sorted(set(degrees) - {1}),
    }
    found = _run_streamed_or_whole(request | {"seed": 0}, on_progress)
    # We retry with other seeds to reach more experts, since other weights change a router's choice.
    for seed in range(1, _MOST_SEEDS):
        if _has_failed(found) or not _has_unproved_expert(found):
            break
        _add_results(found, _run_streamed_or_whole(request | {"seed": seed}, on_progress))
    return found


def _run_streamed_or_whole(request: Message, on_progress: OnProgress) -> FoundSplits:
    """Streams the weights. If that fails, it retries with all in memory, as an LSTM needs."""
    found, is_final = _run_search(request | {"is_lazy": True}, on_progress)
    if is_final:
        return found
    second_try, _ = _run_search(request | {"is_lazy": False}, on_progress)
    return found if second_try.failure else second_try


def _run_search(request: Message, on_progress: OnProgress) -> tuple[FoundSplits, bool]:
    """Returns the results, and whether a second try without streaming would give the same."""
    found = FoundSplits()
    degree = 1
    try:
        with (
            make_temporary_folder() as folder,
            start_runner(
                sys.executable, request | {"folder": folder}, max(request["degrees"])
            ) as runner,
        ):
            for _, message in runner.listen():
                if message["kind"] == "degree":
                    degree = message["degree"]
                elif message["kind"] == "progress" and degree > 1:
                    on_progress(degree, message["done"], message["total"])
                elif message["kind"] == "splits":
                    tensors = msgspec.convert(message["tensors"], dict[str, _RunnersTensor])
                    found.by_degree[degree] = _read_results(tensors, degree)
    except RunnerFailure as failure:
        found.failure = f"the model cannot be run at mp={degree}: {failure}"
        return found, failure.is_final
    return found, True


def _read_results(tensors: dict[str, _RunnersTensor], degree: int) -> dict[str, FoundSplit]:
    results = {}
    for key, tensor in tensors.items():
        if tensor.axis is not None:
            split = _make_split(tensor, tensor.axis, degree)
            cause = _explain_outcome(tensor, degree)
            is_refuted = tensor.outcome == "no agreement"
            results[key] = FoundSplit(tensor.shape, split, cause, is_refuted)
        elif tensor.shape == tensor.whole_shape:
            results[key] = FoundSplit(tensor.shape, TensorSplit(None, "proved"))
    return results


def _make_split(tensor: _RunnersTensor, axis: int, degree: int) -> TensorSplit:
    lengths = [length for length, _ in tensor.stretches]
    part_counts = [part_count for _, part_count in tensor.stretches]
    unit = math.gcd(*lengths)
    split = TensorSplit(axis, "proved", tuple(length // unit for length in lengths))
    is_padded = tensor.whole_shape is not None and sum(lengths) != tensor.whole_shape[axis]
    if is_padded and part_counts == [1]:  # Every rank holds the whole padded axis.
        return TensorSplit(None, "proved", vocabulary_axis=axis)
    if is_padded:
        return replace(split, vocabulary_axis=axis)
    if min(part_counts) < degree:
        # Several ranks hold the same part, such as a KV head. A limit of 0 means no limit.
        limits = [0 if count == degree else count for count in part_counts]
        return replace(split, most_parts=tuple(limits))
    return split


def _explain_outcome(tensor: _RunnersTensor, degree: int) -> str:
    """Returns why the split is not proved, or "" if it is."""
    match tensor.outcome:
        case "unreached":
            return "the inputs do not reach them"
        case "partly reached":
            return "the inputs reach only a part of each"
        case "without effect":
            return "another order would change no output that is whole on every rank"
        case "no agreement":
            return (
                f"in no order that was tried does the output of {tensor.failed_path} "
                f"at mp={degree} agree with that at mp=1"
            )
    return ""


def _has_failed(found: FoundSplits) -> bool:
    """Tells whether the run failed or refuted a split, which further seeds could not mend."""
    results = [result for by_key in found.by_degree.values() for result in by_key.values()]
    return bool(found.failure) or any(result.is_refuted for result in results)


def _has_unproved_expert(found: FoundSplits) -> bool:
    """Tells whether a tensor is unproved though others like it are proved, as experts can be."""
    for results in found.by_degree.values():
        proved_patterns = {mask_numbers(key) for key, result in results.items() if not result.cause}
        for key, result in results.items():
            if result.cause and not result.is_refuted and mask_numbers(key) in proved_patterns:
                return True
    return False


def _add_results(found: FoundSplits, further: FoundSplits) -> None:
    """Merges another seed's results into `found`: new proofs, refutations and contradictions.

    A result's `cause` says why it is unproved, and is empty if it is proved.
    """
    for degree, further_results in further.by_degree.items():
        results = found.by_degree[degree]
        for key, new in further_results.items():
            old = results[key]
            if old.is_refuted or (new.cause and not new.is_refuted):
                continue
            if old.cause or new.is_refuted:
                results[key] = new
            elif old.split != new.split:
                results[key] = old._replace(cause="more than one order agrees")
