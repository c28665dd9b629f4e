"""Gives the layers to the target's stages."""

from __future__ import annotations

from itertools import pairwise

from msgspec.structs import replace

from ..conventions import cuts
from ..conventions.cuts import Cuts
from ..errors import InputError, either
from ..formats.number_lists import parse_numbers
from ..model.checkpoint import Checkpoint
from ..model.notes import Notes
from .target import Target


def restaged(
    checkpoint: Checkpoint, target: Target, method: str | None, notes: Notes, *, may_keep_cuts: bool
) -> Checkpoint:
    pp, vp, old = target.degrees.pp, target.degrees.vp, checkpoint.degrees
    notes.assume(checkpoint.guesses.get("vp"))
    if may_keep_cuts and method is None and (pp, vp) == (old.pp, old.vp):
        return checkpoint
    if pp > 1:
        notes.assume(checkpoint.guesses.get("places"))
    if checkpoint.dualpipe:
        notes.notice("the source is laid out for DualPipeV, and the target for the usual schedules")
    chosen = _cuts(checkpoint, target, method and str(method).strip().lower(), notes)
    layers = (replace(e, stage=cuts.stage_of(chosen, e.index, pp)) for e in checkpoint.layers)
    degrees = replace(old, pp=pp, vp=vp)
    return replace(checkpoint.with_layers(layers), degrees=degrees, cuts=chosen, dualpipe=False)


def _cuts(checkpoint: Checkpoint, target: Target, method: str | None, notes: Notes) -> Cuts:
    pp, vp, entries = target.degrees.pp, target.degrees.vp, checkpoint.cuts[-1]
    if method is None or method.partition(":")[0] == "layer":
        return _by_layer(checkpoint, target, notes, is_default=method is None)
    if method not in ("uniform", "balanced") and not method.strip("[( ")[:1].isdigit():
        raise InputError(
            f"--segment_method {method} is unknown\n"
            "Choose layer, uniform, balanced, or boundaries such as 0,2,7."
        )
    if vp > 1:
        raise InputError(
            f"with vp={vp} Paddle can only cut by layer\n"
            "Pass --dst_vp 1, or leave out --segment_method."
        )
    if method not in ("uniform", "balanced"):
        return _boundaries(method, checkpoint, pp)
    if entries < pp:
        raise InputError(f"{entries} entries cannot fill pp={pp} stages")
    if method == "uniform":
        notes.assume(checkpoint.guesses.get("entries") if pp > 1 else None)
        return cuts.uniform(entries, pp)
    weights = [0] * entries
    for layer in checkpoint.layers:
        weights[layer.index] += sum(parameter.nbytes for parameter in layer.parameters)
    return cuts.balanced(weights, pp)


def _by_layer(checkpoint: Checkpoint, target: Target, notes: Notes, is_default: bool) -> Cuts:
    pp, vp, entries = target.degrees.pp, target.degrees.vp, checkpoint.cuts[-1]
    if pp > 1:
        notes.assume(checkpoint.guesses.get("blocks"))
    if found := cuts.by_layer(checkpoint.blocks, entries, pp * vp):
        return found
    count = len(checkpoint.blocks)
    if is_default and target.layout.is_for_trainer and vp == 1 and entries >= pp:
        notes.assume(checkpoint.guesses.get("entries"))
        notes.notice(
            f"pp={pp} does not divide {count} layers, "
            "so the cut is uniform, as the Pipe models make it"
        )
        return cuts.uniform(entries, pp)
    fitting = [n for n in range(1, count + 1) if count % (n * vp) == 0]
    advice = f"Choose --dst_pp {either(fitting)}" if fitting else "Choose another --dst_vp"
    other = "another --dst_vp" if vp > 1 else "--segment_method uniform if the target job uses it"
    raise InputError(
        f"{count} transformer layers cannot be divided over pp={pp} × vp={vp} stages\n"
        + (f"{advice}, or pass {other}." if fitting or vp == 1 else f"{advice}.")
    )


def _boundaries(text: str, checkpoint: Checkpoint, pp: int) -> Cuts:
    given, entries = parse_numbers(text, "segment_method"), checkpoint.cuts[-1]
    if len(given) not in (pp, pp + 1):
        raise InputError(
            f"--segment_method has {len(given)} boundaries, but pp={pp} needs {pp} or {pp + 1}"
        )
    bounds = (*given, entries) if len(given) == pp else tuple(given)
    if bounds[0] != 0 or any(low >= high for low, high in pairwise(bounds)) or bounds[-1] < entries:
        raise InputError(
            f"--segment_method {text}: the boundaries must start at 0, rise, and cover the "
            f"pipeline's {entries} entries\nIf it has more, such as functions, pass --num_entries."
        )
    return bounds
