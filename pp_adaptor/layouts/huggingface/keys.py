"""A family's keys and axes, in Paddle and in transformers."""

from collections.abc import Iterable

from ...conventions import patterns
from ...families.schema import HuggingFace
from ...model.tensor import Tensor


def renamed(key: str, pairs: Iterable[tuple[str, str]]) -> str:
    for old, new in pairs:
        if found := patterns.find(old, key):
            key = patterns.substitute(found, new)
    return key


def is_among(listed: Iterable[str], key: str) -> bool:
    return any(patterns.find(pattern, key) for pattern in listed)


def turned(key: str, tensor: Tensor, spec: HuggingFace) -> Tensor:
    """Linear weights are [in, out] in Paddle and [out, in] in PyTorch."""
    is_linear = len(tensor.shape) == 2 and is_among(spec.transposed, key)
    return tensor.transpose() if is_linear else tensor
