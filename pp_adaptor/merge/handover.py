"""What a run changes in the folder of its target: what it writes, deletes and sets aside."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from .delivery import Delivery

WhyKept = Callable[[Path, bool], str]
"""Why the file or folder at a path may not be deleted, if it may not. The flag: a file is due."""


@dataclass(frozen=True)
class Removal:
    """Things of one folder that must make way."""

    paths: Sequence[Path]
    why_kept: str

    @property
    def suffix(self) -> str:
        """What their names get when they are set aside."""
        suffixes = (f".old{number}" for number in count(1))
        return next(s for s in suffixes if not any(os.path.lexists(f"{p}{s}") for p in self.paths))

    def set_aside(self) -> None:
        suffix = self.suffix
        for path in reversed(self.paths):
            os.rename(path, f"{path}{suffix}")

    def __str__(self) -> str:
        *companions, main = self.paths
        old = f"{main}" + f", with {' and '.join(p.name for p in companions)}," * bool(companions)
        if self.why_kept:
            return f"the old {old} is set aside as {main.name}{self.suffix}: {self.why_kept}"
        return f"the old checkpoint {old} is deleted once the new one is whole"


class Handover:
    def __init__(
        self,
        deliveries: Sequence[Delivery],
        surplus: Sequence[Path],
        why_kept: WhyKept,
        *,
        overwrite: bool,
        checksum: bool,
    ) -> None:
        """`surplus` are parts of the old target that the new one has no counterpart of."""
        self.overwrite, self.checksum, self._why_kept = overwrite, checksum, why_kept
        self.surplus = surplus if overwrite else ()
        self.due = [d for d in deliveries if overwrite or not d.is_there(checksum)]
        removals = [*map(self.making_way_for, self.due), *map(self.removal_of, self.surplus)]
        self.notices = [str(removal) for removal in removals if removal]

    def making_way_for(self, delivery: Delivery) -> Removal | None:
        """Is asked again at the end, since files may have been put there in the meantime."""
        if not self.overwrite:
            delivery.refuse_occupants()
        return self._removal(delivery.occupants(), delivery.is_file)

    def removal_of(self, folder: Path) -> Removal | None:
        return self._removal([folder] if os.path.lexists(folder) else [], False)

    def _removal(self, paths: Sequence[Path], is_file: bool) -> Removal | None:
        reasons = (self._why_kept(path, is_file) for path in paths)
        return Removal(paths, next(filter(None, reasons), "")) if paths else None
