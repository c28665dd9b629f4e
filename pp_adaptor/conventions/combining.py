"""Makes one parameter of several, with its optimizer state."""

from __future__ import annotations

from collections.abc import Callable

from msgspec.structs import replace

from ..errors import InputError
from ..model.model import Parameter
from ..model.tensor import Tensor
from .names import counters


def combined(key: str, group: list[Parameter], join: Callable[[list[Tensor]], Tensor]) -> Parameter:
    """One parameter of several whole ones. It has the name of the one that is built first."""
    first = group[0]
    if any(p.state.keys() != first.state.keys() for p in group):
        raise InputError(f"{key}: its parts differ in their optimizer state")
    state = dict(first.state)
    for role in filter(first.is_elementwise, state):
        state[role] = (join([p.state[role][0] for p in group]),)
    return replace(min(group, key=lambda p: counters(p.name)), key=key, state=state, copies=())
