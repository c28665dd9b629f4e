"""States on which stage a Trainer's model puts each layer, as the libraries' Pipe models do it.

PaddleNLP's models have the embedding, the blocks, the norm and the head. They cut by layer, or
uniformly where pp does not divide num_hidden_layers, and no setting changes that.

PaddleFormers' models (nn/pp_model.py) put num_empty_layers_add_in_tail empty layers after the
blocks, and any blocks that predict further tokens after the norm. They cut as pp_seg_method says.
ERNIEKit's do the same, and call the empty layers add_tail_layers.

PaddleFleet's models have empty layers both before and after the blocks, and always cut by layer.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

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
_USUAL_METHOD = "layer:DecoderLayer|EmptyLayer"
_FAMILIES_THAT_COUNT_BLOCKS_ALONE = ("glm4_moe", "glm_moe_dsa")
"""Their config classes have a default pp_seg_method of their own. GPT-OSS's matches no class."""
_ERNIEKITS_METHOD = "layer:Ernie4_5_DecoderLayer|EmptyLayer"


@dataclass(frozen=True)
class _Pipeline:
    """A Pipe model's list of entries, and the way in which it is cut."""

    entries: list[int | None]
    """Each entry's index among the checkpoint's layers, or None for an empty layer."""
    counted: list[int]
    """The places in `entries` that a cut by layer counts."""
    method: str


def predict_trainer_stages(
    target: Extraction, library: str, pp: int, vp: int, is_uniform: bool = False
) -> dict[int, int] | None:
    """Returns the stage of each layer's index, or None where the library's cut is not known.

    With `is_uniform`, the job is known to cut uniformly, whatever its config says.
    """
    if is_uniform and library == "paddlefleet":  # Only a job's own code could make it cut so.
        return None
    pipeline = _build_pipeline(target, library, pp)
    if pipeline is None:
        return None
    method = "uniform" if is_uniform else pipeline.method
    entry_count = len(pipeline.entries)
    chunks: list[int] | None = None
    if method.startswith("layer:"):
        chunks = chunk_by_layer(entry_count, pp * vp, pipeline.counted)
    elif target.job.pipeline.entry_count.doubt:  # No family lists the entries around the blocks.
        return None
    elif method == "uniform" and vp == 1:
        chunks = chunk_uniformly(entry_count, pp)
    elif vp == 1:
        starts = _parse_boundaries(method)
        if len(starts) in (pp, pp + 1):
            chunks = chunk_at_boundaries(entry_count, starts[:pp])
    if chunks is None:
        return None
    stages = list_stages_of_chunks(pp, vp)
    return {
        index: stages[chunk] for index, chunk in zip(pipeline.entries, chunks) if index is not None
    }


def _parse_boundaries(method: str) -> list[int]:
    words = method.strip("[] ").replace(",", " ").split()
    if all(word.isdecimal() and len(word) < 10 for word in words):
        return [int(word) for word in words]
    return []


def _read_count(config: dict[str, Any], key: str) -> int:
    count = config.get(key)
    if isinstance(count, int) and 0 < count < 100_000:
        return int(count)
    return 0


def _build_pipeline(target: Extraction, library: str, pp: int) -> _Pipeline | None:
    config = target.model.config or {}
    blocks = list(target.job.pipeline.blocks.value)
    family = target.model.family.value
    if not blocks or family == "ernie_pretrain":  # That model has a Pipe class of its own.
        return None
    before = list(range(blocks[0]))
    after = list(range(blocks[-1] + 1, target.job.pipeline.entry_count.value))
    layer_count = _read_count(config, "num_hidden_layers") or len(blocks)
    if library == "paddlenlp":
        method = "uniform" if layer_count % pp else "layer:"
        return _Pipeline([*before, *blocks, *after], blocks, method)
    if target.model.config is None:  # The other libraries' cuts depend on it.
        return None
    if library == "paddlefleet":
        return _build_fleet_pipeline(target, before, blocks, layer_count)
    if library != "paddleformers" and _read_count(config, "num_nextn_predict_layers"):
        return None
    if family in _FAMILIES_THAT_COUNT_BLOCKS_ALONE:
        config = {"pp_seg_method": "layer:DecoderLayer"} | config
    if library == "erniekit":
        config = _respell_erniekits_settings(config)
    if family == "glm4_moe":  # Its Pipe class builds no blocks that predict further tokens.
        blocks = blocks[:layer_count]
    return _build_formers_pipeline(config, before, blocks, after, layer_count, pp)


def _respell_erniekits_settings(config: dict[str, Any]) -> dict[str, Any]:
    settings = config | {"num_empty_layers_add_in_tail": config.get("add_tail_layers")}
    if settings.get("pp_seg_method") == _ERNIEKITS_METHOD:
        settings["pp_seg_method"] = _USUAL_METHOD
    return settings


def _build_formers_pipeline(
    config: dict[str, Any],
    before: list[int],
    blocks: list[int],
    after: list[int],
    layer_count: int,
    pp: int,
) -> _Pipeline:
    decoders = blocks[:layer_count]
    predictors = blocks[layer_count:]
    empty_count = _read_count(config, "num_empty_layers_add_in_tail")
    empty_layers = [None] * empty_count
    entries = [*before, *decoders, *empty_layers, *after[:1], *predictors, *after[1:]]

    method = str(config.get("pp_seg_method") or _USUAL_METHOD)
    if method == _USUAL_METHOD and (len(decoders) + empty_count) % pp:
        method = "uniform"
    class_names = method.removeprefix("layer:").lower().split("|")
    counted = list(decoders)
    if any(name in "emptylayer" for name in class_names):
        counted += range(decoders[-1] + 1, decoders[-1] + 1 + empty_count)
    if any("mtp" in name for name in class_names):
        counted += [entries.index(index) for index in predictors]
    return _Pipeline(entries, counted, method)


def _build_fleet_pipeline(
    target: Extraction, before: list[int], blocks: list[int], layer_count: int
) -> _Pipeline | None:
    """Leaves out what follows the empty layers at the end, since that is never counted."""
    config = target.model.config or {}
    if config.get("separate_mtp_headloss"):
        return None
    # The blocks' numbers count the empty layers in front, so the keys show how many those are.
    indexes = {layer.index for layer in target.model.layers}
    head_count = next((place for place, index in enumerate(blocks) if index in indexes), 0)
    if isinstance(target.model, Adapter):  # An adapter need not touch the first block.
        head_count = _read_count(config, "num_empty_layers_add_in_head")
    empty_layers = [None] * _read_count(config, "num_empty_layers_add_in_tail")
    entries = [*before, *blocks[: head_count + layer_count], *empty_layers]
    return _Pipeline(entries, list(range(len(before), len(entries))), "layer:")
