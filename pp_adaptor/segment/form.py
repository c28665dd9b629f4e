"""Applies the changes of form, on whole tensors where they need them, and splits for the target."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ..changes import builds, vocabulary
from ..changes.depth import with_layers_counted
from ..changes.fusing import with_fused
from ..changes.rules import Rule, apply_rules
from ..changes.transformers import from_transformers
from ..conventions.experts import is_of_experts
from ..conventions.names import DIST_SUFFIX, is_semi_automatic
from ..conventions.stacks import is_stacked
from ..errors import InputError
from ..evidence import model_keys
from ..evidence.family import builder_of, recognise, roots_by_library, usual_library
from ..evidence.fused_orders import doubt_fused_orders
from ..evidence.resemblance import refuse_equal_parts, refuse_odd_widths
from ..evidence.ties import with_tied_head
from ..families.catalog import TRANSFORMERS, family_of, libraries, load_family
from ..families.family import Family
from ..families.splits import refuse_partial_heads
from ..model.facts import assumed, given
from ..model.job import Job
from ..model.model import Model, Value
from ..model.notes import Notes
from . import tensor_parallel
from .adapter import Lora, with_adapter_merged
from .like import Example
from .replicas import Replicas


@dataclass(frozen=True)
class Form:
    """What is to change about the model itself."""

    rules: Sequence[Rule] = ()
    vocabulary_size: int | None = None
    dtype: str | None = None
    cast_all: bool = False
    trainable: str | None = None
    frozen: str | None = None
    library: str | None = None
    """The library whose build the target is to be, if not the source's."""
    casts_to_fit: bool = False
    """Each weight takes the type that the example has for it."""
    from_ema: bool = False
    merges_lora: bool = False
    lora: Lora | None = None
    """The adapter to merge, unless the source holds it."""
    lora_alpha: float | None = None
    unties_head: bool = False
    """A tied model is to get an output layer of its own, since --config says that it has one."""

    @property
    def changes_structure(self) -> bool:
        return bool(self.rules or self.vocabulary_size)


def job_in_paddle(model: Model, job: Job, library: str | None) -> Job:
    """For a source in PyTorch's form."""
    return replace(
        job, library=given(library) if library else assumed(usual_library(model, trainer=True))
    )


def in_paddles_form(
    model: Model, job: Job, notes: Notes, library: str | None = None, example: Example | None = None
) -> tuple[Model, Job]:
    if job.library.value != TRANSFORMERS:
        return model, job
    job = job_in_paddle(model, job, library)
    family = family_of(model, job)
    model = from_transformers(model, family, _wants_stacks(model, family, example), notes)
    model, job = model_keys.decoded_anew(model, job, family, 1)
    return with_tied_head(model, family, []), job


def _wants_stacks(model: Model, family: Family | None, example: Example | None) -> bool:
    if example:
        return any(map(is_stacked, example.model.full_keys()))
    return family is not None and builds.asks_for_stacks(model, family)


def moves_to_another_library(model: Model, job: Job, form: Form) -> bool:
    return form.library in roots_by_library(model) and form.library != builder_of(model, job)


def _in_other_library(
    model: Model, job: Job, library: str, example: Example | None, notes: Notes
) -> tuple[Model, Job]:
    notes.rely_on(model.family)
    old, new = (load_family(model.family.value, name) for name in (builder_of(model, job), library))
    doubt_fused_orders(model, old, notes)
    model = builds.moved(model, old, new, _wants_stacks(model, new, example))
    model = replace(model, follows_family=True)
    return model, replace(job, library=given(library))


def reshaped(
    model: Model,
    source: Job,
    target: Job,
    form: Form,
    example: Example | None,
    replicas: Replicas,
    notes: Notes,
) -> tuple[Model, Job]:
    """Tensors are made whole only where that is needed, since it takes a family."""
    if example and model.heads is None:
        model = replace(model, heads=example.model.heads)
    old_mp, mp = source.mp.value, target.mp.value
    # Where ep is no factor of the world size, it takes the mp ranks too.
    whole_experts = target.ep.value > 1 and target.saves == "whole tensors"
    is_split_alike = mp == old_mp and not whole_experts and _can_keep_parts(model, source, target)
    for_dist_tensors = _is_for_dist_tensors(model, source, target, form, example)
    if mp > 1 and for_dist_tensors != is_semi_automatic(model):
        is_split_alike = False
    if is_split_alike and not _needs_whole_tensors(model, source, form, example):
        return _changed(model, source, form, example, mp, notes)
    notes.rely_on(source.mp)
    if mp != old_mp:
        _test_family(model, source, example, replicas, notes)
    model = tensor_parallel.gathered(model, family_of(model, source), old_mp, replicas, notes)
    refuse_partial_heads(model, family_of(model, source))
    if form.merges_lora:
        model = with_adapter_merged(model, source, form.lora, form.lora_alpha, replicas, notes)
    was_cut_so = not form.rules and not moves_to_another_library(model, source, form)
    model, source = _changed(model, source, form, example, 1, notes)
    family = family_of(model, target)
    if (
        family
        and family.build.splits_experts_always
        and target.library.basis != "assumed"
        and whole_experts
        and mp > 1
    ):
        raise InputError(
            f"{family.library.title}'s {family.name} has no ep: it splits every expert over tp\n"
            "Leave out --dst_ep, or name the job's library with --dst_library."
        )
    if family and family.build.warning_with_mp and mp > 1:
        notes.notice(f"warning: {family.build.warning_with_mp}")
    if mp != old_mp and not form.vocabulary_size:
        vocabulary.advise_padding(model, family, old_mp, mp, notes)
    # Boxes that show how the source was split outrank the family, as long as they still apply.
    is_cut_by_mp = old_mp > 1 and source.dealing.value.kind != "stage3" and was_cut_so
    if mp > 1 and not for_dist_tensors:
        model = _without_dist_suffixes(model)
    model = tensor_parallel.scattered(
        model,
        family,
        mp,
        notes,
        whole_experts=whole_experts,
        keeps_axes=is_cut_by_mp,
        plain_slices=for_dist_tensors,
    )
    return model, source


def _is_for_dist_tensors(
    model: Model, source: Job, target: Job, form: Form, example: Example | None
) -> bool:
    """Whether the target job is semi-automatic. Such a job loads only flex checkpoints."""
    if example:
        return is_semi_automatic(example.model)
    if target.layout != source.layout or moves_to_another_library(model, source, form):
        return False
    return is_semi_automatic(model)


def _without_dist_suffixes(model: Model) -> Model:
    """Such names would tell the next reader that the ranks hold plain slices."""
    if not is_semi_automatic(model):
        return model
    return model.map(lambda _, p: replace(p, name=p.name.removesuffix(DIST_SUFFIX)))


def _test_family(
    model: Model, source: Job, example: Example | None, replicas: Replicas, notes: Notes
) -> None:
    def are_copies(value: Value) -> bool:
        return replicas.are_equal(value) and not replicas.is_constant(value[0])

    family = family_of(model, source)
    refuse_odd_widths(model, family)
    refuse_equal_parts(model, family, are_copies)
    if example and not example.model.follows_family:
        model = replace(model, follows_family=False)
    # An example's shapes check every split, but not the order within a fused tensor.
    if not doubt_fused_orders(model, family, notes) and example is None:
        notes.rely_on(model.family)


def _can_keep_parts(model: Model, source: Job, target: Job) -> bool:
    if source.mp.doubt:
        return False
    if source.saves == "whole tensors":  # Their boxes may be cut by more than mp.
        return source.dealing.value.kind != "stage3" and not any(
            map(is_of_experts, model.full_keys())
        )
    # Parts that are laid side by side need an axis, which per-rank files do not record.
    is_trainers_lora = model.lora is not None and libraries()[target.library.value].trainer
    return target.saves == "rank by rank" and not is_trainers_lora


def _needs_whole_tensors(model: Model, job: Job, form: Form, example: Example | None) -> bool:
    return (
        any(rule.needs_whole_tensors for rule in form.rules)
        or form.merges_lora
        or _resizes(model, job, form)
        or moves_to_another_library(model, job, form)
        or _fused_otherwise(model, job, example) is not None
    )


def _resizes(model: Model, job: Job, form: Form) -> bool:
    size = form.vocabulary_size
    return size is not None and size != vocabulary.whole_size(model, family_of(model, job))


def _fused_otherwise(model: Model, job: Job, example: Example | None) -> set[str] | None:
    """The sublayers that the example has fused, if those are not the model's."""
    family = family_of(model, job)
    if example is None or family is None:
        return None
    present = family.fused_among(model.full_keys())
    theirs = {part for key in example.model.full_keys() for part in key.split(".")}
    unseen = {whole for whole in present if theirs.isdisjoint(family.fusable[whole].parts)}
    wanted = unseen | (theirs & family.fusable.keys())
    return None if wanted == present else wanted


def _changed(
    model: Model, job: Job, form: Form, example: Example | None, mp: int, notes: Notes
) -> tuple[Model, Job]:
    keys = list(model.full_keys())
    model = apply_rules(model, form.rules, notes)
    if form.rules:
        model = with_layers_counted(model, job, family_of(model, job), notes)
    if model.family.basis != "given" and any(rule.rename for rule in form.rules):
        # The keys may have been renamed into another family's, whatever the config says.
        likest, named = (recognise(model.full_keys(), config) for config in (None, model.config))
        model = replace(model, family=named if likest.value in ("", named.value) else likest)
    if form.library and moves_to_another_library(model, job, form):
        model, job = _in_other_library(model, job, form.library, example, notes)
    family, wanted = family_of(model, job), _fused_otherwise(model, job, example)
    if family and wanted is not None:
        doubt_fused_orders(model, family, notes)
        model = with_fused(model, family, wanted)
        model = replace(model, follows_family=bool(example and example.model.follows_family))
        doubt_fused_orders(model, family, notes)
    if form.vocabulary_size and _resizes(model, job, form):
        notes.rely_on(model.family)
        model = vocabulary.resized(model, family, form.vocabulary_size, notes)
    if model.has_pipeline_keys or keys == list(model.full_keys()):
        return model, job
    return model_keys.decoded_anew(model, job, family, mp)
