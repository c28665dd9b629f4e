"""What can be told of a flex checkpoint's degrees, which it does not record."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations, pairwise

from ...errors import InputError
from ...model.checkpoint import Parameter
from ...model.notes import Guess
from ...options import Hints, ShardingKind
from ...rules import model_keys
from ...rules.names import counters
from ...rules.patterns import expert_of, is_number
from ...rules.pipeline_keys import LOSS, SHARED, is_pipeline_key
from .gather import Gathered


def cut_counts(gathered: Gathered) -> tuple[int, ...]:
    """Into how many ranges each axis is cut."""
    return tuple(len(set(starts)) for starts in zip(*(shard.corner for shard in gathered.shards)))


def split_axis(gathered: Gathered, mp: int) -> int | None:
    counts = cut_counts(gathered)
    even = [a for a, n in enumerate(counts) if n == mp > 1 and gathered.tensor.shape[a] % mp == 0]
    return even[-1] if even else None


def sharding_kind(tensors: Sequence[Gathered], weights: Sequence[Gathered]) -> ShardingKind:
    if any(shard.flat_range for gathered in tensors for shard in gathered.shards):
        return "v2"
    # Tensor parallelism leaves some tensors whole. Stage 3 cuts every one.
    long = [gathered for gathered in weights if gathered.tensor.shape[:1] > (1,)]
    has_cut_vector = any(len(gathered.tensor.shape) == 1 for gathered in long)
    by_rows = all(cut_counts(gathered)[0] > 1 for gathered in long)
    return "stage3" if by_rows and (has_cut_vector or len(long) > 1) else "v1"


def tensor_degree(
    tensors: Iterable[Gathered], kind: ShardingKind, told: int | None
) -> tuple[int, Guess | None]:
    """The number of equal column ranges, or failing those of row ranges."""
    columns: Counter[int] = Counter()
    rows: Counter[int] = Counter()
    for gathered in tensors:
        for axis, count in enumerate(cut_counts(gathered)):
            if count > 1 and len({shard.extent[axis] for shard in gathered.shards}) == 1:
                (columns if axis else rows)[count] += 1
    seen = columns or (Counter() if kind == "stage3" else rows)
    if told is not None and told not in (seen or [1]):
        raise InputError(f"--src_mp is {told}, but the boxes show mp={min(seen, default=1)}")
    if told is None and len(columns) > 1:
        text = f"tensors are cut into {sorted(columns)} column ranges, so mp is unclear"
        return columns.most_common(1)[0][0], Guess(text, "--src_mp", True)
    return told or (seen.most_common(1)[0][0] if seen else 1), None


def stages_of(
    parameters: Sequence[Parameter], ranks: Mapping[str, frozenset[int]], hints: Hints
) -> list[list[Parameter]]:
    """The stages, as far as they bear on keys and on tensor names."""
    if not all(is_pipeline_key(p.key) for p in parameters):
        return _by_restarting_names(_model_groups(parameters))
    groups: dict[str, list[Parameter]] = defaultdict(list)
    for parameter in parameters:
        groups[parameter.key.partition(".")[0]].append(parameter)
    shared, loss = groups.pop(SHARED, []), groups.pop(LOSS, [])
    chunks = [groups[first] for first in sorted(groups, key=int)]
    pp = _interleaved_degree(chunks, shared, ranks, hints)
    if pp:
        stages = [[p for chunk in chunks[stage::pp] for p in chunk] for stage in range(pp)]
    else:
        stages = _by_restarting_names(chunks)
    for stage in {0, len(stages) - 1}:
        stages[stage] = [*loss, *shared, *stages[stage]]
    return stages


def _model_groups(parameters: Sequence[Parameter]) -> list[list[Parameter]]:
    """What comes before the blocks with the first, each block, and the rest with the last."""
    stem = model_keys.block_stem(p.key for p in parameters)
    blocks: dict[int, list[Parameter]] = defaultdict(list)
    before: list[Parameter] = []
    after: list[Parameter] = []
    for parameter in parameters:
        number = parameter.key.removeprefix(stem or "").partition(".")[0]
        if stem is not None and parameter.key.startswith(stem) and is_number(number):
            blocks[int(number)].append(parameter)
        else:
            (after if blocks else before).append(parameter)
    groups = [blocks[number] for number in sorted(blocks)] or [[]]
    groups[0][:0] = before
    groups[-1] += after
    return groups


def _by_restarting_names(groups: list[list[Parameter]]) -> list[list[Parameter]]:
    stages: list[list[Parameter]] = [[]]
    taken: set[tuple[str, int]] = set()
    for group in groups:
        own = {c for p in group if not expert_of(p.key) for c in counters(p.name)[:1]}
        if own & taken:
            stages.append([])
            taken.clear()
        taken |= own
        stages[-1] += group
    return stages


def _interleaved_degree(
    chunks: list[list[Parameter]],
    shared: list[Parameter],
    ranks: Mapping[str, frozenset[int]],
    hints: Hints,
) -> int | None:
    """pp, if the keys are those of chunks that take turns over the ranks."""
    if hints.src_vp is not None:
        return len(chunks) // hints.src_vp if hints.src_vp > 1 else None
    names = {p.key.split(".")[1] for p in shared}
    parts = [[p.key.split(".") for p in chunk] for chunk in chunks]
    if not all(len(p) > 2 and (is_number(p[1]) or p[1] in names) for c in parts for p in c):
        return None
    spans = [(int(c[0][0]), max(int(p[1]) if is_number(p[1]) else 0 for p in c)) for c in parts]
    if any(start + last >= following for (start, last), (following, _) in pairwise(spans)):
        return None
    held = [frozenset[int]().union(*(ranks[p.key] for p in chunk)) for chunk in chunks]
    for pp in range(len(chunks) // 2, 1, -1) if any(last for _, last in spans) else ():
        stages = [frozenset[int]().union(*held[stage::pp]) for stage in range(pp)]
        if len(chunks) % pp == 0 and all(a.isdisjoint(b) for a, b in combinations(stages, 2)):
            return pp
    return None
