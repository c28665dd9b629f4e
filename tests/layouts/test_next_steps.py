"""A conversion's next steps are few, and leave out nothing but the general remarks."""

import re

import numpy as np
import pytest

import pp_adaptor
from tests.editing import arrays, rank
from tests.rig import flex
from tests.support import SAMPLES

GENERAL_REMARK = re.compile("global batch size|Random state|--reset_rng")
SETTING = re.compile(r"\w+=[^\s,;.]+")
EVERY_DEGREE = dict(dst_pp=2, dst_mp=2, dst_sharding=2)
LLAMA = "trainer/llama_single"

CONVERSIONS = {
    "fleet": ("gpt_pp4", dict(dst_pp=2)),
    "fleet with other keys": (LLAMA, dict(dst_layout="fleet", dst_pp=2)),
    "plain flex": ("gpt_pp4", dict(dst_layout="flex")),
    "single": ("gpt_pp4", dict(dst_layout="single")),
    "unified": (LLAMA, dict(dst_layout="unified")),
    "sharded model": (LLAMA, dict(save_sharded_model=True, **EVERY_DEGREE)),
    "formers per rank": (
        LLAMA,
        dict(dst_library="paddleformers", save_sharded_model=True, **EVERY_DEGREE),
    ),
    "formers flex": (LLAMA, dict(dst_library="paddleformers", dst_layout="flex", **EVERY_DEGREE)),
    "import": ("qwen3", dict(dst_library="paddleformers", dst_layout="flex", **EVERY_DEGREE)),
    "export": (LLAMA, dict(dst_layout="huggingface")),
}


def find_settings(lines):
    return set(SETTING.findall(" ".join(lines)))


@pytest.mark.parametrize(("source", "flags"), CONVERSIONS.values(), ids=CONVERSIONS)
def test_three_lines_name_every_setting(source, flags, tmp_path):
    report = pp_adaptor.adapt(SAMPLES / source, tmp_path / "out", dry_run=True, **flags)
    assert 1 <= len(report.next_steps) <= 3
    assert not any(GENERAL_REMARK.search(line) for line in report.next_steps)
    assert find_settings(report.next_steps) == find_settings(report.advice)


def test_the_full_advice_keeps_the_general_remarks(tmp_path):
    report = pp_adaptor.adapt(SAMPLES / "gpt_pp4", tmp_path / "out", dry_run=True, dst_pp=2)
    assert report.advice[:2] == report.next_steps
    remarks = GENERAL_REMARK.findall(" ".join(report.advice[2:]))
    assert remarks == ["global batch size", "Random state", "--reset_rng"]


def convert_and_get_prefix_advice(source, target, **flags):
    report = pp_adaptor.adapt(source, target, **flags)
    return " ".join(line for line in report.next_steps if "_layers." in line)


def test_a_prefix_that_comes_or_goes_is_named_with_what_to_load_into(tmp_path):
    added = "load them into fleet.distributed_model(model)"
    dropped = "load them into the bare model"
    gpt = SAMPLES / "gpt_pp4"
    plain = tmp_path / "plain"
    wrapped = tmp_path / "wrapped"
    assert dropped in convert_and_get_prefix_advice(gpt, plain, dst_layout="single")
    assert dropped in convert_and_get_prefix_advice(gpt, tmp_path / "flex", dst_layout="flex")
    assert added in convert_and_get_prefix_advice(plain, wrapped, dst_layout="fleet", dst_mp=2)
    assert all(key.startswith("_layers.") for key in arrays(rank(wrapped) / "model.pdparams"))
    assert dropped in convert_and_get_prefix_advice(wrapped, tmp_path / "mp1", dst_mp=1)

    assert not convert_and_get_prefix_advice(plain, tmp_path / "bare", dst_layout="fleet")
    assert not convert_and_get_prefix_advice(wrapped, tmp_path / "sharded", dst_sharding=2)


def test_one_file_of_a_wrapped_model_loses_its_prefix_and_that_is_said(tmp_path):
    pp_adaptor.adapt(SAMPLES / "gpt_pp4", tmp_path / "pp1", dst_pp=1, no_rank_folder=True)
    file = tmp_path / "wrapped" / "model.pdparams"
    file.parent.mkdir()
    (tmp_path / "pp1" / "model.pdparams").rename(file)
    assert "no longer start" in convert_and_get_prefix_advice(file, tmp_path / "bare.pdparams")


def test_a_flex_save_of_the_wrapper_keeps_its_prefix_only_in_flex(tmp_path):
    source = tmp_path / "source"
    flex.save_whole(source, {"_layers.fc.weight": np.ones((2, 2), "float32")})
    bare_file = tmp_path / "bare.pdparams"
    assert "no longer start" in convert_and_get_prefix_advice(source, bare_file)
    assert list(arrays(bare_file)) == ["fc.weight"]

    assert not convert_and_get_prefix_advice(source, tmp_path / "flex", dst_dp=2)
    assert list(flex.shapes_and_dtypes(tmp_path / "flex")) == ["_layers.fc.weight"]
