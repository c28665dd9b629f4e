"""A YAML file of jobs, whose keys are adapt's options."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..api.options import AdaptOptions
from ..errors import InputError, Problems, reading
from ..formats.yaml_file import item_lines, read_yaml
from ..option_types import Option, describe
from ..paths import code_file, expanded

_OF_THE_POOL = ("workers", "scheduler")


def _schema() -> type[Any]:
    fields = [
        (name, option.type | None, None)
        for option in describe(AdaptOptions)
        for name in option.all_names
    ]
    job = dataclasses.make_dataclass("Job", fields)
    jobs = list[job]  # type: ignore[valid-type]
    return dataclasses.make_dataclass("JobFile", [("jobs", jobs), ("defaults", job | None, None)])


def _settings(job: Any, folder: Path) -> dict[str, Any]:
    """What a job gives, by the options' own names. Its paths start from the file's folder."""
    settings: dict[str, Any] = {}
    for option in describe(AdaptOptions) if job else ():
        given = [v for name in option.all_names if (v := getattr(job, name)) is not None]
        if len(given) > 1:
            raise InputError(f"{option.name} and {option.about.alias} are one option")
        if given:
            settings[option.name] = _from(folder, option, given[0]) if option.is_path else given[0]
    if "model" in settings and code_file(settings["model"]):
        settings["model"] = str(folder / expanded(settings["model"]))
    return settings


def _from(folder: Path, option: Option, value: str | list[str]) -> object:
    if isinstance(value, list):
        return [folder / expanded(path) for path in value]
    path = folder / expanded(value)
    return value if option.name == "family" and not os.path.isfile(path) else path


def read_jobs(path: Path, flags: Mapping[str, Any]) -> list[tuple[int, AdaptOptions]]:
    """Each job with its line. `flags` are those of the command line, which win over the file."""
    with reading():
        file, problems, jobs = read_yaml(path, _schema()), Problems(), []
    if not file.jobs:
        raise InputError(f"{path}: the list of jobs is empty")
    for job, line in zip(file.jobs, item_lines(path, "jobs")):
        try:
            settings = (
                _settings(file.defaults, path.parent) | _settings(job, path.parent) | dict(flags)
            )
            if not settings.get("src_path"):
                raise InputError("the job has no src_path")
            jobs.append((line, AdaptOptions(**settings)))
            for name in _OF_THE_POOL:
                if getattr(jobs[-1][1], name) != getattr(jobs[0][1], name):
                    raise InputError(f"jobs share one pool, so put {name} under defaults")
        except InputError as error:
            for problem in error.problems:
                problems.add(f"{path}, line {line}: {problem.removeprefix('--')}")
    problems.raise_any()
    return jobs
