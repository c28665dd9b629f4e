"""The per-layer files belong to one run."""

import json
import shutil

import pytest

from pp_adaptor import InputError, adapt, verify
from pp_adaptor.extract import records
from tests.support import SAMPLES, names_in

OTHER = SAMPLES / "llama_mp2_pp2"


@pytest.mark.parametrize("keep_temp", [False, True])
def test_a_run_between_anothers_writing_and_reading(gpt, tmp_path, monkeypatch, keep_temp):
    flags = {"temp_dir": tmp_path / "scratch", "dst_pp": 2, "workers": 1}
    read = records._read_record

    def read_after_another_run(*arguments):
        monkeypatch.undo()
        adapt(OTHER, tmp_path / "b/pp2", keep_temp=True, **flags)
        return read(*arguments)

    monkeypatch.setattr(records, "_read_record", read_after_another_run)
    adapt(gpt, tmp_path / "a/pp2", keep_temp=keep_temp, **flags)
    assert verify(gpt, tmp_path / "a/pp2")
    assert verify(OTHER, tmp_path / "b/pp2")
    expected = ["pp2.layers", "pp2.layers2"] if keep_temp else ["pp2.layers"]
    assert names_in(tmp_path / "scratch") == expected


def test_kept_files_replace_only_their_own_kind(gpt, tmp_path):
    (tmp_path / "o.layers").mkdir()
    (tmp_path / "o.layers/checkpoint.json").write_text("mine")
    for _ in range(2):
        adapt(gpt, tmp_path / "o", keep_temp=True)
    assert names_in(tmp_path) == ["o", "o.layers", "o.layers2", "s"]
    assert (tmp_path / "o.layers/checkpoint.json").read_text() == "mine"


@pytest.mark.parametrize("name", ["checkpoint.json", "layer_00001.json"])
def test_another_format_is_refused(gpt, tmp_path, name):
    adapt(gpt, tmp_path / "o", keep_temp=True, dry_run=True)
    path = tmp_path / "o.layers" / name
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="it has format 99"):
        records.read_records(path.parent)


def test_a_layer_of_another_source_is_refused(gpt, tmp_path):
    for source, name in ((gpt, "a"), (OTHER, "b")):
        adapt(source, tmp_path / name, keep_temp=True, dry_run=True)
    shutil.copy(tmp_path / "b.layers/layer_00001.json", tmp_path / "a.layers")
    with pytest.raises(InputError, match="of another source"):
        records.read_records(tmp_path / "a.layers")
