"""Works out anew the weights that a conversion computes from FP8 or takes from the EMA state."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ..conventions.block_scales import OF_ACTIVATIONS, SCALES, block_size
from ..conventions.config import Config
from ..errors import InputError
from ..formats.manifest_changes import Changes
from ..model.model import EMA, MASTER, WEIGHT
from . import views
from .copies import Copy
from .findings import Findings
from .views import NumpyArray, Slices, View


def averaged(copies: list[Copy], changes: Changes, findings: Findings) -> list[Copy]:
    findings.accept("lossy: the weights are the EMA state")
    averages = {c.tied_to or c.key: c.roles[EMA] for c in copies if EMA in c.roles}

    def changed(copy: Copy) -> Copy:
        average = averages.get(copy.tied_to or copy.key)
        if average is None:
            return copy
        # A cast that is asked for rounds once, from the exact values.
        own = {r: copy.roles[r][0].dtype for r in copy.roles.keys() & {WEIGHT, MASTER}}
        own |= {WEIGHT: average[0].dtype} if changes.dtype else {}
        new = {role: [views.cast(view, dtype) for view in average] for role, dtype in own.items()}
        return replace(copy, roles=copy.roles | new)

    return list(map(changed, copies))


def dequantised(
    weights: Mapping[str, View], config: Config | None, dtype: str | None, findings: Findings
) -> dict[str, View]:
    block = block_size(config)
    if block is None or dtype is None:
        return dict(weights)
    findings.accept(f"lossy: the FP8 weights are multiplied by their scales, and become {dtype}")
    kept = {k: view for k, view in weights.items() if not k.endswith((SCALES, *OF_ACTIVATIONS))}
    return kept | {
        key: views.cast(_times_scales(key, view, weights[key + SCALES], block), dtype)
        for key, view in kept.items()
        if key + SCALES in weights
    }


def _times_scales(key: str, weight: View, scales: View, block: tuple[int, int]) -> View:
    sizes = (*[1] * (len(weight.shape) - 2), *block)
    if scales.shape != tuple(-(-length // size) for length, size in zip(weight.shape, sizes)):
        raise InputError(f"{key} is {weight}, which its scales, {scales}, do not fit")

    def read(box: Slices) -> NumpyArray:
        blocks = [np.arange(own.start, own.stop) // size for own, size in zip(box, sizes)]
        near = scales.read(tuple(slice(int(own[0]), int(own[-1]) + 1) for own in blocks))
        spread = near.astype(np.float32)
        for axis, own in enumerate(blocks):
            spread = spread.take(own - own[0], axis)
        with np.errstate(all="ignore"):
            return weight.read(box).astype(np.float32) * spread

    return View("float32", weight.shape, read)
