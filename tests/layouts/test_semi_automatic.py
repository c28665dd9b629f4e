"""Saves of DistTensors, whose global value is that of the unsplit layer."""

import json

import paddle
import paddle.distributed as dist
import pytest

from pp_adaptor import adapt, verify
from tests import decoders
from tests.layouts.trainer_files import assert_same_arrays, convert, published_tensors
from tests.own_decoder import Decoder
from tests.rig import flex, wire

PUBLISHED = decoders.published()
UNSPLIT = decoders.fused(PUBLISHED, decoders.by_kv_group)
CONFIG = decoders.config("ernie4_5")
SPLIT_AXES = dict(qkv_proj=1, up_gate_proj=1, o_proj=0, down_proj=0, embed_tokens=0, lm_head=0)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Two ranks shard the model with Paddle's semi-automatic calls, and save it."""
    folder = tmp_path_factory.mktemp("semi_automatic") / "save"

    def save():
        paddle.set_device("cpu")
        model = Decoder(fuses_qkv=True, gate_and_up="up_gate_proj")
        model.set_state_dict({key: array.copy() for key, array in UNSPLIT.items()})
        mesh = dist.ProcessMesh([0, 1], dim_names=["mp"])
        for name, layer in model.named_sublayers():
            axis = SPLIT_AXES.get(name.rpartition(".")[2])
            if axis is not None:
                layer.weight = dist.shard_tensor(layer.weight, mesh, [dist.Shard(axis)])
        dist.save_state_dict(model.state_dict(), str(folder))

    wire.run_ranks(2, save)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder


def test_an_export_has_the_published_weights(saved, tmp_path):
    convert(saved, tmp_path / "t", dst_layout="huggingface")
    assert_same_arrays(published_tensors(tmp_path / "t"), PUBLISHED)


@pytest.mark.parametrize("degrees", [{}, dict(dst_mp=1), dict(dst_mp=2, dst_pp=2)])
def test_a_flex_target_keeps_the_global_values(saved, degrees, tmp_path):
    report = convert(saved, tmp_path / "t", family="ernie4_5", **degrees)
    assert report.assumptions == []
    assert_same_arrays(flex.load_whole(tmp_path / "t"), UNSPLIT)


def test_a_fleet_job_gets_each_ranks_share_of_every_part(saved, tmp_path):
    convert(saved, tmp_path / "t", dst_layout="trainer", dst_mp=2)
    source = decoders.save_folder(tmp_path / "published", PUBLISHED, CONFIG)
    assert verify(source, tmp_path / "t", weights_only=True).differences == []


def test_a_fleet_save_is_put_in_the_unsplit_order_for_a_semi_automatic_job(saved, tmp_path):
    source = decoders.save_folder(tmp_path / "published", PUBLISHED, CONFIG)
    adapt(source, tmp_path / "ranks", dst_layout="flex", dst_mp=2)
    adapt(saved, tmp_path / "example", dst_mp=2)
    convert(tmp_path / "ranks", tmp_path / "like", like=tmp_path / "example")
    assert_same_arrays(flex.load_whole(tmp_path / "like"), UNSPLIT)
