"""The steps that join and split tensors: for tensor parallelism, and for serving."""

from __future__ import annotations

from msgspec.structs import replace

from ..changes import vocabulary
from ..conventions.names import DIST_SUFFIX, is_semi_automatic
from ..conventions.patterns import generalised, natural
from ..errors import NAME_THE_FAMILY, InputError, some
from ..evidence.family import build_of
from ..evidence.fused_orders import doubt_fused_orders, find_fused_orders
from ..evidence.resemblance import refuse_equal_parts, refuse_odd_widths
from ..families.catalog import family_of
from ..families.family import Family
from ..families.serving import ServingPlan
from ..families.splits import refuse_partial_heads
from ..model import steps
from ..model.model import Parameter, Value
from ..model.notes import Notes
from . import tensor_parallel
from .work import Work


def check_splits(step: steps.CheckSplits, work: Work) -> None:
    """Refuses a family that the tensors contradict, and notes what they cannot confirm of it."""

    def are_copies(parts: Value) -> bool:
        # Constant parts, such as untrained biases, are equal whether or not they were split.
        return work.replicas.are_equal(parts) and not work.replicas.is_constant(parts[0])

    model = work.model
    family = work.family
    refuse_odd_widths(model, family)
    refuse_equal_parts(model, family, are_copies)
    if work.example and not work.example.model.follows_family:
        model = replace(model, follows_family=False)
    has_doubted_order = doubt_fused_orders(model, family, work.notes)
    # An example's shapes check every split, so with one only a fused order is left open.
    if not has_doubted_order and work.example is None:
        work.notes.rely_on(model.family)


def join_parts(step: steps.JoinTensorParallel, work: Work) -> None:
    work.notes.rely_on(work.source.mp)
    family = work.family
    work.model = tensor_parallel.gathered(
        work.model, family, step.degree, work.replicas, work.notes
    )
    work.part_count = 1
    refuse_partial_heads(work.model, family)
    if work.target.mp.value == 1:  # No split follows, which would have done these two things.
        work.model = work.model.map_parameters(_forget_split_axis)
        _advise_on_padding(work)


def _forget_split_axis(key: str, parameter: Parameter) -> Parameter:
    if parameter.axis is None:
        return parameter
    return replace(parameter, axis=None)


def split_tensors(step: steps.SplitTensorParallel, work: Work) -> None:
    family = family_of(work.model, work.target)
    if family:
        _check_build_can_split(family, step, work)
    _advise_on_padding(work)
    model = work.model
    if is_semi_automatic(model) and not step.plain_slices:
        # Such names would tell the next reader that the ranks hold plain slices.
        model = model.map_parameters(_strip_dist_suffix)
    work.model = tensor_parallel.scattered(
        model,
        family,
        step.degree,
        work.notes,
        whole_experts=step.whole_experts,
        keeps_axes=step.keeps_axes,
        plain_slices=step.plain_slices,
    )
    work.part_count = step.degree


def _strip_dist_suffix(key: str, parameter: Parameter) -> Parameter:
    return replace(parameter, name=parameter.name.removesuffix(DIST_SUFFIX))


def _check_build_can_split(family: Family, step: steps.SplitTensorParallel, work: Work) -> None:
    is_library_known = work.target.is_library_settled
    if step.whole_experts and family.build.splits_experts_always and is_library_known:
        raise InputError(
            f"{family.library.title}'s {family.name} has no ep: it splits every expert over tp\n"
            "Leave out --dst_ep, or name the job's library with --dst_library."
        )
    if family.build.warning_with_mp:
        work.notes.add_notice(f"warning: {family.build.warning_with_mp}")


def _advise_on_padding(work: Work) -> None:
    """Some libraries pad the vocabulary by the tensor degree, so a new degree may change it."""
    source_mp = work.source.mp.value
    target_mp = work.target.mp.value
    is_size_settled = work.request.dst_vocab_size or work.request.like
    if source_mp != target_mp and not is_size_settled:
        family = family_of(work.model, work.target)
        vocabulary.advise_padding(work.model, family, source_mp, target_mp, work.notes)


def doubt_tensor_degree(work: Work) -> None:
    """Notes an assumed mp where it matters: a loader scrambles a fused weight at a wrong one."""
    if work.target.mp.doubt is None or is_semi_automatic(work.model):
        return
    if find_fused_orders(work.model, build_of(work.model, work.source)):
        work.notes.rely_on(work.target.mp)


def cut_for_serving(step: steps.CutForServing, work: Work) -> None:
    """Works out each output once. The layout then asks for one rank's tensors at a time."""
    model = work.model
    family = family_of(model, work.target)
    if family is None or family.file.serving is None:
        raise InputError(f"the family {model.family.value} has no serving rules\n{NAME_THE_FAMILY}")
    tensors = {key: parameter.main_tensor for key, parameter in model.parameters()}
    work.serving_plan = ServingPlan(tensors, model.config or {}, family.file.serving, step.sizes)
    _note_tensors_past_last_layer(work.serving_plan.left_out, work.notes)


def _note_tensors_past_last_layer(layers_by_key: dict[str, str], notes: Notes) -> None:
    if not layers_by_key:
        return
    layers = sorted(set(layers_by_key.values()), key=natural)
    kinds = dict.fromkeys(
        generalised(key.removeprefix(f"{layer}.")) for key, layer in layers_by_key.items()
    )
    notes.add_loss(
        f"{len(layers_by_key)} tensors past the last layer are left out, "
        f"in {some(layers, 16)}: {some(kinds, 64)}"
    )
