"""Finds the degrees that a job cannot have with a certain model, though it could with others.

A *Pipe class*, such as `LlamaForCausalLMPipe`, is the model that a library builds at pp above 1.
"""

from __future__ import annotations

from ..arguments.rules import quote_degree
from ..arguments.spellings import get_spelling
from ..errors import InputError
from ..extract import Extraction
from ..families.catalog import load_family, load_job_family, load_libraries
from ..families.classifiers import is_classifier
from ..model.arguments import JobArguments
from ..model.model import Model


def refuse_missing_pipe_class(arguments: JobArguments, source: Extraction) -> None:
    if arguments.degrees.pp == 1:
        return
    if cause := _describe_missing_pipe_class(arguments, source):
        raise InputError(
            f"{arguments.origin}: {cause}, so the job cannot start with "
            f"{quote_degree(arguments, 'pp')}\n"
            "Set that to 1. For a pipeline model of your own, leave out --job and pass --dst_pp."
        )


def find_degrees_held_by_model(arguments: JobArguments, source: Extraction) -> dict[str, str]:
    """Returns the degrees that must be 1 with this job's model, each with the reason."""
    cause_by_degree = {}
    if cause := _describe_missing_pipe_class(arguments, source):
        cause_by_degree["pp"] = cause
    if cause := _describe_refusal_of_dp(arguments, source):
        cause_by_degree["dp"] = cause
    return cause_by_degree


def _describe_missing_pipe_class(arguments: JobArguments, source: Extraction) -> str:
    """Says why the job's library cannot pipeline the model, or returns "" if no reason is known."""
    if not source.model.family.value or _was_trained_in_pipeline(source):
        return ""
    family = load_family(source.model.family.value, arguments.library)
    if is_classifier(source.model, load_job_family(source.model, source.job)):
        return f"{family.library.title} has no pipeline model of a classifier"
    if not family.build.has_no_pipe_class:
        return ""
    return f"{family.library.title} has no pipeline model of {family.name}"


def _was_trained_in_pipeline(source: Extraction) -> bool:
    """Tells whether the job that saved the source had a Pipe class, perhaps a custom one."""
    if source.arguments and source.arguments.degrees.pp > 1:
        return True
    return source.manifest is None and source.job.pp.value > 1


def _describe_refusal_of_dp(arguments: JobArguments, source: Extraction) -> str:
    """Says why the job's model cannot have dp above 1, or returns "" if no reason is known."""
    deals_experts_over_dp = arguments.deals_experts_over_dp and arguments.degrees.ep == 1
    if deals_experts_over_dp or arguments.degrees.dp > 1:
        return ""
    architectures = _name_architectures(source.model)
    for name in get_spelling(arguments.library).architectures_without_plain_dp:
        if name in architectures:
            title = load_libraries()[arguments.library].title
            return f"{title} does not copy the experts of {name} to data-parallel ranks"
    return ""


def _name_architectures(model: Model) -> str:
    """Returns the model's class names as one string, from the config or else from the family.

    The config that a Trainer saves has no `architectures`.
    """
    if names := (model.config or {}).get("architectures"):
        return str(names)
    if not model.family.value:
        return ""
    huggingface = load_family(model.family.value).file.huggingface
    return huggingface.architecture if huggingface else ""
