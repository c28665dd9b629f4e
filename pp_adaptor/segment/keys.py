"""Turns a PipelineLayer's keys into the unpipelined model's, and back.

A PipelineLayer is a list of *entries*, and each of its keys starts with an entry's index, as in
`3.linear1.weight`. The unpipelined model has the same weight as `gpt.layers.2.linear1.weight`. The
model's *family*, which describes its architecture, says which entry is which sublayer.

A *block* is an entry that is a transformer layer, and a `Layer` holds one entry's parameters.

A pipeline ties its output layer, or *head*, to the embedding table through a *shared layer*, which
two entries use. An unpipelined model has no key for a tied head, unless it comes from a library
that has a Trainer, such as PaddleNLP. "Model keys" are the unpipelined model's keys.

A `Job` holds a checkpoint's settings. Each is a `.value` that is marked with how it is known, such
as `proved` or `assumed`. `replicas` compares and merges the copies of a tensor.
"""

from __future__ import annotations

from msgspec.structs import replace

from ..conventions import cuts
from ..conventions.keys import make_entry_layer
from ..errors import InputError
from ..evidence import model_keys
from ..evidence.family import map_libraries_to_roots
from ..evidence.pipeline_keys import collect_shared_uses
from ..families import entries
from ..families.catalog import load_job_family, load_libraries
from ..families.entries import PIPELINE_ADVICE
from ..families.family import Family
from ..model.facts import Doubt, assumed, proved
from ..model.job import Job
from ..model.model import Layer, Model, Parameter
from ..model.notes import Notes
from .replicas import Replicas
from .ties import add_tied_head_key, merge_shared_layers, merge_tied_weights
from .work import Checkpoint


def convert_keys(
    model: Model, source: Job, target: Job, replicas: Replicas, notes: Notes
) -> Checkpoint:
    """Gives the model the target's kind of keys. Its layers stay on the source's stages."""
    # `rely_on` returns the value, and tells the user if that value is only assumed.
    style = notes.rely_on(target.key_style)
    family = load_job_family(model, source)
    if style == "pipeline":
        if model.has_pipeline_keys:
            return Checkpoint(model, source)
        notes.rely_on(model.family)
        family = _require_pipeline_family(family, "as a pipeline")
        return _convert_to_pipeline_keys(model, source, family, replicas, notes)

    if model.has_pipeline_keys:
        # The style "model if known" keeps the pipeline's keys if the family cannot translate them.
        if style == "model if known" and not _are_model_keys_known(model, source, family):
            return Checkpoint(model, source)
        family = _require_pipeline_family(family, "without a pipeline")
        notes.rely_on(model.family)
        _note_assumed_library(model, source, family, notes)
        model, source = _convert_to_model_keys(model, source, family, replicas, notes)
    if _needs_tied_head_key(model, source, target):
        model = add_tied_head_key(model, source)
    return Checkpoint(model, source)


def _require_pipeline_family(family: Family | None, form: str) -> Family:
    """Returns the family if it describes a pipeline. `form` ends the message of the refusal."""
    if family is None or not family.file.pipeline:
        raise InputError(f"no family says what keys this model has {form}\n{PIPELINE_ADVICE}")
    return family


def _are_model_keys_known(model: Model, job: Job, family: Family | None) -> bool:
    """Tells whether the family gives an unpipelined key to everything in this pipeline."""
    if family is None or not family.file.pipeline:
        return False
    try:
        return bool(entries.find_unpipelined_keys(model, job.pipeline.blocks.value, family))
    except InputError:
        return False


def _note_assumed_library(model: Model, job: Job, family: Family, notes: Notes) -> None:
    """Reports the library as an assumption, if libraries give this model different key prefixes."""
    if job.is_library_settled:  # It is not a guess, or it is the default for a Trainer's files.
        return
    roots = set(map_libraries_to_roots(model).values())
    if len(roots) > 1:
        text = f"the model is {family.library.title}'s, whose keys start with {family.file.root}"
        notes.assume(Doubt(text, "If not, pass --src_library."))


def _needs_tied_head_key(model: Model, source: Job, target: Job) -> bool:
    """Tells whether the target's model would have a key of its own for a tied output layer."""
    # The target must run its library's own model classes, and not just have keys like theirs.
    # Those classes list a tied head if the library has a Trainer.
    if target.uses_library_classes and load_libraries()[target.library.value].trainer:
        return True
    # A model with a config comes from a library, whose models list a tied head. But if the file
    # format (the layout) does not change, the target keeps the keys that the source was saved with.
    return model.config is not None and source.layout != target.layout


def _convert_to_model_keys(
    model: Model, job: Job, family: Family, replicas: Replicas, notes: Notes
) -> Checkpoint:
    notes.refuse_if_contradicted(job.pipeline.blocks)
    model = merge_shared_layers(model, replicas, notes, across_stages=True)
    new_keys_by_index = entries.find_unpipelined_keys(model, job.pipeline.blocks.value, family)
    # The only layers that get no keys are a shared layer's later uses.
    has_tied_head = any(layer.index not in new_keys_by_index for layer in model.layers)
    if has_tied_head and not family.file.tied:
        raise InputError(
            f"the pipeline has a shared layer, but {family.name} ties no weights\n{PIPELINE_ADVICE}"
        )
    parameters_by_stage = _rename_parameters(model, new_keys_by_index, job.pp.value)
    model = replace(model, has_pipeline_keys=False, has_tied_head=has_tied_head)
    # Without a PipelineLayer there is no DualPipeV schedule, and no entry uses a shared layer.
    job = job.replace_pipeline(is_dualpipe=proved(False), shared_uses=proved({}))
    model, job = model_keys.decode_model_keys(model, job, parameters_by_stage, family)
    return Checkpoint(model, job)


def _rename_parameters(
    model: Model, new_keys_by_index: dict[int, list[str]], pp: int
) -> list[list[Parameter]]:
    """Returns each stage's parameters under their new keys, without the layers that have none."""
    layers = [layer for layer in model.layers if layer.index in new_keys_by_index]
    new_key_by_old_key = {}
    for layer in layers:
        for parameter, new_key in zip(layer.parameters, new_keys_by_index[layer.index]):
            new_key_by_old_key[layer.prefix + parameter.key] = new_key

    parameters_by_stage: list[list[Parameter]] = [[] for _ in range(pp)]
    for layer in layers:
        for parameter, new_key in zip(layer.parameters, new_keys_by_index[layer.index]):
            tied_to = new_key_by_old_key.get(parameter.tied_to, "")
            renamed = replace(parameter, key=new_key, tied_to=tied_to)
            parameters_by_stage[layer.stage].append(renamed)
    return parameters_by_stage


def _convert_to_pipeline_keys(
    model: Model, job: Job, family: Family, replicas: Replicas, notes: Notes
) -> Checkpoint:
    table_key = None
    tied_keys = entries.find_table_and_head_keys(model, family)
    if model.has_tied_head and tied_keys:  # `tied_keys` is None if the family cannot tie its head.
        table_key, head_key = tied_keys
        model = _drop_tied_head_key(model, head_key, replicas, notes)

    layers = _make_pipeline_entries(model, job, family, table_key)
    # Each layer's position in the list becomes the index of its entry.
    blocks = tuple(
        position
        for position, layer in enumerate(model.layers)
        if layer.index in job.pipeline.blocks.value
    )
    job = _describe_new_pipeline(job, layers, blocks)
    notes.rely_on(job.pipeline.entry_count)
    return Checkpoint(replace(model, layers=tuple(layers), has_pipeline_keys=True), job)


def _drop_tied_head_key(model: Model, head_key: str, replicas: Replicas, notes: Notes) -> Model:
    """Merges the tied head's tensors into the embedding table's, and removes the head's key."""
    # `merge_tied_weights` merges only within a stage, so it is shown all layers on stage 0.
    on_one_stage = model.replace_layers(replace(layer, stage=0) for layer in model.layers)
    merged_model = merge_tied_weights(on_one_stage, replicas, notes)
    layers = []
    for layer, merged_layer in zip(model.layers, merged_model.layers):
        parameters = [p for p in merged_layer.parameters if p.key != head_key]
        if parameters:
            layers.append(layer.replace_parameters(parameters))
    return model.replace_layers(layers)


def _make_pipeline_entries(
    model: Model, job: Job, family: Family, table_key: str | None
) -> list[Layer]:
    """Makes an entry of each layer. The layer that has `table_key` becomes a shared layer.

    `table_key` is the embedding table's key if the head is tied to that table, and otherwise None.
    """
    # The stem is what comes before a block's number in its keys, such as `gpt.layers`.
    block_stem = entries.find_block_stem(model.full_keys(), family)
    entries_before_blocks, entries_after_blocks = entries.list_outer_entries(family, block_stem)
    outer_entries = [*entries_before_blocks, *entries_after_blocks]
    layers = []
    for index, layer in enumerate(model.layers):
        parameters = layer.parameters
        shared_name = ""
        if family.file.tied and any(parameter.key == table_key for parameter in parameters):
            shared_name = family.file.tied.shared
        if layer.index not in job.pipeline.blocks.value:
            parameters = tuple(
                entries.move_into_entry(p, outer_entries, family) for p in parameters
            )
        layers.append(make_entry_layer(index, layer.stage, parameters, shared_name))

    shared_layers = [layer for layer in layers if layer.shared_name]
    if shared_layers:  # The last entry uses the embedding table again, as the output layer.
        layers.append(replace(shared_layers[0], index=len(layers), has_forward_func=True))
    return layers


def _describe_new_pipeline(job: Job, layers: list[Layer], blocks: tuple[int, ...]) -> Job:
    """Returns the job with a pipeline of these layers, and assumes that it has no other entries.

    An entry without parameters, such as a function, would raise the index in every later entry's
    keys. An unpipelined source cannot show whether the job has one.
    """
    outer_names = [
        layer.shared_name or layer.parameters[0].key
        for layer in layers
        if layer.index not in blocks
    ]
    text = f"the pipeline has no entries but {len(blocks)} blocks and: {', '.join(outer_names)}"
    # The cuts are the stage boundaries. They are inferred without a tied head's entry (the one with
    # `has_forward_func`), since that is a copy of the embedding's entry, stage included.
    places = [(layer.index, layer.stage) for layer in layers if not layer.has_forward_func]
    return job.replace_pipeline(
        entry_count=assumed(len(layers), text, "If it has others, pass --model or --like."),
        blocks=proved(blocks),
        shared_uses=assumed(collect_shared_uses(layers)),
        cuts=proved(cuts.infer_cuts_from_stages(places, job.pp.value, len(layers))),
    )
