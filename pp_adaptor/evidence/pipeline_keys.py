"""Finds the entries, the virtual degree and the uses of shared layers in a pipeline's keys."""

from __future__ import annotations

import shlex
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

from msgspec.structs import replace

from ..conventions import cuts
from ..conventions.keys import LOSS, MAX_ENTRIES, SHARED, entry
from ..conventions.patterns import is_number
from ..errors import InputError, some
from ..formats.number_lists import parse_table, spell_numbers, spell_table
from ..hints import Hints
from ..model.facts import OR_MODEL, Fact, assumed, contradicted, given_or, proved
from ..model.job import Cuts, Job
from ..model.model import LOSS_INDEX, WEIGHT, Duplicate, Layer, Model, Parameter

Groups = dict[str, list[Parameter]]


def decode(
    model: Model,
    job: Job,
    stages: Sequence[Sequence[Parameter]],
    hints: Hints,
    duplicates: list[Duplicate],
) -> tuple[Model, Job]:
    """Makes layers of each stage's parameters, which come with their full keys."""
    pp, groups = len(stages), [_by_first_component(stage) for stage in stages]
    shared = [_by_first_component(group.pop(SHARED, [])) for group in groups]
    loss = [group.pop(LOSS, []) for group in groups][-1]
    starts = sorted((int(first), stage) for stage, group in enumerate(groups) for first in group)
    vp, dualpipe = _virtual_degree(starts, pp, hints.src_vp)
    if vp.value == 1:
        layers, unplaced = _without_chunks(starts, groups, shared)
    else:
        layers, unplaced = _from_chunks(starts, groups, shared, duplicates)
    layers, shared_uses = _with_shared_uses(layers, unplaced, pp, hints)
    entries = _entry_count(layers, hints)
    job = job.replace_parallelism(
        pp=job.pp if job.pp.value == pp else proved(pp), vp=vp
    ).replace_pipeline(
        is_dualpipe=proved(dualpipe),
        entry_count=entries,
        shared_uses=shared_uses,
        cuts=proved(_cuts(layers, starts, pp, vp.value, entries.value)),
    )
    return model.replace_layers(
        [*([entry(LOSS_INDEX, pp - 1, loss)] if loss else []), *layers]
    ), job


def _cuts(
    layers: list[Layer], starts: list[tuple[int, int]], pp: int, vp: int, entries: int
) -> Cuts:
    if vp > 1:
        return 0, *(start for start, _ in starts[1:]), entries
    found = cuts.observed(((layer.index, layer.stage) for layer in layers), pp, entries)
    return found if len(found) == pp + 1 else cuts.uniform(entries, pp)


def _by_first_component(parameters: Iterable[Parameter]) -> Groups:
    groups: Groups = defaultdict(list)
    for parameter in parameters:
        first, _, rest = parameter.key.partition(".")
        groups[str(int(first)) if is_number(first) else first].append(replace(parameter, key=rest))
    return dict(groups)


def _virtual_degree(
    starts: list[tuple[int, int]], pp: int, told: int | None
) -> tuple[Fact[int], bool]:
    for (index, stage), (other_index, other) in pairwise(starts):
        if index == other_index:
            raise InputError(
                f"stages {stage} and {other} both hold entry {index}\n"
                "Their folders may come from different checkpoints."
            )
    order = [stage for _, stage in starts]
    vp = 1 if order == sorted(order) else len(order) // pp
    dualpipe = vp == 2 and order == [cuts.stage_of_chunk(c, pp, True) for c in range(2 * pp)]
    if order != sorted(order) and not dualpipe and (vp < 2 or order != list(range(pp)) * vp):
        raise InputError(
            f"the pipeline's entries lie on the stages in the order {some(order, 16)}, "
            "which is that of no schedule\nRank folders may have been swapped."
        )
    if told not in (None, vp):
        raise InputError(f"--src_vp is {told}, but the keys can only be those of vp={vp}")
    return given_or(told, proved(vp)), dualpipe


def _without_chunks(
    starts: list[tuple[int, int]], groups: list[Groups], shared: list[Groups]
) -> tuple[list[Layer], list[Layer]]:
    """The entries whose index the keys show, and the uses of shared layers that they do not."""
    layers = [entry(index, stage, groups[stage][str(index)]) for index, stage in starts]
    uses = ((stage, name, held) for stage, own in enumerate(shared) for name, held in own.items())
    return layers, [entry(0, stage, held, name) for stage, name, held in uses]


def _from_chunks(
    starts: list[tuple[int, int]],
    groups: list[Groups],
    shared: list[Groups],
    duplicates: list[Duplicate],
) -> tuple[list[Layer], list[Layer]]:
    layers, unplaced = [], []
    for (start, stage), (end, _) in pairwise([*starts, (MAX_ENTRIES, 0)]):
        for second, held in _by_first_component(groups[stage][str(start)]).items():
            is_offset = is_number(second) and start + int(second) < end
            if not all(p.key for p in held) or not (is_offset or second in shared[stage]):
                raise InputError(
                    f"the stages interleave as with vp > 1, but {start}.{second} is no entry "
                    "of a chunk\nRank folders may have been swapped."
                )
            name = _shared_name(held, shared[stage]) if is_offset else second
            if is_offset:
                layers.append(entry(start + int(second), stage, held, name))
            else:
                unplaced.append(replace(entry(0, stage, held, name), has_forward_func=True))
            listed = {p.key: p.state.get(WEIGHT, ()) for p in shared[stage].get(name, ())}
            for p in held:
                pairs = zip(p.state.get(WEIGHT, ()), listed.get(p.key, ()))
                duplicates.extend(Duplicate(f"{SHARED}.{name}.{p.key}", *pair) for pair in pairs)
    return layers, unplaced


def _shared_name(held: list[Parameter], shared: Groups) -> str:
    """The shared layer that an entry is a second key of, if any."""
    own = {(p.key, p.shape) for p in held}
    for name, parameters in shared.items():
        if own <= {(p.key, p.shape) for p in parameters}:
            names = {p.name for p in parameters}
            if any(p.name in names for p in held) or not all(names):
                return name
    return ""


def uses_of_shared_layers(layers: Iterable[Layer]) -> dict[str, tuple[int, ...]]:
    uses: dict[str, tuple[int, ...]] = {}
    for layer in filter(lambda layer: layer.shared_name, layers):
        uses[layer.shared_name] = (*uses.get(layer.shared_name, ()), layer.index)
    return uses


def _with_shared_uses(
    layers: list[Layer], unplaced: list[Layer], pp: int, hints: Hints
) -> tuple[list[Layer], Fact[dict[str, tuple[int, ...]]]]:
    told = parse_table(hints.shared_at, "shared_at")
    if unknown := told.keys() - {layer.shared_name for layer in [*layers, *unplaced]}:
        raise InputError(f"--shared_at names {some(unknown)}, which is no shared layer here")
    placed = [use for name, at in told.items() for use in _as_told(name, at, layers, unplaced)]
    untold = [layer for layer in unplaced if layer.shared_name not in told]
    guessed, misfit = _at_the_ends(untold, {layer.index for layer in [*layers, *placed]}, pp)
    layers = sorted([*layers, *_with_functions([*placed, *guessed])], key=lambda e: e.index)
    uses = uses_of_shared_layers(layers)
    if misfit:
        text = f"the files do not show where stage {misfit.stage} uses {misfit.shared_name}"
        example = shlex.quote(f"{misfit.shared_name}=1,5")
        remedy = f"List every entry that uses it, as in --shared_at {example}. {OR_MODEL}"
        return layers, contradicted(uses, text, remedy)
    if guessed or (told and hints.basis_of("shared_at") == "assumed"):
        places = (f"{name} at entries {spell_numbers(at)}" for name, at in uses.items())
        text = f"the pipeline uses its shared layer {', and '.join(places)}"
        table = shlex.quote(spell_table(uses))
        remedy = f"If not, list every use in the form --shared_at {table}. {OR_MODEL}"
        return layers, assumed(uses, text, remedy)
    return layers, Fact(uses, hints.basis_of("shared_at")) if told else proved(uses)


def _at_the_ends(copies: list[Layer], taken: set[int], pp: int) -> tuple[list[Layer], Layer | None]:
    """The usual places: before all other entries, and after them. Also a copy that fits neither."""
    first, last = min(taken, default=len(copies)), max(taken, default=len(copies) - 1)
    uses, misfits, front = [], [], 0
    for copy in copies:
        is_first = copy.stage == 0 and not copy.has_forward_func
        is_in_front = is_first and front < first
        if is_in_front:
            uses.append(replace(copy, index=front))
            front += 1
        elif is_first or copy.stage != pp - 1:
            misfits.append(copy)
        if copy.stage == pp - 1 or not is_in_front:
            last += 1
            uses.append(replace(copy, index=last))
    return uses, next(iter(misfits), None)


def _as_told(name: str, at: list[int], layers: list[Layer], unplaced: list[Layer]) -> list[Layer]:
    """Each use takes the copy of the stage on which that index lies."""
    copies = [layer for layer in unplaced if layer.shared_name == name]
    known = {layer.index for layer in layers if layer.shared_name == name}
    uses: list[Layer] = []
    for index in sorted(set(at) - known):
        near = _copies_near(name, index, layers, copies)
        unused = [c for c in near if all(use.stage != c.stage for use in uses)]
        uses.append(replace((unused or near[::-1])[0], index=index))
    if missed := {copy.stage for copy in copies} - {use.stage for use in uses}:
        raise InputError(f"--shared_at gives no entry for {name} on stage {min(missed)}")
    return uses


def _copies_near(name: str, index: int, layers: list[Layer], copies: list[Layer]) -> list[Layer]:
    """Those on the stages on which an entry of this index can lie."""
    ordered = sorted(layers, key=lambda layer: layer.index)
    place = bisect_right([layer.index for layer in ordered], index)
    if place and ordered[place - 1].index == index:
        raise InputError(f"--shared_at puts {name} at entry {index}, which has its own keys")
    low = ordered[place - 1].stage if place else 0
    high = ordered[place].stage if place < len(ordered) else MAX_ENTRIES
    if near := [copy for copy in copies if low <= copy.stage <= max(low, high)]:
        return near
    raise InputError(f"--shared_at puts {name} at entry {index}, whose stage lacks it")


def _with_functions(uses: list[Layer]) -> list[Layer]:
    """A later use of the same class of layer does something else with it, through a function."""
    first: dict[str, set[str]] = {}
    marked = []
    for use in sorted(uses, key=lambda use: use.index):
        keys = {p.key for p in use.parameters}
        marked.append(
            replace(
                use, has_forward_func=use.has_forward_func or first.get(use.shared_name) == keys
            )
        )
        first.setdefault(use.shared_name, keys)
    return marked


def _entry_count(layers: list[Layer], hints: Hints) -> Fact[int]:
    least = layers[-1].index + 1 if layers else 0
    count, basis = hints.num_entries or least, hints.basis_of("num_entries")
    if hints.num_entries and basis == "given" and not least <= count <= MAX_ENTRIES:
        raise InputError(f"--num_entries is {count}, but the pipeline's last entry is {least - 1}")
    if hints.num_entries and basis != "assumed" and count >= least:
        return Fact(count, basis)
    count = max(count, least)
    text = f"the pipeline has {count} entries, and ends with no further ones that have no weights"
    return assumed(
        count,
        text,
        f"If it has more, such as plain functions, count them all in --num_entries. {OR_MODEL}",
    )
