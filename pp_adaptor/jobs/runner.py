"""Runs conversions in turn on one pool, so that many jobs need the memory of one."""

from __future__ import annotations

import dataclasses
import time
from typing import Any

from ..api.adapt import run_adapt
from ..api.listener import Listener
from ..api.reports import JobRecord
from ..errors import AdaptError, InputError
from ..merge.workers import Workers
from ..options import AdaptOptions, AnyPath


def run_job(options: AdaptOptions, workers: Workers | None, listener: Listener) -> JobRecord:
    """Never raises for the job's own sake: the next must still run."""
    started = time.monotonic()
    try:
        report = run_adapt(options, listener, workers)
    except Exception as error:
        sources = [options.src_path] if isinstance(options.src_path, AnyPath) else options.src_path
        return JobRecord(
            source=list(map(str, sources)),
            target=None if options.dst_path is None else str(options.dst_path),
            status="refused" if isinstance(error, InputError) else "failed",
            seconds=round(time.monotonic() - started, 3),
            error=str(error) if isinstance(error, AdaptError) else f"unexpected {error!r}",
        )
    kept = (f.name for f in dataclasses.fields(JobRecord) if f.name != "error")
    values: dict[str, Any] = {name: getattr(report, name) for name in kept}
    return JobRecord(**values)
