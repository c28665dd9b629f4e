"""Writes docs/reference/flags.md from the commands' own help: python -m tools.flag_reference"""

from pathlib import Path
from typing import Any

import typer

from pp_adaptor.cli.commands import app
from pp_adaptor.cli.help import describe_parameter, group_by_heading

PAGE = Path(__file__).parent.parent / "docs/reference/flags.md"
_START = """# Flags

`pp-adapt COMMAND --help-all` prints the same. A flag takes dashes too, as in `--dst-pp`.
`pp-adapt --install-completion` sets up completion for your shell.
"""


def _format_tables(parameters: list[Any]) -> list[str]:
    """Returns a Markdown table for each heading of the help."""
    tables = []
    for title, group in group_by_heading(parameters, True).items():
        rows = [f"| `{flag}` | {text} |" for flag, text in map(describe_parameter, group)]
        tables.append("\n".join([f"| {title} | |", "|---|---|", *rows, ""]))
    return tables


def page() -> str:
    """Returns the page's text. A flag is described under the first command that has it."""
    app_command: Any = typer.main.get_command(app)
    lines = [_START]
    listed = set[tuple[str, str]]()
    for name, command in app_command.commands.items():
        parameters = [p for p in command.params if not p.is_eager]
        repeated = [p for p in parameters if describe_parameter(p) in listed]
        lines.append(f"## {name}\n\n{command.help.splitlines()[0]}\n")
        lines += _format_tables([p for p in parameters if p not in repeated])
        if repeated:
            flags = ", ".join(f"`{p.opts[0]}`" for p in repeated)
            lines.append(f"As above: {flags}.\n")
        listed.update(map(describe_parameter, parameters))
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
