"""The form of Paddle's tensor names: linear_3.w_0, and a counter for each prefix."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate

from ..model.model import Layer, Model, Parameter

Counter = tuple[str, int]
"""A prefix, and the number that a name has taken from its counter."""

MASTER_SUFFIX = "_fp32_master_0"
DEEP_COPY = "_deepcopy"
BARE = "_eager_param_base"
"""The prefix of an nn.Parameter. Its counter counts every parameter, whatever its name."""
DIST_SUFFIX = ".dist"
"""Semi-automatic parallelism appends this to a parameter's name when it makes it a DistTensor."""

_GENERATED = re.compile(r"(.+?)_(\d{1,9})(\.[wb]_\d+)?((?:_deepcopy_\d{1,9})*)", re.ASCII)
_TEMPORARY = re.compile(r"(generated_tensor|generated_var|\w*tmp)_\d+|.*\.tmp_\d+")
_ALWAYS_WEIGHTED = re.compile(r"linear|embedding|bilinear|create_parameter|conv\dd\w*|\w+_cell")
_OTHER_STOCK = re.compile(
    r"(layer|group|spectral|sync_batch)_norm|(batch|instance)_norm(\dd)?|p_re_lu|_deepcopy"
)


def is_stock(prefix: str) -> bool:
    """Whether it is that of one of Paddle's own layers, so that no author will have chosen it."""
    return bool(_ALWAYS_WEIGHTED.fullmatch(prefix) or _OTHER_STOCK.fullmatch(prefix))


def may_be_weightless(prefix: str) -> bool:
    """Such a layer takes a number that no tensor shows."""
    return not _ALWAYS_WEIGHTED.fullmatch(prefix)


@lru_cache(maxsize=1 << 16)
def is_temporary(name: str) -> bool:
    """Whether a name is of the kind that any tensor gets, and so means nothing."""
    return not name or bool(_TEMPORARY.fullmatch(name))


def is_buffer(parameter: Parameter) -> bool:
    return bool(parameter.name) and is_temporary(parameter.name) and not parameter.is_trained


def is_semi_automatic(model: Model) -> bool:
    """Whether the model is made of DistTensors.

    A DistTensor's global value is that of the unsplit layer. So its ranks hold plain slices of a
    fused weight, where under fleet each rank holds its share of every part.
    """
    return any(parameter.name.endswith(DIST_SUFFIX) for _, parameter in model.parameters())


def has_usual_form(name: str) -> bool:
    """A name without .w_0 may be generated too, but only a restarting counter shows that."""
    return ".w_" in name or ".b_" in name


@lru_cache(maxsize=1 << 16)
def counters(name: str) -> tuple[Counter, ...]:
    """Empty for a name that was not generated."""
    stem, *copies = name.split(DEEP_COPY + "_")
    found = _GENERATED.fullmatch(stem)
    if not found or is_temporary(name) or not _GENERATED.fullmatch(name):
        return ()
    return (found[1], int(found[2])), *((DEEP_COPY, int(number)) for number in copies)


def shifted(name: str, shifts: Mapping[str, int]) -> str:
    """The name with each counter's number moved on by its prefix's shift."""
    own = counters(name)
    if not any(shifts.get(prefix) for prefix, _ in own):
        return name
    (prefix, number), *copies = own
    kind = name.split(DEEP_COPY + "_")[0].removeprefix(f"{prefix}_").lstrip("0123456789")
    tail = "".join(f"{DEEP_COPY}_{n + shifts.get(DEEP_COPY, 0)}" for _, n in copies)
    return f"{prefix}_{number + shifts.get(prefix, 0)}{kind}{tail}"


def after_insertions_and_removals(
    before: Iterable[str], after: Sequence[tuple[str, int]]
) -> list[str]:
    """The names that one process gives once sublayers have been added to it or taken away.

    `before` holds all of its names. Each of `after` is one of those, and how many numbers
    after that name's own the tensor's is taken. Numbers that nothing uses any more close up.
    """
    widths = {own[0]: 0 for name in before if (own := counters(name))}
    for name, extra in after:
        if own := counters(name):
            widths[own[0]] = max(widths.get(own[0], 0), extra + 1)
    numbers: dict[str, list[int]] = defaultdict(list)
    for prefix, number in sorted(widths):
        numbers[prefix].append(number)
    growth = {
        prefix: [0, *accumulate(widths[prefix, number] - 1 for number in used)]
        for prefix, used in numbers.items()
    }

    def renamed(name: str, extra: int) -> str:
        for prefix, number in counters(name)[:1]:
            earlier = bisect_left(numbers[prefix], number)
            return shifted(name, {prefix: growth[prefix][earlier] + extra})
        return name

    return [renamed(name, extra) for name, extra in after]


def run_on_through_stages(layers: Iterable[Layer]) -> bool:
    """Whether one count serves all stages, as where every rank builds every layer."""
    stages: dict[Counter, set[int]] = defaultdict(set)
    for layer in (layer for layer in layers if not layer.shared_name):
        for parameter in layer.parameters:
            if has_usual_form(parameter.name) and not parameter.tied_to:
                for counter in counters(parameter.name):
                    stages[counter].add(layer.stage)
    users: dict[str, set[int]] = defaultdict(set)
    for (prefix, _), found in stages.items():
        users[prefix] |= found
    is_shown = any(len(found) > 1 for found in users.values())
    return is_shown and all(len(found) == 1 for found in stages.values())
