"""Chooses which tensors of a LoRA job's model a source must fill, and which the job keeps.

An *example* is the model as the target job holds it. One that comes from the job's own code is
*live*, and shows what the job trains. A LoRA's *factors* are its `lora_A` and `lora_B`, and its
*base* is the frozen model that it adapts. A source may hold the factors, the base, or both.
"""

from __future__ import annotations

from collections.abc import Callable

from ..changes.adapters import has_base_weights, has_lora
from ..conventions.lora import parse_factor_key
from ..errors import InputError
from ..model.model import Adapter, Model, Parameter, get_lora_settings
from ..model.notes import Notes
from .example import Example

_SETTINGS_THAT_CHANGE_THE_BASE = ("pissa", "loraga")


def select_tensors_to_fill(
    example: Example, source: Model, keeps_optimizer: bool, notes: Notes
) -> Example:
    """Returns the example without the tensors that the job does not expect from this source."""
    if not example.is_live:
        return example
    if _is_adapter_alone(source):
        _refuse_changed_base(source)
        return example._replace(model=leave_out_frozen_base(example.model, source))
    if has_lora(source) or not has_lora(example.model):
        return example
    if keeps_optimizer or not example.is_resuming:
        remedy = "Convert the base model without --model, and have the job start its LoRA on that."
        if example.is_resuming:
            remedy = "To load it as the LoRA's base, pass None for the optimizer."
        raise InputError(f"{example.title} has a LoRA, but the source has none\n{remedy}")
    notes.add_notice(
        "warning: the checkpoint has no LoRA, so it is loaded as the base, and the job's LoRA "
        "stays as it is"
    )
    base = _keep_parameters(example.model, lambda key, _: parse_factor_key(key) is None)
    return example._replace(model=base)


def leave_out_frozen_base(job_model: Model, saved: Model) -> Model:
    """Returns a live model without its frozen base, if the save is of a LoRA without its base."""
    if not _is_adapter_alone(saved):
        return job_model
    saved_keys = set(saved.full_keys())

    def needs_source(key: str, parameter: Parameter) -> bool:
        entry = parameter.optimizer_entry
        is_trainable = entry is not None and entry.is_trainable
        # A frozen tensor is matched only by its exact key. If it were matched by its key's ending,
        # one stage's frozen embedding could be taken for another stage's trained output layer.
        return is_trainable or key in saved_keys or parse_factor_key(key) is not None

    return _keep_parameters(job_model, needs_source)


def _is_adapter_alone(saved: Model) -> bool:
    # A running rank sees only its own stage of the save, whose layers may have no factors.
    is_lora_save = isinstance(saved, Adapter) or has_lora(saved)
    return is_lora_save and not has_base_weights(saved)


def _refuse_changed_base(source: Model) -> None:
    """Refuses a LoRA saved without its base, if the LoRA's initialisation changed the base."""
    settings = get_lora_settings(source)
    for name in _SETTINGS_THAT_CHANGE_THE_BASE:
        if settings.get(name):
            raise InputError(
                f"the adapter's config has {name}, which changes the base model, and the source "
                "does not hold that base\nLoad it with the library that trained it."
            )


def _keep_parameters(model: Model, is_kept: Callable[[str, Parameter], bool]) -> Model:
    """Returns the model with only these parameters. A layer stays even if it has none left."""
    layers = []
    for layer in model.layers:
        kept = [p for p in layer.parameters if is_kept(layer.prefix + p.key, p)]
        layers.append(layer.replace_parameters(kept))
    return model.replace_layers(layers)
