"""Runs one checkpoint's forward pass in the runner, and collects what it has computed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ...errors import InputError
from ...model.values import Reader
from ..processes import Runner, RunnerFailure, start_runner
from ..runner.channel import Array, Channel, Message
from ..runner.weights import WantedTensor
from .pythons import list_pythons_with
from .saved_weights import WeightsByKey, WeightServer

OnProgress = Callable[[int, int], None]
"""This is given the number of weights that have been used so far, and the number of all."""

_MOST_ELEMENTS_HELD_AT_ONCE = 1 << 29
"""A model that cannot be streamed is run with all its weights only up to this size."""


@dataclass(frozen=True, kw_only=True)
class ModelCode:
    """This is one way to build and fill a checkpoint's model."""

    title: str
    """This names the code in messages, such as "--model" or "transformers' LlamaForCausalLM"."""
    packages: tuple[str, ...]
    """A Python must have these packages to run it."""
    mp: int
    request: Message
    """This is the runner's request, without the inputs."""
    weights: WeightsByKey
    remarks: tuple[str, ...] = ()
    """These say what a run with this code leaves unchecked."""


@dataclass(frozen=True)
class Sketch:
    """A sketch is a sublayer's output, by its shape and a sample of its values."""

    shape: list[int]
    sample: Array


@dataclass
class ForwardPass:
    """This is what a model has computed."""

    code: ModelCode
    sketches: dict[str, Sketch] = field(default_factory=dict)
    """These are by sublayer path, in the order the calls ended. Sharded outputs are left out."""
    outputs: list[Array] = field(default_factory=list)
    split_widths: list[int] = field(default_factory=list)
    """For each output that was joined from the ranks' columns, this has its full width."""
    tokens: list[int] | None = None
    """This is `[token_count, vocabulary_size]`, or None if --inputs was used."""
    unused_keys: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _RankTrace:
    sketches: dict[str, Sketch]
    outputs: list[Array]


def run_first_that_works(
    codes: Sequence[ModelCode], inputs: Message, pythons: Sequence[str], on_progress: OnProgress
) -> ForwardPass:
    """Tries the codes in order until one runs. If all fail, it raises the first failure."""
    failures = []
    for code in codes:
        try:
            return _run_in_any_python(code, inputs, pythons, on_progress)
        except InputError as failure:
            failures.append(f"with {code.title} at mp={code.mp}, {failure}")
    raise InputError(failures[0])


def _run_in_any_python(
    code: ModelCode, inputs: Message, pythons: Sequence[str], on_progress: OnProgress
) -> ForwardPass:
    *first_pythons, last_python = list_pythons_with(code.packages, pythons)
    for python in first_pythons:
        try:
            return _run_streamed_or_whole(code, inputs, python, on_progress)
        except RunnerFailure as failure:
            if not failure.is_import_error:
                raise
    return _run_streamed_or_whole(code, inputs, last_python, on_progress)


def _run_streamed_or_whole(
    code: ModelCode, inputs: Message, python: str, on_progress: OnProgress
) -> ForwardPass:
    """Streams the weights. If that fails, it retries with all in memory, as an LSTM needs."""
    try:
        return _run_pass(code, code.request | inputs | {"is_lazy": True}, python, on_progress)
    except RunnerFailure as failure:
        element_count = _count_elements(code.weights)
        if failure.is_final or element_count > _MOST_ELEMENTS_HELD_AT_ONCE:
            raise
    return _run_pass(code, code.request | inputs | {"is_lazy": False}, python, on_progress)


def _count_elements(weights: WeightsByKey) -> int:
    """Counts the elements of all ranks' parts. A weight that stages share is counted once."""
    first_copies = [stage_copies[0] for stage_copies in weights.values()]
    return sum(rank_part.size for copy in first_copies for rank_part in copy.value)


def _run_pass(
    code: ModelCode, request: Message, python: str, on_progress: OnProgress
) -> ForwardPass:
    forward_pass = ForwardPass(code)
    with Reader() as reader, start_runner(python, request, code.mp) as runner:
        server = WeightServer(code.weights, reader, request.get("rounded_dtype"))
        traces = _serve_ranks(runner, server, forward_pass, on_progress)
    forward_pass.sketches = _keep_whole_sketches(traces)
    for parts in zip(*(trace.outputs for trace in traces)):
        output = _join_output(parts)
        forward_pass.outputs.append(output)
        if output.shape != parts[0].shape:
            forward_pass.split_widths.append(output.shape[-1])
    forward_pass.unused_keys = server.list_unused_keys()
    return forward_pass


def _serve_ranks(
    runner: Runner, server: WeightServer, forward_pass: ForwardPass, on_progress: OnProgress
) -> list[_RankTrace]:
    """Answers the ranks until they are done, and returns their traces in order."""
    trace_by_rank = {}
    for rank, message in runner.listen():
        channel = runner.channels[rank]
        match message["kind"]:
            case "tensors":
                wanted = [WantedTensor(*fields) for fields in message["tensors"]]
                server.answer_tensors(rank, wanted, channel)
            case "weight":
                server.send_weight(rank, message["number"], channel)
                on_progress(min(len(server.used_keys), len(server.weights)), len(server.weights))
            case "trace":
                trace_by_rank[rank] = _receive_trace(message, channel)
            case "done":
                forward_pass.tokens = message["tokens"]
    return [trace_by_rank[rank] for rank in sorted(trace_by_rank)]


def _receive_trace(message: Message, channel: Channel) -> _RankTrace:
    samples = channel.receive_array()
    sketches = {
        path: Sketch(shape, sample)
        for (path, shape), sample in zip(message["shapes"].items(), samples)
    }
    outputs = [channel.receive_array() for _ in range(message["output_count"])]
    return _RankTrace(sketches, outputs)


def _keep_whole_sketches(traces: list[_RankTrace]) -> dict[str, Sketch]:
    """Returns the sketches that all ranks agree on. Any other comes from a sharded output."""
    first_trace, *other_traces = traces
    whole_sketches = {}
    for path, sketch in first_trace.sketches.items():
        others = [trace.sketches.get(path) for trace in other_traces]
        if all(other and _are_equal(sketch.sample, other.sample) for other in others):
            whole_sketches[path] = sketch
    return whole_sketches


def _join_output(parts: Sequence[Array]) -> Array:
    """Returns a whole output. If the ranks' parts differ, they are column slices, as logits are."""
    if parts[0].ndim == 0 or all(_are_equal(parts[0], part) for part in parts[1:]):
        return parts[0]
    return np.concatenate(parts, axis=-1)


def _are_equal(first: Array, second: Array) -> bool:
    """Tells whether two ranks' outputs agree, loosely: their weight copies may have drifted."""
    if first.shape != second.shape:
        return False
    scale = float(np.abs(first).max(initial=0))
    return bool(np.allclose(first, second, rtol=0, atol=0.02 * scale, equal_nan=True))
