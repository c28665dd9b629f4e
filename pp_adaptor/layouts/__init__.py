"""The layouts. Each is a module or package that reads and writes it, and is listed here."""

import re

from ..errors import InputError, some
from . import fleet, flex, huggingface, single, trainer, unified
from .layout import Layout
from .source import Source

# In the order in which they are tried: the later ones take more kinds of folder.
LAYOUTS = {
    module.LAYOUT.name: module.LAYOUT
    for module in (fleet, flex, trainer, unified, huggingface, single)
}


def recognise_layout(source: Source) -> Layout | None:
    return next((layout for layout in LAYOUTS.values() if layout.recognises(source)), None)


def is_tensor_file_of_any_layout(name: str) -> bool:
    return any(re.fullmatch(layout.tensor_files, name) for layout in LAYOUTS.values())


def find_layout(source: Source) -> Layout:
    if layout := recognise_layout(source):
        return layout
    found = f"it holds {some(source.names)}" if source.names else "it is empty"
    raise InputError(
        f"{source}: no checkpoint here: {found}\n"
        "Expected mp_XX_sharding_XX_pp_XX folders, a .metadata file, or .pdparams or "
        ".safetensors files. Name the folder that holds one checkpoint."
    )
