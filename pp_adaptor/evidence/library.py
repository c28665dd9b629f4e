"""Infers which library, such as PaddleNLP or PaddleFormers, built the source's model.

No Paddle checkpoint records its library, but a library leaves *traces*, which are of three kinds:

- its keys may have a *root* of their own, as in `llama.layers.0` against `model.layers.0`;
- it may write a setting of its own into config.json, which we call its *mark*;
- its classes give the tensors their names, as in `llama_lm_head_0.w_0`.

A library with such a trace is proved. Without one we take a default, which is only ever assumed.
Some libraries have a Trainer, and a checkpoint in a Trainer's layout must come from one of those.
`job.runs_trainer` is true of such a checkpoint. `job.library` is a `Fact`: a `.value` with its
`basis`, such as given (by the user), proved or assumed.
The model's *family* is a YAML description of its architecture, as each library builds it.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from ..conventions.names import parse_counters
from ..families.catalog import PLAIN_PADDLE, load_family, load_libraries
from ..families.schema import PLAIN_ROOT
from ..model.facts import Fact, assumed, given, proved
from ..model.job import Job
from ..model.model import Model, Parameter
from .family import (
    choose_default_library,
    list_libraries_with_keys,
    map_libraries_to_roots,
    parse_library_name,
)


def infer_source_library(
    model: Model, job: Job, parameters: Sequence[Parameter], src_library: str | None = None
) -> Fact[str]:
    """Returns the library that the layout, --src_library or the traces name, or else a default."""
    if job.library.value:  # It is empty unless the layout or an earlier call has set it.
        return job.library
    if src_library:
        given_library = parse_library_name(src_library)
        if _can_have_saved(given_library, job):
            return given(given_library)

    candidates = list_libraries_with_keys([parameter.key for parameter in parameters], model)
    traced_library = _find_traced_library(model, candidates)
    if traced_library and _can_have_saved(traced_library, job):
        return proved(traced_library)

    trainer_library = _find_first_with_trainer(candidates)
    if job.runs_trainer:
        return assumed(trainer_library or _guess_trainer_from_files(model, job))
    return _infer_library_from_names(model, parameters, trainer_library)


def is_library_shown(model: Model, job: Job, keys: Collection[str]) -> bool:
    """Tells whether the checkpoint itself, or the user, says that a known library built it."""
    if job.runs_trainer:  # Only the known libraries have a Trainer.
        return True
    if job.library.is_assumed or job.library.value == PLAIN_PADDLE:
        return False
    is_proved_and_marked = job.library.basis == "proved" and _has_mark(model, job.library.value)
    may_rely_on_external_config = is_proved_and_marked and not job.files.has_config
    if not may_rely_on_external_config:
        return True
    # The mark is in a config from --config, which says nothing of this checkpoint. So the keys
    # alone have to show the library.
    candidates = list_libraries_with_keys(keys, model)
    return _find_traced_library(replace(model, config=None), candidates) is not None


def _can_have_saved(library: str, job: Job) -> bool:
    """Tells whether the library has a Trainer, if the checkpoint's layout needs one."""
    return not job.runs_trainer or load_libraries()[library].trainer


def _has_mark(model: Model, library: str) -> bool:
    return load_libraries()[library].config_mark in (model.config or {})


def _find_first_with_trainer(candidates: list[str]) -> str | None:
    for name in candidates:
        if load_libraries()[name].trainer:
            return name
    return None


def _find_traced_library(model: Model, candidates: list[str]) -> str | None:
    """Returns the candidate that the keys single out, or whose mark is in the config."""
    # The keys single out a library only if they also rule out another that builds the family.
    is_built_by_several_libraries = len(map_libraries_to_roots(model)) > 1
    if is_built_by_several_libraries and len(candidates) == 1:
        family = load_family(model.family.value, candidates[0])
        # Any model can have the root `model`, so that alone shows nothing.
        has_own_root = family.file.root != PLAIN_ROOT
        renames_keys = bool(family.build.keys)
        if has_own_root or renames_keys:
            return candidates[0]
    for name in candidates:
        if _has_mark(model, name):
            return name
    return None


def _guess_trainer_from_files(model: Model, job: Job) -> str:
    """Returns the likely library of a Trainer's checkpoint whose keys suggest none."""
    for name, library in load_libraries().items():
        # A library can be the default only for its own layout or mark. One that
        # extends another library is recognised by its own keys, so it is never the guess.
        if not library.is_default_for_unknown_models or library.extends:
            continue
        if library.layout == job.layout or _has_mark(model, name):
            return name
    return choose_default_library(model, trainer=True)


def _infer_library_from_names(
    model: Model, parameters: Sequence[Parameter], trainer_library: str | None
) -> Fact[str]:
    """Chooses between a library with a Trainer and code without one, by the tensor names."""
    trainer_library = trainer_library or choose_default_library(model, trainer=True)
    library_prefixes = _collect_library_prefixes(model, trainer_library)
    for parameter in parameters:
        # `parse_counters` finds the prefix and number in a name: `linear` and 3 in `linear_3.w_0`.
        if any(prefix in library_prefixes for prefix, _ in parse_counters(parameter.name)):
            return proved(trainer_library)
    # A config.json suggests a library's model, unless the keys are a plain PipelineLayer's, such as
    # `3.linear1.weight`.
    if model.config is not None and not model.has_pipeline_keys:
        return assumed(trainer_library)
    return assumed(choose_default_library(model, trainer=False))


def _collect_library_prefixes(model: Model, library: str) -> set[str | None]:
    """Returns the prefixes of tensor names that only the library's own classes give."""
    if not model.family.value:
        return set()
    rules = load_family(model.family.value, library).file.tensors
    # A rule's `name` is the prefix that its tensor has in code without a Trainer. The other two
    # are its prefixes in the library's plain model and in its pipelined one.
    prefixes: set[str | None] = set()
    for rule in rules:
        prefixes.update((rule.trainer_name, rule.trainer_pipe_name))
    return prefixes - {rule.name for rule in rules}
