"""Where the target job cuts its pipeline: as it is told, or in the way that explains the source."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise

from ..conventions import cuts
from ..errors import InputError, either
from ..families.catalog import libraries
from ..formats.number_lists import parse_numbers, spell_numbers
from ..model.facts import OR_MODEL, Doubt, Fact, assumed, given
from ..model.job import Blocks, Cuts, Job, Method
from ..model.model import Model
from ..model.notes import Notes
from .blocks import REMEDY, are_cut_by, explains, usual_blocks
from .placements import MOST_UNSEEN, Placements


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
    def __init__(self, model: Model, source: Job, target: Job, notes: Notes) -> None:
        """`model` is on the source's stages."""
        self.model, self.source, self.target, self.notes = model, source, target, notes
        self.pp, self.vp = target.pp.value, target.vp.value
        self.placements = Placements(model, target)
        self.is_read_from_keys = model.has_pipeline_keys and source.blocks.basis != "proved"

    def cut(self, told: str | None) -> tuple[Fact[Method], Cuts]:
        """Notes each doubt that would lead to another target."""
        if self.pp > 1:
            self.notes.refuse_if_contradicted(self.source.shared_uses)
        if told is None:
            method, bounds = self._as_the_source()
        else:
            method, bounds = given(parse_method(told)), self.as_told(told)
        self._doubt_shared_uses(bounds, is_by_layer=method.value == "layer")
        return method, bounds

    def as_told(self, text: str) -> Cuts:
        method, entries = parse_method(text), self.source.entries.value
        if method == "layer":
            return self._by_layer(self.source.blocks.value)
        if self.vp > 1:
            raise InputError(
                f"with vp={self.vp} Paddle can only cut by layer\n"
                "Pass --dst_vp 1, or leave out --segment_method."
            )
        if method == "boundaries" and str(text).strip().lower() != "balanced":
            return _boundaries(str(text), entries, self.pp)
        if entries < self.pp:
            raise InputError(f"{entries} entries cannot fill pp={self.pp} stages")
        if method == "uniform":
            is_cut_so = self._uniform_counts() and not self._is_cut_by(self.source.blocks.value)
            return self._uniform(self._uniform_counts() if is_cut_so else self._counts())
        weights = [0] * entries
        for layer in self.model.layers:
            weights[layer.index] += sum(parameter.nbytes for parameter in layer.parameters)
        return cuts.balanced(weights, self.pp)

    def _as_the_source(self) -> tuple[Fact[Method], Cuts]:
        known, blocks = self.source.method, self.source.blocks
        if self.pp == 1:
            return known, (0, self.source.entries.value)
        if known.basis == "given" or not self.is_read_from_keys:
            return self._as_pipe_models_do() or (known, self._by_layer(blocks.value))
        counts = self._uniform_counts() if self.vp == 1 else []
        layered = [b for b in (blocks.value, *blocks.others) if self._is_cut_by(b)]
        if known.basis == "recorded" and known.value == "uniform" and counts:
            return known, self._uniform(counts)
        if known.basis == "recorded" and known.value == "layer":
            counts = []
        return self._likeliest(layered, counts)

    def _likeliest(self, layered: list[Blocks], counts: list[int]) -> tuple[Fact[Method], Cuts]:
        """`layered` and `counts` are the blocks, and the entry counts, that fit the source."""
        blocks = self.source.blocks.value
        usual = [b for b in (blocks, *usual_blocks(self.model)) if b in layered]
        chosen = next((b for b in usual if self._layer_cuts(b)), None)
        # Where blocks explain the source but do not divide, the likelier cause is a slip.
        is_shown = self.source.pp.value > 1 or len(blocks) < 2
        is_plainly_uniform = is_shown and self.source.entries.value in counts
        is_uniform = counts and not chosen and (is_plainly_uniform or not usual)
        if is_uniform or (counts and self.source.method.value == "uniform"):
            bounds = self._uniform(counts)
            is_sure = not usual and self._agree(bounds, map(self._layer_cuts, layered))
            self.notes.assume(None if is_sure else _UNIFORM)
            return Fact("uniform", "proved" if is_sure else "assumed"), bounds
        if found := None if chosen else self._as_pipe_models_do():
            return found
        if not chosen and not usual and layered and not self._layer_cuts(blocks):
            chosen = next((b for b in layered if self._layer_cuts(b)), None)
        chosen = chosen or blocks
        bounds = self._by_layer(chosen)
        uniform = (cuts.uniform(count, self.pp) for count in counts)
        if self.vp == 1 and not (chosen in layered and self._agree(bounds, uniform)):
            self.notes.assume(_BY_LAYER)
        return Fact("layer", "proved" if chosen in layered and not counts else "assumed"), bounds

    def _as_pipe_models_do(self) -> tuple[Fact[Method], Cuts] | None:
        """A Trainer's models fall back on a uniform cut where pp does not divide their blocks."""
        library, blocks = self.target.library, self.source.blocks.value
        is_trainers = library.basis == "recorded" and libraries()[library.value].trainer
        entries = self.source.entries
        if not is_trainers or self.vp > 1 or entries.value < self.pp or self._layer_cuts(blocks):
            return None
        self.notes.notice(
            f"pp={self.pp} does not divide {len(blocks)} layers, "
            "so the cut is uniform, as the Pipe models make it"
        )
        return assumed("layer"), cuts.uniform(self.notes.rely_on(entries), self.pp)

    def _is_cut_by(self, blocks: Blocks) -> bool:
        return are_cut_by(self.model, self.source, blocks)

    def _layer_cuts(self, blocks: Blocks) -> Cuts | None:
        return cuts.by_layer(blocks, self.source.entries.value, self.pp * self.vp)

    def _counts(self) -> list[int]:
        """How many entries the pipeline may have. Functions at its end leave no trace."""
        entries = self.source.entries
        unseen = MOST_UNSEEN + 1 if entries.doubt else 0
        return list(range(entries.value, entries.value + unseen + 1))

    def _uniform_counts(self) -> list[int]:
        """Those with which a uniform cut gives the source."""
        if self.source.vp.value > 1 or not self.is_read_from_keys:
            return []
        pp, counts = self.source.pp.value, (n for n in self._counts() if n >= self.pp)
        return [n for n in counts if explains(self.model, self.source, cuts.uniform(n, pp))]

    def _agree(self, bounds: Cuts, others: Iterable[Cuts | None]) -> bool:
        """Cuts that Paddle could not make are no rivals."""
        placement = self.placements.of(bounds)
        return all(self.placements.of(other) == placement for other in set(others) if other)

    def _uniform(self, counts: list[int]) -> Cuts:
        bounds, seen = cuts.uniform(counts[0], self.pp), self.source.entries
        if not self._agree(bounds, (cuts.uniform(n, self.pp) for n in (seen.value, *counts))):
            text = (
                f"the pipeline has {counts[0]} entries: the source is cut as if "
                f"{counts[0] - seen.value} without weights came at its end"
            )
            doubt = Doubt(text, f"If not, pass --num_entries. {OR_MODEL}")
            self.notes.assume(seen.doubt if counts[0] == seen.value else doubt)
        return bounds

    def _by_layer(self, blocks: Blocks) -> Cuts:
        known = self.source.blocks
        if self.pp > 1:
            self.notes.refuse_if_contradicted(known)
        if (bounds := self._layer_cuts(blocks)) is None:
            raise InputError(self._indivisible(known))
        if not self._agree(bounds, map(self._layer_cuts, (known.value, *known.others))) or (
            blocks != known.value
        ):
            text = f"the blocks are the {len(blocks)} entries {spell_numbers(blocks)}"
            self.notes.assume(known.doubt if blocks == known.value else Doubt(text, REMEDY))
        elif self.pp > 1 and not self._is_cut_by(blocks):
            self.notes.assume(known.doubt)
        return bounds

    def _indivisible(self, blocks: Fact[Blocks]) -> str:
        count, vp = len(blocks.value), self.vp
        guess = f"entries {spell_numbers(blocks.value)} look like the blocks, and "
        fitting = [n for n in range(1, count + 1) if count % (n * vp) == 0]
        choices = [f"--dst_pp {either(fitting)}"] * bool(fitting) + ["another --dst_vp"] * (vp > 1)
        advice = [f"Choose {', or '.join(choices)}."] * bool(choices)
        advice += ["If the job cuts uniformly, pass --segment_method uniform."] * (vp == 1)
        if blocks.doubt:
            advice.append(
                f"If its blocks are others, pass --blocks or --transformer_layer_num. {OR_MODEL}"
            )
        return (
            f"{guess * bool(blocks.doubt)}{count} transformer layers cannot be divided over "
            f"pp={self.pp} × vp={vp} stages\n" + "\n".join(advice)
        )

    def _doubt_shared_uses(self, bounds: Cuts, is_by_layer: bool) -> None:
        uses, layers = self.source.shared_uses, self.placements.layers
        inner = [e for e in layers[1:-1] if e.shared and e.by_function]
        if inner and self.vp > 1 == self.source.vp.value:
            text = f"each later use of the shared layer {inner[0].shared} has a forward_func"
            self.notes.assume(Doubt(text, "If not, pass --model or --like."))
        if not uses.doubt:
            return
        placement = self.placements.of(bounds)
        for other in self.placements.with_other_uses(self.source):
            fits = is_by_layer or max(layer.index for layer in other) < bounds[-1]
            if fits and self.placements.of(bounds, other) != placement:
                self.notes.assume(uses.doubt.as_a_guess())
                return


_UNIFORM = Doubt(
    "the job cuts its pipeline uniformly, as Paddle does by default",
    "If it cuts by layer, name its blocks with --blocks, or count them with "
    f"--transformer_layer_num. {OR_MODEL}",
)
_BY_LAYER = Doubt(
    'the job cuts its pipeline by layer, with seg_method="layer:..."',
    f"If not, pass --segment_method uniform, or the job's own boundaries. {OR_MODEL}",
)


def _boundaries(text: str, entries: int, pp: int) -> Cuts:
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
