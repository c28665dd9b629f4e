"""The steps that take a LoRA: merging it into its model, and moving it to and from PEFT."""

from __future__ import annotations

from typing import NamedTuple

from msgspec.structs import replace

from ..changes import peft, transformers_config
from ..changes.adapters import Adapter, adapter_in
from ..changes.editing import drop
from ..changes.lora_merge import merged
from ..conventions.lora import factor_of
from ..errors import InputError
from ..evidence import model_keys
from ..evidence.family import build_of
from ..evidence.fused_orders import doubt_fused_orders
from ..evidence.names import unnamed
from ..families.catalog import family_of
from ..families.spelling import Spelling, spelling_of
from ..model.facts import proved
from ..model.job import Job
from ..model.model import Model
from ..model.notes import Notes
from .replicas import Replicas
from .tensor_parallel import gathered


class Lora(NamedTuple):
    """The checkpoint that holds an adapter."""

    model: Model
    job: Job


def _spelling(model: Model, job: Job) -> Spelling:
    return spelling_of(model, job, build_of(model, job))


def whole_adapter(lora: Lora, alpha: float | None, replicas: Replicas, notes: Notes) -> Adapter:
    model, job = lora
    family = family_of(model, job)
    if job.mp.value > 1 or model.family.basis != "assumed":
        doubt_fused_orders(model, family, notes)
    if family and family.fused_among(model.full_keys()):  # Nothing else depends on its tp.
        notes.rely_on(job.mp)
    model = gathered(model, family, job.mp.value, replicas, notes)
    adapter = adapter_in(model, job, _spelling(model, job), alpha, notes)
    notes.assume(adapter.doubt)
    return adapter


def with_adapter_merged(
    model: Model, job: Job, lora: Lora | None, alpha: float | None, replicas: Replicas, notes: Notes
) -> Model:
    """`model` has whole tensors. Without `lora`, it holds the adapter itself."""
    if lora is None:
        adapter = adapter_in(model, job, _spelling(model, job), alpha, notes)
        model = unnamed(replace(drop(model, factor_of), lora=None))
        if adapter.updates.keys().isdisjoint(map(adapter.spelling.plain, model.full_keys())):
            _refuse_bare_adapter(model)
        adapter = Adapter(adapter.updates, {}, adapter.spelling, adapter.config)
    else:
        adapter = whole_adapter(lora, alpha, replicas, notes)
    return merged(model, job, _spelling(model, job), adapter, replicas.are_equal, notes)


def _refuse_bare_adapter(model: Model) -> None:
    if not model.has_pipeline_keys:
        raise InputError(
            "the source holds an adapter, but not the weights that it adapts\n"
            "Pass the base model as the source, and the adapter as --merge_lora."
        )


def as_peft(model: Model, job: Job, alpha: float | None, replicas: Replicas, notes: Notes) -> Model:
    """`model` has whole tensors."""
    notes.rely_on(model.family)
    if model.family.basis != "assumed":
        doubt_fused_orders(model, build_of(model, job), notes)
    adapter = adapter_in(model, job, _spelling(model, job), alpha, notes)
    notes.assume(adapter.doubt)
    if len(list(model.full_keys())) > 2 * len(adapter.updates) + len(adapter.trained):
        notes.loss("the frozen weights of the base model are left out")
    return peft.to_peft(model, adapter, build_of(model, job), replicas.are_equal, notes)


def from_peft(
    lora: Lora, built: Job, alpha: float | None, replicas: Replicas, notes: Notes
) -> tuple[Model, Job]:
    """`built` is the adapter's job, with the library that is to load it."""
    model, family = lora.model, family_of(lora.model, built)
    notes.rely_on(model.family)
    adapter = adapter_in(model, lora.job, _spelling(*lora), alpha, notes)
    model = peft.from_peft(model, adapter, family, replicas.are_equal, notes)
    spec = family.file.huggingface if family else None
    # A config with Paddle's own name for the model type has Paddle's keys already.
    if model.config and family and spec and not peft.has_paddles_model_type(model.config, family):
        model = replace(model, config=transformers_config.imported(model.config, family, spec))
    return model_keys.decoded_anew(model, replace(built, pp=proved(1), holds="a model"), family, 1)
