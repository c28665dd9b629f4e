"""Prints the report of `verify` as plain text: its findings, and then its verdict."""

from __future__ import annotations

from collections.abc import Sequence

from ..api.reports import RunSummary, VerifyReport
from ..errors import format_bytes
from .printing import format_count, print_labelled, print_line

MOST_FINDINGS_OF_ONE_KIND = 40


def print_verify_report(report: VerifyReport, is_comparison: bool, has_example: bool) -> None:
    """Prints the result of comparing two checkpoints, or else of checking one on its own.

    `has_example` says that --model or --like was passed.
    """
    _print_findings("note", report.notes)
    _print_findings("assumed", report.assumptions)
    _print_findings("not checked", report.unchecked)
    _print_findings("differs", report.differences)
    if report.run:
        _print_run(report.run)
    if is_comparison:
        _print_verdict_on_two(report)
        if report.ok and not has_example:
            _suggest_example(report)
    else:
        _print_verdict_on_one(report)


def _print_findings(label: str, findings: Sequence[str]) -> None:
    for finding in findings[:MOST_FINDINGS_OF_ONE_KIND]:
        has_own_label = finding.startswith(("lossy: ", "warning: "))
        if has_own_label:
            print_line(finding)
        else:
            print_labelled(label, finding)
    unlisted_count = len(findings) - MOST_FINDINGS_OF_ONE_KIND
    if unlisted_count > 0:
        print_line(f"{label}: and {unlisted_count} more; --json lists them all")


def _print_run(run: RunSummary) -> None:
    inputs = "the --inputs" if run.token_count is None else format_count(run.token_count, "token")
    print_line(f"Ran the source with {run.source_code} and the target with {run.target_code}.")
    if run.rounded_dtype:
        print_line(f"Both had their weights rounded to {run.rounded_dtype}.")
    for size, narrow_size in run.narrowed_windows.items():
        print_line(f"A window of {size:,} tokens was run as one of {narrow_size}.")
    measure = "at the median" if run.is_of_median else "at most"
    print_line(
        f"On {inputs}, the outputs differ by {run.difference:.1e} of their largest value "
        f"{measure}; the tolerance is {run.tolerance:.0e}."
    )


def _print_verdict_on_one(report: VerifyReport) -> None:
    tensors = format_count(report.tensors, "tensor")
    if report.differences:
        print_line(f"Not sound: {_count_differences(report)}.")
    elif report.assumptions:
        print_line(f"Consistent, but perhaps not whole: {tensors}.")
    else:
        print_line(f"Sound: {tensors}, complete and consistent.")


def _print_verdict_on_two(report: VerifyReport) -> None:
    if report.differences:
        print_line(f"Not the same: {_count_differences(report)}.")
        return
    tensors = format_count(report.tensors, "tensor")
    size = format_bytes(report.bytes)
    verb = "matches" if report.tensors == 1 else "match"
    print_line(f"Same state: {tensors} ({size}) {verb} {_describe_closeness(report)}.")


def _suggest_example(report: VerifyReport) -> None:
    would_model_help = any("--model" in assumption for assumption in report.assumptions)
    # Neither flag adds to what a run has reached.
    has_unchecked = any(not item.startswith("by running") for item in report.unchecked)
    if has_unchecked or would_model_help:
        print_line("To check what is listed above as well, pass --model or --like.")


def _count_differences(report: VerifyReport) -> str:
    return format_count(len(report.differences), "difference")


def _describe_closeness(report: VerifyReport) -> str:
    if report.is_exact:
        return "bit for bit"
    if report.sizes:  # These are the sizes of the differences that --tolerance has allowed.
        return "within the tolerance"
    return "up to rounding"
