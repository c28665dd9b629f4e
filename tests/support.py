"""These helpers run the command line, and record what a folder holds."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
SAMPLES = ROOT / "sample_ckpts"
COMMAND = [sys.executable, "-m", "pp_adaptor"]


def run(*arguments, **options):
    """Runs the command line, and checks that it did not crash."""
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options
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
