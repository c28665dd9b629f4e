"""This task runs one forward pass of a Paddle library's own class for a config, for verify --run.

The request has the fields of `paddle_forward` that concern the run, and these for the model:

package, model_type, class_endings      these choose the class
gpu_modules     the modules to replace by placeholders, before the library is imported
saved_config    the content of config.json
settings        the config overrides for a job on CPUs at this tensor degree
rank_setting    the config's key for the tensor-parallel rank
workarounds     the names of the patches in `paddle_workarounds` that the model needs
whole_linears   the paths of the linear layers that no rank splits, although the class would
lora            the settings of a LoRA, or None
is_pytorch_oriented     whether the files are marked as having weights of [out, in]
"""

from __future__ import annotations

from typing import Any

import paddle

from . import paddle_libraries
from .channel import Message
from .collectives import Collectives
from .inputs import Inputs
from .paddle_forward import fill_and_run
from .paddle_model import PaddleModel, build_paddle_model
from .paddle_workarounds import applying_workarounds
from .ranks import Rank

_USUAL_TOKEN_COUNT = 256


class _LanguageModel(PaddleModel):
    """This model returns only its logits, since the libraries differ in what else they return."""

    def run_forward(self, inputs: Inputs) -> Any:
        # Some classes need return_dict and others fail with it, so the family's settings decide.
        return_dict = self.stages[0].config.return_dict
        keywords = inputs.keywords | {"return_dict": return_dict}
        output = super().run_forward(Inputs(inputs.arguments, keywords))
        return output.logits if return_dict else output[0]


def prepare(request: Message) -> None:
    paddle.set_device("cpu")
    paddle_libraries.replace_gpu_modules(request["gpu_modules"])
    _find_class(request)  # This imports the library once for all ranks.


def run(request: Message, rank: Rank) -> Message:
    collectives = Collectives(rank)
    built = build_paddle_model(
        lambda: _build_layer(request, rank),
        mp=rank.count,
        mp_rank=rank.number,
        pp=1,
        is_lazy=request["is_lazy"],
    )
    (layer,) = built.stages
    transposed_keys: set[str] = set()
    if request["is_pytorch_oriented"]:
        transposed_keys = paddle_libraries.list_keys_that_loader_transposes(layer)
    request = request | {"tokens": request["tokens"] or _choose_tokens(layer.config, request)}
    model = _LanguageModel(built.stages, built.positions)
    with applying_workarounds(request["workarounds"], layer):
        return fill_and_run(model, request, rank, collectives, transposed_keys)


def _choose_tokens(config: Any, request: Message) -> list[int]:
    """Returns the number of token ids, and the size of the vocabulary that they come from."""
    # `first_token_count` is set if the config has settings that only a longer input would show.
    token_count = request["first_token_count"] or _USUAL_TOKEN_COUNT
    token_count = min(token_count, getattr(config, "max_position_embeddings", token_count))
    vocabulary_size = min(config.vocab_size, request["vocabulary_limit"] or config.vocab_size)
    return [token_count, vocabulary_size]


def _find_class(request: Message) -> Any:
    return paddle_libraries.find_model_class(
        request["package"], request["model_type"], request["class_endings"]
    )


def _build_layer(request: Message, rank: Rank) -> Any:
    model_class = _find_class(request)
    settings = request["settings"] | {request["rank_setting"]: rank.number}
    config = paddle_libraries.make_config(model_class, request["saved_config"], settings)
    layer = paddle_libraries.build_without_values(request["package"], model_class, config)
    paddle_libraries.make_linears_whole(layer, set(request["whole_linears"]))
    if request["lora"] is not None:
        paddle_libraries.add_lora(request["package"], layer, request["lora"])
    return layer
