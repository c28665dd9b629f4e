"""This is the schema of library files, which are YAML.

A *library* is a way of building models, such as PaddleNLP. A *family* describes one architecture,
and a *build* holds what is particular to one family in one library. schema.py has those two.

A *Trainer* is a library's training loop class, and a *layout* is a format of checkpoint files. The
degrees of tensor, pipeline and expert parallelism are mp, pp and ep.
The *config* is the model's config.json.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from .argument_schema import Spelling
from .schema import Build, PipeClass


@dataclass(frozen=True)
class ModelClasses:
    """This says how `verify --run` finds a library's class for a model type, and imports it."""

    endings: list[str] = field(default_factory=list)
    """The class has the first of these endings that any class of the model type has."""
    gpu_modules: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)
    """These modules are replaced by placeholders, whose classes have the listed attributes."""
    rank_setting: str = ""
    """This is the config's key for the tensor-parallel rank."""
    cannot_run: str = ""
    """This is the reason why none of the library's classes can be run, if none can."""


@dataclass(frozen=True)
class Stacking:
    """This describes the two tensors in which a library can hold all of a layer's experts."""

    flag: str
    """This flag of the config asks for the stacks."""
    gate_and_up: str
    """This ends the key of the stack of gate and up projections."""
    down: str
    """This ends the key of the stack of down projections."""
    unsupported_flag: str = ""
    """Under this flag of the config the stacks are arranged in a way that is not converted."""


@dataclass(frozen=True)
class Launch:
    """These are the arguments that a Trainer needs besides its degrees, with their values."""

    sharding: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each kind of sharding, these arguments enable it."""
    bucket_size: str = ""
    """This is the name of the argument for the bucket size of sharding stage 1 V2."""
    with_ep: dict[str, str] = field(default_factory=dict)
    """These arguments are needed at ep > 1."""
    shards_experts_only_as_v2: bool = False
    """This is set if a job with both ep and sharding must use stage 1 V2."""
    switches_needing_mp: list[str] = field(default_factory=list)
    """These switches must be off at mp = 1."""
    layouts: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each layout of a checkpoint, these arguments make the Trainer load it."""
    without_optimizer: dict[str, str] = field(default_factory=dict)
    """These arguments let it resume from a checkpoint that has no optimizer state."""
    flag_requiring_sharding: str = ""
    """This names a config flag that requires sharding if the job has more than one rank."""


@dataclass(frozen=True)
class Library:
    """A library is a way of building models, whatever their architecture."""

    title: str
    """This is its name in messages."""
    extends: str = ""
    """This names another library, from which it inherits every field it does not set."""
    package: str = ""
    """Its model classes are in this Python package, by which a live model is recognised."""
    trainer: bool = False
    """This is set if it has a Trainer."""
    layout: str = ""
    """Its Trainer saves in this layout by default."""
    root: str = ""
    """This is the first component of its keys, where `{family}` stands for the family's name."""
    head: Literal["vocab_by_hidden", "hidden_by_vocab"] = "vocab_by_hidden"
    """These are the axes of its output layer's weight."""
    vocab_multiple: int = 0
    """It pads the vocabulary to a multiple of this number times mp."""
    config_mark: str = ""
    """It writes this key into every config, so the key shows which library saved a model."""
    runtime_settings: list[str] = field(default_factory=list)
    """These globs match the settings that affect how a model runs, but not its results."""
    arguments: dict[str, str] = field(default_factory=dict)
    """For each degree of parallelism, this is the name of its Trainer's argument."""
    spellings: list[Spelling] = field(default_factory=list)
    """These say how its jobs' arguments are read. That of its present release comes first."""
    launch: Launch = Launch()
    pipe_class: PipeClass | None = None
    stacking: Stacking | None = None
    model_classes: ModelClasses | None = None
    saves_as_pytorch: bool = False
    """Its safetensors files hold linear weights as [out, in]."""
    wraps_in_model_order: bool = False
    """It adds LoRA layers in the model's order, rather than in the order of `target_modules`."""
    cannot_split_adapters: bool = False
    """Its Trainer fails on adapter files that hold several tensor ranks' parts."""
    has_expert_degree: bool = False
    """Its Trainer has an ep degree, which divides the experts over the ranks of a stage."""
    builds_experts_by_ep: bool = False
    """At ep > 1 it uses other classes for the layers that have experts."""
    keeps_float32_weights: bool = False
    """Its models keep the weights that a family marks `float32` in float32."""
    reads_pickled_state: bool = False
    """Its Trainer reads trainer_state.bin, as well as trainer_state.json."""
    loads_unified_by_resuming: bool = False
    """Its users load the `unified` layout through the Trainer, even with no optimizer state."""
    is_default_for_unknown_models: bool = False
    """It is the default library for a Trainer's checkpoint with its `layout` or `config_mark`."""
    block_offset_setting: str = ""
    """It adds the value of this key of the config to the number of each block."""
    builds: Build = field(default_factory=Build)
    """These are the defaults for every family that it builds. A family can override them."""
