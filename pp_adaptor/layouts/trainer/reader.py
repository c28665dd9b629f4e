"""Reads the Trainer's per-rank files."""

from __future__ import annotations

from msgspec.structs import replace

from ...conventions.config import whole_number
from ...conventions.experts import expert_counts
from ...errors import NAME_THE_FAMILY, InputError
from ...evidence import settle
from ...families.catalog import family_of, libraries
from ...families.splits import Splits
from ...families.tensor_names import named_by_family
from ...formats.json_file import read_json
from ...formats.paddle_file import Named, read_state_dict
from ...model.facts import assumed, recorded
from ...model.files import TrainerFiles
from ...model.job import Job
from ...model.model import MASTER, WEIGHT, Adapter, Model, Parameter
from ..common import trainer_files
from ..common.model_type import LORA_CONFIG
from ..common.rank_reader import Grid, RankReader, SavedRank
from ..common.side_files import (
    CONFIG,
    TRAINER_STATE,
    add_scheduler,
    read_scheduler,
    read_side_files,
    recorded_tp,
    tp_keys,
    with_degrees,
)
from ..common.source import Source
from . import expert_groups, expert_ranks, file_names
from .file_names import LORA_WEIGHTS, SAFE_WEIGHTS, WEIGHTS, Place
from .rank_files import RankFiles
from .safe_weights import as_pickles_have_them

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def recognises(source: Source) -> bool:
    found = [parsed for name in source.top_names if (parsed := file_names.parse(name))]
    found = [parsed for parsed in found if parsed != (SAFE_WEIGHTS, {})]  # Any layout has that.
    if source.lone_file or not found or f"{WEIGHTS}.pdopt" in source.top_names:
        return False
    return TRAINER_STATE in source.top_names or any(stem != WEIGHTS or axes for stem, axes in found)


def awaited(source: Source, wants_optimizer: bool) -> str:
    stems = [parsed[0] for name in source.top_names if (parsed := file_names.parse(name))]
    return trainer_files.awaited(source, wants_optimizer, stems.count(file_names.OPTIMIZER))


def read(source: Source) -> tuple[Model, Job]:
    files = RankFiles(source)
    degrees, (model, job) = files.degrees, _recorded(files, source)
    reader = RankReader(source, degrees.sharding)

    if files.has_groups:
        held = expert_groups.read_groups(files, reader, model, job)
    else:
        by_rank = (_stages(files, reader, moe, model, job) for moe in range(degrees.ep))
        held = list(map(list, zip(*by_rank)))
    model, job = reader.finish(replace(model, has_key_order=files.stem != SAFE_WEIGHTS), job)
    model = add_scheduler(model, read_scheduler(source), source)
    if files.has_groups:
        job = replace(job, experts=recorded("global"))
        stages = list(map(expert_groups.joined, held))
    else:
        numbers = expert_ranks.numbering_of(held, model.has_optimizer, source.hints.src_experts)
        job = replace(job, experts=numbers)
        stages = [expert_ranks.joined(ranks, numbers.value, source) for ranks in held]
    stages = [[_with_weight(parameter, source) for parameter in stage] for stage in stages]
    source.problems.raise_any()
    model, job = settle(model, job, stages, source.hints, source.duplicates)
    is_named_by_targets = not libraries()[job.library.value].wraps_in_model_order
    lacks_settings = isinstance(model, Adapter) and not model.settings
    if lacks_settings and model.has_optimizer and is_named_by_targets:
        source.read(LORA_CONFIG, read_json)  # Reports it missing: the tensor names follow it.
    _check_config(model, job, source)
    return model, job


def _stages(
    files: RankFiles, reader: RankReader, moe: int, model: Model, job: Job
) -> list[list[Parameter]]:
    """What one expert rank holds of each stage."""
    source, (pp, mp) = files.source, (files.degrees.pp, files.degrees.mp)
    grids = [[files.ranks(Place(tp, stage, 0, moe)) for tp in range(mp)] for stage in range(pp)]
    if files.stem == SAFE_WEIGHTS:
        grids = as_pickles_have_them(grids, model, job, source)
    if mp > 1 and "tp" not in files.weight_axes:
        grids = [_unmerged_lora(model, job, grid, source) for grid in grids]
    return [reader.stage(grid, experts_only=moe > 0) for grid in grids]


def _recorded(files: RankFiles, source: Source) -> tuple[Model, Job]:
    axes = files.weight_axes
    trainer = TrainerFiles(is_sharded_model="shard" in axes, has_moe_suffix="moe" in axes)
    model, job = read_side_files(source, trainer, has_adapter_files=files.stem == LORA_WEIGHTS)
    if files.degrees.mp > 1 and "tp" not in axes and files.stem != LORA_WEIGHTS:
        raise InputError(f"{source}: the optimizer is split over tp, but the weights are not")
    job = replace(job, files=replace(job.files, has_adapter_files=isinstance(model, Adapter)))
    job = replace(with_degrees(job, files.degrees), runs_trainer=True)
    if files.hides_tp and not source.hints.src_mp:
        text = (
            f"the LoRA was saved at tp={files.degrees.mp}, which decides the order in its fused "
            "tensors"
        )
        job = job.replace_parallelism(
            mp=assumed(files.degrees.mp, text, "If it was saved at another, pass --src_mp.")
        )
    return model, job


def _with_weight(parameter: Parameter, source: Source) -> Parameter:
    """save_sharded_model leaves out the bfloat16 weights that have a master weight."""
    weight = parameter.main_tensor
    if weight.pieces or not weight.size:
        return parameter
    if MASTER not in parameter.state:
        source.add_mismatch(f"{source}: no file holds {parameter.key}, nor its master weight")
        return parameter
    narrowed = tuple(master.cast(weight.dtype) for master in parameter.state[MASTER])
    return replace(parameter, state=parameter.state | {WEIGHT: narrowed})


def _unmerged_lora(model: Model, job: Job, grid: Grid, source: Source) -> Grid:
    """At pp = 1 a LoRA's weights are saved side by side in one file, and without their names."""
    source.problems.raise_any()
    first, degree = grid[0][0], len(grid)
    whole = [Parameter(key, "", {WEIGHT: (w.tensor,)}) for key, w in first.weights.items()]
    model, job = settle(model, job, [whole], source.hints, [])
    family = family_of(model, job)
    if family is None:
        raise InputError(
            f"{source}: only a family can tell how this LoRA is split\n{NAME_THE_FAMILY}"
        )
    slots = source.read_if_present(first.optimizer or "", read_state_dict) or {}
    is_sequence = any("sequence_parallel" in key for key in slots)
    model = named_by_family(model, job, family, is_sequence)
    splits = Splits(model, family)
    weights: list[dict[str, Named]] = [{} for _ in grid]
    for key, parameter in model.parameters():
        split, tensor = splits.find(key, parameter), parameter.main_tensor
        axis = split.axis if split else None
        if axis is not None and tensor.shape[axis] % degree:
            raise InputError(f"{first.path}: {key} is {tensor}, which is not {degree} equal parts")
        parts = [tensor] * degree if axis is None else tensor.split(axis, degree)
        for of_rank, part in zip(weights, parts):
            of_rank[key] = Named(parameter.name, part)
    return [[SavedRank(r.path, own, r.optimizer) for r in row] for row, own in zip(grid, weights)]


def _check_config(model: Model, job: Job, source: Source) -> None:
    """The names of the files cannot show that the last rank's are missing. The config can."""
    config, degrees, place = model.config or {}, job.degrees, source.locate(CONFIG)
    tp, layers = recorded_tp(config), whole_number(config, "num_hidden_layers")
    if not source.hints.config and tp > degrees.mp:
        tp_key = next(key for key in tp_keys() if config.get(key) == tp)
        source.problems.add(f"{place}: {tp_key} is {tp}, but there are files for {degrees.mp}")
    if degrees.pp > 1 and layers and layers > len(job.pipeline.blocks.value) > 0:
        block_count = len(job.pipeline.blocks.value)
        source.problems.add(
            f"{place}: the model has {layers} layers, but the files hold {block_count}: "
            f"those of pp{degrees.pp:02d} seem to be missing"
        )
    elif degrees.pp > 1 and _lacks_final_layers(model, job):
        source.problems.add(
            f"{source}: the files hold nothing that comes after the blocks: "
            f"those of pp{degrees.pp:02d} seem to be missing"
        )
    has_moe_suffix = job.get_layout_files(TrainerFiles).has_moe_suffix
    if (has_moe_suffix or degrees.ep > 1) and not isinstance(model, Adapter):
        _check_expert_count(model, degrees.ep, source)
    source.problems.raise_any()


def _lacks_final_layers(model: Model, job: Job) -> bool:
    """The last stage may hold no block, and then the count of blocks does not show its loss."""
    if isinstance(model, Adapter) or model.has_pipeline_keys or model.family.doubt:
        return False
    last_block = max(job.pipeline.blocks.value, default=job.pipeline.entry_count.value)
    has_final_entries = job.pipeline.entry_count.value > last_block + 1
    return has_final_entries and all(layer.index <= last_block for layer in model.layers)


def _check_expert_count(model: Model, ep: int, source: Source) -> None:
    held = max(expert_counts(key for key, _ in model.parameters()).values(), default=0)
    for key in _EXPERT_COUNTS:
        if isinstance(count := (model.config or {}).get(key), int) and count > held > 0:
            source.problems.add(
                f"{source.locate(CONFIG)}: {key} is {count}, but the files hold {held}: "
                f"those of expert rank {ep} seem to be missing"
            )
