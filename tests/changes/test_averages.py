"""--from_ema takes the weights from the folder ema_state of a PaddleFormers save."""

import shutil

import pytest
from safetensors.numpy import load_file

from pp_adaptor import InputError, adapt, verify
from pp_adaptor.changes import averages
from tests.editing import edit_saved, set_values
from tests.layouts.trainer_files import convert, read_json
from tests.support import SAMPLES

SAVE = SAMPLES / "flex/formers_ernie_tp2"


@pytest.fixture
def averaged(tmp_path):
    """Returns the save of a bfloat16 job whose averages are twice its master weights."""
    source = tmp_path / "source"
    adapt(SAVE, source, dtype="bfloat16", dst_mp=2)
    (source / "pp-adapt.json").unlink()
    shutil.copytree(source / "master_weight", source / "ema_state")
    for path in source.glob("ema_state/*.distcp"):
        with edit_saved(path) as state:
            for key in state:
                set_values(state, key, 2 * state[key].numpy())
    return source


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_the_weights_are_the_averages(dtype, averaged, tmp_path):
    adapt(averaged, tmp_path / "plain.safetensors", dtype=dtype)
    report = convert(averaged, tmp_path / "ema.safetensors", from_ema=True, dtype=dtype)
    plain = load_file(tmp_path / "plain.safetensors")
    ema = load_file(tmp_path / "ema.safetensors")
    assert ema.keys() == plain.keys()
    assert all((ema[key].astype("f4") == 2 * plain[key].astype("f4")).all() for key in plain)
    assert any("replaced by their EMA" in text for text in report.losses)
    assert read_json(tmp_path / "ema.safetensors.pp-adapt.json")["changes"]["from_ema"]


def test_a_job_that_goes_on_has_them_as_its_master_weights(averaged, tmp_path):
    convert(averaged, tmp_path / "job", from_ema=True, dst_mp=1)
    adapt(tmp_path / "job", tmp_path / "masters.safetensors", dtype="float32")
    adapt(averaged, tmp_path / "ema.safetensors", dtype="float32", from_ema=True)
    masters = load_file(tmp_path / "masters.safetensors")
    ema = load_file(tmp_path / "ema.safetensors")
    assert all((masters[key] == ema[key]).all() for key in ema)


def test_a_source_without_averages_is_refused(tmp_path):
    with pytest.raises(InputError, match="finds no EMA state"):
        adapt(SAVE, tmp_path / "out", from_ema=True, dst_mp=1)


def test_verify_notices_weights_that_are_not_the_averages(averaged, tmp_path, monkeypatch):
    monkeypatch.setattr(averages, "replace_weights_with_ema", lambda model, _: model)
    adapt(averaged, tmp_path / "out.safetensors", from_ema=True)
    assert verify(averaged, tmp_path / "out.safetensors").sizes
