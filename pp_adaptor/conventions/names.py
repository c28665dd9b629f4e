"""This module reads and renumbers Paddle's tensor names, by which an optimizer finds its state.

In `linear_3.w_0`, `linear` is the *prefix*, which comes from the layer's class. Each process has a
*counter* for each prefix, and this layer was the one to take the number 3 from it. So a name
depends on what its process has built before, and changes when a layer moves to another stage.
"""

import re
import sys
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from ..model.model import Layer, Model, Parameter

MASTER_SUFFIX = "_fp32_master_0"
"""This follows a parameter's name in the name of its float32 master weight."""
DEEP_COPY = "_deepcopy"
"""A copied parameter has this and a number after its name. That number has a counter too."""
BARE_PARAMETER_PREFIX = "_eager_param_base"
"""This is the prefix of an nn.Parameter. Its counter counts every parameter, whatever its name."""
DIST_SUFFIX = ".dist"
"""Semi-automatic parallelism appends this to a parameter's name when it makes it a DistTensor."""

_DEEP_COPY_MARK = f"{DEEP_COPY}_"
_CACHED_NAMES = 2**16

# This matches `linear_3`, then perhaps `.w_0` or `.b_0`, then `_deepcopy_5` any number of times.
_GENERATED_NAME = re.compile(
    r"(?P<prefix>.+?)_(?P<number>\d{1,9})(\.[wb]_\d+)?(_deepcopy_\d{1,9})*", re.ASCII
)
# This matches names such as `generated_tensor_4`, `eager_tmp_4` and `linear_3.tmp_0`.
_TEMPORARY_NAME = re.compile(r"(generated_tensor|generated_var|\w*tmp)_\d+|.*\.tmp_\d+")
# These are the prefixes of Paddle's own layers that always have a weight.
_WEIGHTED_PREFIX = re.compile(r"linear|embedding|bilinear|create_parameter|conv\dd\w*|\w+_cell")
# These are Paddle's other own prefixes: those of its norms, of PReLU and of copies.
_OTHER_BUILT_IN_PREFIX = re.compile(
    r"(layer|group|spectral|sync_batch)_norm|(batch|instance)_norm(\dd)?|p_re_lu|_deepcopy"
)


class CounterValue(NamedTuple):
    """This is a prefix, and the number that a name has taken from that prefix's counter."""

    prefix: str
    number: int


def is_built_in_prefix(prefix: str) -> bool:
    """Returns whether a prefix is one of Paddle's own, which no author would choose by hand."""
    return bool(_WEIGHTED_PREFIX.fullmatch(prefix) or _OTHER_BUILT_IN_PREFIX.fullmatch(prefix))


def may_be_weightless(prefix: str) -> bool:
    """Returns whether a layer of this prefix can lack weights, and so take a number unseen."""
    return not _WEIGHTED_PREFIX.fullmatch(prefix)


def is_temporary(name: str) -> bool:
    """Returns whether a name means nothing: it is empty, or of the kind that any tensor gets."""
    if "tmp" in name or "generated" in name:  # This spares nearly all names the expression.
        return bool(_TEMPORARY_NAME.fullmatch(name))
    return not name


def is_buffer(parameter: Parameter) -> bool:
    """Returns whether a tensor is a buffer, which has a temporary name and no optimizer state."""
    return bool(parameter.name) and is_temporary(parameter.name) and not parameter.is_trained


def is_semi_automatic(model: Model) -> bool:
    """Returns whether the model is made of DistTensors.

    A DistTensor's global value is that of the unsplit layer. So its ranks hold plain slices of a
    fused weight, where under fleet each rank holds its share of every part.
    """
    return any(parameter.name.endswith(DIST_SUFFIX) for _, parameter in model.parameters())


def has_weight_or_bias_mark(name: str) -> bool:
    """Returns whether a name has the `.w_` or `.b_` that Paddle's layers put in their names.

    A name without it may be generated too, but only a counter that restarts on each stage shows it.
    """
    return ".w_" in name or ".b_" in name


@lru_cache(maxsize=_CACHED_NAMES)
def parse_counters(name: str) -> tuple[CounterValue, ...]:
    """Returns the numbers that a name has taken: its layer's, and then one for each deep copy.

    The result is empty for a name that is temporary, or that was not generated.
    """
    match = _GENERATED_NAME.fullmatch(name)
    original_name, *copy_numbers = name.split(_DEEP_COPY_MARK)
    if match and copy_numbers:
        match = _GENERATED_NAME.fullmatch(original_name)
    if match is None or is_temporary(name):
        return ()
    layer_counter = CounterValue(sys.intern(match["prefix"]), int(match["number"]))
    copy_counters = [CounterValue(DEEP_COPY, int(number)) for number in copy_numbers]
    return (layer_counter, *copy_counters)


def shift_tensor_name(name: str, shifts: Mapping[str, int]) -> str:
    """Returns the name with each of its numbers moved on by the shift for that number's prefix."""
    counters = parse_counters(name)
    if not any(shifts.get(counter.prefix) for counter in counters):
        return name
    (prefix, number), *copy_counters = counters
    original_name, _, _ = name.partition(_DEEP_COPY_MARK)
    # The ending is what follows the number, such as `.w_0`.
    ending = original_name.removeprefix(f"{prefix}_").lstrip("0123456789")
    new_name = f"{prefix}_{number + shifts.get(prefix, 0)}{ending}"
    for counter in copy_counters:
        new_name += f"{_DEEP_COPY_MARK}{counter.number + shifts.get(DEEP_COPY, 0)}"
    return new_name


def renumber_tensor_names(
    old_names: Iterable[str], anchors: Sequence[tuple[str, int]]
) -> list[str]:
    """Returns the names that one process gives once sublayers have been added to it or removed.

    `old_names` are all the names that it gave before. `anchors` describes each tensor that it has
    now, as an old name and an offset: the tensor takes its number that many places after the old
    name's. So a tensor that stays has its own name and 0. Numbers that fall out of use close up.
    """
    old_names = list(old_names)
    if list(anchors) == [(name, 0) for name in old_names]:  # Nothing was added or removed.
        return old_names
    old_numbers: dict[str, list[int]] = defaultdict(list)
    growths: dict[str, list[int]] = defaultdict(list)
    for counter, new_count in sorted(_count_new_numbers(old_names, anchors).items()):
        old_numbers[counter.prefix].append(counter.number)
        growths[counter.prefix].append(new_count - 1)
    # An old number moves by the growth of all the numbers before it.
    shifts = {prefix: list(accumulate(growths[prefix], initial=0)) for prefix in growths}

    new_names = []
    for name, offset in anchors:
        counters = parse_counters(name)
        if not counters:
            new_names.append(name)
            continue
        prefix, number = counters[0]
        position = bisect_left(old_numbers[prefix], number)
        shift = shifts[prefix][position] + offset
        new_names.append(shift_tensor_name(name, {prefix: shift}))
    return new_names


def close_up_tensor_names(old_names: Iterable[str], kept_names: Iterable[str]) -> list[str]:
    """Returns the names that the kept tensors get in a process which builds only those."""
    # Nothing is inserted, so each name has an offset of 0 from itself.
    return renumber_tensor_names(old_names, [(name, 0) for name in kept_names])


def _count_new_numbers(
    old_names: Iterable[str], anchors: Sequence[tuple[str, int]]
) -> dict[CounterValue, int]:
    """Returns how many numbers take the place of each old one. That is 0 for a removed sublayer."""
    new_counts = {}
    for name in old_names:
        counters = parse_counters(name)
        if counters:
            new_counts[counters[0]] = 0
    for name, offset in anchors:
        counters = parse_counters(name)
        if counters:
            counter = counters[0]
            new_counts[counter] = max(new_counts.get(counter, 0), offset + 1)
    return new_counts


def do_counters_span_stages(layers: Iterable[Layer]) -> bool:
    """Returns whether the numbers run on from stage to stage, as where each rank builds all layers.

    That shows when some prefix occurs on several stages, and yet no number does.
    """
    stages_by_counter: dict[CounterValue, set[int]] = defaultdict(set)
    for layer in layers:
        # Shared layers and tied parameters repeat a name on purpose, so they show nothing.
        if layer.shared_name:
            continue
        for parameter in layer.parameters:
            if has_weight_or_bias_mark(parameter.name) and not parameter.tied_to:
                for counter in parse_counters(parameter.name):
                    stages_by_counter[counter].add(layer.stage)

    stages_by_prefix: dict[str, set[int]] = defaultdict(set)
    for counter, stages in stages_by_counter.items():
        if len(stages) > 1:
            return False
        stages_by_prefix[counter.prefix] |= stages
    return any(len(stages) > 1 for stages in stages_by_prefix.values())
