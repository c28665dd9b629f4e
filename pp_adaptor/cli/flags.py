"""Makes a command's flags of an options class."""

from __future__ import annotations

import dataclasses
import inspect
import typing
from collections.abc import Callable, Collection, Iterator
from functools import cache
from typing import Annotated, Any, Literal

import typer

from ..api.options import AdaptOptions
from ..option_types import Option, describe

_METAVARS = {int: "N", float: "X", str: "TEXT"}


@cache
def choices_of(name: str) -> tuple[str, ...]:
    """The words that a flag takes, if it takes no others."""
    if name.endswith("_library"):
        from ..families.catalog import paddles_libraries

        return tuple(paddles_libraries())
    kinds = {option.name: option.type for option in describe(AdaptOptions)}
    return typing.get_args(kinds[name]) if typing.get_origin(kinds.get(name)) is Literal else ()


def _completions(name: str) -> Callable[[str], list[str]]:
    def complete(incomplete: str) -> list[str]:
        from ..families.catalog import shipped_names

        others = {"family": shipped_names(), "segment_method": ["layer", "uniform", "balanced"]}
        return [w for w in others.get(name, choices_of(name)) if w.startswith(incomplete.lower())]

    return complete


def _parameter(option: Option, is_argument: bool) -> inspect.Parameter:
    name, kind, default, about, is_path = option
    is_required, is_choice = default is dataclasses.MISSING, typing.get_origin(kind) is Literal
    kind = str if is_choice or is_argument else kind
    if is_argument:
        info = typer.Argument(help=about.help, metavar=name.upper())
    else:
        metavar = None if kind is bool else "PATH" if is_path else _METAVARS[kind]
        info = typer.Option(
            *(f"--{word}" for word in option.all_names),
            help=about.help,
            rich_help_panel=about.group,
            metavar="NAME" if is_choice or name.endswith(("_library", "family")) else metavar,
            autocompletion=_completions(name) if kind is str else None,
        )
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if is_required else False if kind is bool else None,
        annotation=Annotated[kind, info],
    )


def _parameters(
    options: type, arguments: Collection[str], without: Collection[str]
) -> Iterator[inspect.Parameter]:
    for option in describe(options):
        if option.name not in without:
            yield _parameter(option, option.name in arguments)


def with_flags(
    options: type, arguments: Collection[str] = (), without: Collection[str] = ()
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """The command gets the values as its `**flags`. Pass those to `given`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        signature = inspect.signature(command, eval_str=True)
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        parameters = [*own, *_parameters(options, arguments, without)]
        vars(command)["__signature__"] = signature.replace(parameters=parameters)
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def given(options: type, flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that were typed. A choice may be typed in any letter case."""
    choices = {o.name for o in describe(options) if typing.get_origin(o.type) is Literal}
    typed = {name: v for name, v in flags.items() if v is not None and v is not False and v != []}
    return {name: value.lower() if name in choices else value for name, value in typed.items()}
