"""The single layout is one file of weights, as a job of one process saves it.

The file is Paddle's pickle, a .pdparams, or else safetensors. A pickle keeps the order of its keys
and has Paddle's tensor names, so it may have a .pdopt with optimizer state beside it.

Tensor names, such as `linear_0.w_0`, are how an optimizer finds its state. A family is our
description of an architecture. `pattern` is the job that supplies the target's defaults: the
source's, or the one that --like names. To lay out a file is to describe its bytes without writing
them. A side file is one without tensors, such as config.json.

`source.hints` are the command-line options that describe the source. `recorded(x)` and `assumed(x)`
wrap a value with how it is known, and `.value` unwraps it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from pathlib import PurePath

from msgspec.structs import replace

from ..conventions.keys import WRAPPER_PREFIX, remove_wrapper_prefix
from ..conventions.names import is_temporary
from ..errors import InputError, list_some
from ..evidence import infer_model_and_job
from ..evidence.family import recognise_transformers_family
from ..families.catalog import TRANSFORMERS, is_translatable, load_job_family
from ..formats.any_file import read_weights
from ..formats.file_kinds import is_companion, is_only_for_training
from ..formats.output import OutputFile
from ..formats.safetensors import is_safetensors, lay_out_safetensors_file, read_safetensors
from ..model.facts import assumed, given_or, recorded
from ..model.files import SingleFiles
from ..model.job import Job
from ..model.model import Model, Parameter
from ..model.notes import Notes
from ..model.request import Request
from .common.advice import Advice, advise_on_key_prefix
from .common.capacity import Capacity
from .common.layout import Layout, WriteContext
from .common.rank_reader import RankReader, SavedRank
from .common.rank_writer import StageWriter
from .common.shards import NUMPY_TAG, PYTORCH_TAG
from .common.side_files import lay_out_config_files, read_side_files
from .common.source import Source

SUFFIXES = (".pdparams", ".safetensors")


class Single(Layout):
    name = "single"
    capacity = Capacity(SingleFiles)  # This allows no parallel degree above 1.
    _tensor_files = r"model(_state)?\.(pdparams|pdopt|safetensors)"
    _file_options = ("dst_format",)

    def recognises_source(self, source: Source) -> bool:
        return bool(_list_weights_files(source))

    def read_checkpoint(self, source: Source) -> tuple[Model, Job]:
        name = _choose_weights_file(source)
        path = source.locate(name)
        model, job = read_side_files(source, SingleFiles())
        weights = source.read(name, read_weights, tensors=True)
        is_pickle = not is_safetensors(path)
        optimizer_name = _find_optimizer_file(source, name)
        if not is_pickle:
            # A safetensors file has no tensor names by which to match optimizer state to weights.
            optimizer_name = None
        if source.has_live_model:
            # A parameter without state may be frozen, or its sharding rank's file may be missing.
            # The live model, which the job's own code builds, will show which. So the reader is
            # told that there is no sharding.
            source.hints = dataclasses.replace(source.hints, sharding=1)

        rank = SavedRank(path, weights or {}, optimizer_name, is_readable=weights is not None)
        reader = RankReader(source, sharding_degree=1)
        grid = [[rank]]  # A stage's ranks are listed by mp rank, and then by sharding rank.
        parameters = _clear_temporary_names(reader.read_stage(grid))
        model, job = reader.finish_reading(replace(model, has_key_order=is_pickle), job)
        if all(parameter.key.startswith(WRAPPER_PREFIX) for parameter in parameters):
            parameters = remove_wrapper_prefix(parameters)
            job = replace(job, files=replace(job.files, stripped_prefix=WRAPPER_PREFIX))

        if not is_pickle and read_safetensors(path).metadata.get("format") == PYTORCH_TAG:
            model = replace(model, family=recognise_transformers_family(model.config))
            # A file that PyTorch saved cannot have Paddle's optimizer state.
            files = replace(job.files, is_for_weights_alone=True)
            job = replace(job, files=files, library=recorded(TRANSFORMERS))
        return infer_model_and_job(model, job, [parameters], source.hints, source.duplicates)

    def plan_target_job(self, model: Model, pattern: Job, request: Request, notes: Notes) -> Job:
        job = self.capacity.plan_per_rank_job(model, pattern, request, notes)
        # By default, use the unpipelined model's keys if they are known.
        job = replace(job, key_style=given_or(request.dst_keys, assumed("model if known")))
        if _keeps_pytorch_form(model, pattern, job, request):
            notes.add_notice("the tensors keep PyTorch's keys and shapes")
            job = job.replace_library(pattern.library)
        files = replace(job.files, is_for_weights_alone=not _is_target_a_pickle(request))
        return replace(job, files=files)

    def lay_out_files(self, context: WriteContext) -> Iterator[OutputFile]:
        keyed_parameters = context.list_stage_keys(stage=0)
        name = _name_target_file(context.request)
        if _is_target_a_pickle(context.request):
            writer = StageWriter(context, keyed_parameters)
            yield writer.lay_out_weights(name, mp_rank=0)
            if context.model.has_optimizer:
                optimizer_name = _name_optimizer_file(name)
                yield writer.lay_out_optimizer(optimizer_name, mp_rank=0, sharding_rank=0)
        else:
            weights = {key: parameter.main_tensor for key, parameter in keyed_parameters}
            format_tag = PYTORCH_TAG if context.job.library.value == TRANSFORMERS else NUMPY_TAG
            yield lay_out_safetensors_file(name, weights, format_tag)
        # If --dst_path names a file, there is no folder for a config to go into.
        if not context.request.file_name:
            yield from lay_out_config_files(context, tp=1, pipe=False)

    def compose_advice(self, context: WriteContext) -> Advice:
        name = _name_target_file(context.request)
        if context.model.has_pipeline_keys:
            keys_step = f"{name} has the keys of a PipelineLayer of one stage."
        else:
            keys_step = f"{name} has the keys of the unpipelined model."
        prefix_steps = advise_on_key_prefix(context.source_job, target_has_prefix=False)
        return Advice.from_steps([keys_step, *prefix_steps])

    def takes_side_file(self, name: str, context: WriteContext) -> bool:
        if context.request.file_name:
            return False
        can_resume_training = _is_target_a_pickle(context.request)
        return can_resume_training or not is_only_for_training(name)


def _list_weights_files(source: Source) -> list[str]:
    """Returns the names of the files that may each be a model's weights."""
    if source.lone_file:  # The user passed a file rather than a folder.
        return [source.lone_file]
    # A companion is a file that trainers are known to save beside the weights.
    return [name for name in _list_visible_files(source, SUFFIXES) if not is_companion(name)]


def _list_visible_files(source: Source, suffixes: tuple[str, ...]) -> list[str]:
    """Returns the source's top-level files that have one of the suffixes and are not hidden."""
    return [
        name
        for name in source.top_names
        if name.lower().endswith(suffixes) and not name.startswith(".")
    ]


def _choose_weights_file(source: Source) -> str:
    """Returns the name of the source's one weights file, and refuses a folder with several."""
    names = _list_weights_files(source)
    if len(names) > 1:
        raise InputError(f"{source} holds several models: {list_some(names)}\nPass one file.")
    (name,) = names
    if name.lower().endswith(".pdopt"):
        raise InputError(f"{source}: this is an optimizer's file\nPass its .pdparams instead.")
    return name


def _find_optimizer_file(source: Source, weights_name: str) -> str | None:
    """Returns the source's only .pdopt, or the one named after the weights if there are several."""
    names = _list_visible_files(source, (".pdopt",))
    name = _name_optimizer_file(weights_name)
    if len(names) == 1:
        (name,) = names
    elif names and name not in names:
        raise InputError(
            f"{source}: which of {list_some(names)} goes with {weights_name}?\nName it {name}."
        )
    return name if name in source.files else None


def _name_optimizer_file(weights_name: str) -> str:
    return f"{PurePath(weights_name).stem}.pdopt"


def _clear_temporary_names(parameters: list[Parameter]) -> list[Parameter]:
    """Clears the tensor names if all are temporary.

    A temporary name is one that Paddle gives to any tensor, so it identifies no parameter.
    """
    if all(is_temporary(parameter.name) for parameter in parameters):
        parameters = [replace(parameter, name="") for parameter in parameters]
    return parameters


def _keeps_pytorch_form(model: Model, pattern: Job, job: Job, request: Request) -> bool:
    """Returns whether a PyTorch model keeps its keys and shapes, instead of getting Paddle's."""
    if pattern.library.value != TRANSFORMERS:
        return False
    # Outside this layout, PyTorch's form comes from a whole Hugging Face folder. A .pdparams made
    # from one is always meant for a Paddle model.
    is_from_huggingface_folder = pattern.layout != Single.name
    if is_from_huggingface_folder and _is_target_a_pickle(request):
        return False
    family = load_job_family(model, job)
    if family is None or not is_translatable(model):
        return True
    # --dst_library and --like request translation. For some families release 0.1.0 translated by
    # default, and a later release must write the same target.
    if request.dst_library or request.like or family.build.imports_as_in_0_1_0:
        return False
    # A library that saves as PyTorch does (PaddleFormers) reads such a file without translation.
    return family.library.saves_as_pytorch


def _name_target_file(request: Request) -> str:
    """Returns the name of the target's weights file, which must agree with --dst_format."""
    name = request.file_name
    if not name:
        is_safetensors_wanted = request.dst_format == "safetensors"
        return "model.safetensors" if is_safetensors_wanted else "model_state.pdparams"
    if request.dst_format and not name.lower().endswith(request.dst_format):
        raise InputError(f"--dst_format is {request.dst_format}, but --dst_path names {name}")
    return name


def _is_target_a_pickle(request: Request) -> bool:
    return _name_target_file(request).lower().endswith(".pdparams")
