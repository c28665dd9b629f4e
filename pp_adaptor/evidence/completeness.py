"""Notices a source that looks like only a part of a model.

Each node of a job saves its own pipeline stages, and nothing records how many stages there are.
So the folders `pp_00` and `pp_01` from the first of two nodes look like a whole job with pp = 2.
Two things give them away: the config counts more layers, or the last layer is a transformer
block where an output layer should be. The result is a `Doubt`: an assumption to report.

`hints` holds what the command-line options, or an earlier conversion, say about the source. A job's
settings, such as `job.pp`, wrap a `.value` together with how it is known. A *shared layer*
is one that a pipeline uses twice, such as an embedding that is also the output layer.
"""

from ..conventions.config import read_whole_number
from ..hints import Hints
from ..model.facts import Doubt
from ..model.job import Job
from ..model.model import Adapter, Layer, Model
from .blocks import list_unshared_layers

_OTHER_NODES_REMEDY = "If other nodes saved more stages, give --src_path once for each."


def doubt_completeness(model: Model, job: Job, hints: Hints) -> Doubt | None:
    """Returns a doubt if the source seems to lack its later stages."""
    if model.has_pipeline_keys:
        # Keys such as `3.linear1.weight` do not say which layers are transformer blocks, so every
        # layer that might be one is counted.
        saved_count = len(list_unshared_layers(model))
    else:
        saved_count = len(job.pipeline.blocks.value)
    configured_count = read_whole_number(model.config or {}, "num_hidden_layers") or 0
    # A count of 0 means that no block was recognised, which says nothing about missing stages.
    # An `Adapter` (a LoRA) need not touch every block.
    if 0 < saved_count < configured_count and not isinstance(model, Adapter):
        return Doubt(
            f"the source is the whole model, though its config has {configured_count} layers "
            f"and it holds only {saved_count}",
            f"{_OTHER_NODES_REMEDY} If the config is wrong, pass the right one with --config.",
        )

    # An "assumed" hint is only an earlier conversion's guess.
    is_pp_known = hints.src_pp is not None and hints.get_basis("src_pp") != "assumed"
    # Only where each rank saves files of its own can a stage be missing unnoticed.
    if job.files.is_per_rank and not is_pp_known and _ends_in_block(model, job):
        return Doubt(
            "the source is the whole model, though it ends in a block and has no output layer",
            f"{_OTHER_NODES_REMEDY} If it is whole, pass --src_pp {job.pp.value}.",
        )
    return None


def _ends_in_block(model: Model, job: Job) -> bool:
    """Tells whether a pipeline's last layer is a block, with no output layer after it."""
    if not model.has_pipeline_keys:
        return False
    layers = list_unshared_layers(model)
    blocks = [layer for layer in layers if layer.index in job.pipeline.blocks.value]
    if not blocks or blocks[-1] is not layers[-1] or _has_tied_output_layer(model, job):
        return False
    *earlier_blocks, last_block = blocks
    if not earlier_blocks:
        return True
    # In a stack of plain Linear layers, the output layer can be mistaken for a block. So the last
    # layer counts as a block only if its shapes match an earlier block's.
    return _list_shapes(last_block) in map(_list_shapes, earlier_blocks)


def _has_tied_output_layer(model: Model, job: Job) -> bool:
    """Tells whether the last of several stages uses a shared layer, as a tied head does."""
    last_stage = job.pp.value - 1
    if last_stage == 0:
        return False
    return any(layer.shared_name and layer.stage == last_stage for layer in model.layers)


def _list_shapes(layer: Layer) -> list[tuple[int, ...]]:
    return [parameter.shape for parameter in layer.parameters]
