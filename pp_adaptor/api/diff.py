"""The diff command, which measures how far each whole tensor has moved between two checkpoints.

A *role* says what a tensor is to its parameter: the weight, the master weight, or a slot of the
optimizer. A *kind* groups the same tensor of every layer, such as all the query projections. A
*run* is a training job's folder, and its *saves* are the checkpoints in it.
"""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import closing
from itertools import pairwise
from typing import NamedTuple, TypeVar

from ..conventions.slots import is_step_counter
from ..errors import InputError, list_some, refusing_unreadable_files
from ..extract import Extraction, extract
from ..extract.runs import Save
from ..extract.save_choice import find_run
from ..measuring.comparing import compare_tensors
from ..measuring.figures import Change, combine_changes
from ..measuring.heat_map import HeatMap, check_plot_path, write_heat_map
from ..measuring.places import Place, find_places
from ..measuring.readings import MeasuringPool, OnProgress, Reading
from ..measuring.reports import DiffReport, StepChange, TensorChange, TotalChange
from ..model.model import WEIGHT
from ..model.notes import Notes
from ..paths import resolve_path
from .listener import Listener
from .measured_models import make_models_to_measure
from .measuring_options import DiffOptions
from .options import copy_hints

_WHOLE_MODEL = "all"
_WHOLE_LAYER = "(whole layer)"

_Group = TypeVar("_Group", bound=Hashable)


class _Pair(NamedTuple):
    """A pair is one tensor as A has it and as B has it."""

    key: str
    role: str
    place: Place
    reading: Reading


class _Move(NamedTuple):
    """A move is the change of one tensor."""

    key: str
    role: str
    place: Place
    change: Change
    counts_in_totals: bool
    """This is false for integer buffers and step counters, which would dominate the totals."""


def run_diff(options: DiffOptions, listener: Listener) -> DiffReport:
    notes = Notes()
    with refusing_unreadable_files():
        plot_path = resolve_path(options.plot) if options.plot else None
        if plot_path:
            check_plot_path(plot_path)
        with closing(MeasuringPool(compare_tensors, Change, options.workers)) as pool:
            try:
                if options.b is None:
                    report, heat_map = _follow_run(options, pool, listener, notes)
                else:
                    report, heat_map = _compare_pair(options, pool, listener, notes)
            finally:
                listener.on_reading_end()
    if plot_path:
        if not heat_map.cells:
            raise InputError("--plot draws the weights, and the checkpoints have none in common")
        write_heat_map(heat_map, plot_path)
    return dataclasses.replace(
        report,
        plot=str(plot_path) if plot_path else None,
        assumptions=notes.assumptions,
        notices=[*notes.notices, *notes.losses],
    )


def _compare_pair(
    options: DiffOptions, pool: MeasuringPool[Change], listener: Listener, notes: Notes
) -> tuple[DiffReport, HeatMap]:
    a = extract(options.a, copy_hints(options), notes)
    b = extract(options.b or (), copy_hints(options), notes)
    moves = _measure_moves(a, b, pool, listener.on_reading, notes)
    weights = [move for move in moves if move.role == WEIGHT]
    in_layers = [move for move in weights if move.place.layer is not None]
    cells = _sum_by_group(weights, lambda move: (move.place.layer_name, _WHOLE_LAYER))
    cells |= _sum_by_group(in_layers, lambda move: (move.place.layer_name, move.place.kind))
    title = f"How far the weights moved from {_name_folder(a)} to {_name_folder(b)}"
    return _make_report(a, b, moves), _make_heat_map(title, cells)


def _follow_run(
    options: DiffOptions, pool: MeasuringPool[Change], listener: Listener, notes: Notes
) -> tuple[DiffReport, HeatMap]:
    """Compares each save with the one before it. Only two saves' indexes are held at a time."""
    saves = _list_saves(options, notes)
    pair_count = len(saves) - 1
    steps: list[StepChange] = []
    cells: dict[tuple[str, str], Change] = {}
    reports_of_most_moved: list[DiffReport] = []  # This holds only the largest move so far.

    def show_progress(done: int, total: int) -> None:
        # The saves of a run usually have the same size, so one pair's total stands for each pair's.
        listener.on_reading(len(steps) * total + done, pair_count * total)

    b = extract(saves[0].paths, copy_hints(options), notes)
    for earlier_save, save in pairwise(saves):
        a = b
        b = extract(save.paths, copy_hints(options), notes)
        moves = _measure_moves(a, b, pool, show_progress, notes)
        report = _make_report(a, b, moves)
        steps.append(_summarise_step(earlier_save, save, report))
        reports_of_most_moved = [max([*reports_of_most_moved, report], key=_rate_weights)]
        weights = [move for move in moves if move.role == WEIGHT]
        change_by_layer = _sum_by_group(weights, lambda move: move.place.layer_name)
        for layer_name, change in change_by_layer.items():
            cells[layer_name, save.name] = change
    report = dataclasses.replace(reports_of_most_moved[0], steps=steps)
    return report, _make_heat_map("How far the weights moved since the save before", cells)


def _list_saves(options: DiffOptions, notes: Notes) -> list[Save]:
    run = find_run(options.a, notes)
    if run is None:
        raise InputError(
            "diff was given one path, and that is not a run's folder with saves in it\n"
            "Pass two checkpoints, or a folder that holds saves such as checkpoint-100."
        )
    saves = run.list_finished_saves()
    passed_over = [
        f"passed over {entry.name}: {run.find_reason_to_pass_over(entry)}"
        for entry in run.entries
        if entry not in saves
    ]
    if len(saves) < 2:
        names = f"only {saves[0].name}" if saves else "none"
        cause = f"{run}: diff needs two finished saves, and the run has {names}"
        remedy = "Wait until the job has saved again, or pass two checkpoints."
        raise InputError("\n".join([cause, *passed_over, remedy]))
    notes.add_choice(
        f"took the {len(saves)} finished saves in {run}, from {saves[0].name} to {saves[-1].name}"
    )
    for line in passed_over:
        notes.add_choice(line)
    return saves


def _measure_moves(
    a: Extraction, b: Extraction, pool: MeasuringPool[Change], on_progress: OnProgress, notes: Notes
) -> list[_Move]:
    """Returns the move of each tensor that both checkpoints have, in the model's order."""
    pairs = _pair_tensors(a, b, notes)
    results = pool.measure([pair.reading for pair in pairs], on_progress)
    moves = []
    for (key, role, place, reading), changes in zip(pairs, results):
        counts_in_totals = "float" in reading.tensors[0].dtype and not is_step_counter(role)
        moves.append(_Move(key, role, place, combine_changes(changes), counts_in_totals))
    return moves


def _pair_tensors(a: Extraction, b: Extraction, notes: Notes) -> list[_Pair]:
    whole_a, whole_b = make_models_to_measure([a, b], notes)
    places = find_places(*whole_a.checkpoint)
    pairs = []
    unpaired_counts: Counter[str] = Counter()
    for key, tensors_a in whole_a.tensors.items():
        tensors_b = whole_b.tensors.get(key, {})
        for role in tensors_a | tensors_b:
            tensor_a = tensors_a.get(role)
            tensor_b = tensors_b.get(role)
            if tensor_a is None or tensor_b is None or tensor_a.size != tensor_b.size:
                unpaired_counts[role] += 1
                continue
            # A single number has no axes in some layouts, and one in others.
            reading = Reading((tensor_a, tensor_b.reshape(tensor_a.shape)))
            pairs.append(_Pair(key, role, places[key], reading))
    if not pairs:
        raise InputError(
            f"{a.storage} and {b.storage} have no tensor in common\n"
            "Pass two checkpoints that both have weights, or both have optimizer state."
        )
    if unpaired_counts:
        counts = list_some((f"{role} ({n:,})" for role, n in unpaired_counts.items()), most=8)
        notes.add_notice(f"tensors that only one side has are left out: {counts}")
    return pairs


def _make_report(a: Extraction, b: Extraction, moves: Sequence[_Move]) -> DiffReport:
    in_layers = [move for move in moves if move.place.layer is not None]
    return DiffReport(
        a=[str(root) for root in a.storage.roots],
        b=[str(root) for root in b.storage.roots],
        tensors=[_describe_move(move) for move in sorted(moves, key=_rank_move)],
        totals=_list_totals(moves, lambda place: _WHOLE_MODEL),
        layers=_list_totals(moves, lambda place: place.layer_name),
        kinds=_list_totals(in_layers, lambda place: place.kind),
    )


def _rank_move(move: _Move) -> tuple[bool, bool, float]:
    """Returns a key that sorts weights first, then what is not finite, and then the most moved."""
    return move.role != WEIGHT, not move.change.non_finite, -move.change.relative_change


def _rate_weights(report: DiffReport) -> tuple[bool, float]:
    """Returns a sort key: whether any weight is not finite, then the weights' relative change."""
    for total in report.totals:
        if total.role == WEIGHT and total.non_finite:
            return True, 0.0
        if total.role == WEIGHT:
            return False, total.relative_change
    return False, 0.0


def _sum_by_group(
    moves: Sequence[_Move], find_group: Callable[[_Move], _Group]
) -> dict[_Group, Change]:
    changes_by_group = defaultdict(list)
    for move in moves:
        if move.counts_in_totals:
            changes_by_group[find_group(move)].append(move.change)
    return {group: combine_changes(changes) for group, changes in changes_by_group.items()}


def _list_totals(moves: Sequence[_Move], name_group: Callable[[Place], str]) -> list[TotalChange]:
    change_by_group = _sum_by_group(moves, lambda move: (name_group(move.place), move.role))
    return [
        TotalChange(
            name=name,
            role=role,
            relative_change=change.relative_change,
            cosine=_report_cosine(change),
            max_difference=change.max_difference,
            non_finite=change.non_finite,
        )
        for (name, role), change in change_by_group.items()
    ]


def _describe_move(move: _Move) -> TensorChange:
    return TensorChange(
        key=move.key,
        role=move.role,
        layer=move.place.layer,
        kind=move.place.kind,
        relative_change=move.change.relative_change,
        cosine=_report_cosine(move.change),
        max_difference=move.change.max_difference,
        non_finite=move.change.non_finite,
    )


def _report_cosine(change: Change) -> float | None:
    if change.norm_a == 0 or change.norm_b == 0:
        return None
    if change.distance == 0:
        return 1.0
    return max(-1.0, min(change.cosine, 1.0))  # Rounding may have taken it just past either end.


def _summarise_step(earlier_save: Save, save: Save, report: DiffReport) -> StepChange:
    return StepChange(
        a=earlier_save.name,
        b=save.name,
        totals=report.totals,
        layers=report.layers,
        kinds=report.kinds,
        most_moved=report.tensors[0],
    )


def _name_folder(checkpoint: Extraction) -> str:
    return checkpoint.storage.roots[0].name


def _make_heat_map(title: str, cells: dict[tuple[str, str], Change]) -> HeatMap:
    rows = list(dict.fromkeys(row for row, _ in cells))
    columns = list(dict.fromkeys(column for _, column in cells))
    return HeatMap(title, rows, columns, cells)
