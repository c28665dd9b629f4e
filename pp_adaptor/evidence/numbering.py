"""Learns from a checkpoint how its job numbers tensors, to predict the names on other stages.

A stage constructs its own entries in order. So what is learned is the number at which a kind
of entry starts a stage, and the distance from one entry's lowest number to the next one's.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ..conventions.names import counters, has_usual_form, is_stock, may_be_weightless, shifted
from ..errors import InputError, some
from ..model.facts import OR_MODEL, Doubt, Fact, proved
from ..model.job import Job, Naming
from ..model.model import LOSS_INDEX, Layer, Model

ASK_THE_JOB = "Pass --model, or --like with a checkpoint of the target job."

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
        self.skipped = 0
        """How many of the numbers up to its last no tensor has."""
        self.open_cleanly: set[Kind] = set()
        self.close_cleanly: set[Kind] = set()
        """The kinds of entry that are shown to take no number before, or after, their tensors'."""
        self.is_guessed = False
        """Whether a predicted number rests on something that the source does not show."""
        for runs in self.stages:
            self._learn(runs)

    def _learn(self, runs: Sequence[_Run]) -> None:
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
        if all(run.identity != runs[0].identity for runs in self.stages):
            clean = self.open_cleanly
            self._guess(
                run.kind in self.starts or (run.kind in clean and bool(clean & {*self.starts}))
            )
        return min(seen)

    def _step(self, last: _Run, run: _Run) -> int:
        is_seen = (last.kind, run.kind) in self.steps
        if last.is_block and self.block_step is not None and (run.is_block or not is_seen):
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
            raise self._unknown(
                f"like entries take {sorted(seen)} numbers", last.is_block and run.is_block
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
        steps = f" If every block takes as many, pass --name_steps {self.prefix}=N." * is_a_step
        return InputError(
            f"cannot tell how the target job numbers its {self.prefix}_N tensors: "
            f"in the source, {reason}\n"
            f"{ASK_THE_JOB}{steps}"
        )


class Numbering:
    def __init__(self, source: Model, job: Job) -> None:
        block_steps = job.name_steps.value
        self._job = job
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
        self._forced = job.naming.value if job.naming.basis != "assumed" else None
        self._moved: set[str] = set()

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
        if self._forced == "keep" or (shown is None and self._looks_chosen(prefix)):
            return False
        is_overruled = self._forced and is_stock(prefix)
        return self.naming == "renumber" if is_overruled or shown is None else shown

    def _looks_chosen(self, prefix: str) -> bool:
        """A Linear whose author names its weight still takes a number, which leaves a hole."""
        stock = (own for name, own in self._counters.items() if not may_be_weightless(name))
        used = sum(len(run.numbers) for runs in self._counters[prefix].stages for run in runs)
        # The last one of a stage leaves no hole.
        holes = sum(counter.skipped + len(counter.stages) for counter in stock if counter.skipped)
        return not is_stock(prefix) and holes >= used

    def doubts(self) -> Iterator[Doubt]:
        """What the names that `renamed` has given rest on."""
        unshown = {prefix for prefix in self._usual if self._evidence.get(prefix) is None}
        own = sorted(prefix for prefix in unshown & self._moved if not is_stock(prefix))
        if chosen := [prefix for prefix in own if self._looks_chosen(prefix)]:
            text = f"the author chose the names {some(f'{p}_N' for p in chosen)}, so they stay"
            yield Doubt(text, f"If Paddle made them, its numbers change. {ASK_THE_JOB}")
        elif unshown == self._usual and self._moved and not self._forced:
            yield Doubt(
                "each stage builds only its own layers, from LayerDescs, "
                "so tensor names start again on each",
                f"If every rank builds every layer, pass --names keep. {OR_MODEL}",
            )
        for prefix in filter(self._restarts, self._counters):
            counter = self._counters[prefix]
            if counter.may_follow_a_twin() and counter.skipped:
                text = "what the job builds before its pipeline is the same at any degrees"
                yield Doubt(text, f"If it builds another pipeline first, it is not. {ASK_THE_JOB}")
            if counter.is_guessed:
                yield Doubt(
                    f"the tensors show how many {prefix}_N names each entry takes, "
                    "though a layer without weights takes one too",
                    f"If they do not, give a block's count as --name_steps {prefix}=N. {OR_MODEL}",
                )

    def noted_in(self, job: Job) -> Job:
        """The job with what was learned here, for its manifest."""
        is_shown = any(self._evidence.get(prefix) is not None for prefix in self._usual)
        naming = (
            self._job.naming
            if self._forced
            else Fact(self.naming, "proved" if is_shown else "assumed")
        )
        return replace(job, naming=naming, name_steps=proved(self.hidden_steps()))

    def renamed(self, target: Model, pp: int) -> Model:
        """`target` has the source's names, on its own stages."""
        shifts: dict[tuple[int, str], dict[str, int]] = defaultdict(dict)
        for stage in range(pp):
            layers = target.built_on(stage)
            all_runs = [_runs(layer, self._blocks) for layer in layers]
            for prefix, counter in self._counters.items():
                runs = [runs[prefix] for runs in all_runs if prefix in runs]
                if self._restarts(prefix):
                    for run, low in zip(runs, counter.lows(runs)):
                        shifts[stage, run.identity][prefix] = low - run.low
                if runs and runs[0].identity not in {own[0].identity for own in counter.stages}:
                    self._moved.add(prefix)

        def moved(layer: Layer) -> Layer:
            shift = shifts[layer.stage, layer.shared or str(layer.index)]
            if layer.index == LOSS_INDEX or not any(shift.values()):
                return layer
            return layer.holding(
                p if p.tied_to else replace(p, name=shifted(p.name, shift))
                for p in layer.parameters
            )

        return target.with_layers(map(moved, target.layers))
