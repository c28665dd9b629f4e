"""The steps that change the model's own form: its library, keys, fusions, vocabulary and head.

A *family* describes an architecture, and each library has its own *build* of it. A *fusion* is a
sublayer that holds several weights side by side, such as `qkv_proj`. Their order in it cannot be
seen in the files, so a step that depends on that order *doubts* it: it tells the user what it has
assumed. The *head* is the output layer. An *example* is the model as the target job holds it, from
--like or --model.

A *step* is one action of a conversion's plan. Its function updates `work`, which holds the model
and the source's and the target's jobs. A `Fact` pairs a `.value` with how it is known, such as
*given* by the user or *assumed*. `notes.rely_on(fact)` reports the assumption behind one, if any.
`work.is_rebuilt` tells later steps that the model now has another library's form than the source.
"""

from __future__ import annotations

from msgspec.structs import replace

from ..changes import builds, vocabulary
from ..changes.classifiers import note_library_class
from ..changes.depth import update_layer_count
from ..changes.fusing import set_fused_sublayers
from ..changes.rules import apply_rules
from ..changes.transformers_export import convert_to_transformers
from ..changes.transformers_import import convert_from_transformers
from ..changes.untying import note_missing_head, untie_as_configured
from ..conventions.config import keep_only_torch_dtype, read_config_dtype
from ..conventions.stacks import is_stacked
from ..evidence import model_keys
from ..evidence.family import (
    find_building_library,
    load_build,
    map_libraries_to_roots,
    recognise_family,
)
from ..evidence.fused_orders import doubt_fused_orders
from ..evidence.ties import tie_head_to_table
from ..families.catalog import TRANSFORMERS, load_family, load_job_family
from ..families.family import Family
from ..families.spelling import find_spelling
from ..model import steps
from ..model.facts import Fact, assumed, given, recorded
from ..model.job import Job
from ..model.model import Model
from ..model.notes import Notes
from .example import Example
from .ties import drop_contradicting_head
from .work import WHOLE, Checkpoint, Work


def convert_to_paddle(
    pytorch_model: Model, paddle_job: Job, example: Example | None, notes: Notes
) -> Checkpoint:
    """Gives a Hugging Face model the form that the job's library builds."""
    family = load_job_family(pytorch_model, paddle_job)
    stacks_experts = _should_stack_experts(pytorch_model, family, example)
    model = convert_from_transformers(pytorch_model, family, stacks_experts, notes)
    # The new keys are regrouped into layers. WHOLE means that no tensor is split over tp ranks.
    model, job = model_keys.decode_changed_keys(model, paddle_job, family, WHOLE)
    return Checkpoint(tie_head_to_table(model, family, duplicates=[]), job)


def make_import_library_fact(library: str, work: Work) -> Fact[str]:
    """Returns the library as a fact: given if an option or example named it, or else assumed."""
    if work.request.dst_library or work.example:
        return given(library)
    return assumed(library)


def import_from_transformers(step: steps.FromTransformers, work: Work) -> None:
    """Brings a Hugging Face model to Paddle's form, and checks that its head suits its config."""
    # An example shows whether the target job ties its head, so the config is not consulted.
    checks_head = work.example is None
    if checks_head:
        note_missing_head(work.model, work.source, work.notes)
    paddle_job = work.source.replace_library(make_import_library_fact(step.library, work))
    work.model, work.source = convert_to_paddle(work.model, paddle_job, work.example, work.notes)
    work.is_rebuilt = True
    if checks_head and work.target.library.value != TRANSFORMERS:
        note_library_class(work.model, load_job_family(work.model, work.source), work.notes)
    if checks_head:
        # `work.replicas` compares and merges several copies of one tensor.
        work.model = drop_contradicting_head(work.model, work.source, work.replicas, work.notes)


def export_to_transformers(step: steps.ToTransformers, work: Work) -> None:
    """Gives the model the keys, shapes and config that transformers loads."""
    family = load_build(work.model, work.source)
    # If the family itself is a guess, the export says so, and that covers its fused orders.
    if not work.model.family.is_assumed:
        doubt_fused_orders(work.model, family, work.notes)
    work.model = convert_to_transformers(work.model, family, work.notes)


def keep_transformers_format(step: steps.KeepTransformersFormat, work: Work) -> None:
    """Leaves a Hugging Face model's tensors as they are, and gives the target the same layers."""
    config = work.model.config
    # Paddle's config key is `dtype`, and that of transformers is `torch_dtype`. A nested config may
    # have Paddle's key even where the top level names no dtype.
    if config and read_config_dtype(config) is None:
        work.model = replace(work.model, config=keep_only_torch_dtype(config))
    work.target = work.target.replace_pipeline(
        blocks=work.source.pipeline.blocks, cuts=work.source.pipeline.cuts
    )


def run_rules(step: steps.ApplyRules, work: Work) -> None:
    """Applies the user's --rules, and updates the layer count and the family to suit the result."""
    model = apply_rules(work.model, step.rules, work.notes)
    model = update_layer_count(model, work.source, work.family, work.notes)
    is_pytorch = work.source.library.value == TRANSFORMERS
    if is_pytorch and work.family and work.family.file.edits_as_in_0_2_0:
        model = replace(model, family=recorded(""))  # The family would put the keys in its order.
    renames_keys = any(rule.rename for rule in step.rules)
    if renames_keys and not model.family.is_given:
        model = replace(model, family=_recognise_renamed_family(model))
    _set_model_and_regroup(model, work)


def _recognise_renamed_family(model: Model) -> Fact[str]:
    """Returns the family that the new keys show, even if the config still names another."""
    family_by_keys = recognise_family(model.full_keys(), config=None)
    family_by_config = recognise_family(model.full_keys(), model.config)
    if family_by_keys.value in ("", family_by_config.value):
        return family_by_config
    return family_by_keys


def changes_library(model: Model, job: Job, library: str | None) -> bool:
    """Tells whether that library builds the model's family, but has not built this model."""
    family_libraries = map_libraries_to_roots(model).keys()
    return library in family_libraries and library != find_building_library(model, job)


def change_library(step: steps.ChangeLibrary, work: Work) -> None:
    """Gives the model the keys and shapes of another library's build, unless it has them."""
    model = work.model
    if not changes_library(model, work.source, step.library):
        return
    work.notes.rely_on(model.family)
    source_family = load_family(model.family.value, find_building_library(model, work.source))
    target_family = load_family(model.family.value, step.library)
    doubt_fused_orders(model, source_family, work.notes)
    stacks_experts = _should_stack_experts(model, target_family, work.example)
    model = builds.convert_between_libraries(
        model, source_family, target_family, stacks_experts, work.notes
    )
    if work.example is None:
        note_library_class(model, target_family, work.notes)
    work.source = work.source.replace_library(given(step.library))
    work.is_rebuilt = True
    # `follows_family` means that the family is known to fit the model, which was just built by it.
    _set_model_and_regroup(replace(model, follows_family=True), work)


def _should_stack_experts(model: Model, family: Family | None, example: Example | None) -> bool:
    """Tells whether the target job holds each layer's experts in one tensor, and not one by one."""
    if example:
        return any(is_stacked(key) for key in example.model.full_keys())
    return family is not None and builds.asks_for_stacks(model, family)


def find_fusions_of_example(model: Model, family: Family, example: Example) -> set[str]:
    """Returns the names of the sublayers that must be fused for the model to fit the example."""
    example_names: set[str] = set()
    for key in example.model.full_keys():
        example_names.update(key.split("."))
    fusions = example_names & family.fusable.keys()
    for sublayer in family.find_fused_sublayers(model.full_keys()):
        # A sublayer such as `qkv_proj` is taken apart only if the example has one of its parts,
        # such as `q_proj`. An example that is only one stage may have neither.
        if example_names.isdisjoint(family.fusable[sublayer].parts):
            fusions.add(sublayer)
    return fusions


def match_fusions(step: steps.MatchFusions, work: Work) -> None:
    """Fuses the sublayers that the example has fused, and takes apart the others."""
    family = work.family
    if family is None or work.example is None:
        return
    fusions = find_fusions_of_example(work.model, family, work.example)
    if fusions == family.find_fused_sublayers(work.model.full_keys()):
        return
    # The order matters twice: in the weights that are taken apart, and in those that are fused.
    doubt_fused_orders(work.model, family, work.notes)
    model = set_fused_sublayers(work.model, family, fusions)
    # The model now has the example's form, so the family is known to fit both or neither.
    model = replace(model, follows_family=work.example.model.follows_family)
    doubt_fused_orders(model, family, work.notes)
    _set_model_and_regroup(model, work)


def resize_vocabulary(step: steps.ResizeVocabulary, work: Work) -> None:
    """Pads or trims the embedding table and the head to the step's number of tokens."""
    if step.size == vocabulary.measure_total_vocabulary(work.model, work.family):
        return
    if work.family is None and vocabulary.has_table_of_size(work.model, work.source, step.size):
        return
    work.notes.rely_on(work.model.family)
    work.model = vocabulary.resize_vocabulary(work.model, work.family, step.size, work.notes)


def untie_head(step: steps.UntieHead, work: Work) -> None:
    """Gives a tied model a head of its own, because the new config asks for one."""
    spelling = find_spelling(work.model, work.source, load_build(work.model, work.source))
    work.model = untie_as_configured(work.model, work.source, spelling, work.notes)


def _set_model_and_regroup(model: Model, work: Work) -> None:
    """Sets `work.model`, and regroups its parameters into layers if necessary.

    An unpipelined model's layers are found from its keys, so new keys may mean other layers.
    Pipeline keys, such as `3.mlp.weight`, start with their layer's index and need no regrouping.
    """
    has_same_keys = list(model.full_keys()) == list(work.model.full_keys())
    if model.has_pipeline_keys or has_same_keys:
        work.model = model
        return
    family = load_job_family(model, work.source)
    # `part_count` is the number of tensor-parallel parts that a split tensor now has.
    work.model, work.source = model_keys.decode_changed_keys(
        model, work.source, family, work.part_count
    )
