"""The conversion steps for a LoRA: merging it into its model, and converting to and from PEFT.

A LoRA, or *adapter*, has two factors A and B for each weight that it adapts. Their product is the
*update* to that weight of the frozen *base* model. PEFT is Hugging Face's format for adapters. A
*spelling* translates between one library's keys and *plain* keys, which are the same in every
library. A *family* describes an architecture. To *doubt* a thing is to tell the user that it is
only assumed, as the order of q, k and v within a fused weight may be.

`work` holds the model being converted, and the source's and target's jobs. A job's settings are
*facts*: each has a `value`, and `notes.rely_on` tells the user if that value is only assumed.
`work.replicas` compares the copies that several ranks hold of one tensor. `load_build` returns the
model's family as the library that built the model implements it.
"""

from __future__ import annotations

from msgspec.structs import replace

from ..changes import classifiers, peft, transformers_config
from ..changes.adapters import LoraDelta
from ..changes.dequantising import refuse_quantised
from ..changes.editing import drop_parameters
from ..changes.lora_extraction import extract_delta
from ..changes.lora_jobs import drop_frozen_base
from ..changes.lora_merge import merge_adapter
from ..changes.optimizer_state import drop_optimizer_state
from ..conventions.lora import parse_factor_key
from ..errors import InputError
from ..evidence import model_keys
from ..evidence.family import load_build
from ..evidence.fused_orders import doubt_fused_orders
from ..evidence.names import clear_tensor_names
from ..families.base_keys import BaseKeys
from ..families.catalog import TRANSFORMERS, load_job_family
from ..families.family import Family
from ..families.spelling import Spelling, find_plain_keys, find_spelling
from ..model import steps
from ..model.facts import proved
from ..model.job import Job
from ..model.model import Model, make_full_model
from .form_steps import make_import_library_fact
from .tensor_parallel import join_tensor_parallel
from .value_steps import OPTIMIZER_LEFT_OUT
from .work import WHOLE, Checkpoint, Work


def merge_lora(step: steps.MergeLora, work: Work) -> None:
    """Adds the adapter's updates to the base model's weights."""
    work.notes.add_loss("a merged model has no optimizer state, so no job can resume from it")
    base = drop_optimizer_state(work.model)
    if work.source.library.value == TRANSFORMERS:
        refuse_quantised(base)
    if work.adapter is None:
        base, adapter = _separate_base_and_adapter(base, step.alpha, work)
    else:
        adapter = _read_whole_adapter(work.adapter, base, step.alpha, work)
    spelling = _find_spelling(base, work.source)
    replicas = work.replicas
    work.model = merge_adapter(
        base, work.source, spelling, adapter, replicas.are_equal, replicas.reader, work.notes
    )


def _separate_base_and_adapter(
    model: Model, alpha: float | None, work: Work
) -> tuple[Model, LoraDelta]:
    """Takes apart a training save that holds both the LoRA and the weights that it adapts."""
    adapter = extract_delta(
        model, work.source, _find_spelling(model, work.source), alpha, work.notes
    )
    model_without_factors = drop_parameters(model, is_dropped=parse_factor_key)
    # Paddle's generated tensor names (`linear_6.w_0`) differ between a job with a LoRA and one
    # without, so the source's would be wrong for the merged model.
    base = clear_tensor_names(make_full_model(model_without_factors))
    base_keys = {adapter.spelling.make_plain_key(key) for key in base.full_keys()}
    lacks_adapted_weights = base_keys.isdisjoint(adapter.updates)
    # Pipeline keys start with a layer's index, so a failed match by key proves nothing for them.
    if lacks_adapted_weights and not base.has_pipeline_keys:
        raise InputError(
            "the source holds an adapter, but not the weights that it adapts\n"
            "Pass the base model as the source, and the adapter as --merge_lora."
        )
    # Any weight that the job has trained in full is in the base already.
    return base, LoraDelta(
        adapter.updates, trained={}, spelling=adapter.spelling, config=adapter.config
    )


def _read_whole_adapter(
    checkpoint: Checkpoint, base: Model, alpha: float | None, work: Work
) -> LoraDelta:
    """Joins the adapter's own tensor-parallel parts, and returns what it adds to each weight."""
    model, job = checkpoint
    family = load_job_family(model, job)
    # A family that is only guessed is reported here only if there are parts to join by it.
    if job.mp.value > 1 or not model.family.is_assumed:
        doubt_fused_orders(model, family, work.notes)
    # The adapter's tensor-parallel degree matters only to the order within a fused weight.
    if family and family.find_fused_sublayers(model.full_keys()):
        work.notes.rely_on(job.mp)
    model = join_tensor_parallel(model, family, job.mp.value, work.replicas, work.notes)
    spelling = _find_spelling(model, job)
    base_keys = None
    if spelling.is_pytorch:
        base_spelling = _find_spelling(base, work.source)
        plain_keys = find_plain_keys(base, work.source, base_spelling)
        base_keys = BaseKeys(base, plain_keys, base_spelling.is_pytorch)
    adapter = extract_delta(model, job, spelling, alpha, work.notes, base_keys)
    work.notes.assume(adapter.doubt)
    return adapter


def export_to_peft(step: steps.ToPeft, work: Work) -> None:
    """Gives the adapter PEFT's keys and shapes, and leaves out all that PEFT does not hold."""
    model = work.model
    notes = work.notes
    family = load_build(model, work.source)
    if model.has_optimizer:
        notes.add_loss(OPTIMIZER_LEFT_OUT)
    notes.rely_on(model.family)
    # If the family itself is a guess, `rely_on` has just said so, and that covers its fused orders.
    if not model.family.is_assumed:
        doubt_fused_orders(model, family, notes)

    adapter = extract_delta(
        model, work.source, _find_spelling(model, work.source), step.alpha, notes
    )
    notes.assume(adapter.doubt)
    # Each update has two keys, A and B, and `trained` has the weights that were trained in full.
    adapter_key_count = 2 * len(adapter.updates) + len(adapter.trained)
    if len(list(model.full_keys())) > adapter_key_count:
        notes.add_loss("the frozen weights of the base model are left out")
    model = peft.convert_to_peft(model, adapter, family, work.replicas.are_equal, notes)
    # The keys have changed, so the layers are parsed from them again. No tensor is split (WHOLE).
    work.model, work.target = model_keys.decode_changed_keys(
        model, work.target, family=None, mp=WHOLE
    )


def import_from_peft(step: steps.FromPeft, work: Work) -> None:
    """Gives a PEFT adapter the keys and shapes of the step's Paddle library."""
    model = work.model
    paddle_job = work.source.replace_library(make_import_library_fact(step.library, work))
    paddle_job = paddle_job.replace_parallelism(pp=proved(1))
    family = load_job_family(model, paddle_job)
    work.notes.rely_on(model.family)
    spelling = _find_spelling(model, work.source)
    adapter = extract_delta(model, work.source, spelling, step.alpha, work.notes)
    model = peft.convert_from_peft(model, adapter, family, work.replicas.are_equal, work.notes)
    if family:
        model = _import_config(model, family)
        task_type = adapter.config.get("task_type")
        classifier = classifiers.find_adapters_classifier(model, family, task_type, work.notes)
        if classifier and model.config:
            config = classifiers.fit_base_config(classifier, model.config, family)
            model = replace(model, config=config)
    work.model, work.source = model_keys.decode_changed_keys(model, paddle_job, family, WHOLE)


def _import_config(model: Model, family: Family) -> Model:
    """Translates the base model's config from transformers' settings to Paddle's."""
    mapping = family.file.huggingface
    if not model.config or mapping is None:
        return model
    if peft.has_paddles_model_type(model.config, family):  # The config is already Paddle's.
        return model
    return replace(model, config=transformers_config.import_config(model.config, family, mapping))


def drop_base(step: steps.DropFrozenBase, work: Work) -> None:
    """Leaves out the frozen weights that the adapter updates."""
    work.model = drop_frozen_base(work.model, work.notes)


def _find_spelling(model: Model, job: Job) -> Spelling:
    return find_spelling(model, job, load_build(model, job))
