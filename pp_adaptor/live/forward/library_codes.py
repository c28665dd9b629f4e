"""Describes to the runner how a Paddle library's own class builds and fills a checkpoint's model.

The library is given the config as it is on disk, and the tensors as they are stored. The libraries
save a pipeline under the keys of the non-pipeline class, so that class runs it. A job with expert
parallelism (ep) is run with all its experts on each rank, since tokens cannot travel between CPUs.
"""

from __future__ import annotations

from typing import Any

from ...conventions import lora
from ...conventions.config import Config, flatten_text_config
from ...conventions.experts import is_expert_key
from ...errors import InputError
from ...extract import Extraction
from ...families.catalog import load_family, load_libraries, load_shipped_families
from ...families.classifiers import read_task
from ...families.family import Family
from ...families.library_schema import Library, ModelClasses
from ...model.model import Model, get_lora_settings
from .passes import ModelCode
from .saved_weights import collect_stored_weights

_PASS_MODEL = "Pass --model."


def has_library_classes(checkpoint: Extraction) -> bool:
    """Tells whether a library's class, and not the user's own code, may have built the model."""
    library = load_libraries()[checkpoint.job.library.value]
    return library.model_classes is not None and not checkpoint.model.has_pipeline_keys


def has_lora_keys(model: Model) -> bool:
    return any(map(lora.parse_factor_key, model.full_keys()))


def list_library_codes(checkpoint: Extraction, other: Extraction) -> list[ModelCode]:
    """Returns the library's classes that may run a checkpoint, or refuses it with the reason.

    `other` is the other side of the comparison, which may lend its config.
    """
    library_name = _choose_library(checkpoint, other)
    library = load_libraries()[library_name]
    classes = library.model_classes
    if classes is None or checkpoint.model.has_pipeline_keys:
        raise InputError(f"nothing says which code builds its model\n{_PASS_MODEL}")
    if classes.cannot_run:
        raise InputError(
            f"{library.title} builds its model, and {classes.cannot_run}\nLeave out --run."
        )
    config, remarks = _choose_config(checkpoint, other, library_name)

    codes = []
    for model_type in _list_model_types(checkpoint.model, config):
        family = _find_family(model_type, library_name)
        request = _make_request(checkpoint, config, library, classes, family)
        code = ModelCode(
            title=f"{model_type} in {library.title}",
            packages=("paddle", library.package),
            mp=checkpoint.job.mp.value,
            request=request | {"model_type": model_type},
            weights=collect_stored_weights(checkpoint),
            remarks=(*remarks, *_list_departures_from_job(checkpoint, family)),
        )
        codes.append(code)
    return codes


def _choose_library(checkpoint: Extraction, other: Extraction) -> str:
    """Returns the checkpoint's library, or the other side's if the checkpoint shows none.

    A lone file without a config may not show its library.
    """
    job = checkpoint.job
    is_unknown = checkpoint.model.config is None and not job.is_library_settled
    if is_unknown and not has_library_classes(checkpoint) and has_library_classes(other):
        return other.job.library.value
    return job.library.value


def _choose_config(
    checkpoint: Extraction, other: Extraction, library_name: str
) -> tuple[Config, tuple[str, ...]]:
    """Returns the config to build the model from, and remarks on what stays unchecked.

    A checkpoint without a config borrows that of the other side.
    """
    if checkpoint.model.config is not None:
        return checkpoint.model.config, ()
    other_config = other.model.config
    is_given_by_user = bool(other.storage.hints.config)  # This is the --config option.
    if other_config is not None and is_given_by_user:
        return other_config, ()
    # We do not borrow across libraries. The conversion rewrites the config for the new library,
    # and sharing the rewritten config would hide a mistake in it.
    if other_config is None or other.job.library.value != library_name:
        raise InputError(
            "it has no config, from which its library would build the model\n"
            "Pass --config with the one that its job runs with."
        )
    remark = f"by running, the config: {checkpoint.storage} has none, so both models had the same"
    return other_config, (remark,)


def _list_model_types(model: Model, config: Config) -> list[str]:
    """Returns the model types to try: the config's, then the family's unless that was guessed."""
    model_types = []
    if isinstance(config.get("model_type"), str):
        model_types.append(config["model_type"])
    if model.family.value and not model.family.is_assumed:
        model_types += load_family(model.family.value).file.model_types[:1]
    if not model_types:
        raise InputError(f"its config has no model_type, which would name its class\n{_PASS_MODEL}")
    return list(dict.fromkeys(model_types))


def _find_family(model_type: str, library_name: str) -> Family | None:
    """Returns the shipped family that describes the library's class for a model type, if any."""
    for family in load_shipped_families():
        if model_type in family.file.model_types and library_name in family.file.libraries:
            return load_family(family.origin, library_name)
    return None


def _has_ep(checkpoint: Extraction) -> bool:
    """Tells whether the job uses expert parallelism.

    A flex import lacks the tensor names that would show it, so we also consult the manifest.
    """
    written_ep = checkpoint.manifest.degrees.get("ep", 1) if checkpoint.manifest else 1
    return max(checkpoint.job.ep.value, written_ep) > 1


def _list_departures_from_job(checkpoint: Extraction, family: Family | None) -> list[str]:
    """Says where the model that is run is not quite the one that the job runs."""
    departures = []
    if _has_ep(checkpoint):
        departures.append("by running, the dealing of experts to ranks: each was given them all")
    if checkpoint.job.mp.value > 1 and family and family.build.warning_with_mp:
        departures.append(f"by running, the effect of this: {family.build.warning_with_mp}")
    return departures


def _make_request(
    checkpoint: Extraction,
    config: Config,
    library: Library,
    classes: ModelClasses,
    family: Family | None,
) -> dict[str, Any]:
    build = family.build if family else library.builds
    mp = checkpoint.job.mp.value
    if mp > 1 and build.cannot_run_with_mp:
        raise InputError(
            f"at mp above 1, {library.title} {build.cannot_run_with_mp}\n"
            "Convert it with --dst_mp 1, and run that."
        )
    settings = build.run_settings | {library.arguments["mp"]: mp}
    if family:
        _refuse_settings_that_need_ep(checkpoint, config, family)
        settings |= _find_fusion_flags(checkpoint.model, family)
    classifier_task = read_task(config)
    return {
        "task": "paddle_library_forward",
        "package": library.package,
        "class_endings": [f"For{classifier_task}"] if classifier_task else classes.endings,
        "gpu_modules": classes.gpu_modules,
        "saved_config": config,
        "settings": settings,
        "rank_setting": classes.rank_setting,
        "workarounds": build.run_workarounds,
        "whole_linears": _list_whole_expert_linears(checkpoint),
        "lora": _find_lora_settings(checkpoint.model),
        "is_pytorch_oriented": bool(checkpoint.storage.transposed_sublayers),
    }


def _refuse_settings_that_need_ep(checkpoint: Extraction, config: Config, family: Family) -> None:
    """Refuses a job with ep whose model would compute something else without it."""
    if not _has_ep(checkpoint):
        return
    settings = family.build.defaults | flatten_text_config(config)
    for key, fixed_value in family.build.hard_coded_without_ep.items():
        if settings.get(key, fixed_value) != fixed_value:
            raise InputError(
                f"{family.library.title} reads its {key} of {settings[key]!r} only at ep above 1, "
                "which needs GPUs\nLeave out --run."
            )


def _find_fusion_flags(model: Model, family: Family) -> dict[str, bool]:
    """Returns flags such as fuse_attention_qkv, which a job takes from its own arguments."""
    fused_sublayers = family.find_fused_sublayers(model.full_keys())
    flags = {}
    for sublayer, rule in family.fusable.items():
        if rule.config_flag:
            flags[rule.config_flag] = sublayer in fused_sublayers
    return flags


def _list_whole_expert_linears(checkpoint: Extraction) -> list[str]:
    """Returns the paths of the experts' sublayers if the job has ep, under which none is split."""
    if not _has_ep(checkpoint):
        return []
    expert_keys = filter(is_expert_key, checkpoint.model.full_keys())
    return [key.removesuffix(".weight") for key in expert_keys]


def _find_lora_settings(model: Model) -> Config | None:
    """Returns the settings of the model's LoRA, or None if it has none."""
    if not has_lora_keys(model):
        return None
    settings = get_lora_settings(model)
    if variant := lora.find_lora_variant(settings):
        raise InputError(f"its LoRA has {variant}, a variant that cannot be run\nLeave out --run.")
    return settings
