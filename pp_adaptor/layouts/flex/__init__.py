"""Flex checkpoints, of paddle.distributed.save_state_dict: boxes of tensors, and their metadata."""

from ..layout import Layout
from ..trainer_files import RANK_FILES
from .dialect import is_keyed_by_name
from .reader import awaited, read, recognises, whole_tensors
from .writer import advise, write

LAYOUT = Layout(
    name="flex",
    recognises=recognises,
    read=read,
    write=write,
    advise=advise,
    tensor_files=r"((model_state|optimizer_state|master_weight)/)?"
    r"(\d+_\d+\.(distcp|safetensors)|\d+\.metadata)|optimizer_state|master_weight",
    awaited=awaited,
    own_files=RANK_FILES,
    degrees=("pp", "vp", "mp", "sharding", "dp", "ep"),
    sharding_kinds=("v1", "v2", "stage2", "stage3"),
    records_degrees=False,
    joins_ranks=lambda _: True,
    keyed_by_name=is_keyed_by_name,
    shows_splits=True,
    stores_shared_once=True,
    lists_whole_tensors=whole_tensors,
)
