"""The commands. Each imports its work when it runs, so that --help and peek start quickly."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from ..api.reports import AdaptReport
from ..options import AdaptOptions, PeekOptions, SplitOptions, VerifyOptions
from ..version import __version__
from . import printing
from .flags import given, with_flags
from .running import FAILED, Console, exiting

app = typer.Typer(
    help="Re-lays PaddlePaddle training checkpoints offline, on a CPU box.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda token: token.replace("-", "_"),
    },
)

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


@app.command()
@with_flags(AdaptOptions)
def adapt(as_json: Json = False, **flags: Any) -> None:
    """Convert a checkpoint to other degrees or another layout.

    Most often, in the checkpoint's folder: pp-adapt adapt --dst_pp 2
    """
    with exiting(as_json):
        from ..api.adapt import run_adapt

        _show(run_adapt(AdaptOptions(**given(AdaptOptions, flags)), Console()), as_json)


@app.command()
@with_flags(PeekOptions, arguments=["path"])
def peek(as_json: Json = False, **flags: Any) -> None:
    """Show what a checkpoint or a file holds."""
    with exiting(as_json):
        from ..api.peek import run_peek

        report = run_peek(PeekOptions(**given(PeekOptions, flags)))
        printing.json(report) if as_json else printing.peeked(report)


@app.command()
@with_flags(VerifyOptions, arguments=["src", "dst"])
def verify(as_json: Json = False, **flags: Any) -> None:
    """Say whether two checkpoints hold the same training state, or whether one is sound."""
    with exiting(as_json):
        from ..api.verify import run_verify

        options = VerifyOptions(**given(VerifyOptions, flags))
        report = run_verify(options)
        printing.json(report) if as_json else printing.verified(report, options.dst is None)
    if not report.ok:
        raise typer.Exit(FAILED)


@app.command()
@with_flags(SplitOptions)
def split(as_json: Json = False, **flags: Any) -> None:
    """Write per-rank weights for serving."""
    with exiting(as_json):
        from ..api.split import run_split

        _show(run_split(SplitOptions(**given(SplitOptions, flags)), Console()), as_json)
