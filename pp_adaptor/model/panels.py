"""Reads some columns of a large matrix, and keeps those next to them.

A transposed weight is read a few columns at a time, so each read wants one short *run* of bytes
from every row. On a disk that is a call to the system for each row. A request to remote storage can
name only one range, so there all the rows must be fetched in full. To need few such passes over the
rows, a pass keeps a *panel*: as many more of the columns as memory allows.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from ..storage.locations import is_url
from ..storage.ranges import MOST_BYTES_OF_A_REQUEST
from ..storage.urls import Url
from .stores import StoreReader
from .tensor import InFile, Stored

MOST_PANEL_BYTES = 1 << 26
"""All the panels that one reader has of remote objects have at most this size together."""
MOST_LOCAL_PANEL_BYTES = 1 << 25

_LONGEST_FETCHED_GAP = 1 << 20
"""Between two rows' runs, a shorter gap is fetched too. That is faster than another request."""
_REMEMBERED_READS = 16

_Panel = NDArray[np.uint8]


class Runs(NamedTuple):
    """These are `row_count` runs of `length` bytes, whose starts are `stride` bytes apart."""

    store: Stored
    offset: int
    stride: int
    row_count: int
    length: int

    @property
    def starts(self) -> range:
        return range(self.offset, self.offset + self.row_count * self.stride, self.stride)

    def holds(self, other: Runs) -> bool:
        has_same_rows = self.stride == other.stride and self.row_count == other.row_count
        if self.store != other.store or not has_same_rows:
            return False
        return 0 <= other.offset - self.offset <= self.length - other.length


class PanelCache:
    """A panel cache keeps one reader's latest panels.

    It keeps no reference to the reader, since that cycle would keep the panels in memory for long.
    """

    def __init__(self, most_local_bytes: int) -> None:
        self._most_local_bytes = most_local_bytes
        self._panels: OrderedDict[Runs, _Panel] = OrderedDict()
        self._recent_stores: deque[Stored] = deque(maxlen=_REMEMBERED_READS)

    def read_runs(self, reader: StoreReader, runs: Runs, share: float) -> _Panel:
        """Returns an array with a row for each run. Its rows need not lie end to end.

        `share` is the fraction of the panels' memory that these runs may use. It is a half for
        each half of a fused weight, since the two are read in turn and each needs a panel.
        """
        self._recent_stores.append(runs.store)
        held_runs = next((held for held in self._panels if held.holds(runs)), None)
        if held_runs is None:
            held_runs = self._add_panel(reader, runs, share)
        self._panels.move_to_end(held_runs)
        start = runs.offset - held_runs.offset
        return self._panels[held_runs][:, start : start + runs.length]

    def _add_panel(self, reader: StoreReader, runs: Runs, share: float) -> Runs:
        store = runs.store
        url = store.path if isinstance(store, InFile) and is_url(store.path) else None
        most_bytes = MOST_PANEL_BYTES if url else self._most_local_bytes
        # An average reads one weight from several checkpoints in turn. Their files share the
        # memory, since each would otherwise evict the others' panels.
        share = min(share, 1 / len(set(self._recent_stores)))
        affordable_width = int(share * most_bytes) // runs.row_count
        width = max(runs.length, min(affordable_width, runs.stride))
        room_for_old_panels = most_bytes - width * runs.row_count
        while self._panels and self._count_bytes() > room_for_old_panels:
            self._panels.popitem(last=False)

        if url:
            panel = _fetch_panel(url, runs._replace(length=width))
            if panel.shape[1] < runs.length:
                raise InputError(f"{url}: the file became shorter while it was read")
        else:
            panel = _read_local_panel(reader, runs, width)
        held_runs = runs._replace(length=panel.shape[1])
        self._panels[held_runs] = panel
        return held_runs

    def _count_bytes(self) -> int:
        return sum(panel.nbytes for panel in self._panels.values())


def _read_local_panel(reader: StoreReader, runs: Runs, width: int) -> _Panel:
    """Returns the runs at this width, or at less if the store ends within the last one."""
    room_in_last_row = reader.measure_store(runs.store) - runs.starts[-1]
    width = max(runs.length, min(width, room_in_last_row))
    panel = np.empty((runs.row_count, width), np.uint8)
    if width == runs.stride:  # The runs adjoin, so one read takes them all.
        reader.read_into(runs.store, runs.offset, panel.reshape(-1).data)
    else:
        reader.read_runs_into(runs.store, runs.starts, panel)
    return panel


def _fetch_panel(url_text: str, runs: Runs) -> _Panel:
    """Returns the runs. They are all cut short if the object ends within the last one."""
    url = Url.from_text(url_text)
    rows_at_once = max(MOST_BYTES_OF_A_REQUEST // runs.stride, 1)
    if runs.stride - runs.length > _LONGEST_FETCHED_GAP:
        rows_at_once = 1
    panel = np.empty((runs.row_count, runs.length), np.uint8)
    missing_bytes = 0
    for first_row in range(0, runs.row_count, rows_at_once):
        rows = panel[first_row : first_row + rows_at_once]
        start = runs.offset + first_row * runs.stride
        size = (len(rows) - 1) * runs.stride + runs.length
        data = url.storage.read_range(url.key, start, start + size)
        # The last run of a widened panel may reach past the object's end. It is padded here, and
        # the padded columns are cut off below.
        missing_bytes = max(missing_bytes, size - len(data))
        padded_data = data.ljust(size)
        # This view of the data steps over the gaps between the runs.
        rows[...] = np.ndarray(rows.shape, np.uint8, padded_data, strides=(runs.stride, 1))
    return panel[:, : max(runs.length - missing_bytes, 0)]
