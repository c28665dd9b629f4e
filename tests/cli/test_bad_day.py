"""Bad input is exit 2 at once, with its cause. Nothing is left behind."""

import pytest

from pp_adaptor import InputError, adapt
from tests.support import names_in, run_in_shell

ADAPT = "pp-adapt adapt --src_path s --dst_path o"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"dst_path": "hf://org/model"}, "can only be a source"),
        ({"dst_path": "s3://bucket"}, "is a whole bucket"),
        ({"rules": "s3://bucket/rules.yaml"}, "only a local path will do"),
        ({"src_path": "https://example.org/x"}, "is a URL"),
        ({"temp_dir": "bos://bucket"}, "is a URL"),
        ({"like": "~nosuchuser/x"}, "there is no user nosuchuser"),
        ({"family": "~nosuchuser/x.yaml"}, "there is no user nosuchuser"),
        ({"src_path": "loop"}, "Too many levels of symbolic links"),
        ({"dst_path": "loop/x"}, "Too many levels of symbolic links"),
        ({"dst_path": "x" * 300}, "too long"),
        ({"dst_path": "s.txt/x"}, "s.txt is no folder"),
        ({"scheduler": "htp://127.0.0.1"}, "no Dask scheduler answers"),
        ({"temp_dir": "s.txt"}, "it is no folder"),
        ({"dst_sharding": 10**9}, "up to 10,000"),
        ({"dst_vocab_size": 10**20}, "up to 100,000,000"),
        ({"dst_layout": "flex", "dst_dp": 1000, "dst_sharding": 1000}, "at most 100,000"),
        ({"workers": 10**6}, "up to 1,024"),
    ],
)
def test_a_bad_option(gpt, tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "s.txt").touch()
    with pytest.raises(InputError, match=cause):
        adapt(**{"src_path": "s", "dst_path": "o"} | flags)
    assert names_in(tmp_path) == ["loop", "s", "s.txt"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"chmod 0 s/*_01/model_state.pdopt; {ADAPT}", "Permission denied"),
        (f"chmod 444 s/*_03; {ADAPT}", "Permission denied"),
        (f"touch s/extra.bin; chmod 0 s/extra.bin; {ADAPT}", "may not read"),
        (f"mkdir -m 555 t; {ADAPT} --temp_dir t", "cannot write the per-layer files"),
        ("pp-adapt watch . --settle inf", "--settle must be"),
        ("pp-adapt watch . --interval 1e9", "--interval must be"),
        ("pp-adapt watch ftp://host/run", "is a URL"),
    ],
)
def test_a_refusal_gives_no_advice_to_try_again(gpt, tmp_path, line, cause):
    done = run_in_shell(f"{line}; status=$?; chmod -R u+rwX .; exit $status", tmp_path)
    assert done.returncode == 2
    assert cause in done.stderr
    assert "same command" not in done.stderr
    assert not list(tmp_path.glob("*o*"))


@pytest.mark.parametrize("command", [ADAPT, "pp-adapt peek s --json", "pp-adapt --help"])
def test_a_full_stdout_is_a_plain_message(gpt, tmp_path, command):
    done = run_in_shell(f"{command} > /dev/full", tmp_path)
    assert done.returncode == 1
    assert done.stderr.endswith("the output cannot be printed: No space left on device\n")


@pytest.mark.parametrize("redirection", ["2> /dev/full", ">&- 2>&-"])
def test_a_conversion_does_not_depend_on_its_messages(gpt, tmp_path, redirection):
    assert run_in_shell(f"{ADAPT} {redirection}", tmp_path).returncode == 0
    assert names_in(tmp_path) == ["o", "s"]
