"""The steps that change the weights' values, and those that add or drop optimizer state.

The *EMA* is the moving average of each weight, which some trainers keep. A *master weight* is the
optimizer's float32 copy of a half-precision weight, and a *slot* is any other tensor that it keeps
for a parameter, such as `moment1_0`. An *example* is the model as the target job holds it. It is
*live* if it comes from the job's own code, and not from a checkpoint.

Each step updates `work`, the state of the conversion. Its `source` and `target` are the two jobs,
and its `request` has the user's options. A job's setting is in `.value`, as in `sharding.value`.
"""

from __future__ import annotations

from msgspec.structs import replace

from ..changes import averages, dequantising, optimizer_state, precision
from ..conventions.config import keep_only_torch_dtype, read_config_dtype
from ..errors import InputError
from ..families.catalog import TRANSFORMERS, load_job_family
from ..model import steps
from ..model.notes import Notes
from .work import Work

OPTIMIZER_LEFT_OUT = "the optimizer state is left out, so training cannot resume exactly"


def choose_copies(step: steps.ChooseCopies, work: Work) -> None:
    """Makes all later steps follow --replicas and --shared_copy where copies of a tensor differ."""
    work.replicas.choice = step.replicas
    work.replicas.shared_copy = step.shared_copy


def take_ema(step: steps.TakeEma, work: Work) -> None:
    """Replaces the weights with their moving averages."""
    work.model = averages.replace_weights_with_ema(work.model, work.notes)


def drop_ema(step: steps.DropEma, work: Work) -> None:
    """Leaves out the moving averages, for which the target has no place."""
    notes = work.notes
    if work.request.from_ema:
        # The averages have become the weights, so a throwaway `Notes` hides the loss warning.
        notes = Notes()
    work.model = averages.drop_ema_state(work.model, notes)


def dequantise(step: steps.Dequantise, work: Work) -> None:
    """Multiplies the FP8 weights by their scales, which gives weights of the step's dtype."""
    work.model = dequantising.dequantise_weights(work.model, step.dtype, work.notes)


def cast_weights(step: steps.Cast, work: Work) -> None:
    """Casts the weights to the step's dtype, and records it in the config."""
    had_config_dtype = read_config_dtype(work.model.config or {}) is not None
    is_for_training = work.model.has_optimizer and work.keeps_optimizer
    family = load_job_family(work.model, work.target)
    is_transformers_model = work.source.library.value == TRANSFORMERS
    if is_transformers_model and family and family.file.edits_as_in_0_2_0:
        family = None
    model = precision.cast_weights(
        work.model, family, step.dtype, step.cast_all, is_for_training, work.notes
    )
    if model.config and is_transformers_model and not had_config_dtype:
        # The cast has added the dtype under Paddle's key, but transformers has its own.
        model = replace(model, config=keep_only_torch_dtype(model.config))
    work.model = model


def widen_routers(step: steps.WidenRouters, work: Work) -> None:
    """Gives weights the types that the target's library trains them in: float32 for MoE routers."""
    family = load_job_family(work.model, work.target)
    if family and work.request.dtype != "float32":
        work.model = precision.narrow_published_weights(work.model, family, work.notes)
    if family:
        work.model = precision.restore_float32_weights(work.model, family, work.notes)


def drop_optimizer(step: steps.DropOptimizer, work: Work) -> None:
    """Leaves out the optimizer state, and refuses a source that has nothing else."""
    # The merging of a LoRA reports this loss in its own words.
    if work.model.has_optimizer and not work.request.merge_lora:
        work.notes.add_loss(OPTIMIZER_LEFT_OUT)
    work.model = optimizer_state.drop_optimizer_state(work.model)
    if not any(layer.parameters for layer in work.model.layers):
        raise InputError(
            "the source has optimizer state but no weights, so the target would be empty\n"
            "Leave out --weights_only, or pass a folder that has the weights too."
        )


def complete_optimizer_state(step: steps.CompleteOptimizerState, work: Work) -> None:
    """Adds master weights and zero slots where the target job would look for them."""
    model = work.model
    omits_masters = model.optimizer is not None and model.optimizer.omits_masters
    # The source's job may have trained on master weights without saving them. They are rebuilt
    # from the weights if the target looks its state up by tensor name, such as `linear_0.w_0`.
    if omits_masters and work.target.files.finds_state_by_name:
        model = optimizer_state.add_master_weights(model, work.notes)

    example = work.example
    is_sharded = work.target.sharding.value > 1
    example_shows_state = example is not None and example.model.has_optimizer
    if example and example.is_live:
        model = optimizer_state.add_slots_for_live_model(
            model, is_sharded, step.trainable, work.notes
        )
    elif is_sharded and not example_shows_state:
        # A sharded job looks for slots even of parameters that no training step has used. With no
        # example to show which have state, the patterns of --trainable and --frozen help to decide.
        was_sharded = work.source.sharding.value > 1
        model = optimizer_state.add_slots_for_sharding(
            model, step.trainable, step.frozen, was_sharded, work.notes
        )
    work.model = model
