"""Learns how one of Paddle's name counters advances, to predict its numbers on other stages.

A tensor name such as `linear_6.w_0` has a *prefix* from the class of its layer, and a number from
a counter. Each process has one counter for each prefix, which advances whenever such a layer is
constructed. A pipeline is a list of *entries*, and its *blocks* are the entries that are
transformer layers. A stage constructs only its own entries, in order. With two Linear layers in
each block, the names are:

    stage 0    entry 1: linear_0, linear_1    entry 2: linear_2, linear_3
    stage 1    entry 3: linear_0, linear_1    entry 4: linear_2, linear_3

So there are two things to learn: the number at which an entry *starts* a stage, here 0, and the
*step* from one entry's lowest number to the next one's, here 2. A step can be larger than the
names suggest, because a layer without weights takes a number too.
"""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from ..conventions.names import may_be_weightless, parse_counters
from ..errors import InputError
from ..model.model import Layer

MODEL_OR_LIKE_HINT = "Pass --model, or --like with a checkpoint of the target job."

EntryKind = tuple[tuple[str, int], ...]
"""A kind lists an entry's keys that use a prefix, each with its offset from the lowest number.

Entries of one kind are taken to be of one class, and so to advance the counter alike.
"""


@dataclass(frozen=True)
class EntryNumbers:
    """These are the numbers that one entry's tensors have taken from one counter."""

    entry_id: str
    is_block: bool
    """This is set if the entry is a transformer layer."""
    lowest: int
    numbers: frozenset[int]
    kind: EntryKind

    @property
    def width(self) -> int:
        """The width counts from the lowest number to the highest, with any holes between them."""
        return max(self.numbers) - self.lowest + 1


def identify_entry(layer: Layer) -> str:
    """Returns an id that is the same on any stage: a shared layer's name, or else the index.

    A shared layer is one that several entries use, such as a tied embedding.
    """
    return layer.shared_name or str(layer.index)


def collect_entry_numbers(layer: Layer, blocks: frozenset[int]) -> dict[str, EntryNumbers]:
    """Returns, by prefix, the numbers in the names of a layer's tensors."""
    numbered_keys_by_prefix: dict[str, list[tuple[str, int]]] = defaultdict(list)
    for parameter in layer.parameters:
        if parameter.tied_to:  # Its name is that of a tensor which was constructed elsewhere.
            continue
        for prefix, number in parse_counters(parameter.name):
            numbered_keys_by_prefix[prefix].append((parameter.key, number))

    entry_id = identify_entry(layer)
    is_block = layer.index in blocks
    numbers_by_prefix = {}
    for prefix, numbered_keys in numbered_keys_by_prefix.items():
        numbers = frozenset(number for _, number in numbered_keys)
        lowest = min(numbers)
        kind = tuple(sorted((key, number - lowest) for key, number in numbered_keys))
        numbers_by_prefix[prefix] = EntryNumbers(entry_id, is_block, lowest, numbers, kind)
    return numbers_by_prefix


class NameCounter:
    """A NameCounter holds what the source shows of one prefix's counter, and predicts from it."""

    def __init__(
        self, prefix: str, stages: Sequence[Sequence[EntryNumbers]], block_step: int | None
    ) -> None:
        """Learns from each stage's entries.

        `block_step` is the step after each block, if the user has given it with --name_steps.
        """
        self.prefix = prefix
        self.stages = [entries for entries in stages if entries]
        """These are the source's stages that use the counter."""
        self.hole_count = 0
        """A hole is a number that no tensor has, though a later number of its stage is in use."""
        self.has_guessed = False
        """This is set once a predicted number rests on something that the source does not show."""

        self._block_step = block_step
        self._prebuilt_entry_ids: set[str] = set()
        """These entries were passed to the pipeline as layers that every rank had already built."""
        self._is_out_of_order = False
        self._starts_by_kind: dict[EntryKind, set[int]] = defaultdict(set)
        self._step_between_entries: dict[tuple[str, str], int] = {}
        self._steps_between_kinds: dict[tuple[EntryKind, EntryKind], set[int]] = defaultdict(set)
        self._steps_after_kind: dict[EntryKind, set[int]] = defaultdict(set)
        self._kinds_without_leading_hole: set[EntryKind] = set()
        """The source proves that these kinds of entry take no number before their tensors'."""
        self._kinds_without_trailing_hole: set[EntryKind] = set()
        """The source proves that these kinds of entry take no number after their tensors'."""
        for entries in self.stages:
            self._learn_from_stage(entries)

    def _learn_from_stage(self, entries: Sequence[EntryNumbers]) -> None:
        used_numbers = {number for entry in entries for number in entry.numbers}
        self.hole_count += max(used_numbers) + 1 - len(used_numbers)

        first = entries[0]
        self._starts_by_kind[first.kind].add(first.lowest)
        if first.lowest == 0:
            self._kinds_without_leading_hole.add(first.kind)

        previous = first
        for entry in entries[1:]:
            if entry.lowest >= previous.lowest + previous.width:
                self._learn_step(previous, entry)
                previous = entry
                continue
            # The counter has gone back, so this entry was constructed earlier than its turn.
            self._prebuilt_entry_ids.add(entry.entry_id)
            # We can predict such an entry's numbers only if it is not a block and was built before
            # the stage's first entry. It then keeps its numbers on any stage.
            if entry.is_block or max(entry.numbers) >= first.lowest:
                self._is_out_of_order = True

    def _learn_step(self, previous: EntryNumbers, entry: EntryNumbers) -> None:
        step = entry.lowest - previous.lowest
        self._step_between_entries[previous.entry_id, entry.entry_id] = step
        self._steps_between_kinds[previous.kind, entry.kind].add(step)
        self._steps_after_kind[previous.kind].add(step)
        if step == previous.width:
            self._kinds_without_trailing_hole.add(previous.kind)
            self._kinds_without_leading_hole.add(entry.kind)

    def has_one_start_per_kind(self) -> bool:
        """Tells whether entries of one kind start all their stages at the same number."""
        return all(len(starts) == 1 for starts in self._starts_by_kind.values())

    def starts_a_source_stage(self, entry: EntryNumbers) -> bool:
        """Tells whether this entry is the first to use the counter on a stage of the source."""
        return any(entries[0].entry_id == entry.entry_id for entries in self.stages)

    def restarts_on_each_stage(self) -> bool | None:
        """Tells whether two entries have the same number, which only a restart can give them.

        Returns None if the source cannot show it, as where only one stage uses the counter.
        """
        distinct_stages = set()
        entry_ids_by_number: dict[int, set[str]] = defaultdict(set)
        for entries in self.stages:
            distinct_stages.add(frozenset(entry.entry_id for entry in entries))
            for entry in entries:
                for number in entry.numbers:
                    entry_ids_by_number[number].add(entry.entry_id)
        if len(distinct_stages) < 2:
            return None
        return any(len(entry_ids) > 1 for entry_ids in entry_ids_by_number.values())

    def may_follow_another_pipeline(self) -> bool:
        """Tells whether the job may have built another pipeline first, such as a reference model.

        The stages then start at different numbers, or each starts at a multiple of the count of
        numbers that it uses, as a stage with linear_4 to linear_7 does.
        """
        starts = {entries[0].lowest for entries in self.stages}
        # A prebuilt entry keeps its own number even when it is first on a stage. Where there are
        # such entries, different starts therefore do not point to another pipeline.
        if len(starts) > 1 and not self._prebuilt_entry_ids:
            return True
        for entries in self.stages:
            start = entries[0].lowest
            width = max(entries[-1].numbers) + 1 - start
            starts_at_multiple_of_width = width > 0 and start >= width and start % width == 0
            if not starts_at_multiple_of_width:
                return False
        return True

    def find_hidden_block_step(self) -> int | None:
        """Returns the step of --name_steps, or else the blocks' common step if it is hidden.

        A step is hidden if it exceeds every block's width, so no block's own names reveal it.
        """
        if self._block_step:
            return self._block_step
        widths_by_kind = {}
        for entries in self.stages:
            for entry in entries:
                if entry.is_block:
                    widths_by_kind[entry.kind] = entry.width
        steps: set[int] = set()
        for kind, next_kind in product(widths_by_kind, repeat=2):
            steps.update(self._steps_between_kinds.get((kind, next_kind), ()))
        if len(steps) != 1:
            return None
        step = steps.pop()
        return step if step > max(widths_by_kind.values()) else None

    def predict_lowest_numbers(self, entries: Sequence[EntryNumbers]) -> list[int]:
        """Returns the lowest number of each entry, if one stage builds these in this order."""
        if self._is_out_of_order:
            raise self._make_error("its entries were not constructed in the order of their indices")
        lowest_numbers = []
        previous = None
        number = 0
        for entry in entries:
            if entry.entry_id in self._prebuilt_entry_ids:
                lowest_numbers.append(entry.lowest)
                continue
            if previous is None:
                number = self._predict_start(entry)
            else:
                number += self._predict_step(previous, entry)
            lowest_numbers.append(number)
            previous = entry
        return lowest_numbers

    def _predict_start(self, entry: EntryNumbers) -> int:
        """Returns the lowest number of an entry that comes first on its stage."""
        starts = self._starts_by_kind.get(entry.kind)
        if starts:
            if len(starts) > 1:
                raise self._make_error(f"its stages start counting at {sorted(starts)}")
            return min(starts)

        # No entry of this kind starts a stage of the source, so we take the lowest start of the
        # kinds that do. That start is certain if this kind, and at least one of those kinds, take
        # no number before their first tensor.
        without_hole = self._kinds_without_leading_hole
        is_sure = entry.kind in without_hole and not without_hole.isdisjoint(self._starts_by_kind)
        # Nor is it counted as a guess if this same entry starts a stage of the source, where its
        # keys or their offsets give it another kind.
        if not is_sure and not self.starts_a_source_stage(entry):
            self._note_guess()
        return min(map(min, self._starts_by_kind.values()))

    def _predict_step(self, previous: EntryNumbers, entry: EntryNumbers) -> int:
        """Returns the step between two entries, from the closest case that the source shows."""
        steps = self._steps_between_kinds.get((previous.kind, entry.kind))
        # --name_steps counts only a block's own layers. A following non-block entry may take a
        # number before its first tensor, so there a step seen in the source overrides the flag.
        if previous.is_block and self._block_step is not None and (entry.is_block or not steps):
            self._check_block_step(self._block_step, previous)
            return self._block_step
        step = self._step_between_entries.get((previous.entry_id, entry.entry_id))
        if step is not None:
            return step
        if steps:
            return self._get_only_step(steps, previous, entry)
        return self._predict_step_between_new_neighbours(previous, entry)

    def _predict_step_between_new_neighbours(
        self, previous: EntryNumbers, entry: EntryNumbers
    ) -> int:
        """Returns the step between two kinds of entry that are nowhere neighbours in the source."""
        guessed_step = previous.width
        if steps := self._steps_after_kind.get(previous.kind):
            # The best guess is the step from this kind to its neighbours in the source.
            guessed_step = self._get_only_step(steps, previous, entry)
        if (
            previous.kind in self._kinds_without_trailing_hole
            and entry.kind in self._kinds_without_leading_hole
        ):
            return previous.width  # No hole can lie between the two, so this is certain.
        self._note_guess()
        return guessed_step

    def _check_block_step(self, block_step: int, block: EntryNumbers) -> None:
        if block_step < block.width:
            raise InputError(
                f"--name_steps {self.prefix}={block_step}, "
                f"but a block has at least {block.width} such layers"
            )

    def _get_only_step(self, steps: set[int], previous: EntryNumbers, entry: EntryNumbers) -> int:
        """Returns the one step that the source shows. Refuses to choose among several."""
        if len(steps) == 1:
            return min(steps)
        remedy = MODEL_OR_LIKE_HINT
        if previous.is_block and entry.is_block:
            flag_value = shlex.quote(f"{self.prefix}=N")
            remedy += f" If every block creates N such layers, pass --name_steps {flag_value}."
        reason = f"entries of one kind advance that number by different steps, {sorted(steps)}"
        raise self._make_error(reason, remedy)

    def _note_guess(self) -> None:
        """Records a guess, if a layer of this class may take a number without leaving a tensor."""
        # Either the class is not known to always have weights, or a hole in the source shows that
        # some number was taken without a tensor.
        if may_be_weightless(self.prefix) or self.hole_count > 0:
            self.has_guessed = True

    def _make_error(self, reason: str, remedy: str = MODEL_OR_LIKE_HINT) -> InputError:
        return InputError(
            f"cannot tell how the target job numbers its {self.prefix}_N tensors: "
            f"in the source, {reason}\n{remedy}"
        )
