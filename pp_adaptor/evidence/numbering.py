"""Learns from a checkpoint how its job numbers tensors, to predict their names on other stages.

Paddle generates a tensor name, such as `linear_6.w_0`, from a *prefix* for the layer's class and
a counter for that prefix. The optimizer finds its state by these names, so they must be just those
that the target job will generate. Jobs follow one of two rules:

- "renumber": each stage constructs only its own entries of the pipeline, so every counter
  *restarts* on each stage, and a layer that moves gets other numbers.
- "keep": every rank constructs every layer, so a name is the same on any stage.

Under either rule, a name that the model's author chose stays, even if it looks generated. A *bare*
parameter is an `nn.Parameter`, whose number counts all the parameters that were made before it.

An *entry* is one item of the pipeline's list, and a *block* is an entry that is a transformer
layer. A *usual* prefix is one whose names have `.w_` or `.b_`. A *hole* is a number that a counter
has handed out, but that no saved tensor has. A `Fact` is a `.value` with how it is known, such as
proved or assumed. A `Doubt` is an assumption to report to the user. A *manifest* is our own
record of a conversion, saved with its target.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ..conventions.names import (
    BARE_PARAMETER_PREFIX,
    has_weight_or_bias_mark,
    is_buffer,
    is_built_in_prefix,
    may_be_weightless,
    parse_counters,
    shift_tensor_name,
)
from ..errors import list_some
from ..model.facts import MODEL_FLAG_HINT, Doubt, Fact, assumed, proved
from ..model.job import Job, NamingRule
from ..model.model import LOSS_INDEX, Layer, Model
from .counter import (
    MODEL_OR_LIKE_HINT,
    EntryNumbers,
    NameCounter,
    collect_entry_numbers,
    identify_entry,
)

_Shifts = dict[tuple[int, str], dict[str, int]]
"""For each stage and entry id, the shifts say by how much the numbers of each prefix move.

The shifts `{"linear": -4}` turn `linear_6.w_0` into `linear_2.w_0`. An entry's id is its index,
or the name of its shared layer.
"""


class Numbering:
    """A Numbering holds what the source shows of all its name counters, and renames by that."""

    def __init__(self, source: Model, job: Job) -> None:
        self._source = source
        self._job = job
        self._blocks = frozenset(job.pipeline.blocks.value)
        self._counters = self._learn_counters()
        self._usual_prefixes = _collect_usual_prefixes(source)
        self._observed_restarts = {
            prefix: counter.restarts_on_each_stage() for prefix, counter in self._counters.items()
        }
        """This tells whether each counter restarts, or holds None if the source cannot show it."""
        self._is_rule_stated = not job.naming.rule.is_assumed
        """This is set when the rule comes from --names, or from a manifest that was sure of it."""
        self._rule = self._infer_rule()
        self._prefixes_with_new_start: set[str] = set()
        """A target stage starts these counters at an entry where no source stage starts them."""

    def _learn_counters(self) -> dict[str, NameCounter]:
        stages_by_prefix = defaultdict(list)
        for stage in range(self._job.pp.value):
            entries_by_prefix = self._group_by_prefix(self._source.list_built_layers(stage))
            for prefix, entries in entries_by_prefix.items():
                stages_by_prefix[prefix].append(entries)
        block_steps = self._job.naming.steps.value
        return {
            prefix: NameCounter(prefix, stages, block_steps.get(prefix))
            for prefix, stages in stages_by_prefix.items()
        }

    def _group_by_prefix(self, layers: Sequence[Layer]) -> dict[str, list[EntryNumbers]]:
        """Returns, for each prefix, the numbers of each of the layers that use it."""
        entries_by_prefix = defaultdict(list)
        for layer in layers:
            for prefix, entry in collect_entry_numbers(layer, self._blocks).items():
                entries_by_prefix[prefix].append(entry)
        return entries_by_prefix

    def _infer_rule(self) -> Fact[NamingRule]:
        """Returns the stated rule, or else infers it: one restarting counter proves "renumber"."""
        if self._is_rule_stated:
            return self._job.naming.rule
        restarts = {self._observed_restarts.get(prefix) for prefix in self._usual_prefixes}
        if True in restarts:
            return proved("renumber")
        if False in restarts:
            return proved("keep")
        return assumed("renumber")

    @property
    def _is_renumbered(self) -> bool:
        return self._rule.value == "renumber"

    def has_consistent_starts(self) -> bool:
        """Tells whether stages that start with the same kind of entry start at the same number."""
        return all(counter.has_one_start_per_kind() for counter in self._counters.values())

    def record_in_job(self, job: Job) -> Job:
        """Returns the target job with the rule and the steps learned here, for its manifest.

        A step is how many numbers one block takes from a counter. It is hidden if the block's
        tensors show fewer, as when a layer without weights takes a number.
        """
        hidden_steps = {}
        for prefix, counter in self._counters.items():
            step = counter.find_hidden_block_step()
            if step and self._restarts(prefix):
                hidden_steps[prefix] = step
        naming = replace(job.naming, rule=self._rule, steps=proved(hidden_steps))
        return replace(job, naming=naming)

    def _restarts(self, prefix: str) -> bool:
        """Decides whether to treat this prefix's counter as restarting on each stage."""
        observed_restart = self._observed_restarts.get(prefix)
        if prefix not in self._usual_prefixes:
            # A name without `.w_0` may be generated too, but only a restart shows that.
            return (
                prefix != BARE_PARAMETER_PREFIX and bool(observed_restart) and self._is_renumbered
            )
        if self._is_rule_stated and not self._is_renumbered:
            return False
        if observed_restart is None:
            return self._is_renumbered and not self._looks_chosen_by_author(prefix)
        # For Paddle's own layers, whose names no author chose, a stated "renumber" rule overrides
        # what the source's names suggest.
        return observed_restart or (self._is_rule_stated and is_built_in_prefix(prefix))

    def _looks_chosen_by_author(self, prefix: str) -> bool:
        """Guesses whether the model's author, and not Paddle, chose the names with this prefix.

        A Linear whose author names its weight still takes a `linear` number, which leaves a hole.
        So the guess is yes if Paddle's own counters have at least as many holes as there are names.
        """
        if is_built_in_prefix(prefix):
            return False
        name_count = 0
        for entries in self._counters[prefix].stages:
            name_count += sum(len(entry.numbers) for entry in entries)
        hole_count = 0
        for counter in self._counters.values():
            # A layer without weights leaves a hole too, so such classes prove nothing.
            if counter.hole_count and not may_be_weightless(counter.prefix):
                # A hole shows only below a number that is in use, so each stage may hide one more.
                hole_count += counter.hole_count + len(counter.stages)
        return hole_count >= name_count

    def renumber(self, target: Model, pp: int) -> Model:
        """Renames `target`, which is on its new stages but still has the source's names."""
        shifts: _Shifts = defaultdict(dict)
        for stage in range(pp):
            self._add_stage_shifts(target, stage, shifts)
        if BARE_PARAMETER_PREFIX in self._counters and self._is_renumbered:
            self._add_bare_shifts(target, pp, shifts)
        return target.replace_layers(_shift_names(layer, shifts) for layer in target.layers)

    def _add_stage_shifts(self, target: Model, stage: int, shifts: _Shifts) -> None:
        entries_by_prefix = self._group_by_prefix(target.list_built_layers(stage))
        for prefix, counter in self._counters.items():
            entries = entries_by_prefix.get(prefix)
            if not entries:
                continue
            if self._restarts(prefix):
                for entry, lowest in zip(entries, counter.predict_lowest_numbers(entries)):
                    shifts[stage, entry.entry_id][prefix] = lowest - entry.lowest
            if not counter.starts_a_source_stage(entries[0]):
                self._prefixes_with_new_start.add(prefix)

    def _add_bare_shifts(self, target: Model, pp: int, shifts: _Shifts) -> None:
        """Shifts each bare name by how many more parameters its stage now makes before it."""
        source_counts = _count_earlier_parameters(self._source, self._job.pp.value)
        target_counts = _count_earlier_parameters(target, pp)
        # A layer still has the names that it had on the stage which it comes from.
        source_stages = {layer.index: layer.stage for layer in self._source.layers}
        for layer in target.layers:
            entry_id = identify_entry(layer)
            source_count = source_counts[source_stages[layer.index], entry_id]
            target_count = target_counts[layer.stage, entry_id]
            shifts[layer.stage, entry_id].setdefault(
                BARE_PARAMETER_PREFIX, target_count - source_count
            )

    def list_doubts(self) -> list[Doubt]:
        """Returns the assumptions behind the names that `renumber` has given."""
        doubts = []
        if restart_doubt := self._doubt_restarts():
            doubts.append(restart_doubt)
        if BARE_PARAMETER_PREFIX in self._counters and self._is_renumbered:
            text = (
                "the job makes no parameters but those that it saves, in the order of its entries"
            )
            remedy = (
                f"An nn.Parameter is named by how many were made before it. {MODEL_OR_LIKE_HINT}"
            )
            doubts.append(Doubt(text, remedy))
        for prefix, counter in self._counters.items():
            if self._restarts(prefix):
                doubts += _doubt_counter(counter)
        return doubts

    def _doubt_restarts(self) -> Doubt | None:
        """Returns a doubt if the target depends on a restart that the source cannot show."""
        undecided = {prefix for prefix, shown in self._observed_restarts.items() if shown is None}
        with_new_start = self._prefixes_with_new_start
        chosen_prefixes = sorted(filter(self._is_kept_as_chosen, undecided & with_new_start))
        if chosen_prefixes:
            names = list_some(f"{prefix}_N" for prefix in chosen_prefixes)
            return Doubt(
                f"the author chose the names {names}, so they stay",
                f"If Paddle made them, their numbers change. {MODEL_OR_LIKE_HINT}",
            )
        is_rule_guessed = self._usual_prefixes <= undecided and not self._is_rule_stated
        # The guess matters only if a target stage starts one of these counters at a new entry.
        if is_rule_guessed and with_new_start & self._usual_prefixes:
            return Doubt(
                "each stage builds only its own layers, from LayerDescs, "
                "so tensor names start again on each",
                f"If every rank builds every layer, pass --names keep. {MODEL_FLAG_HINT}",
            )
        return None

    def _is_kept_as_chosen(self, prefix: str) -> bool:
        """Tells whether we keep a prefix's numbers, though they might come from a counter."""
        if prefix == BARE_PARAMETER_PREFIX or self._restarts(prefix) or not self._is_renumbered:
            return False
        lowest_numbers: set[int] = set()
        for entries in self._counters[prefix].stages:
            lowest_numbers.update(entry.lowest for entry in entries)
        # A name may be generated if it has the usual form, or if its number is not constant.
        varies_between_entries = len(lowest_numbers) > 1
        return prefix in self._usual_prefixes or varies_between_entries


def _collect_usual_prefixes(model: Model) -> set[str]:
    """Returns the prefixes of the names that have Paddle's usual form, with `.w_0` or `.b_0`."""
    prefixes: set[str] = set()
    for _, parameter in model.parameters():
        if has_weight_or_bias_mark(parameter.name):
            prefixes.update(prefix for prefix, _ in parse_counters(parameter.name))
    return prefixes


def _doubt_counter(counter: NameCounter) -> Iterator[Doubt]:
    """Yields the assumptions behind the numbers that a restarting counter has predicted."""
    # The holes may be numbers taken by an earlier pipeline, such as a reference model.
    if counter.hole_count and counter.may_follow_another_pipeline():
        yield Doubt(
            "what the job builds before its pipeline is the same at any degrees",
            f"If it builds another pipeline first, it is not. {MODEL_OR_LIKE_HINT}",
        )
    if counter.has_guessed:
        yield Doubt(
            f"every {counter.prefix} layer of the model has weights, so the saved names show "
            "how many an entry creates",
            "If some have none, give their full number in one block as --name_steps "
            f"{counter.prefix}=N. {MODEL_FLAG_HINT}",
        )


def _shift_names(layer: Layer, shifts: _Shifts) -> Layer:
    shifts_by_prefix = shifts[layer.stage, identify_entry(layer)]
    # Every stage builds the loss layer first, so its names never change.
    if layer.index == LOSS_INDEX or not any(shifts_by_prefix.values()):
        return layer
    parameters = []
    for parameter in layer.parameters:
        if parameter.tied_to:  # Its name was not generated by this layer.
            parameters.append(parameter)
        else:
            parameters.append(
                replace(parameter, name=shift_tensor_name(parameter.name, shifts_by_prefix))
            )
    return layer.replace_parameters(parameters)


def _count_earlier_parameters(model: Model, pp: int) -> dict[tuple[int, str], int]:
    """Returns, for each stage and entry id, how many parameters the stage makes before it."""
    counts = {}
    for stage in range(pp):
        count = 0
        for layer in model.list_built_layers(stage):
            counts[stage, identify_entry(layer)] = count
            for parameter in layer.parameters:
                if not is_buffer(parameter) and not parameter.tied_to:
                    count += 1
    return counts
