"""Makes checkpoints whole for `stats` and `diff`, which must accept more than a conversion does.

These commands diagnose unhealthy checkpoints, so they accept copies of a tensor that disagree.

They also work without a *family*, which says how tensor parallelism (mp) splits each tensor of an
architecture, since no statistic depends on the order of the elements. They only need to know
whether the ranks hold *parts* of a tensor or copies of it, and the values show that.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from msgspec.structs import replace

from ..changes.editing import drop_parameters
from ..conventions.config import read_tie_setting
from ..conventions.names import is_semi_automatic
from ..errors import NAME_THE_FAMILY, InputError, list_some
from ..extract import Extraction
from ..families.catalog import TRANSFORMERS, load_job_family
from ..families.family import HEAD_KEY
from ..measuring.blocks import cut_alike
from ..model.comparing import measure_drift
from ..model.dtypes import FLOAT4_PAIR
from ..model.facts import Doubt, assumed, proved
from ..model.model import Parameter
from ..model.notes import Notes
from ..model.tensor import Tensor, stack
from ..model.values import Reader
from ..segment.replicas import TOLERATED_DRIFT, Replicas
from .whole_tensors import WholeModel, bring_to_one_form, make_whole, merge_ties

_SAMPLE_LENGTH = 1 << 16
"""The first this many values of the ranks' tensors are compared, to tell parts from copies."""


class _UncomparedReplicas(Replicas):
    """This takes the first of the trained copies of a tied weight, without reading them all."""

    def merge_copies(self, label: str, copies: Sequence[Tensor]) -> Tensor:
        return copies[0]


def make_models_to_measure(sources: Sequence[Extraction], notes: Notes) -> list[WholeModel]:
    """Returns the checkpoints as whole tensors, all with the keys and shapes of the first.

    If the mp parts cannot be joined, but all the checkpoints are split alike, the parts are stacked
    instead.
    """
    step_notes = Notes()
    with Reader() as reader:
        sources = [_take_one_copy_of_ties(source, reader) for source in sources]
        sources = _drop_unmatched_tied_heads(sources, notes)
        try:
            models = _make_whole_in_one_form(sources, reader, step_notes)
        except InputError as error:
            if not _are_split_alike(sources):
                raise
            if sources[0].job.mp.value > 1:
                notes.assume(_doubt_stacking(error))
            step_notes = Notes()
            sources = _stack_parts(sources, reader)
            try:
                models = _make_whole_in_one_form(sources, reader, step_notes)
            except InputError:
                raise error from None  # The first error has the model's own keys and shapes.
    _pass_on_notes(sources, step_notes, notes)
    return [_drop_packed_tensors(model, notes) for model in models]


def _make_whole_in_one_form(
    sources: Sequence[Extraction], reader: Reader, notes: Notes
) -> list[WholeModel]:
    models = [make_whole(source, reader, notes, replicas="first") for source in sources]
    if len(models) == 1:
        return models
    return bring_to_one_form(models, _choose_pattern(models), reader, notes)


def _choose_pattern(models: Sequence[WholeModel]) -> WholeModel:
    """Returns the first model, or else an export, if nothing can be imported into the first."""
    family = load_job_family(*models[0].checkpoint)
    if family and family.file.huggingface is None and family.file.export_only:
        for model in models:
            if model.checkpoint.job.library.value == TRANSFORMERS:
                return model
    return models[0]


def _are_split_alike(sources: Sequence[Extraction]) -> bool:
    """Tells whether each rank holds the same elements of a tensor in all the checkpoints."""
    split_schemes = set()
    for source in sources:
        # Two libraries may order a fused weight differently. Without a family the library is not
        # really known: it is only the layout's default, so it is not compared.
        library = source.job.library.value if source.model.family.value else ""
        split_schemes.add((source.job.mp.value, library, is_semi_automatic(source.model)))
    return len(split_schemes) == 1


def _drop_unmatched_tied_heads(sources: Sequence[Extraction], notes: Notes) -> list[Extraction]:
    """Leaves out the tied output layer of a Hugging Face model, unless all the others store it."""
    if all(_stores_tied_head(source) for source in sources):
        return list(sources)
    kept_sources = []
    for source in sources:
        if _stores_tied_head(source):
            notes.add_notice(f"{HEAD_KEY} is left out, since it is tied to the word table")
            model = drop_parameters(source.model, lambda key: key == HEAD_KEY)
            source = dataclasses.replace(source, model=model)
        kept_sources.append(source)
    return kept_sources


def _stores_tied_head(source: Extraction) -> bool:
    model = source.model
    is_tied = model.has_tied_head or bool(read_tie_setting(model.config or {}))
    return is_tied and source.job.library.value == TRANSFORMERS and HEAD_KEY in model.full_keys()


def _pass_on_notes(sources: Sequence[Extraction], step_notes: Notes, notes: Notes) -> None:
    """Copies to `notes` those notes of the conversion steps that affect the statistics.

    The steps' notices are dropped, since they only give advice about a written target.
    """
    for loss in step_notes.losses:  # These tell of copies that have drifted apart.
        notes.add_notice(loss)
    forms = {
        (source.job.mp.value, source.job.library.value, source.model.has_pipeline_keys)
        for source in sources
    }
    if len(forms) > 1:
        new_texts = [text for text in step_notes.assumptions if text not in notes.assumptions]
        notes.assumptions += new_texts
        return
    # Within one form, a wrong guess at a fused order or at a library changes no figure.
    for source in sources:
        notes.rely_on(source.job.pipeline.is_whole)
        notes.rely_on(source.job.experts)
        if source.job.mp.value > 1:  # The family says which tensors are split.
            notes.rely_on(source.model.family)


def _take_one_copy_of_ties(source: Extraction, reader: Reader) -> Extraction:
    replicas = _UncomparedReplicas(reader, choice="first", notes=Notes())
    return dataclasses.replace(source, model=merge_ties(source.model, replicas, Notes()))


def _doubt_stacking(error: InputError) -> Doubt:
    reason = error.problems[0].splitlines()[0]
    text = (
        "the tensor ranks hold copies of a tensor where their values agree to "
        f"{TOLERATED_DRIFT:.0%}, and else parts of it, since {reason}"
    )
    remedy = f"If that is wrong for a tensor, so are its norm and its counts. {NAME_THE_FAMILY}"
    return Doubt(text, remedy)


def _stack_parts(sources: Sequence[Extraction], reader: Reader) -> list[Extraction]:
    """Returns the checkpoints at mp=1 and without a family, with mp parts stacked on a new axis."""
    # The parts of a bias that is still zero look like copies. So a tensor counts as split if it
    # looks split in any of the checkpoints.
    split_keys = {
        key
        for source in sources
        for key, parameter in source.model.parameters()
        if _has_parts(parameter, reader)
    }

    def stack_parameter(key: str, parameter: Parameter) -> Parameter:
        if key in split_keys and parameter.part_count > 1:
            parameter = parameter.map_values(lambda parts: (stack(parts),))
        # Each value is now one stacked tensor, or the ranks' copies, of which the first is kept.
        state = {role: value[:1] for role, value in parameter.state.items()}
        return replace(parameter, state=state, axis=None, copies=())

    stacked_sources = []
    for source in sources:
        model = replace(source.model.map_parameters(stack_parameter), family=assumed(""))
        job = source.job.replace_parallelism(mp=proved(1))
        stacked_sources.append(dataclasses.replace(source, model=model, job=job))
    return stacked_sources


def _has_parts(parameter: Parameter, reader: Reader) -> bool:
    if parameter.axis is not None:  # The files record the split.
        return True
    for role, parts in parameter.state.items():
        if not parameter.is_elementwise(role):
            continue
        first_sample, *other_samples = next(cut_alike(parts, _SAMPLE_LENGTH))
        for sample in other_samples:
            drift = measure_drift(reader, first_sample, sample)
            if not drift.difference <= TOLERATED_DRIFT * drift.magnitude:  # A NaN is a difference.
                return True
    return False


def _drop_packed_tensors(model: WholeModel, notes: Notes) -> WholeModel:
    packed_keys = [
        key
        for key, tensor_by_role in model.tensors.items()
        if any(tensor.dtype == FLOAT4_PAIR for tensor in tensor_by_role.values())
    ]
    if not packed_keys:
        return model
    notes.add_notice(f"4-bit tensors are not measured: {list_some(packed_keys)}")
    tensors = dict(model.tensors)
    for key in packed_keys:
        del tensors[key]
    return dataclasses.replace(model, tensors=tensors)
