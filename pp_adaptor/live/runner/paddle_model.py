"""Builds a Paddle model as one tensor-parallel rank holds it, and runs its forward pass.

A pipeline's stages are all built in this one process, and run one after another. An *entry* is an
item of the pipeline's list of layers, and a *chunk* is a range of consecutive entries. With virtual
stages, each stage has several chunks.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import paddle
from paddle.distributed.fleet.meta_parallel import PipelineLayer

from . import stand_in
from .channel import Refusal
from .inputs import Inputs

_WRAPPED_MODEL_ATTRIBUTES = ("_layers", "_layer")
"""Fleet's wrappers keep the model under one of these."""
_CHUNK_AND_OFFSET = re.compile(r"(\d+)\.(\d+)(?=\.|$)")


@dataclass(frozen=True)
class PaddleModel:
    """This is one rank's part of each stage. A model that is no pipeline has one stage."""

    stages: list[Any]
    positions: list[stand_in.Position]
    """While a stage runs, this process must act as the rank at that stage's position."""

    def list_sublayers(self) -> Iterator[tuple[str, Any]]:
        """Yields each sublayer with its path. In a pipeline, that starts with its entry's index."""
        for stage in self.stages:
            for path, sublayer in stage.named_sublayers():
                yield _spell_without_chunks(path, stage), sublayer

    def list_tensors(self) -> Iterator[tuple[int, str, Any]]:
        """Yields each tensor of the state dicts with its stage and key, spelled as a path is."""
        for stage_number, stage in enumerate(self.stages):
            for key, tensor in stage.state_dict().items():
                yield stage_number, _spell_without_chunks(key, stage), tensor

    def run_forward(self, inputs: Inputs) -> Any:
        """Returns the model's output for inputs that are Paddle's tensors."""
        with paddle.no_grad():
            if not isinstance(self.stages[0], PipelineLayer):
                return self.stages[0](*inputs.arguments, **inputs.keywords)
            # A pipeline passes one value from entry to entry, which may be a tuple or a dict.
            value: Any = inputs.keywords or tuple(inputs.arguments)
            if len(inputs.arguments) == 1:
                value = inputs.arguments[0]
            for stage_number, chunk_id in self._list_chunks():
                stand_in.act_as_rank(self.positions[stage_number])
                value = self.stages[stage_number](value, chunk_id)
            return value

    def _list_chunks(self) -> list[tuple[int, int | None]]:
        """Returns each chunk's stage and its number on that stage, in the order of running.

        The number is None if each stage has only one chunk.
        """
        stage_numbers = range(len(self.stages))
        first_stage = self.stages[0]
        if getattr(first_stage, "_use_dualpipev", False):
            # DualPipeV runs the first chunks down the stages, and the second chunks back up.
            first_chunks = [(stage, 0) for stage in stage_numbers]
            second_chunks = [(stage, 1) for stage in reversed(stage_numbers)]
            return [*first_chunks, *second_chunks]
        vp = first_stage.get_num_virtual_stages()
        if vp == 1:
            return [(stage, None) for stage in stage_numbers]
        return [(stage, chunk_id) for chunk_id in range(vp) for stage in stage_numbers]


def build_paddle_model(
    build: Callable[[], Any], mp: int, mp_rank: int, pp: int, is_lazy: bool
) -> PaddleModel:
    """Calls `build` as each stage would. A lazy build gives the weights no memory."""
    stages = []
    positions = []
    for stage_number in range(pp):
        position = stand_in.Position(pp=pp, mp=mp, stage=stage_number, rank_in_stage=mp_rank)
        stand_in.act_as_rank(position)
        with paddle.LazyGuard() if is_lazy else nullcontext():
            stage = _unwrap_model(build())
        stage.eval()
        stages.append(stage)
        positions.append(position)
        if not isinstance(stage, PipelineLayer):  # This is the whole model, whatever pp is.
            break
    return PaddleModel(stages, positions)


def _unwrap_model(returned: Any) -> Any:
    """Returns the model that a function has returned, alone or with its optimizer."""
    model = returned
    if isinstance(returned, tuple | list) and len(returned) == 2:
        model = returned[0]
    if not isinstance(model, paddle.nn.Layer):
        raise Refusal(
            f"expected a paddle.nn.Layer, found {type(model).__name__}\n"
            "Return the model, or the model and its optimizer."
        )
    while type(model).__module__.startswith("paddle.") and not isinstance(model, PipelineLayer):
        inner_models = [getattr(model, name, None) for name in _WRAPPED_MODEL_ATTRIBUTES]
        inner_model = next((m for m in inner_models if isinstance(m, paddle.nn.Layer)), None)
        if inner_model is None:
            break
        model = inner_model
    return model


def _spell_without_chunks(path: str, stage: Any) -> str:
    """Turns a path such as `4.1.mlp`, the second entry of the chunk at 4, into `5.mlp`."""
    has_chunks = isinstance(stage, PipelineLayer) and hasattr(stage, "_model_chunks")
    match = _CHUNK_AND_OFFSET.match(path)
    if not has_chunks or match is None:
        return path
    chunk_start, offset = map(int, match.groups())
    return f"{chunk_start + offset}{path[match.end() :]}"
