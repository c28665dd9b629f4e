"""Spares indexing a rank's file where an earlier rank has saved the very same bytes."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from functools import cache
from pathlib import Path

from .metadata import Shard

_SMALL_FILE_BYTES = 1 << 22


def digest_if_small(path: Path) -> bytes | None:
    """For a small file this is quicker than indexing it. For a large one it is slower."""
    is_small = path.stat().st_size <= _SMALL_FILE_BYTES
    return hashlib.sha256(path.read_bytes()).digest() if is_small else None


class EqualFiles:
    def __init__(self) -> None:
        self._first: dict[bytes, tuple[list[Shard], int]] = {}
        self._later_ranks: dict[int, list[int]] = defaultdict(list)
        self.holders = cache(self._holders)
        """These ranks, and those whose files equal theirs. Ask once every file has been added."""

    def add(self, digest: bytes, shards: list[Shard], rank: int) -> bool:
        """Returns whether the file repeats an earlier one, for the same parts of the tensors."""
        first_shards, first_rank = self._first.setdefault(digest, (shards, rank))
        is_repeat = first_rank != rank and first_shards == shards
        if is_repeat:
            self._later_ranks[first_rank].append(rank)
        return is_repeat

    def _holders(self, ranks: frozenset[int]) -> frozenset[int]:
        return ranks.union(*(self._later_ranks[rank] for rank in ranks))
