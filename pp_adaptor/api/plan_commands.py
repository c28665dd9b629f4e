"""Turns a plan into the options of `adapt`: for the plan's trial, and for the command to run next.

With the job's file at hand, the command is `adapt --job`. Otherwise it names the target in flags.
"""

from __future__ import annotations

import dataclasses
import os
import shlex
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ..extract import Extraction
from ..families.catalog import TRANSFORMERS
from ..hints import Hints
from ..layouts import LAYOUTS
from ..layouts.common.layout import WriteContext
from ..model.arguments import JobArguments
from ..model.files import TrainerFiles
from ..model.model import Adapter
from ..model.notes import Notes
from ..model.request import DEGREE_NAMES, Request
from ..model.sharding import DEFAULT_BUCKET_MB
from ..option_types import describe_options
from ..paths import list_paths, resolve_location, resolve_path
from ..planning.search import FoundPlan
from ..storage.locations import Location
from ..storage.urls import Url
from .job_arguments import add_hints_of_job
from .job_checks import check_target_suits_job
from .job_options import apply_arguments
from .options import AdaptOptions, PlanOptions, copy_hints
from .places import choose_destination
from .request import find_unused_flags, make_request


@dataclass(frozen=True)
class PlanConverter:
    """This gives each trial the request that `adapt` would make, and runs `adapt`'s checks."""

    source: Extraction
    hints: Hints
    has_job_file: bool

    @cached_property
    def _options_of_hints(self) -> AdaptOptions:
        return AdaptOptions(**vars(self.hints))

    def choose_options(self, arguments: JobArguments, notes: Notes) -> AdaptOptions:
        """Returns the options for a target that the job resumes from, or refuses the job."""
        if arguments.keys:  # Arguments that were inferred from tensor files have no keys.
            return apply_arguments(self._options_of_hints, arguments, self.source, notes)
        return dataclasses.replace(self._options_of_hints, **self._choose_plain_options(arguments))

    def _choose_plain_options(self, arguments: JobArguments) -> dict[str, Any]:
        """Returns the options for a job that only the source's files describe."""
        layout = arguments.layout or self.source.job.layout
        degrees = arguments.degrees
        if arguments.deals_experts_over_dp:
            degrees = replace(degrees, ep=degrees.dp)
        options: dict[str, Any] = {"dst_layout": layout}
        if layout == "unified" and not isinstance(self.source.model, Adapter):
            return options
        for name in LAYOUTS[layout].capacity.degrees:
            options[f"dst_{name}"] = getattr(degrees, name)
        if degrees.sharding > 1 and layout != "unified":
            options["dst_sharding_kind"] = arguments.sharding_kind
            options["save_sharded_model"] = arguments.spreads_weights
        if self.source.job.library.value == TRANSFORMERS:
            options["dst_library"] = arguments.library
        return options

    def make_request(self, arguments: JobArguments, notes: Notes) -> Request:
        request = make_request(self.choose_options(arguments, notes))
        if self.has_job_file:
            return replace(request, job=True)
        return replace(request, pipe_settings=None, moe_suffix=None)  # No flag gives these.

    def check_target(self, arguments: JobArguments, context: WriteContext) -> None:
        if self.has_job_file:
            check_target_suits_job(arguments, context)


@dataclass(frozen=True)
class NextCommand:
    """This is the command that carries out the chosen plan."""

    options: PlanOptions
    hints: Hints
    """These are the user's hints, with those that the job's file adds."""
    source: Extraction
    plan: FoundPlan
    job_file: Path | None

    @cached_property
    def _adapt_options(self) -> AdaptOptions:
        converter = PlanConverter(self.source, self.hints, self.job_file is not None)
        return converter.choose_options(self.plan.arguments, Notes())

    @cached_property
    def target_path(self) -> Location:
        """This is where `adapt` would put the target by itself: beside the source."""
        target = self.plan.trial.target
        request = make_request(self._adapt_options)
        layout = LAYOUTS[target.layout]
        return choose_destination(self._adapt_options, request, self.source, layout, target).path

    def format_line(self) -> str:
        """Returns the command, quoted for a shell."""
        if self.job_file and not self.options.write_job and self._needs_job_file():
            return shlex.join(self._list_write_job_command(self.job_file))
        words = ["pp-adapt", "adapt"]
        for root in self.source.storage.roots:
            words += ["--src_path", _shorten_path(root)]
        words += ["--dst_path", _shorten_path(self.target_path)]
        if self.options.write_job:
            words += self._list_job_flags(resolve_path(self.options.write_job))
        else:
            words += self._list_target_flags()
        return shlex.join(words)

    def _list_job_flags(self, new_file: Path) -> list[str]:
        """Returns --job and --gpus for the new job, and the user's flags about the source."""
        hints = copy_hints(self.options)
        if add_hints_of_job(hints, new_file).config is None:
            # The old job file may give its model's config by a relative path, which does not work
            # from the new file's folder.
            hints = dataclasses.replace(hints, config=self.hints.config)
        job_flags = ["--job", _shorten_path(new_file), "--gpus", str(self.options.gpus)]
        return job_flags + _spell_flags(Hints, hints)

    def _needs_job_file(self) -> bool:
        """Tells whether the target depends on an argument that `adapt` has no flag for."""
        arguments = self.plan.arguments
        if arguments.degrees.pp > 1 and arguments.pipe_settings:
            return True
        had_moe_suffix = self.source.job.get_layout_files(TrainerFiles).has_moe_suffix
        is_for_rank_files = self.plan.trial.target.files.is_per_rank
        return is_for_rank_files and had_moe_suffix != arguments.deals_experts_over_dp

    def _list_write_job_command(self, job_file: Path) -> list[str]:
        """Returns this `plan` command plus --write_job. Running it prints the `adapt` command."""
        new_file = job_file.with_name(f"{job_file.stem}_{self.options.gpus}gpus{job_file.suffix}")
        options = dataclasses.replace(self.options, checkpoint=".", write_job=new_file)
        checkpoint = resolve_location(list_paths(self.options.checkpoint)[0])
        return ["pp-adapt", "plan", _shorten_path(checkpoint), *_spell_flags(PlanOptions, options)]

    def _list_target_flags(self) -> list[str]:
        """Returns the flags that name the target, without those that change nothing."""
        options = self._adapt_options
        source_job = self.source.job
        target = self.plan.trial.target
        unused_flags = find_unused_flags(options, LAYOUTS[target.layout], source_job, target)
        redundant_names = [flag.removeprefix("--") for flag in unused_flags]
        for name in DEGREE_NAMES:
            source_degree = getattr(source_job, name)
            stays_at_one = getattr(options, f"dst_{name}") == source_degree.value == 1
            if stays_at_one and not source_degree.doubt:
                redundant_names.append(f"dst_{name}")
        if options.dst_library == source_job.library.value and source_job.is_library_settled:
            redundant_names.append("dst_library")
        if options.bucket_mb == DEFAULT_BUCKET_MB and target.files.has_whole_tensors:
            redundant_names.append("bucket_mb")
        if target.sharding.value == 1 and source_job.sharding_plan.value.kind == "v1":
            redundant_names.append("dst_sharding_kind")
        # --dst_layout also asks for the usual files, whose weights are not spread over the sharding
        # ranks. So it is not redundant if the source's weights were spread.
        had_spread_weights = source_job.get_layout_files(TrainerFiles).is_sharded_model
        if options.dst_layout == source_job.layout and not had_spread_weights:
            redundant_names.append("dst_layout")
        left_out_names = [name for name in redundant_names if not getattr(self.hints, name, None)]
        return _spell_flags(AdaptOptions, options, without=left_out_names)


def _spell_flags(
    options_class: type, options: Hints, without: list[str] | None = None
) -> list[str]:
    """Returns a flag for each option of the class that does not have its default."""
    words = []
    for option in describe_options(options_class):
        value = getattr(options, option.name)
        if value in (option.default, None) or option.name in (without or []):
            continue
        words.append(f"--{option.name}")
        if value is not True:
            words.append(str(value))
    return words


def _shorten_path(path: Location) -> str:
    """Returns a path inside the current folder relative to that, and any other path whole."""
    if isinstance(path, Url) or not path.is_relative_to(Path.cwd()):
        return str(path)
    text = os.path.relpath(path)
    # The command would take a leading dash for a flag, and a leading tilde for a home folder.
    return f"./{text}" if text.startswith(("-", "~")) else text
