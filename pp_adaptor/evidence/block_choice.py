"""Decides which entries of the source's pipeline are its blocks.

A pipeline is a list of *entries*, and its *blocks* are those that Paddle counts when it cuts with
`seg_method="layer:..."`. The files do not record them. The user may list them with --blocks, or
count them with --transformer_layer_num. Otherwise we take the likeliest set of entries that would
have given the source's stages: such a set *explains* them.

The result is a `Fact`: a `.value` with its *basis*, such as given or assumed. The other plausible
sets are its `alternatives`. A *contradicted* fact is a guess that no later step may rely on.
*Hints* are the command-line options that describe the source, or what an earlier conversion
recorded in their place.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from ..errors import InputError
from ..formats.number_lists import format_numbers, parse_numbers
from ..hints import Hints
from ..model.facts import MODEL_FLAG_HINT, Fact, assumed, contradicted, given
from ..model.job import Blocks, Job
from ..model.model import Model
from .blocks import (
    drop_repeats,
    is_cut_by_blocks,
    list_likely_blocks,
    list_most_alike,
    list_possible_blocks,
    list_unshared_layers,
)

_HOW_TO_NAME_BLOCKS = (
    f"with --blocks, or count them with --transformer_layer_num. {MODEL_FLAG_HINT}"
)
BLOCKS_REMEDY = f"If not, name them {_HOW_TO_NAME_BLOCKS}"


def infer_blocks(model: Model, job: Job, hints: Hints) -> Job:
    """Returns the job with its blocks, and with the `seg_method` that the hints imply."""
    blocks = _choose_blocks(model, job, hints)
    # Only a job that cuts by layer has a reason to say what its blocks are.
    if hints.transformer_layer_num is not None or blocks.is_given:
        return job.replace_pipeline(blocks=blocks, method=given("layer"))
    # Use the method that an earlier conversion recorded, or else assume a cut by layer.
    return job.replace_pipeline(blocks=blocks, method=hints.recall_method())


def describe_blocks(blocks: Blocks) -> str:
    """Returns a clause for a message, such as "the blocks are the 4 entries 1-4"."""
    if len(blocks) == 1:
        return f"the blocks are entry {blocks[0]} alone"
    return f"the blocks are the {len(blocks)} entries {format_numbers(blocks)}"


def _choose_blocks(model: Model, job: Job, hints: Hints) -> Fact[Blocks]:
    count = hints.transformer_layer_num
    if hints.blocks:
        listed_blocks = _parse_blocks(hints.blocks, count, job.pipeline.entry_count.value)
        basis = hints.get_basis("blocks")
        if basis == "assumed":  # The list is an earlier conversion's guess, and not the user's.
            return _guess_blocks(model, job, earlier_guess=listed_blocks)
        return Fact(listed_blocks, basis)

    if not model.has_pipeline_keys:
        # Keys such as `layers.3.mlp.weight` number the blocks themselves.
        count_in_keys = len(job.pipeline.blocks.value)
        if count not in (None, count_in_keys):
            raise InputError(
                f"--transformer_layer_num is {count}, but the keys show {count_in_keys}"
            )
        return job.pipeline.blocks

    if count is None:
        return _guess_blocks(model, job)
    return _guess_blocks_from_count(model, job, count)


def _parse_blocks(text: str, count: int | None, entry_count: int) -> Blocks:
    """Parses --blocks. Refuses a list that does not fit the pipeline or the given count."""
    blocks = sorted(set(parse_numbers(text, "blocks")))
    if not blocks or blocks[-1] >= entry_count or count not in (None, len(blocks)):
        message = f"--blocks {text} does not fit a pipeline of {entry_count} entries"
        if count:
            message += f" and {count} blocks"
        raise InputError(message)
    return tuple(blocks)


def _guess_blocks(model: Model, job: Job, earlier_guess: Blocks = ()) -> Fact[Blocks]:
    """Returns the likeliest blocks, preferring those that explain the source's stages.

    `earlier_guess` comes from the conversion that wrote this checkpoint, and is tried first.
    """
    # The likely sets are the few that ordinary models have. The possible sets are all those that
    # a class name in `seg_method` could select.
    likely = list_likely_blocks(model)
    if earlier_guess:
        likely.insert(0, earlier_guess)
    candidates = drop_repeats([*likely, *list_possible_blocks(model)])
    explaining = _keep_explaining(candidates, model, job)
    likely_and_explaining = [blocks for blocks in likely if blocks in explaining]

    if likely_and_explaining:
        blocks = likely_and_explaining[0]
        plausible_sets = explaining
    elif job.vp.value == 1:
        # The source may not have been cut by layer, and then its stages say nothing of its blocks.
        blocks = likely[0]
        plausible_sets = [*explaining, *likely]
    elif explaining:
        # With vp > 1 Paddle always cuts by layer, so the blocks must explain the stages, even if
        # they look unlikely.
        blocks = explaining[0]
        plausible_sets = explaining
    else:
        # No candidate explains the source's virtual stages, which the message calls chunks.
        text = (
            f"entries {format_numbers(likely[0])} look like the blocks, "
            "but the source's chunks do not hold equal numbers of them"
        )
        return contradicted(likely[0], text, f"Name them {_HOW_TO_NAME_BLOCKS}")
    return _add_alternatives(
        assumed(blocks, describe_blocks(blocks), BLOCKS_REMEDY), plausible_sets
    )


def _guess_blocks_from_count(model: Model, job: Job, count: int) -> Fact[Blocks]:
    """Returns the likeliest `count` blocks, preferring those that explain the source's stages."""
    # These are the `count` entries that look most like blocks. A tie gives several such sets.
    most_alike = list_most_alike(model, count)
    # These are the sets of `count` entries that a class name in `seg_method` could select.
    whole_classes = [blocks for blocks in list_possible_blocks(model) if len(blocks) == count]
    # The sort is stable, and moves the classes that also look most like blocks to the front.
    whole_classes.sort(key=lambda blocks: blocks not in most_alike)
    if not whole_classes and not most_alike:
        raise InputError(
            f"--transformer_layer_num is {count}, "
            f"but only {len(list_unshared_layers(model))} entries have parameters"
        )

    candidates = (
        _keep_explaining(whole_classes, model, job)
        or _keep_explaining(most_alike, model, job)
        or whole_classes
    )
    if not candidates:
        if len(most_alike) > 1:
            return _make_ambiguous_fact(count, most_alike)
        candidates = most_alike

    blocks = candidates[0]
    text = f"the {count} blocks are entries {format_numbers(blocks)}"
    if count == 1:
        text = describe_blocks(blocks)
    fact = assumed(blocks, text, f"If not, name them with --blocks. {MODEL_FLAG_HINT}")
    return _add_alternatives(fact, candidates)


def _make_ambiguous_fact(count: int, choices: list[Blocks]) -> Fact[Blocks]:
    """Returns the first choice as a fact that nothing may rely on, since no choice is better."""
    index_sets = [set(blocks) for blocks in choices]
    unclear_indexes = sorted(set.union(*index_sets) - set.intersection(*index_sets))
    text = (
        f"--transformer_layer_num is {count}, "
        f"but entries {format_numbers(unclear_indexes)} look alike"
    )
    return contradicted(choices[0], text, "Pass --blocks to say which are the blocks.")


def _keep_explaining(candidates: Sequence[Blocks], model: Model, job: Job) -> list[Blocks]:
    """Returns the candidates with which a cut by layer gives the source's stages."""
    return [blocks for blocks in candidates if is_cut_by_blocks(model, job, blocks)]


def _add_alternatives(fact: Fact[Blocks], plausible_sets: Sequence[Blocks]) -> Fact[Blocks]:
    alternatives = drop_repeats(blocks for blocks in plausible_sets if blocks != fact.value)
    return replace(fact, alternatives=tuple(alternatives))
