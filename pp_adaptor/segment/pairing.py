"""Pairs the parameters of two checkpoints of one model, however each spells its keys."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..model.model import Layer, Model, Parameter


class Placed(NamedTuple):
    layer: Layer
    parameter: Parameter

    @property
    def key(self) -> str:
        return self.layer.prefix + self.parameter.key


@dataclass
class Tied:
    """A tensor of the model, and its later uses: shared layers' copies, and tied keys."""

    first: Placed
    later: list[Placed]

    @property
    def uses(self) -> list[Placed]:
        return [self.first, *self.later]

    @property
    def is_apart(self) -> bool:
        """Whether each use is on a stage of its own, and so has its own copy."""
        return len({use.layer.stage for use in self.uses}) == len(self.uses)


class Pairing(NamedTuple):
    pairs: list[tuple[Tied, Tied]]
    only_first: list[Tied]
    only_second: list[Tied]


def counterpart(parameter: Parameter, first: Layer) -> Parameter | None:
    """Its twin in a shared layer's first use, which may be of another class, with other keys."""
    alike = [p for p in first.parameters if p.shape == parameter.shape]
    same = [p for p in alike if p.key == parameter.key]
    return next(iter(same or [p for p in alike if p.key.endswith("." + parameter.key)]), None)


def tensors_of(model: Model) -> list[Tied]:
    found: dict[str, Tied] = {}
    first_uses: dict[str, Layer] = {}
    for layer in model.layers:
        first_use = first_uses.setdefault(layer.shared_name, layer) if layer.shared_name else layer
        for parameter in layer.parameters:
            placed = Placed(layer, parameter)
            twin = counterpart(parameter, first_use) if first_use is not layer else None
            owner = found.get(layer.prefix + twin.key if twin else parameter.tied_to)
            if owner:
                owner.later.append(placed)
            else:
                found[placed.key] = Tied(placed, [])
    return list(found.values())


def pair(first: Model, second: Model, blocks: Sequence[Sequence[int]]) -> Pairing:
    """By key if the two have the same. Else blocks by their order, and the rest by key endings."""
    found = Pairing([], tensors_of(first), tensors_of(second))
    keys = [{tied.first.key for tied in side} for side in (found.only_first, found.only_second)]
    if keys[0] == keys[1]:
        return _by(found, lambda _, placed: placed.key)
    numbers = [{index: n for n, index in enumerate(own)} for own in blocks]

    def in_block(side: int, placed: Placed) -> object:
        number = numbers[side].get(placed.layer.index)
        return None if number is None else (number, placed.parameter.key)

    def ending(length: int) -> Callable[[int, Placed], object]:
        def identity(side: int, placed: Placed) -> object:
            if placed.layer.index in numbers[side]:
                return None
            return *placed.parameter.key.split(".")[-length:], len(placed.parameter.shape)

        return identity

    def end_and_leaf(side: int, placed: Placed) -> object:
        is_in_front = placed.layer.index < min(numbers[side], default=0)
        return (leaf := ending(1)(side, placed)) and (leaf, is_in_front)

    found = _by(found, in_block)
    for length in (99, 3, 2, 1):
        found = _by(found, ending(length))
    return _by(found, end_and_leaf)


def pair_a_stage(whole: Model, stage: Model, blocks: Sequence[Sequence[int]]) -> Pairing:
    """Where the second holds only some of the layers."""
    ours, theirs = tensors_of(whole), tensors_of(stage)
    by_key = {use.key: tied for tied in ours for use in tied.uses}
    pairs = [(by_key[tied.first.key], tied) for tied in theirs if tied.first.key in by_key]
    # Every rank must pair in the same way, and one that sees only blocks cannot tell a shift.
    if len(pairs) < len(theirs) and not (whole.has_pipeline_keys and stage.has_pipeline_keys):
        return pair(whole, stage, blocks)
    taken = {tied.first.key for tied, _ in pairs}
    return Pairing(
        pairs,
        [tied for tied in ours if tied.first.key not in taken],
        [tied for tied in theirs if tied.first.key not in by_key],
    )


def _by(found: Pairing, identity: Callable[[int, Placed], object]) -> Pairing:
    """Pairs those that are the only ones on each side with their identity."""
    sides = [
        [(identity(side, tied.first), tied) for tied in left]
        for side, left in enumerate((found.only_first, found.only_second))
    ]
    counts = [Counter(key for key, _ in side) for side in sides]
    sure = {
        key for key, count in counts[0].items() if key is not None and count == counts[1][key] == 1
    }
    theirs = dict(sides[1])
    pairs = [(tied, theirs[key]) for key, tied in sides[0] if key in sure]
    left = ([tied for key, tied in side if key not in sure] for side in sides)
    return Pairing(found.pairs + pairs, next(left), next(left))
