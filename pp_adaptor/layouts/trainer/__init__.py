"""The Trainer's per-rank layout: model_state.tp00_pp01.pdparams, optimizer.tp00_pp01.pdopt."""

from ..layout import Layout
from ..trainer_files import RANK_FILES
from .reader import awaited, read, recognises
from .writer import advise, write

LAYOUT = Layout(
    name="trainer",
    recognises=recognises,
    read=read,
    write=write,
    advise=advise,
    tensor_files=r"((lora_)?model_state|optimizer)(\.\w+)?\.pd(params|opt)|model_meta\.json",
    awaited=awaited,
    own_files=RANK_FILES + r"|shard_meta\..*\.json|static_name_to_dyg_name\.json",
    degrees=("pp", "vp", "mp", "sharding", "ep"),
    sharding_kinds=("v1", "v2", "stage2"),
    keys="model",
    joins_ranks=lambda target: target.lora is not None,
    is_for_trainer=True,
)
