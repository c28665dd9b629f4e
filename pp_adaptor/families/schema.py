"""This is the schema of family files, which are YAML. library_schema.py has that of library files.

A *family* describes one architecture, such as Llama. A *library* is a way of building models, such
as PaddleNLP. A *build* holds what is particular to one family in one library.

A *pattern*, such as `experts.*.up_proj`, matches consecutive components of a state dict key, and *
matches any one. A *tensor name*, such as `linear_3.w_0`, identifies a parameter in Paddle's
optimizer. The degrees of tensor, pipeline and expert parallelism are mp, pp and ep. MTP is
multi-token prediction.

An *entry* is one item of a pipeline's list of layers, and a *block* is a transformer layer. An
*empty layer* is a placeholder entry without parameters. The *config* is the model's config.json.
A *Trainer* is a library's training loop class, and a *layout* is a format of checkpoint files.
An *import* converts a model from Hugging Face's transformers, and an *export* converts to it.

docs/reference/family-files.md explains the same fields to users.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from ..conventions.fused import count_fused_parts, resolve_order_alias
from ..conventions.sizes import check_formulas
from ..conventions.windows import WindowRule
from ..model.model import Heads
from ..model.rule import FusedOrder
from ..model.splitting import check_stretches

PLAIN_ROOT = "model"
"""A family file describes its architecture with this as the first component of its keys."""

Workaround = Literal[
    "cumsum_keeps_dtype",
    "where_gives_columns",
    "experts_as_in_training",
    "local_head_count",
    "flat_rope_tables",
    "routing_without_kernels",
]
"""These get a model past code that cannot run on CPUs. live/runner/ explains each."""

Task = Literal["SequenceClassification", "TokenClassification"]
"""These are the tasks of a classifier, as they end the name of its class in every library."""

RENAMED_FIELDS = {
    "theirs": "transformers_key",
    "their_default": "transformers_default",
    "blocks_with": "count_of_blocks_with",
    "their_fixed": "fixed_in_paddle",
    "our_fixed": "fixed_in_transformers",
    "computes_with": "fixed_settings",
    "extra_block": "mtp_block_key",
    "saves_turned": "saves_transposed",
    "old_imports": "imports_as_in_0_1_0",
    "own_settings": "runtime_settings",
    "first_block": "block_offset_setting",
    "unknown_with": "unsupported_flag",
}
"""Files may still use the field names of version 0.2.0. This gives the present name for each."""


@dataclass(frozen=True)
class TensorRule:
    """A rule says how tensor parallelism splits some sublayers, and how they are named."""

    match: list[str]
    """These are the patterns of the sublayers or tensors that the rule covers."""
    split: Literal["column", "row", "vocab", "replicated", "axis"]
    """A weight of [in, out] is split on its last axis by `column`, and on its first by `row`."""
    fused: FusedOrder | None = None
    """If the tensor holds several sublayers side by side, this is their order."""
    ungrouped: FusedOrder | None = None
    """This order replaces `fused` in a model that has as many KV heads as query heads."""
    parts: list[str] = field(default_factory=list)
    """These are the separate sublayers that the fused one replaces."""
    never_fused: bool = False
    """This keeps the sublayers separate, even if they are named like parts of a fused one."""
    config_flag: str = ""
    """This key of the config asks the library to fuse the sublayer."""
    heads: Literal["query", "kv"] | None = None
    """mp must divide the number of attention heads of this kind."""
    vocabulary: bool = False
    """This is set if one axis is the vocabulary, as in an output layer."""
    whole_if_indivisible: bool = False
    """This is set if every rank holds the whole tensor where mp does not divide it."""
    float32: bool = False
    """This is set if jobs train the tensor in float32, whatever the model's dtype."""
    name: str = "linear"
    """This is the prefix of its tensor names, such as `linear` for `linear_3.w_0`.

    It may also be a template such as `moe_gate_{n}`, where {n} is Paddle's counter and {layer} is
    the block's number. If it is empty, the family cannot generate the sublayer's tensor names.
    """
    trainer_name: str = ""
    """This replaces `name` in a library that has a Trainer."""
    trainer_pipe_name: str = ""
    """This replaces `name` and `trainer_name` in the pipeline model of a library with a Trainer."""
    axis: int | None = None
    """With `split: axis`, this is the axis that is split, counting from 0."""
    widths: list[int] = field(default_factory=list)
    """These are the relative widths of the sections of the axis, each split by itself."""
    most_parts: list[int] = field(default_factory=list)
    """Each section has at most this many parts, which further ranks repeat, or 0 for no limit."""
    whole_at: int = 0
    """Every rank holds the whole tensor at this degree, and at its multiples."""
    half: bool = False
    """This is set if a half-precision job holds it in that type, though it is published wider."""
    widths_from: list[str] = field(default_factory=list)
    """These stand for `widths` where those depend on the config. Each is a formula of settings."""
    head_count: str = ""
    """mp must divide this formula of settings, which counts heads other than those of `heads`."""

    def __post_init__(self) -> None:
        check_formulas([*self.widths_from, self.head_count or "1"])
        if self.widths_from and (self.widths or self.most_parts):
            raise ValueError("widths_from cannot go with widths or most_parts")
        if (self.split == "axis") != (self.axis is not None):
            raise ValueError("split: axis and an axis go together")
        if min(self.axis or 0, self.whole_at) < 0:
            raise ValueError("axis and whole_at cannot be negative")
        has_widths = bool(self.widths or self.widths_from)
        if has_widths and (self.fused or self.split in ("vocab", "replicated")):
            raise ValueError("widths cannot go with fused, nor with a vocab or replicated split")
        if self.most_parts and self.fused:
            raise ValueError("most_parts goes with widths, and not with fused")
        check_stretches(tuple(self.widths or [1]), tuple(self.most_parts))
        if self.fused and self.split not in ("column", "replicated"):
            raise ValueError("only a column or replicated tensor can be fused")
        order = self.choose_fused_order(heads=None)
        if self.parts and (order is None or len(self.parts) != count_fused_parts(order)):
            raise ValueError("gate_then_up has two parts, and the other fused orders have three")

    @property
    def has_row_for_each_token(self) -> bool:
        """The weight is [vocabulary, hidden], as a word table is even where no rank splits it."""
        is_embedding = self.name.endswith("embedding")
        return self.split == "vocab" or (self.vocabulary and is_embedding)

    def choose_fused_order(self, heads: Heads | None) -> FusedOrder | None:
        """Returns the order in a model with these heads, or None if the tensor is not fused."""
        if self.ungrouped and heads is not None and heads.query == heads.kv:
            return resolve_order_alias(self.ungrouped)
        if self.fused:
            return resolve_order_alias(self.fused)
        return None


@dataclass(frozen=True)
class Rearrangement:
    """This says how a library makes its own tensors of plain ones, along their last axis.

    The plain tensors are laid side by side, reordered by `grid`, and cut into the built ones. A
    size is a formula of the config's settings, as conventions/sizes.py describes.
    """

    plain: list[str]
    """These are the patterns of the sublayers or tensors in the family's plain form."""
    built: list[str] = field(default_factory=list)
    """These take their place, before the library's `keys` apply. By default they are the same."""
    widths: list[str] = field(default_factory=list)
    """These are the relative widths of the tensors that are several. By default they are equal."""
    grid: list[str] = field(default_factory=list)
    """The axis is [groups, rows, columns] of equal cells, and becomes [groups, columns, rows]."""

    def __post_init__(self) -> None:
        check_formulas(self.widths + self.grid)
        fewer, more = sorted([len(self.plain), len(self.built or self.plain)])
        if fewer != 1:
            raise ValueError("either plain or built must be a single pattern")
        if len(self.widths) not in (0, more) or len(self.grid) not in (0, 3):
            raise ValueError("widths needs a size for each tensor, and grid needs three")


@dataclass(frozen=True)
class FamilyEntry:
    """This says which part of the unpipelined model makes one entry of a pipeline."""

    model: str
    """This is the prefix of the part's keys in the unpipelined model."""
    entry: str = ""
    """This replaces that prefix in the keys of the pipeline entry."""
    blocks: bool = False
    """This is set on the list of transformer blocks, each of which is an entry of its own."""


@dataclass(frozen=True)
class TiedHead:
    """This describes an output layer, or head, that can be the same tensor as the embedding."""

    table: str
    """This is the key of the embedding."""
    head: str = "lm_head.weight"
    """This is the key of the output layer's weight."""
    by_default: bool = False
    """This is set if the two are tied where the config does not say."""
    pipe_keeps_table_key: bool = False
    """This is set if a pipeline's last stage saves its copy under the table's key."""
    shared: str = "embed"
    """This is the name of the shared layer that holds the table in a PipelineLayer."""


@dataclass(frozen=True)
class ConfigKey:
    """This describes a setting whose key or default differs between Paddle and transformers."""

    key: str
    """This is the setting's key in Paddle's config."""
    transformers_key: str = ""
    """This is its key in transformers' config, if that differs from `key`."""
    default: Any = None
    """This is its value where Paddle's config leaves it out."""
    transformers_default: Any = None
    """This is its value where transformers' config leaves it out, if not `default`."""
    width_of: str = ""
    """The value can be inferred as the number of columns of the matrix with this pattern."""
    rows_of: str = ""
    """The value can be inferred as the number of rows of the matrix with this pattern."""
    count_of_blocks_with: str = ""
    """The value can be inferred as the number of blocks that have this sublayer."""
    cannot_be_null: bool = False
    """This is set if an export must leave it out where it has no value."""


@dataclass(frozen=True)
class RopeHalves:
    """A setting makes RoPE pair a head's two halves, where transformers pairs neighbours."""

    setting: str
    sublayers: list[str]
    """RoPE rotates the outputs of these sublayers, so an export interleaves each head's halves."""
    model_type: str = ""
    """If this is set, only a model of this type obeys the setting."""

    def is_on(self, config: dict[str, Any] | None) -> bool:
        if not config or not config.get(self.setting):
            return False
        return self.model_type in ("", config.get("model_type"))


@dataclass(frozen=True)
class LayerSetting:
    """Paddle reads this setting where transformers may save only a list of its layers' types."""

    key: str
    types: str
    """This is the key of that list."""
    count_of: str = ""
    """The setting is the number of layers of this type."""
    values_in: str = ""
    """Or it lists a value for each layer. This setting has those by type, and any other is 0."""

    def __post_init__(self) -> None:
        if bool(self.count_of) == bool(self.values_in):
            raise ValueError("give either count_of or values_in")


@dataclass(frozen=True)
class HuggingFace:
    """This says how the architecture in Hugging Face's transformers differs from Paddle's."""

    model_type: str
    """This is the `model_type` in transformers' config."""
    architecture: str
    """This is the name of the model's class in transformers."""
    keys: dict[str, str] = field(default_factory=dict)
    """This maps patterns in Paddle's keys to their replacements in transformers' keys."""
    classifiers: list[str] = field(default_factory=list)
    """These are transformers' classes that label a sequence or its tokens."""
    aliases: dict[str, str] = field(default_factory=dict)
    """This maps other forms of transformers' keys to the usual ones."""
    transposed: list[str] = field(default_factory=list)
    """These weights are [out, in] in transformers."""
    fused: dict[str, FusedOrder] = field(default_factory=dict)
    """These sublayers are fused in transformers too, each in this order."""
    stacks: Literal["in_by_out", "out_by_in"] | None = None
    """The model is published with its experts in stacks, and each matrix has these axes."""
    mtp_blocks: str = ""
    """The MTP blocks are numbered from 0 under this prefix, and not after the other blocks."""
    omits_root: bool = False
    """This is set if the published keys lack their first component, `model`."""
    fuse_on_import: bool = False
    """This is set if Paddle's model fuses every sublayer that the family can fuse."""
    ignored: list[str] = field(default_factory=list)
    """Keys with these patterns are left out of the converted model."""
    refused: list[str] = field(default_factory=list)
    """A model that has keys with these patterns cannot be exported."""
    config: list[ConfigKey] = field(default_factory=list)
    """These settings differ between the two configs."""
    layer_settings: list[LayerSetting] = field(default_factory=list)
    """An import adds these settings to a config that lacks them."""
    fixed_in_paddle: dict[str, Any] = field(default_factory=dict)
    """Paddle's model hard-codes these values for settings of transformers' config."""
    fixed_in_transformers: dict[str, Any] = field(default_factory=dict)
    """transformers hard-codes these values for settings of Paddle's config."""
    other_defaults: dict[str, Any] = field(default_factory=dict)
    """These are Paddle's defaults, where they are not the values of `fixed_in_transformers`."""
    unread_settings: list[str] = field(default_factory=list)
    """An export leaves out these settings, which change nothing that Paddle's weights compute."""
    required: list[str] = field(default_factory=list)
    """A model cannot be exported unless it has keys with these patterns."""
    router_bias: dict[str, str] = field(default_factory=dict)
    """For the end of a router's key, this ends that of a bias which an export fills with zeros."""
    rope_halves: RopeHalves | None = None
    rope_by_layer: dict[str, str] = field(default_factory=dict)
    """For each type of layer that has its own rope theta, this is the config's key for that."""
    remote_code: bool = False
    """This is set if the published model brings its own code, so the config keeps `auto_map`."""

    # These say how transformers reads the config. Build explains its fields of the same names.
    defaults: dict[str, Any] = field(default_factory=dict)
    hard_coded: dict[str, Any] = field(default_factory=dict)
    portable_values: dict[str, list[Any]] = field(default_factory=dict)
    windows: WindowRule | None = None

    @property
    def has_several_roots(self) -> bool:
        """This is true if the keys may start in several ways, so that no root counts as missing."""
        return bool(self.aliases) and not self.omits_root


@dataclass(frozen=True)
class ServingRule:
    """A serving rule says how some tensors are cut for the ranks of an inference server."""

    match: list[str]
    """These patterns match the ends of the keys that the rule covers."""
    cut: Literal["rows", "columns", "heads"] | None = None
    """Each rank gets an equal share of the rows, columns or heads. With None, it gets them all."""
    by: Literal["attn", "moe", "embed"] | None = None
    """This says which tensor-parallel size to split by: attention, MoE or embedding."""
    into: str = ""
    """The slices of all the patterns are concatenated, and saved under this name."""
    heads: str = ""
    """This is the config's key for a head count that the number of slices must divide."""
    head_parts: list[str] = field(default_factory=list)
    """With `cut: heads`, these are the config's keys for the widths of each head's parts."""
    part: int = 0
    """With `cut: heads`, this is the index of the part to take from each head."""
    transpose: bool = False
    """This is set if the last two axes of the slice are swapped."""
    stack: str = ""
    """This is the config's key for the number of experts, whose slices are then stacked."""

    def __post_init__(self) -> None:
        if bool(self.cut) != bool(self.by):
            raise ValueError("cut and by go together")
        has_valid_part = 0 <= self.part < len(self.head_parts)
        if self.cut == "heads" and not (self.heads and has_valid_part):
            raise ValueError("cut: heads needs heads, head_parts and a part among them")
        if self.stack and not self.into:
            raise ValueError("stack needs into")


@dataclass(frozen=True)
class Serving:
    """This says how `pp-adapt split` cuts a Hugging Face model for an inference server."""

    layers: str
    """This is the prefix before the block numbers in the keys, such as `model.layers`."""
    layer_count: str
    """This is the config's key for the number of blocks. Any further blocks are left out."""
    tensors: list[ServingRule]


@dataclass(frozen=True)
class Build:
    """A build holds what is particular to one architecture in one library."""

    root: str = ""
    """This is the first component of the keys, if it is not the library's usual one."""
    architecture: str = ""
    """This is the name of the model's class."""
    keys: dict[str, str] = field(default_factory=dict)
    """This maps patterns in the family's keys to their replacements in the library's keys."""
    classifiers: dict[str, bool] = field(default_factory=dict)
    """For each of the library's classifier classes, this says whether its last layer has a bias."""
    mtp_block_key: str = ""
    """An MTP layer holds its transformer block under this component."""
    tensors: list[TensorRule] = field(default_factory=list)
    """These rules are added to the family's, and override those with the same patterns."""
    fused: list[str] = field(default_factory=list)
    """The library always fuses these sublayers."""
    config_flags: dict[str, str] = field(default_factory=dict)
    """For a fused sublayer's pattern, this is the key of the config that asks for the fusion."""
    untransposed: list[str] = field(default_factory=list)
    """The model holds these linear weights as [out, in], as PyTorch does."""
    rearranged: list[Rearrangement] = field(default_factory=list)
    """The model joins, cuts or reorders these tensors, before it fuses any."""
    saves_transposed: list[str] = field(default_factory=list)
    """Its safetensors files store these as [out, in]. The default is the same as transformers."""
    whole_if_indivisible: list[str] = field(default_factory=list)
    """Every rank holds these tensors whole where mp does not divide them."""
    splits_experts_always: bool = False
    """This is set if the model has no ep, and splits every expert over the mp ranks."""
    cannot_split: str = ""
    """This is the reason why the model has no form at mp > 1, if it has none."""

    names: dict[str, str] = field(default_factory=dict)
    """For a rule's pattern, this is the prefix of the tensor names."""
    pipe_names: dict[str, str] = field(default_factory=dict)
    """These prefixes replace those of `names` at pp > 1."""
    ep_names: dict[str, str] = field(default_factory=dict)
    """These prefixes replace those of `names` at ep > 1."""
    order: list[str] = field(default_factory=list)
    """The model constructs the sublayers of these patterns in this order, not the family's."""
    order_with_mp: list[str] = field(default_factory=list)
    """This is like `order`, but applies only at mp > 1."""

    has_no_pipe_class: bool = False
    """This is set if the library has no pipeline model of the family, so that its pp must be 1."""
    # These three replace `block_class`, `mtp_class` and `method` of the library's PipeClass.
    block_class: str = ""
    mtp_class: str = ""
    seg_method: str = ""

    assumed_with_mp: str = ""
    """This sentence is printed as an assumption at mp > 1."""
    warning: str = ""
    """This sentence is printed as a warning."""
    warning_with_mp: str = ""
    """This sentence is printed as a warning at mp > 1."""
    imports_as_in_0_1_0: bool = False
    """This is set if imports must write what pp-adapt 0.1.0 did, for backward compatibility."""

    flat_config: bool = False
    """This is set if the language model's settings belong at the top of the config."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """These are the model's defaults for settings that the config omits."""
    switches: dict[str, bool] = field(default_factory=dict)
    """The model has the family's tensors only with these flags, which are off by default."""
    hard_coded: dict[str, Any] = field(default_factory=dict)
    """The model hard-codes these values, whatever the config says."""
    fixed_settings: dict[str, Any] = field(default_factory=dict)
    """This is like `hard_coded`, but every export also writes these values into its config."""
    hard_coded_without_ep: dict[str, Any] = field(default_factory=dict)
    """This is like `hard_coded`, but applies only at ep = 1."""
    hard_coded_with_flag: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For a flag of the config, this is like `hard_coded`, but applies only while it is on."""
    portable_values: dict[str, list[Any]] = field(default_factory=dict)
    """The model matches other libraries only if these settings have one of the listed values."""
    derives_head_dim: bool = False
    """This is set if the model ignores `head_dim`, and divides `hidden_size` by its heads."""
    windows: WindowRule | None = None
    """This says which layers have a sliding window. By default they follow transformers."""
    ignores_nested_rope: bool = False
    """This is set if the model does not read `rope_parameters`."""
    needs_nested_rope: bool = False
    """An import also writes `rope_parameters`, since the model finds its mrope only there."""
    rope_scalings: list[str] = field(default_factory=list)
    """If any are listed, the model reads only these kinds of rope scaling."""
    rope_kind_key: Literal["rope_type", "type"] | None = None
    """The model looks for the kind of a rope scaling under this key."""
    scaling_key: Literal["rope_scaling", "rope_scaling_type", "rope_parameters"] | None = None
    """The model looks for a rope scaling under this key of the config."""
    rope_factor: Literal["as_written", "from_lengths"] | None = None
    """With `from_lengths`, the factor is `max_position_embeddings` / the unscaled length."""
    shares_rope: bool = False
    """This is set if the sliding layers use the other layers' rope, despite `rope_by_layer`."""

    # These three are for `verify --run`, which runs the library's class on CPUs.
    run_settings: dict[str, Any] = field(default_factory=dict)
    """These are laid over the config. They may change how the model runs, but not its results."""
    run_workarounds: list[Workaround] = field(default_factory=list)
    cannot_run_with_mp: str = ""
    """This is the reason why the class cannot be run at mp > 1, if it cannot."""


@dataclass(frozen=True)
class PipeClass:
    """This says how a library's pipeline models list their entries, and where they cut them."""

    method: str
    """This is the default for Paddle's `seg_method`, such as `layer:DecoderLayer`."""
    block_class: str
    """This is the class name of the transformer blocks, which a `layer:` method may match."""
    after_blocks: list[Literal["empty", "mtp", "norm"]]
    """These entries come between the blocks and the output layer, in order."""
    mtp_class: str = ""
    """This is the class name of the MTP layers. Without it, the model builds none."""
    uniform_unless_pp_divides: list[Literal["blocks", "empty"]] = field(default_factory=list)
    """The default method falls back to `uniform` if pp does not divide the number of these."""
    method_setting: str = ""
    """This is the config's key for the method."""
    leading_empty_layers_key: str = ""
    """This is the config's key for the number of empty layers before the blocks."""
    trailing_empty_layers_key: str = ""
    """This is the config's key for the number of empty layers after the blocks."""
    counts_mtp_with: str = ""
    """Under this flag of the config, a `layer:` method counts the MTP layers too."""
    mtp_takes_empty_places: bool = False
    """This is set if each MTP layer replaces one of the empty layers after the blocks."""


@dataclass(frozen=True)
class FamilyFile:
    """This is the content of a family file, which describes one architecture."""

    name: str
    extends: str = ""
    """This is the name or path of a family from which it inherits every field it does not set."""
    model_types: list[str] = field(default_factory=list)
    """A config with one of these as its `model_type` is of this family."""
    signature: list[str] = field(default_factory=list)
    """A model's keys look like this family's if all these patterns occur in them.

    `a | b` matches either pattern, and `!a` requires that no key matches `a`.
    """
    tensors: list[TensorRule] = field(default_factory=list)
    """The rules are listed in the order in which the model constructs its sublayers."""
    pipeline: list[FamilyEntry] = field(default_factory=list)
    """These are the entries of the model's pipeline, in order."""
    pipe_class: PipeClass | None = None
    """This replaces the library's, for a family that has a pipeline model of its own."""
    tied: TiedHead | None = None
    classifier_layers: dict[Task, list[str]] = field(default_factory=dict)
    """For each task, these are the names of a classifier's last layer, with transformers' first."""
    huggingface: HuggingFace | None = None
    export_only: HuggingFace | None = None
    """This stands for `huggingface` in a family that can be exported, but not imported."""
    edits_as_in_0_2_0: bool = False
    """Between two Hugging Face folders, rules and casts work as for a model that has no family."""
    serving: Serving | None = None
    libraries: dict[str, Build] = field(default_factory=dict)
    """These libraries build the family. An unlisted library defaults to the first one's build."""

    # These apply to every library, and mean what they mean in Build or Library. Once the family has
    # been resolved for one library, they hold the values for that library.
    root: str = ""
    architecture: str = ""
    vocab_multiple: int = 0
    order_with_mp: list[str] = field(default_factory=list)
    assumed_with_mp: str = ""

    def __post_init__(self) -> None:
        block_entries = [entry for entry in self.pipeline if entry.blocks]
        if self.pipeline and len(block_entries) != 1:
            raise ValueError("exactly one entry of pipeline must have blocks: true")
        if not all(self.classifier_layers.values()):
            raise ValueError("each task of classifier_layers needs the name of a layer")
