"""Takes apart the factors that PEFT keeps for a *stack*, which has a matrix for each expert.

PEFT has one pair of matrices for all of a stack's experts. Here they are A of [in, experts × rank]
and B of [rank × experts, out]. An expert's columns of A are contiguous, but its rows of B are
interleaved: with 4 experts, expert 1 owns rows 1, 5, 9 and so on.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..conventions.config import Config
from ..conventions.peft_keys import has_true_stack_inputs
from ..errors import InputError
from ..families.base_keys import BaseKeys, Stack
from ..model.tensor import Tensor, unstack

_EXPERTS_FIRST = (1, 0, 2)
_EACH_TRANSPOSED = (0, 2, 1)


class StackFactors(NamedTuple):
    """These are a stack's factors, as [experts, in, rank] and [experts, rank, out]."""

    stack: Stack
    a: Tensor
    b: Tensor
    scale: float

    @property
    def product_shape(self) -> tuple[int, ...]:
        return (*self.a.shape[:2], self.b.shape[2])

    @property
    def is_square(self) -> bool:
        return self.a.shape[1] == self.b.shape[2]


def separate_experts(
    stack: Stack, a: Tensor, b: Tensor, rank: float | None
) -> tuple[Tensor, Tensor]:
    """Gives PEFT's two matrices a first axis over the experts.

    `rank` is the LoRA rank of one expert, as the adapter's config states it.
    """
    column_count = a.shape[-1]
    if len(a.shape) != 2 or not isinstance(rank, int) or rank < 1 or column_count % rank != 0:
        raise InputError(
            f"the factors of {stack.name} have the rank {column_count} in all, but the adapter's "
            f"config says {rank} for each expert"
        )
    expert_count = column_count // rank
    a = a.reshape((a.shape[0], expert_count, rank))
    b = b.reshape((rank, expert_count, b.shape[1]))
    return a.transpose(_EXPERTS_FIRST), b.transpose(_EXPERTS_FIRST)


def fit_to_base(
    all_factors: Sequence[StackFactors], base: BaseKeys, config: Config
) -> Iterator[tuple[str, Tensor, Tensor, float]]:
    """Yields the key, A, B and the scale for each of the base's tensors that the stacks cover."""
    oblong_factors = [factors for factors in all_factors if not factors.is_square]
    # A square stack fits whether it is transposed or not. A model stores all its stacks in the same
    # orientation, so the oblong stacks show which is right. This set gets True for each oblong
    # stack that fits untransposed, and False for each that does not.
    are_inputs_first = {
        factors.product_shape == factors.stack.shape
        for factors in oblong_factors
        if factors.stack.shape
    }
    for factors in all_factors:
        is_stacked_in_base = bool(factors.stack.shape)
        if is_stacked_in_base:
            is_orientation_known = len(are_inputs_first) == 1
        else:
            is_orientation_known = bool(oblong_factors) or has_true_stack_inputs(config)
        if factors.is_square and not is_orientation_known:
            raise InputError(
                f"the experts of {factors.stack.name} are square, and nothing says which of their "
                "axes lora_A is for\nMerge this adapter in the release of PEFT that trained it."
            )
        if not is_stacked_in_base:
            yield from _split_among_experts(factors, base)
            continue
        fits_as_it_is = factors.product_shape == factors.stack.shape
        a, b = factors.a, factors.b
        if not fits_as_it_is or (factors.is_square and False in are_inputs_first):
            a, b = b.transpose(_EACH_TRANSPOSED), a.transpose(_EACH_TRANSPOSED)
        yield factors.stack.key, a, b, factors.scale


def _split_among_experts(
    factors: StackFactors, base: BaseKeys
) -> Iterator[tuple[str, Tensor, Tensor, float]]:
    """Yields the update for each linear layer of each expert, where the base has no stack.

    A layer gets its expert's whole A, and the columns of B that are that layer's outputs.
    """
    stack = factors.stack
    expert_count, _, output_count = factors.product_shape
    # Experts are numbered from 0, so the base must have no expert with the number `expert_count`.
    has_more_experts = stack.list_expert_keys(expert_count)[0] in base
    if has_more_experts or output_count % len(stack.sublayers) != 0:
        raise InputError(
            f"the adapter is for a {stack.name} of {list(factors.product_shape)}, which the "
            "source's experts do not make up\nCheck that the source is the adapter's base."
        )
    for number, (a, b) in enumerate(zip(unstack(factors.a), unstack(factors.b))):
        keys = stack.list_expert_keys(number)
        for key, b_part in zip(keys, b.split(1, len(keys))):
            yield key, a, b_part, factors.scale
