"""Works out what the weights of an average must be, with verify's own code.

The source of the comparison is the *last* of the averaged checkpoints, and the others are the
*earlier* ones. The steps after an average only move its values, or cast them. So those steps are
replayed on every checkpoint, each is paired with the target, and the mean is taken at the end.

A `Copy` is one pipeline stage's copy of a parameter, and a `Group` lists the copies of one tensor.
Its *exact weight* is the master weight of its trained copy, or else that copy's weight.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import fsum
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from ..conventions.names import is_semi_automatic
from ..errors import list_some
from ..extract import Extraction
from ..families.catalog import load_job_family
from ..model.dtypes import FLOATS
from ..model.model import MASTER, WEIGHT
from ..model.steps import Average, JoinTensorParallel, find_step
from . import views
from .copies import ON_RANK, Copy, list_copies
from .findings import Findings
from .matching import Group, GroupPair, match_tensors
from .replay import Replay
from .sides import Side
from .sizes import get_rank_view
from .threads import Threads
from .values import ValueCheck
from .views import NumpyArray, Slices, View

Parts = list[View]
"""These are a tensor's views, one for each tensor-parallel rank or one for all."""


class _Form(NamedTuple):
    """A form is what checkpoints of one model may differ in, apart from their pipelines."""

    splitting: tuple[int, bool, bool]
    """This is the mp degree, whether the tensors are whole, and whether they are semi-automatic."""
    build: tuple[str, frozenset[str]]
    """This is the library, and the sublayers that are fused."""


def _describe_form(checkpoint: Extraction) -> _Form:
    model = checkpoint.model
    job = checkpoint.job
    splitting = (job.mp.value, job.files.has_whole_tensors, is_semi_automatic(model))
    family = load_job_family(model, job)
    fusions = family.find_fused_sublayers(model.full_keys()) if family else set()
    return _Form(splitting, build=(job.library.value, frozenset(fusions)))


def require_one_form(checkpoints: Sequence[Extraction], replay: Replay) -> None:
    """Makes the replay undo whatever the checkpoints differ in, so that all end in one form."""
    forms = [_describe_form(checkpoint) for checkpoint in checkpoints]
    if len({form.build for form in forms}) > 1:
        replay.form.require_plain_form()
    elif len({form.splitting for form in forms}) > 1:
        replay.form.require_whole_tensors()
    else:
        return
    # If the conversion did not join the tensors, each mp rank of the target keeps its own replica.
    has_last_form = _describe_form(replay.source.checkpoint) == forms[-1]
    if has_last_form and not find_step(replay.plan, JoinTensorParallel):
        replay.form.keep_replicas()


def expect_means(
    pairs: list[GroupPair],
    step: Average,
    earlier: Sequence[Extraction],
    replay: Replay,
    threads: Threads,
) -> list[GroupPair]:
    """Returns the pairs with the means in place of the last checkpoint's weights."""
    findings = replay.findings
    checkpoints = [*earlier, replay.source.checkpoint]
    names = ", ".join(str(checkpoint.storage) for checkpoint in checkpoints)
    findings.accept(f"lossy: the weights are the average of {names}")
    earlier_weights = [_pair_with_target(one, checkpoints, replay, threads) for one in earlier]
    check = _make_value_check(replay)
    new_pairs = []
    for pair in pairs:
        if pair.source[0].dtype not in FLOATS:  # An integer buffer is the last checkpoint's.
            new_pairs.append(pair)
            continue
        last_parts = _take_exact_weight(pair.source, check, findings)
        terms = []
        for checkpoint, weights in zip(earlier, earlier_weights):
            parts = weights.get(pair.target[0].key)
            if parts and parts[0].shape == last_parts[0].shape:
                terms.append(parts)
            else:
                findings.differ(
                    f"{checkpoint.storage} lacks {pair.target[0].label}, as {last_parts[0]}"
                )
        if len(terms) == len(earlier):
            mean = _average_parts([*terms, last_parts], step)
            copies = [_replace_weights(copy, mean) for copy in pair.source]
            new_pairs.append(GroupPair(copies, pair.target))
    return new_pairs


def _pair_with_target(
    checkpoint: Extraction, checkpoints: Sequence[Extraction], last_replay: Replay, threads: Threads
) -> dict[str, Parts]:
    """Returns an earlier checkpoint's exact weights, by the keys of the target's copies."""
    target = last_replay.target.checkpoint
    # The last checkpoint's replay already reports on the target and the steps, so we discard these.
    unreported = last_replay.findings.make_blank()
    source_side = Side(checkpoint, list_copies(checkpoint, threads))
    target_side = Side(target, list_copies(target, threads))
    replay = Replay(last_replay.plan, source_side, target_side, None, unreported)
    require_one_form(checkpoints, replay)
    replay.run()
    replay.form.finish()

    # The converter paired this checkpoint with the last one in the way that --like pairs tensors.
    matching = match_tensors(source_side, target_side, has_target_job_keys=True)
    if matching.only_in_source:
        labels = list_some(group[0].label for group in matching.only_in_source)
        last_replay.findings.differ(f"{target.storage} lacks {labels} of {checkpoint.storage}")
    check = _make_value_check(replay)
    weights = {}
    for pair in matching.pairs:
        parts = _take_exact_weight(pair.source, check, unreported)
        for copy in pair.target:
            weights[copy.key] = parts
    return weights


def _make_value_check(replay: Replay) -> ValueCheck:
    return ValueCheck(replay.source, replay.target.family, replay.expected, compares_state=False)


def _take_exact_weight(group: Group, check: ValueCheck, findings: Findings) -> Parts:
    roles = check.choose_trained_copy(group, findings).roles
    return roles.get(MASTER) or roles[WEIGHT]


def _average_parts(terms: list[Parts], step: Average) -> Parts:
    means = []
    for rank, last_part in enumerate(terms[-1]):
        mean = _average_views([get_rank_view(parts, rank) for parts in terms], step.weights)
        if step.for_training and last_part.dtype != "float64":
            # The target's weight is the rounding of its float32 master, so we round twice too.
            mean = views.cast(mean, "float32")
        means.append(mean)
    return means


def _average_views(terms: list[View], weights: Sequence[float]) -> View:
    def read(box: Slices) -> NumpyArray:
        with np.errstate(all="ignore"):
            total = weights[0] * terms[0].read(box).astype(np.float64)
            for term, weight in zip(terms[1:], weights[1:]):
                total += weight * term.read(box).astype(np.float64)
            return np.asarray(total / fsum(weights))

    return View("float64", terms[-1].shape, read)


def _replace_weights(copy: Copy, mean: Parts) -> Copy:
    roles = {role: parts for role, parts in copy.roles.items() if not role.startswith(ON_RANK)}
    for role in roles.keys() & {WEIGHT, MASTER}:
        dtype = roles[role][0].dtype
        roles[role] = [replace(views.cast(part, dtype), unrounded=part) for part in mean]
    return replace(copy, roles=roles)
