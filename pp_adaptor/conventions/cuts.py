"""This module works out where a pipeline is cut, and which stage gets each of its entries.

A pipeline is a list of *entries*, which are layers and functions. It is cut into pp × vp *chunks*,
and the chunks go to the pp *stages* in turn. The *cuts* are the first entry of each chunk, and then
the number of entries: (0, 3, 7) makes one chunk of the entries 0 to 2, and one of 3 to 6.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate

from ..model.job import Cuts


def cut_uniformly(entry_count: int, chunk_count: int) -> Cuts:
    """Cuts as Paddle's `uniform` method does. Any spare entries go to the last chunks, one each."""
    size, spare_count = divmod(entry_count, chunk_count)
    short_chunks = [size] * (chunk_count - spare_count)
    long_chunks = [size + 1] * spare_count
    return tuple(accumulate(short_chunks + long_chunks, initial=0))


def cut_by_layer(blocks: Sequence[int], entry_count: int, chunk_count: int) -> Cuts | None:
    """Cuts as Paddle's `layer:` method does, or returns None if the blocks do not divide evenly.

    `blocks` are the indexes of the entries that the method counts. Each chunk gets the same number
    of them, and each cut falls right after one.
    """
    if chunk_count == 1:
        return 0, entry_count
    if not blocks or len(blocks) % chunk_count != 0:
        return None
    blocks_per_chunk = len(blocks) // chunk_count
    cuts = [0]
    for chunk in range(1, chunk_count):
        previous_block = blocks[chunk * blocks_per_chunk - 1]
        cuts.append(previous_block + 1)
    return (*cuts, entry_count)


def cut_by_weight(weights: Sequence[int], chunk_count: int) -> Cuts:
    """Returns the cuts that make the heaviest chunk as light as it can be.

    `weights` has the cost of each entry. Every chunk gets an entry that costs something, if there
    are enough of those.
    """
    # A chunk may start only at one of the candidates.
    candidates = [index for index, weight in enumerate(weights) if weight]
    if len(candidates) < chunk_count:
        candidates = list(range(len(weights)))
    totals = list(accumulate((weights[index] for index in candidates), initial=0))

    # A binary search finds the lowest limit on a chunk's weight under which everything fits.
    lowest_limit = max(weights)
    highest_limit = totals[-1]
    while lowest_limit < highest_limit:
        limit = (lowest_limit + highest_limit) // 2
        ends = _fill_chunks(totals, chunk_count, limit)
        if ends[-1] == len(candidates):
            highest_limit = limit
        else:
            lowest_limit = limit + 1

    ends = _fill_chunks(totals, chunk_count, lowest_limit)
    inner_cuts = [candidates[end] for end in ends[:-1]]
    return (0, *inner_cuts, len(weights))


def _fill_chunks(totals: Sequence[int], chunk_count: int, limit: int) -> list[int]:
    """Fills each chunk in turn up to a weight limit, and returns the item at which each one stops.

    `totals[n]` is the weight of the first n items. An item is left over for each later chunk.
    """
    item_count = len(totals) - 1
    ends = []
    end = 0
    for later_chunk_count in reversed(range(chunk_count)):
        end_at_limit = bisect_right(totals, totals[end] + limit) - 1
        end = min(end_at_limit, item_count - later_chunk_count)
        ends.append(end)
    return ends


def infer_cuts_from_stages(places: Iterable[tuple[int, int]], pp: int, entry_count: int) -> Cuts:
    """Returns the earliest cuts that put each entry on its stage, given (index, stage) pairs."""
    cuts = [0]
    next_index = 0
    for index, stage in sorted(places):
        # The last cut starts the current chunk. New chunks start until one is on this stage.
        while find_chunk_stage(len(cuts) - 1, pp) != stage:
            cuts.append(next_index)
        next_index = index + 1
    # Every stage has the same number of chunks.
    while len(cuts) % pp != 0:
        cuts.append(next_index)
    return (*cuts, entry_count)


def find_entry_chunk(cuts: Cuts, index: int) -> int:
    """Returns the chunk that holds an entry. An index past the end counts as the last chunk's."""
    last_chunk = len(cuts) - 2
    return min(bisect_right(cuts, index) - 1, last_chunk)


def find_chunk_stage(chunk: int, pp: int, dualpipe: bool = False) -> int:
    """Returns the stage of a chunk. Under DualPipeV, the second round of chunks runs backwards."""
    if dualpipe and chunk >= pp:
        return 2 * pp - 1 - chunk
    return chunk % pp


def find_entry_stage(cuts: Cuts, index: int, pp: int, dualpipe: bool = False) -> int:
    """Returns the stage of an entry. The loss layer, at index -1, goes with the last chunk."""
    chunk_count = len(cuts) - 1
    chunk = find_entry_chunk(cuts, index) % chunk_count
    return find_chunk_stage(chunk, pp, dualpipe)
