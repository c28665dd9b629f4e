"""Finds a checkpoint's layout and indexes it. This is the first stage of a conversion.

Only headers are read. The result is a Model whose tensors point into the source's files, and the
Job that saved it. A checkpoint that pp-adapt wrote also has a *manifest*, which remembers what the
files cannot show. We trust that only while the files are still those that it describes.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from ..errors import InputError, list_some
from ..evidence.memory import recall_hints, restore_key_style
from ..evidence.recorded_splits import restore_splits
from ..formats.file_kinds import is_companion
from ..formats.manifest import MANIFEST, Manifest, read_manifest
from ..hints import Hints
from ..layouts import LAYOUTS, find_layout, is_tensor_file_of_any_layout, recognise_layout
from ..layouts.common.layout import Layout
from ..layouts.common.source import Source
from ..layouts.huggingface import HuggingFaceLayout
from ..layouts.unified import Unified
from ..model.arguments import JobArguments
from ..model.dtypes import DTYPES
from ..model.job import Job
from ..model.model import Model, Parameter
from ..model.notes import Notes
from ..model.tensor import Tensor
from ..paths import AnyPath
from .rescue import list_attempts, may_lack_weights, refuse_orphaned_slots
from .save_choice import choose_checkpoint, choose_config
from .saved_arguments import do_arguments_describe_files, find_saved_arguments, record_arguments


@dataclass(frozen=True)
class Extraction:
    """An extraction is a checkpoint that has been indexed."""

    model: Model
    job: Job
    layout: Layout
    storage: Source
    """`storage` is the checkpoint's files, with what reading them has turned up."""
    manifest: Manifest | None
    """This is the checkpoint's manifest, if it has one that still describes its files."""
    arguments: JobArguments | None = None
    """These are the arguments of the job that trained the model, from its training_args.bin."""
    has_own_arguments: bool = False
    """This is set if that job also saved these very files, which were not converted since."""

    @cached_property
    def main_dtype(self) -> str | None:
        """This is the type of most of the model's elements. Routers may have a wider one."""
        sizes_by_dtype: Counter[str] = Counter()
        for _, parameter in self.model.parameters():
            sizes_by_dtype[parameter.main_tensor.dtype] += parameter.main_tensor.size
        for dtype, _ in sizes_by_dtype.most_common(1):
            return dtype
        return None


def extract(
    paths: AnyPath | Sequence[AnyPath],
    hints: Hints,
    notes: Notes,
    *,
    layout: Layout | None = None,
    wants_duplicates: bool = False,
    needs_optimizer: bool = True,
    has_live_model: bool = False,
    own_blocks: Collection[int] | None = None,
) -> Extraction:
    """Indexes the checkpoint at these paths, in the given layout or in the one that it has.

    Without `needs_optimizer`, a checkpoint that cannot be read is tried again without its optimizer
    files. That rescues the weights from beside damaged ones. A run's folder means its last finished
    save.

    `own_blocks` are the numbers of a running rank's blocks, with which the index may be partial.
    """
    choice = choose_checkpoint(paths, notes, prefers_exports=isinstance(layout, HuggingFaceLayout))
    paths = choice.paths
    hints = choose_config(hints, notes)

    def open_source() -> Source:
        return Source(
            paths, hints, notes, wants_duplicates=wants_duplicates, has_live_model=has_live_model
        )

    def index_source(source: Source) -> Extraction:
        extraction = _index_source(source, layout)
        if not needs_optimizer:
            refuse_orphaned_slots(extraction.model, source)
        return extraction

    source = open_source()
    source.own_blocks = own_blocks
    try:
        try:
            return index_source(source)
        except InputError:
            if not source.is_partly_indexed:
                raise
        return index_source(open_source())
    except InputError as error:
        if needs_optimizer:
            raise choice.add_remedy(error) from None
        extraction = _index_weights_alone(open_source, layout)
        reason = error.problems[0].splitlines()[0]
        notes.add_loss(f"the optimizer files are not used: {reason}")
        return extraction


def _index_weights_alone(open_source: Callable[[], Source], layout: Layout | None) -> Extraction:
    """Indexes a checkpoint with as little of its optimizer's state hidden as makes it readable."""
    complete = open_source()
    layout = layout or _keep_unified_layout(complete)
    errors = []
    for attempt in list_attempts(complete):
        source = open_source()
        attempt.hide_state(source)
        try:
            extraction = _index_source(source, layout)
        except InputError as error:
            errors.append(error)
            continue
        if not may_lack_weights(extraction.model, source, complete):
            return extraction
    raise errors[0]


def _keep_unified_layout(complete: Source) -> Layout | None:
    """Without its optimizer's index, a unified checkpoint could pass for a Hugging Face folder."""
    layout = recognise_layout(complete)
    return layout if isinstance(layout, Unified) else None


def _index_source(source: Source, given_layout: Layout | None) -> Extraction:
    extraction = _index_tensor_files(source, given_layout)
    arguments = find_saved_arguments(source)
    if arguments is None:
        return extraction
    model = extraction.model
    if not do_arguments_describe_files(arguments, model, extraction.job, source):
        return dataclasses.replace(extraction, arguments=arguments)
    job = record_arguments(arguments, model, extraction.job, source)
    return dataclasses.replace(extraction, job=job, arguments=arguments, has_own_arguments=True)


def _index_tensor_files(source: Source, given_layout: Layout | None) -> Extraction:
    source.refuse_unfinished_target()
    layout = given_layout or find_layout(source)
    source.begin_reading(_is_part_of_checkpoint)
    manifest = _read_own_manifest(source)
    if manifest is None:
        model, job = _read_layout(layout, source)
        return Extraction(model, job, layout, source, None)

    if changed_files := manifest.find_faults(source.files):
        model, job = _read_layout(layout, source, outdated_manifest=manifest)
        source.notes.add_notice(
            f"{MANIFEST} is not used: {list_some(changed_files, 2)} changed after it was written"
        )
        return Extraction(model, job, layout, source, None)

    source.hints = recall_hints(source.hints, manifest.facts)
    layout = given_layout or LAYOUTS.get(manifest.layout, layout)
    model, job = _read_layout(layout, source)
    if manifest.facts.float8:
        model = _restore_float8(model, manifest.facts.float8)
    model = _restore_step_and_epoch(model, manifest)
    model = restore_splits(model, manifest.facts.splits)
    job = restore_key_style(job, manifest.facts)
    return Extraction(model, job, layout, source, manifest)


def _is_part_of_checkpoint(name: str) -> bool:
    return name.endswith(".pdopt") or is_companion(name) or is_tensor_file_of_any_layout(name)


def _read_own_manifest(source: Source) -> Manifest | None:
    """Returns the folder's manifest, unless the source is one file that it does not list."""
    if MANIFEST not in source.files:
        return None
    manifest = read_manifest(source.files[MANIFEST])
    if source.lone_file and source.lone_file not in manifest.files:
        return None
    return manifest


def _read_layout(
    layout: Layout, source: Source, outdated_manifest: Manifest | None = None
) -> tuple[Model, Job]:
    """Has the layout read the source, and raises all the problems that turn up."""
    model, job = layout.read_checkpoint(source)
    if job.files.is_per_rank:
        source.check_degree_flags(job.degrees)
        if outdated_manifest:
            _report_lost_ranks(model, job, outdated_manifest, source)
    source.problems.raise_any()
    if not model.layers:
        raise InputError(f"{source}: the checkpoint holds no tensors")
    return model, job


def _report_lost_ranks(model: Model, job: Job, manifest: Manifest, source: Source) -> None:
    """Adds a problem for each degree that is lower than it was written, unless a flag says so.

    The ranks that are left can look like a whole checkpoint of a lower degree.
    """
    degree_flags = {"pp": source.hints.src_pp, "mp": source.hints.src_mp}
    if model.has_optimizer:  # Without its state, one sharding rank holds all that there is.
        degree_flags["sharding"] = source.hints.sharding
    degrees = job.degrees.as_dict()
    for name, flag_value in degree_flags.items():
        written_degree = manifest.degrees.get(name, 1)
        if not flag_value and written_degree > degrees[name]:
            source.problems.add(
                f"{source}: it was written with {name}={written_degree}, but ranks are missing"
            )


def _restore_step_and_epoch(model: Model, manifest: Manifest) -> Model:
    """Takes the step and the epoch from the manifest, since not every layout can hold them."""
    if model.step in (None, manifest.facts.step) and model.epoch is None:
        return replace(model, step=manifest.facts.step, epoch=manifest.facts.epoch)
    return model


def _restore_float8(model: Model, dtypes_by_key: dict[str, str]) -> Model:
    """Gives float8 weights their type back. A pickle can hold them only as int8."""

    def retype_parameter(key: str, parameter: Parameter) -> Parameter:
        dtype = dtypes_by_key.get(key, "")
        is_float8 = dtype in DTYPES and dtype.startswith("float8")
        if not is_float8 or parameter.main_tensor.dtype != "int8":
            return parameter
        return parameter.map_tensors(lambda tensor: _reinterpret_int8(tensor, dtype))

    return model.map_parameters(retype_parameter)


def _reinterpret_int8(tensor: Tensor, dtype: str) -> Tensor:
    if tensor.dtype != "int8":
        return tensor
    return tensor.reinterpret(dtype)
