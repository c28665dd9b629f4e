"""Checks that checkpoints can be averaged, and brings the earlier ones to the form of the last.

The *last* source is the one whose form the target takes by default, and the others are *earlier*.
A *form* is a model's keys, its fusions and its tensor-parallel parts. An earlier source of another
form is converted as `adapt --like` would convert it, but only as an index, with nothing written.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from ..changes.adapters import has_lora
from ..changes.precision import is_quantised
from ..conventions.config import flatten_text_config, is_setting_of_job, read_tie_setting
from ..conventions.names import is_semi_automatic
from ..errors import InputError, list_some
from ..evidence.family import find_building_library
from ..extract import Extraction
from ..families.catalog import TRANSFORMERS, load_family
from ..families.family import HEAD_KEY
from ..layouts import LAYOUTS
from ..model import steps
from ..model.dtypes import FLOATS, HALF
from ..model.facts import Doubt
from ..model.job import Job
from ..model.model import MASTER, WEIGHT, Model, ServingRanks, Value
from ..model.notes import Notes
from ..model.request import Request
from ..model.values import Reader
from ..segment.average_step import collect_weights, take_exact_weights
from ..segment.example import Example
from ..segment.form_steps import changes_library
from ..segment.plan import plan_conversion
from ..segment.replicas import Replicas, refuse_disagreeing_overlaps
from ..segment.run import run_plan
from ..segment.target import choose_target_job
from ..segment.work import Checkpoint

_UNWANTED_STEPS = (steps.ResizeVocabulary, steps.CarrySettings)
"""Padding would put zeros into the mean, and an earlier source's config is not written."""


def check_can_be_averaged(model: Model, name: str, notes: Notes) -> None:
    """Refuses a model that cannot be averaged tensor by tensor, such as a LoRA or an FP8 model."""
    if isinstance(model, ServingRanks):
        raise InputError(f"{name} is split for serving\nAverage the whole models, and split that.")
    if has_lora(model):
        raise InputError(
            f"{name} is a LoRA, and the means of A and of B do not give the mean of A @ B\n"
            "Merge each into its base with `pp-adapt adapt --merge_lora`, and average those."
        )
    for key, parameter in model.parameters():
        if WEIGHT not in parameter.state:
            raise InputError(f"{name} has optimizer state for {key}, but no weight")
        if is_quantised(key, parameter):
            raise InputError(
                f"{name}: {key} is quantised, as {parameter.main_tensor.dtype}, and such codes "
                "have no mean\nAverage the models from before they were quantised, or dequantise "
                "FP8 ones first with `pp-adapt adapt --dtype bfloat16`."
            )
    parameters = [parameter for _, parameter in model.parameters()]
    if any(MASTER in parameter.state for parameter in parameters):
        notes.add_notice("master weights are averaged, where a source has them")
    elif any(parameter.main_tensor.dtype in HALF for parameter in parameters):
        notes.add_notice("half-precision weights are averaged, where a source has no masters")


def read_earlier_weights(
    earlier: Extraction, last: Checkpoint, last_name: str, request: Request, notes: Notes
) -> dict[str, Value]:
    """Returns an earlier source's master weights or weights, by the keys of the last source."""
    name = str(earlier.storage)
    check_can_be_averaged(earlier.model, name, notes)
    source_notes = earlier.storage.notes
    with Reader() as reader:
        if request.replicas is None:
            refuse_disagreeing_overlaps(reader, earlier.storage.overlaps)
        replicas = Replicas(reader, request.replicas, source_notes, request.shared_copy)
        model = take_exact_weights(earlier.model, replicas, source_notes)
        source = Checkpoint(model, earlier.job)
        with _naming_both_sources_in_errors(name, last_name):
            if not _have_same_form(source, last):
                model = _convert_like_last(source, last, request, reader, source_notes)
            weights = collect_weights(model)
            _match_tied_head(weights, earlier.model, last.model)
            _check_keys_and_shapes(weights, last.model)
            _check_architecture(earlier.model, last.model)
    _doubt_other_settings(earlier.model, last.model, name, notes)
    _pass_on_notes(source_notes, name, notes)
    return weights


@contextmanager
def _naming_both_sources_in_errors(name: str, last_name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        first_problem = error.problems[0]
        raise InputError(f"{name} cannot be averaged with {last_name}: {first_problem}") from None


def _have_same_form(source: Checkpoint, last: Checkpoint) -> bool:
    """Tells whether the two models' tensors can be paired by key, without a conversion."""
    if _describe_job(source) != _describe_job(last):
        return False
    if not last.model.family.value:  # Without a family, no rule maps one key to another.
        return True
    return _describe_parts(source.model) == _describe_parts(last.model)


def _describe_job(checkpoint: Checkpoint) -> tuple[object, ...]:
    model, job = checkpoint
    return (
        job.library.value,
        job.mp.value,
        job.files.has_whole_tensors,
        model.has_pipeline_keys,
        is_semi_automatic(model),
    )


def _describe_parts(model: Model) -> dict[str, object]:
    return {key: (parameter.shape, parameter.axis) for key, parameter in model.parameters()}


def _convert_like_last(
    source: Checkpoint, last: Checkpoint, request: Request, reader: Reader, notes: Notes
) -> Model:
    model = source.model
    if not model.family.value:
        model = replace(model, family=last.model.family)
    if model.config is None:
        model = replace(model, config=last.model.config)
    source = Checkpoint(model, source.job)
    request = Request(weights_only=True, replicas=request.replicas, shared_copy=request.shared_copy)

    # transformers has one form for each family, so an export needs no example model to imitate.
    if last.job.library.value == TRANSFORMERS:
        return _convert_index(source, last.job, request, None, reader, notes).model
    library = find_building_library(last.model, last.job) if last.model.family.value else None
    if changes_library(model, source.job, library):
        if model.has_pipeline_keys:  # Libraries' forms are stated in the unpipelined model's keys.
            mp = source.job.mp.value
            unpipelined = replace(request, dst_pp=1, dst_vp=1, dst_mp=mp, dst_keys="model")
            source = _convert_index(source, source.job, unpipelined, None, reader, notes)
        if last.model.has_pipeline_keys:  # Unpipelined keys would show the library themselves.
            request = replace(request, dst_library=library)
    example = Example(last.model, last.job, is_last_source=True)
    request = replace(request, like=True)
    return _convert_index(source, last.job, request, example, reader, notes).model


def _convert_index(
    source: Checkpoint,
    pattern: Job,
    request: Request,
    example: Example | None,
    reader: Reader,
    notes: Notes,
) -> Checkpoint:
    """Converts the source's lazy tensors for a job like `pattern`, with the request's changes."""
    # No files are written for this job, so what would be assumed about them does not matter.
    job = choose_target_job(LAYOUTS[pattern.layout], source.model, pattern, request, Notes())
    plan = plan_conversion(source, job, request, example)
    wanted_steps: list[steps.Step] = [s for s in plan.steps if not isinstance(s, _UNWANTED_STEPS)]
    plan = dataclasses.replace(plan, steps=wanted_steps)
    result = run_plan(plan, source, request, reader, notes)
    return Checkpoint(result.model, result.job)


def _match_tied_head(weights: dict[str, Value], model: Model, last_model: Model) -> None:
    """Adds or drops the tied output layer in `weights`, to match the last source.

    Of two Hugging Face models with tied embeddings, only one may store that layer.
    """
    if not _is_tied(model) or not _is_tied(last_model):
        return
    if HEAD_KEY not in last_model.full_keys():
        weights.pop(HEAD_KEY, None)
    elif HEAD_KEY not in weights and last_model.family.value:
        tie = load_family(last_model.family.value).plain.file.tied
        table_ending = ".".join(tie.table.split(".")[-2:]) if tie else None
        for key in list(weights):
            if table_ending and key.endswith(table_ending):
                weights[HEAD_KEY] = weights[key]


def _is_tied(model: Model) -> bool:
    return model.has_tied_head or bool(read_tie_setting(model.config or {}))


def _check_keys_and_shapes(weights: dict[str, Value], last_model: Model) -> None:
    """Refuses the first key that differs, in the order of the last source's keys."""
    for key, parameter in last_model.parameters():
        if key not in weights:
            raise InputError(f"it lacks {key}")
        tensor = weights[key][0]  # This is the first tensor-parallel part.
        last_tensor = parameter.main_tensor
        is_of_same_kind = (tensor.dtype in FLOATS) == (last_tensor.dtype in FLOATS)
        if tensor.shape != last_tensor.shape or not is_of_same_kind:
            raise InputError(f"{key} is {tensor} in it, but {last_tensor} in the last source")
    last_keys = set(last_model.full_keys())
    for key in weights:
        if key not in last_keys:
            raise InputError(f"the last source lacks {key}")


def _check_architecture(model: Model, last_model: Model) -> None:
    """Refuses tensors that have the same shapes, but not the same meaning."""
    if model.heads and last_model.heads and model.heads != last_model.heads:
        raise InputError(
            f"it has {model.heads.query} attention heads and {model.heads.kv} for keys and values, "
            f"but the last source has {last_model.heads.query} and {last_model.heads.kv}"
        )
    family = model.family
    last_family = last_model.family
    if family.value != last_family.value and not family.is_assumed and not last_family.is_assumed:
        raise InputError(
            f"its family is {family.value}, but the last source's is {last_family.value}"
        )


def _doubt_other_settings(model: Model, last_model: Model, name: str, notes: Notes) -> None:
    """States an assumption if both configs have a setting, such as rope_theta, and disagree."""
    config = flatten_text_config(model.config or {})
    last_config = flatten_text_config(last_model.config or {})
    differences = []
    for key, last_value in last_config.items():
        value = config.get(key, last_value)
        if value != last_value and not is_setting_of_job(key):
            differences.append(f"{key} ({value!r} against {last_value!r})")
    if differences:
        text = (
            f"the last source's config suits {name} too, which has another {list_some(differences)}"
        )
        notes.assume(Doubt(text, "If not, leave that source out."))


def _pass_on_notes(source_notes: Notes, name: str, notes: Notes) -> None:
    """Reports an earlier source's assumptions and losses.

    Its notices are dropped, since they describe a target that is never written.
    """
    for assumption in source_notes.assumptions:
        text = f"in {name}, {assumption}"
        if text not in notes.assumptions:
            notes.assumptions.append(text)
    for loss in source_notes.losses:
        notes.add_loss(f"in {name}, {loss}")
