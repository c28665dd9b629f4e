"""Where the target job cuts its pipeline: as it is told, or in the way that explains the source."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from ..conventions import cuts
from ..errors import InputError, divisors, either
from ..formats.number_lists import parse_numbers, spell_numbers
from ..model.facts import OR_MODEL, Doubt, Fact, given
from ..model.job import Blocks, Cuts, Job, Method
from ..model.model import Model
from ..model.notes import Notes
from .blocks import REMEDY, explains
from .explanations import Cutting, by_layer, explanations, is_usual, uniformly
from .placements import Placements

_METHOD_DOUBTS = {
    "uniform": Doubt(
        "the job cuts its pipeline uniformly, as Paddle does by default",
        "If so, pass --segment_method uniform. If it cuts by layer, name its blocks with "
        "--blocks, or count them with "
        f"--transformer_layer_num. {OR_MODEL}",
    ),
    "layer": Doubt(
        'the job cuts its pipeline by layer, with seg_method="layer:..."',
        "If so, pass --segment_method layer. If not, pass --segment_method uniform, or the job's "
        f"own boundaries. {OR_MODEL}",
    ),
}


def parse_method(text: str) -> Method:
    method = str(text).strip().lower()
    if method.partition(":")[0] == "layer":
        return "layer"
    if method == "uniform":
        return "uniform"
    if method == "balanced" or method.strip("[( ")[:1].isdigit():
        return "boundaries"
    raise InputError(
        f"--segment_method {method} is unknown\n"
        "Choose layer, uniform, balanced, or boundaries such as 0,2,7."
    )


class Cutter:
    def __init__(
        self, model: Model, source: Job, target: Job, uses_names: bool, notes: Notes
    ) -> None:
        """`model` is on the source's stages.

        `uses_names` says that the target will have optimizer state, which it finds by tensor name.
        """
        self.model, self.source, self.target, self.notes = model, source, target, notes
        self.pp, self.vp = target.pp.value, target.vp.value
        self.placements = Placements(model, target, uses_names)
        # Under the unpipelined model's keys, the entries are known from the family alone.
        self.shows_entries = model.has_pipeline_keys and source.key_style.value == "pipeline"
        self.explanations = explanations(model, source) if self.shows_entries else []

    def cut(self, told: str | None) -> tuple[Fact[Method], Cuts]:
        """Notes each doubt that would lead to another target."""
        if self.pp > 1:
            self.notes.refuse_if_contradicted(self.source.pipeline.shared_uses)
        if told is None:
            method, bounds = self._as_the_source()
        else:
            method, bounds = given(parse_method(told)), self.as_told(told)
        self._doubt_shared_uses(bounds, is_by_layer=method.value == "layer")
        return method, bounds

    def as_told(self, text: str) -> Cuts:
        method, entries = parse_method(text), self.source.pipeline.entry_count.value
        if method == "layer":
            return self._cut_like(by_layer(self.source)[0], by_layer(self.source))
        if self.vp > 1:
            raise InputError(
                f"with vp={self.vp} Paddle can only cut by layer\n"
                "Pass --dst_vp 1, or leave out --segment_method."
            )
        if method == "boundaries" and str(text).strip().lower() != "balanced":
            return parse_boundaries(str(text), entries, self.pp)
        if entries < self.pp:
            raise InputError(
                f"{entries} entries cannot fill pp={self.pp} stages\n"
                f"Choose a --dst_pp of {entries} or less."
            )
        if method == "uniform":
            # Only a source that was cut uniformly itself shows how many entries there are.
            is_cut_so = self.explanations and self.explanations[0].method == "uniform"
            rivals = self.explanations if is_cut_so else uniformly(self.source)
            return self._cut_like(rivals[0], rivals)
        weights = [0] * entries
        for layer in self.model.layers:
            weights[layer.index] += sum(parameter.nbytes for parameter in layer.parameters)
        return cuts.balanced(weights, self.pp)

    def _as_the_source(self) -> tuple[Fact[Method], Cuts]:
        known, usual = self.source.pipeline.method, by_layer(self.source)[0]
        if self.pp == 1:
            return known, (0, self.source.pipeline.entry_count.value)
        chosen = None if known.is_given else self._likeliest()
        if chosen is None and (bounds := self._as_pipe_models_do(usual)):
            return known, bounds
        rivals = self.explanations if chosen else [*by_layer(self.source), *uniformly(self.source)]
        bounds = self._cut_like(chosen or usual, rivals)
        if known.is_given or self._is_a_pipe_model():
            return known, bounds
        method = (chosen or usual).method
        others = [rival for rival in rivals if rival.method != method]
        if self._differ(bounds, others) or (chosen is None and self.vp == 1 and self.shows_entries):
            self.notes.assume(_METHOD_DOUBTS[method])
        elif method == "uniform" and rivals[0].method == "layer":
            self.notes.add_notice(
                f"pp={self.pp} does not divide the {len(rivals[0].blocks)} blocks, so the job "
                "cannot cut by layer, and the target is cut uniformly"
            )
        return Fact(method, "assumed" if others else "proved"), bounds

    def _likeliest(self) -> Cutting | None:
        """The first explanation that Paddle would accept at the target's degrees."""
        possible = [cutting for cutting in self.explanations if cutting.at(self.pp, self.vp)]
        if not possible or possible[0] is self.explanations[0]:
            return next(iter(possible), None)
        # Where the likeliest blocks do not divide, a slip is likelier than a strained explanation.
        is_shown = self.source.pp.value > 1 or len(self.source.pipeline.blocks.value) < 2
        is_plain = is_shown and possible[0] == uniformly(self.source)[0]
        return possible[0] if is_plain or is_usual(possible[0], self.model, self.source) else None

    def _is_a_pipe_model(self) -> bool:
        """A library's model cuts by layer wherever it can, unless its source shows otherwise."""
        own = by_layer(self.source)[0].at(self.source.pp.value, self.source.vp.value)
        is_cut_so = own is None or explains(self.model, self.source, own)
        return not self.model.has_pipeline_keys and is_cut_so

    def _as_pipe_models_do(self, usual: Cutting) -> Cuts | None:
        """A Trainer's models fall back on a uniform cut where pp does not divide their blocks."""
        entries = self.source.pipeline.entry_count
        is_trainers = self.target.runs_trainer
        if not is_trainers or self.vp > 1 or entries.value < self.pp or usual.at(self.pp, 1):
            return None
        self.notes.add_notice(
            f"pp={self.pp} does not divide {len(usual.blocks)} layers, "
            "so the cut is uniform, as the Pipe models make it"
        )
        return cuts.uniform(self.notes.rely_on(entries), self.pp)

    def _differ(self, bounds: Cuts, rivals: Sequence[Cutting]) -> bool:
        others = {rival.at(self.pp, self.vp) for rival in rivals} - {bounds}
        placement = self.placements.of(bounds)
        return any(self.placements.of(other) != placement for other in others if other)

    def _cut_like(self, chosen: Cutting, rivals: Sequence[Cutting]) -> Cuts:
        """Doubts the blocks, or the number of entries, if others would give another target."""
        source, is_by_layer = self.source, chosen.method == "layer"
        if self.pp > 1 and is_by_layer:
            self.notes.refuse_if_contradicted(source.pipeline.blocks)
        if (bounds := chosen.at(self.pp, self.vp)) is None:
            raise InputError(
                _indivisible(
                    source.pipeline.blocks, source.pipeline.entry_count.value, self.pp, self.vp
                )
            )
        plainest = (by_layer if is_by_layer else uniformly)(source)[0]
        alike = [plainest, *(rival for rival in rivals if rival.method == chosen.method)]
        is_shown = source.pp.value > 1 and chosen in self.explanations
        is_unshown = is_by_layer and self.pp > 1 and not is_shown
        if is_unshown or self._differ(bounds, alike) or (is_by_layer and chosen != plainest):
            known = source.pipeline.blocks if is_by_layer else source.pipeline.entry_count
            self.notes.assume(known.doubt if chosen == plainest else _doubt_of(chosen))
        return bounds

    def _doubt_shared_uses(self, bounds: Cuts, is_by_layer: bool) -> None:
        uses, layers = self.source.pipeline.shared_uses, self.placements.layers
        inner = [e for e in layers[1:-1] if e.shared_name and e.has_forward_func]
        if inner and self.vp > 1 == self.source.vp.value:
            text = f"each later use of the shared layer {inner[0].shared_name} has a forward_func"
            self.notes.assume(Doubt(text, "If not, pass --model or --like."))
        if not uses.doubt:
            return
        placement = self.placements.of(bounds)
        for other in self.placements.with_other_uses(self.source):
            fits = is_by_layer or max(layer.index for layer in other) < bounds[-1]
            if fits and self.placements.of(bounds, other) != placement:
                self.notes.assume(uses.doubt.drop_contradiction())
                return


def _doubt_of(cutting: Cutting) -> Doubt:
    """For an explanation that only the source's cuts have suggested."""
    if cutting.method == "layer":
        listed = f"{len(cutting.blocks)} entries {spell_numbers(cutting.blocks)}"
        return Doubt(f"the blocks are the {listed}, as the source's cuts suggest", REMEDY)
    return Doubt(
        f"the pipeline has {cutting.entries} entries and ends in functions, "
        "as the source's cuts suggest",
        f"If not, pass --num_entries. {OR_MODEL}",
    )


def _indivisible(blocks: Fact[Blocks], entries: int, pp: int, vp: int) -> str:
    count = len(blocks.value)
    guess = f"entries {spell_numbers(blocks.value)} look like the blocks, and "
    fitting = [n for n in range(1 + (vp > 1), count + 1) if count % (n * vp) == 0]
    choices = [f"--dst_pp {either(fitting)}"] if fitting else []
    if vp > 1:
        choices += [
            f"--dst_vp {divisors(count // pp)}" if count % pp == 0 else "--dst_pp 1 with --dst_vp 1"
        ]
    advice = [f"Choose {', or '.join(choices)}."] * bool(choices)
    advice += ["If the job cuts uniformly, pass --segment_method uniform."] * (
        vp == 1 and pp <= entries
    )
    if blocks.doubt:
        advice.append(
            f"If its blocks are others, pass --blocks or --transformer_layer_num. {OR_MODEL}"
        )
    return (
        f"{guess * bool(blocks.doubt)}{count} transformer layers cannot be divided over "
        f"pp={pp} × vp={vp} stages\n" + "\n".join(advice)
    )


def parse_boundaries(text: str, entries: int, pp: int) -> Cuts:
    told = parse_numbers(text, "segment_method")
    if len(told) not in (pp, pp + 1):
        raise InputError(
            f"--segment_method has {len(told)} boundaries, but pp={pp} needs {pp} or {pp + 1}"
        )
    bounds = (*told, entries) if len(told) == pp else tuple(told)
    if bounds[0] != 0 or any(low >= high for low, high in pairwise(bounds)) or bounds[-1] < entries:
        raise InputError(
            f"--segment_method {text}: the boundaries must start at 0, rise, and cover the "
            f"pipeline's {entries} entries\nIf it has more, such as functions, pass --num_entries."
        )
    return bounds
