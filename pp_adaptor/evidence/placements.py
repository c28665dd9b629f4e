"""Tells whether two readings of a source lead to the same target."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import islice, pairwise

from msgspec.structs import replace

from ..conventions import cuts
from ..conventions.keys import prefix_in_job
from ..conventions.names import counters
from ..model.facts import proved
from ..model.job import Cuts, Job
from ..model.model import LOSS_INDEX, Layer, Model
from .explanations import MOST_UNSEEN

MOST_GAPS = 256


class Placements:
    def __init__(self, model: Model, target: Job, uses_names: bool) -> None:
        self.model, self.target = model, target
        self.layers = [layer for layer in model.layers if layer.index != LOSS_INDEX]
        self.uses_names = uses_names
        self.prefixes = {
            layer.prefix: {prefix for p in layer.parameters for prefix, _ in counters(p.name)}
            for layer in self.layers
        }

    def of(self, bounds: Cuts, layers: Sequence[Layer] | None = None) -> Hashable:
        """All that the target's files owe to the cuts, and to the order of the entries."""
        job, keys = self.target.replace_pipeline(cuts=proved(bounds)), set()
        has_stages = job.files.is_per_rank or self.uses_names
        built: dict[tuple[int, str], dict[str, None]] = defaultdict(dict)
        for layer in sorted(layers or self.layers, key=lambda layer: layer.index):
            stage = cuts.stage_of(bounds, layer.index, job.pp.value) if has_stages else 0
            keys.add((stage, layer.prefix, prefix_in_job(layer, self.model, job)))
            for prefix in self.prefixes[layer.prefix] if self.uses_names else ():
                built[stage, prefix][layer.prefix] = None
        return frozenset(keys), frozenset((key, *order) for key, order in built.items())

    def with_other_uses(self, source: Job) -> Iterator[list[Layer]]:
        """The layers, with a use of a shared layer added, moved or left out where no key tells."""
        gaps = list(islice(self._gaps(source), MOST_GAPS))
        for use in (layer for layer in self.layers if layer.shared_name):
            rest = [layer for layer in self.layers if layer is not use]
            for index, stages in gaps:
                if use.stage in stages:
                    yield [*self.layers, replace(use, index=index, has_forward_func=True)]
                    low, high = sorted((index, use.index))
                    if not any(low < e.index < high and not e.shared_name for e in rest):
                        yield [*rest, replace(use, index=index)]
            # One stage's keys do not show how often it uses a layer.
            is_twice_here = any(
                (e.shared_name, e.stage) == (use.shared_name, use.stage) for e in rest
            )
            if use is self.layers[-1] and is_twice_here and gaps and gaps[0][0] < use.index:
                yield rest

    def _gaps(self, source: Job) -> Iterator[tuple[int, Sequence[int]]]:
        """The entries that have no keys, each with the source's stages that it may lie on."""
        last, pp = self.layers[-1], source.pp.value
        end = source.pipeline.entry_count.value + MOST_UNSEEN * (
            source.pipeline.entry_count.is_assumed
        )
        places = [(-1, 0), *((e.index, e.stage) for e in self.layers), (end, last.stage)]
        for (start, low), (stop, high) in pairwise(places):
            for index in range(start + 1, stop):
                in_chunk = [cuts.stage_of(source.pipeline.cuts.value, index, pp)]
                yield index, in_chunk if source.vp.value > 1 else range(low, high + 1)
