"""Half a model is said to look so."""

import json
import shutil

import pytest

import pp_adaptor
from pp_adaptor import InputError


def test_one_nodes_share_of_the_stages(sample, tmp_path):
    source = sample("gpt_bf16_pp2_sharding2")
    for folder in source.glob("*_pp_01"):
        shutil.rmtree(folder)
    with pytest.raises(InputError, match=r"(?s)ends in a block.*--src_pp 1"):
        pp_adaptor.adapt(source, tmp_path / "t", strict=True)
    pp_adaptor.adapt(source, tmp_path / "t")
    with pytest.raises(InputError, match="ends in a block"):  # The manifest keeps the doubt.
        pp_adaptor.adapt(tmp_path / "t", tmp_path / "u", strict=True)
    assert pp_adaptor.adapt(source, tmp_path / "u", src_pp=1, strict=True).status == "written"


def test_fewer_layers_than_the_config_has(sample, tmp_path):
    source = sample("trainer/llama_single")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 4}))
    report = pp_adaptor.adapt(source, tmp_path / "t", dst_layout="unified")
    assert "its config has 4 layers and it holds only 2" in report.assumptions[0]
