"""What a source shows of the counter behind one prefix of its tensor names.

A stage constructs its own entries in order. So what is learned is the number at which a kind
of entry starts a stage, and the distance from one entry's lowest number to the next one's.
"""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..conventions.names import counters, may_be_weightless
from ..errors import InputError
from ..model.model import Layer

ASK_THE_JOB = "Pass --model, or --like with a checkpoint of the target job."

Kind = tuple[tuple[str, int], ...]
"""An entry's keys that use a prefix, each with its offset from the lowest number."""


@dataclass(frozen=True)
class Run:
    """The numbers that one entry has taken from one counter."""

    identity: str
    is_block: bool
    low: int
    numbers: frozenset[int]
    kind: Kind

    @property
    def width(self) -> int:
        return max(self.numbers) - self.low + 1


def runs_of(layer: Layer, blocks: frozenset[int]) -> dict[str, Run]:
    taken: dict[str, list[tuple[str, int]]] = defaultdict(list)
    for parameter in layer.parameters:
        if not parameter.tied_to:
            for prefix, number in counters(parameter.name):
                taken[prefix].append((parameter.key, number))
    runs = {}
    for prefix, pairs in taken.items():
        numbers = frozenset(number for _, number in pairs)
        low = min(numbers)
        kind = tuple(sorted((key, number - low) for key, number in pairs))
        identity = layer.shared_name or str(layer.index)
        runs[prefix] = Run(identity, layer.index in blocks, low, numbers, kind)
    return runs


class NameCounter:
    """What the source shows of one prefix's counter."""

    def __init__(self, prefix: str, stages: Sequence[Sequence[Run]], step: int | None) -> None:
        self.prefix, self.block_step = prefix, step
        self.stages = [runs for runs in stages if runs]
        self.made_ahead: set[str] = set()
        self.out_of_order = False
        self.between: dict[tuple[str, str], int] = {}
        self.starts: dict[Kind, set[int]] = defaultdict(set)
        self.steps: dict[tuple[Kind, Kind | None], set[int]] = defaultdict(set)
        self.skipped = 0
        """How many of the numbers up to its last no tensor has."""
        self.open_cleanly: set[Kind] = set()
        self.close_cleanly: set[Kind] = set()
        """The kinds of entry that are shown to take no number before, or after, their tensors'."""
        self.is_guessed = False
        """Whether a predicted number rests on something that the source does not show."""
        for runs in self.stages:
            self._learn(runs)

    def _learn(self, runs: Sequence[Run]) -> None:
        last = runs[0]
        self.starts[last.kind].add(last.low)
        numbers = {number for run in runs for number in run.numbers}
        self.skipped += max(numbers) + 1 - len(numbers)
        if last.low == 0:
            self.open_cleanly.add(last.kind)
        for run in runs[1:]:
            if run.low < last.low + last.width:
                # A ready-made layer among LayerDescs: every rank built it, before the others.
                self.made_ahead.add(run.identity)
                self.out_of_order |= run.is_block or max(run.numbers) >= runs[0].low
                continue
            step = self.between[last.identity, run.identity] = run.low - last.low
            self.steps[last.kind, run.kind].add(step)
            self.steps[last.kind, None].add(step)
            if step == last.width:
                self.close_cleanly.add(last.kind)
                self.open_cleanly.add(run.kind)
            last = run

    def may_follow_a_twin(self) -> bool:
        """Whether each stage starts where a pipeline like its own, built first, would end."""
        spans = ((runs[0].low, max(runs[-1].numbers) + 1 - runs[0].low) for runs in self.stages)
        is_odd = len({runs[0].low for runs in self.stages}) > 1 and not self.made_ahead
        return is_odd or all(0 < width <= low and low % width == 0 for low, width in spans)

    def _guess(self, is_shown: bool) -> None:
        self.is_guessed |= not is_shown and (may_be_weightless(self.prefix) or self.skipped > 0)

    def restarts(self) -> bool | None:
        """None where only one stage uses the counter."""
        users: dict[int, set[str]] = defaultdict(set)
        for runs in self.stages:
            for run in runs:
                for number in run.numbers:
                    users[number].add(run.identity)
        spread = {frozenset(run.identity for run in runs) for runs in self.stages}
        return any(len(them) > 1 for them in users.values()) if len(spread) > 1 else None

    def lows(self, runs: Sequence[Run]) -> Iterator[int]:
        """The lowest number of each run, if one process builds these in this order."""
        if self.out_of_order:
            raise self._unknown("its entries were not constructed in the order of their indices")
        last, low = None, 0
        for run in runs:
            if run.identity in self.made_ahead:
                yield run.low
                continue
            low = self._start(run) if last is None else low + self._step(last, run)
            last = run
            yield low

    def _start(self, run: Run) -> int:
        seen = self.starts.get(run.kind) or {min(map(min, self.starts.values()))}
        if len(seen) > 1:
            raise self._unknown(f"its stages start counting at {sorted(seen)}")
        if all(run.identity != runs[0].identity for runs in self.stages):
            clean = self.open_cleanly
            self._guess(
                run.kind in self.starts or (run.kind in clean and bool(clean & {*self.starts}))
            )
        return min(seen)

    def _step(self, last: Run, run: Run) -> int:
        is_seen = (last.kind, run.kind) in self.steps
        if last.is_block and self.block_step is not None and (run.is_block or not is_seen):
            if self.block_step < last.width:
                raise InputError(
                    f"--name_steps {self.prefix}={self.block_step}, "
                    f"but a block has at least {last.width} such layers"
                )
            return self.block_step
        if (last.identity, run.identity) in self.between:
            return self.between[last.identity, run.identity]
        seen = self.steps.get((last.kind, run.kind)) or self.steps.get((last.kind, None))
        if seen and len(seen) > 1:
            raise self._unknown(
                f"entries of one kind advance that number by different steps, {sorted(seen)}",
                last.is_block and run.is_block,
            )
        if not is_seen and last.kind in self.close_cleanly and run.kind in self.open_cleanly:
            return last.width
        self._guess(is_seen)
        return min(seen) if seen else last.width

    def hidden_step(self) -> int | None:
        """The numbers that every block takes, if that is more than its tensors show."""
        blocks = {run.kind: run.width for runs in self.stages for run in runs if run.is_block}
        steps = {step for a in blocks for b in blocks for step in self.steps.get((a, b), ())}
        step = min(steps) if len(steps) == 1 else None
        return self.block_step or (step if step and step > max(blocks.values()) else None)

    def _unknown(self, reason: str, is_a_step: bool = False) -> InputError:
        steps = ""
        if is_a_step:
            value = shlex.quote(f"{self.prefix}=N")
            steps = f" If every block creates N such layers, pass --name_steps {value}."
        return InputError(
            f"cannot tell how the target job numbers its {self.prefix}_N tensors: "
            f"in the source, {reason}\n"
            f"{ASK_THE_JOB}{steps}"
        )
