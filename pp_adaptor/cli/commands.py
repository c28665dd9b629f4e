"""The commands. Each imports its work when it runs, so that --help and peek start quickly."""

from __future__ import annotations

from contextlib import suppress
from typing import Annotated, Any

import typer

from ..api.options import AdaptOptions, PeekOptions, RunOptions, SplitOptions, VerifyOptions
from ..api.reports import AdaptReport, JobRecord
from ..option_types import RUN
from ..paths import expanded
from ..version import __version__
from . import printing
from .flags import given, with_flags
from .help import WANTS_ALL, Command
from .running import FAILED, Console, Terminated, exiting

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
        "token_normalize_func": lambda token: token.replace("-", "_"),
    },
)


def _show_all_flags(context: typer.Context, is_asked: bool) -> None:
    if is_asked and not context.resilient_parsing:
        context.meta[WANTS_ALL] = True
        typer.echo(context.get_help())
        raise typer.Exit


HelpAll = Annotated[
    bool,
    typer.Option(
        "--help-all",
        callback=_show_all_flags,
        is_eager=True,
        expose_value=False,
        help="List every flag.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def _show_version(is_asked: bool) -> None:
    if is_asked:
        printing.line(f"pp-adapt {__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    pass


def _show(report: AdaptReport, as_json: bool) -> None:
    printing.json(report) if as_json else printing.adapted(report)


@app.command(cls=Command)
@with_flags(AdaptOptions)
def adapt(as_json: Json = False, _all: HelpAll = False, **flags: Any) -> None:
    """Convert a checkpoint to other degrees or another layout.

    Name only what changes. The rest is read from the source, which is never touched.
    """
    with exiting(as_json, writes=not flags["dry_run"]):
        from ..api.adapt import run_adapt

        _show(run_adapt(AdaptOptions(**given(AdaptOptions, flags)), Console()), as_json)


@app.command(cls=Command)
@with_flags(PeekOptions, arguments=["path"])
def peek(as_json: Json = False, _all: HelpAll = False, **flags: Any) -> None:
    """Show what a checkpoint or a file holds."""
    with exiting(as_json, writes=False):
        from ..api.peek import run_peek

        report = run_peek(PeekOptions(**given(PeekOptions, flags)))
        printing.json(report) if as_json else printing.peeked(report)


@app.command(cls=Command)
@with_flags(VerifyOptions, arguments=["src", "dst"])
def verify(as_json: Json = False, _all: HelpAll = False, **flags: Any) -> None:
    """Compare two checkpoints, or check that one is sound."""
    with exiting(as_json, writes=False):
        from ..api.verify import run_verify

        options = VerifyOptions(**given(VerifyOptions, flags))
        report = run_verify(options)
        printing.json(report) if as_json else printing.verified(report, options.dst is None)
    if not report.ok:
        raise typer.Exit(FAILED)


@app.command(cls=Command)
@with_flags(SplitOptions)
def split(as_json: Json = False, _all: HelpAll = False, **flags: Any) -> None:
    """Write per-rank weights for serving."""
    with exiting(as_json, writes=not flags["dry_run"]):
        from ..api.split import run_split

        _show(run_split(SplitOptions(**given(SplitOptions, flags)), Console()), as_json)


def _show_job(record: JobRecord, as_json: bool) -> None:
    printing.json(record) if as_json else printing.job(record)
    if record.error and record.status == "waiting":
        printing.message(f"waiting: {record.error.splitlines()[0]}")
    elif record.error:
        for text in (record.traceback or "").splitlines():
            printing.message(text)
        printing.errors([record.error])


@app.command(cls=Command)
@with_flags(RunOptions)
def batch(
    file: Annotated[
        str, typer.Argument(help="A YAML file with a list `jobs`.", show_default=False)
    ],
    as_json: Json = False,
    _all: HelpAll = False,
    **flags: Any,
) -> None:
    """Run a list of conversions. One that fails does not stop the rest."""
    with exiting(as_json):
        from ..jobs.batch import run_batch

        records = {}
        for number, record in run_batch(expanded(file), given(RunOptions, flags), Console()):
            _show_job(record, as_json)
            records[number] = record
        printing.job_summary(records, as_json)
    if any(record.error for record in records.values()):
        raise typer.Exit(FAILED)


@app.command(cls=Command)
@with_flags(AdaptOptions, without=["src_path", "overwrite"])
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
    as_json: Json = False,
    _all: HelpAll = False,
    **flags: Any,
) -> None:
    """Convert each checkpoint that appears in a folder. Nothing is deleted.

    Targets go beside their sources, or under --dst_path. SIGTERM ends the watch.
    """
    has_failed = False
    endings = () if once else (Terminated,)  # With --once, SIGTERM leaves work undone.
    with exiting(as_json), suppress(*endings):
        from ..jobs.watch import Pace, Watcher

        options, pace = AdaptOptions(**given(AdaptOptions, flags)), Pace(settle, interval, once)
        watcher = Watcher(folder, options, pace, Console())
        printing.message(f"watching {watcher.folder}")
        for record in watcher.run():
            _show_job(record, as_json)
            has_failed |= record.status in ("refused", "failed")
    if once and has_failed:
        raise typer.Exit(FAILED)
