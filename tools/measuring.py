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

Command = Sequence[object]


class Run(NamedTuple):
    seconds: float
    peak_bytes: int
    """The largest sum of resident sizes over the process tree. Shared pages count in each."""
    read_bytes: int


def _tree_memory(pid: int) -> int:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return sum(p.memory_info().rss for p in (process, *process.children(recursive=True)))
    return 0


def measure(command: Command, output: Path) -> Run:
    """Removes `output` first. The command runs in a scratch folder: Paddle's adaptor litters."""
    shutil.rmtree(output, ignore_errors=True)
    os.sync()
    peaks, ended = [0], threading.Event()
    read_before = psutil.Process().io_counters().read_chars
    with tempfile.TemporaryDirectory(dir=output.parent) as scratch, tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, cwd=scratch)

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
            raise SystemExit(f"{command} failed:\n{log.read().decode()}")
    return Run(seconds, max(peaks), psutil.Process().io_counters().read_chars - read_before)


class Row(NamedTuple):
    name: str
    seconds: list[float]
    ratio: float
    """The median, over the rounds, of its time over the first command's in that round."""
    peak_bytes: int
    read_bytes: int


def alternate(commands: Mapping[str, Command], output: Path, rounds: int) -> list[Row]:
    runs: dict[str, list[Run]] = {name: [] for name in commands}
    names = list(commands)
    for number in range(rounds):
        # Each round starts with another, so that none always follows the same one.
        for name in names[number % len(names) :] + names[: number % len(names)]:
            runs[name].append(measure(commands[name], output))
    shutil.rmtree(output, ignore_errors=True)
    return [
        Row(
            name,
            [run.seconds for run in own],
            median(run.seconds / base.seconds for run, base in zip(own, runs[names[0]])),
            max(run.peak_bytes for run in own),
            own[-1].read_bytes,
        )
        for name, own in runs.items()
    ]
