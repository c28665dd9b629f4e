"""Changes of a model's form. Optimizer state and tensor names follow the weights."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec.structs import replace

from ..conventions import fused, patterns
from ..conventions.fused import FusedOrder
from ..conventions.names import after_insertions_and_removals, counters
from ..errors import InputError, some
from ..families.catalog import family_of
from ..families.family import LORA_LEAVES, Family
from ..families.schema import TensorRule
from ..model.checkpoint import Checkpoint, Parameter
from ..model.tensor import Tensor
from . import model_keys
from .numbering import Numbering

Edited = Iterable[tuple[Parameter, int]]
"""Parameters, each with how many numbers after its name's own it is now constructed."""


def edit_layers(checkpoint: Checkpoint, edit: Callable[[list[Parameter]], Edited]) -> Checkpoint:
    """`edit` gets one layer's parameters, with their full keys."""
    edited = [
        list(edit([replace(p, key=layer.prefix + p.key) for p in layer.parameters]))
        for layer in checkpoint.layers
    ]
    before: dict[int, list[str]] = defaultdict(list)
    after: dict[int, list[tuple[str, int]]] = defaultdict(list)
    # Where every rank builds every layer, one count runs on through all the stages.
    restarts = Numbering(checkpoint, None).naming == "renumber"
    for layer, pairs in zip(checkpoint.layers, edited):
        before[layer.stage * restarts] += [p.name for p in layer.parameters]
        after[layer.stage * restarts] += [(p.name, extra) for p, extra in pairs]
    names = {
        stage: iter(after_insertions_and_removals(before[stage], after[stage])) for stage in before
    }
    keys = {p.key for pairs in edited for p, _ in pairs}
    _refuse_clashes(
        p.key
        for layer, pairs in zip(checkpoint.layers, edited)
        if not layer.shared
        for p, _ in pairs
    )
    layers = []
    for layer, pairs in zip(checkpoint.layers, edited):
        prefix = layer.prefix if checkpoint.indexed else ""
        if strays := [p.key for p, _ in pairs if not p.key.startswith(prefix)]:
            raise InputError(f"a rule moves {strays[0]} out of the pipeline's entry {prefix[:-1]}")
        held = tuple(
            replace(
                p,
                key=p.key.removeprefix(prefix),
                name=next(names[layer.stage * restarts]),
                tied_to=p.tied_to if p.tied_to in keys else "",
            )
            for p, _ in pairs
        )
        if held:
            layers.append(replace(layer, prefix=prefix, parameters=held))
    checkpoint = checkpoint.with_layers(layers)
    return (
        checkpoint if checkpoint.indexed else model_keys.regroup(checkpoint, family_of(checkpoint))
    )


def _refuse_clashes(keys: Iterable[str]) -> None:
    if twice := [key for key, count in Counter(keys).items() if count > 1]:
        raise InputError(f"the rules give one key to several tensors: {some(twice)}")


def rename(checkpoint: Checkpoint, old: str, new: str) -> Checkpoint:
    def renamed(key: str) -> str:
        found = patterns.find(old, key)
        return patterns.substitute(found, new) if found else key

    return edit_layers(
        checkpoint,
        lambda held: (
            (replace(p, key=renamed(p.key), tied_to=renamed(p.tied_to)), 0) for p in held
        ),
    )


def drop(checkpoint: Checkpoint, pattern: str) -> Checkpoint:
    return edit_layers(
        checkpoint, lambda held: ((p, 0) for p in held if not patterns.find(pattern, p.key))
    )


def reshape(
    checkpoint: Checkpoint, pattern: str, change: Callable[[str, Tensor], Tensor]
) -> Checkpoint:
    def changed(key: str, parameter: Parameter) -> Parameter:
        if not patterns.find(pattern, key):
            return parameter
        return parameter.map_tensors(lambda tensor: change(key, tensor))

    return checkpoint.map(changed)


def _refuse_lora(key: str) -> None:
    if key.endswith(LORA_LEAVES):
        raise InputError(
            f"{key}: a LoRA cannot be fused or unfused\nMerge it into its model first."
        )


def fuse(checkpoint: Checkpoint, parts: Sequence[str], into: str, layout: FusedOrder) -> Checkpoint:
    layout = fused.named(layout)

    def joined(key: str, group: list[Parameter]) -> Parameter:
        _refuse_lora(key)
        first = group[0]
        if any(p.state.keys() != first.state.keys() for p in group):
            raise InputError(f"{key}: its parts differ in their optimizer state")
        state = dict(first.state)
        for role in filter(first.is_elementwise, state):
            tensors = [p.state[role][0] for p in group]
            state[role] = (fused.fuse(tensors, layout, checkpoint.heads, key),)
        earliest = min(group, key=lambda p: counters(p.name))
        return replace(earliest, key=key, state=state, copies=())

    def edit(held: list[Parameter]) -> Iterator[tuple[Parameter, int]]:
        by_key, done = {p.key: p for p in held}, set()
        for parameter in held:
            found = next(filter(None, (patterns.find(part, parameter.key) for part in parts)), None)
            if found is None:
                yield parameter, 0
            elif (key := patterns.substitute(found, into)) not in done:
                done.add(key)
                keys = [patterns.substitute(found, part) for part in parts]
                if missing := [part for part in keys if part not in by_key]:
                    raise InputError(f"cannot fuse {key}: there is no {some(missing)}")
                yield joined(key, [by_key[part] for part in keys]), 0

    return edit_layers(checkpoint, edit)


def unfuse(
    checkpoint: Checkpoint, whole: str, into: Sequence[str], layout: FusedOrder
) -> Checkpoint:
    layout = fused.named(layout)
    if len(into) != (count := fused.part_count(layout)):
        raise InputError(f"unfusing {whole}: layout {layout} has {count} parts, not {len(into)}")

    def part(parameter: Parameter, number: int) -> Parameter:
        _refuse_lora(parameter.key)
        if parameter.name and not counters(parameter.name):
            parameter = replace(parameter, name="")  # an author's name cannot serve every part
        return parameter.map_tensors(
            lambda tensor: fused.unfuse(tensor, layout, checkpoint.heads, parameter.key)[number]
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

    return edit_layers(checkpoint, edit)


def fusable(family: Family) -> dict[str, TensorRule]:
    """The last component of each fused sublayer that the family can take apart."""
    rules = (rule for rule in family.file.tensors if rule.parts)
    return {pattern.rpartition(".")[2]: rule for rule in rules for pattern in rule.match}


def fused_sublayers(checkpoint: Checkpoint, family: Family | None) -> set[str]:
    components = {part for key, _ in checkpoint.parameters() for part in key.split(".")}
    return components & fusable(family).keys() if family else set()


def with_fusion(checkpoint: Checkpoint, family: Family, wanted: set[str]) -> Checkpoint:
    """Fuses the family's sublayers that are wanted so, and unfuses the others."""
    present, rules = fused_sublayers(checkpoint, family), fusable(family)
    for whole in [*sorted(present - wanted), *sorted(wanted - present)]:
        layout = rules[whole].order(checkpoint.heads)
        if layout and whole in present:
            checkpoint = unfuse(checkpoint, whole, rules[whole].parts, layout)
        elif layout:
            checkpoint = fuse(checkpoint, rules[whole].parts, whole, layout)
    return checkpoint
