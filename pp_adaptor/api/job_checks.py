"""Checks a planned target against the job that saved the source, and the job that --job names.

A Trainer finds its place in the data from its step and its *global batch size*, the number of
samples in one step. So a job whose batch differs from the old job's skips or repeats data.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from ..arguments.rules import quote_degree
from ..changes.adapters import has_lora
from ..errors import InputError
from ..families.pipe_entries import count_leading_empty_layers, find_pipe_class
from ..layouts.common.layout import WriteContext
from ..model.arguments import JobArguments
from ..model.dtypes import HALF
from ..model.model import Adapter

_DEGREE_WORDS = {"mp": "mp|tp", "pp": "pp", "vp": "vp", "ep": "ep", "sharding": "sharding"}
"""Messages use these words for each degree, alone or in a flag such as --dst_mp."""


def warn_of_other_batch(
    old_job: JobArguments | None, new_job: JobArguments | None, context: WriteContext
) -> None:
    """Warns if the target's job does not have the old global batch size, or cannot have it."""
    if old_job is None or not context.model.has_optimizer:
        return
    old_size = old_job.global_batch_size
    if old_size is None:
        return
    if new_job:
        new_size = new_job.global_batch_size
        if new_size in (None, old_size):
            return
        cause = f"the global batch size was {old_size}, and is {new_size} in {new_job.origin}"
    else:
        degrees = context.degrees
        data_rank_count = max(degrees.dp * degrees.sharding // old_job.cp, 1)
        if old_size % data_rank_count == 0:
            return
        cause = (
            f"the global batch size was {old_size}, which {data_rank_count} data-parallel and "
            "sharding ranks cannot share"
        )
    context.notes.add_notice(
        f"warning: {cause}, so the job will lose its place in the data\n"
        "`pp-adapt plan CHECKPOINT --gpus N` lists the jobs that keep it."
    )


def check_target_suits_job(arguments: JobArguments, context: WriteContext) -> None:
    """Refuses a target whose keys or dtype differ from the job's, and warns of a LoRA job."""
    _refuse_mismatched_keys(arguments, context)
    _refuse_uncast_weights(arguments, context)
    model = context.model
    if arguments.lora_arguments and model.has_optimizer and not has_lora(model):
        context.notes.add_notice(
            f"warning: with {arguments.lora_arguments} the job trains a LoRA, and cannot resume "
            "from a whole model's optimizer state\nTo start a LoRA on this model, export it, and "
            "give that as the job's model_name_or_path."
        )


def _refuse_uncast_weights(arguments: JobArguments, context: WriteContext) -> None:
    """Refuses a half-precision target whose largest weight is still float32.

    A cast leaves the float32 weights alone if the source mixes float32 and half precision.
    """
    request = context.request
    tensors = [parameter.main_tensor for _, parameter in context.model.parameters()]
    largest_tensor = max(tensors, key=lambda tensor: tensor.size)
    if request.dtype in HALF and largest_tensor.dtype == "float32" and not has_lora(context.model):
        raise InputError(
            f"{arguments.origin}: the job has {request.dtype} weights. The source mixes float32 "
            "and half precision, so it is not known which of its weights stay in float32\n"
            "Pass --cast_all, or --dtype float32 and then convert that."
        )


def _refuse_mismatched_keys(arguments: JobArguments, context: WriteContext) -> None:
    """Refuses a job whose arguments give its model other keys than the target has.

    A Trainer only warns of the keys that it does not find, and trains them from scratch.
    """
    model = context.model
    job = context.job
    pipe_class = find_pipe_class(model, job)
    if pipe_class and pipe_class.leading_empty_layers_key:
        key = pipe_class.leading_empty_layers_key
        first_number = count_leading_empty_layers(model, job, pipe_class)
        wanted_number = arguments.pipe_settings.get(key, 0)
        if str(wanted_number) != str(first_number):
            raise InputError(
                f"{arguments.origin}: with {key}={wanted_number} the job numbers its blocks from "
                f"{wanted_number}, and the target's are numbered from {first_number}\n"
                f"Set {key} to {first_number}, or renumber the blocks with --rules."
            )

    family = context.family
    if family is None or isinstance(model, Adapter):  # An adapter need not touch a fused weight.
        return
    fused_sublayers = family.find_fused_sublayers(model.full_keys())
    for sublayer, rule in family.fusable.items():
        is_fused = sublayer in fused_sublayers
        if rule.config_flag in arguments.switches and not is_fused:
            raise InputError(
                f"{arguments.origin}: with {rule.config_flag} the job builds {sublayer}, and the "
                "target has its parts instead\nTurn that off, or fuse them with --rules."
            )
        if rule.config_flag in arguments.switches_off and is_fused:
            raise InputError(
                f"{arguments.origin}: without {rule.config_flag} the job builds the parts of "
                f"{sublayer}, which the target has fused\nTurn that on, or split it with --rules."
            )


@contextmanager
def naming_keys_in_errors(arguments: JobArguments | None) -> Iterator[None]:
    """If an error mentions a degree, appends that degree's key and value in the job's file."""
    try:
        yield
    except InputError as error:
        if arguments is None:
            raise
        quotes = []
        for name, words in _DEGREE_WORDS.items():
            is_mentioned = re.search(rf"(\b|_)({words})\b", str(error))
            is_from_file = not arguments.get_key(name).startswith("--")
            if is_mentioned and is_from_file and name in arguments.stated_settings:
                quotes.append(quote_degree(arguments, name))
        if not quotes:
            raise
        *other_problems, last_problem = error.problems
        origin_line = f"{arguments.origin} has {' and '.join(quotes)}."
        raise type(error)(*other_problems, f"{last_problem}\n{origin_line}") from None
