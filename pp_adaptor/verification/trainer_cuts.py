"""Predicts on which pipeline stage each library's Pipe model class puts each layer.

A Pipe model is a list of entries (layers), which is cut into pp × vp chunks for the stages. The
entries that are transformer layers are its blocks. A uniform cut gives the chunks equally many
entries. A cut by layer, whose method is `layer:` and a pattern of class names, gives them equally
many entries of those classes. A method may also be a list of boundaries. An empty layer is a
placeholder without parameters. A family is a model's architecture.

PaddleNLP's models have the embedding, the blocks, the norm and the head. They cut by layer, or
uniformly where pp does not divide num_hidden_layers, and no setting changes that.

PaddleFormers' models (nn/pp_model.py) put num_empty_layers_add_in_tail empty layers after the
blocks, and any blocks for multi-token prediction (MTP) after the norm. They cut as pp_seg_method
says. ERNIEKit's do the same, and call the empty layers add_tail_layers.

PaddleFleet's models have empty layers both before and after the blocks, and always cut by layer.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..extract import Extraction
from ..model.model import Adapter
from .pipeline_cuts import (
    chunk_at_boundaries,
    chunk_by_layer,
    chunk_uniformly,
    list_stages_of_chunks,
)

CUT_SETTINGS = (
    "pp_seg_method",
    "num_empty_layers_add_in_head",
    "num_empty_layers_add_in_tail",
    "add_tail_layers",
)
"""These are the settings of a config that move the cuts."""

_DEFAULT_METHOD = "layer:DecoderLayer|EmptyLayer"
_FAMILIES_THAT_COUNT_BLOCKS_ALONE = ("glm4_moe", "glm_moe_dsa")
"""These architectures' config classes default to a pp_seg_method that counts no empty layers.

GPT-OSS has a default of its own too, but is not listed, since its pattern matches no class.
"""
_ERNIEKITS_METHOD = "layer:Ernie4_5_DecoderLayer|EmptyLayer"
# A config is untrusted input, so numbers beyond these limits are treated as invalid.
_MAX_BOUNDARY_DIGITS = 9
_LAYER_COUNT_LIMIT = 100_000


@dataclass(frozen=True)
class _PipeModel:
    """This is a Pipe model's list of entries, with the method by which it is cut."""

    entries: list[int | None]
    """An entry is given by its index among the checkpoint's layers, or is None if it is empty."""
    counted_positions: list[int]
    """These are the positions in `entries` that a cut by layer counts."""
    method: str


class _LayerIndexes(NamedTuple):
    """These are the indexes of a checkpoint's layers: its blocks, and those on either side."""

    before: list[int]
    blocks: list[int]
    after: list[int]


def predict_trainer_stages(
    target: Extraction, library: str, pp: int, vp: int, is_uniform: bool = False
) -> dict[int, int] | None:
    """Returns the stage of each layer's index, or None where the library's cut is not known.

    `target` is the checkpoint as it was read. What was inferred about it has a `.value`, and a
    `.doubt` if that is only assumed. `vp` is the number of virtual stages (chunks) on each stage.
    With `is_uniform`, the job is known to cut uniformly, whatever its config says.
    """
    if is_uniform and library == "paddlefleet":  # Only a job's own code could make it cut so.
        return None
    pipe_model = _build_pipe_model(target, library, pp)
    if pipe_model is None:
        return None
    method = "uniform" if is_uniform else pipe_model.method
    entry_count = len(pipe_model.entries)
    if method.startswith("layer:"):
        chunks = chunk_by_layer(entry_count, pp * vp, pipe_model.counted_positions)
    elif target.job.pipeline.entry_count.doubt:
        # The other methods count every entry, and the number of entries is only assumed.
        return None
    elif vp == 1:
        chunks = _chunk_by_position(entry_count, pp, method)
    else:  # Only a cut by layer makes virtual stages.
        return None
    if chunks is None:
        return None
    stages_of_chunks = list_stages_of_chunks(pp, vp)
    stages_by_index = {}
    for index, chunk in zip(pipe_model.entries, chunks):
        if index is not None:
            stages_by_index[index] = stages_of_chunks[chunk]
    return stages_by_index


def _chunk_by_position(entry_count: int, pp: int, method: str) -> list[int] | None:
    """Returns each entry's chunk under "uniform" or a list such as "[0, 3, 7]", or else None."""
    if method == "uniform":
        return chunk_uniformly(entry_count, pp)
    words = method.strip("[] ").replace(",", " ").split()
    if len(words) not in (pp, pp + 1):  # The end of the last stage may be left out.
        return None
    if not all(word.isdecimal() and len(word) <= _MAX_BOUNDARY_DIGITS for word in words):
        return None
    starts = [int(word) for word in words[:pp]]
    return chunk_at_boundaries(entry_count, starts)


def _read_count(config: dict[str, Any], key: str) -> int:
    """Returns a setting that counts layers, or 0 if it is missing or makes no sense."""
    count = config.get(key)
    if isinstance(count, int) and 0 < count < _LAYER_COUNT_LIMIT:
        return int(count)
    return 0


def _build_pipe_model(target: Extraction, library: str, pp: int) -> _PipeModel | None:
    """Returns what this library would build for the target, or None if that is not known."""
    blocks = list(target.job.pipeline.blocks.value)
    family = target.model.family.value
    if not blocks or family == "ernie_pretrain":  # That model has a Pipe class of its own.
        return None
    layers = _LayerIndexes(
        before=list(range(blocks[0])),
        blocks=blocks,
        after=list(range(blocks[-1] + 1, target.job.pipeline.entry_count.value)),
    )
    config = target.model.config
    layer_count = _read_count(config or {}, "num_hidden_layers") or len(blocks)
    if library == "paddlenlp":
        return _build_paddlenlp_model(layers, layer_count, pp)
    if config is None:  # The other libraries' cuts depend on the config.
        return None
    if library == "paddlefleet":
        return _build_paddlefleet_model(target, config, layers, layer_count)
    if library != "paddleformers" and _read_count(config, "num_nextn_predict_layers"):
        return None  # The position of MTP blocks is known only for PaddleFormers.
    if family == "glm4_moe":  # Its Pipe class builds no MTP blocks.
        layers = layers._replace(blocks=blocks[:layer_count])
    settings = _translate_to_paddleformers(config, family, library)
    return _build_paddleformers_model(settings, layers, layer_count, pp)


def _build_paddlenlp_model(layers: _LayerIndexes, layer_count: int, pp: int) -> _PipeModel:
    method = "layer:" if layer_count % pp == 0 else "uniform"
    return _PipeModel([*layers.before, *layers.blocks, *layers.after], layers.blocks, method)


def _translate_to_paddleformers(
    config: dict[str, Any], family: str | None, library: str
) -> dict[str, Any]:
    """Returns the config with its family's default method, and PaddleFormers' setting names."""
    settings = dict(config)
    if family in _FAMILIES_THAT_COUNT_BLOCKS_ALONE:
        settings.setdefault("pp_seg_method", "layer:DecoderLayer")
    if library == "erniekit":
        settings["num_empty_layers_add_in_tail"] = config.get("add_tail_layers")
        if settings.get("pp_seg_method") == _ERNIEKITS_METHOD:
            settings["pp_seg_method"] = _DEFAULT_METHOD
    return settings


def _build_paddleformers_model(
    config: dict[str, Any], layers: _LayerIndexes, layer_count: int, pp: int
) -> _PipeModel:
    decoders = layers.blocks[:layer_count]
    mtp_blocks = layers.blocks[layer_count:]
    norm = layers.after[:1]
    head = layers.after[1:]
    empty_count = _read_count(config, "num_empty_layers_add_in_tail")
    empty_layers = [None] * empty_count
    entries = [*layers.before, *decoders, *empty_layers, *norm, *mtp_blocks, *head]

    method = str(config.get("pp_seg_method") or _DEFAULT_METHOD)
    # The Pipe class gives up its default method if pp does not divide the entries that it counts.
    if method == _DEFAULT_METHOD and (len(decoders) + empty_count) % pp != 0:
        method = "uniform"
    # Paddle counts an entry if its class's name contains one of the method's names, ignoring case.
    name_parts = method.removeprefix("layer:").lower().split("|")
    counted_positions = list(decoders)
    counts_empty_layers = any(part in "EmptyLayer".lower() for part in name_parts)
    if counts_empty_layers:
        first_empty_position = decoders[-1] + 1
        counted_positions += range(first_empty_position, first_empty_position + empty_count)
    if any("mtp" in part for part in name_parts):
        counted_positions += [entries.index(index) for index in mtp_blocks]
    return _PipeModel(entries, counted_positions, method)


def _build_paddlefleet_model(
    target: Extraction, config: dict[str, Any], layers: _LayerIndexes, layer_count: int
) -> _PipeModel | None:
    """Returns the entries up to the last empty layer, since what follows is never counted."""
    if config.get("separate_mtp_headloss"):  # This adds entries that this module does not model.
        return None
    leading_count = _count_leading_empty_layers(target, config, layers.blocks)
    trailing_layers = [None] * _read_count(config, "num_empty_layers_add_in_tail")
    entries = [*layers.before, *layers.blocks[: leading_count + layer_count], *trailing_layers]
    counted_positions = list(range(len(layers.before), len(entries)))
    return _PipeModel(entries, counted_positions, "layer:")


def _count_leading_empty_layers(
    target: Extraction, config: dict[str, Any], blocks: list[int]
) -> int:
    """Returns how many empty layers PaddleFleet has before its first real block.

    PaddleFleet numbers its empty layers like blocks, so they show as leading blocks with no
    parameters.
    """
    if isinstance(target.model, Adapter):  # A LoRA may skip the first real block too.
        return _read_count(config, "num_empty_layers_add_in_head")
    saved_indexes = {layer.index for layer in target.model.layers}
    for position, index in enumerate(blocks):
        if index in saved_indexes:
            return position
    return 0
