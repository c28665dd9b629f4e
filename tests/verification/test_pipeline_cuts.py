"""verify's own statement of the cuts, against Paddle's SegmentLayers and the Trainers' models."""

import json
from itertools import pairwise, product

import pytest
from paddle.distributed.fleet.meta_parallel.parallel_layers.pp_layers import SegmentLayers

import pp_adaptor
from pp_adaptor.verification import pipeline_cuts
from tests import decoders
from tests.support import SAMPLES


def block(x):
    return x


def other(x):
    return x


def list_chunks(bounds):
    return [n for n, (start, end) in enumerate(pairwise(bounds)) for _ in range(start, end)]


def test_a_uniform_cut_is_paddles():
    for pp, spare in product(range(1, 9), range(20)):
        bounds = SegmentLayers([other] * (pp + spare), pp, "uniform").do_segment()
        assert pipeline_cuts.chunk_uniformly(pp + spare, pp) == list_chunks(bounds)
        assert pipeline_cuts.chunk_at_boundaries(pp + spare, bounds[:-1]) == list_chunks(bounds)


@pytest.mark.parametrize(("pp", "vp"), [(2, 1), (3, 1), (2, 2)])
def test_a_cut_by_layer_is_paddles(pp, vp):
    for entries in product([block, other], repeat=7):
        try:
            expected = list_chunks(SegmentLayers(entries, pp, "layer:block", vp).do_segment())
        except AssertionError:
            expected = None
        blocks = [index for index, entry in enumerate(entries) if entry is block]
        assert pipeline_cuts.chunk_by_layer(7, pp * vp, blocks) == expected


def convert_without_settings(tmp_path, library, settings):
    """Makes a target of format 1 whose six layers are cut as 3 + 3, whatever the settings."""
    source = tmp_path / "source"
    target = tmp_path / "target"
    config = decoders.config(num_hidden_layers=6)
    decoders.save_folder(source, decoders.published(layers=6), config)
    pp_adaptor.adapt(source, target, dst_layout="trainer", dst_library=library, dst_pp=2, workers=1)
    for folder in (source, target):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    manifest = json.loads((target / "pp-adapt.json").read_text())
    del manifest["request"], manifest["source_files"]
    manifest["format_version"] = 1
    manifest["files"]["config.json"]["size"] = (target / "config.json").stat().st_size
    (target / "pp-adapt.json").write_text(json.dumps(manifest))
    return source, target


@pytest.mark.parametrize(
    ("library", "settings", "misplaced"),
    [
        ("paddleformers", {"num_empty_layers_add_in_tail": 2}, "layers.3"),
        ("paddleformers", {"num_empty_layers_add_in_tail": 1}, "layers.3"),
        ("paddleformers", {"pp_seg_method": "[0, 2]"}, "layers.1"),
        ("paddleformers", {"pp_seg_method": "uniform"}, None),
        ("paddleformers", {"num_empty_layers_add_in_head": 2}, None),
        (
            "paddleformers",
            {"num_empty_layers_add_in_tail": 2, "pp_seg_method": "layer:DecoderLayer"},
            None,
        ),
        ("paddlenlp", {"num_empty_layers_add_in_tail": 2, "pp_seg_method": "[0, 2]"}, None),
    ],
)
def test_a_trainers_cut_follows_the_settings_that_its_library_reads(
    library, settings, misplaced, tmp_path
):
    source, target = convert_without_settings(tmp_path, library, settings)
    differences = pp_adaptor.verify(source, target).differences
    if misplaced:
        assert f"{misplaced} lies on stage" in differences[0]
    else:
        assert differences == []


def test_a_cut_that_no_model_of_the_library_makes_is_left_unchecked(tmp_path):
    config = decoders.config("qwen2", num_hidden_layers=6)
    source = decoders.save_folder(tmp_path / "source", decoders.published(layers=6), config)
    flags = dict(dst_layout="trainer", dst_library="paddlefleet", dst_pp=3)
    pp_adaptor.adapt(source, tmp_path / "target", segment_method="uniform", workers=1, **flags)
    report = pp_adaptor.verify(source, tmp_path / "target")
    assert report.differences == []
    assert "where the Trainer's model cuts its pipeline" in report.unchecked


@pytest.mark.parametrize("method", ["uniform", "balanced", "0,1,5"])
def test_a_manifest_that_records_no_method_may_have_any_cuts(method, tmp_path):
    target = tmp_path / "target"
    pp_adaptor.adapt(SAMPLES / "gpt_pp4", target, dst_pp=3, segment_method=method, workers=1)
    manifest = json.loads((target / "pp-adapt.json").read_text())
    del manifest["request"], manifest["source_files"], manifest["steps"]
    del manifest["facts"]["method"]
    (target / "pp-adapt.json").write_text(json.dumps(manifest | {"format_version": 1}))
    assert pp_adaptor.verify(SAMPLES / "gpt_pp4", target).differences == []
