"""The layouts. Each is a module or package with one subclass of Layout, and is listed here."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Mapping

from ..errors import InputError, either, some
from ..formats.asset_names import find_asset_kind
from ..formats.file_kinds import holds_tensors, is_of_one_rank
from ..formats.inference_model import refuse_inference_folder
from ..formats.output import OutputFile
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

# In the order in which they are tried: the later ones take more kinds of folder.
_ALL = ServingLayout(), Fleet(), Flex(), Trainer(), Unified(), Peft(), HuggingFaceLayout(), Single()
LAYOUTS: dict[str, Layout] = {layout.name: layout for layout in _ALL}

_OTHER_CHECKPOINT = re.compile(r"checkpoint-\d+/")


def recognise_layout(source: Source) -> Layout | None:
    return next((layout for layout in LAYOUTS.values() if layout.recognises_source(source)), None)


def find_layout(source: Source) -> Layout:
    if layout := recognise_layout(source):
        return layout
    refuse_inference_folder(str(source), source.top_names)
    found = f"it holds {some(source.top_names)}" if source.top_names else "it is empty"
    raise InputError(
        f"{source}: no checkpoint here: {found}\n"
        "Expected mp_XX_sharding_XX_pp_XX folders, a .metadata file, or .pdparams or "
        ".safetensors files. Name the folder that holds one checkpoint."
    )


def refuse_missing_degrees(layout: Layout, wished: Mapping[str, int]) -> None:
    needed = {name for name, degree in wished.items() if degree > 1}
    if missing := sorted(needed.difference(layout.capacity.degrees)):
        fitting = [
            other.name
            for other in LAYOUTS.values()
            if "pp" in other.capacity.degrees and needed.issubset(other.capacity.degrees)
        ]
        raise InputError(
            f"the {layout.name} layout has no {either(missing)} degree\n"
            f"Choose a layout that has: --dst_layout {either(fitting)}."
        )


def is_tensor_file_of_any_layout(name: str) -> bool:
    return any(layout.is_tensor_file(name) for layout in LAYOUTS.values())


def files_of(layout: Layout, context: WriteContext) -> list[OutputFile]:
    """Every file of a target: the layout's own, and the source's side files that still hold."""
    side_files, is_own = (
        context.source.list_side_files(),
        LAYOUTS[context.source_job.layout].is_own_file,
    )
    own = {name: path for name, path in side_files.items() if is_own(name)}
    others = [n for n in side_files if n not in own and n not in context.assets.displaced]
    context = dataclasses.replace(context, layout_side_files=own if context.is_same_layout else {})
    files = {file.path: file for file in layout.lay_out_files(context)}
    copied = [name for name in others if name not in files and _still_holds(name, layout, context)]
    copied_paths = {name: side_files[name] for name in copied} | dict(context.assets.borrowed)
    files |= {name: context.copy_file(path, name) for name, path in copied_paths.items()}
    _note_left_out([name for name in [*own, *others] if name not in files], context)
    _note_unconverted(copied, context)
    _refuse_unreadable({file.copy_of for file in files.values()} - {""})
    if isinstance(layout, HuggingFaceLayout):
        files |= {file.path: file for file in translate_tokenizer(copied_paths, context)}
        note_tokenizer_faults(copied_paths, context.notes)
    return list(files.values())


def _refuse_unreadable(paths: set[str]) -> None:
    if closed := sorted(path for path in paths if not os.access(path, os.R_OK)):
        raise InputError(f"{some(closed)}: this user may not read it")


def _note_left_out(names: list[str], context: WriteContext) -> None:
    reason = "they would be stale in the target"
    if context.request.file_name and not context.source.lone_file:
        reason = "the target is one file"
        configs = [name for name in (CONFIG, LORA_CONFIG) if name in context.source.files]
        names = [*configs, *sorted(names, key=lambda name: find_asset_kind(name) is None)]
    if kinds := dict.fromkeys(re.sub(r"(?<=_)\d+", "*", name) for name in names):
        context.notes.add_notice(f"left out, as {reason}: {some(kinds, 6)}")
    if context.model.has_optimizer and any(name.startswith(EMA_FOLDER) for name in names):
        context.notes.add_loss(
            "the EMA state is left out: without metadata it fits the old ranks alone"
        )


def _still_holds(name: str, layout: Layout, context: WriteContext) -> bool:
    is_stale = _OTHER_CHECKPOINT.match(name) or is_tensor_file_of_any_layout(name)
    return not is_stale and layout.takes_side_file(name, context)


def _note_unconverted(names: list[str], context: WriteContext) -> None:
    if tensors := list(filter(holds_tensors, names)):
        context.notes.add_notice(
            f"these may hold tensors, but are copied unconverted: {some(tensors)}"
        )
    of_ranks = [name for name in names if is_of_one_rank(name) and not holds_tensors(name)]
    if of_ranks and context.degrees != context.source_job.degrees:
        context.notes.add_notice(
            f"these seem to belong to the old ranks, but are copied unconverted: {some(of_ranks)}"
        )
