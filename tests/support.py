"""These helpers run the command line, and record what a folder holds."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

from tests.warm.forking import run_forked

ROOT = Path(__file__).parent.parent
SAMPLES = ROOT / "sample_ckpts"
COMMAND = [sys.executable, "-m", "pp_adaptor"]
_WARM_MODULES = ("pp_adaptor.cli.*", "pp_adaptor.api.adapt", "pp_adaptor.api.verify")
_PATIENCE_S = 300


def run(*arguments, **options):
    """Runs the command line, and checks that it did not crash.

    It is forked from a warm interpreter, unless it is given an option other than `cwd`.
    """
    command = [*COMMAND, *map(str, arguments)]
    if options.keys() <= {"cwd"}:
        done = run_forked(command, _WARM_MODULES, options.get("cwd", "."), _PATIENCE_S)
    else:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=_PATIENCE_S, **options
        )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def run_in_shell(line, folder):
    """Runs a line of bash in which `pp-adapt` has no right to ignore file modes, even as root."""
    drop = ""
    if os.geteuid() == 0:
        drop = "setpriv --bounding-set=-dac_override,-dac_read_search,-fowner"
    script = f'pp-adapt() {{ {drop} {" ".join(COMMAND)} "$@"; }}\n{line}'
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        ["bash", "-c", script], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def names_in(folder):
    return sorted(os.listdir(folder))


def snapshot(folder):
    """Maps every file under a folder to a digest of its bytes."""
    return {
        str(path.relative_to(folder)): hashlib.md5(path.read_bytes()).hexdigest()
        for path in sorted(Path(folder).rglob("*"))
        if path.is_file()
    }
