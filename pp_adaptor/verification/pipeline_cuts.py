"""Reimplements how Paddle's PipelineLayer cuts its list of layers into stages.

An entry is one layer in that list. A cut by layer (`seg_method="layer:ClassName"`) counts only the
entries of that class, which are called blocks.
The list is cut into pp × vp chunks of consecutive entries, and each of the pp stages builds vp of
them.

The converter has its own implementation of these rules, which computes boundaries. These functions
give each entry the number of its chunk instead, so that one mistake is unlikely to be in both.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence


def chunk_uniformly(entry_count: int, chunk_count: int) -> list[int]:
    """Returns each entry's chunk in a uniform cut, where the last chunks take the spare entries."""
    sizes = [0] * chunk_count
    last_chunk = chunk_count - 1
    for entry in range(entry_count):
        # This deals the entries round-robin, starting from the last chunk.
        sizes[last_chunk - entry % chunk_count] += 1
    chunks = []
    for chunk, size in enumerate(sizes):
        chunks += [chunk] * size
    return chunks


def chunk_by_layer(entry_count: int, chunk_count: int, blocks: Collection[int]) -> list[int] | None:
    """Returns each entry's chunk in a cut by layer, where a chunk ends with its last block.

    `blocks` are entry indexes. The last chunk also takes the entries after the last block. The
    result is None where Paddle refuses to cut, because the blocks cannot be divided evenly.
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
    """Returns each entry's chunk, given the first entry of each chunk in `starts`.

    For example, five entries with the starts [0, 2] give [0, 0, 1, 1, 1].
    """
    chunk = 0
    chunks = []
    for entry in range(entry_count):
        while chunk + 1 < len(starts) and starts[chunk + 1] <= entry:
            chunk += 1
        chunks.append(chunk)
    return chunks


def list_stages_of_chunks(pp: int, vp: int, is_dualpipe: bool = False) -> list[int]:
    """Returns the stage that builds each chunk.

    For pp=2 and vp=2 this is [0, 1, 0, 1], or [0, 1, 1, 0] with the DualPipeV schedule.
    """
    if is_dualpipe:
        return [*range(pp), *reversed(range(pp))]
    return list(range(pp)) * vp
