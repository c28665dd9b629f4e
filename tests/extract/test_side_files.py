"""What else lies in a checkpoint's folder."""

import json
import shutil

import pytest

from pp_adaptor import InputError, adapt, peek
from tests.editing import rank
from tests.support import SAMPLES


@pytest.mark.parametrize("points_to", ["not_mounted/x", "model_state.pdopt"], ids=["gone", "loop"])
def test_broken_links_are_not_taken_for_a_save_without_optimizer(gpt, tmp_path, points_to):
    for path in list(gpt.glob("*/model_state.pdopt")):
        path.unlink()
        path.symlink_to(points_to)
    with pytest.raises(InputError, match=r"model_state\.pdopt: it is a broken link"):
        adapt(gpt, tmp_path / "o", dst_pp=2)
    assert adapt(gpt, tmp_path / "o", dst_pp=2, weights_only=True).status == "written"


def test_a_broken_link_beside_one_file(gpt, tmp_path):
    adapt(gpt, tmp_path / "m.pdparams", weights_only=True)
    (tmp_path / "m.pdopt").symlink_to("not_mounted/x")
    with pytest.raises(InputError, match="broken link"):
        adapt(tmp_path / "m.pdparams", tmp_path / "o")


def test_a_stray_link_that_loops_is_only_noted(gpt, tmp_path):
    (gpt / "best").symlink_to("best")
    assert "best is left out" in adapt(gpt, tmp_path / "o").notices[0]


@pytest.mark.parametrize("layout", ["fleet", "trainer", "flex", "single", "huggingface"])
def test_stale_weights_of_another_layout_are_left_out(sample, tmp_path, layout):
    source = sample("trainer/llama_tp2")
    stale = ["model-00001-of-00002.safetensors", "pytorch_model.bin", "model.pdparams"]
    for name in stale:
        (source / name).write_text("old")
    target = tmp_path / "o"
    report = adapt(source, target, dst_layout=layout, dst_mp=1)
    assert not any((target / name).exists() for name in stale)
    assert all(name in " ".join(report.notices) for name in stale)
    assert peek(target).layout == layout


def test_a_rank_folders_own_file_is_named(gpt, tmp_path):
    for stage in range(4):
        (rank(gpt, pp=stage) / "data_position.json").write_text(str(stage))
    assert "data_position.json" in " ".join(adapt(gpt, tmp_path / "o", dst_pp=2).notices)


def test_a_trainer_ranks_own_file_is_named(sample, tmp_path):
    source = sample("trainer/llama_tp2")
    (source / "dataloader_rank1.pkl").write_text("7")
    shutil.copy(source / "model_state.tp00.pdparams", source / "ema.pdparams")
    notices = " ".join(adapt(source, tmp_path / "o", dst_mp=1).notices)
    assert "copied unconverted: dataloader_rank1.pkl" in notices
    assert "copied unconverted: ema.pdparams" in notices


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("rms_norm_eps", "1e-6", "rms_norm_eps is the text '1e-6'"),
        ("rope_theta", float("inf"), "expected a finite number"),
        ("tie_word_embeddings", "false", "is the text 'false'"),
        ("num_hidden_layers", "3", "is 3, but the source holds 2"),
    ],
)
def test_a_config_with_odd_values(tmp_path, key, value, cause):
    source = SAMPLES / "trainer/llama_single"
    config = tmp_path / "c.json"
    config.write_text(json.dumps(json.loads((source / "config.json").read_text()) | {key: value}))
    with pytest.raises(InputError, match=cause):
        adapt(source, tmp_path / "o", dst_layout="huggingface", config=config)
