"""The arguments that a training job is started with, whatever its library calls them.

They come from the job's YAML or JSON file, or from the training_args.bin that a Trainer saves. A
setting that the file leaves out has its library's default here.

The *world size* is the number of ranks, or GPUs, which is dp × sharding × mp × sep × pp. Expert
and context parallelism (ep and cp) add no ranks. A launcher gives the world size, so a file does
not state it. A file leaves one degree *open* instead, and that degree takes the remaining ranks.
"""

from __future__ import annotations

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from .job import Degrees
from .sharding import ShardingKind

OpenDegree = Literal["dp", "sharding"]


class Batch(Struct, frozen=True, kw_only=True):
    """This says how many samples a job takes in one step."""

    micro_batch_size: int
    """This many samples go through one copy of the model at a time."""
    accumulation_steps: int | None
    """This many micro-batches make a step. It is None if it follows from `fixed_global_size`."""
    fixed_global_size: int | None = None
    """Some jobs are given their global batch size, and work out their accumulation steps."""


class NeededSwitch(Struct, frozen=True, kw_only=True):
    """The job starts with `degree` above 1 only if the switch `name` is set to `is_on`."""

    degree: str
    name: str
    is_on: bool
    cause: str
    """This quotes the arguments that demand it."""


class JobArguments(Struct, frozen=True, kw_only=True):
    """These are the arguments that bear on a job's checkpoints and on its place in the data."""

    origin: str
    """This is the path of the file that they were read from, for messages."""
    libraries: tuple[str, ...]
    """These libraries all accept the arguments as they are spelled. The likeliest comes first."""
    keys: dict[str, str] = {}
    """This maps each setting, such as "mp", to its key in the file, or to the key it would have.

    A key inside a section has a path with dots, such as `Distributed.mp_degree`.
    """

    stated_settings: frozenset[str] = frozenset()
    """The file gives these settings itself. The others have their defaults."""

    written_keys: dict[str, str] = {}
    """This maps the lower-case name of each argument in the file to its key as written there."""

    degrees: Degrees = Degrees()
    """An open degree counts as 1 here."""
    open_degree: OpenDegree | None = None
    """This is None once the world size is known, as it is in a training_args.bin."""
    states_vp: bool = True
    """This is false if the arguments leave vp to the model's config. It then counts as 1."""
    sep: int = 1
    cp: int = 1
    degrees_held_at_one: dict[str, str] = {}
    """For each degree that must be 1, this quotes the arguments that demand it."""
    needed_switches: tuple[NeededSwitch, ...] = ()
    needs_hybrid: str = ""
    """This quotes any arguments which demand that some degree besides dp is above 1."""
    batch: Batch | None = None
    eval_batch_size: int | None = None
    """This is the micro-batch size of a job that evaluates, if a pipeline would restrict it."""

    sharding_kind: ShardingKind | None = None
    """The job shards in this way at a sharding degree above 1. With None, sharding is off."""
    bucket_mb: int | None = None
    """This is the size of the buckets of sharding V2, unless the job leaves it to Paddle."""
    pipe_settings: dict[str, str | int] = {}
    """These settings of the pipeline's cut, such as `pp_seg_method`, go into the model's config."""
    switches: frozenset[str] = frozenset()
    """These are the on-or-off arguments that are on, such as `use_expert_parallel`."""
    switches_off: frozenset[str] = frozenset()
    """These are the on-or-off arguments that are explicitly off, and not merely left out."""

    layout: str | None = None
    """The job resumes from checkpoints of this layout."""
    dtype: str | None = None
    """This is the type of the job's weights, if the arguments settle it."""
    spreads_weights: bool = False
    """This is set if each sharding rank loads only a share of the weights from per-rank files."""
    deals_experts_over_dp: bool = False
    """This is set if, without ep, each data-parallel rank has experts of its own."""
    has_sequence_parallel: bool = False
    lora_arguments: str = ""
    """This quotes any arguments that make the job train a LoRA."""
    unwritten_rank_files: str = ""
    """This quotes any arguments that give per-rank files a form which pp-adapt does not write."""
    unsupported: str = ""
    """This quotes any arguments with which pp-adapt cannot tell what the job loads."""
    num_heads: int | None = None
    model_path: str | None = None
    """This is the job's `model_name_or_path`. It is never taken from a checkpoint."""

    @property
    def library(self) -> str:
        return self.libraries[0]

    @property
    def world_size(self) -> int:
        """With an open degree, this is the fewest ranks that the job can start on."""
        return self.degrees.world_size * self.sep

    @property
    def data_rank_count(self) -> int:
        """This many ranks read different samples. The ranks of a cp group share theirs."""
        return max(self.degrees.dp * self.degrees.sharding // self.cp, 1)

    @property
    def accumulation_steps(self) -> int | None:
        """This is None if the batch is unknown, or depends on a degree that is still open."""
        if self.batch is None:
            return None
        if self.batch.fixed_global_size is None:
            return self.batch.accumulation_steps
        if self.open_degree:
            return None
        samples_at_a_time = self.batch.micro_batch_size * self.data_rank_count
        return self.batch.fixed_global_size // samples_at_a_time

    @property
    def global_batch_size(self) -> int | None:
        """This is None if the batch is unknown, or depends on a degree that is still open."""
        if self.batch is None:
            return None
        if self.batch.fixed_global_size is not None:
            return self.batch.fixed_global_size
        if self.open_degree or self.batch.accumulation_steps is None:
            return None
        return self.batch.micro_batch_size * self.batch.accumulation_steps * self.data_rank_count

    def get_key(self, setting: str) -> str:
        """Returns the key by which a message names one of the settings."""
        return self.keys.get(setting, setting)

    def replace_degrees(self, **degrees: int) -> JobArguments:
        return replace(self, degrees=replace(self.degrees, **degrees))
