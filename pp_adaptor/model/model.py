"""What a checkpoint holds: layers in order, each with its parameters and their optimizer state.

Paddle knows a parameter in two ways. Its *key* is its place in the model's state dict, such as
`layers.2.linear1.weight`. Its *tensor name*, such as `linear_6.w_0`, comes from a counter in the
process that built it, and is what the optimizer's state dict goes by.

A pipeline is a list of *entries*, which are divided over *stages*. Tensor parallelism (mp) splits
a tensor into one *part* for each of its ranks. A *slot* is one of the tensors that an optimizer
keeps for each parameter, such as `moment1_0`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from .boxes import Shape
from .facts import Doubt, Fact, assumed
from .slots import is_step_count, make_cut_error
from .splitting import TensorSplit
from .tensor import Tensor

# A role says what a tensor is to its parameter. Every role other than these three is a slot.
WEIGHT = "weight"
MASTER = "master"
"""A master weight is the float32 copy that the optimizer keeps of a half-precision weight."""
EMA = "ema"
"""The EMA is the moving average of a weight, which some trainers keep."""

LOSS_INDEX = -1
"""A loss layer has this index, since it is no entry. Every stage builds it, before all else."""

LR_SCHEDULER = "LR_Scheduler"
"""An optimizer's state dict has the state of its learning rate scheduler under this key."""

Value = tuple[Tensor, ...]
"""A value is one part for each mp rank, or else a single tensor that is whole."""


def get_rank_part(value: Value, mp_rank: int) -> Tensor:
    """Returns the tensor that an mp rank holds: its own part, or the whole if that is not split."""
    if len(value) > 1:
        return value[mp_rank]
    return value[0]


class OptimizerEntry(Struct, frozen=True):
    """An entry says how the job's optimizer treats a parameter. Only the job's code shows that."""

    is_trainable: bool
    place: int | None = None
    """`place` is its position in the optimizer's list, if the optimizer is known and lists it."""
    slots: tuple[str, ...] | None = None
    """These are the slots that the optimizer keeps for a parameter, if it could be asked."""


class Parameter(Struct, frozen=True, omit_defaults=True):
    """A parameter is one weight of the model, together with all the state that belongs to it."""

    key: str
    """`key` is the rest of the parameter's key, after the prefix of its layer."""
    name: str
    """`name` is its tensor name. It is empty where the files have none."""
    state: dict[str, Value]
    """`state` holds the weight, the master weight and the slots, by their roles."""
    tied_to: str = ""
    """This is the full key of an earlier parameter that is the same tensor in the model."""
    axis: int | None = None
    """`axis` is the axis that mp splits, where that is known."""
    copies: tuple[Value, ...] = ()
    """These are the sharding ranks' own weights, where no optimizer has kept them equal."""
    optimizer_entry: OptimizerEntry | None = None
    split: TensorSplit | None = None
    """This is how mp splits it, where the job's own model has shown that."""

    @property
    def main_tensor(self) -> Tensor:
        """The main tensor is the first mp rank's weight or, without a weight, its largest slot."""
        if WEIGHT in self.state:
            return self.state[WEIGHT][0]
        tensors = [value[0] for value in self.state.values()]
        return max(tensors, key=lambda tensor: tensor.size)

    @property
    def shape(self) -> Shape:
        """The shape is that of one mp rank's part."""
        if WEIGHT in self.state:  # This is asked so often that it is worth sparing a call.
            return self.state[WEIGHT][0].shape
        return self.main_tensor.shape

    @property
    def part_count(self) -> int:
        return max(map(len, self.state.values()))

    @property
    def is_trained(self) -> bool:
        """A parameter counts as trained if it has optimizer state."""
        return not self.state.keys() <= {WEIGHT, EMA}

    @property
    def slots(self) -> set[str]:
        return self.state.keys() - {WEIGHT, MASTER, EMA}

    @property
    def nbytes(self) -> int:
        """This counts the bytes of all its state, on all mp ranks."""
        total = 0
        for value in self.state.values():
            total += sum(tensor.nbytes for tensor in value)
        return total

    def is_elementwise(self, role: str) -> bool:
        """Tells whether the state of this role has an element for each of the weight's.

        Adam's `beta1_pow_acc` and `beta2_pow_acc` are one number each, so their shape can match
        a weight's only by chance.
        """
        if role == WEIGHT:
            return True
        return "pow_acc" not in role and self.state[role][0].shape == self.shape

    def list_uncuttable_slots(self) -> list[str]:
        """Returns the slots that have a shape of their own, and hold only for this very weight."""
        slots = []
        for role, value in self.state.items():
            tensor = value[0]
            if self.is_elementwise(role) or is_step_count(role, tensor):
                continue
            if tensor.size > 1 or self.main_tensor.size > 1:  # One number may be [] or [1].
                slots.append(role)
        return slots

    def refuse_cut(self, key: str, change: str) -> None:
        """Refuses a change to the weight that a slot cannot follow. `change` ends the message."""
        if roles := self.list_uncuttable_slots():
            role = roles[0]
            raise make_cut_error(role, key, self.state[role][0], change)

    def map_values(
        self,
        change: Callable[[Value], Value],
        change_scalar: Callable[[Value], Value] | None = None,
    ) -> Parameter:
        """Applies `change` to the weight, its copies, and all the state that is elementwise.

        Any other state stays as it is, unless `change_scalar` is given for it.
        """
        state = {}
        for role, value in self.state.items():
            if self.is_elementwise(role):
                state[role] = change(value)
            elif change_scalar:
                state[role] = change_scalar(value)
            else:
                state[role] = value
        copies = tuple(map(change, self.copies))
        return replace(self, state=state, copies=copies)

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> Parameter:
        """Applies `change` to each mp part of the weight and of its elementwise state."""
        changed = self.map_values(lambda value: tuple(map(change, value)))
        for role in self.list_uncuttable_slots():
            old = self.main_tensor
            new = changed.main_tensor
            slot = self.state[role][0]
            # One number for the whole weight still holds when the elements only change places.
            still_holds = new == old or (slot.size == 1 and new.size == old.size)
            if not still_holds:
                raise make_cut_error(role, self.key, slot, f"{old} is rearranged as {new}")
        return changed

    def split_into_parts(self, count: int) -> Parameter:
        """Cuts tensors whose mp parts lie side by side into those parts, if the axis is known."""
        axis = self.axis
        if axis is None:
            return self
        return self.map_values(lambda value: tuple(value[0].split(axis, count)))


class Layer(Struct, frozen=True, omit_defaults=True):
    """A layer is one entry of the pipeline that has parameters.

    A shared layer is one that several entries use, as a tied word table is. It appears at each of
    its uses, with the copy that the stage of that use holds.
    """

    index: int
    """`index` is the position of its entry in the pipeline."""
    stage: int
    """This stage holds the layer, and its counters have given the tensors their names."""
    parameters: tuple[Parameter, ...]
    prefix: str = ""
    """`prefix` stands before its parameters' keys, as a job without virtual stages spells it."""
    shared_name: str = field(default="", name="shared")
    """This is the name of a shared layer. It is empty for any other."""
    has_forward_func: bool = field(default=False, name="by_function")
    """This is set where the entry uses a shared layer through a `forward_func`."""

    def replace_parameters(self, parameters: Iterable[Parameter]) -> Layer:
        return replace(self, parameters=tuple(parameters))


class Duplicate(Struct, frozen=True, gc=False):
    """A duplicate is a second copy of a tensor in the files, which ought to equal the first."""

    label: str
    """`label` names the tensor in a message."""
    used: Tensor
    other: Tensor
    role: str = WEIGHT
    """A copy counts as one of a weight, unless it is known to be optimizer state."""


class Heads(Struct, frozen=True):
    """These are the numbers of a model's query heads, and of its key and value heads."""

    query: int
    kv: int


class Optimizer(Struct, frozen=True):
    """This is what a checkpoint holds of its optimizer, beyond the state of each parameter."""

    extras: dict[str, bytes] = {}
    """These are the pickled entries that belong to no parameter, LR_Scheduler above all."""
    omits_masters: bool = False
    """This is set when the job trains on master weights, but was told not to save them."""


class Model(Struct, frozen=True, kw_only=True, tag_field="type"):
    """This is the base of FullModel, Adapter and ServingRanks. A checkpoint holds one of those."""

    layers: tuple[Layer, ...] = ()
    family: Fact[str] = assumed("")
    """A family describes an architecture. This is a shipped one's name, or a family file's path."""
    follows_family: bool = False
    """This is set when more than the config's model type shows that the family fits the model."""
    has_pipeline_keys: bool = False
    """This is set when each key starts with an entry's index, as a PipelineLayer's keys do."""
    has_key_order: bool = True
    """This is set when the parameters are in the order of the model's own state dict."""
    has_tied_head: bool = False
    """This is set when the output layer uses the word table."""

    optimizer: Optimizer | None = None
    lone_scheduler: bytes | None = None
    """This is the pickled state of an LR scheduler that was saved without optimizer state."""
    step: int | None = None
    epoch: int | None = None
    heads: Heads | None = None
    config: dict[str, Any] | None = None
    """`config` is the content of config.json."""
    caveat: Doubt | None = None
    """A caveat must be assumed, or stands in the way, before the model can take another form."""

    @property
    def has_optimizer(self) -> bool:
        return self.optimizer is not None

    @property
    def lr_scheduler(self) -> bytes | None:
        """This is the pickled state of the LR scheduler, if the checkpoint has one."""
        if self.optimizer is None:
            return self.lone_scheduler
        return self.optimizer.extras.get(LR_SCHEDULER)

    def parameters(self) -> Iterator[tuple[str, Parameter]]:
        """Yields each parameter with its full key. A shared layer's keys come at each use."""
        for layer in self.layers:
            for parameter in layer.parameters:
                yield layer.prefix + parameter.key, parameter

    def full_keys(self) -> Iterator[str]:
        """Yields the full key of each parameter. A shared layer's keys come at each use."""
        for layer in self.layers:
            for parameter in layer.parameters:
                yield layer.prefix + parameter.key

    def replace_layers(self, layers: Iterable[Layer]) -> Model:
        return replace(self, layers=tuple(layers))

    def map_parameters(self, change: Callable[[str, Parameter], Parameter]) -> Model:
        """Replaces each parameter with what `change` returns for its full key and for it."""
        layers = []
        for layer in self.layers:
            parameters = [change(layer.prefix + p.key, p) for p in layer.parameters]
            layers.append(layer.replace_parameters(parameters))
        return self.replace_layers(layers)

    def list_built_layers(self, stage: int) -> list[Layer]:
        """Returns the layers that a stage builds, in order. It builds a shared layer once."""
        layers = []
        built_shared_names = set()
        for layer in self.layers:
            is_on_stage = layer.stage == stage or layer.index == LOSS_INDEX
            if not is_on_stage or layer.shared_name in built_shared_names:
                continue
            layers.append(layer)
            if layer.shared_name:
                built_shared_names.add(layer.shared_name)
        return layers


class FullModel(Model, frozen=True, kw_only=True, tag="full model"):
    """A full model is saved under a model's own file names, and has no LoRA settings."""


class Adapter(Model, frozen=True, kw_only=True, tag="adapter"):
    """An adapter is the save of a LoRA job. It may hold the frozen base model as well."""

    settings: dict[str, Any] = {}
    """This is its lora_config.json or adapter_config.json. It is empty if none was saved."""


class ServingRanks(Model, frozen=True, kw_only=True, tag="serving ranks"):
    """These are weights that were cut for inference. Each layer holds one rank's tensors."""


def get_lora_settings(model: Model) -> dict[str, Any]:
    """Returns an adapter's LoRA settings. They are empty for any other model."""
    if isinstance(model, Adapter):
        return model.settings
    return {}


def make_adapter(model: Model, settings: dict[str, Any]) -> Adapter:
    """Returns an adapter with these LoRA settings, and with all else that the model holds."""
    return Adapter(**_collect_common_fields(model), settings=settings)


def make_full_model(model: Model) -> FullModel:
    """Returns a full model with all that the model holds, apart from any LoRA settings."""
    return FullModel(**_collect_common_fields(model))


def _collect_common_fields(model: Model) -> dict[str, Any]:
    return {name: getattr(model, name) for name in Model.__struct_fields__}
