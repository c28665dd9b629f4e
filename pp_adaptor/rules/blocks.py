"""Tells which entries of a pipeline are the blocks that seg_method="layer:..." counts."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from ..conventions import cuts
from ..errors import InputError
from ..formats.number_lists import parse_numbers, spell_numbers
from ..model.checkpoint import LOSS_INDEX, Checkpoint, Layer
from ..model.notes import Guess
from ..options import Hints

FLAGS = "--transformer_layer_num or --blocks"


def with_blocks(checkpoint: Checkpoint, hints: Hints) -> Checkpoint:
    """Also tests the guesses, by predicting the source's own cuts from them."""
    count, guess = hints.transformer_layer_num, None
    if hints.blocks:
        blocks = sorted(set(parse_numbers(hints.blocks, "blocks")))
        if not blocks or blocks[-1] >= checkpoint.cuts[-1] or count not in (None, len(blocks)):
            raise InputError(
                f"--blocks {hints.blocks} does not fit a pipeline of {checkpoint.cuts[-1]} entries"
                + (f" and {count} blocks" if count else "")
            )
    elif not checkpoint.indexed:
        blocks = list(checkpoint.blocks)
        if count not in (None, len(blocks)):
            raise InputError(f"--transformer_layer_num is {count}, but the keys show {len(blocks)}")
    else:
        blocks, guess = _guessed(checkpoint) if count is None else _counted(checkpoint, count)
    guesses = {**checkpoint.guesses, "blocks": guess} if guess else dict(checkpoint.guesses)
    if "entries" in guesses and (entries := _entries_that_fit(checkpoint, blocks)):
        text = f"the keys show {checkpoint.cuts[-1]} entries, but the source's cuts fit {entries}"
        guesses["entries"] = Guess(text, "--num_entries, counting functions too", True)
    return replace(checkpoint, blocks=tuple(blocks), guesses=guesses)


def explains(checkpoint: Checkpoint, candidate: cuts.Cuts | None) -> bool:
    """Whether these cuts would put each entry where the checkpoint has it."""
    pp, vp = checkpoint.degrees.pp, checkpoint.degrees.vp
    if candidate is None or vp > 1:
        return candidate is not None and candidate[:-1] == checkpoint.cuts[:-1]
    return all(cuts.stage_of(candidate, e.index, pp) == e.stage for e in _own_entries(checkpoint))


def cuts_by_layer(checkpoint: Checkpoint, blocks: Sequence[int]) -> cuts.Cuts | None:
    return cuts.by_layer(blocks, checkpoint.cuts[-1], len(checkpoint.cuts) - 1)


def _own_entries(checkpoint: Checkpoint) -> list[Layer]:
    return [layer for layer in checkpoint.layers if not layer.shared and layer.index != LOSS_INDEX]


def _likeness(checkpoint: Checkpoint) -> dict[int, tuple[float, bool]]:
    """How much each entry is like the commonest kind, and whether it might be a block at all."""
    layers = _own_entries(checkpoint)
    kinds = {e.index: frozenset(p.key.partition(".")[0] for p in e.parameters) for e in layers}
    counts = Counter(kinds.values())
    usual = max(counts, key=lambda kind: (counts[kind], len(kind)), default=frozenset())

    def is_inner_with_matrices(layer: Layer) -> bool:
        is_inner = 0 < layer.index < checkpoint.layers[-1].index
        return is_inner and any(len(p.shape) > 1 for p in layer.parameters)

    shared = {index: len(kind & usual) / len(kind | usual) for index, kind in kinds.items()}
    return {e.index: (shared[e.index], is_inner_with_matrices(e)) for e in layers}


def _guessed(checkpoint: Checkpoint) -> tuple[list[int], Guess]:
    likeness = _likeness(checkpoint)
    blocks = [index for index, (shared, _) in likeness.items() if shared == 1]
    text = f"the blocks are the {len(blocks)} entries {spell_numbers(blocks)}"
    if explains(checkpoint, cuts_by_layer(checkpoint, blocks)):
        return blocks, Guess(text, FLAGS)
    more = [
        index
        for index, (shared, might_be) in likeness.items()
        if shared == 1 or (might_be and (shared > 0 or index < blocks[-1]))
    ]
    if explains(checkpoint, cuts_by_layer(checkpoint, more)):
        text = (
            f"{len(blocks)} entries look alike ({spell_numbers(blocks)}), "
            f"but the source is cut as if {len(more)} were blocks ({spell_numbers(more)})"
        )
        return blocks, Guess(text, FLAGS, True)
    if checkpoint.degrees.vp > 1:
        text = f"the source's chunks do not hold equal numbers of entries {spell_numbers(blocks)}"
        return blocks, Guess(f"{text}, which look like the blocks", FLAGS, True)
    return blocks, Guess(text, FLAGS)


def _counted(checkpoint: Checkpoint, count: int) -> tuple[list[int], Guess]:
    likeness = _likeness(checkpoint)
    if count > len(likeness):
        raise InputError(
            f"--transformer_layer_num is {count}, but only {len(likeness)} entries have parameters"
        )
    bar = sorted(likeness.values(), reverse=True)[count - 1]
    sure = [index for index, score in likeness.items() if score > bar]
    tied = [index for index, score in likeness.items() if score == bar]
    wanted = count - len(sure)
    choices = [sorted(sure + tied[n : n + wanted]) for n in range(len(tied) - wanted + 1)]
    fitting = [c for c in choices if explains(checkpoint, cuts_by_layer(checkpoint, c))]
    blocks = (fitting or choices)[0]
    if len(choices) > 1 and not fitting:
        text = f"--transformer_layer_num is {count}, but entries {spell_numbers(tied)} look alike"
        return blocks, Guess(text, "--blocks to say which are the blocks", True)
    return blocks, Guess(f"the {count} blocks are entries {spell_numbers(blocks)}", "--blocks")


def _entries_that_fit(checkpoint: Checkpoint, blocks: Sequence[int]) -> int | None:
    """A larger count, if only functions at the end can explain the source's cuts."""
    pp, seen = checkpoint.degrees.pp, checkpoint.cuts[-1]
    if checkpoint.degrees.vp > 1 or explains(checkpoint, cuts_by_layer(checkpoint, blocks)):
        return None
    fitting = (n for n in range(seen, seen + 3) if explains(checkpoint, cuts.uniform(n, pp)))
    entries = next(fitting, seen)
    return entries if entries > seen else None
