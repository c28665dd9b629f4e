"""A checkpoint as verify sees it: a list of each stage's copy of each parameter."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from ..conventions.keys import prefix_in_job
from ..extract import Extraction
from ..model.model import EMA, MASTER, WEIGHT, Layer, Parameter
from . import views
from .threads import Threads
from .views import View

ON_RANK = "weight on sharding rank "
CEILING = "weight at most"
"""Of a sum that can be rounded in several ways. The weight itself is then the least."""


@dataclass(frozen=True, eq=False)
class Copy:
    key: str
    """It changes as the two sides are brought to one form."""
    label: str
    """Its key in the files."""
    layer: Layer
    parameter: Parameter
    block: int | None
    """Which block it is in, counting from 0."""
    tied_to: str
    roles: dict[str, list[View]]
    """For the weight, the master weight and each slot: one view, or one for each mp rank."""

    def is_elementwise(self, role: str) -> bool:
        return role.startswith((ON_RANK, CEILING)) or self.parameter.is_elementwise(role)

    @property
    def slots(self) -> list[str]:
        return [r for r in self.roles if r not in (MASTER, EMA) and not r.startswith(WEIGHT)]

    @property
    def main(self) -> list[View]:
        return next(parts for role, parts in self.roles.items() if self.is_elementwise(role))

    @property
    def has_moved(self) -> bool:
        """Whether training has reached it. A sharded job gives an unused tensor zero slots."""
        moments = (
            part for role in filter(self.is_elementwise, self.slots) for part in self.roles[role]
        )
        return not all(map(views.is_zero, moments))

    def changed(self, change: Callable[[View], View], key: str | None = None) -> Copy:
        roles = {
            role: list(map(change, parts)) if self.is_elementwise(role) else parts
            for role, parts in self.roles.items()
        }
        return replace(self, roles=roles, key=key or self.key)

    def rekeyed(self, new_key: Callable[[str], str]) -> Copy:
        return replace(self, key=new_key(self.key), tied_to=self.tied_to and new_key(self.tied_to))


def copies_of(found: Extraction, reader: Threads) -> list[Copy]:
    model, job = found.model, found.job
    blocks = {index: number for number, index in enumerate(job.pipeline.blocks.value)}
    copies = []
    for layer in model.layers:
        prefix = layer.prefix if layer.shared_name else prefix_in_job(layer, model, job)
        for parameter in layer.parameters:
            values = parameter.state | {f"{ON_RANK}{n}": v for n, v in enumerate(parameter.copies)}
            roles = {
                role: [views.stored(reader, t) for t in value] for role, value in values.items()
            }
            key, label = layer.prefix + parameter.key, prefix + parameter.key
            label = found.layout.spell_stored_key(label, model, job)
            copies.append(
                Copy(
                    key, label, layer, parameter, blocks.get(layer.index), parameter.tied_to, roles
                )
            )
    return copies
