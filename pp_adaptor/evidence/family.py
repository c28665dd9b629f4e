"""Recognises a model's architecture, and says which libraries can build it.

A *family* is a YAML description of an architecture, such as llama. A config's `model_type` may
name it. Otherwise it is inferred from its *signature*: patterns that keys must or must not match.

A *library*, such as PaddleNLP, is code that builds the family, and a *build* is the family as one
library has it. Builds differ in their keys. Those may have another *root*, as in `llama.layers.0`
against `model.layers.0`, or a build may rename some sublayers: `build.keys` maps the family's
names to the library's.

A family's `origin` is what loads it: a shipped family's name, or a file's path. A `Fact` is a value
with its *basis*: given by the user, recorded in the files, proved or assumed. *Hints* are the
command-line options that describe the source. `family.file` is the parsed YAML.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from ..conventions import patterns
from ..errors import InputError, list_alternatives
from ..families.catalog import (
    DEFAULT_TRAINER_LIBRARY,
    PLAIN_PADDLE,
    list_paddle_libraries,
    load_family,
    load_family_by_library,
    load_libraries,
    load_shipped_families,
)
from ..families.family import LORA_LEAVES, Family
from ..families.schema import PLAIN_ROOT
from ..hints import Hints
from ..model.facts import Fact, assumed, recorded
from ..model.job import Job
from ..model.model import Model, Parameter

CONFIG_REMEDY = "A config.json, passed as --config, would name the family and count the heads."


class _FamilyScore(NamedTuple):
    """A score says how well a family fits a model's keys. A greater one is better."""

    covered_count: int
    """The family's best build has a rule for this many of the keys."""
    has_distinct_root: bool
    """This is set when the keys have the family's root, and it is not the common `model`."""
    signature_length: int
    """A longer signature is more specific."""


def infer_family(model: Model, parameters: Sequence[Parameter], hints: Hints) -> Fact[str]:
    """Returns the family that the hints name, or the files record, or the keys suggest."""
    if hints.family:
        origin = load_family(hints.family).origin
        basis = hints.get_basis("family")
        if basis == "assumed":  # The hint is an earlier conversion's guess, and not the user's.
            return _assume_family(origin, model.config)
        return Fact(origin, basis)
    if not model.family.is_assumed:  # The family is known already, so the keys are not consulted.
        return model.family
    return recognise_family((parameter.key for parameter in parameters), model.config)


def recognise_family(keys: Iterable[str], config: dict[str, Any] | None) -> Fact[str]:
    """Returns the config's family if the keys agree with it, or else the one that they look like.

    The name is empty if neither the config nor the keys suggest a family.
    """
    general_keys = _generalise_keys(keys)
    configured_families = _list_families_of_model_type(_get_model_type(config))
    for family in configured_families:
        if _agrees_with_keys(family, general_keys):
            return recorded(family.origin)
    lookalikes = [
        family for family in load_shipped_families() if _matches_signature(family, general_keys)
    ]
    if lookalikes:
        best = max(lookalikes, key=lambda family: _score_family(family, general_keys))
        return _assume_family(best.origin, config)
    if configured_families:
        return recorded(configured_families[0].origin)
    return assumed("")


def recognise_transformers_family(config: dict[str, Any] | None) -> Fact[str]:
    """Returns a PyTorch model's family by its model type alone, since its keys are not Paddle's."""
    model_type = _get_model_type(config)
    for family in load_shipped_families():
        if family.file.huggingface and family.file.huggingface.model_type == model_type:
            return recorded(family.origin)
    configured_families = _list_families_of_model_type(model_type)
    if configured_families:
        return recorded(configured_families[0].origin)
    return recorded("")


def _generalise_keys(keys: Iterable[str]) -> set[str]:
    """Returns the keys without their blocks' and experts' numbers, which leaves few to match."""
    return {patterns.mask_numbers(key) for key in keys}


def _get_model_type(config: dict[str, Any] | None) -> Any:
    return (config or {}).get("model_type")


def _list_families_of_model_type(model_type: Any) -> list[Family]:
    """Returns the families that list this type. Unrelated architectures may share one."""
    return [family for family in load_shipped_families() if model_type in family.file.model_types]


def _agrees_with_keys(family: Family, general_keys: set[str]) -> bool:
    """Tells whether the keys have the family's signature, or it has a rule for each of them."""
    if _matches_signature(family, general_keys):
        return True
    return _score_family(family, general_keys).covered_count >= len(general_keys)


def _matches_signature(family: Family, general_keys: set[str]) -> bool:
    """Tells whether every line of the signature holds. A line lists choices, as in `a | b`."""
    if not family.file.signature:
        return False
    for line in family.file.signature:
        if not any(_matches_choice(choice.strip(), general_keys) for choice in line.split("|")):
            return False
    return True


def _matches_choice(choice: str, general_keys: set[str]) -> bool:
    """Tells whether some key matches the pattern or, if `!` stands before it, whether none does."""
    pattern = choice.removeprefix("!")
    is_present = any(patterns.find_in_key(pattern, key) for key in general_keys)
    if choice.startswith("!"):
        return not is_present
    return is_present


def _score_family(family: Family, general_keys: set[str]) -> _FamilyScore:
    covered_count = 0
    # A family that lists no libraries is its own only build.
    for build in load_family_by_library(family.origin).values() or [family]:
        covered_keys = [key for key in general_keys if build.match(key) is not None]
        covered_count = max(covered_count, len(covered_keys))
    root = family.file.root
    has_distinct_root = root != PLAIN_ROOT and any(
        key.startswith(f"{root}.") for key in general_keys
    )
    return _FamilyScore(covered_count, has_distinct_root, len(family.file.signature))


def _assume_family(name: str, config: dict[str, Any] | None) -> Fact[str]:
    """Returns a family that was guessed from the keys alone, with the note for the user."""
    text = f"the model is built like the family {name}, since its keys look so"
    if model_type := _get_model_type(config):
        text += f", though its config says {model_type}"
    remedy = f"If it is, pass --family {name}. If not, describe it in a family file."
    if config is None:
        remedy += f" {CONFIG_REMEDY}"
    return assumed(name, text, remedy)


def has_paddles_keys(keys: Collection[str], config: dict[str, Any] | None) -> bool:
    """Tells whether safetensors files with these keys are Paddle's, and not transformers'.

    They are if a key has a root or a sublayer name that only Paddle's builds of the config's family
    use.
    """
    family_name = recognise_transformers_family(config).value
    if not family_name:
        return False
    builds = load_family_by_library(family_name).values()
    roots = tuple(f"{build.file.root}." for build in builds if build.file.root != PLAIN_ROOT)
    renamed_sublayers: set[str] = set()
    for built_family in builds:
        if not built_family.keeps_transformers_keys:
            renamed_sublayers.update(built_family.build.keys.values())
    return any(
        key.startswith(roots) or patterns.has_any_pattern(renamed_sublayers, key)
        for key in _generalise_keys(keys)
    )


def parse_library_name(text: str) -> str:
    """Returns the library that an option names, in whatever case it was typed."""
    library_names = list_paddle_libraries()
    if text.lower() not in library_names:
        raise InputError(f"{text} is no library\nChoose {list_alternatives(library_names)}.")
    return text.lower()


def choose_default_library(model: Model, *, trainer: bool) -> str:
    """Returns the family's first library with a Trainer, or without one if `trainer` is false."""
    if model.family.value:
        for name in load_family(model.family.value).file.libraries:
            if load_libraries()[name].trainer == trainer:
                return name
    return DEFAULT_TRAINER_LIBRARY if trainer else PLAIN_PADDLE


def map_libraries_to_roots(model: Model) -> dict[str, str]:
    """Returns the root of the keys for each library that builds the model's family."""
    if not model.family.value:
        return {}
    return {
        name: build.file.root for name, build in load_family_by_library(model.family.value).items()
    }


def list_libraries_with_keys(keys: Iterable[str], model: Model) -> list[str]:
    """Returns the family's libraries that could have given the model these keys.

    Of those with the right root, one whose renamed sublayers appear fits best, and one that renames
    nothing fits next.
    """
    general_keys = _generalise_keys(keys)
    roots = {key.partition(".")[0] for key in general_keys}
    with_root = [name for name, root in map_libraries_to_roots(model).items() if root in roots]
    best_fits = []
    without_renames = []
    for name in with_root:
        family = load_family(model.family.value, name)
        renamed_sublayers = family.build.keys.values()
        if not renamed_sublayers:
            without_renames.append(name)
        elif family.keeps_transformers_keys:
            # This build's new names are those that transformers uses, which keys from anywhere may
            # have. So the test is the absence of the old names.
            if _has_transformers_keys(family, general_keys):
                best_fits.append(name)
        elif any(patterns.has_any_pattern(renamed_sublayers, key) for key in general_keys):
            best_fits.append(name)
    return best_fits or without_renames or with_root


def _has_transformers_keys(family: Family, general_keys: set[str]) -> bool:
    """Tells whether these are a full model's keys, and none is one that the build would rename.

    An adapter's keys show nothing, since builds that rename nothing also save an adapter under
    transformers' names.
    """
    if any(patterns.has_any_pattern(family.build.keys, key) for key in general_keys):
        return False
    return not any(key.endswith(LORA_LEAVES) for key in general_keys)


def find_building_library(model: Model, job: Job) -> str:
    """Returns the library whose build describes the model.

    That is the job's library if it has a build of the family, or else the best match for the keys.
    """
    family_libraries = list(map_libraries_to_roots(model))
    if job.library.value in family_libraries or not family_libraries:
        return job.library.value
    candidates = list_libraries_with_keys(model.full_keys(), model) or family_libraries
    return candidates[0]


def load_build(model: Model, job: Job) -> Family | None:
    """Returns the build that describes the model, or None if the model has no family."""
    if not model.family.value:
        return None
    return load_family(model.family.value, find_building_library(model, job))
