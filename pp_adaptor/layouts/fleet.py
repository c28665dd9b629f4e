"""The fleet layout: a folder mp_XX_sharding_XX_pp_XX for each rank."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ..conventions import cuts
from ..errors import InputError, Mismatch, some
from ..formats.output import OutputFile
from ..formats.paddle_file import read_state_dict, read_tensors, unnamed
from ..formats.pickle_objects import Scalar
from ..formats.pickle_writer import lay_out
from ..model.checkpoint import Checkpoint, Degrees, Parameter
from ..model.tensor import InFile, Tensor
from ..rules.blocks import cuts_by_layer
from ..rules.stages import arrange, stage_keys
from .layout import Layout, Writing
from .rank_reader import Rank, RankReader
from .rank_writer import KEEP_BATCH, StageWriter, degrees_advice
from .side_files import SCHEDULER, config_files, read_base
from .source import Source

WEIGHTS, OPTIMIZER, META = "model.pdparams", "model_state.pdopt", "meta_state.pdopt"
WRAPPER = "_layers."
RNG, NO_RNG = "cuda_rng_state", -1
_FOLDER = re.compile(r"mp_(\d{2,4})_sharding_(\d{2,4})_pp_(\d{2,4})", re.ASCII)


def rank_folder(mp: int, sharding: int, pp: int, is_flat: bool = False) -> str:
    return "" if is_flat else f"mp_{mp:02d}_sharding_{sharding:02d}_pp_{pp:02d}/"


def _recognises(source: Source) -> bool:
    is_flat = WEIGHTS in source.names and (OPTIMIZER in source.names or META in source.names)
    return is_flat or any(map(_FOLDER.fullmatch, source.names))


def _awaited(source: Source, wants_optimizer: bool) -> str:
    """Each rank writes its meta state last."""
    if not wants_optimizer and not any(name.endswith(".pdopt") for name in source.files):
        return ""
    folders = [f"{name}/" for name in source.names if _FOLDER.fullmatch(name)] or [""]
    listed = source.files.keys() | source.not_files.keys()
    return next((folder + META for folder in folders if folder + META not in listed), "")


def _read_degrees(source: Source) -> tuple[Degrees, bool]:
    found = {tuple(map(int, m.groups())) for name in source.names if (m := _FOLDER.fullmatch(name))}
    if not found:
        if _FOLDER.fullmatch(source.roots[0].name):
            raise InputError(f"{source}: this is one rank's folder\nPass the folder above it.")
        return Degrees(), True
    mp, sharding, pp = (max(numbers) + 1 for numbers in zip(*found))
    if absent := mp * sharding * pp - len(found):
        ranks = (
            rank for rank in product(range(mp), range(sharding), range(pp)) if rank not in found
        )
        names = [rank_folder(*rank)[:-1] for rank, _ in zip(ranks, range(4))]
        more = f" and {absent - len(names)} more" * (absent > len(names))
        source.problems.add(
            f"{source}: of mp={mp} × sharding={sharding} × pp={pp} rank folders, "
            f"{some(names)}{more} {'is' if absent == 1 else 'are'} missing\n"
            "If each node saved to its own disk, give --src_path once for each."
        )
    if absent > len(found):
        source.problems.raise_any()
    return Degrees(pp=pp, mp=mp, sharding=sharding), False


def _read(source: Source) -> Checkpoint:
    degrees, is_flat = _read_degrees(source)
    source.check_flags(degrees)
    base = replace(read_base(source, "fleet"), degrees=degrees)
    folders = {
        rank: rank_folder(*rank, is_flat)
        for rank in product(range(degrees.mp), range(degrees.sharding), range(degrees.pp))
        if is_flat or rank_folder(*rank)[:-1] in source.names
    }
    has_optimizer = any(folder + OPTIMIZER in source.files for folder in folders.values())
    reader = RankReader(source, degrees.sharding)

    def read_rank(folder: str | None) -> Rank:
        if folder is None:
            return Rank(source.roots[0], {}, None, is_sound=False)
        weights = source.read(folder + WEIGHTS, read_tensors, tensors=True)
        optimizer = folder + OPTIMIZER if has_optimizer else None
        return Rank(source.where(folder + WEIGHTS), weights or {}, optimizer, weights is not None)

    def read_stage(stage: int) -> list[Parameter]:
        rows = ([(mp, n, stage) for n in range(degrees.sharding)] for mp in range(degrees.mp))
        return reader.stage([[read_rank(folders.get(rank)) for rank in row] for row in rows])

    stages = [read_stage(stage) for stage in range(degrees.pp)]
    step, epoch = _read_progress(source, list(folders.values()))
    base = reader.finish(replace(base, step=step, epoch=epoch))
    is_wrapped = all(p.key.startswith(WRAPPER) for stage in stages for p in stage)
    if is_wrapped:
        stages = [[replace(p, key=p.key.removeprefix(WRAPPER)) for p in stage] for stage in stages]
    checkpoint = arrange(base, stages, source.hints, source.twins)
    _refuse_lost_last_stage(checkpoint, source)
    dialect = {"folders": "no" if is_flat else "yes", _wrapping(checkpoint): WRAPPER * is_wrapped}
    return replace(checkpoint, dialect=checkpoint.dialect | dialect)


def _refuse_lost_last_stage(checkpoint: Checkpoint, source: Source) -> None:
    pp, sharing = checkpoint.degrees.pp, {e.stage for e in checkpoint.layers if e.shared}
    if pp > 1 and sharing == {0} and source.hints.src_pp is None:
        raise Mismatch(
            f"{source}: the first stage has a shared layer that no other has: "
            f"the rank folder {rank_folder(0, 0, pp)[:-1]} seems to be missing\n"
            f"If the job had {pp} stages, pass --src_pp {pp}."
        )


def _read_progress(source: Source, folders: list[str]) -> tuple[int | None, int | None]:
    if not any(folder + META in source.files for folder in folders):
        return None, None
    first: tuple[str, dict[str, Any]] | None = None
    for name in (folder + META for folder in folders):
        if name not in source.files:
            source.problems.add(f"{source.where(name)}: the file is missing")
        elif (meta := source.look(name, read_state_dict)) is not None:
            progress = {key: _plain(meta.get(key)) for key in ("step", "epoch")}
            first = first or (name, progress)
            if progress != first[1]:
                source.mismatch(f"{source.where(name)} is of {progress}, {first[0]} of {first[1]}")
    return (first[1]["step"], first[1]["epoch"]) if first else (None, None)


def _plain(number: Any) -> int | None:
    number = number.value if isinstance(number, Scalar) else number
    return number if isinstance(number, int) and abs(number) < 1 << 62 else None


def _wrapping(checkpoint: Checkpoint) -> str:
    """What decides whether a job's keys stand behind `_layers.`. Like jobs do alike."""
    degrees = checkpoint.degrees
    is_stage1 = degrees.sharding > 1 and checkpoint.sharding.kind in ("v1", "v2")
    if degrees.pp > 1 or degrees.mp > 1 or is_stage1:
        return "wrapped by fleet"
    return "lone pipeline" if checkpoint.indexed else "lone model"


def _wrapper(target: Checkpoint) -> str:
    wrapping = _wrapping(target)
    return target.dialect.get(wrapping, "" if wrapping == "lone model" else WRAPPER)


def _write(target: Checkpoint, writing: Writing) -> Iterator[OutputFile]:
    degrees, wrapper = target.degrees, _wrapper(target)
    is_flat = writing.options.no_rank_folder
    if is_flat and (degrees.pp, degrees.mp, degrees.sharding) != (1, 1, 1):
        raise InputError(f"--no_rank_folder is for a job of one process, not for {degrees}")
    if target.sharding.kind == "stage2" and degrees.sharding > 1 and degrees.pp > 1:
        raise InputError("a stage 2 job has no pipeline\nPass --dst_pp 1, or another kind.")
    carried: set[str] = set()
    for stage in range(degrees.pp):
        writer = StageWriter(target, [(wrapper + key, p) for key, p in stage_keys(target, stage)])
        for mp, sharding in product(range(degrees.mp), range(degrees.sharding)):
            folder = rank_folder(mp, sharding, stage, is_flat)
            yield writer.weights(folder + WEIGHTS, mp, sharding)
            if target.has_optimizer:
                yield writer.optimizer(folder + OPTIMIZER, mp, sharding)
            inherited = _inherited(writing, degrees, mp, sharding, stage)
            carried.update(inherited.values())
            for name, own in inherited.items():
                if name == META and writing.options.reset_rng:
                    yield OutputFile(folder + name, _without_rng(writing.own_files[own]))
                else:
                    yield writing.copy(own, folder + name)
            if writing.source.layout != "fleet":
                meta = {"epoch": target.epoch or 0, "step": target.step or 0, RNG: NO_RNG}
                yield OutputFile(folder + META, lay_out(meta))
    unconverted = {name.partition("/")[2] for name in carried if not name.endswith(META)}
    if unconverted and degrees != writing.source.degrees:
        writing.notes.notice(
            f"each rank has its own {some(sorted(unconverted))}, which cannot be converted: "
            "a new rank gets the copy of the nearest old one"
        )
    for name in list(writing.own_files):
        if name in carried or name.endswith(META):
            del writing.own_files[name]
    if "config" in writing.source.dialect or target.config is None:
        yield from config_files(target, tp=degrees.mp)


def _inherited(
    writing: Writing, target: Degrees, mp: int, sharding: int, stage: int
) -> dict[str, str]:
    """The side files of the source rank that is nearest to a target rank."""
    old = writing.source.degrees
    if writing.source.dialect.get("folders") == "no":
        return {META: META} if META in writing.own_files else {}
    stage = old.pp - 1 if stage == target.pp - 1 > 0 else min(stage, old.pp - 1)
    folder = rank_folder(mp % old.mp, sharding % old.sharding, stage)
    return {
        name.removeprefix(folder): name for name in writing.own_files if name.startswith(folder)
    }


def _without_rng(meta: Tensor) -> list[bytes | Tensor]:
    (store,) = (piece.store for piece in meta.pieces if isinstance(piece.store, InFile))
    return lay_out(unnamed(read_state_dict(Path(store.path))) | {RNG: NO_RNG})


def _seg_method(target: Checkpoint) -> str:
    if (by_layer := cuts_by_layer(target, target.blocks)) and by_layer == target.cuts:
        return 'seg_method="layer:<the blocks\' class>"'
    is_uniform = target.cuts == cuts.uniform(target.cuts[-1], target.degrees.pp)
    return f"seg_method={list(target.cuts[:-1])}" + ', which is "uniform"' * is_uniform


def _advise(target: Checkpoint, writing: Writing) -> list[str]:
    spelling = {"pp": "pp_degree", "vp": "virtual_pp_degree", "mp": "mp_degree"}
    lines = [degrees_advice(target, spelling | {"sharding": "sharding_degree"})]
    if target.degrees.pp > 1:
        lines.append(f"Cut the pipeline with {_seg_method(target)}.")
    if target.step is None and target.has_optimizer:
        lines.append(f"The source records no step, so {META} says 0.")
    may_be_lost = target.has_optimizer and not writing.source.optimizer_extras
    if may_be_lost and writing.source.layout in ("flex", "unified"):
        lines.append(
            f"The source has no LR scheduler. If the job has one, save its state as {SCHEDULER} "
            "in the source, and convert again."
        )
    if writing.options.reset_rng or writing.source.layout != "fleet":
        return [*lines, KEEP_BATCH, "Random state is reset: the job starts it from its seed."]
    return [
        *lines,
        KEEP_BATCH,
        "Random state is copied, not converted: dropout masks will differ from the old job's. "
        "On nodes with another number of GPUs, convert with --reset_rng.",
    ]


LAYOUT = Layout(
    name="fleet",
    recognises=_recognises,
    read=_read,
    write=_write,
    advise=_advise,
    tensor_files=rf"{_FOLDER.pattern}|({_FOLDER.pattern}/)?(model\.pdparams|model_state\.pdopt)",
    awaited=_awaited,
    own_files=rf"{_FOLDER.pattern}/.*|{re.escape(META)}|auto_infer/.*",
    degrees=("pp", "vp", "mp", "sharding"),
    sharding_kinds=("v1", "v2", "stage2"),
    keys="pipeline",
)
