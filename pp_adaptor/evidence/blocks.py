"""Tells which entries of a pipeline are the blocks that seg_method="layer:..." counts."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from ..conventions import cuts
from ..errors import InputError
from ..formats.number_lists import parse_numbers, spell_numbers
from ..hints import Hints
from ..model.facts import Doubt, Fact, contradicted, given
from ..model.job import Cuts, Job
from ..model.model import LOSS_INDEX, Layer, Model

FLAGS = "--transformer_layer_num or --blocks"


def with_blocks(model: Model, job: Job, hints: Hints) -> Job:
    """Also tests the guesses, by predicting the source's own cuts from them."""
    count = hints.transformer_layer_num
    if hints.blocks:
        blocks = given(_told(hints.blocks, count, job.entries.value))
    elif not model.has_pipeline_keys:
        blocks = job.blocks
        if count not in (None, shown := len(blocks.value)):
            raise InputError(f"--transformer_layer_num is {count}, but the keys show {shown}")
    else:
        found, doubt = _guessed(model, job) if count is None else _counted(model, job, count)
        blocks = Fact(tuple(found), "assumed", doubt)
    entries = job.entries
    if entries.doubt and (fitting := _entries_that_fit(model, job, blocks.value)):
        text = f"the keys show {entries.value} entries, but the source's cuts fit {fitting}"
        entries = contradicted(entries.value, text, "--num_entries, counting functions too")
    return replace(job, blocks=blocks, entries=entries)


def _told(text: str, count: int | None, entries: int) -> tuple[int, ...]:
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
        return candidate is not None and candidate[:-1] == job.cuts.value[:-1]
    return all(cuts.stage_of(candidate, e.index, pp) == e.stage for e in _own_entries(model))


def cuts_by_layer(job: Job, blocks: Sequence[int]) -> Cuts | None:
    return cuts.by_layer(blocks, job.cuts.value[-1], len(job.cuts.value) - 1)


def _own_entries(model: Model) -> list[Layer]:
    return [layer for layer in model.layers if not layer.shared and layer.index != LOSS_INDEX]


def _likeness(model: Model) -> dict[int, tuple[float, bool]]:
    """How much each entry is like the commonest kind, and whether it might be a block at all."""
    layers = _own_entries(model)
    kinds = {e.index: frozenset(p.key.partition(".")[0] for p in e.parameters) for e in layers}
    counts = Counter(kinds.values())
    usual = max(counts, key=lambda kind: (counts[kind], len(kind)), default=frozenset())

    def is_inner_with_matrices(layer: Layer) -> bool:
        is_inner = 0 < layer.index < model.layers[-1].index
        return is_inner and any(len(p.shape) > 1 for p in layer.parameters)

    shared = {index: len(kind & usual) / len(kind | usual) for index, kind in kinds.items()}
    return {e.index: (shared[e.index], is_inner_with_matrices(e)) for e in layers}


def _guessed(model: Model, job: Job) -> tuple[list[int], Doubt]:
    likeness = _likeness(model)
    blocks = [index for index, (shared, _) in likeness.items() if shared == 1]
    text = f"the blocks are the {len(blocks)} entries {spell_numbers(blocks)}"
    if explains(model, job, cuts_by_layer(job, blocks)):
        return blocks, Doubt(text, FLAGS)
    more = [
        index
        for index, (shared, might_be) in likeness.items()
        if shared == 1 or (might_be and (shared > 0 or index < blocks[-1]))
    ]
    if explains(model, job, cuts_by_layer(job, more)):
        text = (
            f"{len(blocks)} entries look alike ({spell_numbers(blocks)}), "
            f"but the source is cut as if {len(more)} were blocks ({spell_numbers(more)})"
        )
        return blocks, Doubt(text, FLAGS, True)
    if job.vp.value > 1:
        text = f"the source's chunks do not hold equal numbers of entries {spell_numbers(blocks)}"
        return blocks, Doubt(f"{text}, which look like the blocks", FLAGS, True)
    return blocks, Doubt(text, FLAGS)


def _counted(model: Model, job: Job, count: int) -> tuple[list[int], Doubt]:
    likeness = _likeness(model)
    if count > len(likeness):
        raise InputError(
            f"--transformer_layer_num is {count}, but only {len(likeness)} entries have parameters"
        )
    bar = sorted(likeness.values(), reverse=True)[count - 1]
    sure = [index for index, score in likeness.items() if score > bar]
    tied = [index for index, score in likeness.items() if score == bar]
    wanted = count - len(sure)
    choices = [sorted(sure + tied[n : n + wanted]) for n in range(len(tied) - wanted + 1)]
    fitting = [c for c in choices if explains(model, job, cuts_by_layer(job, c))]
    blocks = (fitting or choices)[0]
    if len(choices) > 1 and not fitting:
        text = f"--transformer_layer_num is {count}, but entries {spell_numbers(tied)} look alike"
        return blocks, Doubt(text, "--blocks to say which are the blocks", True)
    return blocks, Doubt(f"the {count} blocks are entries {spell_numbers(blocks)}", "--blocks")


def _entries_that_fit(model: Model, job: Job, blocks: Sequence[int]) -> int | None:
    """A larger count, if only functions at the end can explain the source's cuts."""
    pp, seen = job.pp.value, job.cuts.value[-1]
    if job.vp.value > 1 or explains(model, job, cuts_by_layer(job, blocks)):
        return None
    fitting = (n for n in range(seen, seen + 3) if explains(model, job, cuts.uniform(n, pp)))
    entries = next(fitting, seen)
    return entries if entries > seen else None
