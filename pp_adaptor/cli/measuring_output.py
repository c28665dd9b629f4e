"""Prints the reports of `stats` and `diff` as plain text.

A *role* says what a tensor is to its parameter: the weight, the master weight, or a slot of the
optimizer. A *kind* groups the same tensor of every layer, such as all the query projections.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import PurePath
from typing import TypeVar

from ..conventions.slots import is_step_counter
from ..measuring.reports import (
    Anomaly,
    DiffReport,
    LayerStats,
    StatsReport,
    StepChange,
    TensorChange,
    TotalChange,
)
from .printing import format_count, print_labelled, print_line, print_table

_WEIGHT = "weight"
_MOST_ANOMALIES_OF_ONE_PROBLEM = 10
_MOST_WEIGHTS = 10
_MOST_STATE_TENSORS = 5

_Total = TypeVar("_Total", LayerStats, TotalChange)


def print_stats_report(report: StatsReport) -> None:
    _print_layer_stats(report.layers)
    print_line()
    if report.anomalies:
        print_line("What stands out:")
        _print_anomalies(report.anomalies)
    else:
        print_line(f"Nothing stands out in {format_count(len(report.tensors), 'tensor')}.")
    _print_notes(report)


def _print_layer_stats(layers: Sequence[LayerStats]) -> None:
    # Master weights would repeat the weights' statistics, so they get a column only if there are no
    # weights.
    other_roles = _list_other_roles(layers)
    if "master" in other_roles and any(layer.role == _WEIGHT for layer in layers):
        other_roles.remove("master")
    rows = []
    for name, stats_by_role in _group_by_name(layers).items():
        cells = [name, *_format_weight_stats(stats_by_role.get(_WEIGHT))]
        for role in other_roles:
            cells.append(f"{stats_by_role[role].rms:.3g}" if role in stats_by_role else "")
        non_finite_count = sum(stats.nan + stats.inf for stats in stats_by_role.values())
        rows.append([*cells, _format_unless_zero(non_finite_count)])
    other_headings = [f"{role} rms" for role in other_roles]
    headings = ["layer", "weights", "norm", "rms", "max abs", "zeros", *other_headings]
    print_table([*headings, "not finite"], rows)


def _format_weight_stats(stats: LayerStats | None) -> list[str]:
    if stats is None:
        return [""] * 5  # The columns are weights, norm, rms, max abs and zeros.
    numbers = [f"{number:.3g}" for number in (stats.norm, stats.rms, stats.max_abs)]
    return [f"{stats.size:,}", *numbers, f"{stats.zeros:,}"]


def _print_anomalies(anomalies: Sequence[Anomaly]) -> None:
    for _problem, group in groupby(anomalies, key=lambda anomaly: anomaly.problem):
        texts = [anomaly.text for anomaly in group]
        for text in texts[:_MOST_ANOMALIES_OF_ONE_PROBLEM]:
            print_line(f"  {text}")
        if unlisted_texts := texts[_MOST_ANOMALIES_OF_ONE_PROBLEM:]:
            print_line(f"  and {len(unlisted_texts):,} more like these, which --json lists")


def print_diff_report(report: DiffReport) -> None:
    if report.steps:
        _print_steps(report.steps)
        print_line()
        a = PurePath(report.a[0]).name
        b = PurePath(report.b[0]).name
        print_line(f"The weights moved most from {a} to {b}.")
        print_line()
    _print_changes(report)
    if report.plot:
        print_line(f"Wrote {report.plot}.")
    _print_notes(report)


def _print_changes(report: DiffReport) -> None:
    moved = [tensor for tensor in report.tensors if tensor.relative_change or tensor.non_finite]
    tensor_count = format_count(len(report.tensors), "tensor")
    if not moved:
        print_line(f"Nothing has moved in {tensor_count}.")
        return
    weights = [tensor for tensor in moved if tensor.role == _WEIGHT]
    state = [t for t in moved if t.role != _WEIGHT and not is_step_counter(t.role)]
    listed_tensors = [*weights[:_MOST_WEIGHTS], *state[:_MOST_STATE_TENSORS]]
    if not listed_tensors:  # Only step counters have moved.
        listed_tensors = moved[:_MOST_WEIGHTS]
    _print_tensors(listed_tensors)
    print_line(f"{len(moved)} of {tensor_count} moved. --json lists them all.")
    _print_totals("layer", [*report.layers, *report.totals])
    _print_totals("kind", report.kinds)


def _print_tensors(tensors: Sequence[TensorChange]) -> None:
    rows = []
    for tensor in tensors:
        cosine = "" if tensor.cosine is None else f"{tensor.cosine:.6f}"
        change = f"{tensor.relative_change:.3g}"
        difference = f"{tensor.max_difference:.3g}"
        non_finite = _format_unless_zero(tensor.non_finite)
        rows.append((tensor.key, tensor.role, change, cosine, difference, non_finite))
    print_table(("most moved", "role", "change", "cosine", "max difference", "not finite"), rows)


def _print_totals(heading: str, totals: Sequence[TotalChange]) -> None:
    """Prints the relative change of each role, with a row for each layer or kind."""
    if not totals:
        return
    roles = [_WEIGHT, *_list_other_roles(totals)]
    rows = []
    for name, total_by_role in _group_by_name(totals).items():
        rows.append([name, *(_format_total(total_by_role.get(role)) for role in roles)])
    print_line()
    print_table([heading, *roles], rows)


def _print_steps(steps: Sequence[StepChange]) -> None:
    roles = [_WEIGHT, *_list_other_roles([total for step in steps for total in step.totals])]
    rows = []
    for step in steps:
        total_by_role = {total.role: total for total in step.totals}
        changes = [_format_total(total_by_role.get(role)) for role in roles]
        tensor = step.most_moved
        most_moved = ""
        if tensor.relative_change or tensor.non_finite:
            most_moved = f"{tensor.key} ({_format_total(tensor)})"
        rows.append([step.a, step.b, *changes, most_moved])
    print_table(["from", "to", *roles, "most moved"], rows)


def _format_total(total: TotalChange | TensorChange | None) -> str:
    if total is None:
        return ""
    if total.non_finite:
        return "not finite"
    return f"{total.relative_change:.3g}"


def _format_unless_zero(count: int) -> str:
    return f"{count:,}" if count else ""


def _group_by_name(totals: Iterable[_Total]) -> dict[str, dict[str, _Total]]:
    """Returns the totals by their names, and then by their roles."""
    groups: dict[str, dict[str, _Total]] = defaultdict(dict)
    for total in totals:
        groups[total.name][total.role] = total
    return groups


def _list_other_roles(totals: Iterable[LayerStats | TotalChange]) -> list[str]:
    return sorted({total.role for total in totals} - {_WEIGHT})


def _print_notes(report: StatsReport | DiffReport) -> None:
    for assumption in report.assumptions:
        print_labelled("assumed", assumption)
    for notice in report.notices:
        print_labelled("note", notice)
