"""A short --help with the flags that most people need, and --help-all with every flag."""

from __future__ import annotations

from typing import Any, NamedTuple

from typer.core import TyperCommand

from ..option_types import DEGREES, FORM, PATHS
from .flags import choices_of

WANTS_ALL = "pp_adaptor.help_all"
"""A key in the context's `meta`."""
_FIRST_GROUPS = (PATHS, DEGREES, FORM)
_WIDTH, _FLAG_WIDTH = 100, 24


class _Page(NamedTuple):
    flags: str
    """Those in the short help."""
    examples: dict[str, str]
    """Each command's words, after what it is for."""


_PAGES = {
    "adapt": _Page(
        "src_path dst_path dst_pp dst_vp dst_mp dst_sharding dst_ep dst_layout dtype merge_lora "
        "config model dry_run strict overwrite",
        {
            "Resume at other degrees": "--src_path step_100 --dst_pp 2 --dst_mp 4",
            "Export to Hugging Face": "--src_path step_100 --dst_layout huggingface",
            "Start from a public model": "--src_path Qwen3-8B --dst_layout flex --dst_mp 2",
            "Merge a LoRA": "--src_path Qwen3-8B --merge_lora my_adapter",
        },
    ),
    "peek": _Page(
        "tensors filter md5 config as_json",
        {"Describe it": "step_100", "List some tensors": "step_100 --filter '*.q_proj.*'"},
    ),
    "verify": _Page(
        "tolerance weights_only merge_lora config model paddle as_json",
        {"Check a conversion": "step_100 step_100_pp2", "Check one checkpoint": "step_100"},
    ),
    "split": _Page(
        "model_path output_path new_yaml_file_path attn_tp_size moe_tp_size embed_tp_size "
        "world_size node_num node_rank dtype dry_run overwrite",
        {"Split it": "--model_path pangu --output_path ranks --new_yaml_file_path runner.yaml"},
    ),
    "batch": _Page(
        "dry_run strict overwrite checksum workers as_json", {"Run a list": "jobs.yaml --json"}
    ),
    "watch": _Page(
        "dst_path dst_pp dst_mp dst_sharding dst_layout weights_only settle once strict as_json",
        {"Convert each save": "saves --dst_path converted --dst_pp 2"},
    ),
}


def described(parameter: Any) -> tuple[str, str]:
    if parameter.param_type_name == "argument":
        return parameter.name.upper(), parameter.help
    spellings = " ".join(filter(None, [", ".join(parameter.opts), parameter.metavar]))
    choices = ", ".join(choices_of(parameter.name))
    return spellings, f"{parameter.help} Choices: {choices}." if choices else parameter.help


def grouped(parameters: list[Any], is_all: bool) -> dict[str, list[Any]]:
    groups: dict[str, list[Any]] = {"Arguments": [], **{title: [] for title in _FIRST_GROUPS}}
    for parameter in parameters:
        own = parameter.rich_help_panel if is_all else "Common flags"
        is_argument = parameter.param_type_name == "argument"
        groups.setdefault("Arguments" if is_argument else own or "Output", []).append(parameter)
    return {title: own for title, own in groups.items() if own}


class Command(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        page, is_all = _PAGES[self.name or ""], ctx.meta.get(WANTS_ALL, False)
        arguments = [p for p in self.params if p.param_type_name == "argument"]
        flags = {p.name: p for p in self.params if p not in arguments and not p.is_eager}
        shown = list(flags.values()) if is_all else [flags[name] for name in page.flags.split()]
        formatter.width = min(max(formatter.width, 78), _WIDTH)
        self.format_usage(ctx, formatter)
        self.format_help_text(ctx, formatter)
        with formatter.section("Examples"):
            for purpose, words in page.examples.items():
                formatter.write(f"  # {purpose}\n  {ctx.command_path} {words}\n")
        for title, parameters in grouped([*arguments, *shown], is_all).items():
            with formatter.section(title):
                formatter.write_dl(list(map(described, parameters)), col_max=_FLAG_WIDTH)
        if not is_all:
            formatter.write_paragraph()
            formatter.write_text(f"--help-all lists all {len(flags)} flags.")
