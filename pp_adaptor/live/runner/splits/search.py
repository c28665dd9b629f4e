"""Runs a model on the ranks of one degree, and finds the order of each split tensor on the way.

A *bundle* is a split weight with its bias, and its *order* says which indices each rank holds. A
bundle is *open* from its first use until it is settled. Whenever a call ends with an output that is
whole, the search goes back to before the open bundles were used, and replays from there:

1. If the output differs from that at mp=1, it tries other orders until one agrees.
2. It then gives each stretch of each bundle to the wrong ranks in turn. A bundle is *proved* only
   if that always spoils the output, and if the inputs reach it up to the edges of the ranks' parts.
   Otherwise the agreement says nothing about it.

A *stretch* is a section of the split axis that is split by itself, such as `gate` in `[gate | up]`.
A *time* is a count of started calls. Every rank runs the same search, and takes the same decisions.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from enum import Enum
from functools import partial
from typing import Any

from ..inputs import Inputs
from .calls import Call, CallFollower, CallName, Replay
from .comparing import Comparer
from .lookups import compare_edge_rows
from .orders import Order, Partition, combine_candidates, divide_evenly, list_candidates
from .proving import AGREEMENT, Measure, are_edges_reached, has_any_effect, select_bundles_that_show
from .tensors import Bundle, WeightFiller
from .watching_cuts import CutWatcher

_MOST_ATTEMPTS = 400
_MOST_SECOND_ATTEMPTS = 100
_FEWEST_ATTEMPTS = 16
_MOST_WORK_OF_A_SEARCH = 3_000_000_000
"""Work is counted in elements of weights, so that every machine gives up at the same point."""
_WORK_OF_A_CALL = 500_000


class Outcome(str, Enum):
    """An outcome says what running has shown of a bundle's order."""

    PROVED = "proved"
    UNREACHED = "unreached"
    PARTLY_REACHED = "partly reached"
    WITHOUT_EFFECT = "without effect"
    NO_AGREEMENT = "no agreement"


class _ReplayEnd(BaseException):
    """This stops a replay once its result is known. A model might catch an Exception."""


class Search:
    """A search fills in `outcomes`, and leaves each bundle in the best order that it has found."""

    def __init__(
        self,
        follower: CallFollower,
        filler: WeightFiller,
        comparer: Comparer,
        cuts: CutWatcher,
        hints: Sequence[Partition],
        on_progress: Callable[[], None],
    ) -> None:
        self.outcomes: dict[Bundle, Outcome] = {}
        self.failed_path_by_bundle: dict[Bundle, str] = {}
        """For a bundle without agreement, this is the sublayer whose output has differed."""
        self._follower = follower
        self._filler = filler
        self._comparer = comparer
        self._cuts = cuts
        self._hints = hints
        self._on_progress = on_progress

        self._first_use_times: dict[Bundle, int] = {}
        self._open_bundles: list[Bundle] = []
        self._last_settled_bundles: list[Bundle] = []
        self._order_by_kind: dict[Hashable, Order] = {}
        self._failed_kinds: set[Hashable] = set()
        self._partly_reached_bundles: set[Bundle] = set()
        self._agreed_end_times: dict[CallName, int] = {}
        self._failed_calls: set[CallName] = set()
        self._ignored_calls: set[CallName] = set()
        """These calls' outputs are whole, but a correct order permutes them, so we skip them."""
        self._is_replaying = False
        self._replayed_count = 0
        """This many calls have ended in the latest replay."""

    def run(self, inputs: Inputs, bundles: Iterable[Bundle]) -> None:
        self._filler.on_use = self._note_use
        self._follower.run_model(inputs, self._check_call)
        self._close_bundles(self._open_bundles, Outcome.WITHOUT_EFFECT)
        for bundle in bundles:
            outcome = self.outcomes.setdefault(bundle, Outcome.UNREACHED)
            if outcome == Outcome.WITHOUT_EFFECT and bundle in self._partly_reached_bundles:
                self.outcomes[bundle] = Outcome.PARTLY_REACHED
            if outcome != Outcome.PROVED and len(bundle.order) == 1:
                # The best guess for an expert that no token has reached is its neighbours' order.
                bundle.order = self._order_by_kind.get(bundle.kind, bundle.order)

    def _note_use(self, bundle: Bundle) -> None:
        if self._is_replaying or bundle in self._open_bundles:
            return
        if self.outcomes.get(bundle) in (Outcome.PROVED, Outcome.NO_AGREEMENT):
            return
        if bundle not in self._first_use_times:
            bundle.order = self._order_by_kind.get(bundle.kind, bundle.order)
        # A call that starts anew must not lose the time of a use in its first attempt.
        first_use_time = self._first_use_times.get(bundle, self._follower.time)
        self._first_use_times[bundle] = min(first_use_time, self._follower.time)
        self._open_bundles.append(bundle)

    def _check_call(self, call: Call, output: Any) -> None:
        self._on_progress()
        comparison = self._comparer.compare_outputs(call, output)
        name = call.name
        if comparison is None or name in self._ignored_calls:
            return
        if name not in self._agreed_end_times and name not in self._failed_calls:
            self._judge_new_output(call, comparison.difference <= AGREEMENT)
        comparison.restore_outputs()
        if comparison.covers_all_outputs:
            # The bundles that were first used in this call can affect later calls only through its
            # outputs. All of those were compared, so a bundle that is still open has no effect.
            times = self._first_use_times
            inner_bundles = [b for b in self._open_bundles if times[b] > call.start_time]
            self._close_bundles(inner_bundles, Outcome.WITHOUT_EFFECT)

    def _judge_new_output(self, call: Call, agrees: bool) -> None:
        """Records the output's agreement, or goes back to examine the bundles that led to it."""
        bundles = list(self._open_bundles)
        end_time = self._follower.time
        if bundles:
            self._go_back(bundles, partial(self._examine, call.name, end_time, bundles, agrees))
        elif agrees:
            self._agreed_end_times[call.name] = end_time
        else:
            self._search_further_back(call.name, end_time, bundles)

    def _go_back(self, bundles: list[Bundle], work: Callable[[Replay], None]) -> None:
        """Unwinds to a call that was running at the bundles' first use, for `work` to replay."""
        time = min(self._first_use_times[bundle] for bundle in bundles)
        if any(map(self._is_table, bundles)):  # A table's callers may renumber the row ids.
            time = self._follower.find_first_entry_time(time)
        self._follower.go_back(time, work)

    def _is_table(self, bundle: Bundle) -> bool:
        """Tells whether the model looks up the bundle's rows by index, as in an embedding."""
        return bundle.table_shape in self._cuts.table_shapes

    def _examine(
        self, name: CallName, end_time: int, bundles: list[Bundle], agrees: bool, replay: Replay
    ) -> None:
        """Searches for agreeing orders if the output disagrees, and then tries to prove them."""
        agrees = agrees and self._do_tables_agree(bundles, replay, name)
        if not agrees and not self._find_agreeing_orders(bundles, replay, name):
            self._search_further_back(name, end_time, bundles)
            return
        self._agreed_end_times[name] = end_time
        # An output, such as a rotary table, is often independent of the open bundles.
        if not agrees or has_any_effect(bundles, self._make_measure(replay, name)):
            self._prove_bundles(bundles, replay, name)

    def _search_further_back(self, name: CallName, end_time: int, bundles: list[Bundle]) -> None:
        """Reopens the bundles that were settled last, since an order that agreed can be wrong.

        For example, a gathered output agrees when each rank holds one contiguous part, even if
        later code takes that output apart rank by rank and so needs another order.
        """
        reopened_bundles = self._last_settled_bundles + bundles
        is_known_to_fail = any(bundle.kind in self._failed_kinds for bundle in bundles)
        if is_known_to_fail or not self._last_settled_bundles:
            self._give_up(name, bundles or self._last_settled_bundles)
            return
        start_time = min(self._first_use_times[bundle] for bundle in reopened_bundles)
        calls_between = {n for n, time in self._agreed_end_times.items() if time >= start_time}

        def search_again(replay: Replay) -> None:
            ignored_before = self._ignored_calls
            self._ignored_calls = ignored_before | calls_between
            attempt_count = _MOST_SECOND_ATTEMPTS
            if not self._find_agreeing_orders(reopened_bundles, replay, name, attempt_count):
                self._ignored_calls = ignored_before
                self._give_up(name, bundles or self._last_settled_bundles)
                return
            self._agreed_end_times[name] = end_time
            for bundle in reopened_bundles:
                self.outcomes.pop(bundle, None)
            self._open_bundles = list(reopened_bundles)
            self._prove_bundles(reopened_bundles, replay, name)

        self._go_back(reopened_bundles, search_again)

    def _give_up(self, name: CallName, bundles: list[Bundle]) -> None:
        self._failed_calls.add(name)
        for bundle in bundles:
            self.failed_path_by_bundle[bundle] = name.path
            self._failed_kinds.add(bundle.kind)
        self._close_bundles(bundles, Outcome.NO_AGREEMENT)
        self._last_settled_bundles = []

    def _close_bundles(self, bundles: Iterable[Bundle], outcome: Outcome) -> None:
        closed_bundles = dict.fromkeys(bundles, outcome)
        self.outcomes.update(closed_bundles)
        self._open_bundles = [b for b in self._open_bundles if b not in closed_bundles]

    def _find_agreeing_orders(
        self,
        bundles: list[Bundle],
        replay: Replay,
        name: CallName,
        most_attempts: int = _MOST_ATTEMPTS,
    ) -> bool:
        """Tries orders until the output agrees. On failure, it restores the original orders."""
        measure = self._make_measure(replay, name)
        first_orders = [bundle.order for bundle in bundles]
        work_before = self._filler.element_count
        self._cuts.forget()
        measure(math.inf)  # This shows the cuts that the code makes on the way to the output.
        work = self._filler.element_count - work_before + _WORK_OF_A_CALL * self._replayed_count

        teams = _form_teams(bundles)
        at_mp1 = self._comparer.reference.partitions
        candidates = [
            list_candidates(team[0].lengths, self._cuts.seen, at_mp1, self._hints) for team in teams
        ]
        # Ranks may cut at different places, but must try the same orders. So all use rank 0's.
        candidates = self._comparer.rank.exchange(candidates)[0]
        attempt_count = min(max(_MOST_WORK_OF_A_SEARCH // work, _FEWEST_ATTEMPTS), most_attempts)
        if any(bundle.kind in self._failed_kinds for bundle in bundles):
            attempt_count = _FEWEST_ATTEMPTS
        for orders in itertools.islice(combine_candidates(candidates), attempt_count):
            for team, order in zip(teams, orders):
                for bundle in team:
                    bundle.order = order
            if measure(AGREEMENT) <= AGREEMENT and self._do_tables_agree(bundles, replay, name):
                _prefer_even_stretches([b for b in bundles if not self._is_table(b)], measure)
                return True
        for bundle, order in zip(bundles, first_orders):
            bundle.order = order
        return False

    def _do_tables_agree(self, bundles: list[Bundle], replay: Replay, name: CallName) -> bool:
        """Tells whether no table is seen to be wrong at rows that the inputs do not look up."""
        tables = filter(self._is_table, bundles)
        return all(self._compare_edge_rows(table, replay, name) is not False for table in tables)

    def _compare_edge_rows(self, table: Bundle, replay: Replay, name: CallName) -> bool | None:
        def measure_on(inputs: Inputs) -> float:
            return self._measure_difference(replay._replace(inputs=inputs), name, AGREEMENT)

        return compare_edge_rows(table, replay.inputs, measure_on, self._comparer.rank)

    def _prove_bundles(self, bundles: list[Bundle], replay: Replay, name: CallName) -> None:
        """Settles the bundles whose orders show in the output. The others stay open."""
        measure = self._make_measure(replay, name)
        tables = filter(self._is_table, bundles)
        proved_bundles = [table for table in tables if self._compare_edge_rows(table, replay, name)]
        other_bundles = [bundle for bundle in bundles if bundle not in proved_bundles]
        for team in _form_teams(other_bundles):
            for bundle in select_bundles_that_show(team, measure):
                if self._are_edges_reached(bundle, measure):
                    proved_bundles.append(bundle)
                    self._order_by_kind[bundle.kind] = bundle.order
                else:
                    self._partly_reached_bundles.add(bundle)
        self._close_bundles(proved_bundles, Outcome.PROVED)
        if proved_bundles:
            self._last_settled_bundles = proved_bundles

    def _are_edges_reached(self, bundle: Bundle, measure: Measure) -> bool:
        is_table = self._is_table(bundle)
        if not is_table and self._order_by_kind.get(bundle.kind) == bundle.order:
            return True  # The same code has reached the edges in an earlier layer.
        return are_edges_reached(bundle, measure, is_table)

    def _make_measure(self, replay: Replay, last_name: CallName) -> Measure:
        return partial(self._measure_difference, replay, last_name)

    def _measure_difference(self, replay: Replay, last_name: CallName, limit: float) -> float:
        """Replays up to a call's end, and returns the largest difference of an output on the way.

        It stops as soon as a difference exceeds the limit.
        """
        differences = []

        def check_call(call: Call, output: Any) -> None:
            self._on_progress()
            self._replayed_count += 1
            name = call.name
            has_reached_last_call = name == last_name
            is_checked = has_reached_last_call or name in self._agreed_end_times
            if name in self._ignored_calls or not (is_checked or name in self._failed_calls):
                return
            comparison = self._comparer.compare_outputs(call, output)
            if is_checked:
                differences.append(comparison.difference if comparison else math.inf)
            if has_reached_last_call or max(differences, default=0) > limit:
                raise _ReplayEnd
            if comparison:
                comparison.restore_outputs()

        self._is_replaying = True
        self._replayed_count = 0
        try:
            replay.run(replay.inputs, check_call)
        except _ReplayEnd:
            return max(differences)
        finally:
            self._is_replaying = False
        # The last call was never reached. Other weights can change the path, as in a router.
        return math.inf


def _form_teams(bundles: list[Bundle]) -> list[list[Bundle]]:
    """Groups the bundles that are given one order together, such as those of a list of experts."""
    bundles_by_kind = defaultdict(list)
    for bundle in bundles:
        bundles_by_kind[bundle.kind].append(bundle)
    teams = []
    for like_bundles in bundles_by_kind.values():
        if len(like_bundles) > 2:
            teams.append(like_bundles)
        else:  # These are few enough to be tried apart, and may be unrelated items of a Sequential.
            teams += [[bundle] for bundle in like_bundles]
    return teams


def _prefer_even_stretches(bundles: list[Bundle], measure: Measure) -> None:
    """Divides unequal stretches evenly where that agrees too.

    If one weight holds several experts, those that get no token can look like one long stretch.
    """
    for bundle in bundles:
        agreeing_order = bundle.order
        bundle.order = divide_evenly(agreeing_order)
        if bundle.order != agreeing_order and measure(AGREEMENT) > AGREEMENT:
            bundle.order = agreeing_order
