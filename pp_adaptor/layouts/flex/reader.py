"""This module reads a flex checkpoint into a model, and the job that has saved it.

Flex is Paddle's distributed checkpoint format: a .metadata file, and a .distcp file for each rank.
The files hold whole tensors in shards, and record neither the job's degrees nor which tensors are
optimizer state. So the tensors are gathered, then grouped by parameter, and then the degrees and
the pipeline's stages are worked out from how the tensors were cut and named.

`states` maps each parameter's key to its tensors by role: weight, master weight, moving average or
optimizer slot. A fact is a value with its basis, such as `recorded` in the files or `proved` from
them. A doubt is the message of an assumption. Hints are the user's flags about the source.
"""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from ...conventions.keys import SHARED_LAYERS_KEY, WRAPPER_PREFIX
from ...errors import list_some
from ...evidence import infer_model_and_job
from ...evidence.owners import make_hinted_plan
from ...families.catalog import load_job_family
from ...families.entries import sort_in_family_order
from ...hints import Hints
from ...model.facts import Doubt, Fact, proved, recorded
from ...model.files import FlexFiles
from ...model.job import Job
from ...model.model import MASTER, WEIGHT, Duplicate, Model, Optimizer, Parameter
from ...model.sharding import ShardingPlan, Stage3
from ...model.tensor import Tensor
from ..common.side_files import add_scheduler, read_scheduler, read_side_files
from ..common.source import Source
from .dialect import MODEL_FOLDER, STATE_FOLDER, choose_state_keys
from .ema import add_averages
from .folders import gather_checkpoint
from .one_rank import refuse_hidden_ties, wants_partial_index
from .parameters import (
    has_master_without_weight,
    make_parameters,
    restore_omitted_weights,
    unflatten_stacks,
)
from .stages import are_names_misleading, split_into_stages
from .states import TensorsByRole, group_by_parameter, parse_slot_name
from .strategy import infer_expert_degree, infer_sharding_kind, infer_tensor_degree


def read_checkpoint(source: Source) -> tuple[Model, Job]:
    """Indexes the source's tensors, and returns the model with the job that has saved it."""
    model, job = read_side_files(source, FlexFiles())
    scheduler = read_scheduler(source)
    _note_state_left_out(source)
    source.is_partly_indexed = wants_partial_index(source)
    checkpoint = gather_checkpoint(source)
    states, files = group_by_parameter(
        checkpoint.tensors, checkpoint.master_keys, checkpoint.skipped_keys
    )
    files = replace(files, folders=tuple(checkpoint.folders), has_config=job.files.has_config)
    _give_roles_to_overlaps(states, source)
    add_averages(states, source)
    # A job may save the state dict of fleet's wrapper, whose keys have `_layers.` in front.
    if states and all(key.startswith(WRAPPER_PREFIX) for key in states):
        states = {key.removeprefix(WRAPPER_PREFIX): state for key, state in states.items()}
        files = replace(files, key_prefix=WRAPPER_PREFIX)

    plan = _infer_sharding_plan(states, files, source.hints)
    # Sharding stage 3 usually saves state under tensor names. We record that this job is an
    # exception, so that `choose_state_keys` keeps to parameter keys.
    if isinstance(plan.value, Stage3) and files.saved_state_by == "key":
        files = replace(files, stage3_uses_keys=True)
    mp = infer_tensor_degree(states, plan.value, source.hints.src_mp)

    parameters = make_parameters(states, mp.value, source)
    if source.is_partly_indexed:
        refuse_hidden_ties(parameters)
    dtype_doubt = None
    if any(has_master_without_weight(parameter) for parameter in parameters):
        parameters, dtype_doubt = restore_omitted_weights(parameters, model)
        files = replace(files, omits_weights=True)
    # A stack is one 3-D tensor with all of a layer's experts. It may have been saved as 2-D.
    parameters, has_flat_stacks = unflatten_stacks(parameters)
    files = replace(files, has_flat_stacks=has_flat_stacks)

    ep = proved(infer_expert_degree(parameters, states, plan.value))
    has_trainer_folders = bool(checkpoint.folders)  # These are model_state/ and its siblings.
    job = replace(job, files=files, runs_trainer=has_trainer_folders, sharding_plan=plan)
    job = job.replace_parallelism(mp=mp, ep=ep, rank_count=recorded(checkpoint.rank_count))

    if any(parameter.state.keys() - {WEIGHT} for parameter in parameters):
        model = replace(model, optimizer=Optimizer())
    model = add_scheduler(model, scheduler, source)
    # The metadata has the model's own order of keys only if one rank has listed all the weights.
    # That fails if several ranks saved, or if some weights were saved only as master weights.
    model = replace(model, has_key_order=checkpoint.rank_count == 1 and not files.omits_weights)

    stages = split_into_stages(parameters, _collect_ranks_by_key(states), source.hints)
    model, job = _arrange_into_layers(model, job, stages, source)
    model = model.map_parameters(lambda _, parameter: parameter.split_into_parts(mp.value))
    # The caveat is reported if the model is converted: as an assumption, or as an error if it
    # `is_contradicted` by the files.
    model = replace(model, caveat=_find_caveat(model, job) or dtype_doubt)
    job = choose_state_keys(job)  # This sets whether optimizer state is keyed by tensor name.
    return model, job


def _note_state_left_out(source: Source) -> None:
    """Warns a user who has passed only the weights' folder of a Trainer's checkpoint."""
    root = source.roots[0]
    state_folder = root.parent / STATE_FOLDER
    if f"{root.name}/" == MODEL_FOLDER and state_folder.is_dir():
        source.notes.add_loss(
            f"the optimizer state in {state_folder} is left out\n"
            "To keep it, pass the folder above as the source."
        )


def _give_roles_to_overlaps(states: Mapping[str, TensorsByRole], source: Source) -> None:
    """Marks the overlaps that are of optimizer state. An overlap's label is its tensor's key."""
    if not source.overlaps:
        return
    role_by_key = {}
    for state in states.values():
        for role, gathered in state.items():
            stands_in_for_weight = role == MASTER and WEIGHT not in state
            role_by_key[".".join(gathered.nested_keys)] = WEIGHT if stands_in_for_weight else role
    source.overlaps = [
        replace(overlap, role=role_by_key.get(overlap.label, WEIGHT)) for overlap in source.overlaps
    ]


def _infer_sharding_plan(
    states: Mapping[str, TensorsByRole], files: FlexFiles, hints: Hints
) -> Fact[ShardingPlan]:
    if files.saved_state_by == "name":  # Only stage 3 jobs key their state by tensor name.
        return make_hinted_plan(hints, "stage3")
    return make_hinted_plan(hints, infer_sharding_kind(states.values()))


def _collect_ranks_by_key(states: Mapping[str, TensorsByRole]) -> dict[str, frozenset[int]]:
    """Returns, for each parameter, the ranks whose files hold some of any of its tensors."""
    ranks_by_key = {}
    for key, state in states.items():
        ranks, *other_rank_sets = [gathered.ranks for gathered in state.values()]
        if other_rank_sets:
            ranks = ranks.union(*other_rank_sets)
        ranks_by_key[key] = ranks
    return ranks_by_key


def _arrange_into_layers(
    model: Model, job: Job, stages: list[list[Parameter]], source: Source
) -> tuple[Model, Job]:
    """Makes the model's layers from the stages' parameters, and infers the rest of the job."""
    # Each rank numbers its own tensor names (`linear_6.w_0`), so the name that one rank saved may
    # not be the one that another stage used.
    if are_names_misleading(stages):
        stages = [_drop_tensor_names(stage) for stage in stages]
    duplicates: list[Duplicate] = []
    model, job = infer_model_and_job(model, job, stages, source.hints, duplicates)
    _record_duplicates(duplicates, model, source)

    # With ep, the metadata lists the experts rank by rank, after all else. The family, which is our
    # description of the architecture, has the model's own order.
    if job.ep.value > 1:
        family = load_job_family(model, job)
        if family:
            model = sort_in_family_order(model, family, job.mp.value)
    return model, job


def _drop_tensor_names(parameters: list[Parameter]) -> list[Parameter]:
    return [replace(parameter, name="") for parameter in parameters]


def _record_duplicates(duplicates: list[Duplicate], model: Model, source: Source) -> None:
    """Records which copies of a tensor must be equal, and which are only expected to be.

    Two keys that were taken to name one tensor must have equal values (`source.overlaps`). A
    pipeline's shared layer is different: each stage has a copy, and the `shared_layers.` key holds
    the values of only one copy. That key is therefore compared with the first stage's copy alone,
    and is only expected to equal it (`source.duplicates`). `duplicate.used` is the copy we keep.
    """
    first_stage_tensors: set[Tensor] = set()
    for layer in model.list_built_layers(stage=0):
        for parameter in layer.parameters:
            first_stage_tensors.update(*parameter.state.values())
    for duplicate in duplicates:
        if not duplicate.label.startswith(SHARED_LAYERS_KEY):
            source.overlaps.append(duplicate)
        elif duplicate.used in first_stage_tensors:
            source.duplicates.append(duplicate)


def _find_caveat(model: Model, job: Job) -> Doubt | None:
    """Returns what stands in the way of converting this checkpoint to another layout."""
    orphaned_slots = [key for key, _ in model.parameters() if parse_slot_name(key)]
    if orphaned_slots:
        return Doubt(
            "nothing in the files says whose optimizer state this is: "
            f"{list_some(orphaned_slots, most=2)}",
            "Pass --dst_layout flex, which keeps the keys as they are.",
            is_contradicted=True,
        )
    weightless_keys = [key for key, p in model.parameters() if WEIGHT not in p.state]
    if weightless_keys:
        return Doubt(
            "the checkpoint has optimizer state, but no weights, for "
            f"{list_some(weightless_keys, most=2)}",
            "Pass --dst_layout flex, or a folder that has both.",
            is_contradicted=True,
        )
    return _doubt_shared_layer(model, job)


def _doubt_shared_layer(model: Model, job: Job) -> Doubt | None:
    """Returns a doubt if the saved copy of a layer that stages share may be an untrained one.

    Only one tensor of a shared layer is tied between the stages, so the stages' copies of its other
    tensors may differ. With pp = 1 there is only one copy. With vp > 1 nothing is lost, since each
    copy also has a key of its own.
    """
    if job.pp.value == 1 or job.vp.value > 1:
        return None
    for layer in model.layers:
        if layer.shared_name and len(layer.parameters) > 1:
            return Doubt(
                f"the source holds the trained values of the shared layer {layer.shared_name}",
                "Each stage has a copy, and Paddle saves only one, which may be a copy that "
                "training never used. No flag can mend that.",
            )
    return None
