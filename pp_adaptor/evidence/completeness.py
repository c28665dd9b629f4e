"""Notices a source that looks like a part of a model, such as one node's share of the stages."""

from ..conventions.config import whole_number
from ..hints import Hints
from ..model.facts import Doubt
from ..model.job import Job
from ..model.model import Adapter, Layer, Model
from .blocks import own_entries

_OTHER_NODES = "If other nodes saved more stages, give --src_path once for each."


def looks_partial(model: Model, job: Job, hints: Hints) -> Doubt | None:
    held = len(own_entries(model) if model.has_pipeline_keys else job.pipeline.blocks.value)
    wanted = whole_number(model.config or {}, "num_hidden_layers") or 0
    if 0 < held < wanted and not isinstance(model, Adapter):
        return Doubt(
            f"the source is the whole model, though its config has {wanted} layers "
            f"and it holds only {held}",
            f"{_OTHER_NODES} If the config is wrong, pass the right one with --config.",
        )
    is_told = hints.src_pp is not None and hints.basis_of("src_pp") != "assumed"
    if job.files.is_per_rank and not is_told and _ends_in_a_block(model, job):
        return Doubt(
            "the source is the whole model, though it ends in a block and has no output layer",
            f"{_OTHER_NODES} If it is whole, pass --src_pp {job.pp.value}.",
        )
    return None


def _ends_in_a_block(model: Model, job: Job) -> bool:
    blocks = [e for e in own_entries(model) if e.index in job.pipeline.blocks.value]
    if not model.has_pipeline_keys or not blocks or blocks[-1] is not own_entries(model)[-1]:
        return False
    if job.pp.value > 1 and any(
        e.shared_name and e.stage == job.pp.value - 1 for e in model.layers
    ):
        return False  # That is a tied output layer.
    # In a row of plain layers, the output layer is of the blocks' kind, but has another shape.
    return len(blocks) == 1 or _shapes(blocks[-1]) in map(_shapes, blocks[:-1])


def _shapes(layer: Layer) -> list[tuple[int, ...]]:
    return [parameter.shape for parameter in layer.parameters]
