"""Where a pipeline is cut. Cuts are the first entry of each chunk, then the number of entries."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate

from ..model.job import Cuts


def uniform(entries: int, chunks: int) -> Cuts:
    """The remainder goes to the last stages."""
    size, remainder = divmod(entries, chunks)
    return 0, *accumulate(size + (chunk >= chunks - remainder) for chunk in range(chunks))


def by_layer(blocks: Sequence[int], entries: int, chunks: int) -> Cuts | None:
    """A cut falls right after a block. None if the chunks cannot each get as many."""
    if chunks == 1:
        return 0, entries
    if not blocks or len(blocks) % chunks:
        return None
    size = len(blocks) // chunks
    return 0, *(index + 1 for index in blocks[size - 1 : -1 : size]), entries


def balanced(weights: Sequence[int], chunks: int) -> Cuts:
    """Makes the heaviest chunk as light as it can be. Every chunk gets some weight, if it can."""
    weighty = [index for index, weight in enumerate(weights) if weight]
    starts = weighty if len(weighty) >= chunks else list(range(len(weights)))
    totals = [0, *accumulate(weights[index] for index in starts)]

    def filled(limit: int) -> list[int]:
        ends = [0]
        for left in reversed(range(chunks)):
            reach = bisect_right(totals, totals[ends[-1]] + limit) - 1
            ends.append(min(reach, len(starts) - left))
        return ends

    low, high = max(weights), totals[-1]
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if filled(middle)[-1] == len(starts) else (middle + 1, high)
    return 0, *(starts[end] for end in filled(low)[1:-1]), len(weights)


def observed(places: Iterable[tuple[int, int]], pp: int, entries: int) -> Cuts:
    """Cuts that explain the (index, stage) pairs, each as early as it can be."""
    cuts, end = [0], 0
    for index, stage in sorted(places):
        while (len(cuts) - 1) % pp != stage:
            cuts.append(end)
        end = index + 1
    return *cuts, *[end] * (-len(cuts) % pp), entries


def chunk_of(cuts: Cuts, index: int) -> int:
    return min(bisect_right(cuts, index), len(cuts) - 1) - 1


def stage_of_chunk(chunk: int, pp: int, dualpipe: bool = False) -> int:
    return 2 * pp - 1 - chunk if dualpipe and chunk >= pp else chunk % pp


def stage_of(cuts: Cuts, index: int, pp: int, dualpipe: bool = False) -> int:
    """The loss layer, at index -1, counts as the last stage's."""
    return stage_of_chunk(chunk_of(cuts, index) % (len(cuts) - 1), pp, dualpipe)
