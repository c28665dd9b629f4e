"""Draws the heat map of `diff --plot`: how far the weights have moved, by layer and kind or step.

Labels come from a checkpoint's keys, so matplotlib is told to take none of them for mathematics.
"""

from __future__ import annotations

import io
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError, WriteError
from ..text import escape_controls
from .figures import Change

_SUFFIXES = (".png", ".svg")
_SETTINGS: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "pp-adapt",
    "font.size": 9,
}
_MOST_LABELS = 100
"""An axis with more rows or columns than this labels only some."""
_MOST_COLUMNS_WITH_NUMBERS = 24
_MOST_FULL_WIDTH_COLUMNS = _MOST_LABELS / 2
"""With more columns than this, the cells get narrower and the figure no wider."""
_MOST_LABEL_CHARACTERS = 48
_MOST_CELLS_WITH_NUMBERS = 150
_MOST_DECADES = 4
"""Colours span at most this many powers of ten, so one huge change does not flatten the rest."""

# These states of a cell have no place on the scale of colours.
_UNCHANGED = "unchanged"
_FROM_ZERO = "moved from zero"
_NOT_FINITE = "NaN or infinity"
_COLOUR_BY_STATE = {_UNCHANGED: "#d9d9d9", _FROM_ZERO: "#f4a6d7", _NOT_FINITE: "#e31a1c"}


@dataclass(frozen=True)
class HeatMap:
    title: str
    rows: Sequence[str]
    columns: Sequence[str]
    cells: Mapping[tuple[str, str], Change]
    """The cells are listed by their row and column. One that is missing stays blank."""


def check_plot_path(path: Path) -> None:
    """Refuses a plot that could not be drawn, before any checkpoint is read for it."""
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"--plot must name a .png or .svg file, not {path.name}")
    if not path.parent.is_dir():
        raise InputError(f"{path.parent}: no such folder\nMake it, or give --plot another path.")
    if path.is_dir():
        raise InputError(f"{path} is a folder\nGive --plot the path of a file.")
    if find_spec("matplotlib") is None:
        raise InputError("--plot needs matplotlib\nRun `pip install 'pp-adapt[plot]'`.")


def write_heat_map(heat_map: HeatMap, path: Path) -> None:
    """Draws the map into a file, which is replaced only once the picture is whole."""
    import matplotlib.style

    picture = io.BytesIO()
    with matplotlib.style.context(["default", _SETTINGS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A key may be in any script.
        file_format = path.suffix.lower().removeprefix(".")
        figure = _draw_figure(heat_map)
        figure.savefig(
            picture, format=file_format, dpi=120, bbox_inches="tight", metadata={"Date": None}
        )
    temporary_path = path.with_name(f".pp-adapt-plot-{os.getpid()}")
    try:
        temporary_path.write_bytes(picture.getvalue())
        temporary_path.replace(path)
    except OSError as error:
        if temporary_path.exists():
            temporary_path.unlink()
        raise WriteError(f"{path}: {error.strerror}\nGive --plot another path.") from None


def _draw_figure(heat_map: HeatMap) -> Any:
    from matplotlib.figure import Figure

    row_count = len(heat_map.rows)
    column_count = len(heat_map.columns)
    has_few_cells = row_count * column_count <= _MOST_CELLS_WITH_NUMBERS
    has_numbers = has_few_cells and column_count <= _MOST_COLUMNS_WITH_NUMBERS
    # These are the inches of the cells alone. The labels lie outside, and saving makes room.
    cell_width, cell_height = (0.7, 0.36) if has_numbers else (0.36, 0.15)
    width = max(min(column_count, _MOST_FULL_WIDTH_COLUMNS) * cell_width, 3)
    height = max(min(row_count, _MOST_LABELS) * cell_height, 1.8)
    figure = Figure(figsize=(width, height))
    axes = figure.add_axes((0, 0, 1, 1))
    colours, scale = _colour_cells(heat_map)
    axes.imshow(colours, aspect="auto", interpolation="nearest")
    axes.set_title(escape_controls(heat_map.title), loc="left", pad=12)
    axes.set_ylabel("layer")
    axes.set_yticks(*_choose_labels(heat_map.rows))
    axes.set_xticks(
        *_choose_labels(heat_map.columns), rotation=45, ha="right", rotation_mode="anchor"
    )
    if has_numbers:
        _write_numbers(axes, heat_map, colours)

    # The bar and the legend are placed in fractions of the figure: inches divided by its size.
    bar_height = min(3 / height, 1)
    if scale is not None:
        bar_axes = figure.add_axes((1 + 0.2 / width, 1 - bar_height, 0.16 / width, bar_height))
        _draw_colour_bar(figure, bar_axes, scale)
    _draw_legend(axes, heat_map, corner=(1 + 0.1 / width, 1 - bar_height - 0.1 / height))
    return figure


def _find_state(change: Change) -> str | None:
    """Returns the state of a cell that has no place on the scale, or else None."""
    if change.non_finite:
        return _NOT_FINITE
    if change.relative_change == 0:
        return _UNCHANGED
    if math.isinf(change.relative_change):
        return _FROM_ZERO
    return None


def _colour_cells(heat_map: HeatMap) -> tuple[Any, Any]:
    """Returns the red, green, blue and alpha of each cell, and the scale if any cell is on it."""
    from matplotlib.colors import to_rgba

    values = [c.relative_change for c in heat_map.cells.values() if _find_state(c) is None]
    scale = _make_scale(values) if values else None
    colours = np.ones((len(heat_map.rows), len(heat_map.columns), 4))
    for row_number, row in enumerate(heat_map.rows):
        for column_number, column in enumerate(heat_map.columns):
            change = heat_map.cells.get((row, column))
            if change is None:
                continue
            if state := _find_state(change):
                colours[row_number, column_number] = to_rgba(_COLOUR_BY_STATE[state])
            elif scale is not None:
                colours[row_number, column_number] = scale.to_rgba(change.relative_change)
    return colours, scale


def _make_scale(values: Sequence[float]) -> Any:
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import LogNorm

    typical = float(np.median(values))
    reach = 10 ** (_MOST_DECADES / 2)
    lowest = max(min(values), typical / reach)
    # The scale spans at least a factor of ten, or noise would look like a finding.
    highest = max(min(max(values), typical * reach), lowest * 10)
    return ScalarMappable(LogNorm(lowest, highest), "viridis")


def _draw_colour_bar(figure: Any, bar_axes: Any, scale: Any) -> None:
    from matplotlib.ticker import LogLocator, NullFormatter

    bar = figure.colorbar(
        scale, cax=bar_axes, extend="both", ticks=LogLocator(subs=(1, 3)), format="{x:.3g}"
    )
    bar.ax.yaxis.set_minor_formatter(NullFormatter())
    bar.set_label("norm of B - A over norm of A")


def _draw_legend(axes: Any, heat_map: HeatMap, corner: tuple[float, float]) -> None:
    from matplotlib.patches import Patch

    states = {_find_state(change) for change in heat_map.cells.values()}
    patches = [
        Patch(color=colour, label=state)
        for state, colour in _COLOUR_BY_STATE.items()
        if state in states
    ]
    if patches:
        axes.legend(handles=patches, loc="upper left", bbox_to_anchor=corner, frameon=False)


def _write_numbers(axes: Any, heat_map: HeatMap, colours: Any) -> None:
    for (row, column), change in heat_map.cells.items():
        if _find_state(change) is not None:
            continue
        row_number = heat_map.rows.index(row)
        column_number = heat_map.columns.index(column)
        _, green, _, _ = colours[row_number, column_number]
        ink = "black" if green > 0.6 else "white"  # On this scale, green is what makes it light.
        text = f"{change.relative_change:.2g}"
        axes.text(column_number, row_number, text, ha="center", va="center", color=ink, size=8)


def _choose_labels(names: Sequence[str]) -> tuple[list[int], list[str]]:
    """Returns the positions on an axis that get a label, and the labels."""
    positions = list(range(0, len(names), math.ceil(len(names) / _MOST_LABELS)))
    labels = []
    for position in positions:
        label = escape_controls(names[position])
        if len(label) > _MOST_LABEL_CHARACTERS:
            label = "…" + label[-_MOST_LABEL_CHARACTERS:]
        labels.append(label)
    return positions, labels
