"""This package has the layouts, which are the ways of arranging a checkpoint in files.

Each layout is a module or a package with one subclass of Layout. This module lists them, finds the
layout of a source, and *lays out* a target: it describes each file's bytes, without writing any.

A *side file* is one that reading the source has not consumed, such as a log. An *asset* is a file
that a model needs beside its weights, such as its tokenizer, and may come from another folder.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Mapping

from ..conventions.save_names import parse_save_name
from ..errors import InputError, list_alternatives, list_some
from ..formats.asset_names import find_asset_kind
from ..formats.file_kinds import holds_tensors, is_of_one_rank
from ..formats.inference_model import refuse_inference_folder
from ..formats.output import OutputFile
from ..hints import Hints
from ..model.notes import Notes
from ..storage.locations import Location, is_folder, is_readable, list_names, locate
from .common.layout import Layout, WriteContext
from .common.model_type import LORA_CONFIG
from .common.side_files import CONFIG
from .common.source import Source
from .common.tokenizer_export import note_tokenizer_faults, translate_tokenizer
from .fleet import Fleet
from .flex import Flex
from .flex.dialect import EMA_FOLDER
from .huggingface import HuggingFaceLayout
from .peft import Peft
from .serving import ServingLayout
from .single import Single
from .trainer import Trainer
from .unified import Unified

# The layouts are tried in this order, since the later ones accept more kinds of folder.
_ALL = (
    ServingLayout(),
    Fleet(),
    Flex(),
    Trainer(),
    Unified(),
    Peft(),
    HuggingFaceLayout(),
    Single(),
)
LAYOUTS: dict[str, Layout] = {layout.name: layout for layout in _ALL}

# A Trainer's output folder has its earlier saves in folders such as checkpoint-500.
_NESTED_CHECKPOINT = re.compile(r"checkpoint-\d+/")
# This matches a number after an underscore, such as the rank in rng_state_3.pth.
_NUMBER_IN_NAME = re.compile(r"(?<=_)\d+")
_MOST_LISTED_NAMES = 6


def recognise_layout(source: Source) -> Layout | None:
    """Returns the source's layout, or None if it is no checkpoint."""
    for layout in LAYOUTS.values():
        if layout.recognises_source(source):
            return layout
    return None


def find_layout(source: Source) -> Layout:
    """Returns the source's layout, and refuses a source that is no checkpoint."""
    source.refuse_unfinished_target()
    if layout := recognise_layout(source):
        return layout
    refuse_inference_folder(str(source), source.top_names)
    _refuse_folder_of_checkpoints(source)
    content = f"it holds {list_some(source.top_names)}" if source.top_names else "it is empty"
    raise InputError(
        f"{source}: no checkpoint here: {content}\n"
        "Expected mp_XX_sharding_XX_pp_XX folders, a .metadata file, or .pdparams or "
        ".safetensors files. Name the folder that holds one checkpoint, or a run's folder with "
        "saves such as checkpoint-500."
    )


def is_checkpoint_folder(path: Location) -> bool:
    """Tells whether a path is a folder that can be read, and that some layout recognises."""
    try:
        return path.is_dir() and recognise_layout(Source(path, Hints(), Notes())) is not None
    except (InputError, OSError):
        return False


def _refuse_folder_of_checkpoints(source: Source) -> None:
    """Refuses a folder whose subfolders are runs or checkpoints, and names those."""
    root = source.roots[0]
    names = [name for name in source.top_names if not name.startswith(".")]
    if run_names := [name for name in names if _holds_saves(root / name)]:
        raise InputError(
            f"{source}: no checkpoint here, but there are saves in {list_some(run_names)}\n"
            f"Name one run's folder, such as {root / run_names[0]}."
        )
    if checkpoint_names := [name for name in names if is_checkpoint_folder(root / name)]:
        raise InputError(
            f"{source}: no checkpoint here, but there is one in {list_some(checkpoint_names)}\n"
            f"Name one checkpoint, such as {root / checkpoint_names[0]}. A folder stands for its "
            "last save only if the saves are named for their steps, as checkpoint-500 is."
        )


def _holds_saves(folder: Location) -> bool:
    try:
        names = list_names(folder)
    except OSError:  # It is a file, or this user may not read it.
        return False
    return any(parse_save_name(name) and is_folder(folder / name) for name in names)


def refuse_missing_degrees(layout: Layout, requested_degrees: Mapping[str, int]) -> None:
    """Refuses a degree above 1 that the layout does not have, and names layouts that have it."""
    needed = {name for name, degree in requested_degrees.items() if degree > 1}
    missing = sorted(needed.difference(layout.capacity.degrees))
    if not missing:
        return
    # The unified layout supports mp only for a LoRA, so it should not be suggested. Requiring pp,
    # which it lacks, filters it out.
    needed.add("pp")
    choices = [other.name for other in LAYOUTS.values() if needed.issubset(other.capacity.degrees)]
    remedy = f"Choose a layout that has: --dst_layout {list_alternatives(choices)}."
    if Fleet.name in choices:
        remedy += " For a loop of your own that calls paddle.load on each rank, take fleet."
    raise InputError(
        f"the {layout.name} layout has no {list_alternatives(missing)} degree\n{remedy}"
    )


def is_tensor_file_of_any_layout(name: str) -> bool:
    return any(layout.is_tensor_file(name) for layout in LAYOUTS.values())


def lay_out_target(layout: Layout, context: WriteContext) -> list[OutputFile]:
    """Returns every file of a target: the layout's own, and copies of side files and assets.

    Some side files, such as the RNG state, are specific to the source's layout, and only a target
    of that layout can carry them over. The others are *general*, and are copied unless they would
    be stale in the target.
    """
    layout_specific_files, general_side_files = _partition_side_files(context)

    # The layout removes from this dictionary the files that it deals with.
    offered_files = layout_specific_files if context.is_same_layout else {}
    context = dataclasses.replace(context, layout_specific_files=offered_files)
    files = {file.path: file for file in layout.lay_out_files(context)}

    kept_side_files = {}
    for name, path in general_side_files.items():
        if name not in files and _should_copy_side_file(name, layout, context):
            kept_side_files[name] = path
    copied_files = {**kept_side_files, **context.assets.borrowed}
    for name, path in copied_files.items():
        files[name] = context.copy_file(path, name)

    side_file_names = [*layout_specific_files, *general_side_files]
    _note_left_out_files([name for name in side_file_names if name not in files], context)
    _note_unconverted_files(list(kept_side_files), context)
    _refuse_unreadable_originals(files.values())

    if isinstance(layout, HuggingFaceLayout):
        files |= _export_tokenizer(copied_files, context)
    return list(files.values())


def _partition_side_files(context: WriteContext) -> tuple[dict[str, Location], dict[str, Location]]:
    """Returns the side files that belong to the source's layout, and then the general ones."""
    source_layout = LAYOUTS[context.source_job.layout]
    layout_specific_files = {}
    general_side_files = {}
    for name, path in context.source.list_side_files().items():
        if source_layout.is_layout_specific_file(name):
            layout_specific_files[name] = path
        elif name not in context.assets.displaced:  # Another folder's asset replaces such a file.
            general_side_files[name] = path
    return layout_specific_files, general_side_files


def _export_tokenizer(
    copied_files: dict[str, Location], context: WriteContext
) -> dict[str, OutputFile]:
    """Returns the tokenizer files that transformers needs changed, and notes other faults."""
    files = translate_tokenizer(copied_files, context)
    note_tokenizer_faults(copied_files, context.notes)
    return {file.path: file for file in files}


def _should_copy_side_file(name: str, layout: Layout, context: WriteContext) -> bool:
    """Returns whether a general side file is to be copied.

    A tensor file that we have not read stays unconverted, and a job might load it in place of the
    converted one. So it is left out, and so are the earlier checkpoints in a Trainer's folder.
    """
    if _NESTED_CHECKPOINT.match(name) or is_tensor_file_of_any_layout(name):
        return False
    return layout.takes_side_file(name, context)


def _refuse_unreadable_originals(files: Iterable[OutputFile]) -> None:
    """Refuses, before anything is written, to copy a file that the user may not read."""
    originals = {file.copy_of for file in files if file.copy_of}
    if unreadable_paths := sorted(path for path in originals if not is_readable(locate(path))):
        raise InputError(f"{list_some(unreadable_paths)}: this user may not read it")


def _note_left_out_files(names: list[str], context: WriteContext) -> None:
    """Tells the user which of the source's files the target lacks, and why."""
    reason = "they would be stale in the target"
    # `file_name` is set if the target is a single file, and `lone_file` if the source is.
    turns_folder_into_file = context.request.file_name and not context.source.lone_file
    if turns_folder_into_file:
        reason = "the target is one file"
        # The list is cut short, so it starts with what will be missed most: configs and assets.
        configs = [name for name in (CONFIG, LORA_CONFIG) if name in context.source.files]
        names = [*configs, *sorted(names, key=lambda name: find_asset_kind(name) is None)]

    # Names that differ only in a number are listed once, and the dictionary keeps their order.
    name_patterns = dict.fromkeys(_NUMBER_IN_NAME.sub("*", name) for name in names)
    if name_patterns:
        listing = list_some(name_patterns, most=_MOST_LISTED_NAMES)
        context.notes.add_notice(f"left out, as {reason}: {listing}")
    # The EMA (the weights' moving average) is training state, so it is reported as lost data only
    # if the target keeps the optimizer, and can thus resume training.
    if context.model.has_optimizer and any(name.startswith(EMA_FOLDER) for name in names):
        context.notes.add_loss(
            "the EMA state is left out: without metadata it fits the old ranks alone"
        )


def _note_unconverted_files(copied_names: list[str], context: WriteContext) -> None:
    """Tells the user of copied files whose names suggest that they needed converting."""
    tensor_files = [name for name in copied_names if holds_tensors(name)]
    if tensor_files:
        context.notes.add_notice(
            f"these may hold tensors, but are copied unconverted: {list_some(tensor_files)}"
        )
    rank_files = [name for name in copied_names if is_of_one_rank(name) and not holds_tensors(name)]
    if rank_files and context.degrees != context.source_job.degrees:
        context.notes.add_notice(
            "these seem to belong to the old ranks, but are copied unconverted: "
            f"{list_some(rank_files)}"
        )
