"""Reads the Trainer's per-rank files."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

from msgspec.structs import replace

from ...errors import InputError, some
from ...formats.paddle_file import Named, read_state_dict, read_tensors
from ...model.checkpoint import MASTER, WEIGHT, Checkpoint, Degrees, Parameter
from ...model.notes import Guess
from ...options import ExpertNumbers
from ...rules import experts
from ...rules.family import family_of
from ...rules.family_names import Builder, named_by_family
from ...rules.patterns import expert_of, with_expert
from ...rules.splitting import Splits
from ...rules.stages import arrange
from ..rank_reader import Rank, RankReader
from ..side_files import TRAINER_STATE, read_base, with_scheduler
from ..source import Source
from . import file_names
from .file_names import LORA_WEIGHTS, MODEL_META, OPTIMIZER, WEIGHTS, Place
from .model_meta import read_model_meta


def recognises(source: Source) -> bool:
    found = [parsed for name in source.names if (parsed := file_names.parse(name))]
    if source.lone_file or not found or f"{WEIGHTS}.pdopt" in source.names:
        return False
    return TRAINER_STATE in source.names or any(stem != WEIGHTS or axes for stem, axes in found)


class _Files:
    """Which files there are, and so which there must be."""

    def __init__(self, source: Source) -> None:
        self.source = source
        axes: dict[str, dict[frozenset[str], str]] = defaultdict(dict)
        sizes = dict.fromkeys(Place._fields, 1)
        for name in source.names:
            if parsed := file_names.parse(name):
                stem, ranks = parsed
                axes[stem][frozenset(ranks)] = name
                for axis, rank in ranks.items():
                    sizes[axis] = max(sizes[axis], rank + 1, 1 if axis == "moe" else 2)
        for names in axes.values():
            if len(names) > 1:
                raise InputError(f"{source}: {some(names.values())} are of different layouts")
        self.stem = LORA_WEIGHTS if LORA_WEIGHTS in axes else WEIGHTS
        if self.stem not in axes:
            raise InputError(f"{source}: there are optimizer files, but no {WEIGHTS}*.pdparams")
        self.axes = {stem: next(iter(names)) for stem, names in axes.items()}
        self.meta = source.read(MODEL_META, read_model_meta) if MODEL_META in source.files else None
        self.degrees = Degrees(
            pp=sizes["pp"], mp=sizes["tp"], sharding=sizes["shard"], ep=sizes["moe"]
        )
        if sizes["pp"] * sizes["tp"] * sizes["shard"] * sizes["moe"] > 8 * len(source.names):
            raise InputError(f"{source}: the file names show {self.degrees}, but most are missing")
        for name, degree in self.degrees.as_dict().items():
            saved = self.meta.parallel_config.get(f"{name}_degree") if self.meta else None
            if saved not in (None, degree):
                source.problems.add(
                    f"{source.where(MODEL_META)}: {name} is {saved}, but there are files for {degree}"
                )

    def ranks(self, place: Place) -> list[Rank]:
        """The sharding ranks of one place. They have their weights in common."""
        places = [place._replace(shard=shard) for shard in range(self.degrees.sharding)]
        names = dict.fromkeys(file_names.spell(self.stem, p, self.axes[self.stem]) for p in places)
        files = [self.source.read(name, read_tensors, tensors=True) for name in names]
        weights = self._declared(place)
        for file in files:
            weights |= file or {}
        path, is_sound = self.source.where(next(iter(names))), None not in files
        return [Rank(path, weights, self.optimizer(p), is_sound) for p in places]

    def optimizer(self, place: Place) -> str | None:
        axes = self.axes.get(OPTIMIZER)
        return None if axes is None else file_names.spell(OPTIMIZER, place, axes)

    def _declared(self, place: Place) -> dict[str, Named]:
        meta = self.meta.sharding_metas.get(file_names.meta_key(place)) if self.meta else None
        if meta is None or "shard" not in self.axes[self.stem]:
            return {}
        declared = meta.declared()
        counts = experts.expert_counts(declared)

        def on_this_rank(key: str) -> str:
            expert = expert_of(key)  # The file lists only the first rank's experts.
            return with_expert(key, expert[1] + place.moe * counts[expert[0]]) if expert else key

        return {on_this_rank(key): weight for key, weight in declared.items()}


def read(source: Source) -> Checkpoint:
    files = _Files(source)
    degrees = files.degrees
    base = replace(read_base(source, "trainer"), degrees=degrees)
    dialect = {
        "sharded_model": "shard" in files.axes[files.stem],
        "moe": "moe" in files.axes[files.stem],
    }
    base = replace(base, dialect=base.dialect | {word: "yes" for word, on in dialect.items() if on})
    reader = RankReader(source, degrees.sharding)
    is_merged = degrees.mp > 1 and "tp" not in files.axes[files.stem]
    if is_merged and files.stem != LORA_WEIGHTS:
        raise InputError(
            f"{source}: the optimizer files are split over tp, but the weights are not"
        )
    by_expert_rank: list[list[list[Parameter]]] = []
    for stage in range(degrees.pp):
        by_expert_rank.append(parts := [])
        for moe in range(degrees.ep):
            grid = [files.ranks(Place(tp, stage, 0, moe)) for tp in range(degrees.mp)]
            grid = _unmerged_lora(base, grid, source) if is_merged else grid
            parts.append([_filled(p, source) for p in reader.stage(grid, experts_only=moe > 0)])
    base = with_scheduler(reader.finish(base), source)
    source.problems.raise_any()
    numbering, guess = _expert_numbers(base, by_expert_rank, source)
    stages = [_all_experts(parts, numbering, source) for parts in by_expert_rank]
    base = replace(
        base, experts=numbering, guesses=base.guesses | ({"experts": guess} if guess else {})
    )
    if base.lora is not None:  # Frozen weights count for the owners, and are not in the files.
        base = replace(base, misplaced="")
    checkpoint = arrange(base, stages, source.hints, source.twins)
    _check_config(checkpoint, source)
    return checkpoint


def _filled(parameter: Parameter, source: Source) -> Parameter:
    """save_sharded_model leaves out the bfloat16 weights that have a master weight."""
    weight = parameter.first
    if weight.pieces or not weight.size:
        return parameter
    if MASTER not in parameter.state:
        source.mismatch(f"{source}: no file holds {parameter.key}, nor its master weight")
        return parameter
    narrowed = tuple(master.cast(weight.dtype) for master in parameter.state[MASTER])
    return replace(parameter, state=parameter.state | {WEIGHT: narrowed})


def _unmerged_lora(base: Checkpoint, grid: list[list[Rank]], source: Source) -> list[list[Rank]]:
    """At pp = 1 a LoRA's weights are saved side by side in one file, and without their names."""
    source.problems.raise_any()
    whole = [Parameter(key, "", {WEIGHT: (w.tensor,)}) for key, w in grid[0][0].weights.items()]
    checkpoint = arrange(base, [whole], source.hints, [])
    family = family_of(checkpoint)
    if family is None:
        raise InputError(f"{source}: only a family can tell how this LoRA is split\nPass --family.")
    keys = source.look(grid[0][0].optimizer or "", read_state_dict) or {}
    builder = Builder(True, any("sequence_parallel" in key for key in keys))
    checkpoint = named_by_family(checkpoint, family, builder)
    splits, weights = Splits(checkpoint, family), [dict[str, Named]() for _ in grid]
    for key, parameter in checkpoint.parameters():
        split, tensor = splits.find(key, parameter), parameter.first
        is_split = split is not None and split.axis is not None
        parts = (
            tensor.split(split.axis or 0, len(grid)) if split and is_split else [tensor] * len(grid)
        )
        for of_rank, part in zip(weights, parts):
            of_rank[key] = Named(parameter.name, part)
    return [[Rank(r.path, own, r.optimizer) for r in row] for row, own in zip(grid, weights)]


def _expert_numbers(
    base: Checkpoint, stages: list[list[list[Parameter]]], source: Source
) -> tuple[ExpertNumbers, Guess | None]:
    told = source.hints.src_experts
    if base.degrees.ep == 1:
        return told or "global", None
    if any([p.key for p in ranks[0]] != [p.key for p in ranks[1]] for ranks in stages):
        found: ExpertNumbers = "global"
    elif base.has_optimizer:
        has_state = any(p.is_trained for ranks in stages for p in ranks[1])
        found = "local" if has_state else "replicated"
    elif told in ("local", "replicated"):
        found = told
    else:
        text = (
            "the ranks have the same expert numbers: they may hold copies or experts of their own"
        )
        return "local", Guess(text, "--src_experts local or replicated", True)
    if told not in (None, found):
        raise InputError(f"--src_experts is {told}, but in the files they are {found}")
    return found, None


def _all_experts(
    ranks: list[list[Parameter]], numbering: ExpertNumbers, source: Source
) -> list[Parameter]:
    common = {p.key: p for p in ranks[0] if numbering == "replicated" or not expert_of(p.key)}
    for moe, parameters in enumerate(ranks[1:], 1):
        for parameter in parameters:
            first = common.get(parameter.key)
            if first is None and not expert_of(parameter.key):
                raise InputError(f"{source}: moe{moe:02d} has {parameter.key}, and moe00 has not")
            if first is not None and parameter.is_trained:
                raise InputError(
                    f"{source}: moe{moe:02d} trains its own {parameter.key}, which is under no "
                    "`experts.<number>`, so it cannot be told which experts that holds"
                )
            for used, other in zip(first.state[WEIGHT], parameter.state[WEIGHT]) if first else ():
                source.twin(f"{parameter.key} on moe{moe:02d}", used, other)
    if len(ranks) == 1 or numbering == "replicated":
        return ranks[0]
    return experts.all_experts(ranks, numbering == "local")


def _check_config(checkpoint: Checkpoint, source: Source) -> None:
    """The names of the files cannot show that the last rank's are missing. The config can."""
    config, degrees = checkpoint.config or {}, checkpoint.degrees
    place: Path = source.where("config.json")
    tp, layers = config.get("tensor_parallel_degree"), config.get("num_hidden_layers")
    if not source.hints.config and isinstance(tp, int) and tp > degrees.mp:
        source.problems.add(
            f"{place}: tensor_parallel_degree is {tp}, but there are files for {degrees.mp}"
        )
    if degrees.pp > 1 and isinstance(layers, int) and layers > len(checkpoint.blocks) > 0:
        source.problems.add(
            f"{place}: the model has {layers} layers, but the files hold {len(checkpoint.blocks)}: "
            f"those of pp{degrees.pp:02d} seem to be missing"
        )
    source.problems.raise_any()
