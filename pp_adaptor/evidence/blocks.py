"""Tells which entries of a pipeline are the blocks that seg_method="layer:..." counts."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, combinations

from msgspec.structs import replace

from ..conventions import cuts
from ..conventions.names import counters
from ..errors import InputError
from ..formats.number_lists import parse_numbers, spell_numbers
from ..hints import Hints
from ..model.facts import OR_MODEL, Doubt, Fact, assumed, contradicted, given
from ..model.job import Blocks, Cuts, Job
from ..model.model import LOSS_INDEX, Layer, Model

REMEDY = f"If not, name them with --blocks, or count them with --transformer_layer_num. {OR_MODEL}"
MOST_KINDS = 6
"""Of more kinds of entry than this, not every combination is tried."""
MOST_KEYLESS = 64


def with_blocks(model: Model, job: Job, hints: Hints) -> Job:
    count = hints.transformer_layer_num
    if hints.blocks:
        told = _told(hints.blocks, count, job.pipeline.entry_count.value)
        is_a_guess = hints.basis_of("blocks") == "assumed"
        blocks = _guessed(model, job, told) if is_a_guess else Fact(told, hints.basis_of("blocks"))
    elif model.has_pipeline_keys:
        blocks = _guessed(model, job) if count is None else _counted(model, job, count)
    else:
        blocks = job.pipeline.blocks
        if count not in (None, shown := len(blocks.value)):
            raise InputError(f"--transformer_layer_num is {count}, but the keys show {shown}")
    # Only a job that cuts by layer has a reason to say what its blocks are.
    is_told = count is not None or blocks.is_given
    return job.replace_pipeline(
        blocks=blocks, method=given("layer") if is_told else hints.source_method()
    )


def _told(text: str, count: int | None, entries: int) -> Blocks:
    blocks = sorted(set(parse_numbers(text, "blocks")))
    if not blocks or blocks[-1] >= entries or count not in (None, len(blocks)):
        raise InputError(
            f"--blocks {text} does not fit a pipeline of {entries} entries"
            + (f" and {count} blocks" if count else "")
        )
    return tuple(blocks)


def explains(model: Model, job: Job, candidate: Cuts | None) -> bool:
    """Whether these cuts would put each entry where the checkpoint has it."""
    pp, vp = job.pp.value, job.vp.value
    if candidate is None or vp > 1:
        return candidate is not None and candidate[:-1] == job.pipeline.cuts.value[:-1]
    return all(cuts.stage_of(candidate, e.index, pp) == e.stage for e in own_entries(model))


def are_cut_by(model: Model, job: Job, blocks: Sequence[int]) -> bool:
    bounds = job.pipeline.cuts.value
    return explains(model, job, cuts.by_layer(blocks, bounds[-1], len(bounds) - 1))


def own_entries(model: Model) -> list[Layer]:
    return [layer for layer in model.layers if not layer.shared_name and layer.index != LOSS_INDEX]


def _sublayers(layer: Layer) -> frozenset[str]:
    return frozenset(p.key.partition(".")[0] for p in layer.parameters)


def _likeness(model: Model) -> dict[int, tuple[float, bool]]:
    """How much each entry is like the commonest kind, and whether it might be a block at all."""
    layers = own_entries(model)
    kinds = {layer.index: _sublayers(layer) for layer in layers}
    counts = Counter(kinds.values())
    usual = max(counts, key=lambda kind: (counts[kind], len(kind)), default=frozenset())
    shared = {index: len(kind & usual) / len(kind | usual) for index, kind in kinds.items()}
    return {e.index: (shared[e.index], _inner_matrices(e, model) > 0) for e in layers}


def _inner_matrices(layer: Layer, model: Model) -> int:
    is_inner = 0 < layer.index < model.layers[-1].index
    return sum(len(p.shape) > 1 for p in layer.parameters) if is_inner else 0


def usual_blocks(model: Model) -> list[Blocks]:
    """The commonest kind of entry, and then that kind with the others that look like blocks."""
    likeness, layers = _likeness(model), own_entries(model)
    alike = tuple(index for index, (shared, _) in likeness.items() if shared == 1)
    if not any("." in p.key for e in layers if e.index in alike for p in e.parameters):
        return [alike]
    related = tuple(
        index
        for index, (shared, might_be) in likeness.items()
        if shared == 1 or (might_be and (shared > 0 or index < alike[-1]))
    )
    large = tuple(e.index for e in layers if e.index in alike or _inner_matrices(e, model) > 1)
    return list(dict.fromkeys([alike, related, large]))


def _kinds(model: Model) -> list[Blocks]:
    """The entries by their class, as far as it shows. A lone one at either end is no block."""
    layers, kinds = own_entries(model), defaultdict(list)
    for layer in layers:
        bare = (p for p in layer.parameters if "." not in p.key)
        traits = frozenset((len(p.shape), *(c[0] for c in counters(p.name))) for p in bare)
        kinds[_sublayers(layer), traits].append(layer.index)
    ends = [[model.layers[0].index], [model.layers[-1].index]]
    return sorted((tuple(kind) for kind in kinds.values() if kind not in ends), key=len)[::-1]


def _with_empty_blocks(blocks: Blocks, model: Model) -> Iterator[Blocks]:
    """Some models pad their blocks with entries that have no weights."""
    taken = {layer.index for layer in model.layers}
    for edge, step in ((blocks[-1], 1), (blocks[0], -1)):
        padding: list[int] = []
        for index in range(edge + step, edge + step * MOST_KEYLESS, step):
            if index in taken or not 0 <= index < model.layers[-1].index:
                break
            padding.append(index)
            yield tuple(sorted([*blocks, *padding]))
    between = range(blocks[0], min(blocks[-1], blocks[0] + len(blocks) + MOST_KEYLESS))
    yield tuple(sorted({*blocks, *(index for index in between if index not in taken)}))


def _candidates(model: Model) -> list[Blocks]:
    """Whatever a class name could select, the likeliest first."""
    usual, kinds = usual_blocks(model), _kinds(model)[:MOST_KINDS]
    chosen = (some for size in range(len(kinds)) for some in combinations(kinds, size + 1))
    unions = (tuple(sorted(chain(*some))) for some in chosen)
    padded = (found for blocks in usual if blocks for found in _with_empty_blocks(blocks, model))
    with_shared = _with_inner_shared_layers(usual[0], model)
    return list(dict.fromkeys(chain(usual, padded, unions, _of_one_shape(model), with_shared)))


def _with_inner_shared_layers(blocks: Blocks, model: Model) -> Iterator[Blocks]:
    """Paddle counts each use of a shared layer too, if its class has a matching name."""
    inner = [layer for layer in model.layers[1:-1] if layer.shared_name]
    for name in dict.fromkeys(layer.shared_name for layer in inner):
        yield tuple(
            sorted({*blocks, *(layer.index for layer in inner if layer.shared_name == name)})
        )


def _of_one_shape(model: Model) -> list[Blocks]:
    """Another class may have the blocks' sublayers, in other sizes."""
    shaped = defaultdict(list)
    for layer in own_entries(model):
        shaped[tuple((p.key, p.shape) for p in layer.parameters)].append(layer.index)
    return sorted(map(tuple, shaped.values()), key=len)[-1:]


def _guessed(model: Model, job: Job, earlier: Blocks = ()) -> Fact[Blocks]:
    """`earlier` is the guess of the conversion that wrote this checkpoint."""
    usual = [earlier] * bool(earlier) + usual_blocks(model)
    every = list(dict.fromkeys([*usual, *_candidates(model)]))
    fitting = [blocks for blocks in every if are_cut_by(model, job, blocks)]
    if job.vp.value > 1 and not fitting:
        text = (
            f"entries {spell_numbers(usual[0])} look like the blocks, "
            "but the source's chunks do not hold equal numbers of them"
        )
        return contradicted(usual[0], text, REMEDY.replace("If not, name", "Name"))
    blocks = next((blocks for blocks in usual if blocks in fitting), usual[0])
    if job.vp.value > 1 and blocks not in fitting:  # Chunks are always cut by layer.
        blocks = fitting[0]
    text = f"the blocks are the {len(blocks)} entries {spell_numbers(blocks)}"
    # A source that was cut in another way shows nothing of its blocks.
    others = fitting if blocks in fitting else [*fitting, *usual]
    return _or_else(assumed(blocks, text, REMEDY), others)


def _or_else(fact: Fact[Blocks], others: Sequence[Blocks]) -> Fact[Blocks]:
    return replace(fact, alternatives=tuple(dict.fromkeys(o for o in others if o != fact.value)))


def _likest(model: Model, count: int) -> list[Blocks]:
    """The ways to take this many of the entries that are most like the commonest kind."""
    likeness = _likeness(model)
    if count > len(likeness):
        return []
    bar = sorted(likeness.values(), reverse=True)[count - 1]
    sure = [index for index, score in likeness.items() if score > bar]
    tied = [index for index, score in likeness.items() if score == bar]
    wanted = count - len(sure)
    return [tuple(sorted(sure + tied[n : n + wanted])) for n in range(len(tied) - wanted + 1)]


def _counted(model: Model, job: Job, count: int) -> Fact[Blocks]:
    likest = _likest(model, count)
    whole_kinds = [blocks for blocks in _candidates(model) if len(blocks) == count]
    choices = sorted(whole_kinds, key=lambda blocks: blocks not in likest) or likest
    if not choices:
        raise InputError(
            f"--transformer_layer_num is {count}, "
            f"but only {len(own_entries(model))} entries have parameters"
        )
    fitting = [blocks for blocks in choices if are_cut_by(model, job, blocks)]
    fitting = fitting or [blocks for blocks in likest if are_cut_by(model, job, blocks)]
    if not fitting and not whole_kinds and len(likest) > 1:
        unclear = spell_numbers(sorted(set(chain(*likest)) - set.intersection(*map(set, likest))))
        text = f"--transformer_layer_num is {count}, but entries {unclear} look alike"
        return contradicted(likest[0], text, "Pass --blocks to say which are the blocks.")
    blocks = (fitting or choices)[0]
    text = f"the {count} blocks are entries {spell_numbers(blocks)}"
    doubt = Doubt(text, f"If not, name them with --blocks. {OR_MODEL}")
    return _or_else(Fact(blocks, "assumed", doubt), fitting or choices)
