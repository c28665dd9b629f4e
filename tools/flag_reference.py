"""Writes docs/reference/flags.md from the commands' own help: python -m tools.flag_reference"""

from pathlib import Path
from typing import Any

import typer

from pp_adaptor.cli.commands import app
from pp_adaptor.cli.help import describe_parameter, group_by_heading

PAGE = Path(__file__).parent.parent / "docs/reference/flags.md"
_START = """# Flags

`pp-adapt COMMAND --help-all` prints the same. A flag takes dashes too, as in `--dst-pp`.
A table that a later command takes whole is one of [adapt](#adapt)'s.
`pp-adapt --install-completion` sets up completion for your shell.
"""


def _format_tables(parameters: list[Any]) -> list[str]:
    """Returns a Markdown table for each heading of the help."""
    tables = []
    for title, group in group_by_heading(parameters, True).items():
        rows = [f"| `{flag}` | {text} |" for flag, text in map(describe_parameter, group)]
        tables.append("\n".join([f"| {title} | |", "|---|---|", *rows, ""]))
    return tables


def _name_repeated_flags(repeated: list[Any], adapt_parameters: list[Any]) -> str:
    """Returns a sentence with these flags. A whole table of adapt's is named by its heading."""
    names = []
    remaining = {describe_parameter(parameter): parameter for parameter in repeated}
    for title, group in group_by_heading(adapt_parameters, True).items():
        rows = [describe_parameter(parameter) for parameter in group]
        if len(rows) > 1 and all(row in remaining for row in rows):
            short_title = title.partition(" (")[0]
            names.append(f"the table *{short_title}*")
            for row in rows:
                del remaining[row]
    names += [f"`{parameter.opts[0]}`" for parameter in remaining.values()]
    return f"As above: {', '.join(names)}.\n"


def _list_parameters(command: Any) -> list[Any]:
    """Returns a command's arguments and flags, without those like --help-all, which act at once."""
    return [parameter for parameter in command.params if not parameter.is_eager]


def page() -> str:
    """Returns the page's text. A flag is described under the first command that has it."""
    app_command: Any = typer.main.get_command(app)
    adapt_parameters = _list_parameters(app_command.commands["adapt"])
    lines = [_START]
    listed = set[tuple[str, str]]()
    for name, command in app_command.commands.items():
        parameters = _list_parameters(command)
        flags = [p for p in parameters if p.param_type_name == "option"]
        repeated = [flag for flag in flags if describe_parameter(flag) in listed]
        lines.append(f"## {name}\n\n{command.help.splitlines()[0]}\n")
        lines += _format_tables([p for p in parameters if p not in repeated])
        if repeated:
            lines.append(_name_repeated_flags(repeated, adapt_parameters))
        listed.update(map(describe_parameter, parameters))
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
