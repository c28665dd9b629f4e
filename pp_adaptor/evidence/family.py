"""Which architecture a model has, and which library builds it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from ..conventions import patterns
from ..conventions.names import counters
from ..errors import InputError, either
from ..families.catalog import (
    OWN_CODE,
    TRANSFORMERS,
    USUAL_TRAINER,
    libraries,
    load_family,
    shipped,
)
from ..families.family import Family
from ..hints import Hints
from ..model.facts import Fact, assumed, given, proved, recorded
from ..model.job import Job
from ..model.model import Model, Parameter

SOME_TRAINER = recorded("")
"""The library of a layout that only Trainers write. The family says which of them it is."""


def family_fact(model: Model, parameters: Sequence[Parameter], hints: Hints) -> Fact[str]:
    if hints.family:
        origin, basis = load_family(hints.family).origin, hints.basis_of("family")
        return _resembling(origin, model.config) if basis == "assumed" else Fact(origin, basis)
    if model.family.basis != "assumed":
        return model.family
    return recognise((parameter.key for parameter in parameters), model.config)


def recognise(keys: Iterable[str], config: dict[str, Any] | None) -> Fact[str]:
    """The family of the config's model type if the keys agree, or else the one they look like."""
    shapes = {patterns.generalised(key) for key in keys}
    fits = {family: _fit(family, shapes) for family in shipped()}
    likest = max(fits, key=fits.__getitem__)
    model_type = (config or {}).get("model_type")
    for named in (family for family in fits if model_type in family.file.model_types):
        is_covered = all(named.match(key) is not None for key in shapes)
        # A variant that only its key root tells apart has the same model type in its config.
        is_variant = likest.file.extends == named.name and likest.file.root != named.file.root
        if not fits[likest][0] or (not is_variant and (fits[named][0] or is_covered)):
            return recorded(named.origin)
    return _resembling(likest.origin, config) if fits[likest][0] else assumed("")


def _fit(family: Family, shapes: set[str]) -> tuple[bool, int, int]:
    """Whether the keys show its signature, and how well they fit it otherwise."""

    def shows(choices: str) -> bool:
        return any(patterns.find(p.strip(), key) for p in choices.split("|") for key in shapes)

    signature = family.file.signature
    is_shown = bool(signature) and all(map(shows, signature))
    covered = sum(family.match(key) is not None for key in shapes) if is_shown else 0
    has_root = any(key.startswith(f"{family.file.root}.") for key in shapes)
    return is_shown, covered + has_root, len(signature)


def _resembling(name: str, config: dict[str, Any] | None) -> Fact[str]:
    model_type = (config or {}).get("model_type")
    though = f", though its config says {model_type}" if model_type else ""
    return assumed(
        name,
        f"the model is built like the family {name}, since its keys look so{though}",
        f"If it is, pass --family {name}. If not, describe it in a family file.",
    )


def of_transformers(config: dict[str, Any] | None) -> Fact[str]:
    """Only its model type can tell a PyTorch model's family: its keys are not Paddle's."""
    model_type = (config or {}).get("model_type")
    forms = (
        f for f in shipped() if f.file.huggingface and f.file.huggingface.model_type == model_type
    )
    others = (family for family in shipped() if model_type in family.file.model_types)
    return recorded(next((family.origin for family in chain(forms, others)), ""))


def usual_library(model: Model, *, trainer: bool) -> str:
    """The first that builds the family, of those that have a Trainer or of those that have none."""
    listed = load_family(model.family.value).file.libraries if model.family.value else {}
    fitting = (name for name in listed if libraries()[name].trainer == trainer)
    return next(fitting, USUAL_TRAINER if trainer else OWN_CODE)


def source_library(
    model: Model, job: Job, parameters: Sequence[Parameter], told: str | None = None
) -> Fact[str]:
    if job.library.value:
        return job.library
    if told and told.lower() not in libraries().keys() - {TRANSFORMERS}:
        raise InputError(
            f"{told} is no library\nChoose {either(sorted(libraries().keys() - {TRANSFORMERS}))}."
        )
    shown, with_trainer = _shown_library(model, parameters), usual_library(model, trainer=True)
    if job.library == SOME_TRAINER:
        fitting = (
            name for name in (told and told.lower(), shown) if name and libraries()[name].trainer
        )
        return recorded(next(fitting, with_trainer))
    if told or shown:
        return given(told.lower()) if told else proved(shown)
    rules = load_family(model.family.value, with_trainer).file.tensors if model.family.value else []
    classes = {name for rule in rules for name in (rule.trainer_name, rule.trainer_pipe_name)}
    if any(prefix in classes for p in parameters for prefix, _ in counters(p.name)):
        return proved(with_trainer)
    is_trainers = model.config is not None and not model.has_pipeline_keys
    return assumed(usual_library(model, trainer=is_trainers))


def roots_by_library(model: Model) -> dict[str, str]:
    listed = load_family(model.family.value).file.libraries if model.family.value else {}
    return {name: load_family(model.family.value, name).file.root for name in listed}


def _shown_library(model: Model, parameters: Sequence[Parameter]) -> str:
    """Of the family's libraries, the one whose key root or whose mark in the config this has."""
    roots, used = roots_by_library(model), {p.key.partition(".")[0] for p in parameters}
    rooted = [name for name, root in roots.items() if root in used]
    if len(rooted) == 1 < len(roots):
        return rooted[0]
    marked = (name for name in rooted if libraries()[name].config_mark in (model.config or {}))
    return next(marked, "")
