"""Where the target job cuts its pipeline."""

from __future__ import annotations

from itertools import pairwise

from ..conventions import cuts
from ..errors import InputError, either
from ..families.catalog import libraries
from ..formats.number_lists import parse_numbers
from ..model.facts import Fact, assumed, given
from ..model.job import Cuts, Job
from ..model.model import Model
from ..model.notes import Notes


def target_cuts(
    model: Model, source: Job, target: Job, method: str | None, notes: Notes
) -> Fact[Cuts]:
    pp, vp = target.pp.value, target.vp.value
    method = method and str(method).strip().lower()
    if pp > 1:
        notes.rely_on(source.shared_uses)
    if method is None:
        return assumed(_by_layer(source, target, notes, is_default=True))
    if method.partition(":")[0] == "layer":
        return given(_by_layer(source, target, notes, is_default=False))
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
    entries = source.entries.value
    if method not in ("uniform", "balanced"):
        return given(_boundaries(method, entries, pp))
    if entries < pp:
        raise InputError(f"{entries} entries cannot fill pp={pp} stages")
    if method == "uniform":
        return given(cuts.uniform(notes.rely_on(source.entries) if pp > 1 else entries, pp))
    weights = [0] * entries
    for layer in model.layers:
        weights[layer.index] += sum(parameter.nbytes for parameter in layer.parameters)
    return given(cuts.balanced(weights, pp))


def _by_layer(source: Job, target: Job, notes: Notes, is_default: bool) -> Cuts:
    pp, vp, entries = target.pp.value, target.vp.value, source.entries.value
    blocks = notes.rely_on(source.blocks) if pp > 1 else source.blocks.value
    if found := cuts.by_layer(blocks, entries, pp * vp):
        return found
    count = len(blocks)
    is_trainers = target.library.basis == "recorded" and libraries()[target.library.value].trainer
    if is_default and is_trainers and vp == 1 and entries >= pp:
        notes.notice(
            f"pp={pp} does not divide {count} layers, "
            "so the cut is uniform, as the Pipe models make it"
        )
        return cuts.uniform(notes.rely_on(source.entries), pp)
    fitting = [n for n in range(1, count + 1) if count % (n * vp) == 0]
    advice = f"Choose --dst_pp {either(fitting)}" if fitting else "Choose another --dst_vp"
    other = "another --dst_vp" if vp > 1 else "--segment_method uniform if the target job uses it"
    raise InputError(
        f"{count} transformer layers cannot be divided over pp={pp} × vp={vp} stages\n"
        + (f"{advice}, or pass {other}." if fitting or vp == 1 else f"{advice}.")
    )


def _boundaries(text: str, entries: int, pp: int) -> Cuts:
    told = parse_numbers(text, "segment_method")
    if len(told) not in (pp, pp + 1):
        raise InputError(
            f"--segment_method has {len(told)} boundaries, but pp={pp} needs {pp} or {pp + 1}"
        )
    bounds = (*told, entries) if len(told) == pp else tuple(told)
    if bounds[0] != 0 or any(low >= high for low, high in pairwise(bounds)) or bounds[-1] < entries:
        raise InputError(
            f"--segment_method {text}: the boundaries must start at 0, rise, and cover the "
            f"pipeline's {entries} entries\nIf it has more, such as functions, pass --num_entries."
        )
    return bounds
