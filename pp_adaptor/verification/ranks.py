"""Compares per-rank inference weights with the model that they were cut from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod

import numpy as np

from ..conventions import patterns
from ..errors import NAME_THE_FAMILY, InputError, some
from ..extract import Extraction
from ..families.catalog import family_of
from ..families.schema import Serving, ServingRule
from ..formats.json_file import read_json
from ..formats.manifest_changes import Changes
from ..layouts import serving
from ..layouts.common.source import Source
from ..model.dtypes import FLOATS
from ..option_types import MOST_RANKS
from . import views
from .arithmetic import dequantised
from .config_kept import list_changed_settings
from .findings import Findings
from .provenance import find_conversion
from .side_files import check_side_files, have_same_bytes, is_for_serving
from .sizes import same
from .threads import Threads
from .views import View


@dataclass
class _RankOutput:
    rule: ServingRule
    sources: dict[int, dict[int, View]]
    """By expert, then by place among the rule's patterns."""


def compare_ranks(source: Extraction, ranks: serving.RankFolders, findings: Findings) -> None:
    family, config = family_of(source.model, source.job), source.model.config or {}
    if family is None or family.file.serving is None:
        raise InputError(f"{source.storage}: no family has serving rules for it\n{NAME_THE_FAMILY}")
    first = next(iter(ranks.values()))
    manifest = serving.manifest_of(first)
    changes = manifest.changes if manifest else Changes()
    if changes.dtype:
        findings.accept(f"lossy: weights are cast to {changes.dtype}")
    with Threads() as reader:
        whole = {key: views.stored(reader, p.main_tensor) for key, p in source.model.parameters()}
        whole = dequantised(whole, config, changes.dtype, findings)
        outputs = _outputs(
            _within_layers(whole, family.file.serving, config, findings), family.file.serving
        )
        sizes = _sizes(outputs, first, config)
        check_complete(ranks, max(sizes.values()), findings)
        for rank, own in ranks.items():
            with findings.taking(InputError):
                found = {key: views.stored(reader, t) for key, t in serving.read_rank(own).items()}
                _compare_keys(own, outputs, found, findings)
                for key in (key for key in outputs if key in found):
                    count = sizes.get(outputs[key].rule.by or "", 1)
                    expected = list(_cut(outputs[key], rank % count, count, config))
                    _compare(
                        f"{own}: {key}", outputs[key].rule, expected, found[key], changes, findings
                    )
            _compare_side_files(source, own, changes, findings)


def _within_layers(
    whole: dict[str, View], spec: Serving, config: Mapping[str, int], findings: Findings
) -> dict[str, View]:
    numbers = {key: found[1] for key in whole if (found := patterns.find(f"{spec.layers}.*", key))}
    past = {
        key: None
        for key, n in numbers.items()
        if n.isdigit() and int(n) >= config[spec.layer_count]
    }
    if past:
        findings.accept(f"left out of every rank: {some(past)}")
    return {key: view for key, view in whole.items() if key not in past}


def _outputs(whole: Mapping[str, View], spec: Serving) -> dict[str, _RankOutput]:
    outputs: dict[str, _RankOutput] = {}
    listed = [
        (pattern, place, rule) for rule in spec.tensors for place, pattern in enumerate(rule.match)
    ]
    for key, view in whole.items():
        fitting = [
            (p.count("."), found, place, rule)
            for p, place, rule in listed
            if (found := patterns.find_suffix(p, key))
        ]
        if not fitting:
            raise InputError(f"no serving rule covers {key}\nAdd one to a --family file.")
        for length, found, place, rule in fitting:
            if length == max(fit[0] for fit in fitting):
                name = patterns.substitute(found, rule.into) if rule.into else key
                expert = int(found.groups()[-1]) if rule.stack else 0
                outputs.setdefault(name, _RankOutput(rule, defaultdict(dict))).sources[expert][
                    place
                ] = view
    return outputs


def _cut(output: _RankOutput, rank: int, count: int, config: Mapping[str, int]) -> Iterator[View]:
    """What a rank has: one view, or one for each expert or head."""
    rule = output.rule
    axis = 1 if rule.cut == "columns" else 0
    for _, by_place in sorted(output.sources.items()):
        parts = [view for _, view in sorted(by_place.items())]
        shares = [
            np.array_split(np.arange(view.shape[axis]), count)[rank] for view in parts if rule.cut
        ]
        if rule.cut == "heads":
            widths = [config[key] for key in rule.head_parts]
            heads = np.split(shares[0].reshape(-1, sum(widths)), np.cumsum(widths), axis=1)[
                rule.part
            ]
            cut = [views.picked(parts[0], 0, rows) for rows in heads]
        else:
            taken = [views.picked(view, axis, share) for view, share in zip(parts, shares)] or parts
            cut = [views.joined(taken, 0) if len(taken) > 1 else taken[0]]
        yield from map(views.turned, cut) if rule.transpose else cut


def _compare(
    label: str,
    rule: ServingRule,
    expected: list[View],
    found: View,
    changes: Changes,
    findings: Findings,
) -> None:
    is_spared = expected[0].dtype == found.dtype == "float32" and not changes.cast_all
    if changes.dtype and expected[0].dtype in FLOATS and not is_spared:
        expected = [views.cast(view, changes.dtype) for view in expected]
    is_stacked = bool(rule.stack or rule.cut == "heads")
    if is_stacked and found.shape[:1] != (len(expected),):
        findings.differ(f"{label} differs: it is {found}, and should stack {len(expected)} parts")
    else:
        same(
            label,
            expected,
            [views.item(found, n) for n in range(len(expected))] if is_stacked else [found],
            findings,
        )


def _compare_keys(
    rank: Source, expected: Mapping[str, object], found: Mapping[str, object], findings: Findings
) -> None:
    if extra := [key for key in found if key not in expected]:
        findings.differ(f"{rank}: it should not have {some(extra)}")
    if missing := [key for key in expected if key not in found]:
        findings.differ(f"{rank}: it lacks {some(missing)}")


def _compare_side_files(
    source: Extraction, rank: Source, changes: Changes, findings: Findings
) -> None:
    if "config.json" not in rank.files:
        findings.differ(f"{rank}: it lacks config.json")
        return
    conversion = find_conversion(source, rank)
    if conversion is None:  # The model's own script copies the same files, and rewrites the config.
        for name in filter(is_for_serving, source.storage.files):
            if name not in rank.files:
                findings.differ(f"{rank}: it lacks {name}")
            elif not have_same_bytes(source.storage.files[name], rank.files[name]):
                findings.differ(f"{rank}: {name} differs")
        return
    check_side_files(source, rank, conversion, None, findings)
    for key in list_changed_settings(
        source.model.config or {}, read_json(rank.files["config.json"])
    ):
        is_of_a_cast = key.endswith("dtype") or key.startswith("quantization_config")
        if not (changes.dtype and is_of_a_cast):
            findings.differ(f"{rank}: the config's {key} differs")


def check_complete(ranks: serving.RankFolders, world: int, findings: Findings) -> None:
    """A node's own disk holds just that node's ranks. Part of a node is a fault."""
    recorded = [serving.recorded_sizes(source) for source in ranks.values()]
    per_node = max(1, *(sizes.get("ranks_per_node", 1) for sizes in recorded))
    world = max(world, *(sizes.get("world_size", 0) for sizes in recorded))
    missing = [rank for rank in range(min(world, MOST_RANKS)) if rank not in ranks]
    nodes = set() if ranks.are_picked else {rank // per_node for rank in ranks}
    if lost := [rank for rank in missing if rank // per_node in nodes]:
        findings.differ(f"{some(map(serving.folder_name, lost))} should be here too")
    elif missing:
        findings.accept(f"not here, so not checked: {some(map(serving.folder_name, missing))}")


def _sizes(
    outputs: Mapping[str, _RankOutput], rank: Source, config: Mapping[str, int]
) -> dict[str, int]:
    """How many ways each group was cut: as the manifest says, or else as the shapes show."""
    recorded = serving.recorded_sizes(rank)
    sizes = {
        name.removesuffix("_tp_size"): n for name, n in recorded.items() if "_tp_" in name and n > 0
    }
    for key, tensor in ({} if sizes else serving.read_rank(rank)).items():
        if key in outputs and (by := outputs[key].rule.by) and by not in sizes and tensor.size:
            elements = sum(prod(view.shape) for view in _cut(outputs[key], 0, 1, config))
            sizes[by] = max(elements // tensor.size, 1)
    return sizes or {"": 1}
