"""A Trainer's target is cut where its library's Pipe model is, and is read back as that."""

import json
import re

import pytest

from pp_adaptor import InputError, adapt, peek
from tests import decoders
from tests.advice import model_settings, warnings_of
from tests.layouts.trainer_files import convert, read_json, saved_tensors

HEAD = "num_empty_layers_add_in_head"
TAIL = "num_empty_layers_add_in_tail"
METHOD = "pp_seg_method"
USUAL = "layer:DecoderLayer|EmptyLayer"


def save_published(folder, layers=6, model_type="llama", **settings):
    config = decoders.config(model_type, num_hidden_layers=layers, **settings)
    return decoders.save_folder(folder / "published", decoders.published(layers), config)


def for_trainer(library="paddleformers", **flags):
    return dict(dst_layout="trainer", dst_library=library) | flags


def blocks_by_stage(folder):
    stages = []
    for file in sorted(folder.glob("model_state*.pdparams")):
        matches = (re.search(r"layers\.(\d+)\.", key) for key in saved_tensors(file)[0])
        stages.append(sorted({int(match[1]) for match in matches if match}))
    return stages


def forget_conversion(folder, *settings):
    """Leaves what the library itself would have saved."""
    next(folder.glob("*pp*adapt*.json")).unlink()
    config = read_json(folder / "config.json")
    kept = {key: value for key, value in config.items() if key not in settings}
    (folder / "config.json").write_text(json.dumps(kept))


@pytest.mark.parametrize(
    ("settings", "flags", "expected"),
    [
        ({TAIL: 2}, dict(dst_pp=4), [[0, 1], [2, 3], [4, 5], []]),
        ({TAIL: 2}, dict(dst_pp=2, dst_vp=2), [[0, 1, 4, 5], [2, 3]]),
        ({TAIL: 6}, dict(dst_pp=3, dst_vp=2), [[0, 1], [2, 3], [4, 5]]),
        ({TAIL: 2}, dict(dst_pp=3), [[0, 1], [2, 3, 4, 5], []]),
        ({TAIL: 2, METHOD: "layer:decoderlayer"}, dict(dst_pp=2), [[0, 1, 2], [3, 4, 5]]),
        ({HEAD: 2}, dict(dst_pp=2), [[0, 1, 2], [3, 4, 5]]),
        ({METHOD: "uniform"}, dict(dst_pp=3), [[0, 1], [2, 3, 4], [5]]),
        ({METHOD: "[0, 2, 9]"}, dict(dst_pp=2), [[0], [1, 2, 3, 4, 5]]),
        ({METHOD: [0, 7]}, dict(dst_pp=2), [[0, 1, 2, 3, 4, 5], []]),
    ],
)
def test_paddleformers_cuts_as_its_config_says(settings, flags, expected, tmp_path):
    target = tmp_path / "out"
    report = convert(save_published(tmp_path, **settings), target, **for_trainer(**flags))
    assert blocks_by_stage(target) == expected
    assert model_settings(report)[TAIL] == settings.get(TAIL, 0)
    assert peek(target).degrees["pp"] == flags["dst_pp"]
    assert peek(target).degrees["vp"] == flags.get("dst_vp", 1)
    convert(target, tmp_path / "back", dst_layout="huggingface")


def test_paddlenlp_has_no_such_settings(tmp_path):
    source = save_published(tmp_path, **{TAIL: 2, METHOD: "uniform"})
    convert(source, tmp_path / "out", **for_trainer("paddlenlp", dst_pp=3))
    assert blocks_by_stage(tmp_path / "out") == [[0, 1], [2, 3], [4, 5]]


def test_paddlenlp_is_warned_of_a_cut_that_its_models_do_not_make(tmp_path):
    flags = for_trainer("paddlenlp", dst_pp=3, segment_method="uniform")
    warnings = warnings_of(convert(save_published(tmp_path), tmp_path / "out", **flags))
    assert any("seg_method=[0, 3, 6]" in warning for warning in warnings)


def test_a_move_to_paddlenlp_does_not_keep_the_old_cut(tmp_path):
    adapt(save_published(tmp_path, **{TAIL: 2}), tmp_path / "formers", **for_trainer(dst_pp=2))
    convert(tmp_path / "formers", tmp_path / "out", dst_library="paddlenlp")
    assert blocks_by_stage(tmp_path / "out") == [[0, 1, 2], [3, 4, 5]]


def test_paddlefleet_counts_the_empty_layers_at_both_ends(tmp_path):
    source = save_published(tmp_path, model_type="qwen2", **{HEAD: 1, TAIL: 1})
    report = convert(source, tmp_path / "out", **for_trainer("paddlefleet", dst_pp=4))
    assert blocks_by_stage(tmp_path / "out") == [[1], [2, 3], [4, 5], [6]]
    assert model_settings(report).items() >= {HEAD: 1, TAIL: 1}.items()
    convert(tmp_path / "out", tmp_path / "again", dst_pp=2)
    assert blocks_by_stage(tmp_path / "again") == [[1, 2, 3], [4, 5, 6]]


def test_paddlefleets_norm_before_the_last_stage_is_an_assumption(tmp_path):
    source = save_published(tmp_path, layers=3, model_type="qwen2", **{TAIL: 3})
    report = convert(source, tmp_path / "out", **for_trainer("paddlefleet", dst_pp=3))
    assert "model.norm.weight" in saved_tensors(tmp_path / "out/model_state.pp01.pdparams")[0]
    assert any("final norm" in assumption for assumption in report.assumptions)


def test_erniekit_has_its_own_name_for_the_empty_layers(tmp_path):
    source = save_published(tmp_path, model_type="ernie4_5", add_tail_layers=2)
    report = convert(source, tmp_path / "out", **for_trainer("erniekit", dst_pp=4))
    assert blocks_by_stage(tmp_path / "out") == [[0, 1], [2, 3], [4, 5], []]
    assert model_settings(report)["add_tail_layers"] == 2


def test_paddlefleet_never_falls_back_on_a_uniform_cut(tmp_path):
    source = save_published(tmp_path, model_type="qwen2")
    with pytest.raises(InputError, match=f"(?s)--dst_pp 1, 2, 3 or 6.*{TAIL}: 2"):
        adapt(source, tmp_path / "out", **for_trainer("paddlefleet", dst_pp=4))


@pytest.mark.parametrize(
    ("told", "method", "expected"),
    [
        ("layer", USUAL, [[0, 1, 2, 3], [4, 5]]),
        ("0,9", "[0,9]", [[0, 1, 2, 3, 4, 5], []]),
        ("balanced", "[0,4]", [[0, 1, 2], [3, 4, 5]]),
        ("uniform", "uniform", [[0, 1, 2, 3], [4, 5]]),
    ],
)
def test_the_flag_overrules_the_config_and_corrects_it(told, method, expected, tmp_path):
    source = save_published(tmp_path, **{TAIL: 2, METHOD: "[0, 2]"})
    target = tmp_path / "out"
    report = convert(source, target, **for_trainer(dst_pp=2, segment_method=told))
    assert blocks_by_stage(target) == expected
    assert read_json(target / "config.json")[METHOD] == model_settings(report)[METHOD] == method


@pytest.mark.parametrize("method", ["[0, 2, 9]", "layer:NoSuchLayer", "evenly", "[0, 5, 2]"])
def test_a_method_that_cannot_give_the_stages_is_replaced(method, tmp_path):
    source = save_published(tmp_path, **{METHOD: method})
    target = tmp_path / "out"
    (warning,) = warnings_of(convert(source, target, **for_trainer(dst_pp=6)))
    assert method in warning
    assert read_json(target / "config.json")[METHOD] == USUAL


@pytest.mark.parametrize("count", [-1, "two", 1.5, 10**9])
def test_a_bad_count_of_empty_layers_is_named(count, tmp_path):
    with pytest.raises(InputError, match=f"the config's {TAIL} is"):
        adapt(save_published(tmp_path, **{TAIL: count}), tmp_path / "out", **for_trainer(dst_pp=2))


@pytest.fixture
def padded(tmp_path):
    """Returns six blocks and two empty layers on four stages. The config omits the empty ones."""
    adapt(save_published(tmp_path, **{TAIL: 2}), tmp_path / "padded", **for_trainer(dst_pp=4))
    forget_conversion(tmp_path / "padded", TAIL)
    return tmp_path / "padded"


def test_empty_layers_are_learned_from_the_stages(padded, tmp_path):
    report = convert(padded, tmp_path / "out", dst_pp=2)
    assert blocks_by_stage(tmp_path / "out") == [[0, 1, 2, 3], [4, 5]]
    assert any(f"{TAIL}=2" in assumption for assumption in report.assumptions)


def test_the_same_pp_keeps_the_stages_and_assumes_nothing(padded, tmp_path):
    report = convert(padded, tmp_path / "out", dst_mp=2, strict=True)
    assert [stage.layers for stage in report.stages] == [[0, 1], [2, 3], [4, 5], []]
    assert model_settings(report)[TAIL] == 2


def test_a_lost_last_stage_is_noticed_though_it_had_no_block(padded, tmp_path):
    (padded / "model_state.pp03.pdparams").unlink()
    with pytest.raises(InputError, match="pp03 seem to be missing"):
        adapt(padded, tmp_path / "out", dst_pp=1)


def test_flex_takes_degrees_that_only_the_empty_layers_allow(tmp_path):
    flags = dict(dst_layout="flex", dst_library="paddleformers", dst_pp=4, dst_vp=2)
    report = convert(save_published(tmp_path, **{TAIL: 2}), tmp_path / "out", **flags)
    assert model_settings(report).items() >= {TAIL: 2, METHOD: USUAL}.items()
    assert warnings_of(report) == []


@pytest.fixture
def ernie_with_mtp(tmp_path):
    """Returns an ERNIE with MTP tensors, which ERNIEKit holds as one entry before the norm."""
    weights = decoders.published(4)
    weights["model.mtp_emb_norm.0.weight"] = decoders.noise(decoders.HIDDEN)
    config = decoders.config("ernie4_5", num_hidden_layers=4, num_nextn_predict_layers=1)
    return decoders.save_folder(tmp_path / "ernie", weights, config)


def test_erniekits_mtp_entry_counts_in_a_uniform_cut(ernie_with_mtp, tmp_path):
    convert(ernie_with_mtp, tmp_path / "out", **for_trainer("erniekit", dst_pp=3))
    assert blocks_by_stage(tmp_path / "out") == [[0], [1, 2, 3], []]


def test_a_cut_between_erniekits_mtp_entry_and_its_norm_is_refused(ernie_with_mtp, tmp_path):
    flags = for_trainer("erniekit", dst_pp=2, segment_method="0,6")
    with pytest.raises(InputError, match="MTP layer and the final norm lie on different stages"):
        adapt(ernie_with_mtp, tmp_path / "out", **flags)
