"""The adapt command, which starts the worker processes and converts one checkpoint with them."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

from ..errors import refusing_unreadable_files
from ..layouts.common.layout import Layout
from ..merge import open_workers
from ..merge.delivery import list_target_names
from ..merge.workers import Workers
from ..paths import resolve_location
from ..storage.locations import Location
from .conversion import Conversion
from .listener import Listener
from .options import AdaptOptions, RunOptions
from .reports import AdaptReport
from .request import find_file_name


@contextmanager
def provide_workers(
    options: RunOptions, shared_workers: Workers | None = None
) -> Iterator[Workers | None]:
    """Yields the shared workers if there are any, and otherwise new ones. A dry run needs none."""
    if options.dry_run:
        yield None
    elif shared_workers:
        yield shared_workers
    else:
        with closing(open_workers(options.workers, options.scheduler)) as workers:
            yield workers


def run_adapt(
    options: AdaptOptions,
    listener: Listener,
    shared_workers: Workers | None = None,
    watched_folder: Location | None = None,
    source_layout: Layout | None = None,
    target_layout: Layout | None = None,
) -> AdaptReport:
    """Converts a checkpoint or, in a dry run, only plans to. Returns the report.

    The commands `batch` and `watch` pass the workers that all their conversions share, and `watch`
    passes the folder that it watches. The command `split` always converts between the same two
    layouts (file formats), and passes those.
    """
    started = time.monotonic()
    with provide_workers(options, shared_workers) as workers:
        with refusing_unreadable_files():
            conversion = Conversion(options, watched_folder, source_layout, target_layout, listener)
        if workers is None:  # This is a dry run.
            report = conversion.rehearse()
        else:
            report = conversion.perform(workers, listener)
    seconds = round(time.monotonic() - started, 3)
    return dataclasses.replace(report, seconds=seconds)


def list_target_paths(options: AdaptOptions) -> list[Location]:
    """Returns the paths that the target will occupy.

    A folder is one path. A single weights file also has its optimizer file and manifest beside it.
    """
    with refusing_unreadable_files():
        if options.dst_path:
            path = resolve_location(options.dst_path)
        else:  # The default name depends on what the source holds.
            path = Conversion(options).destination.path
    is_file = find_file_name(options) is not None
    return [path.with_name(name) for name in list_target_names(path, is_file)]
