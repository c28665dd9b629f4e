"""Learns from a checkpoint how its job numbers tensors, to predict the names on other stages."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from ..conventions.names import (
    BARE,
    counters,
    has_usual_form,
    is_buffer,
    is_stock,
    may_be_weightless,
    shifted,
)
from ..errors import some
from ..model.facts import OR_MODEL, Doubt, Fact, proved
from ..model.job import Job, NamingRule
from ..model.model import LOSS_INDEX, Layer, Model
from .counter import ASK_THE_JOB, NameCounter, runs_of

_Shifts = dict[tuple[int, str], dict[str, int]]
"""For each stage and entry, by how much the numbers of each prefix move."""


class Numbering:
    def __init__(self, source: Model, job: Job) -> None:
        block_steps = job.naming.steps.value
        self._job = job
        self._source = source
        self._blocks = frozenset(job.pipeline.blocks.value)
        stages = [
            [runs_of(layer, self._blocks) for layer in source.list_built_layers(stage)]
            for stage in range(job.pp.value)
        ]
        prefixes = {prefix: None for stage in stages for runs in stage for prefix in runs}
        self._counters = {
            prefix: NameCounter(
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
        self._forced = job.naming.rule.value if not job.naming.rule.is_assumed else None
        self._moved: set[str] = set()

    @property
    def naming(self) -> NamingRule:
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
            return prefix != BARE and bool(shown) and self.naming == "renumber"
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

    def _stays_unshown(self, prefix: str) -> bool:
        """Whether its numbers are kept, though they might come from a counter that restarts."""
        numbers = {run.low for runs in self._counters[prefix].stages for run in runs}
        is_kept = prefix != BARE and not self._restarts(prefix) and self.naming == "renumber"
        return is_kept and (prefix in self._usual or len(numbers) > 1)

    def doubts(self) -> Iterator[Doubt]:
        """What the names that `renamed` has given rest on."""
        unshown = {prefix for prefix, shown in self._evidence.items() if shown is None}
        if chosen := sorted(filter(self._stays_unshown, unshown & self._moved)):
            text = f"the author chose the names {some(f'{p}_N' for p in chosen)}, so they stay"
            yield Doubt(text, f"If Paddle made them, their numbers change. {ASK_THE_JOB}")
        elif self._usual <= unshown and self._moved & self._usual and not self._forced:
            yield Doubt(
                "each stage builds only its own layers, from LayerDescs, "
                "so tensor names start again on each",
                f"If every rank builds every layer, pass --names keep. {OR_MODEL}",
            )
        if BARE in self._counters and self.naming == "renumber":
            yield Doubt(
                "the job makes no parameters but those that it saves, in the order of its entries",
                f"An nn.Parameter is named by how many were made before it. {ASK_THE_JOB}",
            )
        for prefix in filter(self._restarts, self._counters):
            counter = self._counters[prefix]
            if counter.may_follow_a_twin() and counter.skipped:
                text = "what the job builds before its pipeline is the same at any degrees"
                yield Doubt(text, f"If it builds another pipeline first, it is not. {ASK_THE_JOB}")
            if counter.is_guessed:
                yield Doubt(
                    f"every {prefix} layer of the model has weights, so the saved names show "
                    "how many an entry creates",
                    "If some have none, give their full number in one block as --name_steps "
                    f"{prefix}=N. {OR_MODEL}",
                )

    def noted_in(self, job: Job) -> Job:
        """The job with what was learned here, for its manifest."""
        is_shown = any(self._evidence.get(prefix) is not None for prefix in self._usual)
        naming = (
            self._job.naming.rule
            if self._forced
            else Fact(self.naming, "proved" if is_shown else "assumed")
        )
        steps = proved(self.hidden_steps())
        return replace(job, naming=replace(job.naming, rule=naming, steps=steps))

    def _shift_bare_names(self, target: Model, pp: int, shifts: _Shifts) -> None:
        old, new = _built_before(self._source, self._job.pp.value), _built_before(target, pp)
        # A layer still has the names that it had on the stage which it comes from.
        stages = {layer.index: layer.stage for layer in self._source.layers}
        for layer in target.layers:
            identity = layer.shared_name or str(layer.index)
            moved_by = new[layer.stage, identity] - old[stages[layer.index], identity]
            shifts[layer.stage, identity].setdefault(BARE, moved_by)

    def renamed(self, target: Model, pp: int) -> Model:
        """`target` has the source's names, on its own stages."""
        shifts: _Shifts = defaultdict(dict)
        for stage in range(pp):
            layers = target.list_built_layers(stage)
            all_runs = [runs_of(layer, self._blocks) for layer in layers]
            for prefix, counter in self._counters.items():
                runs = [runs[prefix] for runs in all_runs if prefix in runs]
                if self._restarts(prefix):
                    for run, low in zip(runs, counter.lows(runs)):
                        shifts[stage, run.identity][prefix] = low - run.low
                if runs and runs[0].identity not in {own[0].identity for own in counter.stages}:
                    self._moved.add(prefix)

        if BARE in self._counters and self.naming == "renumber":
            self._shift_bare_names(target, pp, shifts)

        def moved(layer: Layer) -> Layer:
            shift = shifts[layer.stage, layer.shared_name or str(layer.index)]
            if layer.index == LOSS_INDEX or not any(shift.values()):
                return layer
            return layer.replace_parameters(
                p if p.tied_to else replace(p, name=shifted(p.name, shift))
                for p in layer.parameters
            )

        return target.replace_layers(map(moved, target.layers))


def _built_before(model: Model, pp: int) -> dict[tuple[int, str], int]:
    """For each stage and entry, how many parameters the stage has made when it comes to it."""
    counts = {}
    for stage in range(pp):
        made = 0
        for layer in model.list_built_layers(stage):
            counts[stage, layer.shared_name or str(layer.index)] = made
            made += sum(not is_buffer(p) and not p.tied_to for p in layer.parameters)
    return counts
