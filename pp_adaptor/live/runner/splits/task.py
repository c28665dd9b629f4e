"""This task finds how each tensor is split at some degrees, for --model.

The request has these fields:

function    FILE.py:FUNCTION or module:function, which builds the model
pp          the number of stages to build
degrees     the tensor degrees above 1 to search; there are as many ranks as the highest needs
inputs      the function that makes the inputs, or None for token ids
hints       some relative widths of fused parts, which are tried early
seed        this chooses the random weights
is_lazy     whether the weights are streamed, or else all held at once
folder      an empty folder, in which the run at mp=1 is recorded

The model of each degree is built in processes of its own, since its code may keep the degree in a
global variable. The first rank sends "degree" before it starts on one, and "splits" at the end.
"""

from __future__ import annotations

import os
import random
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from .. import stand_in
from ..channel import Message, Refusal
from ..collectives import Collectives
from ..inputs import Inputs, call_inputs_function
from ..paddle_model import PaddleModel, build_paddle_model
from ..paddle_tokens import run_on_tokens
from ..ranks import Rank
from ..user_code import import_function
from .calls import Call, CallFollower
from .comparing import Comparer
from .random_weights import is_embedding
from .reference import Reference
from .search import Search
from .tensors import ModelTensor, WeightFiller, find_axes_and_bundles, list_model_tensors
from .watching_cuts import CutWatcher

_PREFERRED_TOKEN_COUNT = 64
_SECONDS_BETWEEN_REPORTS = 0.2


def prepare(request: Message) -> None:
    paddle.set_device("cpu")
    # We disable dropout. Some code applies it even in evaluation, and its masks differ by degree.
    paddle._C_ops.dropout = lambda tensor, *_: tensor


def run(request: Message, rank: Rank) -> Message:
    _run_on_first_ranks(rank, 1, partial(_record_reference, request))
    for degree in request["degrees"]:
        _run_on_first_ranks(rank, degree, partial(_search_degree, request))
    return {}


def _run_on_first_ranks(rank: Rank, degree: int, work: Callable[[Rank], None]) -> None:
    """Runs `work` in a child process on each of the first `degree` ranks, and waits for all."""
    if rank.number == 0:
        rank.channel.send("degree", degree=degree)
    if rank.number < degree:
        child_id = os.fork()
        if child_id == 0:
            # Rank 0 keeps only its links to the other ranks of this degree.
            links = rank.links[: degree - 1] if rank.number == 0 else rank.links
            work(Rank(rank.number, degree, rank.channel, links))
            os._exit(0)
        _, status = os.waitpid(child_id, 0)
        if status != 0:  # The child has crashed. This rank exits too, so that pp-adapt notices.
            os._exit(abs(os.waitstatus_to_exitcode(status)))
    rank.exchange(None)  # This is a barrier.


def _build_model(request: Message, rank: Rank) -> PaddleModel:
    def build_stage() -> Any:
        # A table that is random, and is not saved, must still be the same at every degree.
        random.seed(0)
        np.random.seed(0)
        paddle.seed(0)
        return import_function(request["function"])()

    if not request["is_lazy"]:
        stand_in.skip_weight_initialization()
    return build_paddle_model(
        build_stage, rank.count, rank.number, request["pp"], request["is_lazy"]
    )


def _record_reference(request: Message, rank: Rank) -> None:
    Collectives(rank)
    cuts = CutWatcher()
    model = _build_model(request, rank)
    tensors = list_model_tensors(model)
    integer_buffers = [t for t in tensors if t.is_buffer and not t.tensor.is_floating_point()]
    reference = Reference(
        folder=Path(request["folder"]),
        shape_by_key={key: tensor.shape for tensor in tensors for key in tensor.keys},
        buffer_by_key={t.keys[0]: t.tensor.numpy() for t in integer_buffers},
    )
    filler = WeightFiller(tensors, reference, rank, request["seed"], request["is_lazy"])

    def record_outputs(call: Call, output: Any) -> None:
        rank.channel.send("progress")
        reference.record_outputs(call, output)

    def run_and_record(inputs: Inputs) -> None:
        reference.forget_outputs()
        reference.inputs = inputs.convert_arrays(np.asarray)
        CallFollower(model, filler.fetch_weight).run_model(inputs, record_outputs)

    if request["inputs"]:
        run_and_record(call_inputs_function(request["inputs"], paddle.seed))
    else:
        run_on_tokens(model, run_and_record, first_count=_PREFERRED_TOKEN_COUNT)
    reference.partitions = cuts.seen
    reference.save()


def _search_degree(request: Message, rank: Rank) -> None:
    collectives = Collectives(rank)
    cuts = CutWatcher()
    reference = Reference.load(Path(request["folder"]))
    model = _build_model(request, rank)
    tensors = list_model_tensors(model)
    _refuse_unlike_ranks(tensors, rank)
    find_axes_and_bundles(tensors, reference, rank.count)
    filler = WeightFiller(tensors, reference, rank, request["seed"], request["is_lazy"])
    bundles = {tensor.bundle for tensor in tensors if tensor.bundle}
    next_report_time = 0.0

    def report_progress() -> None:
        nonlocal next_report_time
        if rank.number == 0 and time.monotonic() > next_report_time:
            next_report_time = time.monotonic() + _SECONDS_BETWEEN_REPORTS
            rank.channel.send("progress", done=len(search.outcomes), total=len(bundles))

    follower = CallFollower(model, filler.fetch_weight)
    comparer = _make_comparer(model, tensors, reference, rank)
    hints = [tuple(widths) for widths in request["hints"]]
    search = Search(follower, filler, comparer, cuts, hints, report_progress)
    with collectives.connected():
        search.run(reference.inputs, bundles)
    if rank.number == 0:
        descriptions = {key: _describe(tensor, search) for tensor in tensors for key in tensor.keys}
        rank.channel.send("splits", degree=rank.count, tensors=descriptions)


def _refuse_unlike_ranks(tensors: list[ModelTensor], rank: Rank) -> None:
    first_shapes, *other_ranks = rank.exchange({t.keys[0]: t.shape for t in tensors})
    for shapes in other_ranks:
        for key in [*first_shapes, *shapes]:
            if first_shapes.get(key) != shapes.get(key):
                raise Refusal(f"its ranks do not all hold {key} in the same shape")


def _make_comparer(
    model: PaddleModel, tensors: list[ModelTensor], reference: Reference, rank: Rank
) -> Comparer:
    padded_lengths = set()
    logit_counts = set()
    row_parallel_ids = set()
    # This loss takes the ranks' logits as plain slices, however many classes there are.
    class_names = [type(sublayer).__name__ for _, sublayer in model.list_sublayers()]
    has_parallel_loss = "ParallelCrossEntropy" in class_names
    for tensor in tensors:
        is_table = is_embedding(tensor.owner) and len(tensor.shape) == 2
        if is_table and tensor.whole_shape:
            logit_counts.add(tensor.whole_shape[0])
        if tensor.bundle is None:
            continue
        whole, local, degree = tensor.bundle.lengths
        if not tensor.bundle.lengths.is_even:
            padded_lengths.add((whole, local * degree))
        if local > whole:
            padded_lengths.add((whole, local))
        if has_parallel_loss:
            logit_counts.add(whole)
        if len(tensor.shape) == 2 and tensor.axis == 0:
            row_parallel_ids.add(id(tensor.owner))
    return Comparer(reference, rank, padded_lengths, logit_counts, row_parallel_ids)


def _describe(tensor: ModelTensor, search: Search) -> Message:
    """Returns what has been found of a tensor, in the fields of `live/splits.py`'s record."""
    description: Message = {"shape": tensor.shape, "whole_shape": tensor.whole_shape}
    bundle = tensor.bundle
    if bundle is None:
        return description
    return description | {
        "axis": tensor.axis,
        "stretches": bundle.order,
        "outcome": search.outcomes[bundle].value,
        "failed_path": search.failed_path_by_bundle.get(bundle, ""),
    }
