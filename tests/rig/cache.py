"""Keeps each job's checkpoint on disk, so that it is trained once for all tests."""

import dataclasses
import hashlib
import json
import os
import shutil
import tempfile
from pathlib import Path

import paddle
from filelock import FileLock

# Every file that a job runs lies in this folder.
_FILES = sorted(p for p in Path(__file__).parent.glob("*.py") if not p.name.startswith("test_"))
_SOURCE = b"".join(path.read_bytes() for path in _FILES)
_VERSION = f"{paddle.__version__}_{hashlib.sha256(_SOURCE).hexdigest()[:8]}"
CACHE = Path(tempfile.gettempdir(), f"pp_adapt_rig_{os.getuid()}_{_VERSION}")


def saved_once(job, run):
    """Returns (checkpoint, what run(job) returned). Callers share the folder: never change it."""
    CACHE.mkdir(exist_ok=True)
    folder = CACHE / hashlib.sha256(repr(job).encode()).hexdigest()[:12]
    record = folder / "result.json"
    with FileLock(folder.with_suffix(".lock")):
        if not record.exists():
            shutil.rmtree(folder, ignore_errors=True)  # an interrupted run may have left a part
            result = run(dataclasses.replace(job, save=str(folder / "ckpt")))
            draft = record.with_suffix(".tmp")
            draft.write_text(json.dumps(result))
            draft.rename(record)
    return folder / "ckpt", json.loads(record.read_text())
