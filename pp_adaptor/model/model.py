"""What is trained: layers in order, each with its parameters and their optimizer state."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from .boxes import Shape
from .facts import Doubt, Fact, assumed
from .tensor import Tensor

WEIGHT, MASTER = "weight", "master"
EMA = "ema"
"""The moving average of a weight, which some trainers keep beside their optimizer state."""
LOSS_INDEX = -1
"""A loss layer is no entry of the pipeline: every stage builds it, before anything else."""

Value = tuple[Tensor, ...]
"""A tensor for each mp rank, or a single one that is whole."""


class Listing(Struct, frozen=True):
    """What only the job's own code shows of a parameter."""

    is_trainable: bool
    place: int | None = None
    """Its place in the optimizer's list, if the optimizer is known and has it."""
    slots: tuple[str, ...] | None = None
    """Those that the optimizer keeps for a parameter, if it was asked."""


class Parameter(Struct, frozen=True, omit_defaults=True):
    key: str
    """Its key after its layer's prefix."""
    name: str
    """The tensor name that the optimizer knows it by. Empty where the files have none."""
    state: dict[str, Value]
    """The weight, the master weight and the optimizer's slots, such as moment1_0."""
    tied_to: str = ""
    """The full key of an earlier parameter that is the same tensor in the model."""
    axis: int | None = None
    """The axis that mp splits, where that is known."""
    copies: tuple[Value, ...] = ()
    """Each sharding rank's own weight, where no optimizer keeps them equal."""
    listing: Listing | None = None

    @property
    def first(self) -> Tensor:
        """The first mp rank's weight, or failing that its largest slot."""
        if WEIGHT in self.state:
            return self.state[WEIGHT][0]
        return max((value[0] for value in self.state.values()), key=lambda tensor: tensor.size)

    @property
    def shape(self) -> Shape:
        return self.first.shape

    @property
    def part_count(self) -> int:
        return max(map(len, self.state.values()))

    @property
    def is_trained(self) -> bool:
        return any(role not in (WEIGHT, EMA) for role in self.state)

    @property
    def slots(self) -> set[str]:
        return self.state.keys() - {WEIGHT, MASTER, EMA}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for value in self.state.values() for tensor in value)

    def is_elementwise(self, role: str) -> bool:
        """Whether this state has an element for each of the weight's."""
        return "pow_acc" not in role and self.state[role][0].shape == self.shape

    def map(
        self, change: Callable[[Value], Value], other: Callable[[Value], Value] = lambda v: v
    ) -> Parameter:
        """Changes the weight, the master weight and the slots of their shape alike."""
        state = {
            role: (change if self.is_elementwise(role) else other)(value)
            for role, value in self.state.items()
        }
        return replace(self, state=state, copies=tuple(map(change, self.copies)))

    def in_parts(self, count: int) -> Parameter:
        """A tensor whose mp parts lie side by side, cut along its axis."""
        axis = self.axis
        return self if axis is None else self.map(lambda value: tuple(value[0].split(axis, count)))

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> Parameter:
        return self.map(lambda value: tuple(map(change, value)))


def on_rank(value: Value, mp_rank: int) -> Tensor:
    return value[mp_rank if len(value) > 1 else 0]


class Layer(Struct, frozen=True, omit_defaults=True):
    """One entry of the pipeline. A shared layer appears at each use, with that stage's copy."""

    index: int
    stage: int
    """The stage whose copy this is, and whose counters gave its tensors their names."""
    parameters: tuple[Parameter, ...]
    prefix: str = ""
    """What stands before its parameters' keys, as a job with vp = 1 spells it."""
    shared: str = ""
    by_function: bool = False
    """A shared layer that is used through a forward_func."""

    def holding(self, parameters: Iterable[Parameter]) -> Layer:
        return replace(self, parameters=tuple(parameters))


class Twin(Struct, frozen=True, gc=False):
    """A second copy of a tensor in the files, which ought to equal the one that is used."""

    label: str
    used: Tensor
    other: Tensor


class Heads(Struct, frozen=True):
    query: int
    kv: int


class Model(Struct, frozen=True, kw_only=True):
    layers: tuple[Layer, ...] = ()
    family: Fact[str] = assumed("")
    """A shipped family's name, or the path of a family file."""
    follows_family: bool = False
    """More than its config's model type shows that the model is built as its family says."""
    has_pipeline_keys: bool = False
    """Keys start with an entry's index, as a PipelineLayer's do."""
    has_key_order: bool = True
    """Parameters are in the order of the model's own state dict."""
    tied_head: bool = False
    """The output layer uses the word table."""

    has_optimizer: bool = False
    masters_omitted: bool = False
    """The job trains on master weights, but was told not to save them."""
    optimizer_extras: dict[str, bytes] = {}
    """Optimizer state that belongs to no parameter, as pickles: LR_Scheduler above all."""
    step: int | None = None
    epoch: int | None = None
    heads: Heads | None = None
    config: dict[str, Any] | None = None
    lora: dict[str, Any] | None = None
    caveat: Doubt | None = None
    """What has to be assumed, or stands in the way, before it can take another form."""

    def full_keys(self) -> Iterator[str]:
        return (key for key, _ in self.parameters())

    def parameters(self) -> Iterator[tuple[str, Parameter]]:
        """Each parameter with its full key, which repeats where a layer is shared."""
        for layer in self.layers:
            for parameter in layer.parameters:
                yield layer.prefix + parameter.key, parameter

    def map(self, change: Callable[[str, Parameter], Parameter]) -> Model:
        return self.with_layers(
            layer.holding(change(layer.prefix + p.key, p) for p in layer.parameters)
            for layer in self.layers
        )

    def with_layers(self, layers: Iterable[Layer]) -> Model:
        return replace(self, layers=tuple(layers))

    def built_on(self, stage: int) -> list[Layer]:
        """A stage's layers in the order in which its process constructs them."""
        layers, shared = [], set()
        for layer in self.layers:
            if layer.stage == stage or layer.index == LOSS_INDEX:
                if layer.shared not in shared:
                    layers.append(layer)
                if layer.shared:
                    shared.add(layer.shared)
        return layers
