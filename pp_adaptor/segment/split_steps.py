"""The steps that join and split tensors: for tensor parallelism (mp), and for serving.

The model's *family* describes its architecture, and says how each tensor is split. A *fused* weight
holds several weights side by side, in an order that the files do not show. In a *semi-automatic*
job Paddle does the splitting: it cuts even a fused weight into plain slices, and adds a suffix to
the tensor names.

A *build* is a family as one library builds it. `rely_on` and the `doubt_` functions tell the user
of an assumption that the result depends on. A job's settings, such as `mp`, are *facts*: each has a
`.value`, and a `.doubt` if it is a guess to warn of. An *example* is the target job's own model,
from --like or --model. `Work` is the state that the steps share and update: the model, the `source`
and `target` jobs, the user's options (`request`), and `replicas`, which compares tensors' values.
"""

from __future__ import annotations

from msgspec.structs import replace

from ..changes import vocabulary
from ..conventions.names import DIST_SUFFIX, is_semi_automatic
from ..conventions.patterns import make_natural_sort_key, mask_numbers
from ..conventions.stacks import is_stacked
from ..errors import NAME_THE_FAMILY, InputError, list_some
from ..evidence.family import load_build
from ..evidence.fused_orders import doubt_fused_orders, find_fused_orders
from ..evidence.resemblance import refuse_equal_parts, refuse_odd_widths
from ..families.catalog import load_job_family
from ..families.family import Family
from ..families.serving import ServingPlan
from ..families.splits import refuse_partial_heads
from ..model import steps
from ..model.model import Parameter, Value
from ..model.notes import Notes
from ..model.sharding import ShardingV2, Stage3
from . import tensor_parallel
from .using_splits import note_overruled_family, note_unproved_splits, take_splits_from_example
from .work import WHOLE, Work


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
        # `follows_family` means that more than the config's model type shows that the family fits.
        # The target job lacks such evidence, so its fused order is in doubt too.
        model = replace(model, follows_family=False)
    has_doubted_order = doubt_fused_orders(model, family, work.notes)
    # A guessed family is reported, unless the note on its fused order has just named it, or there
    # is an example, whose shapes will check every split.
    needs_family = any(parameter.split is None for _, parameter in model.parameters())
    if needs_family and not has_doubted_order and work.example is None:
        work.notes.rely_on(model.family)
    _note_basis_of_splits(work, family, work.source.mp.value)


def _note_basis_of_splits(work: Work, family: Family | None, degree: int) -> None:
    """Says which of the parameters' own splits are unproved, or are unlike the family's."""
    is_resuming = work.example is not None and work.example.is_resuming
    note_unproved_splits(work.model, work.notes, is_resuming)
    note_overruled_family(work.model, family, degree, work.has_changed_form, work.notes)


def join_parts(step: steps.JoinTensorParallel, work: Work) -> None:
    """Joins the parts of the source's tensor-parallel ranks into whole tensors."""
    work.notes.rely_on(work.source.mp)
    family = work.family
    work.model = tensor_parallel.join_tensor_parallel(
        work.model, family, step.degree, work.replicas, work.notes, is_undone=step.is_undone
    )
    work.part_count = WHOLE
    refuse_partial_heads(work.model, family)
    if work.target.mp.value == 1:
        # No split follows. `split_tensors` would have reset the axes and given this advice.
        work.model = tensor_parallel.forget_split_axes(work.model)
        _advise_on_padding(work)


def split_tensors(step: steps.SplitTensorParallel, work: Work) -> None:
    """Splits the whole tensors into a part for each of the target's tensor-parallel ranks."""
    family = load_job_family(work.model, work.target)
    if family:
        _check_build_can_split(family, step, work)
    if work.example:
        work.model = take_splits_from_example(work.model, work.source, work.example)
    if step.degree != work.source.mp.value:
        _note_basis_of_splits(work, family, step.degree)
    _advise_on_padding(work)
    model = work.model
    if is_semi_automatic(model) and not step.plain_slices:
        # The suffix on the tensor names marks a semi-automatic job. If it stayed, a later
        # conversion of the target would wrongly take the ranks' parts for plain slices.
        model = model.map_parameters(_strip_dist_suffix)
    work.model = tensor_parallel.split_tensor_parallel(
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
    """Refuses mp or expert parallelism (ep) if the build lacks it, and gives its warning on mp."""
    if family.build.cannot_split and work.example is None:
        raise InputError(
            f"{family.library.title}'s {family.name} has no tp: {family.build.cannot_split}\n"
            "Pass --dst_mp 1, or show how your job splits it with --like or --model."
        )
    # `whole_experts` means that the target uses ep. A guessed library is no ground for refusing.
    is_library_known = work.target.is_library_settled
    if step.whole_experts and family.build.splits_experts_always and is_library_known:
        raise InputError(
            f"{family.library.title}'s {family.name} has no ep: it splits every expert over tp\n"
            "Leave out --dst_ep, or name the job's library with --dst_library."
        )
    if family.build.warning_with_mp:
        work.notes.add_notice(f"warning: {family.build.warning_with_mp}")


def _advise_on_padding(work: Work) -> None:
    """Tells the user if the library would pad the vocabulary to another size at the new mp."""
    source_mp = work.source.mp.value
    target_mp = work.target.mp.value
    is_vocab_size_given = work.request.dst_vocab_size or work.request.like
    if source_mp != target_mp and not is_vocab_size_given:
        family = load_job_family(work.model, work.target)
        vocabulary.advise_padding(work.model, family, source_mp, target_mp, work.notes)


def refuse_slots_that_ranks_would_cut(work: Work) -> None:
    """Refuses a slot of its own shape if the target's sharding or expert ranks cut its weight."""
    target = work.target
    plan = target.sharding_plan.value
    cuts_all_weights = target.sharding.value > 1 and isinstance(plan, ShardingV2 | Stage3)
    cuts_stacks = target.ep.value > 1 and target.experts.value != "replicated"
    if not (cuts_all_weights or cuts_stacks):
        return
    for key, parameter in work.model.parameters():
        if cuts_all_weights:
            parameter.refuse_cut(key, f"{plan.kind} sharding cuts the weight into ranges")
        elif is_stacked(key):
            parameter.refuse_cut(key, f"the experts are divided for ep={target.ep.value}")


def doubt_tensor_degree(work: Work) -> None:
    """Tells the user if the target's mp is only a guess, and the model has fused weights.

    The order within a fused weight depends on mp, so loading it at another mp would scramble it.
    A semi-automatic job is exempt, since its plain slices have the same order at any mp.
    """
    if work.target.mp.doubt is None or is_semi_automatic(work.model):
        return
    if find_fused_orders(work.model, load_build(work.model, work.source)):
        work.notes.rely_on(work.target.mp)


def cut_for_serving(step: steps.CutForServing, work: Work) -> None:
    """Plans how the weights are cut for inference. The cuts are made later, rank by rank."""
    model = work.model
    family = load_job_family(model, work.target)
    if family is None or family.file.serving is None:
        raise InputError(f"the family {model.family.value} has no serving rules\n{NAME_THE_FAMILY}")
    tensors = {key: parameter.main_tensor for key, parameter in model.parameters()}
    work.serving_plan = ServingPlan(tensors, model.config or {}, family.file.serving, step.sizes)
    _note_tensors_past_last_layer(work.serving_plan.layers_by_dropped_key, work.notes)


def _note_tensors_past_last_layer(layers_by_key: dict[str, str], notes: Notes) -> None:
    """Reports the tensors that serving leaves out, such as multi-token prediction layers'.

    `layers_by_key` maps each such tensor's key to the prefix of that key which names its layer.
    """
    if not layers_by_key:
        return
    layers = sorted(set(layers_by_key.values()), key=make_natural_sort_key)
    # A pattern is a key without its layer and its numbers. The dict serves as an ordered set.
    key_patterns = dict.fromkeys(
        mask_numbers(key.removeprefix(f"{layer}.")) for key, layer in layers_by_key.items()
    )
    notes.add_loss(
        f"{len(layers_by_key)} tensors past the last layer are left out, "
        f"in {list_some(layers, most=16)}: {list_some(key_patterns, most=64)}"
    )
