"""Decides where the target job cuts its pipeline: as the user says, or as the source's job did.

A pipeline is a list of *entries*, and its *cuts* are the first entry of each chunk, followed by
the number of entries. So (0, 3, 6) puts entries 0 to 2 on one stage, and 3 to 5 on the next. Paddle
cuts by a *method*: "uniform" counts all entries, "layer" counts only the *blocks* (the entries of
one class), and "boundaries" takes a list. With vp > 1 it can only cut by layer.

The files record neither the method nor the blocks. A *rule* is a method with what it counts, and
an *explanation* is a rule that gives the source's stages. We cut by the likeliest explanation, and
tell the user only if one of the *rivals*, which are all the rules that the job may have, would
lead to another target. A `Doubt` is such an assumption with its remedy.

A *chunk* is one of the pp × vp runs of entries. A *Pipe model* is a library's own pipeline class,
such as LlamaForCausalLMPipe. It cuts by layer, or uniformly if pp does not divide its blocks.
A *function* is an entry without weights, which leaves no key.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from ..conventions import cuts
from ..errors import InputError, list_alternatives, list_divisors
from ..formats.number_lists import format_numbers, parse_numbers
from ..model.facts import MODEL_FLAG_HINT, Doubt, Fact, assumed, given, proved
from ..model.job import Blocks, Cuts, Job, Method
from ..model.model import Model
from ..model.notes import Notes
from .block_choice import BLOCKS_REMEDY, describe_blocks
from .blocks import explains_stages
from .explanations import (
    CutRule,
    has_likely_blocks,
    list_explanations,
    list_layer_rules,
    list_uniform_rules,
)
from .placements import Placements

_METHOD_DOUBTS = {
    "uniform": Doubt(
        "the job cuts its pipeline uniformly, as Paddle does by default",
        "If so, pass --segment_method uniform. If it cuts by layer, name its blocks with "
        f"--blocks, or count them with --transformer_layer_num. {MODEL_FLAG_HINT}",
    ),
    "layer": Doubt(
        'the job cuts its pipeline by layer, with seg_method="layer:..."',
        "If so, pass --segment_method layer. If not, pass --segment_method uniform, or the job's "
        f"own boundaries. {MODEL_FLAG_HINT}",
    ),
}


def parse_method(text: str) -> Method:
    """Returns the method that a value of --segment_method names.

    "balanced" is not one of Paddle's methods. We compute boundaries for it, which the job must use.
    """
    method = str(text).strip().lower()
    if method.partition(":")[0] == "layer":
        return "layer"
    if method == "uniform":
        return "uniform"
    starts_with_number = method.strip("[( ")[:1].isdigit()
    if method == "balanced" or starts_with_number:
        return "boundaries"
    raise InputError(
        f"--segment_method {method} is unknown\n"
        "Choose layer, uniform, balanced, or boundaries such as 0,2,7."
    )


def parse_boundaries(text: str, entries: int, pp: int) -> Cuts:
    """Returns the cuts that a list such as `0,2,7` gives. As in Paddle, its end may be left out."""
    boundaries = tuple(parse_numbers(text, "segment_method"))
    if len(boundaries) not in (pp, pp + 1):
        raise InputError(
            f"--segment_method has {len(boundaries)} boundaries, but pp={pp} needs {pp} or {pp + 1}"
        )
    if len(boundaries) == pp:
        boundaries += (entries,)
    is_rising = all(start < end for start, end in pairwise(boundaries))
    if boundaries[0] != 0 or not is_rising or boundaries[-1] < entries:
        raise InputError(
            f"--segment_method {text}: the boundaries must start at 0, rise, and cover the "
            f"pipeline's {entries} entries\nIf it has more, such as functions, pass --num_entries."
        )
    return boundaries


class Cutter:
    """A Cutter finds the target's cuts, and notes each doubt that would lead to another target."""

    def __init__(
        self, model: Model, source: Job, target: Job, uses_names: bool, notes: Notes
    ) -> None:
        """`model` still has its layers on the source's stages.

        `uses_names` is true if the target has optimizer state that is keyed by tensor name.
        """
        self.model = model
        self.source = source
        self.target = target
        self.notes = notes
        self.pp = target.pp.value
        self.vp = target.vp.value
        self.entry_count = source.pipeline.entry_count.value
        self.placements = Placements(model, target, uses_names)
        """Two sets of cuts give the same files if its `summarise` returns the same for both."""
        self.layer_rules = list_layer_rules(source)
        """The first of these rules has the likeliest blocks."""
        self.uniform_rules = list_uniform_rules(source)
        """The first of these rules has the fewest entries that the pipeline can have."""
        # A key such as `3.mlp.weight` shows its entry, and `llama.layers.2.mlp.weight` does not.
        # An earlier step may have given the model keys of the first form. Those show nothing of
        # the source's job, so the source must have saved that form too.
        self.keys_show_entries = model.has_pipeline_keys and source.key_style.value == "pipeline"
        self.explanations = list_explanations(model, source) if self.keys_show_entries else []

    def cut(self, segment_method: str | None) -> tuple[Fact[Method], Cuts]:
        """Returns the target's method and its cuts, for a value of --segment_method or for none."""
        if self.pp > 1:
            # Each stage that uses a shared layer needs a copy. So we cannot go on if the files
            # contradict our guess at which entries use it.
            self.notes.refuse_if_contradicted(self.source.pipeline.shared_uses)
        if segment_method is None:
            method, target_cuts = self._cut_as_source_did()
        else:
            method = given(parse_method(segment_method))
            target_cuts = self.cut_by_method(segment_method)
        self._note_assumed_forward_funcs()
        self._note_assumed_shared_uses(target_cuts, method.value)
        return method, target_cuts

    def cut_by_method(self, segment_method: str) -> Cuts:
        """Returns the cuts that a value of --segment_method asks for."""
        method = parse_method(segment_method)
        if method == "layer":
            return self._cut_by_rule(self.layer_rules[0], self.layer_rules)
        if self.vp > 1:
            raise InputError(
                f"with vp={self.vp} Paddle can only cut by layer\n"
                "Pass --dst_vp 1, or leave out --segment_method."
            )
        is_balanced = str(segment_method).strip().lower() == "balanced"
        if method == "boundaries" and not is_balanced:
            return parse_boundaries(str(segment_method), self.entry_count, self.pp)
        if self.entry_count < self.pp:
            raise InputError(
                f"{self.entry_count} entries cannot fill pp={self.pp} stages\n"
                f"Choose a --dst_pp of {self.entry_count} or less."
            )
        if is_balanced:
            return self._balance_bytes()
        # Only a source that was cut uniformly itself shows how many entries there are.
        if self.explanations and self.explanations[0].method == "uniform":
            return self._cut_by_rule(self.explanations[0], self.explanations)
        return self._cut_by_rule(self.uniform_rules[0], self.uniform_rules)

    def _balance_bytes(self) -> Cuts:
        """Returns the cuts that make the largest stage as small as it can be."""
        entry_bytes = [0] * self.entry_count
        for layer in self.model.layers:
            entry_bytes[layer.index] += sum(parameter.nbytes for parameter in layer.parameters)
        return cuts.cut_by_weight(entry_bytes, self.pp)

    def _cut_as_source_did(self) -> tuple[Fact[Method], Cuts]:
        """Cuts by the likeliest explanation. Without one, it cuts by layer."""
        source_method = self.source.pipeline.method
        if self.pp == 1:
            return source_method, (0, self.entry_count)

        # The source's method is given only where the user has named or counted its blocks. It is
        # then "layer", and no other explanation is looked for.
        explanation = None if source_method.is_given else self._choose_explanation()
        if explanation:
            rule = explanation
            rivals = self.explanations
        elif self._falls_back_to_uniform():
            # The job still asks for its usual method. It is the Pipe model that falls back.
            return source_method, self._cut_uniformly_as_fallback()
        else:
            rule = self.layer_rules[0]
            rivals = [*self.layer_rules, *self.uniform_rules]

        target_cuts = self._cut_by_rule(rule, rivals)
        # The method is in no doubt if the user gave it, or if the library's class determines it.
        if source_method.is_given or self._is_library_pipe_model():
            return source_method, target_cuts
        method = self._judge_method(rule, rivals, target_cuts, is_explained=bool(explanation))
        return method, target_cuts

    def _choose_explanation(self) -> CutRule | None:
        """Returns the likeliest explanation that Paddle would accept at the target's degrees."""
        accepted = [rule for rule in self.explanations if rule.compute_cuts(self.pp, self.vp)]
        if not accepted:
            return None
        rule = accepted[0]
        if rule is self.explanations[0]:
            return rule
        # The likeliest rule does not fit the target's degrees. The user has then more likely chosen
        # wrong degrees than cut by an unusual rule. So only an ordinary rule may stand in:
        # one with likely blocks, or the uniform cut of the shortest possible pipeline.
        if has_likely_blocks(rule, self.model, self.source):
            return rule
        has_several_blocks = len(self.source.pipeline.blocks.value) > 1
        # A uniform cut is plausible if it explains several stages, since every rule explains one.
        # It is also plausible if there are too few blocks to cut by layer.
        is_uniform_plausible = self.source.pp.value > 1 or not has_several_blocks
        shortest_rule = self.uniform_rules[0]
        if is_uniform_plausible and rule == shortest_rule:
            return rule
        return None

    def _falls_back_to_uniform(self) -> bool:
        """Tells whether the target is a Trainer's model, and pp does not divide its blocks."""
        can_cut_uniformly = self.vp == 1 and self.entry_count >= self.pp
        if not self.target.runs_trainer or not can_cut_uniformly:
            return False
        return self.layer_rules[0].compute_cuts(self.pp, vp=1) is None

    def _cut_uniformly_as_fallback(self) -> Cuts:
        self.notes.add_notice(
            f"pp={self.pp} does not divide {len(self.layer_rules[0].blocks)} layers, "
            "so the cut is uniform, as the Pipe models make it"
        )
        return cuts.cut_uniformly(self.notes.rely_on(self.source.pipeline.entry_count), self.pp)

    def _is_library_pipe_model(self) -> bool:
        """Tells whether the source has the keys and the stages that a Pipe model would give it."""
        if self.model.has_pipeline_keys:  # A Pipe model's keys do not start with an entry's index.
            return False
        layer_cuts = self.layer_rules[0].compute_cuts(self.source.pp.value, self.source.vp.value)
        if layer_cuts is None:  # pp does not divide the blocks, so a Pipe model has cut uniformly.
            return True
        return explains_stages(self.model, self.source, layer_cuts)

    def _judge_method(
        self, rule: CutRule, rivals: Sequence[CutRule], target_cuts: Cuts, is_explained: bool
    ) -> Fact[Method]:
        """Returns the rule's method as a fact, and notes a doubt where the method matters."""
        other_method_rivals = [rival for rival in rivals if rival.method != rule.method]
        # The keys show the entries, yet no explanation was usable. With vp = 1 Paddle would accept
        # any method, so the target's degrees do not settle it either.
        is_guess_without_evidence = not is_explained and self.vp == 1 and self.keys_show_entries
        if is_guess_without_evidence or self._gives_other_target(other_method_rivals, target_cuts):
            self.notes.assume(_METHOD_DOUBTS[rule.method])
        elif rule.method == "uniform" and rivals[0].method == "layer":
            # The likeliest rule cuts by layer, and was passed over since it does not fit this pp.
            self.notes.add_notice(
                f"pp={self.pp} does not divide the {len(rivals[0].blocks)} blocks, so the job "
                "cannot cut by layer, and the target is cut uniformly"
            )
        if other_method_rivals:
            return assumed(rule.method)
        return proved(rule.method)

    def _cut_by_rule(self, rule: CutRule, rivals: Sequence[CutRule]) -> Cuts:
        """Returns the rule's cuts at the target's degrees, or refuses degrees that do not fit."""
        blocks = self.source.pipeline.blocks
        if self.pp > 1 and rule.method == "layer":
            self.notes.refuse_if_contradicted(blocks)
        target_cuts = rule.compute_cuts(self.pp, self.vp)
        if target_cuts is None:
            raise _make_indivisible_error(blocks, self.entry_count, self.pp, self.vp)
        same_method_rivals = [rival for rival in rivals if rival.method == rule.method]
        if rule.method == "layer":
            self._note_assumed_blocks(rule, same_method_rivals, target_cuts)
        else:
            self._note_assumed_entry_count(rule, same_method_rivals, target_cuts)
        return target_cuts

    def _note_assumed_blocks(
        self, rule: CutRule, rivals: Sequence[CutRule], target_cuts: Cuts
    ) -> None:
        """Notes the blocks as assumed, unless the source confirms them and no rival differs."""
        if rule != self.layer_rules[0]:
            text = f"{describe_blocks(rule.blocks)}, as the source's cuts suggest"
            self.notes.assume(Doubt(text, BLOCKS_REMEDY))
            return
        # Every rule explains a source with one stage, and a target with one stage has no cut.
        is_confirmed = self.source.pp.value > 1 and rule in self.explanations
        needs_confirmation = self.pp > 1 and not is_confirmed
        if needs_confirmation or self._gives_other_target(rivals, target_cuts):
            self.notes.assume(self.source.pipeline.blocks.doubt)

    def _note_assumed_entry_count(
        self, rule: CutRule, rivals: Sequence[CutRule], target_cuts: Cuts
    ) -> None:
        """Notes the pipeline's length as assumed, if another length would give another target."""
        shortest_rule = self.uniform_rules[0]
        if not self._gives_other_target([shortest_rule, *rivals], target_cuts):
            return
        if rule == shortest_rule:
            self.notes.assume(self.source.pipeline.entry_count.doubt)
            return
        text = (
            f"the pipeline has {rule.entry_count} entries and ends in functions, "
            "as the source's cuts suggest"
        )
        self.notes.assume(Doubt(text, f"If not, pass --num_entries. {MODEL_FLAG_HINT}"))

    def _gives_other_target(self, rivals: Sequence[CutRule], target_cuts: Cuts) -> bool:
        """Tells whether any of the rivals would lead to other files than these cuts do."""
        rival_cuts = {rival.compute_cuts(self.pp, self.vp) for rival in rivals} - {target_cuts}
        summary = self.placements.summarise(target_cuts)
        return any(self.placements.summarise(other) != summary for other in rival_cuts if other)

    def _note_assumed_forward_funcs(self) -> None:
        """Notes our guess at which uses of a shared layer have a `forward_func`.

        That is a function that runs in place of the layer's own `forward`. With vp > 1, a use with
        one gets a different key from a use without. With vp = 1 both get the same key, so such a
        source does not show which uses have one.
        """
        if self.vp == 1 or self.source.vp.value > 1:
            return
        # A table at the start and a head at the end is the usual pattern, and needs no doubt.
        inner_layers = self.placements.layers[1:-1]
        for layer in inner_layers:
            if layer.shared_name and layer.has_forward_func:
                text = f"each later use of the shared layer {layer.shared_name} has a forward_func"
                self.notes.assume(Doubt(text, "If not, pass --model or --like."))
                return

    def _note_assumed_shared_uses(self, target_cuts: Cuts, method: Method) -> None:
        """Notes our guess at which entries use shared layers, if it affects the target."""
        doubt = self.source.pipeline.shared_uses.doubt
        if not doubt:
            return
        summary = self.placements.summarise(target_cuts)
        # Each variation adds, moves or removes one use, and would give the source the same keys.
        for layers in self.placements.vary_shared_uses(self.source):
            # A use past the last entry makes the pipeline longer. Only a cut by layer keeps its
            # cuts then, so under another method this variation cannot be compared.
            if method != "layer" and max(layer.index for layer in layers) >= target_cuts[-1]:
                continue
            if self.placements.summarise(target_cuts, layers) != summary:
                # `drop_contradiction` makes the doubt one that is reported but refuses nothing.
                self.notes.assume(doubt.drop_contradiction())
                return


def _make_indivisible_error(blocks: Fact[Blocks], entry_count: int, pp: int, vp: int) -> InputError:
    """Returns the error for blocks that the chunks cannot divide equally, with each way out."""
    count = len(blocks.value)
    problem = f"{count} transformer layers cannot be divided over pp={pp} × vp={vp} stages"
    remedies = []
    if degree_flags := _suggest_degrees(count, pp, vp):
        remedies.append(f"Choose {', or '.join(degree_flags)}.")
    if vp == 1 and pp <= entry_count:
        remedies.append("If the job cuts uniformly, pass --segment_method uniform.")
    if blocks.doubt:
        problem = f"entries {format_numbers(blocks.value)} look like the blocks, and {problem}"
        remedies.append(
            f"If its blocks are others, pass --blocks or --transformer_layer_num. {MODEL_FLAG_HINT}"
        )
    return InputError(problem + "\n" + "\n".join(remedies))


def _suggest_degrees(block_count: int, pp: int, vp: int) -> list[str]:
    """Returns flags that would make pp × vp divide the blocks, by changing pp or by changing vp."""
    flags = []
    lowest_pp = 2 if vp > 1 else 1  # Virtual stages need a pipeline.
    pp_values = [n for n in range(lowest_pp, block_count + 1) if block_count % (n * vp) == 0]
    if pp_values:
        flags.append(f"--dst_pp {list_alternatives(pp_values)}")
    if vp == 1:
        return flags
    if block_count % pp == 0:
        flags.append(f"--dst_vp {list_divisors(block_count // pp)}")
    else:
        flags.append("--dst_pp 1 with --dst_vp 1")
    return flags
