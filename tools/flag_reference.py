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


def page() -> str:
    app_command: Any = typer.main.get_command(app)
    lines, listed = [_START], set[tuple[str, str]]()
    for name, command in app_command.commands.items():
        own = [p for p in command.params if not p.is_eager]
        repeated = [p for p in own if describe_parameter(p) in listed]
        lines.append(f"## {name}\n\n{command.help.splitlines()[0]}\n")
        for title, group in group_by_heading([p for p in own if p not in repeated], True).items():
            rows = (f"| `{flag}` | {text} |" for flag, text in map(describe_parameter, group))
            lines.append("\n".join([f"| {title} | |", "|---|---|", *rows, ""]))
        if repeated:
            lines.append(f"As above: {', '.join(f'`{p.opts[0]}`' for p in repeated)}.\n")
        listed.update(map(describe_parameter, own))
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
