"""Writes a short --help with the flags that most people need, and --help-all with every flag.

A parameter here is Typer's object for one flag, or for one positional argument.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from typer.core import TyperCommand

from ..option_types import DEGREES, FORM, PATHS
from .flags import list_choices

WANTS_ALL_FLAGS = "pp_adaptor.help_all"
"""--help-all sets this key in the `meta` of Typer's context, before it asks for the help."""

_FIRST_HEADINGS = ("Arguments", PATHS, DEGREES, FORM)
_LEAST_WIDTH = 78
_MOST_WIDTH = 100
_FLAG_COLUMN_WIDTH = 24


class _HelpPage(NamedTuple):
    examples: dict[str, str]
    """`examples` maps what a user wants to do to the words that follow the command."""
    common_flags: str = ""
    """`common_flags` names the flags of the short help, with spaces between them."""
    summary: str = ""
    """`summary` is the short help of a command whose common flags would overfill a screen."""


_ADAPT_SUMMARY = """
  Convert a checkpoint. Name only what changes. The source is never touched.

Examples:
  pp-adapt adapt --src_path step_100 --dst_pp 2 --dst_mp 4
  pp-adapt adapt --src_path step_100 --job new.yaml --gpus 48
  pp-adapt adapt --src_path step_100 --dst_layout huggingface

Common flags:
  --src_path PATH      The checkpoint. Default: this folder.
  --dst_path PATH      The target. Default: a new folder beside the source.
  --job PATH --gpus N  The new job's YAML or JSON, and its number of GPUs.
  --dst_pp N, --dst_vp N, --dst_mp N, --dst_sharding N, --dst_ep N
                       Pipeline, virtual, tensor, sharding and expert degrees.
  --dst_layout NAME    fleet, flex, trainer, unified, single, huggingface, peft
  --dtype NAME         Cast the weights to float32, bfloat16 or float16.
  --merge_lora PATH    A LoRA adapter to add to the weights.
  --config PATH        The model's config.json, where the checkpoint has none.
  --model FILE.py:F    The function that builds the new job's model.
  --dry_run            Print the plan and write nothing.
  --strict             Refuse wherever something would be assumed.
"""

_PAGE_BY_COMMAND = {
    "adapt": _HelpPage(
        summary=_ADAPT_SUMMARY,
        examples={
            "Resume in a new job": "--src_path step_100 --job new.yaml --gpus 48",
            "Resume at other degrees": "--src_path step_100 --dst_pp 2 --dst_mp 4",
            "Export to Hugging Face": "--src_path step_100 --dst_layout huggingface",
            "Start from a public model": "--src_path Qwen3-8B --dst_layout flex --dst_mp 2",
            "Merge a LoRA": "--src_path Qwen3-8B --merge_lora my_adapter",
        },
    ),
    "plan": _HelpPage(
        common_flags="gpus job gpu_memory choose write_job as_json",
        examples={
            "See what 48 GPUs can run": "checkpoint-500 --gpus 48 --gpu_memory 80GB",
            "Write the new job": "checkpoint-500 --gpus 48 --job old.yaml --write_job new.yaml",
        },
    ),
    "peek": _HelpPage(
        common_flags="tensors filter md5 config as_json",
        examples={"Describe it": "step_100", "List some tensors": "step_100 --filter '*.q_proj.*'"},
    ),
    "verify": _HelpPage(
        common_flags="tolerance weights_only merge_lora config job model run python paddle as_json",
        examples={
            "Check a conversion": "step_100 step_100_pp2",
            "Run both models too": "step_100 export --run --python ENV/bin/python",
            "Check one checkpoint": "step_100",
        },
    ),
    "stats": _HelpPage(
        common_flags="family config workers as_json",
        examples={"Look for NaN and outliers": "step_100", "List every tensor": "step_100 --json"},
    ),
    "diff": _HelpPage(
        common_flags="plot family config workers as_json",
        examples={
            "Compare two saves": "step_100 step_200",
            "Follow a run, and draw it": "output --plot run.png",
        },
    ),
    "family": _HelpPage(
        common_flags="model inputs dst_mp config",
        examples={
            "Find the splits by running": "step_100 --model train.py:build > my_model.yaml",
            "Draft them from the files": "step_100 > my_model.yaml",
        },
    ),
    "average": _HelpPage(
        common_flags="dst_path last weights ema keep_optimizer dst_layout dtype dry_run overwrite",
        examples={
            "Export the last saves' mean": "output --last 3 --dst_layout huggingface",
            "Weigh the sources": "step_100 step_200 step_300 --weights 1,2,5 --dst_path mean",
            "Go on training from it": "output --last 5 --ema 0.9 --keep_optimizer",
        },
    ),
    "split": _HelpPage(
        common_flags="model_path output_path new_yaml_file_path attn_tp_size moe_tp_size "
        "embed_tp_size world_size node_num node_rank dtype dry_run overwrite",
        examples={
            "Split it": "--model_path pangu --output_path ranks --new_yaml_file_path runner.yaml"
        },
    ),
    "batch": _HelpPage(
        common_flags="dry_run strict overwrite checksum workers as_json",
        examples={"Run a list": "jobs.yaml --json"},
    ),
    "watch": _HelpPage(
        common_flags="dst_path job dst_pp dst_mp dst_sharding dst_layout weights_only settle "
        "once strict as_json",
        examples={"Convert each save": "saves --dst_path converted --dst_pp 2"},
    ),
}


class CommandWithShortHelp(TyperCommand):
    """Such a command's help has examples, and lists only its common flags unless all are wanted."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        """Writes the help page into the formatter. Typer calls this."""
        page = _PAGE_BY_COMMAND[self.name or ""]
        flag_by_name = self._index_flags()
        formatter.width = min(max(formatter.width, _LEAST_WIDTH), _MOST_WIDTH)
        self.format_usage(ctx, formatter)
        if ctx.meta.get(WANTS_ALL_FLAGS, False):
            self._write_details(ctx, formatter, page, list(flag_by_name.values()))
            return
        if page.summary:
            formatter.write(page.summary)
        else:
            common_flags = [flag_by_name[name] for name in page.common_flags.split()]
            self._write_details(ctx, formatter, page, common_flags)
        formatter.write_paragraph()
        formatter.write_text(f"--help-all lists all {len(flag_by_name)} flags.")

    def _write_details(self, ctx: Any, formatter: Any, page: _HelpPage, flags: list[Any]) -> None:
        """Writes what the command does, its examples, its arguments and these flags."""
        wants_all_flags = ctx.meta.get(WANTS_ALL_FLAGS, False)
        arguments = [parameter for parameter in self.params if _is_argument(parameter)]
        self.format_help_text(ctx, formatter)
        with formatter.section("Examples"):
            for purpose, words in page.examples.items():
                formatter.write(f"  # {purpose}\n  {ctx.command_path} {words}\n")
        for heading, parameters in group_by_heading(arguments + flags, wants_all_flags).items():
            rows = [describe_parameter(parameter) for parameter in parameters]
            with formatter.section(heading):
                formatter.write_dl(rows, col_max=_FLAG_COLUMN_WIDTH)

    def _index_flags(self) -> dict[str | None, Any]:
        """Returns the flags by name, without eager ones like --help-all, which act at once."""
        flag_by_name: dict[str | None, Any] = {}
        for parameter in self.params:
            if not _is_argument(parameter) and not parameter.is_eager:
                flag_by_name[parameter.name] = parameter
        return flag_by_name


def describe_parameter(parameter: Any) -> tuple[str, str]:
    """Returns the two columns of a parameter's row in the help: how it is typed, and its text."""
    if _is_argument(parameter):
        return parameter.name.upper(), parameter.help
    usage = ", ".join(parameter.opts)
    if parameter.metavar:
        usage += f" {parameter.metavar}"
    text = parameter.help
    choices = list_choices(parameter.name)
    if choices:
        text += f" Choices: {', '.join(choices)}."
    return usage, text


def group_by_heading(parameters: list[Any], wants_all_flags: bool) -> dict[str, list[Any]]:
    """Returns the parameters under each heading of the help, with the headings in their order."""
    groups: dict[str, list[Any]] = {heading: [] for heading in _FIRST_HEADINGS}
    for parameter in parameters:
        heading = _choose_heading(parameter, wants_all_flags)
        groups.setdefault(heading, []).append(parameter)
    return {heading: group for heading, group in groups.items() if group}


def _choose_heading(parameter: Any, wants_all_flags: bool) -> str:
    if _is_argument(parameter):
        return "Arguments"
    if not wants_all_flags:
        return "Common flags"
    return parameter.rich_help_panel or "Output"


def _is_argument(parameter: Any) -> bool:
    return bool(parameter.param_type_name == "argument")
