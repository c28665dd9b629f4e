"""The adapt command: it starts the workers, and has a Conversion carried out."""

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
from .request import find_file_name


@contextmanager
def workers_for(options: RunOptions, shared: Workers | None = None) -> Iterator[Workers | None]:
    """Yields the shared workers if there are any, and otherwise new ones. A dry run needs none."""
    if options.dry_run:
        yield None
    elif shared:
        yield shared
    else:
        with closing(open_workers(options.workers, options.scheduler)) as workers:
            yield workers


def run_adapt(
    options: AdaptOptions,
    listener: Listener,
    shared: Workers | None = None,
    watched: Path | None = None,
    source_layout: Layout | None = None,
    target_layout: Layout | None = None,
) -> AdaptReport:
    """`batch` and `watch` pass their shared workers, and `watch` the folder that it watches."""
    started = time.monotonic()
    with workers_for(options, shared) as workers:
        with reading():
            conversion = Conversion(options, watched, source_layout, target_layout)
        if workers is None:
            report = conversion.rehearse()
        else:
            report = conversion.perform(workers, listener)
    return dataclasses.replace(report, seconds=round(time.monotonic() - started, 3))


def target_paths(options: AdaptOptions) -> list[Path]:
    """Returns the paths that the target will occupy."""
    with reading():
        if options.dst_path:
            path = absolute(options.dst_path)
        else:  # The default name depends on what the source holds.
            path = Conversion(options).destination.path
    is_file = find_file_name(options) is not None
    return [path.with_name(name) for name in names_of(path, is_file)]
