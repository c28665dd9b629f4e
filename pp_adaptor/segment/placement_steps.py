"""The steps that assign layers to the target's stages, and give them its keys and tensor names.

A parameter's *key* is its place in the state dict. Its *tensor name*, such as `linear_6.w_0`, comes
from a counter in the process that builds it, so it changes when the layer moves to another stage.
An *example* is the model as the target job holds it, which shows the stages, keys and names. A
*block* is a transformer layer. A *shared layer* is used at several places of a pipeline, as a tied
embedding is.

Each step updates `work`, the state of the conversion. `work.is_rebuilt` means that an earlier step
has converted the model to another library's form. `work.source` and `work.target` describe the two
jobs, whose inferred fields keep their result in `.value`. `work.replicas` compares and merges the
copies that several ranks have of one tensor.
"""

from __future__ import annotations

from msgspec.structs import replace

from ..errors import InputError
from ..evidence.family import choose_default_library
from ..evidence.fused_orders import doubt_fused_orders
from ..evidence.names import TensorNamer, clear_tensor_names
from ..families.catalog import load_job_family, load_libraries
from ..families.classifiers import is_classifier
from ..families.family import Family
from ..families.pipe_entries import sort_in_pipe_order
from ..model import steps
from ..model.facts import assumed
from ..model.job import Job
from ..model.model import Layer, Model
from ..model.notes import Notes
from . import keys, ties
from .example import Example
from .example_filling import ExampleFiller, take_pipeline_from_example
from .example_form import orient_head_like_example
from .example_lora import select_tensors_to_fill
from .stages import StageCutter
from .using_splits import forget_splits
from .work import Checkpoint, Work


def convert_key_style(step: steps.SpellKeys, work: Work) -> None:
    """Gives the model the target's kind of keys: a PipelineLayer's, or the unpipelined model's."""
    _assume_source_has_all_stages(work)
    work.model, work.source = keys.convert_keys(
        work.model, work.source, work.target, work.replicas, work.notes
    )


def place_on_stages(step: steps.PlaceOnStages, work: Work) -> None:
    """Cuts the pipeline, names the tensors, and merges the copies that now share a stage."""
    _assume_source_has_all_stages(work)
    job = _choose_pipeline_library(work)
    # After a rebuild, `work.source.library` already says the target's library.
    has_same_library = work.source.library.value == job.library.value and not work.is_rebuilt
    cutter = StageCutter(
        work.model,
        work.source,
        step.segment_method,
        step.pipe_settings,
        has_same_keys=work.model.has_pipeline_keys == work.had_pipeline_keys,
        has_same_library=has_same_library,
        uses_names=_uses_tensor_names(work),
        notes=work.notes,
    )
    model, job, pipe_cut = cutter.cut_model(job)
    _warn_of_classifier_in_pipeline(job, work)
    model, job = _name_tensors(model, job, work)
    # A library's own pipeline class, such as LlamaForCausalLMPipe, may have entries that the model
    # lacks, such as empty layers for padding. `pipe_cut` then holds that class's list of entries.
    # Each layer takes its index from there, so the report of the stages counts as the job does.
    if pipe_cut:
        model, job = pipe_cut.number_layers(model, job)

    # A layout of whole tensors, such as flex, stores one tensor for each key. All stages' copies of
    # a shared layer have the same key, and so must become one. With vp > 1 they stay apart, since
    # each use also has a key of its own, which starts with the index at which its chunk begins.
    has_one_copy = job.files.has_whole_tensors and job.vp.value == 1
    model = ties.merge_shared_layers(model, work.replicas, work.notes, across_stages=has_one_copy)
    work.model = ties.merge_tied_weights(model, work.replicas, work.notes)
    work.target = job


def _warn_of_classifier_in_pipeline(job: Job, work: Work) -> None:
    """Warns that a library has no Pipe class for a classifier.

    A source with several stages gets no warning, since it shows that the user has such a class.
    """
    if job.pp.value == 1 or work.source.pp.value > 1:
        return
    library = load_libraries()[job.library.value]
    if library.trainer and is_classifier(work.model, work.family):
        work.notes.add_notice(
            f"warning: {library.title} has no Pipe class for a classifier, so at pp={job.pp.value} "
            "the job needs one of your own, which ends the last stage with the classifier's layer"
        )


def _assume_source_has_all_stages(work: Work) -> None:
    """Tells the user if a stage may be missing, and refuses if the files show that one is."""
    work.notes.rely_on(work.source.pipeline.is_whole)


def _uses_tensor_names(work: Work) -> bool:
    """Tells whether the target will have optimizer state that its job finds by tensor name."""
    has_state = work.model.has_optimizer and work.keeps_optimizer
    return has_state and work.target.files.finds_state_by_name


def _choose_pipeline_library(work: Work) -> Job:
    """Returns the target job, with a library that has no Trainer if the keys now call for one.

    A library with a Trainer, such as PaddleNLP, does train pipelines, but saves them under the
    unpipelined model's keys. So a model that has just been given a PipelineLayer's keys is meant
    for another library. The choice matters because libraries build the same layer from different
    classes, and tensor names come from the class.
    """
    job = work.target
    is_new_pipeline = work.model.has_pipeline_keys and not work.had_pipeline_keys
    if is_new_pipeline and load_libraries()[job.library.value].trainer:
        return job.replace_library(assumed(choose_default_library(work.model, trainer=False)))
    return job


def _name_tensors(placed_model: Model, job: Job, work: Work) -> Checkpoint:
    """Names the tensors of the model on its new stages. `work` still has it on the old ones."""
    # The namer learns the counters from the old names, so it needs the layers in the order in which
    # the source job built them. That is not always the order of their keys.
    source_model = sort_in_pipe_order(work.model, work.source)
    namer = TensorNamer(source_model, work.source, work.notes)
    # The target's manifest keeps what was learned, such as whether counters restart on each stage.
    job = namer.numbering.record_in_job(job)
    if _uses_tensor_names(work):
        return Checkpoint(namer.name_tensors(placed_model, job), job)
    # This job looks nothing up by tensor name. So the namer's assumptions are not reported, and if
    # it cannot work the names out, the tensors go without names instead of being refused.
    namer.notes = Notes()
    try:
        return Checkpoint(namer.name_tensors(placed_model, job), job)
    except InputError:
        return Checkpoint(clear_tensor_names(placed_model), job)


def keep_own_stage(step: steps.KeepOwnStage, work: Work) -> None:
    """Narrows the source to what one running rank needs, so that it reads no other stage's bytes.

    This step is planned only when a training job loads a checkpoint directly, with `resume`.
    Only other stages' blocks are dropped. The layers outside the blocks stay, as they may be tied
    to this stage's layers, or be needed to pair the source's tensors with the example's.
    """
    if work.example is None:
        return
    is_on_own_stage = work.example.make_layer_filter(work.model, work.source)
    block_indexes = set(work.source.pipeline.blocks.value)
    tied_keys = {parameter.tied_to for _, parameter in work.model.parameters()}

    def is_needed(layer: Layer) -> bool:
        if layer.index not in block_indexes or is_on_own_stage(layer):
            return True
        for parameter in layer.parameters:
            if parameter.tied_to or layer.prefix + parameter.key in tied_keys:
                return True
        return False

    work.model = work.model.replace_layers(filter(is_needed, work.model.layers))


def fill_example(step: steps.FillExample, work: Work) -> None:
    """Puts the source's values into the example's layers, under its keys and tensor names."""
    example = work.example
    if example is None:
        return
    model = work.model
    if work.is_rebuilt:
        model = _fit_rebuilt_model(model, example, work)
    example = select_tensors_to_fill(example, model, work.keeps_optimizer, work.notes)
    filler = ExampleFiller(
        model, work.source, example, work.keeps_optimizer, work.replicas, work.notes
    )
    work.model = filler.fill_model()
    work.target = take_pipeline_from_example(work.target, example)


def _fit_rebuilt_model(model: Model, example: Example, work: Work) -> Model:
    """Allows for an example that is the user's own code, though the model has a library's form.

    Such code may order q, k and v differently within a fused weight. No shape shows that, so the
    library's order is reported as an assumption. It may also store the output layer transposed.
    """
    _refuse_other_fused_order(model, work.family, example)
    # From here on, what counts is whether the example is known to be built as the library's model.
    model = replace(model, follows_family=example.model.follows_family)
    # A proved split shows how a whole tensor is divided, and not how its parts are arranged.
    doubt_fused_orders(forget_splits(model), work.family, work.notes)
    return orient_head_like_example(model, work.family, example)


def _refuse_other_fused_order(model: Model, family: Family | None, example: Example) -> None:
    """Refuses an example of a family that takes no imports, and fuses a weight in another order.

    The shapes are the same in any order, so nothing later would notice.
    """
    examples_family = load_job_family(example.model, example.job)
    if family is None or examples_family is None or examples_family.file.export_only is None:
        return
    sublayers = family.find_fused_sublayers(model.full_keys()) & examples_family.fusable.keys()
    for sublayer in sorted(sublayers):
        order = family.fusable[sublayer].choose_fused_order(model.heads)
        if order != examples_family.fusable[sublayer].choose_fused_order(model.heads):
            raise InputError(
                f"{example.title} is of the family {examples_family.name}, which holds {sublayer} "
                f"in another order than {family.name} does\n"
                "Nothing can be imported into that family. Start from a save of its own."
            )
