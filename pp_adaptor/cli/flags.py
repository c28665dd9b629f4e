"""Makes a command's flags of an options class."""

from __future__ import annotations

import dataclasses
import inspect
import typing
from collections.abc import Callable, Collection, Iterator
from typing import Annotated, Any, Literal

import typer

from ..option_types import DEGREES, FORM, PATHS, Option, describe

_FIRST_GROUPS = (PATHS, DEGREES, FORM)
_METAVARS = {int: "N", float: "X", str: "TEXT"}


def _parameter(option: Option, is_argument: bool) -> inspect.Parameter:
    name, kind, default, about, is_path = option
    text, is_required = about.help, default is dataclasses.MISSING
    if typing.get_origin(kind) is Literal:
        text, kind = f"{', '.join(typing.get_args(kind))}. {text}", str
    if is_argument:
        kind, info = str, typer.Argument(help=text, show_default=False, metavar=name.upper())
    else:
        spellings = [f"--{word}" for word in option.spellings]
        metavar = None if kind is bool else "PATH" if is_path else _METAVARS[kind]
        info = typer.Option(
            *spellings, help=text, rich_help_panel=about.group, show_default=False, metavar=metavar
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
    def place(option: Option) -> int:
        group = option.about.group
        return _FIRST_GROUPS.index(group) if group in _FIRST_GROUPS else len(_FIRST_GROUPS)

    for option in sorted(describe(options), key=place):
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
