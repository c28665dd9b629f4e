"""adapt: options become a Conversion."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from ..errors import reading
from ..layouts.common.layout import Layout
from ..merge import open_workers
from ..merge.delivery import names_of
from ..merge.workers import Workers
from ..paths import absolute
from .conversion import Conversion
from .listener import Listener
from .options import AdaptOptions, RunOptions
from .reports import AdaptReport
from .request import file_style


@contextmanager
def workers_for(options: RunOptions, shared: Workers | None = None) -> Iterator[Workers | None]:
    """None for a dry run."""
    if options.dry_run or shared:
        yield None if options.dry_run else shared
    else:
        with closing(open_workers(options.workers, options.scheduler)) as workers:
            yield workers


def run_adapt(
    options: AdaptOptions,
    listener: Listener,
    shared: Workers | None = None,
    watched: Path | None = None,
    layouts: tuple[Layout, Layout] | None = None,
) -> AdaptReport:
    """`layouts` are those of the source and the target, where the command fixes them."""
    started = time.monotonic()
    with workers_for(options, shared) as workers:
        with reading():
            conversion = Conversion(options, watched, layouts)
        report = conversion.rehearse() if workers is None else conversion.perform(workers, listener)
    return dataclasses.replace(report, seconds=round(time.monotonic() - started, 3))


def target_paths(options: AdaptOptions) -> list[Path]:
    """What the target will occupy. A target with no path is named after what the source holds."""
    with reading():
        path = absolute(options.dst_path) if options.dst_path else Conversion(options).path
    return [path.with_name(name) for name in names_of(path, bool(file_style(options).file_name))]
