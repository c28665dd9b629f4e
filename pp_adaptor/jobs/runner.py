"""Runs conversions in turn on one pool, so that many jobs need the memory of one."""

from __future__ import annotations

import dataclasses
import time
import traceback
from pathlib import Path
from typing import Any

from ..api.adapt import run_adapt
from ..api.listener import Listener
from ..api.options import AdaptOptions
from ..api.reports import JobRecord, JobStatus
from ..errors import AdaptError, InputError
from ..merge.workers import Workers
from ..paths import as_list


def run_job(
    options: AdaptOptions, workers: Workers | None, listener: Listener, watched: Path | None = None
) -> JobRecord:
    """Never raises for the job's own sake: the next must still run."""
    started = time.monotonic()
    try:
        report = run_adapt(options, listener, workers, watched)
    except Exception as error:
        return failure(options, error, round(time.monotonic() - started, 3))
    names = (field.name for field in dataclasses.fields(JobRecord))
    values: dict[str, Any] = {
        name: getattr(report, name) for name in names if hasattr(report, name)
    }
    return JobRecord(**values)


def record_of(options: AdaptOptions, status: JobStatus, **fields: Any) -> JobRecord:
    """For a job that has no report."""
    return JobRecord(
        source=list(map(str, as_list(options.src_path))),
        target=None if options.dst_path is None else str(options.dst_path),
        status=status,
        **fields,
    )


def failure(options: AdaptOptions, error: Exception, seconds: float = 0.0) -> JobRecord:
    if isinstance(error, AdaptError):
        status: JobStatus = "refused" if isinstance(error, InputError) else "failed"
        return record_of(options, status, seconds=seconds, error=str(error))
    text = f"unexpected {error!r}\nThis is a fault in pp-adapt. Please report its traceback."
    trace = "".join(traceback.format_exception(error))
    return record_of(options, "failed", seconds=seconds, error=text, traceback=trace)
