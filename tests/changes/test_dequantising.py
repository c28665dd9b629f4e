"""Block-scaled FP8, against a plain loop over its blocks."""

import itertools
import json

import ml_dtypes
import numpy as np
import pytest

from pp_adaptor import InputError, adapt, peek, verify
from pp_adaptor.model import arithmetic
from tests import decoders
from tests.layouts.trainer_files import convert, edit_json, indexed_tensors, read_json

FP8, BFLOAT16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16
TAGS = {
    "float8_e4m3fn": "F8_E4M3",
    "float8_e8m0fnu": "F8_E8M0",
    "float32": "F32",
    "bfloat16": "BF16",
}
UP = "model.layers.0.mlp.up_proj.weight"


def quantised(weights, block, scale_type="float32"):
    """The tensors as they are published, and the values that they stand for."""
    stored, meant = dict(weights), dict(weights)
    for seed, key in enumerate(key for key in weights if "_proj" in key):
        narrow = stored[key] = weights[key].astype(FP8)
        counts = [-(-length // size) for length, size in zip(narrow.shape[-2:], block)]
        scales = np.abs(decoders.noise(*narrow.shape[:-2], *counts, seed=seed)) + 0.1
        scales = stored[f"{key}_scale_inv"] = scales.astype(scale_type)
        exact = meant[key] = narrow.astype("float32")
        for row, column in itertools.product(*map(range, counts)):
            own = (slice(n * size, (n + 1) * size) for n, size in zip((row, column), block))
            exact[(..., *own)] *= scales[..., row, column, None, None].astype("float32")
    return stored, meant


def save(folder, stored, block, model_type="llama"):
    """With the scales in a file of their own. The safetensors library has no FP8 for NumPy."""
    folder.mkdir()
    places = {k: f"model-0000{1 + k.endswith('_inv')}-of-00002.safetensors" for k in stored}
    for name in set(places.values()):
        header, data = {"__metadata__": {"format": "pt"}}, b""
        for key, array in ((key, a) for key, a in stored.items() if places[key] == name):
            span = [len(data), len(data) + array.nbytes]
            header[key] = dict(dtype=TAGS[array.dtype.name], shape=array.shape, data_offsets=span)
            data += array.tobytes()
        text = json.dumps(header).encode()
        (folder / name).write_bytes(len(text).to_bytes(8, "little") + text + data)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    settings = dict(quant_method="fp8", fmt="e4m3", weight_block_size=list(block))
    config = decoders.config(model_type, quantization_config=settings, torch_dtype="bfloat16")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def assert_holds(folder, meant, dtype):
    found = indexed_tensors(folder)
    assert found.keys() == meant.keys()
    for key, array in meant.items():
        assert found[key].dtype == dtype
        assert found[key].tobytes() == array.astype(dtype).tobytes(), key


@pytest.fixture
def model(tmp_path):
    stored, meant = quantised(decoders.published(dtype=BFLOAT16), (16, 8))
    return save(tmp_path / "fp8", stored, (16, 8)), meant


@pytest.mark.parametrize("block", [(4, 4), (7, 3), (1, 16), (128, 128)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_each_block_is_multiplied_by_its_scale(block, dtype, tmp_path):
    stored, meant = quantised(decoders.published(dtype=BFLOAT16), block)
    report = convert(save(tmp_path / "fp8", stored, block), tmp_path / "out", dtype=dtype)
    assert_holds(tmp_path / "out", meant, dtype)
    assert "quantization_config" not in read_json(tmp_path / "out/config.json")
    assert any("FP8" in text for text in report.losses)
    assert read_json(tmp_path / "out/pp-adapt.json")["losses"] == report.losses


@pytest.mark.parametrize("scale_type", [ml_dtypes.float8_e8m0fnu, BFLOAT16])
def test_an_unknown_architecture_with_stacked_experts(scale_type, tmp_path):
    weights = {"experts.gate_up_proj": decoders.noise(3, 10, 14)}
    stored, meant = quantised(weights, (4, 6), scale_type)
    convert(save(tmp_path / "fp8", stored, (4, 6), "new"), tmp_path / "out", dtype="float16")
    assert_holds(tmp_path / "out", meant, "float16")


@pytest.mark.parametrize(
    "flags",
    [
        dict(dst_layout="trainer", dst_mp=2, dst_pp=2),
        dict(dst_layout="flex", dst_mp=2, dst_library="paddleformers"),
    ],
)
def test_on_the_way_to_a_paddle_job(flags, model, tmp_path):
    source, meant = model
    convert(source, tmp_path / "job", dtype="bfloat16", **flags)
    assert "quantization_config" not in read_json(tmp_path / "job/config.json")
    convert(tmp_path / "job", tmp_path / "back", dst_layout="huggingface")
    assert_holds(tmp_path / "back", meant, "bfloat16")


def test_without_a_dtype_it_is_only_copied(model, tmp_path):
    with pytest.raises(InputError, match="Pass --dtype"):
        adapt(model[0], tmp_path / "job", dst_layout="trainer")
    convert(model[0], tmp_path / "out", max_shard_size="4kB")
    assert "float8_e4m3fn" in peek(tmp_path / "out").dtypes


@pytest.mark.parametrize("method", ["gptq", "awq", "mxfp4"])
@pytest.mark.parametrize("layout", ["trainer", "huggingface"])
def test_other_methods_are_refused_by_name(method, layout, model, tmp_path):
    edit_json(model[0] / "config.json", quantization_config={"quant_method": method})
    with pytest.raises(InputError, match=f"quantised with {method}"):
        adapt(model[0], tmp_path / "out", dtype="bfloat16", dst_layout=layout)


@pytest.mark.parametrize(
    ("lost", "block", "cause"),
    [
        (f"{UP}_scale_inv", (8, 8), "have no _scale_inv"),
        (UP, (8, 8), "missing or not FP8"),
        ("", (4, 8), "with blocks of 4 × 8 it needs"),
    ],
)
def test_scales_that_do_not_fit_are_refused(lost, block, cause, tmp_path):
    stored, _ = quantised(decoders.published(dtype=BFLOAT16), (8, 8))
    stored.pop(lost, None)
    with pytest.raises(InputError, match=cause):
        adapt(save(tmp_path / "fp8", stored, block), tmp_path / "out", dtype="bfloat16")


def test_verify_has_its_own_arithmetic(model, tmp_path, monkeypatch):
    def unscaled(store, box, read):
        return read(store.base.slice_box(box)).astype("float32")

    monkeypatch.setattr(arithmetic, "_compute_block_scaled", unscaled)
    adapt(model[0], tmp_path / "out", dtype="bfloat16")
    assert len(verify(model[0], tmp_path / "out").differences) == 14
