"""Times commands until their output is on disk, in alternating rounds."""

import json
import os
import resource
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

SAMPLE_SECONDS = 0.1


class Command(NamedTuple):
    words: Sequence[object]
    reads: Sequence[Path] = ()
    """Folders that are put into the page cache first, or taken out of it if `is_cold`."""
    is_cold: bool = False
    is_baseline: bool = False
    prepare: Callable[[], object] = lambda: None
    """This is called before each run, and is not timed."""
    reports_seconds: bool = False
    """This is set if the command times its own work, and prints that last, as JSON."""


class Run(NamedTuple):
    seconds: float
    peak_bytes: int
    """The largest sum of resident sizes over the process tree. Shared pages count in each."""
    new_disk_bytes: int
    cpu_seconds: float
    """The sum over the process tree."""


class Row(NamedTuple):
    name: str
    seconds: list[float]
    ratio: float
    """The median, over the rounds, of its time over that of the round's fastest baseline."""
    peak_bytes: int
    new_disk_bytes: int
    cpu_seconds: float
    cpu_ratio: float
    """This is as `ratio`, but of the CPU seconds."""


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _set_cache(command: Command) -> None:
    """Puts the command's inputs into the page cache, or takes them out of it."""
    buffer = bytearray(1 << 22)
    for folder in command.reads:
        for path in files_in(folder):
            with path.open("rb", buffering=0) as file:
                if command.is_cold:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                    continue
                while file.readinto(buffer):
                    pass


def _measure_memory(pid: int) -> int:
    """Returns the memory of a process and its descendants."""
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        return sum(process.memory_info().rss for process in [root, *root.children(recursive=True)])
    return 0


def _count_cpu_seconds_of_ended_commands() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(command: Command, output: Path) -> Run:
    """Removes `output` first. The command runs in a scratch folder: Paddle's adaptor litters."""
    shutil.rmtree(output, ignore_errors=True)
    command.prepare()
    os.sync()
    _set_cache(command)
    words = list(map(str, command.words))
    peaks = [0]
    cpu_seconds_before = _count_cpu_seconds_of_ended_commands()
    ended = threading.Event()
    used_before = shutil.disk_usage(output.parent).used
    with tempfile.TemporaryDirectory(dir=output.parent) as scratch, tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen(words, stdout=log, stderr=log, cwd=scratch)

        def sample() -> None:
            while not ended.wait(SAMPLE_SECONDS):
                peaks.append(_measure_memory(process.pid))

        threading.Thread(target=sample, daemon=True).start()
        status = process.wait()
        ended.set()
        os.sync()
        seconds = time.perf_counter() - started
        log.seek(0)
        printed = log.read().decode()
    if status:
        raise SystemExit(f"{words} failed:\n{printed}")
    if command.reports_seconds:
        seconds = json.loads(printed.splitlines()[-1])["seconds"]
    cpu_seconds = _count_cpu_seconds_of_ended_commands() - cpu_seconds_before
    new_disk_bytes = shutil.disk_usage(output.parent).used - used_before
    return Run(seconds, max(peaks), max(new_disk_bytes, 0), cpu_seconds)


def _summarise_runs(name: str, runs: list[Run], baseline_runs: list[Run]) -> Row:
    pairs = list(zip(runs, baseline_runs))
    return Row(
        name=name,
        seconds=[run.seconds for run in runs],
        ratio=median(run.seconds / baseline.seconds for run, baseline in pairs),
        peak_bytes=max(run.peak_bytes for run in runs),
        new_disk_bytes=max(run.new_disk_bytes for run in runs),
        cpu_seconds=median(run.cpu_seconds for run in runs),
        cpu_ratio=median(run.cpu_seconds / baseline.cpu_seconds for run, baseline in pairs),
    )


def alternate(
    commands: Mapping[str, Command], output: Path, rounds: int, warm_ups: int
) -> list[Row]:
    """Measures each command once a round. Without a baseline, the first command serves as one.

    The first `warm_ups` rounds come on top, and do not count.
    """
    runs: dict[str, list[Run]] = {name: [] for name in commands}
    names = list(commands)
    for number in range(-warm_ups, rounds):
        # Each round starts with another, so that none always follows the same one.
        first = number % len(names)
        for name in names[first:] + names[:first]:
            run = measure(commands[name], output)
            if number >= 0:
                runs[name].append(run)
    shutil.rmtree(output, ignore_errors=True)
    baselines = [name for name in names if commands[name].is_baseline] or names[:1]
    baseline_runs = []
    for number in range(rounds):
        candidates = [runs[name][number] for name in baselines]
        baseline_runs.append(min(candidates, key=lambda run: run.seconds))
    return [_summarise_runs(name, runs[name], baseline_runs) for name in names]
