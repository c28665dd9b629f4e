"""Times commands until their output is on disk, in alternating rounds."""

import os
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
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


class Run(NamedTuple):
    seconds: float
    peak_bytes: int
    """The largest sum of resident sizes over the process tree. Shared pages count in each."""
    new_disk_bytes: int


class Row(NamedTuple):
    name: str
    seconds: list[float]
    ratio: float
    """The median, over the rounds, of its time over that of the round's fastest baseline."""
    peak_bytes: int
    new_disk_bytes: int


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _set_cache(command: Command) -> None:
    buffer = bytearray(1 << 22)
    for path in (path for folder in command.reads for path in files_in(folder)):
        with path.open("rb", buffering=0) as file:
            if command.is_cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not command.is_cold and file.readinto(buffer):
                pass


def _tree_memory(pid: int) -> int:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return sum(p.memory_info().rss for p in (process, *process.children(recursive=True)))
    return 0


def measure(command: Command, output: Path) -> Run:
    """Removes `output` first. The command runs in a scratch folder: Paddle's adaptor litters."""
    shutil.rmtree(output, ignore_errors=True)
    os.sync()
    _set_cache(command)
    words, peaks, ended = list(map(str, command.words)), [0], threading.Event()
    used_before = shutil.disk_usage(output.parent).used
    with tempfile.TemporaryDirectory(dir=output.parent) as scratch, tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen(words, stdout=log, stderr=log, cwd=scratch)

        def sample() -> None:
            while not ended.wait(SAMPLE_SECONDS):
                peaks.append(_tree_memory(process.pid))

        threading.Thread(target=sample, daemon=True).start()
        status = process.wait()
        ended.set()
        os.sync()
        seconds = time.perf_counter() - started
        if status:
            log.seek(0)
            raise SystemExit(f"{words} failed:\n{log.read().decode()}")
    return Run(seconds, max(peaks), max(shutil.disk_usage(output.parent).used - used_before, 0))


def alternate(commands: Mapping[str, Command], output: Path, rounds: int) -> list[Row]:
    """Without a baseline among them, the first command serves as one."""
    runs: dict[str, list[Run]] = {name: [] for name in commands}
    names = list(commands)
    for number in range(rounds):
        # Each round starts with another, so that none always follows the same one.
        for name in names[number % len(names) :] + names[: number % len(names)]:
            runs[name].append(measure(commands[name], output))
    shutil.rmtree(output, ignore_errors=True)
    baselines = [name for name in names if commands[name].is_baseline] or names[:1]
    best = [min(runs[name][number].seconds for name in baselines) for number in range(rounds)]
    return [
        Row(
            name,
            [run.seconds for run in own],
            median(run.seconds / seconds for run, seconds in zip(own, best)),
            max(run.peak_bytes for run in own),
            max(run.new_disk_bytes for run in own),
        )
        for name, own in runs.items()
    ]
