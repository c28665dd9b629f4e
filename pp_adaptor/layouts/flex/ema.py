"""This module reads and writes the moving averages (EMA) of the weights in a flex checkpoint.

Flex is Paddle's distributed checkpoint format, whose metadata places each shard in its tensor.

PaddleFormers' Trainer saves the averages in the folder `ema_state`. An average has the key of the
parameter's master weight if there is one, and otherwise the key of its weight.

A parameter's `state` has all its tensors by role: weight, master weight, EMA or optimizer slot. To
gather a folder is to join its shards into whole tensors. To lay out a file is to describe its bytes
without writing them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from ...formats.json_file import lay_out_json_file
from ...formats.output import OutputFile
from ...model.job import Degrees
from ...model.model import EMA
from ..common import trainer_files
from ..common.layout import WriteContext
from ..common.source import Source
from .dialect import EMA_FOLDER, MASTER_ENDING
from .gather import GatheredTensor, gather_folder, has_metadata
from .states import TensorsByRole

_MODEL_META = "model_meta.json"


def gather_averages(source: Source) -> dict[str, GatheredTensor]:
    """Returns the averages by key. There are none unless their folder is a flex checkpoint."""
    if not has_metadata(source, EMA_FOLDER):
        return {}
    return gather_folder(source, EMA_FOLDER).tensors


def add_averages(states: Mapping[str, TensorsByRole], source: Source) -> None:
    """Adds each of the source's averages to the tensors of its parameter."""
    earlier_count = len(source.overlaps)
    averages = gather_averages(source)
    new_overlaps = source.overlaps[earlier_count:]
    source.overlaps[earlier_count:] = [replace(overlap, role=EMA) for overlap in new_overlaps]
    for key, average in averages.items():
        state = states.get(key)
        if not state:  # The average may have the master weight's key, which has a suffix.
            state = states.get(key.removesuffix(f".{MASTER_ENDING}"))
        if state is None or EMA in state:
            source.add_mismatch(
                f"{source.locate(EMA_FOLDER)}: {key} belongs to no weight, or repeats another "
                "average"
            )
        else:
            state[EMA] = average


def lay_out_ema_side_files(context: WriteContext) -> Iterator[OutputFile]:
    """Yields the files that the Trainer needs for its averages, apart from converted tensors."""
    if any(EMA in parameter.state for _, parameter in context.model.parameters()):
        yield _lay_out_model_meta(context.degrees)
        return

    # Averages that were saved without metadata cannot be converted. They are copied as they are if
    # the target has the source's layout, degrees and ranks, and has optimizer state to resume from.
    # The side files are those that the checkpoint's reader did not use.
    names = [name for name in context.source.list_side_files() if name.startswith(EMA_FOLDER)]
    if names and context.model.has_optimizer and trainer_files.is_same_job(context):
        if _MODEL_META in context.source.files:
            names.append(_MODEL_META)
        for name in names:
            yield context.copy_source_file(name, name)


def _lay_out_model_meta(degrees: Degrees) -> OutputFile:
    """Returns a model_meta.json that makes the Trainer load the averages by their metadata.

    If the file's `parallel_config` equalled the job's, each rank would open its own EMA file and
    ignore the metadata. The made-up key `load_by_metadata` is there only to make the two differ.
    """
    config = {
        "pp_degree": degrees.pp,
        "mp_degree": degrees.mp,
        "sharding_degree": degrees.sharding,
    }
    stage_rank_count = degrees.mp * degrees.sharding
    if stage_rank_count % degrees.ep == 0:  # The Trainer refuses a file with any other ep.
        config["ep_degree"] = degrees.ep
    config["moe_sharding_degree"] = stage_rank_count // degrees.ep
    config["load_by_metadata"] = True
    return lay_out_json_file(_MODEL_META, {"parallel_config": config})
