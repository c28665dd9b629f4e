"""A YAML file of jobs, whose keys are adapt's options."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..api.listener import Listener
from ..api.reports import JobRecord
from ..errors import InputError, Problems
from ..formats.yaml_file import item_lines, read_yaml
from ..merge import workers_for
from ..options import AdaptOptions, Option, RunOptions, describe
from .runner import run_job

_PATHS = ("dst_path", "like", "rules", "config", "temp_dir", "family")
_OF_THE_POOL = ("workers", "scheduler")


def _spellings(option: Option) -> list[str]:
    return [option.name, *filter(None, [option.about.alias])]


def _schema() -> type[Any]:
    fields = [
        (name, option.type | None, None)
        for option in describe(AdaptOptions)
        for name in _spellings(option)
    ]
    job = dataclasses.make_dataclass("Job", fields)
    jobs = list[job]  # type: ignore[valid-type]
    return dataclasses.make_dataclass("JobFile", [("jobs", jobs), ("defaults", job | None, None)])


def _settings(job: Any, folder: Path) -> dict[str, Any]:
    """What a job gives, by the options' own names. Its paths start from the file's folder."""
    settings: dict[str, Any] = {}
    for option in describe(AdaptOptions) if job else ():
        given = [v for name in _spellings(option) if (v := getattr(job, name)) is not None]
        if len(given) > 1:
            raise InputError(f"{option.name} and {option.about.alias} are one option")
        if given:
            settings[option.name] = given[0]
    for name in settings.keys() & _PATHS:
        if name != "family" or (folder / settings[name]).is_file():
            settings[name] = folder / Path(settings[name]).expanduser()
    if "src_path" in settings:
        settings["src_path"] = [folder / Path(path).expanduser() for path in settings["src_path"]]
    return settings


def read_jobs(path: Path, flags: Mapping[str, Any]) -> list[AdaptOptions]:
    """`flags` are those of the command line, which win over the file."""
    file, problems, jobs = read_yaml(path, _schema()), Problems(), []
    if not file.jobs:
        raise InputError(f"{path}: the list of jobs is empty")
    targets: dict[Path, int] = {}
    for job, line in zip(file.jobs, item_lines(path, "jobs")):
        try:
            settings = (
                _settings(file.defaults, path.parent) | _settings(job, path.parent) | dict(flags)
            )
            if not settings.get("src_path"):
                raise InputError("the job has no src_path")
            jobs.append(AdaptOptions(**settings))
            for name in _OF_THE_POOL:
                if getattr(jobs[-1], name) != getattr(jobs[0], name):
                    raise InputError(f"jobs share one pool, so put {name} under defaults")
            target = settings.get("dst_path")
            if target and targets.setdefault(target.resolve(), line) != line:
                raise InputError(
                    f"the job on line {targets[target.resolve()]} has the same dst_path"
                )
        except InputError as error:
            for problem in error.problems:
                problems.add(f"{path}, line {line}: {problem.removeprefix('--')}")
    problems.raise_any()
    return jobs


def run_batch(jobs: list[AdaptOptions], listener: Listener) -> Iterator[JobRecord]:
    is_dry = all(job.dry_run for job in jobs)
    pool = RunOptions(workers=jobs[0].workers, scheduler=jobs[0].scheduler, dry_run=is_dry)
    with workers_for(pool) as workers:
        for job in jobs:
            yield run_job(job, workers, listener)
