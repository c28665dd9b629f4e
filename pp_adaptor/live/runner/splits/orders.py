"""Lists the orders in which the ranks might hold a tensor's split axis, the likeliest first.

An *order* divides the whole axis into *stretches*, each of which is split by itself. A fused
`[gate | up]` has two, so that at mp=2 the first rank holds the first half of each. The *plain*
order has one. A *partition* is the lengths of the sections into which code has cut an axis.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

Partition = tuple[int, ...]

_MOST_SEEN_ORDERS = 24
_MOST_EQUAL_STRETCHES = 12
_MOST_EVEN_PIECES = 256
_SMALL_WIDTHS = range(1, 5)
_WIDTHS_OF_A_PAIR = range(1, 9)


class Stretch(NamedTuple):
    """A stretch is a section of the whole axis."""

    length: int
    part_count: int
    """This is the degree, or less if several ranks hold the same part, such as one KV head."""


Order = tuple[Stretch, ...]


class Candidate(NamedTuple):
    """A candidate is an order to try. The lower its cost, the sooner it is tried."""

    cost: float
    order: Order


class AxisLengths(NamedTuple):
    """These are the lengths of an axis at mp=1, and on one rank of this degree."""

    whole: int
    local: int
    degree: int

    @property
    def is_even(self) -> bool:
        return self.whole == self.local * self.degree


@dataclass
class Partitions:
    """These are the partitions that a run has been seen to make."""

    of_cuts: set[Partition] = field(default_factory=set)
    """These come from splitting, slicing and concatenating."""
    of_reshapes: set[Partition] = field(default_factory=set)


def list_rank_ranges(
    order: Order, rank: int, degree: int, rotated_stretch: int | None = None
) -> list[range]:
    """Returns the indices of the whole axis that a rank holds, as a range for each stretch.

    In the stretch numbered `rotated_stretch`, the rank gets the next part in place of its own.
    """
    ranges = []
    stretch_start = 0
    for number, stretch in enumerate(order):
        part = rank * stretch.part_count // degree
        if number == rotated_stretch:
            part = (part + 1) % stretch.part_count
        part_length = stretch.length // stretch.part_count
        start = stretch_start + part * part_length
        ranges.append(range(start, start + part_length))
        stretch_start += stretch.length
    return ranges


def list_edges(order: Order, lengths: AxisLengths, width: int) -> list[range]:
    """Returns the *edges*: the end of each stretch's first part, and the start of its last part.

    Each edge has at most `width` indices, and none of them is padding.
    """
    edges = []
    stretch_start = 0
    for stretch in order:
        part_length = stretch.length // stretch.part_count
        edge_width = min(width, max(1, part_length // 4))
        if stretch.part_count > 1:
            first_part_end = stretch_start + part_length
            last_part_start = stretch_start + stretch.length - part_length
            for start in (first_part_end - edge_width, last_part_start):
                start = min(start, lengths.whole - edge_width)
                edges.append(range(start, start + edge_width))
        stretch_start += stretch.length
    return edges


def list_plain_orders(lengths: AxisLengths) -> list[Order]:
    """Returns the orders of one stretch. There is always at least one."""
    orders = _list_exact_plain_orders(lengths)
    if not lengths.is_even:  # The axis may be padded by degree, as a vocabulary often is.
        orders.append((Stretch(lengths.local * lengths.degree, lengths.degree),))
        if lengths.local > lengths.whole:
            orders.append((Stretch(lengths.local, 1),))
    return orders


def _list_exact_plain_orders(lengths: AxisLengths) -> list[Order]:
    part_count, remainder = divmod(lengths.whole, lengths.local)
    if remainder or lengths.degree % part_count != 0:
        return []
    return [(Stretch(lengths.whole, part_count),)]


def list_candidates(
    lengths: AxisLengths, on_rank: Partitions, at_mp1: Partitions, hints: Sequence[Partition]
) -> list[Candidate]:
    """Returns the plain orders, then those that the code's cuts or the hints suggest, then guesses.

    A hint is the relative widths of some weight's stretches, according to a family file.
    """
    seen_orders = _list_seen_orders(lengths, on_rank, at_mp1)
    hinted_orders = _list_orders_of_widths(lengths, hints)
    equal_widths = [(1,) * count for count in range(2, _MOST_EQUAL_STRETCHES + 1)]
    unequal_widths = [
        *itertools.product(_SMALL_WIDTHS, repeat=2),
        *itertools.product(_SMALL_WIDTHS, repeat=3),
        *itertools.product(_WIDTHS_OF_A_PAIR, repeat=2),
    ]
    # Costs add up over the tensors of a sublayer. So three tensors in orders that were seen are
    # tried before one tensor in an order that is only guessed.
    # A tier is the cost of its first order, the cost added for each further order, and its orders.
    tiers = [
        (0.0, 0.5, list_plain_orders(lengths)),
        (1.0, 0.1, seen_orders),
        (2.0, 0.1, hinted_orders),
        (4.0, 0.2, _list_orders_of_widths(lengths, equal_widths)),
        (6.0, 0.02, _list_orders_of_widths(lengths, unequal_widths)),
    ]
    cost_by_order: dict[Order, float] = {}
    for first_cost, cost_step, orders in tiers:
        for place, order in enumerate(orders):
            cost_by_order.setdefault(order, first_cost + place * cost_step)
    return sorted(Candidate(cost, order) for order, cost in cost_by_order.items())


def divide_evenly(order: Order) -> Order:
    """Cuts the stretches into the longest equal pieces: lengths (8, 4) become (4, 4, 4)."""
    length = math.gcd(*(stretch.length for stretch in order))
    piece_count = sum(stretch.length for stretch in order) // length
    part_counts = {stretch.part_count for stretch in order}
    if len(part_counts) > 1 or piece_count > _MOST_EVEN_PIECES:
        return order
    return (Stretch(length, order[0].part_count),) * piece_count


def _list_orders_of_widths(lengths: AxisLengths, ratios: Sequence[Partition]) -> list[Order]:
    """Returns an order for each ratio of stretch lengths, such as (2, 1, 1), that fits the axis."""
    if not lengths.is_even:
        return []
    orders = []
    for widths in ratios:
        unit, remainder = divmod(lengths.local, sum(widths))
        if remainder == 0:
            degree = lengths.degree
            orders.append(tuple(Stretch(unit * width * degree, degree) for width in widths))
    return orders


def _list_seen_orders(lengths: AxisLengths, on_rank: Partitions, at_mp1: Partitions) -> list[Order]:
    """Returns the orders that the partitions give, where a section may be partitioned in turn."""
    if lengths.whole == lengths.local:
        return []
    orders: list[Order] = []
    for sections in _pair_partitions(lengths, on_rank, at_mp1):
        orders_by_section = [
            _list_exact_plain_orders(section) + _list_seen_orders(section, on_rank, at_mp1)
            for section in sections
        ]
        combinations = itertools.product(*orders_by_section)
        for section_orders in itertools.islice(combinations, _MOST_SEEN_ORDERS):
            orders.append(tuple(itertools.chain(*section_orders)))
    return sorted(set(orders), key=lambda order: (len(order), order))[:_MOST_SEEN_ORDERS]


def _pair_partitions(
    lengths: AxisLengths, on_rank: Partitions, at_mp1: Partitions
) -> Iterator[list[AxisLengths]]:
    """Yields the sections of each partition of the rank's axis, with their lengths at mp=1."""
    degree = lengths.degree
    whole_partitions = [p for p in at_mp1.of_cuts | at_mp1.of_reshapes if sum(p) == lengths.whole]
    for local_partition in on_rank.of_cuts | on_rank.of_reshapes:
        if sum(local_partition) != lengths.local:
            continue
        # A reshape into heads has more sections at mp=1, so it finds no match, as intended.
        matches = {p for p in whole_partitions if len(p) == len(local_partition)}
        if lengths.is_even and local_partition in on_rank.of_cuts:
            matches.add(tuple(local * degree for local in local_partition))
        for whole_partition in matches:
            pairs = list(zip(whole_partition, local_partition))
            if all(local <= whole <= local * degree for whole, local in pairs):
                yield [AxisLengths(whole, local, degree) for whole, local in pairs]


def combine_candidates(lists: Sequence[Sequence[Candidate]]) -> Iterator[list[Order]]:
    """Yields each way to take one order from every list, those of the least total cost first."""

    def add_up_cost(places: tuple[int, ...]) -> float:
        return sum(candidates[place].cost for candidates, place in zip(lists, places))

    first_places = (0,) * len(lists)
    queue = [(add_up_cost(first_places), first_places)]
    queued_places = {first_places}
    while queue:
        _, places = heapq.heappop(queue)
        yield [candidates[place].order for candidates, place in zip(lists, places)]
        for number, place in enumerate(places):
            next_places = (*places[:number], place + 1, *places[number + 1 :])
            if place + 1 < len(lists[number]) and next_places not in queued_places:
                queued_places.add(next_places)
                heapq.heappush(queue, (add_up_cost(next_places), next_places))
