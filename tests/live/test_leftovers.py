"""What a --model script starts neither holds pp-adapt up nor outlives it."""

import psutil
import pytest

from pp_adaptor import InputError, adapt
from tests.support import SAMPLES

SCRIPT = """
import multiprocessing, os, pathlib, subprocess, threading, time

threading.Thread(target=time.sleep, args=(600,)).start()
children = [
    multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,)),
    subprocess.Popen(["sleep", "600"], env={}),
    subprocess.Popen(["sleep", "600"], start_new_session=True),
]
children[0].start()
with open(pathlib.Path(__file__).with_name("pids"), "a") as file:
    print(*(child.pid for child in children), file=file)

def nothing():
    pass

def crash():
    os._exit(3)
"""


def has_ended(pid):
    try:
        psutil.Process(pid).wait(1)
    except psutil.TimeoutExpired:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE  # Nobody may be reaping.
    except psutil.NoSuchProcess:
        pass
    return True


@pytest.mark.slow
@pytest.mark.usefixtures("cold_start")
@pytest.mark.parametrize(("function", "cause"), [("nothing", "Return the"), ("crash", "status 3")])
def test_no_process_is_left(tmp_path, function, cause):
    script = tmp_path / "job.py"
    script.write_text(SCRIPT)
    with pytest.raises(InputError, match=cause):
        adapt(SAMPLES / "gpt_pp4", tmp_path / "o", model=f"{script}:{function}")
    pids = [int(word) for word in (tmp_path / "pids").read_text().split()]
    assert len(pids) >= 3
    assert all(map(has_ended, pids))
