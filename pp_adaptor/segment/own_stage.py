"""Narrows a source to what one running rank needs, so that no other stage's bytes are read."""

from __future__ import annotations

from ..model.job import Job
from ..model.model import Layer, Model
from .like import Example


def without_foreign_blocks(model: Model, source: Job, example: Example) -> Model:
    """The other layers stay, since they may be tied to the stage's own, or explain them."""
    if example.only_stage is None:
        return model
    is_own, blocks = example.lies_here(model, source), set(source.blocks.value)
    tied = {parameter.tied_to for _, parameter in model.parameters()}

    def is_needed(layer: Layer) -> bool:
        is_tied = any(p.tied_to or layer.prefix + p.key in tied for p in layer.parameters)
        return layer.index not in blocks or is_own(layer) or is_tied

    return model.with_layers(filter(is_needed, model.layers))
