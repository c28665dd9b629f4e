"""Tells whether two interpretations of an ambiguous source would give the same target files.

A pipeline is a list of *entries*, and only those with weights leave keys. The *cuts* are the
indexes at which its stages start, or its chunks if vp > 1. Two sets of cuts may differ only in
which stage gets an entry without weights, and then the files are the same.

Likewise a *shared layer*, such as a tied embedding table, is saved with no index, as
`shared_layers.embed.weight`. Any entry without keys might be a *use* of that layer. Which entry it
is matters only if that changes the layer's stage, its key or its tensor names.

A *tensor name*, such as `linear_6.w_0`, counts the layers of one class that a stage has built. A
job's degrees and cuts are Facts: a `.value` and how it is known, such as proved or assumed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import islice, pairwise
from typing import NamedTuple

from msgspec.structs import replace

from ..conventions import cuts
from ..conventions.keys import spell_layer_prefix
from ..conventions.names import parse_counters
from ..model.facts import proved
from ..model.job import Cuts, Job
from ..model.model import LOSS_INDEX, Layer, Model
from .explanations import MAX_TRAILING_FUNCTIONS

_MAX_KEYLESS_ENTRIES = 256
"""Only this many entries without keys are tried as uses of a shared layer, to bound the time."""


class _KeylessEntry(NamedTuple):
    position: int
    """`position` is the entry's index in the pipeline."""
    stages: Sequence[int]
    """The entry may lie on any of these stages of the source."""


class Placements:
    """Placements summarises where a target job would put a model's layers, under various cuts."""

    def __init__(self, model: Model, target: Job, uses_names: bool) -> None:
        """`uses_names` says that the target will find optimizer state by tensor name."""
        self.model = model
        self.target = target
        self.uses_names = uses_names
        self.layers = [layer for layer in model.layers if layer.index != LOSS_INDEX]
        self._name_prefixes = {layer.prefix: _collect_name_prefixes(layer) for layer in self.layers}
        """For the prefix of each layer's keys, these are the prefixes of its tensor names."""

    def summarise(self, target_cuts: Cuts, layers: Sequence[Layer] | None = None) -> Hashable:
        """Returns a value that is equal for two calls exactly when the target's files would be.

        It holds each layer's stage and key. Where tensor names matter, it also holds the order in
        which each stage builds the layers that share a name counter, since that gives the names.
        """
        job = self.target.replace_pipeline(cuts=proved(target_cuts))
        # A layer's stage decides which rank's file holds it, and which counters give its names.
        do_stages_matter = job.files.is_per_rank or self.uses_names
        placed_keys = set()
        # Each inner dict is an ordered set, since a stage builds a shared layer only once.
        build_orders: dict[tuple[int, str], dict[str, None]] = defaultdict(dict)
        for layer in sorted(layers or self.layers, key=lambda layer: layer.index):
            stage = 0
            if do_stages_matter:
                stage = cuts.find_entry_stage(target_cuts, layer.index, job.pp.value)
            # `layer.prefix` identifies the layer. With vp > 1 its keys in the target have another
            # prefix, which depends on the cuts: `<chunk start>.<index in chunk>.`.
            placed_keys.add((stage, layer.prefix, spell_layer_prefix(layer, self.model, job)))
            if self.uses_names:
                for name_prefix in self._name_prefixes[layer.prefix]:
                    build_orders[stage, name_prefix][layer.prefix] = None
        orders = frozenset(
            (stage_and_prefix, tuple(layer_order))
            for stage_and_prefix, layer_order in build_orders.items()
        )
        return frozenset(placed_keys), orders

    def vary_shared_uses(self, source: Job) -> Iterator[list[Layer]]:
        """Yields other lists of layers that would have left the source with the same keys.

        In each of them, one use of a shared layer is added, moved or left out.
        """
        keyless_entries = list(islice(self._find_keyless_entries(source), _MAX_KEYLESS_ENTRIES))
        for use in self.layers:
            if use.shared_name:
                yield from self._vary_use(use, keyless_entries)

    def _vary_use(
        self, use: Layer, keyless_entries: Sequence[_KeylessEntry]
    ) -> Iterator[list[Layer]]:
        other_layers = [layer for layer in self.layers if layer is not use]
        for entry in keyless_entries:
            if use.stage not in entry.stages:
                continue
            # The entry may be an extra use, which calls the layer through Paddle's `forward_func`.
            yield [*self.layers, replace(use, index=entry.position, has_forward_func=True)]
            # Or this use may belong at that entry, and not where we put it. We try only moves that
            # keep its order among the layers that are not shared.
            if not _has_unshared_layer_between(other_layers, entry.position, use.index):
                yield [*other_layers, replace(use, index=entry.position)]

        # A stage's keys do not show how often it uses a shared layer. So the use that we put at the
        # pipeline's end may not exist. That needs an earlier entry without keys, which can have
        # been the use, and another use on this stage, which accounts for the stage's keys.
        has_earlier_place = any(entry.position < use.index for entry in keyless_entries)
        if use is self.layers[-1] and has_earlier_place and _is_also_used_by(use, other_layers):
            yield other_layers

    def _find_keyless_entries(self, source: Job) -> Iterator[_KeylessEntry]:
        """Yields the entries between those that have keys, and the few that may follow them."""
        end = source.pipeline.entry_count.value
        if source.pipeline.entry_count.is_assumed:
            # The pipeline may end in a few entries without weights, which no key reveals.
            end += MAX_TRAILING_FUNCTIONS
        # The first and the last pair stand for the two ends of the pipeline.
        indexes_and_stages = [(-1, 0)]
        indexes_and_stages += [(layer.index, layer.stage) for layer in self.layers]
        indexes_and_stages.append((end, self.layers[-1].stage))

        for (index, stage), (next_index, next_stage) in pairwise(indexes_and_stages):
            for position in range(index + 1, next_index):
                if source.vp.value == 1:
                    yield _KeylessEntry(position, range(stage, next_stage + 1))
                else:  # With vp > 1, the keys show exactly where each chunk starts.
                    only_stage = cuts.find_entry_stage(
                        source.pipeline.cuts.value, position, source.pp.value
                    )
                    yield _KeylessEntry(position, [only_stage])


def _collect_name_prefixes(layer: Layer) -> set[str]:
    """Returns the prefixes of the layer's tensor names, such as `linear` for `linear_6.w_0`."""
    prefixes: set[str] = set()
    for parameter in layer.parameters:
        prefixes.update(prefix for prefix, _ in parse_counters(parameter.name))
    return prefixes


def _has_unshared_layer_between(layers: Sequence[Layer], index: int, other_index: int) -> bool:
    """Tells whether a layer that is not shared lies between two entries."""
    first, last = sorted((index, other_index))
    return any(first < layer.index < last and not layer.shared_name for layer in layers)


def _is_also_used_by(use: Layer, layers: Sequence[Layer]) -> bool:
    """Tells whether one of the layers is a use of the same shared layer, on the same stage."""
    return any(
        layer.shared_name == use.shared_name and layer.stage == use.stage for layer in layers
    )
