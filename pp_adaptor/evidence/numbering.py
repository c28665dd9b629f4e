"""Learns from a checkpoint how its job numbers tensors, to predict the names on other stages.

A stage constructs its own entries in order. So what is learned is the number at which a kind
of entry starts a stage, and the distance from one entry's lowest number to the next one's.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ..conventions.names import counters, has_usual_form, shifted
from ..errors import InputError
from ..model.facts import Basis, Fact, assumed
from ..model.job import Job, Naming
from ..model.model import LOSS_INDEX, Layer, Model

Kind = tuple[tuple[str, int], ...]
"""An entry's keys that use a prefix, each with its offset from the lowest number."""


@dataclass(frozen=True)
class _Run:
    """The numbers that one entry has taken from one counter."""

    identity: str
    is_block: bool
    low: int
    numbers: frozenset[int]
    kind: Kind

    @property
    def width(self) -> int:
        return max(self.numbers) - self.low + 1


def _runs(layer: Layer, blocks: frozenset[int]) -> dict[str, _Run]:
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
        identity = layer.shared or str(layer.index)
        runs[prefix] = _Run(identity, layer.index in blocks, low, numbers, kind)
    return runs


class _Counter:
    """What the source shows of one prefix's counter."""

    def __init__(self, prefix: str, stages: Sequence[Sequence[_Run]], step: int | None) -> None:
        self.prefix, self.block_step = prefix, step
        self.stages = [runs for runs in stages if runs]
        self.made_ahead: set[str] = set()
        self.out_of_order = False
        self.between: dict[tuple[str, str], int] = {}
        self.starts: dict[Kind, set[int]] = defaultdict(set)
        self.steps: dict[tuple[Kind, Kind | None], set[int]] = defaultdict(set)
        for runs in self.stages:
            self._learn(runs)

    def _learn(self, runs: Sequence[_Run]) -> None:
        last = runs[0]
        self.starts[last.kind].add(last.low)
        for run in runs[1:]:
            if run.low < last.low + last.width:
                # A ready-made layer among LayerDescs: every rank built it, before the others.
                self.made_ahead.add(run.identity)
                self.out_of_order |= run.is_block or max(run.numbers) >= runs[0].low
                continue
            step = self.between[last.identity, run.identity] = run.low - last.low
            self.steps[last.kind, run.kind].add(step)
            self.steps[last.kind, None].add(step)
            last = run

    def restarts(self) -> bool | None:
        """None where only one stage uses the counter."""
        users: dict[int, set[str]] = defaultdict(set)
        for runs in self.stages:
            for run in runs:
                for number in run.numbers:
                    users[number].add(run.identity)
        spread = {frozenset(run.identity for run in runs) for runs in self.stages}
        return any(len(them) > 1 for them in users.values()) if len(spread) > 1 else None

    def lows(self, runs: Sequence[_Run]) -> Iterator[int]:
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

    def _start(self, run: _Run) -> int:
        seen = self.starts.get(run.kind) or {min(map(min, self.starts.values()))}
        if len(seen) > 1:
            raise self._unknown(f"its stages start counting at {sorted(seen)}")
        return min(seen)

    def _step(self, last: _Run, run: _Run) -> int:
        if last.is_block and self.block_step is not None:
            if self.block_step < last.width:
                raise InputError(
                    f"--name_steps {self.prefix}={self.block_step}, "
                    f"but a block's names already span {last.width} numbers"
                )
            return self.block_step
        if (last.identity, run.identity) in self.between:
            return self.between[last.identity, run.identity]
        seen = self.steps.get((last.kind, run.kind)) or self.steps.get((last.kind, None))
        if seen and len(seen) > 1:
            raise self._unknown(f"like entries take {sorted(seen)} numbers")
        return min(seen) if seen else last.width

    def hidden_step(self) -> int | None:
        """The numbers that every block takes, if that is more than its tensors show."""
        blocks = {run.kind: run.width for runs in self.stages for run in runs if run.is_block}
        steps = {step for kind in blocks for step in self.steps.get((kind, None), ())}
        step = min(steps) if len(steps) == 1 else None
        return self.block_step or (step if step and step > max(blocks.values()) else None)

    def _unknown(self, reason: str) -> InputError:
        return InputError(
            f"cannot tell how the target job numbers its {self.prefix}_N tensors: "
            f"in the source, {reason}\n"
            "Pass --like with a checkpoint of the target job, or --names keep, or --name_steps."
        )


class Numbering:
    def __init__(self, source: Model, job: Job) -> None:
        block_steps = job.name_steps.value if job.name_steps.basis == "given" else {}
        self._blocks = frozenset(job.blocks.value)
        stages = [
            [_runs(layer, self._blocks) for layer in source.built_on(stage)]
            for stage in range(job.pp.value)
        ]
        prefixes = {prefix: None for stage in stages for runs in stage for prefix in runs}
        self._counters = {
            prefix: _Counter(
                prefix,
                [[runs[prefix] for runs in stage if prefix in runs] for stage in stages],
                block_steps.get(prefix),
            )
            for prefix in prefixes
        }
        self._usual = {
            prefix
            for _, parameter in source.parameters()
            if has_usual_form(parameter.name)
            for prefix, _ in counters(parameter.name)
        }
        self._evidence = {prefix: counter.restarts() for prefix, counter in self._counters.items()}
        self._forced = job.naming.value if job.naming.basis == "given" else None

    @property
    def naming(self) -> Naming:
        shown = {self._evidence.get(prefix) for prefix in self._usual}
        return self._forced or ("keep" if False in shown and True not in shown else "renumber")

    def starts_alike(self) -> bool:
        """Whether like entries start every stage at the same number, as on real stages."""
        starts = (seen for counter in self._counters.values() for seen in counter.starts.values())
        return all(len(seen) == 1 for seen in starts)

    def hidden_steps(self) -> dict[str, int]:
        steps = {prefix: counter.hidden_step() for prefix, counter in self._counters.items()}
        return {prefix: step for prefix, step in steps.items() if step and self._restarts(prefix)}

    def _restarts(self, prefix: str) -> bool:
        shown = self._evidence.get(prefix)
        if prefix not in self._usual:
            return bool(shown) and self.naming == "renumber"
        return self.naming == "renumber" if self._forced or shown is None else shown

    def noted_in(self, job: Job) -> Job:
        """The job with what was learned here, for its manifest."""
        basis: Basis = "given" if self._forced else "assumed"
        return replace(
            job, naming=Fact(self.naming, basis), name_steps=assumed(self.hidden_steps())
        )

    def renamed(self, target: Model, pp: int) -> Model:
        """`target` has the source's names, on its own stages."""
        shifts: dict[tuple[int, str], dict[str, int]] = defaultdict(dict)
        for stage in range(pp):
            layers = target.built_on(stage)
            all_runs = [_runs(layer, self._blocks) for layer in layers]
            for prefix in filter(self._restarts, self._counters):
                runs = [runs[prefix] for runs in all_runs if prefix in runs]
                for run, low in zip(runs, self._counters[prefix].lows(runs)):
                    shifts[stage, run.identity][prefix] = low - run.low

        def moved(layer: Layer) -> Layer:
            shift = shifts[layer.stage, layer.shared or str(layer.index)]
            if layer.index == LOSS_INDEX or not any(shift.values()):
                return layer
            return layer.holding(
                p if p.tied_to else replace(p, name=shifted(p.name, shift))
                for p in layer.parameters
            )

        return target.with_layers(map(moved, target.layers))
