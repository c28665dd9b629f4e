"""This module finds the files of a Trainer's ranks, and reads the weights of each rank.

The names, such as `model_state.tp00_pp01.pdparams`, show the job's degrees, and so which files
there must be. An axis is a word in such a name: `tp`, `pp`, `shard`, `moe` or `moe_sharding`. Each
rank has an optimizer file, but ranks that hold the same weights usually save them once. So the
names of the weights' files may have fewer axes than those of the optimizer's.

Both `moe` and `moe_sharding` number the expert-parallel (ep) ranks. A name has `moe` if the experts
are divided among data-parallel ranks, so that ep multiplies the world size. It has `moe_sharding`
if they are divided among the tp and sharding ranks that the job has anyway.

A stem is the first word of a name, such as `model_state`. A tensor name is the name that Paddle
generates for a weight, such as `linear_0.w_0`. The tensor-parallel degree is `tp` in file names,
and `mp` in `Degrees`. A parsed name's `ranks` maps its axes to numbers: `{"tp": 0, "pp": 1}`.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from ...conventions.experts import count_experts_by_list
from ...conventions.patterns import parse_expert_key, replace_expert_number
from ...errors import InputError, list_some
from ...formats.any_file import read_weights
from ...formats.manifest import MANIFEST, read_manifest
from ...formats.paddle_file import NamedTensor
from ...model.job import Degrees
from ..common import trainer_files
from ..common.rank_reader import SavedRank
from ..common.side_files import TRAINER_STATE
from ..common.source import Source
from .file_names import (
    LORA_STEM,
    MODEL_META,
    OPTIMIZER_STEM,
    SAFETENSORS_STEM,
    WEIGHTS_STEM,
    RankPosition,
    make_file_name,
    make_meta_key,
    parse_file_names,
)
from .model_meta import ModelMeta, read_model_meta

_MOST_RANKS_PER_FILE = 8
"""File names that imply more ranks than this per existing file are refused at once."""


def is_trainer_checkpoint(source: Source) -> bool:
    """Returns whether the source has a Trainer's per-rank files."""
    # A Trainer saves a folder, and model_state.pdopt is the fleet layout's optimizer file.
    if source.lone_file or f"{WEIGHTS_STEM}.pdopt" in source.top_names:
        return False
    for file in parse_file_names(source.top_names):
        if file.ranks or file.stem in (LORA_STEM, OPTIMIZER_STEM):
            return True
        # Other layouts have a plain model_state.pdparams or model.safetensors too.
        if file.stem == WEIGHTS_STEM and TRAINER_STATE in source.top_names:
            return True
    return False


def find_awaited_file(source: Source, wants_optimizer: bool) -> str:
    """Returns a file that a finished save has and this one lacks, or "" if there is none."""
    stems = [file.stem for file in parse_file_names(source.top_names)]
    signal_count = stems.count(OPTIMIZER_STEM)  # Each gets a `saved_signal_*` marker file.
    return trainer_files.find_awaited_file(source, wants_optimizer, expected_signals=signal_count)


class RankFiles:
    """These are the files of all ranks of one checkpoint, with what their names show."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._weights_by_file: dict[str, dict[str, NamedTensor] | None] = {}
        self._axes_by_stem = _find_axes_by_stem(source)
        self.weights_stem = _choose_weights_stem(self._axes_by_stem, source)
        self.weight_axes = self._axes_by_stem[self.weights_stem]
        self.has_optimizer = OPTIMIZER_STEM in self._axes_by_stem
        self.degrees = _infer_degrees(source)

        is_one_lora_file = self.weights_stem == LORA_STEM and not self.weight_axes
        self.is_tp_hidden = is_one_lora_file and not self.has_optimizer
        """This is set when no file name shows the tp degree.

        A LoRA's one file holds the parts of all tp ranks, so only optimizer files could show it.
        """
        if self.is_tp_hidden:
            self.degrees = Degrees(mp=_find_hidden_tp(source))

        self._meta = ModelMeta()
        if MODEL_META in source.files:
            self._meta = source.read(MODEL_META, read_model_meta) or ModelMeta()
        self.has_expert_groups = "moe_sharding" in self.weight_axes
        """This is set when expert parallelism runs over the tp and sharding ranks."""
        recorded_ep = self._meta.parallel_config.get("ep_degree")
        # Only a job with expert groups records an ep above 1. It cannot exceed the world size.
        if isinstance(recorded_ep, int) and 1 < recorded_ep <= self.degrees.world_size:
            self.has_expert_groups = True
            # The names may show fewer expert ranks. If they show more, the check below says so.
            self.degrees = replace(self.degrees, ep=max(recorded_ep, self.degrees.ep))
        self._check_recorded_degrees()

    def read_sharding_ranks(self, position: RankPosition) -> list[SavedRank]:
        """Returns the ranks that differ from a position only in `shard`, which share weights."""
        positions = [position._replace(shard=shard) for shard in range(self.degrees.sharding)]
        first_rank = self.read_rank(position, positions)
        return [
            dataclasses.replace(first_rank, optimizer=self._name_optimizer_file(other))
            for other in positions
        ]

    def read_rank(self, position: RankPosition, holders: Iterable[RankPosition]) -> SavedRank:
        """Returns a rank with its weights, merged from the files of the ranks in `holders`.

        The result's `is_readable` is False if one of those files is missing or unreadable.
        """
        names = [make_file_name(self.weights_stem, holder, self.weight_axes) for holder in holders]
        weights = self._list_declared_weights(position)
        is_readable = True
        for name in dict.fromkeys(names):  # Holders may share a file, which is merged only once.
            saved_weights = self._read_weights_file(name)
            if saved_weights is None:
                is_readable = False
                continue
            for key, weight in saved_weights.items():
                if key in weights and not weight.name:  # A safetensors file has no tensor names.
                    weight = NamedTensor(weights[key].name, weight.tensor)
                weights[key] = weight
        path = self.source.locate(names[0])
        return SavedRank(path, weights, self._name_optimizer_file(position), is_readable)

    def _read_weights_file(self, name: str) -> dict[str, NamedTensor] | None:
        """Indexes a file once. Returns None if it is missing or bad, which has been reported."""
        if name not in self._weights_by_file:
            self._weights_by_file[name] = self.source.read(name, read_weights, tensors=True)
        return self._weights_by_file[name]

    def _name_optimizer_file(self, position: RankPosition) -> str | None:
        if not self.has_optimizer:
            return None
        return make_file_name(OPTIMIZER_STEM, position, self._axes_by_stem[OPTIMIZER_STEM])

    def _list_declared_weights(self, position: RankPosition) -> dict[str, NamedTensor]:
        """Returns the weights that model_meta.json declares for a rank, without their data.

        These are needed only where the weights are spread over the sharding ranks. No one weights
        file then shows the order of all keys. A weight may also be in no file, because the Trainer
        makes it again from its master weight.
        """
        stage_meta = self._meta.sharding_metas.get(make_meta_key(position, self.has_expert_groups))
        if stage_meta is None or "shard" not in self.weight_axes:
            return {}
        declared_weights = stage_meta.declare_weights()
        # The counts are keyed by the prefix of each list of experts, such as one MoE layer's.
        experts_per_rank = count_experts_by_list(declared_weights)
        weights = {}
        for key, weight in declared_weights.items():
            expert = parse_expert_key(key)
            if expert:
                # model_meta.json lists the first moe rank's experts, so add this rank's offset.
                list_prefix, number = expert
                offset = position.moe * experts_per_rank[list_prefix]
                key = replace_expert_number(key, number + offset)
            weights[key] = weight
        return weights

    def _check_recorded_degrees(self) -> None:
        """Reports each degree in model_meta.json that differs from what the names show."""
        for name, degree in self.degrees.as_dict().items():
            recorded_degree = self._meta.parallel_config.get(f"{name}_degree")
            if recorded_degree not in (None, degree):
                self.source.problems.add(
                    f"{self.source.locate(MODEL_META)}: {name} is {recorded_degree}, "
                    f"but there are files for {degree}"
                )


def _find_axes_by_stem(source: Source) -> dict[str, frozenset[str]]:
    """Returns the axes in the file names of each stem, and refuses a stem whose names disagree."""
    examples_by_stem: dict[str, dict[frozenset[str], str]] = defaultdict(dict)
    for file in parse_file_names(source.top_names):
        examples_by_stem[file.stem][frozenset(file.ranks)] = file.name
    axes_by_stem = {}
    for stem, examples_by_axes in examples_by_stem.items():
        if len(examples_by_axes) > 1:
            examples = list_some(examples_by_axes.values())
            raise InputError(f"{source}: {examples} are of different layouts")
        [axes] = examples_by_axes
        axes_by_stem[stem] = axes
    return axes_by_stem


def _choose_weights_stem(stems: Collection[str], source: Source) -> str:
    """Returns the stem of the files that the weights are read from. A LoRA's come first."""
    for stem in (LORA_STEM, WEIGHTS_STEM, SAFETENSORS_STEM):
        if stem in stems:
            return stem
    raise InputError(f"{source}: there are optimizer files, but no {WEIGHTS_STEM}*.pdparams")


def _find_hidden_tp(source: Source) -> int:
    """Returns --src_mp, or else the tp in an earlier conversion's manifest, or else 1."""
    if source.hints.src_mp:
        return source.hints.src_mp
    manifest = source.read_if_present(MANIFEST, read_manifest)
    if manifest:
        return manifest.degrees.get("mp") or 1
    return 1


def _infer_degrees(source: Source) -> Degrees:
    """Returns the smallest degrees that account for the names of the files."""
    sizes = dict.fromkeys(RankPosition._fields, 1)
    for file in parse_file_names(source.top_names):
        for axis, rank in file.ranks.items():
            # A Trainer leaves an axis of degree 1 out of the names, unless that axis is moe.
            least_size = 1 if axis == "moe" else 2
            sizes[axis] = max(sizes[axis], rank + 1, least_size)
    ep = max(sizes["moe"], sizes["moe_sharding"])
    degrees = Degrees(pp=sizes["pp"], mp=sizes["tp"], sharding=sizes["shard"], ep=ep)

    rank_count = sizes["tp"] * sizes["pp"] * sizes["shard"] * sizes["moe"]
    if max(rank_count, ep) > _MOST_RANKS_PER_FILE * len(source.top_names):
        raise InputError(f"{source}: the file names show {degrees}, but most are missing")
    return degrees
