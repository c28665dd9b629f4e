"""This task runs one forward pass of a Paddle model on a checkpoint's weights, for verify --run.

The request has these fields:

function    FILE.py:FUNCTION or module:function, which builds the model
pp          the number of stages to build
is_lazy     whether the weights are streamed, or else all held at once
inputs      the function that makes the inputs, or None
tokens      how many token ids to draw, and from how large a vocabulary. If it is None, the task
            tries counts and sizes until the model accepts one.
first_token_count   the count that such a search tries first, or None
vocabulary_limit    the size of the other model's vocabulary, which no token id may reach, or None
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
import paddle

from .channel import Array, Message
from .collectives import Collectives
from .inputs import Inputs, call_inputs_function, make_token_ids
from .paddle_calls import FetchWeight, fill_tensor, watching_calls
from .paddle_model import PaddleModel, build_paddle_model
from .paddle_tokens import run_on_tokens
from .ranks import Rank
from .trace import Trace
from .user_code import import_function
from .weights import RemoteWeights, WantedTensor


def prepare(request: Message) -> None:
    paddle.set_device("cpu")


def run(request: Message, rank: Rank) -> Message:
    collectives = Collectives(rank)

    def build_stage() -> Any:
        # The file is imported only now, since it may ask fleet for the degrees as it is imported.
        return import_function(request["function"])()

    model = build_paddle_model(
        build_stage, rank.count, rank.number, request["pp"], request["is_lazy"]
    )
    return fill_and_run(model, request, rank, collectives)


def fill_and_run(
    model: PaddleModel,
    request: Message,
    rank: Rank,
    collectives: Collectives,
    transposed_keys: Collection[str] = (),
) -> Message:
    """Runs a built model on the checkpoint's weights, and sends its trace.

    The weights of `transposed_keys` are transposed as they are loaded.
    """
    fetch_weight = _connect_weights(model, rank, request["is_lazy"], transposed_keys)

    def run_and_send(inputs: Inputs) -> None:
        trace = Trace(rank.channel)
        with collectives.connected(), watching_calls(model, trace.record_output, fetch_weight):
            output = model.run_forward(inputs.convert_arrays(paddle.to_tensor))
        trace.send(output)

    if request["inputs"]:
        run_and_send(call_inputs_function(request["inputs"], paddle.seed))
        return {"tokens": None}

    if request["tokens"]:
        token_count, vocabulary_size = request["tokens"]
        run_and_send(make_token_ids(token_count, vocabulary_size))
        return {"tokens": request["tokens"]}
    limit = request["vocabulary_limit"]
    return {"tokens": run_on_tokens(model, run_and_send, limit, request["first_token_count"])}


def _connect_weights(
    model: PaddleModel, rank: Rank, is_lazy: bool, transposed_keys: Collection[str]
) -> FetchWeight:
    """Fills the tensors that are not streamed, and returns the function that fetches the rest."""
    tensors, descriptions = _describe_tensors(model, transposed_keys)
    weights = RemoteWeights(rank.channel, descriptions)

    def fetch_values(number: int) -> Array | None:
        values = weights.fetch(number)
        if values is not None and descriptions[number].keys[0] in transposed_keys:
            return np.ascontiguousarray(values.T)
        return values

    streamed_number_by_id = {}
    for number, tensor in enumerate(tensors):
        if is_lazy and not descriptions[number].is_buffer:
            streamed_number_by_id[id(tensor)] = number
            continue
        values = fetch_values(number)
        # Without saved values, the tensor keeps those that it was built with.
        if values is not None:
            fill_tensor(tensor, values)

    def fetch_weight(parameter: Any) -> Array | None:
        """Returns the values to fill a parameter with just now, or None to leave it as it is."""
        if id(parameter) not in streamed_number_by_id:
            return None
        return fetch_values(streamed_number_by_id[id(parameter)])

    return fetch_weight


def _describe_tensors(
    model: PaddleModel, transposed_keys: Collection[str]
) -> tuple[list[Any], list[WantedTensor]]:
    """Returns each of the model's tensors once, and how the checkpoint should have each."""
    tensors: list[Any] = []
    descriptions: list[WantedTensor] = []
    number_by_id: dict[int, int] = {}
    for stage_number, key, tensor in model.list_tensors():
        if id(tensor) not in number_by_id:
            number_by_id[id(tensor)] = len(tensors)
            tensors.append(tensor)
            is_buffer = not isinstance(tensor, paddle.base.framework.EagerParamBase)
            saved_shape = list(tensor.shape)
            if key in transposed_keys:
                saved_shape.reverse()
            descriptions.append(WantedTensor(stage_number, [], saved_shape, is_buffer))
        descriptions[number_by_id[id(tensor)]].keys.append(key)
    return tensors, descriptions
