"""Which per-rank files there are, and so which there must be."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable
from math import prod

from msgspec.structs import replace

from ...conventions.experts import expert_counts
from ...conventions.patterns import expert_of, with_expert
from ...errors import InputError, some
from ...formats.any_file import read_weights
from ...formats.manifest import MANIFEST, read_manifest
from ...formats.paddle_file import Named
from ...model.job import Degrees
from ..common.rank_reader import SavedRank
from ..common.source import Source
from . import file_names
from .file_names import LORA_WEIGHTS, MODEL_META, OPTIMIZER, SAFE_WEIGHTS, WEIGHTS, Place
from .model_meta import read_model_meta


class RankFiles:
    def __init__(self, source: Source) -> None:
        self.source = source
        self._read: dict[str, dict[str, Named] | None] = {}
        self.axes = _axes_by_stem(source)
        self.stem = next((s for s in (LORA_WEIGHTS, WEIGHTS, SAFE_WEIGHTS) if s in self.axes), "")
        if not self.stem:
            raise InputError(f"{source}: there are optimizer files, but no {WEIGHTS}*.pdparams")
        self.weight_axes = self.axes[self.stem]
        self.degrees, self.has_optimizer = _degrees(source), OPTIMIZER in self.axes
        self.hides_tp = (
            self.stem == LORA_WEIGHTS and not self.weight_axes and not self.has_optimizer
        )
        """A LoRA's one file holds its tp ranks' parts, and only optimizer files count them."""
        if self.hides_tp:
            self.degrees = Degrees(mp=_told_tp(source) or 1)
        self.meta = source.read(MODEL_META, read_model_meta) if MODEL_META in source.files else None
        recorded = self.meta.parallel_config.get("ep_degree") if self.meta else None
        is_recorded = isinstance(recorded, int) and 1 < recorded <= self.degrees.world_size
        self.has_groups = is_recorded or "moe_sharding" in self.weight_axes
        """The experts are dealt over the tp and sharding ranks, and not over further ranks."""
        if is_recorded:
            self.degrees = replace(self.degrees, ep=recorded)
        self._check_recorded_degrees()

    def ranks(self, place: Place) -> list[SavedRank]:
        """The sharding ranks of one place. They have their weights in common."""
        places = [place._replace(shard=shard) for shard in range(self.degrees.sharding)]
        first = self.rank(place, places)
        return [dataclasses.replace(first, optimizer=self._optimizer(p)) for p in places]

    def rank(self, place: Place, holders: Iterable[Place]) -> SavedRank:
        """`holders` are the ranks whose files have its weights between them."""
        names = dict.fromkeys(file_names.spell(self.stem, p, self.weight_axes) for p in holders)
        files = list(map(self._weights, names))
        weights = self._declared(place)
        for key, saved in (item for file in files for item in (file or {}).items()):
            is_declared = key in weights and not saved.name
            weights[key] = Named(weights[key].name, saved.tensor) if is_declared else saved
        path = self.source.locate(next(iter(names)))
        return SavedRank(path, weights, self._optimizer(place), None not in files)

    def _weights(self, name: str) -> dict[str, Named] | None:
        if name not in self._read:
            self._read[name] = self.source.read(name, read_weights, tensors=True)
        return self._read[name]

    def _optimizer(self, place: Place) -> str | None:
        axes = self.axes.get(OPTIMIZER)
        return None if axes is None else file_names.spell(OPTIMIZER, place, axes)

    def _declared(self, place: Place) -> dict[str, Named]:
        key = file_names.meta_key(place, self.has_groups)
        meta = self.meta.sharding_metas.get(key) if self.meta else None
        if meta is None or "shard" not in self.weight_axes:
            return {}
        declared = meta.declared()
        counts = expert_counts(declared)

        def on_this_rank(key: str) -> str:
            expert = expert_of(key)  # The file lists only the first rank's experts.
            return with_expert(key, expert[1] + place.moe * counts[expert[0]]) if expert else key

        return {on_this_rank(key): weight for key, weight in declared.items()}

    def _check_recorded_degrees(self) -> None:
        recorded = self.meta.parallel_config if self.meta else {}
        for name, degree in self.degrees.as_dict().items():
            if (saved := recorded.get(f"{name}_degree")) not in (None, degree):
                place = self.source.locate(MODEL_META)
                self.source.problems.add(
                    f"{place}: {name} is {saved}, but there are files for {degree}"
                )


def _axes_by_stem(source: Source) -> dict[str, frozenset[str]]:
    """For the weights' files and the optimizer's, the axes that their names have."""
    examples: dict[str, dict[frozenset[str], str]] = defaultdict(dict)
    for name in source.top_names:
        if parsed := file_names.parse(name):
            stem, ranks = parsed
            examples[stem][frozenset(ranks)] = name
    for names in examples.values():
        if len(names) > 1:
            raise InputError(f"{source}: {some(names.values())} are of different layouts")
    return {stem: next(iter(names)) for stem, names in examples.items()}


def _told_tp(source: Source) -> int | None:
    manifest = source.read_if_present(MANIFEST, read_manifest)
    return source.hints.src_mp or (manifest.degrees.get("mp") if manifest else None)


def _degrees(source: Source) -> Degrees:
    sizes = dict.fromkeys(Place._fields, 1)
    for _, ranks in filter(None, map(file_names.parse, source.top_names)):
        for axis, rank in ranks.items():
            least = 1 if axis == "moe" else 2  # Only moe is spelled at degree 1.
            sizes[axis] = max(sizes[axis], rank + 1, least)
    ep = max(sizes["moe"], sizes.pop("moe_sharding"))
    degrees = Degrees(pp=sizes["pp"], mp=sizes["tp"], sharding=sizes["shard"], ep=ep)
    if max(prod(sizes.values()), ep) > 8 * len(source.top_names):
        raise InputError(f"{source}: the file names show {degrees}, but most are missing")
    return degrees
