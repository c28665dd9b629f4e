"""Compares per-rank inference weights with the model that they were cut from."""

from __future__ import annotations

from collections.abc import Mapping

from ..errors import some
from ..formats.manifest import MANIFEST, read_manifest
from ..layouts import serving
from ..layouts.source import Source
from ..model.tensor import Tensor
from ..model.values import Reader, same_bits
from ..rules.serving import SIZE_NAMES
from .findings import Findings


def compare_ranks(model: serving.Model, ranks: Mapping[int, Source], findings: Findings) -> None:
    first = next(iter(ranks.values()))
    manifest = first.look(MANIFEST, read_manifest)
    sizes = _sizes(model, serving.read_rank(first))
    dtype = manifest.changes.dtype if manifest else None
    plan = model.plan(sizes)
    if plan.left_out:
        findings.accept(f"left out of every rank: {some(plan.left_out)}")
    if dtype:
        findings.accept(f"lossy: weights are cast to {dtype}")
    check_complete(ranks, max(sizes.values()), findings)
    with Reader() as reader:
        for rank, source in ranks.items():
            expected, found = serving.cast(plan.on_rank(rank), dtype), serving.read_rank(source)
            if odd := sorted(expected.keys() ^ found.keys()):
                findings.differ(f"{source}: it lacks or should not have {some(odd)}")
            for key in filter(found.__contains__, expected):
                findings.tensors += 1
                findings.bytes += found[key].nbytes
                if not same_bits(reader, expected[key], found[key]):
                    findings.differ(f"{source}: {key} differs")


def check_complete(ranks: Mapping[int, Source], world: int, findings: Findings) -> None:
    """A node's own disk holds just that node's ranks. Part of a node is a fault."""
    manifests = [m for source in ranks.values() if (m := source.look(MANIFEST, read_manifest))]
    run = max((manifest.degrees.get("ranks_per_node", 1) for manifest in manifests), default=1)
    world = max([world, *(manifest.degrees.get("world_size", 0) for manifest in manifests)])
    missing = [rank for rank in range(min(world, 1 << 20)) if rank not in ranks]
    nodes = {rank // run for rank in ranks}
    if lost := [rank for rank in missing if rank // run in nodes and len(ranks) > 1]:
        findings.differ(f"{some(map(serving.folder_name, lost))} should be here too")
    elif missing:
        findings.accept(f"not here, so not checked: {some(map(serving.folder_name, missing))}")


def _sizes(model: serving.Model, found: Mapping[str, Tensor]) -> dict[str, int]:
    """How many ways each group was cut, as the shapes show."""
    whole = model.plan(dict.fromkeys(SIZE_NAMES, 1))
    sizes: dict[str, int] = {}
    for key, tensor in whole.on_rank(0).items():
        if (group := whole.group_of(key)) and key in found and found[key].size:
            sizes.setdefault(group, max(tensor.size // found[key].size, 1))
    return dict.fromkeys(SIZE_NAMES, 1) | sizes
