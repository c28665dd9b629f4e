"""Reads the rank folders."""

from __future__ import annotations

from itertools import product
from typing import Any

from msgspec.structs import replace

from ...conventions.keys import WRAPPER
from ...errors import InputError, Mismatch, some
from ...evidence import settle
from ...evidence.blocks import own_entries
from ...formats.paddle_file import read_state_dict, read_tensors
from ...formats.pickle_objects import Scalar
from ...model.facts import OR_MODEL
from ...model.files import FleetFiles
from ...model.job import Degrees, Job
from ...model.model import Model, Parameter
from ..common.rank_reader import RankReader, SavedRank
from ..common.side_files import read_side_files, with_degrees
from ..common.source import Source
from .folders import FOLDER, META, OPTIMIZER, WEIGHTS, rank_folder, wrapping


def _read_degrees(source: Source) -> tuple[Degrees, bool]:
    found = {
        tuple(map(int, m.groups())) for name in source.top_names if (m := FOLDER.fullmatch(name))
    }
    if not found:
        if FOLDER.fullmatch(source.roots[0].name):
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


def read(source: Source) -> tuple[Model, Job]:
    degrees, is_flat = _read_degrees(source)
    source.check_degree_flags(degrees)
    model, job = read_side_files(source, FleetFiles(has_rank_folders=not is_flat))
    folders = {
        rank: rank_folder(*rank, is_flat)
        for rank in product(range(degrees.mp), range(degrees.sharding), range(degrees.pp))
        if is_flat or rank_folder(*rank)[:-1] in source.top_names
    }
    has_optimizer = any(folder + OPTIMIZER in source.files for folder in folders.values())
    reader = RankReader(source, degrees.sharding)

    def read_rank(folder: str | None) -> SavedRank:
        if folder is None:
            return SavedRank(source.roots[0], {}, None, is_sound=False)
        weights = source.read(folder + WEIGHTS, read_tensors, tensors=True)
        optimizer = folder + OPTIMIZER if has_optimizer else None
        return SavedRank(
            source.locate(folder + WEIGHTS), weights or {}, optimizer, weights is not None
        )

    def read_stage(stage: int) -> list[Parameter]:
        rows = ([(mp, n, stage) for n in range(degrees.sharding)] for mp in range(degrees.mp))
        return reader.stage([[read_rank(folders.get(rank)) for rank in row] for row in rows])

    stages = [read_stage(stage) for stage in range(degrees.pp)]
    step, epoch = _read_progress(source, list(folders.values()))
    model, job = reader.finish(replace(model, step=step, epoch=epoch), with_degrees(job, degrees))
    stages, prefix = _unwrapped(stages)
    model, job = settle(model, job, stages, source.hints, source.duplicates)
    _refuse_lost_last_stage(model, job, source)
    files = replace(job.get_layout_files(FleetFiles), key_prefixes={wrapping(model, job): prefix})
    return model, replace(job, files=files)


def _unwrapped(stages: list[list[Parameter]]) -> tuple[list[list[Parameter]], str]:
    if not all(p.key.startswith(WRAPPER) for stage in stages for p in stage):
        return stages, ""
    return [[replace(p, key=p.key.removeprefix(WRAPPER)) for p in own] for own in stages], WRAPPER


def _refuse_lost_last_stage(model: Model, job: Job, source: Source) -> None:
    pp = job.pp.value
    sharing = {e.stage for e in model.layers if e.shared_name}
    if pp == 1 or sharing != {0} or source.hints.src_pp is not None or source.has_live_model:
        return
    own = own_entries(model)
    # Two entries without keys leave room for both uses on the first stage.
    second_stage = next((layer.index for layer in own if layer.stage), 0)
    has_room = second_stage - sum(layer.stage == 0 for layer in own) >= 2
    if not has_room or own[-1].index in job.pipeline.blocks.value:
        raise Mismatch(
            f"{source}: the first stage has a shared layer that no other has: "
            f"the rank folder {rank_folder(0, 0, pp)[:-1]} seems to be missing\n"
            f"If the job had {pp} stages, pass --src_pp {pp}. {OR_MODEL}"
        )


def _read_progress(source: Source, folders: list[str]) -> tuple[int | None, int | None]:
    if not any(folder + META in source.files for folder in folders):
        return None, None
    first: tuple[str, dict[str, Any]] | None = None
    for name in (folder + META for folder in folders):
        if name not in source.files:
            source.problems.add(f"{source.locate(name)}: the file is missing")
        elif (meta := source.read_if_present(name, read_state_dict)) is not None:
            progress = {key: _plain(meta.get(key)) for key in ("step", "epoch")}
            first = first or (name, progress)
            if progress != first[1]:
                source.add_mismatch(
                    f"{source.locate(name)} is of {progress}, {first[0]} of {first[1]}"
                )
    return (first[1]["step"], first[1]["epoch"]) if first else (None, None)


def _plain(number: Any) -> int | None:
    number = number.value if isinstance(number, Scalar) else number
    return number if isinstance(number, int) and abs(number) < 1 << 62 else None
