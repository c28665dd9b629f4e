"""Moves a LoRA job between the saves that hold its frozen base model and those that do not.

A *layout* is a format of checkpoint files. In the flex layout, a Trainer saves every weight. In the
trainer (per-rank) and unified layouts it saves only the trained ones, in *adapter files*, which
have other names than a full model's. The job then takes the rest from its base model.

A model's class decides its file names: an `Adapter` gets those of adapter files, and a `FullModel`
the usual ones. `LoRAModel` is the class that adds a LoRA in Paddle's libraries. A rule is an entry
of the user's rules file, and may drop keys.
"""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from ..conventions import patterns
from ..conventions.lora import LAYOUTS_WITH_ADAPTER_FILES, find_lora_variant, parse_factor_key
from ..errors import InputError
from ..families.catalog import has_library_with_trainer, load_libraries
from ..model.files import FlexFiles
from ..model.job import Job
from ..model.model import Adapter, Model, get_lora_settings, make_adapter, make_full_model
from ..model.notes import Notes
from ..model.rule import Rule
from .adapters import has_base_weights, has_lora, make_frozen_base_doubt


def mark_lora_job(model: Model, source: Job, target_layout: str, rules: Sequence[Rule]) -> Model:
    """Returns the model as an Adapter or a FullModel, if the target's file names depend on that.

    The keys decide, and not lora_config.json: a flex save of a LoRA has no such file, and a merged
    model may still have one beside it.
    """
    if target_layout not in LAYOUTS_WITH_ADAPTER_FILES:
        return model
    if find_lora_variant(get_lora_settings(model)):
        # A variant, such as DoRA or IA3, is not a plain A @ B. It may have no lora_A keys at all,
        # so its keys cannot tell its class.
        return model
    if not _has_lora_after_rules(model, rules):
        return make_full_model(model)
    if source.layout in LAYOUTS_WITH_ADAPTER_FILES:
        return model  # A Trainer chose the source's file names, and will look for the same ones.
    if has_base_weights(model) and not has_library_with_trainer(model, source):
        return model  # A user's own model may have lora_A and lora_B without being a LoRAModel.
    return make_adapter(model, get_lora_settings(model))


def _has_lora_after_rules(model: Model, rules: Sequence[Rule]) -> bool:
    """Returns whether the model has a lora_A or a lora_B that no rule drops."""
    dropped_patterns = [rule.drop for rule in rules if rule.drop]
    factor_keys = filter(parse_factor_key, model.full_keys())
    return any(not patterns.has_any_pattern(dropped_patterns, key) for key in factor_keys)


def drop_frozen_base(model: Model, notes: Notes) -> Model:
    """Keeps only what the job trains. No tensor name changes, as the job still builds its base."""
    if not has_base_weights(model):
        return model
    if not model.has_optimizer:
        # Only optimizer state shows which base weights were trained, so we assume that none were.
        assumption = make_frozen_base_doubt(get_lora_settings(model))
        if assumption.is_contradicted:
            # The LoRA's settings say that some were trained, and `text` tells the user so.
            notes.add_notice(f"{assumption.text}, so the adapter's files keep the whole base")
            return model
        notes.assume(assumption)

    notes.add_loss(
        "the frozen weights are left out, as in the Trainer's own adapter files: the job must "
        "start from the same base model as before"
    )
    model = _keep_trained_parameters(model)
    keeps_tie = any(parameter.tied_to for _, parameter in model.parameters())
    return replace(model, has_tied_head=keeps_tie)


def _keep_trained_parameters(model: Model) -> Model:
    """Keeps the LoRA's own matrices, and whatever else has optimizer state."""
    layers = []
    for layer in model.layers:
        trained = [p for p in layer.parameters if p.is_trained or parse_factor_key(p.key)]
        if trained:
            layers.append(layer.replace_parameters(trained))
    return model.replace_layers(layers)


def check_lora_target(model: Model, source: Job, target: Job, notes: Notes) -> None:
    """Refuses a target that a LoRA job could not resume from, or warns of its limitations.

    `model` is as it will be written.
    """
    # The layouts that cannot hold a full model are peft and serving. No job resumes from them.
    if not target.files.can_hold_full_model or not has_lora(model):
        return
    if target.layout == "flex" and not has_base_weights(model):
        _check_flex_without_base(model, source, target, notes)
    if target.layout == "single":  # This layout has all the weights in one file.
        notes.add_notice(
            "the target holds a LoRA, for set_state_dict. A Trainer and LoRAModel.from_pretrained "
            "would not find it, and would start a new one: for them, pass --dst_layout trainer."
        )
    if target.layout in LAYOUTS_WITH_ADAPTER_FILES:
        if not isinstance(model, Adapter):
            notes.add_notice(
                "the model has lora_A and lora_B, but is saved as a whole model, as the source is. "
                "If the job wraps it in a LoRAModel, copy that job's lora_config.json into the "
                "source."
            )
        elif not model.settings:  # These are the LoRA's settings, from lora_config.json.
            _check_missing_config(model, target, notes)
    _warn_of_split_adapter(model, target, notes)


def _check_flex_without_base(model: Model, source: Job, target: Job, notes: Notes) -> None:
    """Refuses or warns of a flex target that has a LoRA but not its base model.

    Paddle's loader fails with a KeyError on the first frozen weight that it does not find. So the
    target is refused if a Trainer is to resume from it, unless the source is flex too.
    """
    problem = "the source holds a LoRA without its base, and a Trainer loads both from flex"
    # Only a Trainer saves flex in subfolders, for weights, optimizer state and master weights.
    has_trainer_folders = bool(target.get_layout_files(FlexFiles).folders)
    is_for_resuming_trainer = has_trainer_folders and model.has_optimizer
    is_source_flex = source.layout == target.layout  # Then the source has the same limitation.
    if is_for_resuming_trainer and not is_source_flex:
        raise InputError(
            f"{problem}\nResume once from per-rank files, which --dst_layout trainer --dst_mp 1 "
            "writes, with load_checkpoint_format=sharding_io and "
            "save_checkpoint_format=flex_checkpoint. The job's next save holds both, and converts "
            "to any degrees."
        )
    notes.add_notice(f"{problem}. Load only the adapter's own keys from this target.")


def _check_missing_config(model: Model, target: Job, notes: Notes) -> None:
    """Refuses an adapter without lora_config.json if its tensor names depend on that file.

    A tensor name, such as `linear_6.w_0`, is numbered in the order in which layers are built. Some
    libraries add LoRA layers in the model's order, and others in that of the file's target_modules.
    """
    library = load_libraries()[target.library.value]
    # Tensor names matter only where optimizer state is stored under them, and not under keys.
    needs_tensor_names = model.has_optimizer and target.files.finds_state_by_name
    if needs_tensor_names and not library.wraps_in_model_order:
        raise InputError(
            f"{library.title} names a LoRA's tensors in the order of its target_modules, and the "
            "source has no lora_config.json to list them\n"
            "Copy the job's into the source, or pass --dst_layout unified, which needs no names."
        )
    notes.add_notice(
        "the source has no lora_config.json, so the target has none. A Trainer resumes without it, "
        "but LoRAModel.from_pretrained needs the job's own."
    )


def _warn_of_split_adapter(model: Model, target: Job, notes: Notes) -> None:
    """Warns if the target's Trainer fails on adapter files that are split by tensor parallelism."""
    library = load_libraries()[target.library.value]
    # The failure is in resuming, so a target without optimizer state needs no warning.
    if not library.cannot_split_adapters or not model.has_optimizer:
        return
    # At pp=1 the Trainer splits the adapter as it loads it, and that step is what fails. With a
    # pipeline, each rank loads its own file.
    is_only_tensor_parallel = target.mp.value > 1 and target.pp.value == 1
    has_adapter_files = not target.files.keeps_frozen_base
    if is_only_tensor_parallel and has_adapter_files:
        notes.add_notice(
            f"warning: the Trainer of {library.title} 1.2 fails on a LoRA of this layout at "
            f"tp={target.mp.value}. It resumes one at tp=1, or from flex at any tp."
        )
