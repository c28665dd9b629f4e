"""Every option, once. The Python API, the command line and job files are all built from these."""

import dataclasses
import types
import typing
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from .errors import InputError, Problems, either
from .paths import AnyPath as AnyPath
from .paths import absolute, expanded

LayoutName = Literal["fleet", "flex", "trainer", "unified", "single", "huggingface"]
ShardingKind = Literal["v1", "v2", "stage2", "stage3"]
OwnerRule = Literal["sorted", "unsorted", "all"]
ExpertNumbers = Literal["global", "local", "replicated"]
Naming = Literal["renumber", "keep"]
FloatType = Literal["float32", "bfloat16", "float16"]


class About(NamedTuple):
    group: str
    help: str
    alias: str = ""


class Option(NamedTuple):
    """An option as a user types it: `type` has text for paths, and is never optional."""

    name: str
    type: Any
    default: Any
    about: About
    is_path: bool

    @property
    def spellings(self) -> list[str]:
        return [self.name, *filter(None, [self.about.alias])]


PATHS = "Paths"
DEGREES = "Target degrees"
FORM = "Target form"
MODEL = "Model"
CHECKS = "Source degrees (read from the files; a flag is checked against them)"
GUESSES = "Assumptions (what the files cannot show)"
RUN = "Running"

MOST_DEGREE = 10_000
"""Rank files carry a rank in four digits."""
MOST_RANKS = 100_000
_BOUNDS = {
    "node_rank": range(MOST_RANKS),
    "workers": range(1, 1024 + 1),
    "dst_vocab_size": range(1, 100_000_000 + 1),
    **dict.fromkeys(
        ("dst_dp", "dst_world_size", "world_size", "node_num"), range(1, MOST_RANKS + 1)
    ),
    **dict.fromkeys(("num_entries", "transformer_layer_num", "bucket_mb"), range(1, 1_000_000 + 1)),
}

_SOURCES_AND_TARGETS = ("src_path", "dst_path", "temp_dir", "model_path", "output_path")

Count = int | None
Text = str | None


@cache
def describe(options: type) -> tuple[Option, ...]:
    hints = typing.get_type_hints(options, include_extras=True)

    def described() -> Iterator[Option]:
        for field in dataclasses.fields(options):
            hint = hints[field.name]
            while typing.get_origin(hint) is not Annotated:  # Python 3.10 adds an Optional
                hint = typing.get_args(hint)[0]
            kind, about = typing.get_args(hint)
            is_path = Path in typing.get_args(kind)
            if typing.get_origin(kind) in (typing.Union, types.UnionType):
                choices = typing.get_args(kind)
                kind = list[str] if Sequence[AnyPath] in choices else choices[0]
            yield Option(field.name, kind, field.default, about, is_path)

    return tuple(described())


def as_list(paths: AnyPath | Sequence[AnyPath]) -> list[AnyPath]:
    return [paths] if isinstance(paths, AnyPath) else list(paths) or ["."]


def _check(option: Option, value: Any) -> None:
    flag, bounds = f"--{option.name}", _BOUNDS.get(option.name, range(1, MOST_DEGREE + 1))
    if option.type is int and (not isinstance(value, int) or value not in bounds):
        raise InputError(
            f"{flag} must be a whole number from {bounds[0]} up to {bounds[-1]:,}, not {value!r}"
        )
    if typing.get_origin(option.type) is Literal and value not in typing.get_args(option.type):
        raise InputError(f"{flag} must be {either(typing.get_args(option.type))}, not {value!r}")
    for path in as_list(value) if option.is_path else ():
        expanded(path)


@dataclass(frozen=True)
class _Checked:
    def __post_init__(self) -> None:
        problems = Problems()
        for option in describe(typing.cast(type, type(self))):
            if (value := getattr(self, option.name)) is not None:
                with problems.gathering():
                    _check(option, value)
        problems.raise_any()

    def other_inputs(self) -> list[Path]:
        """The files that the run reads besides its source."""
        names = (o.name for o in describe(typing.cast(type, type(self))) if o.is_path)
        given = (getattr(self, name) for name in names if name not in _SOURCES_AND_TARGETS)
        return [absolute(path) for path in given if path]


@dataclass(frozen=True, kw_only=True)
class Hints(_Checked):
    """What a user can tell about a checkpoint."""

    family: Annotated[
        AnyPath | None,
        About(MODEL, "A model family's name, or a family file. Default: by its keys."),
    ] = None
    config: Annotated[AnyPath | None, About(MODEL, "The model's config.json.")] = None
    num_heads: Annotated[Count, About(MODEL, "Attention heads.")] = None
    num_kv_heads: Annotated[Count, About(MODEL, "Key and value heads.")] = None

    src_pp: Annotated[Count, About(CHECKS, "Pipeline degree.")] = None
    src_mp: Annotated[Count, About(CHECKS, "Tensor degree.", "src_tp")] = None
    sharding: Annotated[Count, About(CHECKS, "Sharding degree.", "src_sharding")] = None

    src_vp: Annotated[Count, About(GUESSES, "The source's virtual pipeline degree.")] = None
    transformer_layer_num: Annotated[Count, About(GUESSES, "How many entries are blocks.")] = None
    blocks: Annotated[Text, About(GUESSES, "Which entries are blocks, as 1-4,6.")] = None
    num_entries: Annotated[Count, About(GUESSES, "Pipeline entries, functions included.")] = None
    shared_at: Annotated[
        Text, About(GUESSES, "Entries that use each shared layer, as embed=0,9.")
    ] = None
    names: Annotated[
        Naming | None, About(GUESSES, "Whether tensor names restart on each stage.")
    ] = None
    name_steps: Annotated[
        Text, About(GUESSES, "Name numbers that one block takes, as linear=5.")
    ] = None
    trainable: Annotated[
        Text, About(GUESSES, "Keys that have no optimizer state yet are trained, as a.b,c.")
    ] = None
    frozen: Annotated[Text, About(GUESSES, "Keys that are to get no zero state.")] = None
    src_sharding_kind: Annotated[
        ShardingKind | None, About(GUESSES, "How the source is sharded.")
    ] = None
    owners: Annotated[
        OwnerRule | None, About(GUESSES, "How stage 1 V1 deals parameters to ranks.")
    ] = None
    bucket_mb: Annotated[Count, About(GUESSES, "Stage 1 V2's comm_buffer_size_MB.")] = None
    src_experts: Annotated[
        ExpertNumbers | None, About(GUESSES, "How the source's ranks number their experts.")
    ] = None


@dataclass(frozen=True, kw_only=True)
class RunOptions(_Checked):
    """How a target is written. None of these changes a byte of its tensors."""

    dry_run: Annotated[bool, About(RUN, "Print the plan and write nothing.")] = False
    overwrite: Annotated[bool, About(RUN, "Replace a target, once the new one is whole.")] = False
    checksum: Annotated[bool, About(RUN, "Record each file's CRC-32 in the manifest.")] = False
    workers: Annotated[Count, About(RUN, "Merge workers. Default: one a CPU, up to 16.")] = None
    scheduler: Annotated[Text, About(RUN, "Merge on the Dask cluster at this address.")] = None


@dataclass(frozen=True)
class AdaptOptions(Hints, RunOptions):
    src_path: Annotated[
        AnyPath | Sequence[AnyPath],
        About(PATHS, "The checkpoint. Repeat it for parts on several disks. Default: this folder."),
    ] = "."
    dst_path: Annotated[
        AnyPath | None, About(PATHS, "The target. Default: a new folder beside the source.")
    ] = None
    _: KW_ONLY

    dst_pp: Annotated[Count, About(DEGREES, "Pipeline degree.")] = None
    dst_vp: Annotated[Count, About(DEGREES, "Virtual pipeline degree.")] = None
    dst_mp: Annotated[Count, About(DEGREES, "Tensor degree.", "dst_tp")] = None
    dst_sharding: Annotated[Count, About(DEGREES, "Sharding degree.")] = None
    dst_ep: Annotated[Count, About(DEGREES, "Expert degree.")] = None
    dst_dp: Annotated[Count, About(DEGREES, "Data degree (flex).")] = None
    dst_world_size: Annotated[Count, About(DEGREES, "Ranks in all (flex). 1 gathers.")] = None
    segment_method: Annotated[
        Text, About(DEGREES, "layer (the default), uniform, balanced, or boundaries such as 0,2,7.")
    ] = None
    like: Annotated[
        AnyPath | None, About(DEGREES, "A checkpoint of the target job, to take everything from.")
    ] = None

    dst_layout: Annotated[LayoutName | None, About(FORM, "Default: the source's.")] = None
    dst_sharding_kind: Annotated[
        ShardingKind | None, About(FORM, "Default: the source's, else v1.")
    ] = None
    dst_experts: Annotated[
        ExpertNumbers | None, About(FORM, "How the target's ranks number their experts.")
    ] = None
    dst_keys: Annotated[
        Literal["pipeline", "model"] | None,
        About(FORM, "Keys by entry index, or those of the unpipelined model."),
    ] = None
    dst_format: Annotated[
        Literal["pdparams", "safetensors"] | None, About(FORM, "The single layout's format.")
    ] = None
    no_rank_folder: Annotated[
        bool, About(FORM, "Put a one-process fleet job's files in the target itself.")
    ] = False
    save_sharded_model: Annotated[
        bool, About(FORM, "Spread a Trainer's weights over its sharding ranks.")
    ] = False
    max_shard_size: Annotated[
        Text, About(FORM, "The largest Hugging Face weight file. Default: 5GB.")
    ] = None
    weights_only: Annotated[bool, About(FORM, "Leave out the optimizer.")] = False
    dtype: Annotated[FloatType | None, About(FORM, "Cast the weights.")] = None
    cast_all: Annotated[bool, About(FORM, "Also cast what is kept in float32.")] = False
    reset_rng: Annotated[bool, About(FORM, "Leave out the saved random state.")] = False

    rules: Annotated[
        AnyPath | None, About(MODEL, "A file of renames, fusions and other changes of form.")
    ] = None
    dst_vocab_size: Annotated[Count, About(MODEL, "Pad or trim the vocabulary.")] = None
    replicas: Annotated[
        Literal["first", "mean"] | None,
        About(MODEL, "What to take when copies have drifted apart."),
    ] = None

    temp_dir: Annotated[AnyPath | None, About(RUN, "Where the per-layer files go.")] = None
    keep_temp: Annotated[bool, About(RUN, "Keep the per-layer files.")] = False


@dataclass(frozen=True)
class PeekOptions(Hints):
    path: Annotated[
        AnyPath | Sequence[AnyPath], About(PATHS, "A checkpoint or a file. Default: this folder.")
    ] = "."
    _: KW_ONLY
    tensors: Annotated[bool, About("Listing", "List the tensors.")] = False
    filter: Annotated[
        Text, About("Listing", "List the tensors whose key or name holds this text or glob.")
    ] = None
    md5: Annotated[bool, About("Listing", "List each tensor's MD5. Reads every byte.")] = False


@dataclass(frozen=True)
class VerifyOptions(Hints):
    src: Annotated[AnyPath | Sequence[AnyPath], About(PATHS, "A checkpoint.")]
    dst: Annotated[
        AnyPath | None, About(PATHS, "What it was converted to. Without it, SRC is checked alone.")
    ] = None
    _: KW_ONLY
    paddle: Annotated[bool, About("Checks", "Also open each target file with Paddle.")] = False
    weights_only: Annotated[bool, About("Checks", "Compare the weights alone.")] = False
    rules: Annotated[
        AnyPath | None, About(MODEL, "The rules that made DST. Default: those in its manifest.")
    ] = None


@dataclass(frozen=True)
class SplitOptions(RunOptions):
    model_path: Annotated[AnyPath, About(PATHS, "A Hugging Face folder.")]
    output_path: Annotated[AnyPath, About(PATHS, "The folder for rank_0, rank_1 and so on.")]
    _: KW_ONLY
    new_yaml_file_path: Annotated[
        AnyPath | None, About(DEGREES, "The runner's YAML, with its parallel_config.")
    ] = None
    origin_yaml_file_path: Annotated[
        AnyPath | None, About(DEGREES, "The unsplit model's YAML. It is only checked.")
    ] = None
    attn_tp_size: Annotated[Count, About(DEGREES, "Ways to split attention.")] = None
    moe_tp_size: Annotated[Count, About(DEGREES, "Ways to split MLPs and experts.")] = None
    embed_tp_size: Annotated[Count, About(DEGREES, "Ways to split the vocabulary.")] = None
    world_size: Annotated[
        Count, About(DEGREES, "Ranks in all. Default: the fewest that fit the sizes.")
    ] = None
    node_num: Annotated[int, About(DEGREES, "Nodes that share the work.")] = 1
    node_rank: Annotated[int, About(DEGREES, "This node, from 0.")] = 0
    family: Annotated[
        AnyPath | None, About(MODEL, "A family's name or file. Default: by config.json.")
    ] = None
    dtype: Annotated[FloatType | None, About(MODEL, "Cast the weights.")] = None
