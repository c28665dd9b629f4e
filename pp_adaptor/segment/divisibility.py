"""Checks that a tensor degree divides all that it must, and works out which degrees would."""

from __future__ import annotations

from math import gcd

from ..conventions.patterns import generalised
from ..errors import InputError, divisors, some
from ..families.splits import Split
from ..model.model import Model
from ..model.notes import Notes
from ..model.tensor import Tensor


def _heads_of(split: Split, model: Model) -> int | None:
    return getattr(model.heads, split.rule.heads) if split.rule.heads and model.heads else None


def stays_whole(split: Split, whole: Tensor, model: Model, mp: int, notes: Notes) -> bool:
    """Only PaddleNLP's models leave a tensor whole that mp does not divide. All have a config."""
    if not split.rule.whole_if_indivisible or model.config is None:
        return False
    if (heads := _heads_of(split, model)) and heads % mp:
        notes.add_notice(
            f"mp={mp} does not divide {heads} key and value heads, so k and v stay whole"
        )
        return True
    if split.vocabulary_axis is not None and split.lengths(whole)[0] % mp:
        notes.add_notice(f"mp={mp} does not divide the vocabulary, so its tensors stay whole")
        return True
    return False


def refuse_indivisible(
    splits: list[tuple[Split, Tensor]], model: Model, mp: int, notes: Notes
) -> None:
    # Each maps the words for a count to that count.
    heads, widths, vocabulary = dict[str, int](), dict[str, int](), dict[str, int]()
    for split, whole in splits:
        if model.heads and (count := _heads_of(split, model)):
            kind = "key and value" if count < model.heads.query else "attention"
            heads[f"the {count} {kind} heads"] = count
        elif split.rule.heads:
            notes.add_notice(
                f"mp={mp} must divide the attention heads. To check that, pass --num_heads."
            )
        for length in split.lengths(whole):
            if split.vocabulary_axis is None:
                widths[f"the width {length} of {generalised(split.key)}"] = length
            else:
                vocabulary[f"the vocabulary of {length}"] = length
    counts = heads | widths | vocabulary
    if odd := [words for words, count in counts.items() if count % mp]:
        advice = f"Choose --dst_mp {divisors(gcd(*counts.values()))}."
        if vocabulary.keys() >= set(odd):
            padded = -(-max(vocabulary.values()) // mp) * mp
            advice += (
                f" Or pad the vocabulary with --dst_vocab_size {padded}, and set that size in the "
                "job."
            )
        odd_heads = [words for words in odd if words in heads]
        raise InputError(f"mp={mp} does not divide {some(odd_heads or odd, 2)}\n{advice}")
