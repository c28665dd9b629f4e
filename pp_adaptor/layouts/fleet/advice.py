"""This module tells the user how to resume from the target in a job on Paddle's fleet API."""

from __future__ import annotations

from ...conventions import cuts
from ...model.job import Job
from ...model.sharding import ShardingPlan, ShardingV1, ShardingV2
from ..common.advice import KEEP_BATCH, Advice, advise_on_key_prefix, phrase_launch
from ..common.layout import WriteContext
from ..common.side_files import SCHEDULER
from .folders import META_FILE, choose_key_prefix

_MOST_STEPS = 3


def compose_advice(context: WriteContext) -> Advice:
    """Returns advice on the degrees, the pipeline's cut, the keys, and what the source lacked."""
    steps = [_describe_degrees(context)]
    # If --model built the job's model, the target already has that model's cut.
    if context.degrees.pp > 1 and not _was_job_model_built(context):
        steps.append(f"Cut the pipeline with {_describe_seg_method(context.job)}.")
    key_prefix = choose_key_prefix(context.model, context.job)
    steps += advise_on_key_prefix(context.source_job, target_has_prefix=bool(key_prefix))

    # `next_steps` is the short form, which the command prints. `all_lines` is the full form.
    gaps = _list_gaps_in_source(context)
    all_lines = [*steps, *gaps, *_list_remarks(context)]
    if len(steps) == _MOST_STEPS:
        steps[-1] = " ".join([steps[-1], *gaps])
    elif gaps:
        steps.append(" ".join(gaps))
    return Advice(next_steps=steps, all_lines=all_lines)


def _was_job_model_built(context: WriteContext) -> bool:
    """Tells whether the job's own model was built, as --model does.

    An `optimizer_entry` says how the job's optimizer treats a parameter. Only a build sets it.
    """
    return any(parameter.optimizer_entry for _, parameter in context.model.parameters())


def _describe_degrees(context: WriteContext) -> str:
    """Returns the line that names the degrees, and the kind of sharding where that matters."""
    degrees = context.degrees
    arguments = {
        "pp_degree": degrees.pp,
        "virtual_pp_degree": degrees.vp,
        "mp_degree": degrees.mp,
        "sharding_degree": degrees.sharding,
    }
    launch = phrase_launch(context.model, arguments)
    # A job that looks up optimizer state by tensor name (`linear_6.w_0`) does so in each rank's own
    # file. The kind of sharding decides which rank needs which state, so it has to match.
    loads_state_by_name = context.model.has_optimizer and context.job.files.finds_state_by_name
    if degrees.sharding > 1 and loads_state_by_name:
        return f"{launch}; sharding is {_describe_sharding(context.job.sharding_plan.value)}."
    return f"{launch}."


def _describe_sharding(plan: ShardingPlan) -> str:
    if isinstance(plan, ShardingV2):
        return f"stage 1 with split_param and comm_buffer_size_MB={plan.bucket_mb}"
    if not isinstance(plan, ShardingV1):
        return plan.kind
    if plan.owners == "unsorted":
        return "stage 1, with FLAGS_sharding_sort_parameters=0"
    return "stage 1"


def _describe_seg_method(job: Job) -> str:
    """Returns the seg_method with which a PipelineLayer is cut where the target is."""
    # The cuts [0, 5, 9] split a pipeline's list of 9 entries into chunks that start at 0 and at 5.
    boundaries = job.pipeline.cuts.value
    *chunk_starts, entry_count = boundaries
    block_entries = job.pipeline.blocks.value  # These entries are the transformer layers.
    if boundaries == cuts.cut_by_layer(block_entries, entry_count, len(chunk_starts)):
        return 'seg_method="layer:<the class of your blocks>"'
    if boundaries == cuts.cut_uniformly(entry_count, job.pp.value):
        return f'seg_method={chunk_starts}, which is "uniform"'
    return f"seg_method={chunk_starts}"


def _list_gaps_in_source(context: WriteContext) -> list[str]:
    """Returns a line for each thing that a fleet job loads, and that the source did not have."""
    model = context.model
    gaps = []
    if model.step is None and model.has_optimizer:
        gaps.append(f"The source records no step, so {META_FILE} says 0.")
    # `extras` are the optimizer's values that belong to no parameter, chiefly the LR scheduler.
    lacks_scheduler = model.optimizer is not None and not model.optimizer.extras
    # A per-rank optimizer file would hold the scheduler if the job had one. The layouts that store
    # whole tensors keep the scheduler in a file of its own, which may just not have been saved.
    if lacks_scheduler and context.source_job.files.has_whole_tensors:
        gaps.append(
            f"The source has no LR scheduler. If the job has one, save its state as {SCHEDULER} "
            "in the source, and convert again."
        )
    return gaps


def _list_remarks(context: WriteContext) -> list[str]:
    """Returns the general remarks on the batch size and on random state."""
    # Only a source that is itself a fleet checkpoint has RNG state that the target can inherit.
    is_fleet_source = context.is_same_layout
    has_training_state = context.model.has_optimizer or is_fleet_source
    if not has_training_state:
        return []
    if context.request.reset_rng or not is_fleet_source:
        return [KEEP_BATCH, "Random state is reset: the job starts it from its seed."]
    return [
        KEEP_BATCH,
        "Random state is copied, not converted: dropout masks will differ from the old job's.",
        "On nodes with another number of GPUs, convert with --reset_rng.",
    ]
