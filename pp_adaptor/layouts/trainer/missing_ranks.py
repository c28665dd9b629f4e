"""This module refuses a Trainer's checkpoint that has lost the files of its last ranks.

The degrees are read from the names of the files, so a checkpoint without its last stage looks like
a whole one of a smaller job. The model's config.json can show the loss. An entry is one item of
the pipeline's list of layers, and a block is an entry that is a transformer layer.

The job's fields are inferred from the files: each has a `.value`, and a `.doubt` if it is unsure.
The tensor-parallel degree is called tp in the Trainer's files, and mp in the job.
"""

from __future__ import annotations

from ...conventions.config import read_whole_number
from ...conventions.experts import count_experts_by_list
from ...model.files import TrainerFiles
from ...model.job import Job
from ...model.model import Adapter, Model
from ..common.side_files import CONFIG, find_recorded_tp, list_tp_keys
from ..common.source import Source

_EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
"""Each architecture has one of these keys in its config for the number of experts in a layer."""


def refuse_missing_ranks(model: Model, job: Job, source: Source) -> None:
    """Refuses files that hold fewer tp ranks, stages or experts than the config describes.

    `source` has the files, the command-line options (`hints`), and the errors so far (`problems`).
    """
    has_config_option = bool(source.hints.config)
    if not has_config_option:  # A config from --config may be that of another job.
        _check_tp_ranks(model, job, source)
    if job.pp.value > 1:
        _check_stages(model, job, source)
    # An expert-parallel job has `moeNN` in its file names. That shows even if only one rank's
    # files are left, when ep is read as 1.
    has_expert_ranks = job.get_layout_files(TrainerFiles).has_moe_suffix or job.ep.value > 1
    # An `Adapter` is the save of a LoRA job, which need not have tensors for every expert.
    if has_expert_ranks and not isinstance(model, Adapter):
        _check_expert_ranks(model, job, source)
    source.problems.raise_any()


def _check_tp_ranks(model: Model, job: Job, source: Source) -> None:
    config = model.config or {}
    tp = find_recorded_tp(config)
    if tp > job.mp.value:
        config_keys = [key for key in list_tp_keys() if config.get(key) == tp]
        source.problems.add(
            f"{source.locate(CONFIG)}: {config_keys[0]} is {tp}, "
            f"but there are files for {job.mp.value}"
        )


def _check_stages(model: Model, job: Job, source: Source) -> None:
    layer_count = read_whole_number(model.config or {}, "num_hidden_layers")
    block_count = len(job.pipeline.blocks.value)
    conclusion = f"those of pp{job.pp.value:02d} seem to be missing"
    # If no blocks were recognised at all, their count says nothing about missing stages.
    if layer_count and 0 < block_count < layer_count:
        source.problems.add(
            f"{source.locate(CONFIG)}: the model has {layer_count} layers, "
            f"but the files hold {block_count}: {conclusion}"
        )
    elif _are_final_layers_missing(model, job):
        source.problems.add(
            f"{source}: the files hold nothing that comes after the blocks: {conclusion}"
        )


def _are_final_layers_missing(model: Model, job: Job) -> bool:
    """Returns whether the architecture has entries after its blocks, and the files have none.

    The last stage may hold no block, and then the count of blocks does not show its loss.
    """
    # This test needs a whole model whose architecture (`family`) is certain, since that gives the
    # full list of entries. Pipeline keys, such as `3.weight`, show just the saved entries.
    if isinstance(model, Adapter) or model.has_pipeline_keys or model.family.doubt:
        return False
    entry_count = job.pipeline.entry_count.value
    last_block_index = max(job.pipeline.blocks.value, default=entry_count)
    has_final_entries = entry_count > last_block_index + 1
    return has_final_entries and all(layer.index <= last_block_index for layer in model.layers)


def _check_expert_ranks(model: Model, job: Job, source: Source) -> None:
    config = model.config or {}
    # Each MoE layer has a list of experts. The largest count is 0 if no key names an expert.
    counts_by_layer = count_experts_by_list(key for key, _ in model.parameters())
    saved_count = max(counts_by_layer.values(), default=0)
    for key in _EXPERT_COUNT_KEYS:
        expected_count = config.get(key)
        if isinstance(expected_count, int) and 0 < saved_count < expected_count:
            source.problems.add(
                f"{source.locate(CONFIG)}: {key} is {expected_count}, but the files hold "
                f"{saved_count}: those of expert rank {job.ep.value} seem to be missing"
            )
