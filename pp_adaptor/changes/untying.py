"""Gives a tied model an output layer of its own, which starts as a copy of the word table."""

from __future__ import annotations

from msgspec.structs import replace

from ..conventions.config import TIE, tie_setting, with_setting
from ..conventions.names import is_temporary
from ..errors import InputError
from ..families import word_table
from ..families.catalog import TRANSFORMERS, family_of
from ..families.entries import tied_keys
from ..families.spelling import Spelling, plain_keys, spelling_of
from ..model.facts import Doubt
from ..model.job import Job
from ..model.model import Layer, Model, Parameter
from ..model.notes import Notes
from ..model.tensor import Tensor
from .adapters import holds_base, holds_lora

_DESCRIBE = "describe the model in a family file with a tied section, and pass that as --family."


def needs_untying(model: Model, source: Job, target: Job) -> bool:
    """Returns whether the config says untied, but the source's files hold a tied model."""
    if tie_setting(model.config or {}) is not False or not target.files.can_hold_full_model:
        return False
    if holds_lora(model) and not holds_base(model):
        return False
    family = family_of(model, target)
    if family and family.is_always_tied and target.library.value != TRANSFORMERS:
        return False
    if source.library.value != TRANSFORMERS:
        can_tie = family is not None and family.file.tied is not None
        return model.has_tied_head or (can_tie and has_shared_layers(model))
    spelling = spelling_of(model, source, family_of(model, source))
    return model.has_tied_head or _find_table_without_head(model, source, spelling) is not None


def has_shared_layers(model: Model) -> bool:
    return any(layer.shared_name for layer in model.layers)


def untie_as_configured(model: Model, job: Job, spelling: Spelling, notes: Notes) -> Model:
    """Follows a config that says untied. It leaves alone a pipeline, and what is untied already."""
    if not spelling.is_pytorch:
        keys = tied_keys(model, spelling.family)
        if keys and model.has_tied_head and not model.has_pipeline_keys:
            return untie_head(model, job, spelling, keys[0], notes)
        return model
    table_key = _find_table_without_head(model, job, spelling)
    if table_key is None:
        return replace(model, has_tied_head=False)
    if not model.has_tied_head:
        text = "the source is tied, since it has no output layer"
        notes.assume(Doubt(text, "If not, pass --config with the config of this very model."))
    return untie_head(model, job, spelling, table_key, notes)


def note_missing_head(model: Model, job: Job, notes: Notes) -> None:
    """Warns of a Hugging Face model that neither stores an output layer nor is tied."""
    family = family_of(model, job)
    if model.has_tied_head or family is None or family.file.tied is None:
        return
    is_tied = tie_setting(model.config or {})
    if is_tied is None:
        is_tied = family.file.tied.by_default
    if not is_tied and _find_table_without_head(model, job, spelling_of(model, job, family)):
        notes.add_notice(
            "warning: the source is not tied and has no output layer, so the target has none\n"
            f"If the model is tied, pass a --config whose {TIE} is true."
        )


def _find_table_without_head(model: Model, job: Job, spelling: Spelling) -> str | None:
    """Returns the table's key, if a Hugging Face model needs an output layer and stores none."""
    if word_table.lacks_output_layer(model.config or {}):
        return None
    tables = word_table.find_tables(model, spelling, plain_keys(model, job, spelling))
    if not tables or word_table.has_head_of_its_own(model, tables[0]):
        return None
    return tables[0]


def untie_head(
    model: Model,
    job: Job,
    spelling: Spelling,
    table_key: str,
    notes: Notes,
    *,
    is_head_named: bool = False,
) -> Model:
    """`is_head_named` says that an adapter has shown the output layer's key."""
    head_key = _find_head_key(model, spelling)
    parameters = dict(model.parameters())
    if spelling.family is None:
        _check_usual_head(model, table_key, is_head_named or head_key in parameters, notes)

    table = parameters[table_key]
    old_head = parameters.get(head_key)
    head = replace(table, key=head_key, tied_to="")
    if old_head:  # A later stage has a copy of its own, which is the one that it computes with.
        head = replace(head, key=old_head.key, state=table.state | old_head.state)
    if _holds_head_by_columns(spelling, head_key):
        head = _transpose_parameter(head)

    if old_head:
        model = model.map_parameters(lambda key, parameter: head if key == head_key else parameter)
    else:
        last = model.layers[-1]
        index = max(job.pipeline.entry_count.value - 1, last.index)
        model = model.replace_layers([*model.layers, Layer(index, last.stage, (head,))])
    notes.add_notice(f"the target is untied: {head_key} is a tensor apart from {table_key}")
    if head.is_trained:
        notes.add_loss("the table and the output layer now train apart, each from the same state")
    return _declare_untied(model)


def _find_head_key(model: Model, spelling: Spelling) -> str:
    if spelling.is_pytorch:
        return spelling.own(spelling.head)
    keys = tied_keys(model, spelling.family)
    if keys is None or model.has_pipeline_keys:
        raise InputError(
            "the output layer needs weights of its own, but it is a shared layer of a pipeline\n"
            "Convert the base with --dst_keys model first, and merge the adapter into that."
        )
    return keys[1]


def _check_usual_head(model: Model, table_key: str, is_named: bool, notes: Notes) -> None:
    if not word_table.can_have_usual_head(model, table_key, is_named):
        raise InputError(
            f"{table_key} and the output layer are one tensor, and must become two, but no family "
            f"says how this model holds an output layer of its own\nTo untie it, {_DESCRIBE}"
        )
    if not is_named:
        notes.assume(Doubt("the model's output layer is called lm_head", f"If not, {_DESCRIBE}"))


def _holds_head_by_columns(spelling: Spelling, head_key: str) -> bool:
    if spelling.is_pytorch or spelling.family is None:
        return False
    match = spelling.family.match(head_key)
    return match is not None and match.rule.split == "column"


def _transpose_parameter(parameter: Parameter) -> Parameter:
    """Each tensor rank keeps its words, which become its columns."""
    axis = None if parameter.axis is None else 1 - parameter.axis
    return replace(parameter.map_tensors(Tensor.transpose), axis=axis)


def _declare_untied(model: Model) -> Model:
    def forget_name(_: str, parameter: Parameter) -> Parameter:
        return parameter if is_temporary(parameter.name) else replace(parameter, name="")

    config = model.config
    if config is not None:
        config = with_setting(config, TIE, False) | {TIE: False}
    # The job now builds one more tensor, so its family has to name them all anew.
    return replace(model.map_parameters(forget_name), config=config, has_tied_head=False)
