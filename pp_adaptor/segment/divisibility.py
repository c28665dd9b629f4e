"""Checks that a tensor-parallel degree (mp) divides all that it must, and says which degrees would.

A `Split` says how mp splits one parameter, and its `rule` comes from the YAML description of the
architecture. The degree must divide the parameter's *width*, its length along the split axis. In
an attention layer it must also divide the number of heads.

A fused weight has several *stretches* side by side, such as gate and up, and the degree must divide
the length of each. Any other weight is a single stretch.
"""

from __future__ import annotations

from math import ceil, gcd

from ..conventions.patterns import mask_numbers
from ..conventions.sizes import compute_size
from ..errors import InputError, list_divisors, list_some
from ..families.splits import Split
from ..model.model import Model
from ..model.notes import Notes
from ..model.tensor import Tensor

Counts = dict[str, int]
"""This maps the words that describe a count in a message, such as "the 8 heads", to that count."""


def stays_whole(split: Split, full_tensor: Tensor, model: Model, mp: int, notes: Notes) -> bool:
    """Tells whether the job leaves this tensor unsplit because mp does not divide it.

    Only PaddleNLP's models do that, and they all have a config, so a model without one is always
    split. The user is told when a tensor stays whole.
    """
    if not split.rule.whole_if_indivisible or model.config is None:
        return False
    head_count = _count_heads(split, model)
    if head_count and head_count % mp != 0:
        notes.add_notice(
            f"mp={mp} does not divide {head_count} key and value heads, so k and v stay whole"
        )
        return True
    if split.vocabulary_axis is None:  # No axis of this tensor runs over the vocabulary.
        return False
    vocabulary_size = split.list_stretch_lengths(full_tensor)[0]
    if vocabulary_size % mp == 0:
        return False
    notes.add_notice(f"mp={mp} does not divide the vocabulary, so its tensors stay whole")
    return True


def refuse_indivisible(
    splits: list[tuple[Split, Tensor]], model: Model, mp: int, notes: Notes
) -> None:
    """Refuses an mp that cannot split these whole tensors, and lists the degrees that can."""
    head_counts = _collect_head_counts(splits, model, mp, notes)
    widths, vocabulary_sizes = _collect_widths_and_vocabulary_sizes(splits)
    counts = head_counts | widths | vocabulary_sizes
    indivisible = [words for words, count in counts.items() if count % mp != 0]
    if not indivisible:
        return

    remedy = f"Choose --dst_mp {list_divisors(gcd(*counts.values()))}."
    if all(words in vocabulary_sizes for words in indivisible):
        padded_size = ceil(max(vocabulary_sizes.values()) / mp) * mp
        remedy += (
            f" Or pad the vocabulary with --dst_vocab_size {padded_size}, and set that size in "
            "the job."
        )
    # An attention weight's width is a multiple of its head count. So if a head count is at fault,
    # the message names that count and leaves out the widths.
    indivisible_heads = [words for words in indivisible if words in head_counts]
    causes = indivisible_heads or indivisible
    raise InputError(f"mp={mp} does not divide {list_some(causes, most=2)}\n{remedy}")


def _collect_head_counts(
    splits: list[tuple[Split, Tensor]], model: Model, mp: int, notes: Notes
) -> Counts:
    """Returns the numbers of heads that mp must divide. The user is told if one is unknown."""
    head_counts: Counts = {}
    for split, _ in splits:
        count = _count_heads(split, model)
        if count and model.heads:
            kind = "key and value" if count < model.heads.query else "attention"
            head_counts[f"the {count} {kind} heads"] = count
        elif split.rule.heads:
            notes.add_notice(
                f"mp={mp} must divide the attention heads. To check that, pass --num_heads."
            )
        if formula := split.rule.head_count:
            if model.config is None:
                notes.add_notice(f"mp={mp} must divide {formula}. To check that, pass --config.")
            else:
                count = compute_size(formula, model.config, split.key)
                head_counts[f"the {count} heads of {formula}"] = count
    return head_counts


def _collect_widths_and_vocabulary_sizes(
    splits: list[tuple[Split, Tensor]],
) -> tuple[Counts, Counts]:
    """Returns the lengths that mp must divide, in two groups: only a vocabulary can be padded."""
    widths: Counts = {}
    vocabulary_sizes: Counts = {}
    for split, full_tensor in splits:
        for length in split.list_stretch_lengths(full_tensor):
            if split.vocabulary_axis is None:
                widths[f"the width {length} of {mask_numbers(split.key)}"] = length
            else:
                vocabulary_sizes[f"the vocabulary of {length}"] = length
    return widths, vocabulary_sizes


def _count_heads(split: Split, model: Model) -> int | None:
    """Returns how many heads the parameter has, or None if it has none or their number is unknown.

    The split's rule says which heads those are: "query" or "kv".
    """
    if not split.rule.heads or model.heads is None:
        return None
    count: int = getattr(model.heads, split.rule.heads)
    return count
