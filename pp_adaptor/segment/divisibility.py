"""Checks that a tensor degree divides all that it must, and works out which degrees would."""

from __future__ import annotations

from math import gcd

from ..conventions.patterns import generalised
from ..errors import InputError, divisors, some
from ..families.splits import Split
from ..model.model import Model
from ..model.notes import Notes
from ..model.tensor import Tensor


class Divisibility:
    def __init__(self, mp: int) -> None:
        self.mp = mp
        # Each maps the words for a count to that count.
        self._heads: dict[str, int] = {}
        self._widths: dict[str, int] = {}
        self._vocabulary: dict[str, int] = {}

    def allows(self, split: Split, whole: Tensor, model: Model, notes: Notes) -> bool:
        """False for a tensor that stays whole, and for one that `refuse_any` will tell of."""
        mp, rule, lengths = self.mp, split.rule, split.lengths(whole)
        is_vocabulary = split.vocabulary_axis is not None
        heads = getattr(model.heads, rule.heads) if rule.heads and model.heads else None
        if rule.heads and heads is None:
            notes.notice(
                f"mp={mp} must divide the attention heads. To check that, pass --num_heads."
            )
        # Only PaddleNLP's models leave a tensor whole, and they all have a config.
        if rule.whole_if_indivisible and model.config is not None:
            if heads and heads % mp:
                notes.notice(
                    f"mp={mp} does not divide {heads} key and value heads, so k and v stay whole"
                )
                return False
            if is_vocabulary and lengths[0] % mp:
                notes.notice(f"mp={mp} does not divide the vocabulary, so its tensors stay whole")
                return False
        if heads and model.heads:
            kind = "key and value" if heads < model.heads.query else "attention"
            self._heads[f"the {heads} {kind} heads"] = heads
        for length in lengths:
            if is_vocabulary:
                self._vocabulary[f"the vocabulary of {length}"] = length
            else:
                self._widths[f"the width {length} of {generalised(split.key)}"] = length
        return not any(count % mp for count in (heads or 0, *lengths))

    def refuse_any(self) -> None:
        mp, fixed = self.mp, self._heads | self._widths
        counts = fixed | self._vocabulary
        odd = [words for words, count in counts.items() if count % mp]
        if not odd:
            return
        advice = f"Choose --dst_mp {divisors(gcd(*counts.values()))}."
        if not any(count % mp for count in fixed.values()):
            padded = -(-max(self._vocabulary.values()) // mp) * mp
            advice += (
                f" Or pad the vocabulary with --dst_vocab_size {padded}, and set that size in the "
                "job."
            )
        odd_heads = [words for words in odd if words in self._heads]
        raise InputError(f"mp={mp} does not divide {some(odd_heads or odd, 2)}\n{advice}")
