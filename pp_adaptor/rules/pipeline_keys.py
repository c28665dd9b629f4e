"""The keys of a PipelineLayer, which start with an entry's index or, with vp > 1, a chunk's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from msgspec.structs import replace

from ..conventions import cuts
from ..conventions.patterns import is_number
from ..errors import InputError, some
from ..formats.number_lists import parse_table, spell_table
from ..model.checkpoint import LOSS_INDEX, WEIGHT, Checkpoint, Layer, Parameter, Twin
from ..model.notes import Guess
from ..options import Hints

SHARED, LOSS = "shared_layers", "_loss_fn"
MAX_ENTRIES = 1_000_000

Groups = dict[str, list[Parameter]]


def is_pipeline_key(key: str) -> bool:
    first, _, rest = key.partition(".")
    is_index = is_number(first) and int(first) < MAX_ENTRIES
    return bool(rest) and (is_index or first == LOSS or (first == SHARED and "." in rest))


def entry(index: int, stage: int, parameters: Iterable[Parameter], shared: str = "") -> Layer:
    prefix = f"{SHARED}.{shared}." if shared else f"{LOSS if index == LOSS_INDEX else index}."
    return Layer(index, stage, tuple(parameters), prefix, shared)


def encode(checkpoint: Checkpoint, stage: int) -> Iterator[tuple[str, Parameter]]:
    """A stage's keys in the order of its state dict."""
    built = checkpoint.built_on(stage)
    for layer in built:
        if layer.shared or layer.index == LOSS_INDEX:
            yield from ((layer.prefix + p.key, p) for p in layer.parameters)
    is_chunked = checkpoint.degrees.vp > 1
    for layer in checkpoint.layers:
        if layer.stage != stage or layer.index == LOSS_INDEX or (layer.shared and not is_chunked):
            continue
        prefix = layer.prefix
        if is_chunked:
            start = checkpoint.cuts[cuts.chunk_of(checkpoint.cuts, layer.index)]
            prefix = f"{start}.{layer.shared if layer.by_function else layer.index - start}."
        yield from ((prefix + p.key, p) for p in layer.parameters)


def decode(
    base: Checkpoint, stages: Sequence[Sequence[Parameter]], hints: Hints, twins: list[Twin]
) -> Checkpoint:
    """Makes layers of each stage's parameters, which come with their full keys."""
    groups = [_by_first_component(stage) for stage in stages]
    shared = [_by_first_component(group.pop(SHARED, [])) for group in groups]
    loss = [group.pop(LOSS, []) for group in groups][-1]
    starts = sorted((int(first), stage) for stage, group in enumerate(groups) for first in group)
    pp = len(stages)
    vp, dualpipe = _virtual_degree(starts, pp, hints.src_vp)
    if vp == 1:
        layers = [entry(index, stage, groups[stage][str(index)]) for index, stage in starts]
        uses = [(stage, name, held) for stage, s in enumerate(shared) for name, held in s.items()]
        unplaced = [entry(0, stage, held, name) for stage, name, held in uses]
    else:
        layers, unplaced = _unchunked(starts, groups, shared, twins)
    placed, places_guess = _place_shared(layers, unplaced, pp, hints.shared_at)
    layers = sorted([*layers, *placed], key=lambda layer: layer.index)
    entries, entries_guess = _entry_count(layers, hints.num_entries)
    if vp == 1:
        found = cuts.observed(((layer.index, layer.stage) for layer in layers), pp, entries)
    else:
        found = (0, *(start for start, _ in starts[1:]), entries)
    guesses = dict(base.guesses)
    if pp > 1 and hints.src_vp is None:
        shown = "interleave" if vp > 1 else "do not interleave"
        guesses["vp"] = Guess(f"the source has vp={vp}: its stages {shown}", "--src_vp")
    if places_guess:
        guesses["places"] = places_guess
    if entries_guess:
        guesses["entries"] = entries_guess
    return replace(
        base,
        degrees=replace(base.degrees, pp=pp, vp=vp),
        layers=(*([entry(LOSS_INDEX, pp - 1, loss)] if loss else []), *layers),
        indexed=True,
        cuts=found if len(found) == pp * vp + 1 else cuts.uniform(entries, pp),
        dualpipe=dualpipe,
        guesses=guesses,
    )


def _by_first_component(parameters: Iterable[Parameter]) -> Groups:
    groups: Groups = defaultdict(list)
    for parameter in parameters:
        first, _, rest = parameter.key.partition(".")
        groups[str(int(first)) if is_number(first) else first].append(replace(parameter, key=rest))
    return dict(groups)


def _virtual_degree(starts: list[tuple[int, int]], pp: int, told: int | None) -> tuple[int, bool]:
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
    return vp, dualpipe


def _unchunked(
    starts: list[tuple[int, int]], groups: list[Groups], shared: list[Groups], twins: list[Twin]
) -> tuple[list[Layer], list[Layer]]:
    """The entries whose index the keys show, and the uses of shared layers that they do not."""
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
                unplaced.append(replace(entry(0, stage, held, name), by_function=True))
            listed = {p.key: p.state.get(WEIGHT, ()) for p in shared[stage].get(name, ())}
            for p in held:
                pairs = zip(p.state.get(WEIGHT, ()), listed.get(p.key, ()))
                twins.extend(Twin(f"{SHARED}.{name}.{p.key}", *pair) for pair in pairs)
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


def _place_shared(
    layers: list[Layer], unplaced: list[Layer], pp: int, flag: str | None
) -> tuple[list[Layer], Guess | None]:
    told = parse_table(flag, "shared_at")
    if unknown := told.keys() - {layer.shared for layer in [*layers, *unplaced]}:
        raise InputError(f"--shared_at names {some(unknown)}, which is no shared layer here")
    placed = [use for name, at in told.items() for use in _as_told(name, at, layers, unplaced)]
    guessed = [layer for layer in unplaced if layer.shared not in told]
    taken = {layer.index for layer in [*layers, *placed]}
    first, last = min(taken, default=len(guessed)), max(taken, default=len(guessed) - 1)
    front, doubts = 0, []
    uses: dict[str, list[int]] = defaultdict(list)
    for layer in guessed:
        is_first = layer.stage == 0 and not layer.by_function
        indexes = []
        if is_first and front < first:
            indexes, front = [front], front + 1
        elif is_first or layer.stage != pp - 1:
            doubts.append(f"the files do not show where stage {layer.stage} uses {layer.shared}")
        if layer.stage == pp - 1 or not indexes:
            last += 1
            indexes.append(last)
        for index in indexes:
            placed.append(replace(layer, index=index))
            uses[layer.shared].append(index)
    if doubts:
        return _with_functions(placed), Guess(doubts[0], "--shared_at NAME=INDEX,INDEX", True)
    guess = Guess(f"shared layers are used at entries {spell_table(uses)}", "--shared_at")
    return _with_functions(placed), guess if uses else None


def _as_told(name: str, at: list[int], layers: list[Layer], unplaced: list[Layer]) -> list[Layer]:
    """Each use takes the copy of the stage on which that index lies."""
    copies = [layer for layer in unplaced if layer.shared == name]
    known = {layer.index for layer in layers if layer.shared == name}
    uses: list[Layer] = []
    for index in sorted(set(at) - known):
        low = max((e for e in layers if e.index <= index), key=lambda e: e.index, default=None)
        high = min((e for e in layers if e.index > index), key=lambda e: e.index, default=None)
        if low and low.index == index:
            raise InputError(f"--shared_at puts {name} at entry {index}, which has its own keys")
        between = range(low.stage if low else 0, high.stage + 1 if high else MAX_ENTRIES)
        near = [c for c in copies if c.stage in between or (low and c.stage == low.stage)]
        if not near:
            raise InputError(f"--shared_at puts {name} at entry {index}, whose stage lacks it")
        unused = [c for c in near if all(use.stage != c.stage for use in uses)]
        uses.append(replace((unused or near[::-1])[0], index=index))
    if missed := {copy.stage for copy in copies} - {use.stage for use in uses}:
        raise InputError(f"--shared_at gives no entry for {name} on stage {min(missed)}")
    return uses


def _with_functions(uses: list[Layer]) -> list[Layer]:
    """A later use of the same class of layer does something else with it, through a function."""
    first: dict[str, set[str]] = {}
    marked = []
    for use in sorted(uses, key=lambda use: use.index):
        keys = {p.key for p in use.parameters}
        marked.append(replace(use, by_function=use.by_function or first.get(use.shared) == keys))
        first.setdefault(use.shared, keys)
    return marked


def _entry_count(layers: list[Layer], told: int | None) -> tuple[int, Guess | None]:
    least = layers[-1].index + 1 if layers else 0
    if told is None:
        return least, Guess(f"the pipeline has {least} entries", "--num_entries")
    if not least <= told <= MAX_ENTRIES:
        raise InputError(f"--num_entries is {told}, but the pipeline's last entry is {least - 1}")
    return told, None
