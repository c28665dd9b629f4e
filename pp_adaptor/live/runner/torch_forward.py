"""This task runs one forward pass of a transformers model, for verify --run.

The request has these fields:

config          the model's settings
tensors         the type and the shape of each of the checkpoint's tensors, by its key
block_size      the rows and columns that share a scale, if the weights are FP8; or None
adapter         the `settings` and `tensors` of a PEFT adapter, or None
rounded_dtype   the type to which the weights are rounded, or None
is_lazy         whether the weights are streamed, or else all held at once
inputs          the function that makes the inputs, or None
tokens          the count and the vocabulary size of the token ids, unless there are inputs
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .channel import Channel, Message, Refusal
from .inputs import call_inputs_function, make_token_ids
from .ranks import Rank
from .torch_weights import DeferredTensor, begin_call, end_call
from .trace import Trace, naming_sublayer_in_errors
from .weights import RemoteWeights, WantedTensor

_SCALES_SUFFIX = "_scale_inv"


def prepare(request: Message) -> None:
    # transformers reads these as it is imported, which is why it is imported only afterwards.
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["USE_HUB_KERNELS"] = "0"
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # Threads must not share the channel.
    importlib.import_module("transformers.modeling_utils")


def run(request: Message, rank: Rank) -> Message:
    from .torch_model import add_adapter, load_model

    if request["inputs"]:
        inputs = call_inputs_function(request["inputs"], torch.manual_seed)
    elif request["tokens"]:
        inputs = make_token_ids(*request["tokens"])
    else:
        raise Refusal(
            "its config has no vocab_size, so its inputs are not known\n"
            "Pass --inputs FILE.py:FUNCTION, which returns the arguments of one forward call."
        )
    inputs = inputs.convert_arrays(torch.from_numpy)

    weights, adapter_weights = _make_state_dicts(request, rank.channel)
    model = load_model(request["config"], weights)
    if request["adapter"]:
        model = add_adapter(model, request["adapter"]["settings"], adapter_weights)

    trace = Trace(rank.channel)
    for path, sublayer in model.named_modules():
        sublayer.forward = partial(_call_sublayer, sublayer.forward, path, trace)
    with torch.no_grad():
        output = model(*inputs.arguments, **inputs.keywords)
    # We send only the logits, since further outputs, such as a cache, differ between libraries.
    trace.send(output["logits"] if "logits" in output else output[0])
    return {"tokens": None if request["inputs"] else request["tokens"]}


def _call_sublayer(
    forward: Callable[..., Any], path: str, trace: Trace, /, *arguments: Any, **keywords: Any
) -> Any:
    begin_call()
    with naming_sublayer_in_errors(path):
        output = forward(*arguments, **keywords)
    if path:
        trace.record_output(path, output)
    end_call()
    return output


def _make_state_dicts(request: Message, channel: Channel) -> tuple[Message, Message]:
    """Returns the tensors of the model and those of its adapter, by their keys in the files."""
    adapter_tensors = request["adapter"]["tensors"] if request["adapter"] else {}
    described_tensors = request["tensors"] | adapter_tensors
    wanted = [
        WantedTensor(stage=0, keys=[key], shape=shape, is_buffer=False)
        for key, (_, shape) in described_tensors.items()
    ]
    remote_weights = RemoteWeights(channel, wanted)

    def fetch(number: int) -> Any:
        return torch.from_numpy(remote_weights.fetch(number))

    tensors = {}
    for number, (key, (dtype, shape)) in enumerate(described_tensors.items()):
        outline = torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
        tensors[key] = DeferredTensor(outline, partial(fetch, number))
    if request["block_size"]:
        tensors = _apply_scales(tensors, request["block_size"], request["rounded_dtype"])
    if not request["is_lazy"]:
        tensors = {key: tensor.compute() for key, tensor in tensors.items()}
    adapter_weights = {key: tensors.pop(key) for key in adapter_tensors}
    return tensors, adapter_weights


def _apply_scales(tensors: Message, block_size: list[int], rounded_dtype: str | None) -> Message:
    """Returns the tensors with each FP8 weight multiplied by its scales, and without the scales."""

    def multiply(weight: Any, scales: Any) -> Any:
        rows, columns = weight.shape[-2:]
        row_factors = scales.compute().repeat_interleave(block_size[0], dim=-2)[..., :rows, :]
        factors = row_factors.repeat_interleave(block_size[1], dim=-1)[..., :columns]
        product = weight.compute() * factors
        return product.to(getattr(torch, rounded_dtype or "float32")).float()

    scaled_tensors = {}
    for key, tensor in tensors.items():
        scales = tensors.get(key + _SCALES_SUFFIX)
        if scales is not None:
            scaled_tensors[key] = DeferredTensor(tensor, partial(multiply, tensor, scales))
        elif not key.endswith(_SCALES_SUFFIX):
            scaled_tensors[key] = tensor
    return scaled_tensors
