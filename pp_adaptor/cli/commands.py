"""Defines the commands of `pp-adapt`. A command's docstring is its text in --help.

Most flags are not written here. `add_flags` makes them from the fields of an options class, and the
command gets their values as `**flags`. Each command imports its work only when it runs, so that
--help and `peek` start quickly.
"""

from __future__ import annotations

from typing import Annotated, Any

import typer

from ..api.measuring_options import DiffOptions, StatsOptions
from ..api.options import (
    AdaptOptions,
    AverageOptions,
    FamilyOptions,
    PeekOptions,
    PlanOptions,
    RunOptions,
    SplitOptions,
    VerifyOptions,
)
from ..api.reports import AdaptReport
from ..option_types import RUN
from ..paths import expand_path
from ..version import __version__
from .conversion_output import print_conversion
from .flags import add_flags, select_typed_flags
from .help import WANTS_ALL_FLAGS, CommandWithShortHelp
from .job_output import print_batch_summary, print_job
from .measuring_output import print_diff_report, print_stats_report
from .peek_output import print_peek_report
from .plan_output import print_plan_report
from .printing import print_json, print_line, print_message
from .running import EXIT_FAILED, ConsoleListener, Terminated, exiting_on_errors
from .verify_output import print_verify_report


def _replace_dashes(flag_name: str) -> str:
    """Lets a user type --dst-pp for --dst_pp."""
    return flag_name.replace("-", "_")


app = typer.Typer(
    help="Re-lays PaddlePaddle training checkpoints offline, on a CPU box.",
    no_args_is_help=True,
    rich_markup_mode=None,
    epilog="`pp-adapt COMMAND --help` shows examples. "
    "Most often, in the checkpoint's folder: pp-adapt adapt --dst_pp 2",
    pretty_exceptions_enable=False,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "token_normalize_func": _replace_dashes,
    },
)


def _show_all_flags(context: typer.Context, is_asked: bool) -> None:
    """Prints the long help and exits, if --help-all was typed."""
    is_shell_completion = context.resilient_parsing
    if is_asked and not is_shell_completion:
        context.meta[WANTS_ALL_FLAGS] = True
        typer.echo(context.get_help())
        raise typer.Exit


def _show_version(is_asked: bool) -> None:
    """Prints the version and exits, if --version was typed."""
    if is_asked:
        print_line(f"pp-adapt {__version__}")
        raise typer.Exit


HelpAllFlag = Annotated[
    bool,
    typer.Option(
        "--help-all",
        callback=_show_all_flags,
        is_eager=True,
        expose_value=False,
        help="List every flag.",
    ),
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
VersionFlag = Annotated[
    bool,
    typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version."),
]


@app.callback()
def _declare_global_flags(version: VersionFlag = False) -> None:
    """Typer reads the flags that come before a command from this function's signature."""


def _print_conversion_report(report: AdaptReport, as_json: bool) -> None:
    if as_json:
        print_json(report)
    else:
        print_conversion(report)


@app.command(cls=CommandWithShortHelp)
@add_flags(AdaptOptions)
def adapt(as_json: JsonFlag = False, _help_all: HelpAllFlag = False, **flags: Any) -> None:
    """Convert a checkpoint to other degrees or another layout.

    Name only what changes. The rest is read from the source, which is never touched.
    """
    with exiting_on_errors(as_json, writes_targets=not flags["dry_run"]):
        from ..api.adapt import run_adapt

        options = AdaptOptions(**select_typed_flags(AdaptOptions, flags))
        report = run_adapt(options, ConsoleListener())
        _print_conversion_report(report, as_json)


@app.command(cls=CommandWithShortHelp)
@add_flags(PlanOptions, positional=["checkpoint"])
def plan(as_json: JsonFlag = False, _help_all: HelpAllFlag = False, **flags: Any) -> None:
    """List the jobs that can go on from a checkpoint with other GPUs.

    The best come first: those that keep the global batch size, fit, and change least.
    """
    with exiting_on_errors(as_json, writes_targets=False):
        from ..api.plan import run_plan_command

        report = run_plan_command(PlanOptions(**select_typed_flags(PlanOptions, flags)))
        if as_json:
            print_json(report)
        else:
            print_plan_report(report)


@app.command(cls=CommandWithShortHelp)
@add_flags(PeekOptions, positional=["path"])
def peek(as_json: JsonFlag = False, _help_all: HelpAllFlag = False, **flags: Any) -> None:
    """Show what a checkpoint or a file holds."""
    with exiting_on_errors(as_json, writes_targets=False):
        from ..api.peek import run_peek

        options = PeekOptions(**select_typed_flags(PeekOptions, flags))
        report = run_peek(options)
        if as_json:
            print_json(report)
        else:
            print_peek_report(report)


@app.command(cls=CommandWithShortHelp)
@add_flags(VerifyOptions, positional=["src", "dst"])
def verify(as_json: JsonFlag = False, _help_all: HelpAllFlag = False, **flags: Any) -> None:
    """Compare two checkpoints, or check that one is sound."""
    with exiting_on_errors(as_json, writes_targets=False):
        from ..api.verify import run_verify

        options = VerifyOptions(**select_typed_flags(VerifyOptions, flags))
        report = run_verify(options, ConsoleListener())
        if as_json:
            print_json(report)
        else:
            print_verify_report(
                report,
                is_comparison=options.dst is not None,
                has_example=bool(options.model or options.like),
            )
    if not report.ok:
        raise typer.Exit(EXIT_FAILED)


@app.command(cls=CommandWithShortHelp)
@add_flags(StatsOptions, positional=["checkpoint"])
def stats(as_json: JsonFlag = False, _help_all: HelpAllFlag = False, **flags: Any) -> None:
    """Measure a checkpoint's values by layer, and say what stands out."""
    with exiting_on_errors(as_json, writes_targets=False):
        from ..api.stats import run_stats

        options = StatsOptions(**select_typed_flags(StatsOptions, flags))
        report = run_stats(options, ConsoleListener())
        if as_json:
            print_json(report)
        else:
            print_stats_report(report)


@app.command(cls=CommandWithShortHelp)
@add_flags(DiffOptions, positional=["a", "b"])
def diff(as_json: JsonFlag = False, _help_all: HelpAllFlag = False, **flags: Any) -> None:
    """Say how far each tensor has moved between saves.

    Name two checkpoints, or a run's folder to follow all its saves.
    """
    with exiting_on_errors(as_json, writes_targets=False):
        from ..api.diff import run_diff

        options = DiffOptions(**select_typed_flags(DiffOptions, flags))
        report = run_diff(options, ConsoleListener())
        if as_json:
            print_json(report)
        else:
            print_diff_report(report)


@app.command(cls=CommandWithShortHelp)
@add_flags(FamilyOptions, positional=["path"])
def family(_help_all: HelpAllFlag = False, **flags: Any) -> None:
    """Print a family file, which says how mp splits a model.

    With --model the splits are found by running it. Otherwise the file is a draft to complete.
    """
    with exiting_on_errors(as_json=False, writes_targets=False):
        from ..api.family import run_family

        options = FamilyOptions(**select_typed_flags(FamilyOptions, flags))
        for line in run_family(options, ConsoleListener()).splitlines():
            print_line(line)


@app.command(cls=CommandWithShortHelp)
@add_flags(AverageOptions, positional=["src_path"])
def average(as_json: JsonFlag = False, _help_all: HelpAllFlag = False, **flags: Any) -> None:
    """Average the weights of several checkpoints of one model.

    The sources may have any layouts and degrees. The target has the last one's, unless you name
    others as for adapt.
    """
    with exiting_on_errors(as_json, writes_targets=not flags["dry_run"]):
        from ..api.average import run_average

        options = AverageOptions(**select_typed_flags(AverageOptions, flags))
        report = run_average(options, ConsoleListener())
        _print_conversion_report(report, as_json)


@app.command(cls=CommandWithShortHelp)
@add_flags(SplitOptions)
def split(as_json: JsonFlag = False, _help_all: HelpAllFlag = False, **flags: Any) -> None:
    """Write per-rank weights for serving."""
    with exiting_on_errors(as_json, writes_targets=not flags["dry_run"]):
        from ..api.split import run_split

        options = SplitOptions(**select_typed_flags(SplitOptions, flags))
        report = run_split(options, ConsoleListener())
        _print_conversion_report(report, as_json)


@app.command(cls=CommandWithShortHelp)
@add_flags(RunOptions)
def batch(
    file: Annotated[
        str, typer.Argument(help="A YAML file with a list `jobs`.", show_default=False)
    ],
    as_json: JsonFlag = False,
    _help_all: HelpAllFlag = False,
    **flags: Any,
) -> None:
    """Run a list of conversions. One that fails does not stop the rest."""
    with exiting_on_errors(as_json, writes_targets=True):
        from ..jobs.batch import run_batch

        typed_flags = select_typed_flags(RunOptions, flags)
        record_by_number = {}
        for number, record in run_batch(expand_path(file), typed_flags, ConsoleListener()):
            print_job(record, as_json)
            record_by_number[number] = record
        # With --json, stdout must hold nothing but JSON.
        print_batch_summary(record_by_number, to_stderr=as_json)
    if any(record.error for record in record_by_number.values()):
        raise typer.Exit(EXIT_FAILED)


@app.command(cls=CommandWithShortHelp)
@add_flags(AdaptOptions, without=["src_path", "overwrite"])
def watch(
    folder: Annotated[str, typer.Argument(help="Where a job saves.", show_default=False)],
    settle: Annotated[
        float,
        typer.Option(
            min=0,
            metavar="X",
            rich_help_panel=RUN,
            help="Seconds that a save's files must stay unchanged. Default: 10.",
        ),
    ] = 10,
    interval: Annotated[
        float,
        typer.Option(
            min=0.01,
            metavar="X",
            rich_help_panel=RUN,
            help="Seconds between looks at the folder. Default: 2.",
        ),
    ] = 2,
    once: Annotated[
        bool, typer.Option("--once", rich_help_panel=RUN, help="Convert what is there, and end.")
    ] = False,
    as_json: JsonFlag = False,
    _help_all: HelpAllFlag = False,
    **flags: Any,
) -> None:
    """Convert each checkpoint that appears in a folder. Nothing is deleted.

    Targets go beside their sources, or under --dst_path. SIGTERM ends the watch.
    """
    has_failed = False
    with exiting_on_errors(as_json, writes_targets=True):
        try:
            from ..jobs.watch import Pace, Watcher

            options = AdaptOptions(**select_typed_flags(AdaptOptions, flags))
            watcher = Watcher(folder, options, Pace(settle, interval, once), ConsoleListener())
            print_message(f"watching {watcher.folder}")
            for record in watcher.run():
                print_job(record, as_json)
                if record.status in ("refused", "failed"):
                    has_failed = True
        except Terminated:
            # SIGTERM is how an endless watch should end, but with --once it leaves work undone.
            if once:
                raise
    if once and has_failed:
        raise typer.Exit(EXIT_FAILED)
