"""Compares per-rank inference weights with the model that they were cut from."""

from __future__ import annotations

from collections.abc import Mapping

from ..errors import InputError, some
from ..families.serving import SIZE_NAMES
from ..layouts import serving
from ..layouts.side_files import CONFIG
from ..layouts.source import Source
from ..model.tensor import Tensor
from ..model.values import Reader, same_bits
from .findings import Findings

MOST_RANKS = 1 << 20


def compare_ranks(model: serving.Model, ranks: serving.Ranks, findings: Findings) -> None:
    first = next(iter(ranks.values()))
    manifest = serving.manifest_of(first)
    dtype = manifest.changes.dtype if manifest else None
    sizes = _sizes(model, first)
    plan = model.plan(sizes)
    if plan.left_out:
        findings.accept(f"left out of every rank: {some(plan.left_out)}")
    if dtype:
        findings.accept(f"lossy: weights are cast to {dtype}")
    check_complete(ranks, max(sizes.values()), findings)
    with Reader() as reader:
        for rank, source in ranks.items():
            _compare_tensors(serving.cast(plan.on_rank(rank), dtype), source, reader, findings)
            _compare_side_files(model, source, reader, findings)


def _compare_tensors(
    expected: Mapping[str, Tensor], source: Source, reader: Reader, findings: Findings
) -> None:
    try:
        found = serving.read_rank(source)
    except InputError as error:
        for problem in error.problems:
            findings.differ(problem.partition("\n")[0])
        return
    if extra := [key for key in found if key not in expected]:
        findings.differ(f"{source}: it should not have {some(extra)}")
    if missing := [key for key in expected if key not in found]:
        findings.differ(f"{source}: it lacks {some(missing)}")
    for key in (key for key in expected if key in found):
        findings.tensors += 1
        findings.bytes += found[key].nbytes
        if not same_bits(reader, expected[key], found[key]):
            findings.differ(f"{source}: {key} differs")


def _compare_side_files(
    model: serving.Model, source: Source, reader: Reader, findings: Findings
) -> None:
    found = source.side_files()
    for name in filter(serving.is_copied, model.side_files):
        if name not in found:
            findings.differ(f"{source}: it lacks {name}")
        # A cast rewrites the config, and so does the model's own script.
        elif name != CONFIG and not same_bits(reader, model.side_files[name], found[name]):
            findings.differ(f"{source}: {name} differs")


def check_complete(ranks: serving.Ranks, world: int, findings: Findings) -> None:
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


def _sizes(model: serving.Model, rank: Source) -> dict[str, int]:
    """How many ways each group was cut: as the manifest says, or else as the shapes show."""
    recorded = serving.recorded_sizes(rank)
    sizes = {name: recorded.get(f"{name}_tp_size", 0) for name in SIZE_NAMES}
    if min(sizes.values()) > 0:
        return sizes
    sizes = dict.fromkeys(SIZE_NAMES, 1)
    whole, found = model.plan(sizes.copy()), serving.read_rank(rank)
    for key, tensor in whole.on_rank(0).items():
        if (name := whole.size_name_of(key)) and key in found and found[key].size:
            sizes[name] = max(tensor.size // found[key].size, 1)
    return sizes
