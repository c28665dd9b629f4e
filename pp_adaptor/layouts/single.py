"""One file of weights, .pdparams or safetensors, and perhaps a .pdopt of the same stem."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from pathlib import PurePath

from msgspec.structs import replace

from ..conventions.keys import WRAPPER
from ..conventions.names import is_temporary
from ..errors import InputError, some
from ..evidence import settle
from ..evidence.family import of_transformers
from ..families.catalog import TRANSFORMERS, family_of, is_translatable
from ..formats.any_file import read_weights
from ..formats.file_kinds import is_companion, is_only_for_training
from ..formats.output import OutputFile
from ..formats.safetensors import is_safetensors, read_safetensors, safetensors_file
from ..model.facts import assumed, given_or, recorded
from ..model.files import SingleFiles
from ..model.job import Job
from ..model.model import Model, Parameter
from ..model.notes import Notes
from ..model.request import Request
from .common.advice import Advice
from .common.capacity import Capacity
from .common.layout import Layout, WriteContext
from .common.rank_reader import RankReader, SavedRank
from .common.rank_writer import StageWriter
from .common.side_files import config_files, read_side_files
from .common.source import Source

SUFFIXES = (".pdparams", ".safetensors")


class Single(Layout):
    name = "single"
    capacity = Capacity(SingleFiles)
    _tensor_files = r"model(_state)?\.(pdparams|pdopt|safetensors)"
    _file_options = ("dst_format",)

    def recognises_source(self, source: Source) -> bool:
        return bool(_candidates(source))

    def read_checkpoint(self, source: Source) -> tuple[Model, Job]:
        name = _weights_name(source)
        model, job = read_side_files(source, SingleFiles())
        weights, is_pickle = (
            source.read(name, read_weights, tensors=True),
            not is_safetensors(source.locate(name)),
        )
        optimizer = _optimizer_name(source, name)
        has_optimizer = optimizer in source.files and is_pickle
        rank = SavedRank(
            source.locate(name),
            weights or {},
            optimizer if has_optimizer else None,
            weights is not None,
        )
        if source.has_live_model:  # It tells a parameter without state from a lost sharding rank.
            source.hints = dataclasses.replace(source.hints, sharding=1)
        reader = RankReader(source, 1)
        parameters = reader.stage([[rank]])
        model, job = reader.finish(replace(model, has_key_order=is_pickle), job)
        if not is_pickle and read_safetensors(source.locate(name)).metadata.get("format") == "pt":
            model = replace(model, family=of_transformers(model.config))
            files = replace(job.files, is_for_weights_alone=True)
            job = replace(job, files=files, library=recorded(TRANSFORMERS))
        return settle(model, job, [_plain(parameters)], source.hints, source.duplicates)

    def plan_target_job(self, model: Model, pattern: Job, request: Request, notes: Notes) -> Job:
        job = self.capacity.rank_by_rank(model, pattern, request, notes)
        job = replace(job, key_style=given_or(request.dst_keys, assumed("model if known")))
        is_repacked = pattern.layout == self.name or not _is_pickle(request)
        if (
            pattern.library.value == TRANSFORMERS
            and is_repacked
            and not _is_imported(model, job, request)
        ):
            notes.add_notice("the tensors keep PyTorch's keys and shapes")
            job = job.replace_library(pattern.library)
        return replace(job, files=replace(job.files, is_for_weights_alone=not _is_pickle(request)))

    def lay_out_files(self, context: WriteContext) -> Iterator[OutputFile]:
        keys, name = context.list_stage_keys(0), _target_name(context.request)
        if _is_pickle(context.request):
            writer = StageWriter(context, keys)
            yield writer.weights(name, 0)
            if context.model.has_optimizer:
                yield writer.optimizer(f"{PurePath(name).stem}.pdopt", 0, 0)
        else:
            saved_by = "pt" if context.job.library.value == TRANSFORMERS else "np"
            yield safetensors_file(name, {key: p.main_tensor for key, p in keys}, saved_by)
        if not context.request.file_name:
            yield from config_files(context, tp=1, pipe=False)

    def compose_advice(self, context: WriteContext) -> Advice:
        is_pipeline = context.model.has_pipeline_keys
        keys = "a PipelineLayer of one stage" if is_pipeline else "the unpipelined model"
        return Advice.from_steps([f"{_target_name(context.request)} has the keys of {keys}."])

    def takes_side_file(self, name: str, context: WriteContext) -> bool:
        is_of_use = _is_pickle(context.request) or not is_only_for_training(name)
        return is_of_use and not context.request.file_name


def _is_imported(model: Model, job: Job, request: Request) -> bool:
    """PaddleFormers reads PyTorch's files itself, so one is translated for it only on request."""
    family = family_of(model, job)
    if family is None or not is_translatable(model):
        return False
    is_asked_for = bool(request.dst_library) or request.like or family.build.old_imports
    return is_asked_for or not family.library.saves_as_pytorch


def _candidates(source: Source) -> list[str]:
    if source.lone_file:
        return [source.lone_file]
    names = (name for name in source.top_names if name.lower().endswith(SUFFIXES))
    return [name for name in names if not is_companion(name) and not name.startswith(".")]


def _weights_name(source: Source) -> str:
    name, *others = _candidates(source)
    if others:
        raise InputError(f"{source} holds several models: {some([name, *others])}\nPass one file.")
    if name.lower().endswith(".pdopt"):
        raise InputError(f"{source}: this is an optimizer's file\nPass its .pdparams instead.")
    return name


def _optimizer_name(source: Source, weights: str) -> str:
    usual = f"{PurePath(weights).stem}.pdopt"
    found = [n for n in source.top_names if n.lower().endswith(".pdopt") and not n.startswith(".")]
    if usual not in found and len(found) > 1:
        raise InputError(f"{source}: which of {some(found)} goes with {weights}?\nName it {usual}.")
    return found[0] if len(found) == 1 else usual


def _plain(parameters: list[Parameter]) -> list[Parameter]:
    """Without throw-away names, and without the prefix of a wrapped model."""
    if all(is_temporary(parameter.name) for parameter in parameters):
        parameters = [replace(parameter, name="") for parameter in parameters]
    if all(parameter.key.startswith(WRAPPER) for parameter in parameters):
        parameters = [replace(p, key=p.key.removeprefix(WRAPPER)) for p in parameters]
    return parameters


def _target_name(request: Request) -> str:
    name, told = request.file_name, request.dst_format
    if name and told and not name.lower().endswith(told):
        raise InputError(f"--dst_format is {told}, but --dst_path names {name}")
    return name or ("model.safetensors" if told == "safetensors" else "model_state.pdparams")


def _is_pickle(request: Request) -> bool:
    return _target_name(request).lower().endswith(".pdparams")
