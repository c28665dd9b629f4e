"""Which architecture a model has, and which library builds it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from typing import Any

from msgspec.structs import replace

from ..conventions import patterns
from ..conventions.names import counters
from ..errors import InputError, either
from ..families.catalog import (
    OWN_CODE,
    ROOT,
    USUAL_TRAINER,
    builds_of,
    libraries,
    load_family,
    paddles_libraries,
    shipped,
)
from ..families.family import Family
from ..families.schema import Library
from ..hints import Hints
from ..model.facts import Fact, assumed, given, proved, recorded
from ..model.job import Job
from ..model.model import Model, Parameter

CONFIG_SETTLES = " A config.json, passed as --config, would name the family and count the heads."


def family_fact(model: Model, parameters: Sequence[Parameter], hints: Hints) -> Fact[str]:
    if hints.family:
        origin, basis = load_family(hints.family).origin, hints.basis_of("family")
        return _resembling(origin, model.config) if basis == "assumed" else Fact(origin, basis)
    if not model.family.is_assumed:
        return model.family
    return recognise((parameter.key for parameter in parameters), model.config)


def recognise(keys: Iterable[str], config: dict[str, Any] | None) -> Fact[str]:
    """The family of the config's model type if the keys agree, or else the one they look like."""
    shapes = {patterns.generalised(key) for key in keys}
    model_type = (config or {}).get("model_type")
    named = next((family for family in shipped() if model_type in family.file.model_types), None)
    if named and (_shows_signature(named, shapes) or _fit(named, shapes)[0] >= len(shapes)):
        return recorded(named.origin)
    alike = (family for family in shipped() if _shows_signature(family, shapes))
    if likest := max(alike, key=lambda family: _fit(family, shapes), default=None):
        return _resembling(likest.origin, config)
    return recorded(named.origin) if named else assumed("")


def _shows_signature(family: Family, shapes: set[str]) -> bool:
    def shows(choice: str) -> bool:
        is_found = any(patterns.find(choice.removeprefix("!"), key) for key in shapes)
        return is_found != choice.startswith("!")

    wanted = ([choice.strip() for choice in line.split("|")] for line in family.file.signature)
    return bool(family.file.signature) and all(any(map(shows, choices)) for choices in wanted)


def _fit(family: Family, shapes: set[str]) -> tuple[int, bool, int]:
    """How many of the keys its best build covers, and what else speaks for it."""
    builds = builds_of(family.origin).values() or [family]
    covered = max(sum(build.match(key) is not None for key in shapes) for build in builds)
    has_root = any(key.startswith(f"{family.file.root}.") for key in shapes)
    has_root &= family.file.root != ROOT
    return covered, has_root, len(family.file.signature)


def _resembling(name: str, config: dict[str, Any] | None) -> Fact[str]:
    model_type = (config or {}).get("model_type")
    though = f", though its config says {model_type}" if model_type else ""
    remedy = f"If it is, pass --family {name}. If not, describe it in a family file."
    remedy += CONFIG_SETTLES * (config is None)
    return assumed(
        name, f"the model is built like the family {name}, since its keys look so{though}", remedy
    )


def of_transformers(config: dict[str, Any] | None) -> Fact[str]:
    """Only its model type can tell a PyTorch model's family: its keys are not Paddle's."""
    model_type = (config or {}).get("model_type")
    forms = (
        f for f in shipped() if f.file.huggingface and f.file.huggingface.model_type == model_type
    )
    others = (family for family in shipped() if model_type in family.file.model_types)
    return recorded(next((family.origin for family in chain(forms, others)), ""))


def has_paddles_keys(keys: Collection[str], config: dict[str, Any] | None) -> bool:
    """Whether they have a root or a name that only one of Paddle's builds of this type has."""
    name = of_transformers(config).value
    builds = builds_of(name).values() if name else []
    roots = tuple(f"{built.file.root}." for built in builds if built.file.root != ROOT)
    renamed = {key for built in builds for key in built.build.keys.values()}
    shapes = {patterns.generalised(key) for key in keys}
    return any(key.startswith(roots) or patterns.is_among(renamed, key) for key in shapes)


def usual_library(model: Model, *, trainer: bool) -> str:
    """The first that builds the family, of those that have a Trainer or of those that have none."""
    listed = load_family(model.family.value).file.libraries if model.family.value else {}
    fitting = (name for name in listed if libraries()[name].trainer == trainer)
    return next(fitting, USUAL_TRAINER if trainer else OWN_CODE)


def library_named(told: str) -> str:
    known = paddles_libraries()
    if told.lower() not in known:
        raise InputError(f"{told} is no library\nChoose {either(known)}.")
    return told.lower()


def source_library(
    model: Model, job: Job, parameters: Sequence[Parameter], told: str | None = None
) -> Fact[str]:
    if job.library.value:
        return job.library
    told, keys = told and library_named(told), [parameter.key for parameter in parameters]
    fitting = libraries_with(keys, model)
    shown = _shown_library(model, fitting)
    with_trainer = next((name for name in fitting if libraries()[name].trainer), "")
    if job.runs_trainer:
        if told and libraries()[told].trainer:
            return given(told)
        if shown and libraries()[shown].trainer:
            return proved(shown)
        return assumed(with_trainer or _trainer_of(model, job))
    if told or shown:
        return given(told) if told else proved(shown)
    with_trainer = with_trainer or usual_library(model, trainer=True)
    rules = load_family(model.family.value, with_trainer).file.tensors if model.family.value else []
    classes = {name for rule in rules for name in (rule.trainer_name, rule.trainer_pipe_name)}
    classes -= {rule.name for rule in rules}
    if any(prefix in classes for p in parameters for prefix, _ in counters(p.name)):
        return proved(with_trainer)
    is_trainers = model.config is not None and not model.has_pipeline_keys
    return assumed(with_trainer if is_trainers else usual_library(model, trainer=False))


def _trainer_of(model: Model, job: Job) -> str:
    """For keys that show no library. A library that extends another shows in its keys."""
    savers = {
        n: own for n, own in libraries().items() if own.claims_unknown_models and not own.extends
    }
    fitting = (n for n, own in savers.items() if own.layout == job.layout or _is_marked(model, own))
    return next(fitting, "") or usual_library(model, trainer=True)


def _is_marked(model: Model, library: Library) -> bool:
    return library.config_mark in (model.config or {})


def roots_by_library(model: Model) -> dict[str, str]:
    builds = builds_of(model.family.value) if model.family.value else {}
    return {name: family.file.root for name, family in builds.items()}


def libraries_with(keys: Iterable[str], model: Model) -> list[str]:
    """The family's libraries that could have these keys: by their root, and by what they rename."""
    shapes = {patterns.generalised(key) for key in keys}
    used = {key.partition(".")[0] for key in shapes}
    rooted = [name for name, root in roots_by_library(model).items() if root in used]
    renamed = {name: load_family(model.family.value, name).build.keys.values() for name in rooted}
    showing = [n for n in rooted if any(patterns.is_among(renamed[n], key) for key in shapes)]
    return showing or [name for name in rooted if not renamed[name]] or rooted


def _shown_library(model: Model, fitting: list[str]) -> str:
    """Any model can have the root `model`, so that alone shows nothing."""
    if len(fitting) == 1 < len(roots_by_library(model)):
        family = load_family(model.family.value, fitting[0])
        if family.file.root != ROOT or family.build.keys:
            return fitting[0]
    return next((name for name in fitting if _is_marked(model, libraries()[name])), "")


def is_library_shown(model: Model, job: Job, keys: Collection[str]) -> bool:
    """Whether the checkpoint itself, or the user, says that a known library built the model."""
    if job.runs_trainer:
        return True
    if job.library.is_assumed or job.library.value == OWN_CODE:
        return False
    if job.library.basis != "proved" or job.files.has_config:
        return True
    # A library's mark in a config that was passed separately says nothing of this checkpoint.
    if not _is_marked(model, libraries()[job.library.value]):
        return True
    return bool(_shown_library(replace(model, config=None), libraries_with(keys, model)))


def builder_of(model: Model, job: Job) -> str:
    """Of the family's libraries, the one whose build this is, even if its own code built it."""
    listed = list(roots_by_library(model))
    if job.library.value in listed or not listed:
        return job.library.value
    return [*libraries_with(model.full_keys(), model), *listed][0]


def build_of(model: Model, job: Job) -> Family | None:
    return load_family(model.family.value, builder_of(model, job)) if model.family.value else None
