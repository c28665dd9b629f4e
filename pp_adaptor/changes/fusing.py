"""Makes one sublayer of several, and several of one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ..conventions import fused, patterns
from ..conventions.combining import combined
from ..conventions.names import counters
from ..errors import InputError, some
from ..families.family import LORA_LEAVES, Family
from ..model.model import Model, Parameter
from ..model.rule import FusedOrder
from .editing import edit_layers


def _refuse_lora(key: str) -> None:
    if key.endswith(LORA_LEAVES):
        raise InputError(
            f"{key}: a LoRA cannot be fused or unfused\n"
            "Merge it into its model first, with --merge_lora."
        )


def fuse(
    model: Model, parts: Sequence[str], into: str, order: FusedOrder, family: Family | None = None
) -> Model:
    """A family may know places where sublayers of these names are left apart."""

    def joined(key: str, group: list[Parameter]) -> Parameter:
        _refuse_lora(key)
        return combined(key, group, lambda t: fused.fuse(t, fused.named(order), model.heads, key))

    def edit(held: list[Parameter]) -> Iterator[tuple[Parameter, int]]:
        by_key, done = {p.key: p for p in held}, set()
        for parameter in held:
            found = next(filter(None, (patterns.find(part, parameter.key) for part in parts)), None)
            rule = family.match(parameter.key) if family and found else None
            if found is None or (rule and rule.rule.never_fused):
                yield parameter, 0
            elif (key := patterns.substitute(found, into)) not in done:
                done.add(key)
                keys = [patterns.substitute(found, part) for part in parts]
                if missing := [part for part in keys if part not in by_key]:
                    raise InputError(f"cannot fuse {key}: there is no {some(missing)}")
                yield joined(key, [by_key[part] for part in keys]), 0

    return edit_layers(model, edit)


def unfuse(model: Model, whole: str, into: Sequence[str], order: FusedOrder) -> Model:
    order = fused.named(order)
    if len(into) != (count := fused.part_count(order)):
        raise InputError(f"unfusing {whole}: {order} has {count} parts, not {len(into)}")

    def part(parameter: Parameter, number: int) -> Parameter:
        _refuse_lora(parameter.key)
        if parameter.name and not counters(parameter.name):
            parameter = replace(parameter, name="")  # an author's name cannot serve every part
        return parameter.map_tensors(
            lambda tensor: fused.unfuse(tensor, order, model.heads, parameter.key)[number]
        )

    def edit(held: list[Parameter]) -> Iterator[tuple[Parameter, int]]:
        placed: list[tuple[tuple[int, int], Parameter]] = []
        sublayers: dict[str, int] = {}
        for place, parameter in enumerate(held):
            found = patterns.find(whole, parameter.key)
            if found is None:
                placed.append(((place, 0), parameter))
                continue
            # Each new sublayer lists its weight and its bias together.
            place = sublayers.setdefault(parameter.key.rpartition(".")[0], place)
            for number, pattern in enumerate(into):
                key = patterns.substitute(found, pattern)
                placed.append(((place, number), replace(part(parameter, number), key=key)))
        return ((p, number) for (_, number), p in sorted(placed, key=lambda pair: pair[0]))

    return edit_layers(model, edit)


def with_fused(model: Model, family: Family, wanted: set[str]) -> Model:
    """Fuses the family's sublayers that are wanted so, and unfuses the others."""
    present, rules = family.fused_among(model.full_keys()), family.fusable
    for whole in [*sorted(present - wanted), *sorted(wanted - present)]:
        order = rules[whole].order(model.heads)
        if order and whole in present:
            model = unfuse(model, whole, rules[whole].parts, order)
        elif order:
            model = fuse(model, rules[whole].parts, whole, order, family)
    return model
