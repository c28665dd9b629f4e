"""Tests whether an output that agrees with the run at mp=1 says anything about a bundle's order.

A *bundle* is a split weight with its bias. Its *order* divides the split axis into *stretches*,
each of which the ranks hold in parts. An *edge* is an index at which one rank's part ends, or the
next one begins. Two different orders can agree on the first indices of a part, but not up to its
edges. So inputs that reach only some of a weight prove nothing unless they reach the edges too.
"""

from __future__ import annotations

from collections.abc import Callable

from .orders import list_edges
from .tensors import Amplification, Bundle

AGREEMENT = 1.0
"""Outputs agree if they differ by at most this many tolerances."""
CLEAR_DIFFERENCE = 5.0

_MOST_PROBES_OF_A_KIND = 8
_EDGE_WIDTH = 4
"""An activation can hide one column from a few tokens, so its neighbours are amplified too."""
_AMPLIFYING_FACTORS = (256.0, -256.0)

Measure = Callable[[float], float]
"""This replays the bundles' calls, and returns the difference from the run at mp=1, in tolerances.

Its argument is a limit. The replay may stop as soon as the difference exceeds the limit.
"""


def has_any_effect(bundles: list[Bundle], measure: Measure) -> bool:
    """Tells whether the output changes when the bundles get other random values."""
    for bundle in bundles:
        bundle.has_other_values = True
    difference = measure(AGREEMENT)
    for bundle in bundles:
        bundle.has_other_values = False
    return difference > AGREEMENT


def select_bundles_that_show(team: list[Bundle], measure: Measure) -> list[Bundle]:
    """Returns the bundles whose orders affect the output. A team is bundles of one kind."""
    first_bundles = team[:_MOST_PROBES_OF_A_KIND]
    other_bundles = team[_MOST_PROBES_OF_A_KIND:]
    shown_bundles = [bundle for bundle in first_bundles if _does_order_show(bundle, measure)]
    # A layer can have hundreds of experts. If the first few all affect the output, we accept the
    # other experts that the layer has called, since it does not compute any only to discard them.
    if shown_bundles == first_bundles:
        return team
    return shown_bundles + [bundle for bundle in other_bundles if _does_order_show(bundle, measure)]


def _does_order_show(bundle: Bundle, measure: Measure) -> bool:
    """Tells whether each of the bundle's stretches spoils the output if the wrong ranks hold it."""
    try:
        for number, stretch in enumerate(bundle.order):
            bundle.rotated_stretch = number
            if stretch.part_count > 1 and measure(CLEAR_DIFFERENCE) <= CLEAR_DIFFERENCE:
                return False
    finally:
        bundle.rotated_stretch = None
    return True


def are_edges_reached(bundle: Bundle, measure: Measure, is_table: bool) -> bool:
    """Tells whether the output depends on every edge. A table's rows are reached one by one."""
    edges = list_edges(bundle.order, bundle.lengths, 1 if is_table else _EDGE_WIDTH)
    return all(_does_amplifying_show(bundle, edge, measure) for edge in edges)


def _does_amplifying_show(bundle: Bundle, indices: range, measure: Measure) -> bool:
    try:
        for factor in _AMPLIFYING_FACTORS:
            bundle.amplification = Amplification(indices, factor)
            if measure(CLEAR_DIFFERENCE) > CLEAR_DIFFERENCE:
                return True
    finally:
        bundle.amplification = None
    return False
