"""How a job arranges its checkpoint in files. Each layout has a struct of its own settings.

Code outside a layout asks the properties of the base class, `Files`. A target in the layout of its
source inherits the source's settings, so that its files look like those that the job has saved.
"""

from __future__ import annotations

from typing import ClassVar, Literal

from msgspec import Struct

Wrapping = Literal["wrapped by fleet", "lone pipeline", "lone model"]
"""A wrapping says what surrounds a job's model, which decides the prefix of its saved keys."""


class Files(Struct, frozen=True, kw_only=True, tag_field="layout"):
    """This is the base of every layout's settings, with the answers that most layouts give."""

    layout: ClassVar[str]
    """`layout` is the layout's name in flags, in JSON and in messages."""

    has_config: bool = False
    """This is set when the checkpoint has its own config.json, and not only one from --config."""

    @property
    def is_per_rank(self) -> bool:
        """Each rank loads files of its own, so the target must fit the job's degrees and cuts."""
        return True

    @property
    def has_whole_tensors(self) -> bool:
        """A tensor has one key for all ranks, under which its mp parts lie side by side."""
        return not self.is_per_rank

    @property
    def can_hold_optimizer(self) -> bool:
        return True

    @property
    def finds_state_by_name(self) -> bool:
        """The job finds a parameter's optimizer state by its tensor name, and not by its key."""
        return self.can_hold_optimizer

    @property
    def can_hold_ema(self) -> bool:
        return False

    @property
    def keeps_frozen_base(self) -> bool:
        """The job saves a LoRA together with the weights that it adapts."""
        return True

    @property
    def can_hold_full_model(self) -> bool:
        return True

    @property
    def had_wrapper_prefix(self) -> bool:
        """A source's keys were saved with the `_layers.` of fleet's wrapper, now stripped."""
        return False


class FleetFiles(Files, frozen=True, kw_only=True, tag="fleet"):
    """A fleet job saves a folder mp_XX_sharding_XX_pp_XX for each rank."""

    layout: ClassVar[str] = "fleet"

    has_rank_folders: bool = True
    """A job of one process may save its files without such a folder."""
    key_prefixes: dict[Wrapping, str] = {}
    """These prefixes have been seen before the saved keys, under each wrapping of the model."""

    @property
    def had_wrapper_prefix(self) -> bool:
        return any(self.key_prefixes.values())


class TrainerFiles(Files, frozen=True, kw_only=True, tag="trainer"):
    """A library's Trainer saves files such as model_state.tp00_pp01.pdparams for each rank."""

    layout: ClassVar[str] = "trainer"

    is_sharded_model: bool = False
    """With save_sharded_model, the weights too are spread over the sharding ranks."""
    has_moe_suffix: bool = False
    """With use_expert_parallel, the files' names have moeNN in them."""
    has_adapter_files: bool = False
    """A LoRA job saves only what it trains, in files of other names."""

    @property
    def keeps_frozen_base(self) -> bool:
        return not self.has_adapter_files


class UnifiedFiles(Files, frozen=True, kw_only=True, tag="unified"):
    """A Trainer's unified checkpoint has whole tensors in safetensors files."""

    layout: ClassVar[str] = "unified"

    weights_format: str | None = None
    """This is the `format` in the weight files' metadata. Under "pt" some lie transposed."""
    has_adapter_files: bool = False
    """A LoRA job saves only what it trains, in files of other names."""

    @property
    def is_per_rank(self) -> bool:
        return False

    @property
    def finds_state_by_name(self) -> bool:
        return False

    @property
    def keeps_frozen_base(self) -> bool:
        return not self.has_adapter_files


class FlexFiles(Files, frozen=True, kw_only=True, tag="flex"):
    """A flex checkpoint has boxes of tensors, and metadata that says where each belongs.

    The job chooses its keys, by how it nests its state dicts. A field that is None stands for
    something that no saved file has shown, and then the usual form is written.
    """

    layout: ClassVar[str] = "flex"

    folders: tuple[str, ...] = ()
    """A Trainer saves weights, slots and master weights in a folder each. Others have none."""
    uses_tensor_names: bool = False
    """This is set when the job keys its optimizer state by tensor name."""
    saved_state_by: Literal["name", "key"] | None = None
    """This says how the saved files key their state. A target job may do otherwise."""
    stage3_uses_keys: bool = False
    """This is set once a stage 3 job was seen to use keys. Most such jobs use tensor names."""
    weights_group: str | None = None
    """The weights are nested in a dictionary of this name, or in none if it is empty."""
    state_group: str | None = None
    """The optimizer state is nested in a dictionary of this name, or in none if it is empty."""
    master_suffix: str | None = None
    """This stands in the names of the slots of a parameter that has a master weight."""
    omits_weights: bool = False
    """This is set when a weight is saved only where no master weight can stand in for it."""
    has_flat_stacks: bool | None = None
    """This is set when a stack of experts is saved with its first two axes made one."""
    key_prefix: str = ""
    """This stands before every parameter's key, if the job saves its model in fleet's wrapper."""

    @property
    def had_wrapper_prefix(self) -> bool:
        return bool(self.key_prefix)

    @property
    def is_per_rank(self) -> bool:
        return False

    @property
    def finds_state_by_name(self) -> bool:
        return self.uses_tensor_names

    @property
    def can_hold_ema(self) -> bool:
        return bool(self.folders)


class SingleFiles(Files, frozen=True, kw_only=True, tag="single"):
    """The single layout is one file of weights, perhaps with one optimizer file beside it."""

    layout: ClassVar[str] = "single"

    is_for_weights_alone: bool = False
    """This is set for a source that PyTorch has saved, and for any safetensors target."""
    stripped_prefix: str = ""
    """This stood before every key of a source. A target's keys never get it."""

    @property
    def had_wrapper_prefix(self) -> bool:
        return bool(self.stripped_prefix)

    @property
    def can_hold_optimizer(self) -> bool:
        return not self.is_for_weights_alone


class HuggingFaceFiles(Files, frozen=True, kw_only=True, tag="huggingface"):
    """A Hugging Face folder has a model's weights as transformers saves them."""

    layout: ClassVar[str] = "huggingface"

    @property
    def can_hold_optimizer(self) -> bool:
        return False


class PeftFiles(Files, frozen=True, kw_only=True, tag="peft"):
    """A PEFT folder has an adapter alone, as the PEFT library saves it."""

    layout: ClassVar[str] = "peft"

    @property
    def can_hold_optimizer(self) -> bool:
        return False

    @property
    def can_hold_full_model(self) -> bool:
        return False


class ServingFiles(Files, frozen=True, kw_only=True, tag="serving"):
    """The serving layout has a folder of inference weights for each rank."""

    layout: ClassVar[str] = "serving"

    sizes: dict[str, int] = {}
    """These are the sizes of the split as its manifest lists them, such as `attn_tp_size`."""

    @property
    def can_hold_optimizer(self) -> bool:
        return False

    @property
    def can_hold_full_model(self) -> bool:
        return False


class NoFiles(Files, frozen=True, kw_only=True, tag="none"):
    """A job has no files when its tensors are in memory, as a running model's are."""

    layout: ClassVar[str] = "none"

    @property
    def finds_state_by_name(self) -> bool:
        return False


LayoutFiles = (
    FleetFiles
    | TrainerFiles
    | UnifiedFiles
    | FlexFiles
    | SingleFiles
    | HuggingFaceFiles
    | PeftFiles
    | ServingFiles
    | NoFiles
)
"""A job's files are of one of these types. The per-layer files can store no other."""
