"""Does what `verify --run` adds: it runs the source's model and the target's, and compares them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from ..conventions.config import Config
from ..conventions.patterns import mask_numbers
from ..errors import InputError, list_some
from ..extract import Extraction
from ..live.forward.codes import list_model_codes
from ..live.forward.comparing import (
    find_first_difference,
    find_width_of_unordered_output,
    measure_difference,
)
from ..live.forward.lengths import TokenPlan, list_unshown_settings, plan_tokens
from ..live.forward.passes import ForwardPass, ModelCode, run_first_that_works
from ..live.forward.precision import Precision, choose_close_precision, choose_wide_precision
from ..live.forward.pythons import resolve_pythons
from ..live.forward.transformers_codes import is_of_transformers
from ..live.runner.channel import Message
from ..live.user_processes import resolve_function
from ..model.dtypes import HALF
from ..model.model import MASTER
from ..model.steps import Cast, MergeLora, ResizeVocabulary, Step, TakeEma, WidenRouters, find_step
from ..paths import list_paths
from ..verification.findings import Findings
from .listener import Listener
from .options import VerifyOptions
from .reports import RunSummary
from .verify_lora import put_lora_on_base
from .verify_peft import Side, make_peft_code, put_adapters_on_base


def compare_by_running(
    source: Extraction,
    target: Extraction,
    adapter: Extraction | None,
    plan: Sequence[Step],
    options: VerifyOptions,
    findings: Findings,
    listener: Listener,
) -> RunSummary | None:
    """Records a difference if the two models compute different outputs.

    A model that cannot be run is refused, unless other differences already give the verdict.
    `plan` lists the conversion's steps, which show how close the outputs can be expected to be.
    `adapter` is a LoRA that the conversion merged into the source.
    """
    try:
        if find_step(plan, TakeEma):
            raise InputError(
                "the target has the source's moving averages, and --run would run its weights"
            )
        sides = put_adapters_on_base(Side(source, adapter), Side(target), options.base)
        return _run_and_compare(*sides, plan, options, findings, listener)
    except InputError as error:
        if not findings.differences:
            raise
        findings.leave_unchecked(f"what the models compute, since {error}")
        return None


def _run_and_compare(
    source: Side,
    target: Side,
    plan: Sequence[Step],
    options: VerifyOptions,
    findings: Findings,
    listener: Listener,
) -> RunSummary:
    pythons = resolve_pythons(list_paths(options.python) if options.python else [])
    function = resolve_function("--model", options.model) if options.model else None
    precision = _choose_precision(source, target, plan)
    tokens = _plan_tokens(source, target, options)
    if tokens:
        source = _narrow_windows(source, tokens)
        target = _narrow_windows(target, tokens)

    def list_codes(side: Side, other: Side) -> list[ModelCode]:
        if peft_code := make_peft_code(side):
            return [peft_code]
        checkpoint = put_lora_on_base(side, other, plan, findings)
        return list_model_codes(checkpoint, other.checkpoint, target.checkpoint, function)

    def run_side(name: str, side: Side, other: Side, inputs: Message) -> ForwardPass:
        try:
            on_progress = partial(listener.on_running, name)
            return run_first_that_works(list_codes(side, other), inputs, pythons, on_progress)
        except InputError as error:
            raise InputError(f"the {name} cannot be run: {error}") from None
        finally:
            listener.on_running_end()

    inputs = _describe_inputs(source, tokens, plan, options)
    inputs["rounded_dtype"] = precision.rounded_dtype
    source_pass = run_side("source", source, target, inputs)
    target_pass = run_side("target", target, source, inputs | {"tokens": source_pass.tokens})

    summary = _compare_passes(source_pass, target_pass, precision, findings)
    if tokens and summary.token_count:
        for setting in list_unshown_settings(_list_configs(source, target), summary.token_count):
            findings.leave_unchecked(f"by running {summary.token_count:,} tokens, {setting}")
        summary = dataclasses.replace(summary, narrowed_windows=tokens.narrowed_windows)
    return summary


def _compare_passes(
    source_pass: ForwardPass, target_pass: ForwardPass, precision: Precision, findings: Findings
) -> RunSummary:
    difference = measure_difference(source_pass, target_pass, precision.is_of_median)
    first_sublayer = None
    if difference > precision.tolerance:
        first_sublayer = find_first_difference(source_pass, target_pass, precision.tolerance)
    # The final output may stay split over the mp ranks, in an unknown order. That does not matter
    # if a sublayer's whole output already shows a difference.
    unordered_width = find_width_of_unordered_output(source_pass, target_pass)
    if unordered_width and not first_sublayer:
        raise InputError(
            f"the model's output of width {unordered_width} stays split over the tensor ranks, so "
            "the order of its last weight cannot be checked\n"
            "Have the --model function build it with a gathered output, or return its loss."
        )
    if difference > precision.tolerance:
        place = f"from {first_sublayer} on" if first_sublayer else "in their final outputs"
        findings.differ(f"the two models compute different values, {place}")
    for remark in (*source_pass.code.remarks, *target_pass.code.remarks):
        findings.leave_unchecked(remark)
    if target_pass.unused_keys:
        patterns = dict.fromkeys(map(mask_numbers, target_pass.unused_keys))
        findings.leave_unchecked(
            f"by running, as the inputs did not reach them: {list_some(patterns)}"
        )
    token_count = None
    if source_pass.tokens:
        token_count = source_pass.tokens[0]  # The pair is the count and the vocabulary size.
    return RunSummary(
        source_code=_describe_code(source_pass),
        target_code=_describe_code(target_pass),
        token_count=token_count,
        difference=difference,
        tolerance=precision.tolerance,
        first_sublayer=first_sublayer,
        is_of_median=precision.is_of_median,
        rounded_dtype=precision.rounded_dtype,
    )


def _describe_code(forward_pass: ForwardPass) -> str:
    code = forward_pass.code
    return code.title if code.mp == 1 else f"{code.title} at mp={code.mp}"


def _plan_tokens(source: Side, target: Side, options: VerifyOptions) -> TokenPlan | None:
    """Plans the token ids to run both models on, or returns None if --inputs is given."""
    if options.inputs:
        return None
    # Attention windows are narrowed in the checkpoint's config, which the function of --model may
    # never read.
    can_narrow = not options.model
    return plan_tokens(_list_configs(source, target), _count_weights(source), can_narrow)


def _describe_inputs(
    source: Side, tokens: TokenPlan | None, plan: Sequence[Step], options: VerifyOptions
) -> Message:
    """Returns the fields of the runner's request that describe the source model's inputs."""
    resizing = find_step(plan, ResizeVocabulary)
    inputs: Message = {
        "inputs": resolve_function("--inputs", options.inputs) if options.inputs else None,
        "tokens": None,
        "first_token_count": None,
        "vocabulary_limit": resizing.size if resizing else None,
    }
    if tokens is None:
        return inputs
    if options.model and not is_of_transformers(source.checkpoint):
        # The user's model may take only one length, which the runner then has to find.
        inputs["first_token_count"] = tokens.token_count
        inputs["vocabulary_limit"] = inputs["vocabulary_limit"] or tokens.vocabulary_size
    else:
        inputs["tokens"] = [tokens.token_count, tokens.vocabulary_size]
    return inputs


def _list_configs(*sides: Side) -> list[Config]:
    return [config for side in sides if (config := side.checkpoint.model.config)]


def _narrow_windows(side: Side, tokens: TokenPlan) -> Side:
    model = side.checkpoint.model
    if model.config is None:
        return side
    model = replace(model, config=tokens.narrow_windows(model.config))
    return side._replace(checkpoint=dataclasses.replace(side.checkpoint, model=model))


def _count_weights(side: Side) -> int:
    parameters = side.checkpoint.model.parameters()
    return sum(parameter.main_tensor.size * parameter.part_count for _, parameter in parameters)


def _choose_precision(source: Side, target: Side, plan: Sequence[Step]) -> Precision:
    source_model = source.checkpoint.model
    source_dtype = source.checkpoint.main_dtype
    target_dtype = target.checkpoint.main_dtype
    if target_dtype in HALF and find_step(plan, MergeLora):
        return choose_wide_precision(target_dtype)

    # A cast starts from the master weights, which the source's model does not run on.
    has_masters = any(MASTER in parameter.state for _, parameter in source_model.parameters())
    if source_dtype in HALF and source_dtype != target_dtype and has_masters:
        return choose_wide_precision(source_dtype, target_dtype)
    # A few weights, such as routers, may change their type although most keep theirs.
    widens_from_masters = has_masters and find_step(plan, WidenRouters)
    is_cast = source_dtype != target_dtype or find_step(plan, Cast) or widens_from_masters
    if is_cast and target_dtype in HALF:
        return choose_close_precision(_count_weights(source), rounded_dtype=target_dtype)
    return choose_close_precision(_count_weights(source))
