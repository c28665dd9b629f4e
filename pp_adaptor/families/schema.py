"""The schemas of family and library files. docs/family-files.md explains each field."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from ..conventions import fused
from ..conventions.windows import WindowRule
from ..model.model import Heads
from ..model.rule import FusedOrder


@dataclass(frozen=True)
class TensorRule:
    match: list[str]
    split: Literal["column", "row", "vocab", "replicated"]
    fused: FusedOrder | None = None
    ungrouped: FusedOrder | None = None
    parts: list[str] = field(default_factory=list)
    never_fused: bool = False
    config_flag: str = ""
    heads: Literal["query", "kv"] | None = None
    vocabulary: bool = False
    whole_if_indivisible: bool = False
    float32: bool = False
    name: str = "linear"
    trainer_name: str = ""
    trainer_pipe_name: str = ""

    def order(self, heads: Heads | None) -> FusedOrder | None:
        is_ungrouped = heads is not None and heads.query == heads.kv
        order = self.ungrouped if self.ungrouped and is_ungrouped else self.fused
        return order and fused.named(order)

    def __post_init__(self) -> None:
        if self.fused and self.split not in ("column", "replicated"):
            raise ValueError("only a column or replicated tensor can be fused")
        order = self.order(None)
        if self.parts and len(self.parts) != (fused.part_count(order) if order else 0):
            raise ValueError("gate_then_up has two parts, and the other fused orders have three")


@dataclass(frozen=True)
class Entry:
    model: str
    entry: str = ""
    blocks: bool = False


@dataclass(frozen=True)
class TiedHead:
    table: str
    head: str = "lm_head.weight"
    by_default: bool = False
    pipe_keeps_table_key: bool = False
    shared: str = "embed"


@dataclass(frozen=True)
class ConfigKey:
    key: str
    theirs: str = ""
    default: Any = None
    their_default: Any = None
    width_of: str = ""
    rows_of: str = ""
    blocks_with: str = ""


@dataclass(frozen=True)
class HuggingFace:
    model_type: str
    architecture: str
    keys: dict[str, str] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    transposed: list[str] = field(default_factory=list)
    fused: dict[str, FusedOrder] = field(default_factory=dict)
    fuse_on_import: bool = False
    ignored: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)
    config: list[ConfigKey] = field(default_factory=list)
    their_fixed: dict[str, Any] = field(default_factory=dict)
    our_fixed: dict[str, Any] = field(default_factory=dict)
    rope_by_layer: dict[str, str] = field(default_factory=dict)
    remote_code: bool = False
    defaults: dict[str, Any] = field(default_factory=dict)
    ignores: dict[str, Any] = field(default_factory=dict)
    agrees_only_at: dict[str, list[Any]] = field(default_factory=dict)
    windows: WindowRule | None = None


@dataclass(frozen=True)
class ServingRule:
    match: list[str]
    cut: Literal["rows", "columns", "heads"] | None = None
    by: Literal["attn", "moe", "embed"] | None = None
    into: str = ""
    heads: str = ""
    head_parts: list[str] = field(default_factory=list)
    part: int = 0
    transpose: bool = False
    stack: str = ""

    def __post_init__(self) -> None:
        if bool(self.cut) != bool(self.by):
            raise ValueError("cut and by go together")
        if self.cut == "heads" and not (self.heads and 0 <= self.part < len(self.head_parts)):
            raise ValueError("cut: heads needs heads, head_parts and a part among them")
        if self.stack and not self.into:
            raise ValueError("stack needs into")


@dataclass(frozen=True)
class Serving:
    layers: str
    layer_count: str
    tensors: list[ServingRule]


@dataclass(frozen=True)
class Build:
    """What is particular to one architecture in one library."""

    root: str = ""
    architecture: str = ""
    keys: dict[str, str] = field(default_factory=dict)
    fused: list[str] = field(default_factory=list)
    untransposed: list[str] = field(default_factory=list)
    extra_block: str = ""
    tensors: list[TensorRule] = field(default_factory=list)
    whole_if_indivisible: list[str] = field(default_factory=list)
    config_flags: dict[str, str] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)
    computes_with: dict[str, Any] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)
    pipe_names: dict[str, str] = field(default_factory=dict)
    ep_names: dict[str, str] = field(default_factory=dict)
    order: list[str] = field(default_factory=list)
    order_with_mp: list[str] = field(default_factory=list)
    assumed_with_mp: str = ""
    block_class: str = ""
    mtp_class: str = ""
    seg_method: str = ""
    splits_experts_always: bool = False
    flat_config: bool = False
    warning: str = ""
    warning_with_mp: str = ""
    saves_turned: list[str] = field(default_factory=list)
    old_imports: bool = False
    ignores: dict[str, Any] = field(default_factory=dict)
    ignores_without_ep: dict[str, Any] = field(default_factory=dict)
    ignores_with: dict[str, dict[str, Any]] = field(default_factory=dict)
    agrees_only_at: dict[str, list[Any]] = field(default_factory=dict)
    derives_head_dim: bool = False
    windows: WindowRule | None = None
    ignores_nested_rope: bool = False
    rope_scalings: list[str] = field(default_factory=list)
    rope_kind_key: Literal["rope_type", "type"] | None = None
    scaling_key: Literal["rope_scaling", "rope_scaling_type", "rope_parameters"] | None = None
    rope_factor: Literal["as_written", "from_lengths"] | None = None
    shares_rope: bool = False


@dataclass(frozen=True)
class Stacking:
    """The two tensors that hold all of a layer's experts, where the config's flag asks for that."""

    flag: str
    gate_and_up: str
    down: str
    unknown_with: str = ""
    """A config flag with which they are arranged in another way, which is not converted."""


@dataclass(frozen=True)
class PipeClass:
    """How a library's Pipe models list their entries, and choose Paddle's seg_method."""

    method: str
    block_class: str
    after_blocks: list[Literal["empty", "mtp", "norm"]]
    """What stands between the blocks and the output layer, in order."""
    mtp_class: str = ""
    uniform_unless_pp_divides: list[Literal["blocks", "empty"]] = field(default_factory=list)
    method_setting: str = ""
    head_setting: str = ""
    tail_setting: str = ""
    counts_mtp_with: str = ""
    mtp_takes_empty_places: bool = False


@dataclass(frozen=True)
class Launch:
    """The arguments that a Trainer needs besides its degrees, with their values."""

    sharding: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each kind of sharding."""
    bucket_size: str = ""
    with_ep: dict[str, str] = field(default_factory=dict)
    layouts: dict[str, dict[str, str]] = field(default_factory=dict)
    without_optimizer: dict[str, str] = field(default_factory=dict)
    needs_sharding: str = ""
    """A config flag that it accepts on several ranks only together with sharding."""


@dataclass(frozen=True)
class Library:
    """A way of building models, whatever their architecture."""

    title: str
    extends: str = ""
    package: str = ""
    trainer: bool = False
    layout: str = ""
    root: str = ""
    head: Literal["vocab_by_hidden", "hidden_by_vocab"] = "vocab_by_hidden"
    vocab_multiple: int = 0
    config_mark: str = ""
    own_settings: list[str] = field(default_factory=list)
    arguments: dict[str, str] = field(default_factory=dict)
    launch: Launch = Launch()
    pipe_class: PipeClass | None = None
    saves_as_pytorch: bool = False
    wraps_in_model_order: bool = False
    cannot_split_adapters: bool = False
    """Its Trainer fails on adapter files that hold several tensor ranks' parts."""
    has_expert_degree: bool = False
    """Its Trainer has an ep degree, which divides the experts over the ranks of a stage."""
    builds_experts_by_ep: bool = False
    """With ep, it builds the layers that have experts of other classes than without."""
    keeps_float32_weights: bool = False
    """Its models keep the weights that a family marks `float32` in that type."""
    reads_pickled_state: bool = False
    """Its Trainer reads trainer_state.bin, as well as trainer_state.json."""
    loads_unified_by_resuming: bool = False
    """Its users load a unified checkpoint through the Trainer, even one of weights alone."""
    claims_unknown_models: bool = False
    """A Trainer's checkpoint in its `layout` or with its `config_mark` is its own by default."""
    first_block: str = ""
    stacking: Stacking | None = None
    builds: Build = Build()


@dataclass(frozen=True)
class FamilyFile:
    """Once a Build has been applied, the fields of the same names hold its values."""

    name: str
    extends: str = ""
    model_types: list[str] = field(default_factory=list)
    signature: list[str] = field(default_factory=list)
    root: str = ""
    architecture: str = ""
    vocab_multiple: int = 0
    tensors: list[TensorRule] = field(default_factory=list)
    order_with_mp: list[str] = field(default_factory=list)
    assumed_with_mp: str = ""
    pipeline: list[Entry] = field(default_factory=list)
    pipe_class: PipeClass | None = None
    tied: TiedHead | None = None
    huggingface: HuggingFace | None = None
    serving: Serving | None = None
    libraries: dict[str, Build] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.pipeline and sum(entry.blocks for entry in self.pipeline) != 1:
            raise ValueError("exactly one entry of pipeline must have blocks: true")
