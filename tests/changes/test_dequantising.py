"""Block-scaled FP8, against a plain loop over its blocks."""

import itertools
import json
import math
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

from pp_adaptor import InputError, adapt, peek, verify
from pp_adaptor.model import arithmetic
from tests import decoders
from tests.layouts.trainer_files import convert, edit_json, indexed_tensors, read_json

FP8 = ml_dtypes.float8_e4m3fn
BFLOAT16 = ml_dtypes.bfloat16
TAGS = {
    "float8_e4m3fn": "F8_E4M3",
    "float8_e8m0fnu": "F8_E8M0",
    "float32": "F32",
    "int8": "I8",
    "bfloat16": "BF16",
}
UP = "model.layers.0.mlp.up_proj.weight"


def quantise(weights, block, scale_type="float32"):
    """Returns the tensors as they are published, and the values that they stand for."""
    height, width = block
    stored = dict(weights)
    exact_values = dict(weights)
    for seed, key in enumerate(key for key in weights if "_proj" in key):
        narrow = weights[key].astype(FP8)
        counts = [math.ceil(length / size) for length, size in zip(narrow.shape[-2:], block)]
        scales = np.abs(decoders.noise(*narrow.shape[:-2], *counts, seed=seed)) + 0.1
        scales = scales.astype(scale_type)
        exact = narrow.astype("float32")
        for row, column in itertools.product(*map(range, counts)):
            rows = slice(row * height, (row + 1) * height)
            columns = slice(column * width, (column + 1) * width)
            exact[..., rows, columns] *= scales[..., row, column, None, None].astype("float32")
        stored[key] = narrow
        stored[f"{key}_scale_inv"] = scales
        exact_values[key] = exact
    return stored, exact_values


def save(folder, stored, block, model_type="llama"):
    """Writes a folder with the scales in a file of their own.

    It is written by hand, since the safetensors library has no FP8 for NumPy.
    """
    folder.mkdir()
    places = {}
    for key in stored:
        file_number = 2 if key.endswith("_inv") else 1
        places[key] = f"model-0000{file_number}-of-00002.safetensors"
    for name in set(places.values()):
        header = {"__metadata__": {"format": "pt"}}
        data = b""
        for key, array in stored.items():
            if places[key] != name:
                continue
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


def assert_holds(folder, exact_values, dtype):
    tensors = indexed_tensors(folder)
    assert tensors.keys() == exact_values.keys()
    for key, array in exact_values.items():
        assert tensors[key].dtype == dtype
        assert tensors[key].tobytes() == array.astype(dtype).tobytes(), key


class QuantisedModel(NamedTuple):
    folder: Path
    exact_values: dict


@pytest.fixture
def model(tmp_path):
    stored, exact_values = quantise(decoders.published(dtype=BFLOAT16), (16, 8))
    return QuantisedModel(save(tmp_path / "fp8", stored, (16, 8)), exact_values)


@pytest.mark.parametrize("block", [(4, 4), (7, 3), (1, 16), (128, 128)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_each_block_is_multiplied_by_its_scale(block, dtype, tmp_path):
    stored, exact_values = quantise(decoders.published(dtype=BFLOAT16), block)
    report = convert(save(tmp_path / "fp8", stored, block), tmp_path / "out", dtype=dtype)
    assert_holds(tmp_path / "out", exact_values, dtype)
    assert "quantization_config" not in read_json(tmp_path / "out/config.json")
    assert any("FP8" in text for text in report.losses)
    assert read_json(tmp_path / "out/pp-adapt.json")["losses"] == report.losses


@pytest.mark.parametrize("scale_type", [ml_dtypes.float8_e8m0fnu, BFLOAT16])
def test_an_unknown_architecture_with_stacked_experts(scale_type, tmp_path):
    weights = {"experts.gate_up_proj": decoders.noise(3, 10, 14)}
    stored, exact_values = quantise(weights, (4, 6), scale_type)
    convert(save(tmp_path / "fp8", stored, (4, 6), "new"), tmp_path / "out", dtype="float16")
    assert_holds(tmp_path / "out", exact_values, "float16")


@pytest.mark.parametrize(
    "flags",
    [
        dict(dst_layout="trainer", dst_mp=2, dst_pp=2),
        dict(dst_layout="flex", dst_mp=2, dst_library="paddleformers"),
    ],
)
def test_on_the_way_to_a_paddle_job(flags, model, tmp_path):
    source, exact_values = model
    convert(source, tmp_path / "job", dtype="bfloat16", **flags)
    assert "quantization_config" not in read_json(tmp_path / "job/config.json")
    convert(tmp_path / "job", tmp_path / "back", dst_layout="huggingface")
    assert_holds(tmp_path / "back", exact_values, "bfloat16")


def test_scales_may_be_called_scale(tmp_path):
    weights = decoders.published(dtype=BFLOAT16)
    weights["model.norm.scale"] = weights["model.norm.weight"]  # This one is a parameter.
    stored, exact_values = quantise(weights, (16, 8), ml_dtypes.float8_e8m0fnu)
    stored = {key.replace("weight_scale_inv", "scale"): array for key, array in stored.items()}
    convert(save(tmp_path / "fp8", stored, (16, 8)), tmp_path / "out", dtype="bfloat16")
    assert_holds(tmp_path / "out", exact_values, "bfloat16")


def test_four_bit_weights_with_a_scale_are_refused(tmp_path):
    stored = {"w1.weight": np.ones((4, 16), "int8"), "w1.scale": np.ones((4, 1), "float32")}
    with pytest.raises(InputError, match=r"have a scale, but are missing or not FP8: w1\.weight"):
        adapt(save(tmp_path / "fp4", stored, (8, 8)), tmp_path / "out", dtype="bfloat16")


def test_without_a_dtype_it_is_only_copied(model, tmp_path):
    with pytest.raises(InputError, match="Pass --dtype"):
        adapt(model.folder, tmp_path / "job", dst_layout="trainer")
    convert(model.folder, tmp_path / "out", max_shard_size="4kB")
    assert "float8_e4m3fn" in peek(tmp_path / "out").dtypes


@pytest.mark.parametrize("method", ["gptq", "awq", "mxfp4"])
@pytest.mark.parametrize("layout", ["trainer", "huggingface"])
def test_other_methods_are_refused_by_name(method, layout, model, tmp_path):
    edit_json(model.folder / "config.json", quantization_config={"quant_method": method})
    with pytest.raises(InputError, match=f"quantised with {method}"):
        adapt(model.folder, tmp_path / "out", dtype="bfloat16", dst_layout=layout)


@pytest.mark.parametrize(
    ("lost", "block", "cause"),
    [
        (f"{UP}_scale_inv", (8, 8), "have no _scale_inv"),
        (UP, (8, 8), "missing or not FP8"),
        ("", (4, 8), "with blocks of 4 × 8 it needs"),
    ],
)
def test_scales_that_do_not_fit_are_refused(lost, block, cause, tmp_path):
    stored, _ = quantise(decoders.published(dtype=BFLOAT16), (8, 8))
    stored.pop(lost, None)
    with pytest.raises(InputError, match=cause):
        adapt(save(tmp_path / "fp8", stored, block), tmp_path / "out", dtype="bfloat16")


def test_verify_has_its_own_arithmetic(model, tmp_path, monkeypatch):
    def unscaled(store, box, read):
        yield slice(None), read(store.base.slice_box(box)).astype("float32")

    monkeypatch.setattr(arithmetic, "_compute_block_scaled", unscaled)
    adapt(model.folder, tmp_path / "out", dtype="bfloat16")
    assert len(verify(model.folder, tmp_path / "out").differences) == 14
