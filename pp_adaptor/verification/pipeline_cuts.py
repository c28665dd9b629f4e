"""States how Paddle's PipelineLayer cuts its list of entries, apart from the converter's statement.

The converter works out boundaries. These functions give each entry the number of its chunk.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence


def chunk_uniformly(entry_count: int, chunk_count: int) -> list[int]:
    """Deals the entries out like cards, from the last chunk backwards, to find each one's size."""
    sizes = [0] * chunk_count
    for entry in range(entry_count):
        sizes[-1 - entry % chunk_count] += 1
    chunks = []
    for chunk, size in enumerate(sizes):
        chunks += [chunk] * size
    return chunks


def chunk_by_layer(entry_count: int, chunk_count: int, blocks: Collection[int]) -> list[int] | None:
    """Puts an entry in the chunk that the blocks before it have not yet filled.

    Returns None where Paddle refuses to cut, because the chunks cannot have equally many blocks.
    """
    if not blocks or len(blocks) % chunk_count:
        return None
    blocks_per_chunk = len(blocks) // chunk_count
    block_set = set(blocks)
    blocks_before = 0
    chunks = []
    for entry in range(entry_count):
        chunks.append(min(blocks_before // blocks_per_chunk, chunk_count - 1))
        if entry in block_set:
            blocks_before += 1
    return chunks


def chunk_at_boundaries(entry_count: int, starts: Sequence[int]) -> list[int]:
    """`starts` has the first entry of each chunk."""
    chunk = 0
    chunks = []
    for entry in range(entry_count):
        while chunk + 1 < len(starts) and starts[chunk + 1] <= entry:
            chunk += 1
        chunks.append(chunk)
    return chunks


def list_stages_of_chunks(pp: int, vp: int, is_dualpipe: bool = False) -> list[int]:
    """Virtual stages go round the ranks. DualPipeV goes down the ranks, and back up."""
    if is_dualpipe:
        return [*range(pp), *reversed(range(pp))]
    return list(range(pp)) * vp
