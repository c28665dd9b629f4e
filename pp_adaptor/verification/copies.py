"""A checkpoint as verify sees it: a list of each stage's copy of each parameter.

A pipeline stage saves the parameters of its own layers, so a layer that several stages share has
several copies. Each copy holds several tensors, which are told apart by their roles: the weight,
its float32 master weight, its moving average (EMA), and the optimizer's slots, such as moments.

A view is an array that is read lazily, by a pool of `Threads`. An `Extraction` is a checkpoint
that has been read. The two sides are the source and the target.
"""

from __future__ import annotations

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from ..conventions.keys import spell_layer_prefix
from ..extract import Extraction
from ..model.boxes import Shape
from ..model.model import EMA, MASTER, WEIGHT, Layer, Parameter
from . import views
from .threads import Threads
from .views import View

ON_RANK = "weight on sharding rank "
"""This prefix plus a rank's number is the role of that sharding rank's replica of the weight."""
CEILING = "weight at most"
"""This role is the upper bound of a weight with a merged LoRA, which may be rounded either way.

The role WEIGHT then has the lower bound.
"""


class Copy(Struct, frozen=True, eq=False):
    key: str
    """`key` is what the two sides are matched by. verify may rename it to make them match."""
    label: str
    """`label` is the key in the files, which messages use."""
    layer: Layer
    parameter: Parameter
    block: int | None
    """`block` is the number of the transformer block that it is in, counting from 0."""
    tied_to: str
    """`tied_to` is the key of the parameter that it shares its values with, or else is empty."""
    roles: dict[str, list[View]]
    """Each role has one view, or one for each tensor-parallel rank."""

    @property
    def slots(self) -> list[str]:
        """The slots are the roles that the optimizer keeps, other than the master weight."""
        return [role for role in self.roles if role not in (MASTER, EMA) and not is_weight(role)]

    @property
    def main_parts(self) -> list[View]:
        """The main parts are the views of the weight.

        A copy that has only optimizer state gives its first tensor of the weight's shape instead.
        """
        first_role = next(iter(self.roles))
        if first_role != WEIGHT:
            first_role = next(filter(self.is_elementwise, self.roles))
        return self.roles[first_role]

    @property
    def shape(self) -> Shape:
        """The shape is that of one rank's part, until the parts are joined."""
        return self.main_parts[0].shape

    @property
    def dtype(self) -> str:
        return self.main_parts[0].dtype

    @property
    def leaf(self) -> str:
        """The leaf is the key's last word, such as `weight` or `lora_A`."""
        return self.key.rpartition(".")[2]

    def is_elementwise(self, role: str) -> bool:
        """Tells whether this role has the weight's shape. Adam's beta powers, for one, do not."""
        return is_weight(role) or self.parameter.is_elementwise(role)

    def has_been_trained(self) -> bool:
        """Tells whether a gradient has reached this copy, which shows in a slot that is not zero.

        Having slots is not enough, since a sharded job gives an unused copy slots of zeros.
        """
        for role in filter(self.is_elementwise, self.slots):
            if not all(map(views.is_zero, self.roles[role])):
                return True
        return False

    def map_views(self, change: Callable[[View], View], key: str | None = None) -> Copy:
        """Returns a copy whose elementwise tensors went through `change`. `key` renames it."""
        roles = dict(self.roles)
        for role in filter(self.is_elementwise, self.roles):
            roles[role] = [change(part) for part in self.roles[role]]
        return replace(self, roles=roles, key=key or self.key)

    def rename_keys(self, rename: Callable[[str], str]) -> Copy:
        """Returns a copy in which its own key, and the key that it is tied to, are renamed."""
        tied_to = rename(self.tied_to) if self.tied_to else ""
        return replace(self, key=rename(self.key), tied_to=tied_to)


def join_copies(group: list[Copy], join: Callable[[list[View]], View]) -> Copy:
    """Returns the first copy with the whole group's tensors joined. Its scalars stay its own."""
    first = group[0]
    roles = dict(first.roles)
    for role in filter(first.is_elementwise, first.roles):
        if all(role in copy.roles for copy in group):
            parts_by_rank = zip(*(copy.roles[role] for copy in group))
            roles[role] = [join(list(parts)) for parts in parts_by_rank]
        else:
            del roles[role]  # The comparison then reports it as missing.
    return replace(first, roles=roles)


def is_weight(role: str) -> bool:
    """Tells whether this is the weight itself, a sharding rank's copy of it, or its ceiling."""
    return role.startswith(WEIGHT)


def describe_role(role: str) -> str:
    return "master weight" if role == MASTER else role


def list_copies(checkpoint: Extraction, threads: Threads) -> list[Copy]:
    model = checkpoint.model
    job = checkpoint.job
    # `blocks.value` lists the indices of the pipeline's layers that are transformer blocks.
    blocks_by_layer = {index: block for block, index in enumerate(job.pipeline.blocks.value)}
    copies = []
    for layer in model.layers:
        # Virtual stages change a layer's prefix in the files, but not `shared_layers.<name>.`.
        saved_prefix = layer.prefix if layer.shared_name else spell_layer_prefix(layer, model, job)
        for parameter in layer.parameters:
            key = layer.prefix + parameter.key
            saved_key = key if saved_prefix == layer.prefix else saved_prefix + parameter.key
            copy = Copy(
                key=key,
                label=checkpoint.layout.spell_stored_key(saved_key, model, job),
                layer=layer,
                parameter=parameter,
                block=blocks_by_layer.get(layer.index),
                tied_to=parameter.tied_to,
                roles=_view_roles(parameter, threads),
            )
            copies.append(copy)
    return copies


def _view_roles(parameter: Parameter, threads: Threads) -> dict[str, list[View]]:
    tensors_by_role = dict(parameter.state)
    weights_by_sharding_rank = parameter.copies  # Empty unless the ranks' replicas may differ.
    for rank, parts in enumerate(weights_by_sharding_rank):
        tensors_by_role[f"{ON_RANK}{rank}"] = parts
    roles = {}
    for role, parts in tensors_by_role.items():
        roles[role] = [views.view_tensor(threads, part) for part in parts]
    return roles
