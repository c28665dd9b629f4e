"""Declares each command's options, which are both its flags and its function's arguments.

Each field's `About` gives its heading in --help (such as DEGREES or FORM), its help text and an
optional alias. `Hints` are the options that describe the source checkpoint. The packages that `api`
calls never see the classes below: they get smaller records with just the options that they need.

`Count`, `Number` and `Text` are an optional int, float and str. *flex* is Paddle's distributed
checkpoint layout.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Annotated, Literal

from ..hints import Hints
from ..model.job import ExpertNumbers
from ..model.sharding import ShardingKind
from ..option_types import (
    DEGREES,
    FORM,
    MODEL,
    PATHS,
    RUN,
    About,
    CheckedOptions,
    Count,
    Number,
    Text,
)
from ..paths import AnyPath, find_code_file
from ..storage.locations import Location

LayoutName = Literal["fleet", "flex", "trainer", "unified", "single", "huggingface", "peft"]
FloatType = Literal["float32", "bfloat16", "float16"]
_MODEL_HELP = (
    "The function that builds the target job's model, as FILE.py:FUNCTION or module:function. "
    "With it, little has to be assumed."
)
_GPUS_HELP = "The number of GPUs that the --job runs on."
_INPUTS_HELP = (
    "The function that returns the arguments of one small forward call, as FILE.py:FUNCTION. "
    "Default: token ids."
)
_AVERAGING = "Averaging"
_ALPHA_HELP = "The job's lora_alpha, for an adapter that has no config."


def copy_hints(options: Hints) -> Hints:
    """Returns a plain `Hints`, without the fields that a subclass such as AdaptOptions adds."""
    return Hints(**{hint.name: getattr(options, hint.name) for hint in fields(Hints)})


@dataclass(frozen=True, kw_only=True)
class RunOptions(CheckedOptions):
    """These options say how a target is written. None changes a byte of its tensors."""

    dry_run: Annotated[bool, About(RUN, "Print the plan and write nothing.")] = False
    strict: Annotated[bool, About(RUN, "Refuse wherever something would be assumed.")] = False
    overwrite: Annotated[bool, About(RUN, "Replace a target, once the new one is whole.")] = False
    checksum: Annotated[bool, About(RUN, "Record each file's CRC-32 in the manifest.")] = False
    copy: Annotated[
        bool,
        About(RUN, "Share no disk blocks with the source, as for a backup."),
    ] = False
    workers: Annotated[
        Count, About(RUN, "How many processes write. Default: one for each CPU, up to 16.")
    ] = None
    scheduler: Annotated[Text, About(RUN, "Write with the Dask cluster at this address.")] = None


@dataclass(frozen=True)
class AdaptOptions(Hints, RunOptions):
    """These are the options of adapt, which converts a checkpoint."""

    src_path: Annotated[
        AnyPath | Sequence[AnyPath],
        About(PATHS, "The checkpoint. Repeat it for parts on several disks. Default: this folder."),
    ] = "."
    dst_path: Annotated[
        AnyPath | None, About(PATHS, "The target. Default: a new folder beside the source.")
    ] = None
    _: KW_ONLY

    job: Annotated[
        AnyPath | None,
        About(DEGREES, "The new job's YAML or JSON, which gives the target."),
    ] = None
    gpus: Annotated[Count, About(DEGREES, _GPUS_HELP)] = None
    dst_pp: Annotated[Count, About(DEGREES, "The pipeline degree.")] = None
    dst_vp: Annotated[Count, About(DEGREES, "The virtual pipeline degree.")] = None
    dst_mp: Annotated[Count, About(DEGREES, "The tensor degree.", "dst_tp")] = None
    dst_sharding: Annotated[Count, About(DEGREES, "The sharding degree.")] = None
    dst_ep: Annotated[Count, About(DEGREES, "The expert degree.")] = None
    dst_dp: Annotated[Count, About(DEGREES, "The data-parallel degree of a flex target.")] = None
    dst_world_size: Annotated[
        Count, About(DEGREES, "The number of ranks of a flex target. 1 gathers it.")
    ] = None
    segment_method: Annotated[
        Text,
        About(
            DEGREES,
            "Where the pipeline is cut: layer, uniform, balanced, or boundaries such as 0,2,7. "
            "Default: as the source was.",
        ),
    ] = None
    like: Annotated[
        AnyPath | None,
        About(DEGREES, "A checkpoint of the target job, whose form the target takes."),
    ] = None
    model: Annotated[Text, About(DEGREES, _MODEL_HELP)] = None
    inputs: Annotated[Text, About(DEGREES, _INPUTS_HELP)] = None
    dst_layout: Annotated[
        LayoutName | None, About(FORM, "How the files are arranged. Default: as the source's.")
    ] = None
    dst_library: Annotated[
        Text, About(FORM, "The library that builds the target job's model. Default: the source's.")
    ] = None
    dst_sharding_kind: Annotated[
        ShardingKind | None,
        About(FORM, "How the target job shards its optimizer. Default: as the source, or else v1."),
    ] = None
    dst_experts: Annotated[
        ExpertNumbers | None, About(FORM, "How the target's ranks number their experts.")
    ] = None
    dst_keys: Annotated[
        Literal["pipeline", "model"] | None,
        About(
            FORM,
            "Whether keys are those of a PipelineLayer, or of an unpipelined model. "
            "It does not choose the _layers. prefix of a fleet target.",
        ),
    ] = None
    no_sequence_parallel: Annotated[
        bool, About(FORM, "The target job does not use sequence parallelism.")
    ] = False
    dst_format: Annotated[
        Literal["pdparams", "safetensors"] | None,
        About(FORM, "The file format of the single layout."),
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
    dtype: Annotated[
        FloatType | None,
        About(FORM, "Cast the weights, or dequantise FP8 ones."),
    ] = None
    cast_all: Annotated[
        bool, About(FORM, "Also cast what jobs keep in float32, such as routers.")
    ] = False
    reset_rng: Annotated[bool, About(FORM, "Leave out the saved random state.")] = False

    rules: Annotated[
        AnyPath | None, About(MODEL, "A file of renames, fusions and other changes of form.")
    ] = None
    merge_lora: Annotated[
        AnyPath | None, About(MODEL, "A LoRA adapter to add to the weights. It may be the source.")
    ] = None
    lora_alpha: Annotated[Number, About(MODEL, _ALPHA_HELP)] = None
    from_ema: Annotated[bool, About(MODEL, "Take the weights from the EMA state.")] = False
    dst_vocab_size: Annotated[Count, About(MODEL, "Pad or trim the vocabulary.")] = None
    replicas: Annotated[
        Literal["first", "mean"] | None,
        About(MODEL, "What to take where the ranks' copies of a tensor differ."),
    ] = None
    shared_copy: Annotated[
        Literal["first", "last"] | None,
        About(MODEL, "Which stage's copy of a shared layer is used, where nothing shows it."),
    ] = None

    temp_dir: Annotated[
        AnyPath | None,
        About(RUN, "Where the small per-layer index files go."),
    ] = None
    keep_temp: Annotated[bool, About(RUN, "Keep the per-layer files.")] = False

    def list_auxiliary_inputs(self) -> list[Location]:
        """Returns the paths that the run reads besides the source, including the user's code."""
        paths = super().list_auxiliary_inputs()
        for function in (self.model, self.inputs):
            if code_file := find_code_file(function or ""):
                paths.append(code_file)
        return paths


@dataclass(frozen=True)
class AverageOptions(AdaptOptions):
    """These are the options of average, which writes the mean of several checkpoints."""

    src_path: Annotated[
        AnyPath | Sequence[AnyPath],
        About(PATHS, "The checkpoints, or with --last a run's folder. Default: this folder."),
    ] = "."
    _: KW_ONLY
    last: Annotated[Count, About(_AVERAGING, "Take so many of the run's last saves.")] = None
    weights: Annotated[
        str | Sequence[float] | None,
        About(_AVERAGING, "How much each source counts, as 1,2,5. Default: all alike."),
    ] = None
    ema: Annotated[
        Number, About(_AVERAGING, "Take a moving average with this decay, in the order of steps.")
    ] = None
    keep_optimizer: Annotated[
        bool, About(_AVERAGING, "Keep the last save's optimizer state, so that training goes on.")
    ] = False

    # An average does not take these options of adapt.
    weights_only: bool = field(default=False, init=False)
    merge_lora: None = field(default=None, init=False)
    lora_alpha: None = field(default=None, init=False)
    from_ema: bool = field(default=False, init=False)


@dataclass(frozen=True)
class PeekOptions(Hints):
    """These are the options of peek, which says what a checkpoint holds."""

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
class FamilyOptions(Hints):
    """These are the options of family, which drafts a family file for a checkpoint's model."""

    path: Annotated[
        AnyPath | Sequence[AnyPath], About(PATHS, "A checkpoint. Default: this folder.")
    ] = "."
    _: KW_ONLY
    model: Annotated[
        Text,
        About(DEGREES, "The function that builds the model, as FILE.py:FUNCTION. It is then run."),
    ] = None
    inputs: Annotated[Text, About(DEGREES, _INPUTS_HELP)] = None
    dst_mp: Annotated[
        Count,
        About(
            DEGREES,
            "A tensor degree to run the model at, besides the checkpoint's. Default: 2 for a "
            "checkpoint of mp=1.",
            "dst_tp",
        ),
    ] = None


@dataclass(frozen=True)
class VerifyOptions(Hints):
    """These are the options of verify, which compares two checkpoints or checks one."""

    src: Annotated[AnyPath | Sequence[AnyPath], About(PATHS, "A checkpoint.")]
    dst: Annotated[
        AnyPath | None, About(PATHS, "What it was converted to. Without it, SRC is checked alone.")
    ] = None
    _: KW_ONLY
    paddle: Annotated[bool, About("Checks", "Also open each target file with Paddle.")] = False
    weights_only: Annotated[bool, About("Checks", "Compare the weights alone.")] = False
    model: Annotated[Text, About("Checks", _MODEL_HELP)] = None
    run: Annotated[bool, About("Checks", "Also compare what the two models compute.")] = False
    inputs: Annotated[Text, About("Checks", _INPUTS_HELP)] = None
    python: Annotated[
        AnyPath | Sequence[AnyPath] | None,
        About("Checks", "For --run, a Python that has a model's library. It may be repeated."),
    ] = None
    base: Annotated[
        AnyPath | None, About("Checks", "For --run, the model on which an adapter is run.")
    ] = None
    job: Annotated[
        AnyPath | None, About("Checks", "The arguments of the target job, to check DST against.")
    ] = None
    gpus: Annotated[Count, About("Checks", _GPUS_HELP)] = None
    like: Annotated[
        AnyPath | None, About("Checks", "A checkpoint of the target job, to check DST against.")
    ] = None
    rules: Annotated[
        AnyPath | None, About(MODEL, "The rules that made DST. Default: those in its manifest.")
    ] = None
    merge_lora: Annotated[
        AnyPath | None,
        About(MODEL, "The adapter that was merged into DST."),
    ] = None
    lora_alpha: Annotated[Number, About(MODEL, _ALPHA_HELP)] = None
    averaged: Annotated[
        AnyPath | Sequence[AnyPath] | None,
        About(MODEL, "Each other source of an average, in order. Default: those in its manifest."),
    ] = None
    tolerance: Annotated[Number, About("Checks", "Accept absolute differences up to this.")] = None


@dataclass(frozen=True)
class SplitOptions(RunOptions):
    """These are the options of split, which writes each inference rank's weights."""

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
    cast_all: Annotated[
        bool, About(MODEL, "Also cast what jobs keep in float32, such as routers.")
    ] = False


@dataclass(frozen=True)
class PlanOptions(Hints):
    """These are the options of plan, which lists the jobs that can start on a number of GPUs."""

    checkpoint: Annotated[
        AnyPath | Sequence[AnyPath], About(PATHS, "The checkpoint. Default: this folder.")
    ] = "."
    _: KW_ONLY
    gpus: Annotated[int, About("Planning", "The number of GPUs that the new job has.")]
    job: Annotated[
        AnyPath | None,
        About("Planning", "The old job's YAML or JSON. Default: the checkpoint's own arguments."),
    ] = None
    src_gpus: Annotated[
        Count, About("Planning", "The old job's GPUs, where the checkpoint does not show them.")
    ] = None
    gpu_memory: Annotated[
        Text, About("Planning", "The most that weights and optimizer state may take, as 80GB.")
    ] = None
    choose: Annotated[
        Count, About("Planning", "The number of the plan to take. Default: the first.")
    ] = None
    write_job: Annotated[
        AnyPath | None, About("Planning", "Write --job's file here, with the plan's settings.")
    ] = None
    overwrite: Annotated[bool, About("Planning", "Replace the file of --write_job.")] = False
