"""Gives a tied model an output layer of its own, which starts as a copy of the embedding table.

In a *tied* model, the embedding table (the *table*) and the output layer (the *head*) are one
tensor. A Hugging Face model then stores only the table, and a Paddle pipeline has it as a *shared
layer*, with a copy on each stage that uses it. A `Spelling` says how one library names, fuses and
transposes the model's weights, and a *family* describes the architecture. A parameter's `state` is
all of its tensors: the weight and the optimizer's.

`model.has_tied_head` is not set for every tied model: a missing head or a shared layer may be the
only sign of a tie. A job's fields, such as `library`, wrap their values, and `.value` unwraps them.
"""

from __future__ import annotations

from msgspec.structs import replace

from ..conventions.config import TIE_KEY, read_tie_setting, replace_text_setting
from ..conventions.names import is_temporary
from ..errors import InputError
from ..families import word_table
from ..families.catalog import TRANSFORMERS, load_job_family
from ..families.entries import find_table_and_head_keys
from ..families.family import HEAD_KEY
from ..families.spelling import Spelling, find_plain_keys, find_spelling
from ..model.facts import Doubt
from ..model.job import Job
from ..model.model import Layer, Model, Parameter
from ..model.notes import Notes
from ..model.tensor import Tensor
from .adapters import has_base_weights, has_lora

_DESCRIBE_THE_TIE = (
    "describe the model in a family file with a tied section, and pass that as --family."
)


def needs_untying(model: Model, source: Job, target: Job) -> bool:
    """Returns whether the config says untied, but the source's files hold a tied model."""
    is_configured_untied = read_tie_setting(model.config or {}) is False
    if not is_configured_untied or not _can_be_untied(model, target):
        return False
    if model.has_tied_head:
        return True
    if source.library.value == TRANSFORMERS:
        # In Hugging Face files, a table without a head implies a tie.
        spelling = find_spelling(model, source, load_job_family(model, source))
        return _find_table_without_head(model, source, spelling) is not None
    # In a pipeline, a shared layer implies a tie if the architecture supports one.
    family = load_job_family(model, target)
    can_tie = family is not None and family.file.tied is not None
    return can_tie and any(layer.shared_name for layer in model.layers)


def _can_be_untied(model: Model, target: Job) -> bool:
    """Returns whether the target holds a full model, in a library that can build it untied."""
    if not target.files.can_hold_full_model:
        return False
    is_adapter_only = has_lora(model) and not has_base_weights(model)
    if is_adapter_only:
        return False
    family = load_job_family(model, target)
    if family is None or target.library.value == TRANSFORMERS:
        return True
    return not family.is_always_tied


def untie_as_configured(model: Model, job: Job, spelling: Spelling, notes: Notes) -> Model:
    """Unties a model whose config says untied. A pipeline and an untied model stay as they are."""
    if spelling.is_pytorch:
        return _untie_transformers_model(model, job, spelling, notes)
    keys = find_table_and_head_keys(model, spelling.family)
    if keys is None or not model.has_tied_head or model.has_pipeline_keys:
        return model
    table_key, _ = keys
    return untie_head(model, job, spelling, table_key, notes)


def _untie_transformers_model(model: Model, job: Job, spelling: Spelling, notes: Notes) -> Model:
    table_key = _find_table_without_head(model, job, spelling)
    if table_key is None:
        return replace(model, has_tied_head=False)
    if not model.has_tied_head:
        text = "the source is tied, since it has no output layer"
        notes.assume(Doubt(text, "If not, pass --config with the config of this very model."))
    return untie_head(model, job, spelling, table_key, notes)


def note_missing_head(model: Model, job: Job, notes: Notes) -> None:
    """Warns of a Hugging Face model that neither stores an output layer nor is tied."""
    family = load_job_family(model, job)
    if model.has_tied_head or family is None or family.file.tied is None:
        return
    is_tied = read_tie_setting(model.config or {})
    if is_tied is None:
        is_tied = family.file.tied.by_default
    if is_tied:
        return
    if _find_table_without_head(model, job, find_spelling(model, job, family)):
        notes.add_notice(
            "warning: the source is not tied and has no output layer, so the target has none\n"
            f"If the model is tied, pass a --config whose {TIE_KEY} is true."
        )


def _find_table_without_head(model: Model, job: Job, spelling: Spelling) -> str | None:
    """Returns the table's key, if a Hugging Face model needs an output layer and stores none."""
    is_headless_class = word_table.lacks_output_layer(model.config or {})
    if is_headless_class or HEAD_KEY in model.full_keys():
        return None
    table_keys = word_table.find_tables(model, spelling, find_plain_keys(model, job, spelling))
    if not table_keys or word_table.has_head_of_its_own(model, table_keys[0]):
        return None
    return table_keys[0]


def untie_head(
    model: Model,
    job: Job,
    spelling: Spelling,
    table_key: str,
    notes: Notes,
    *,
    is_head_named: bool = False,
) -> Model:
    """Makes the output layer a tensor of its own, with the table's values and optimizer state.

    `is_head_named` says that an adapter has shown the output layer's key, so it is no guess.
    """
    head_key = _find_head_key(model, spelling)
    parameters = dict(model.parameters())
    if spelling.family is None:
        is_key_known = is_head_named or head_key in parameters
        _check_head_without_family(model, table_key, is_key_known, notes)

    table = parameters[table_key]
    old_head = parameters.get(head_key)
    head = replace(table, key=head_key, tied_to="")
    if old_head:
        # The last stage saved its own copy of the tied tensor, and computes with that copy. So the
        # copy's tensors win, and the table supplies only those that the copy lacks.
        head = replace(head, key=old_head.key, state=table.state | old_head.state)
    if _is_head_transpose_of_table(spelling, head_key):
        head = _transpose_parameter(head)

    if old_head:
        model = _replace_parameter(model, head_key, head)
    else:
        model = _append_head_layer(model, job, head)
    notes.add_notice(f"the target is untied: {head_key} is a tensor apart from {table_key}")
    if head.is_trained:
        notes.add_loss("the table and the output layer now train apart, each from the same state")
    return _declare_untied(model)


def _find_head_key(model: Model, spelling: Spelling) -> str:
    if spelling.is_pytorch:
        return spelling.spell_key(spelling.output_layer_key)
    keys = find_table_and_head_keys(model, spelling.family)
    if keys is None or model.has_pipeline_keys:
        raise InputError(
            "the output layer needs weights of its own, but it is a shared layer of a pipeline\n"
            "Convert the base with --dst_keys model first, and merge the adapter into that."
        )
    _, head_key = keys
    return head_key


def _check_head_without_family(
    model: Model, table_key: str, is_key_known: bool, notes: Notes
) -> None:
    """Refuses a model whose output layer cannot be an ordinary lm_head, or assumes that it is."""
    if not word_table.can_untie_as_lm_head(model, table_key, is_key_known):
        raise InputError(
            f"{table_key} and the output layer are one tensor, and must become two, but no family "
            "says how this model holds an output layer of its own\n"
            f"To untie it, {_DESCRIBE_THE_TIE}"
        )
    if not is_key_known:
        text = "the model's output layer is called lm_head"
        notes.assume(Doubt(text, f"If not, {_DESCRIBE_THE_TIE}"))


def _is_head_transpose_of_table(spelling: Spelling, head_key: str) -> bool:
    """Returns whether the library's untied output layer is [hidden, vocabulary]."""
    if spelling.is_pytorch or spelling.family is None:
        return False
    match = spelling.family.match(head_key)
    # Tensor parallelism splits a head by vocabulary, so a column split puts that axis last.
    return match is not None and match.rule.split == "column"


def _transpose_parameter(parameter: Parameter) -> Parameter:
    """Transposes a matrix and its optimizer state, and with them the axis that mp splits."""
    parameter = replace(parameter.map_tensors(Tensor.transpose), split=None)
    if parameter.axis is None:
        return parameter
    other_axis = 1 - parameter.axis
    return replace(parameter, axis=other_axis)


def _replace_parameter(model: Model, replaced_key: str, replacement: Parameter) -> Model:
    def replace_at_key(key: str, parameter: Parameter) -> Parameter:
        if key == replaced_key:
            return replacement
        return parameter

    return model.map_parameters(replace_at_key)


def _append_head_layer(model: Model, job: Job, head: Parameter) -> Model:
    """Adds the output layer as the last entry in the pipeline's list of layers."""
    last_layer = model.layers[-1]
    index = max(job.pipeline.entry_count.value - 1, last_layer.index)
    return model.replace_layers([*model.layers, Layer(index, last_layer.stage, (head,))])


def _declare_untied(model: Model) -> Model:
    """Marks the model and its config as untied, and forgets the tensor names.

    A tensor name, such as `linear_6.w_0`, is numbered in the order in which the job builds its
    layers. The job now builds one more tensor, so all names are given anew later.
    """

    def forget_name(_: str, parameter: Parameter) -> Parameter:
        if is_temporary(parameter.name):  # Such a name, as a buffer has, comes from no layer.
            return parameter
        return replace(parameter, name="")

    config = model.config
    if config is not None:
        # A config with a nested text_config needs the setting both there and at the top.
        config = replace_text_setting(config, TIE_KEY, False) | {TIE_KEY: False}
    return replace(model.map_parameters(forget_name), config=config, has_tied_head=False)
