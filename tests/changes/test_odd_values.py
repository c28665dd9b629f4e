"""Values and types that a conversion must not change in silence."""

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import pp_adaptor


@pytest.mark.parametrize(("dtype", "large"), [("float16", 1e5), ("bfloat16", 3.4e38)])
def test_a_cast_that_overflows_says_so(dtype, large, tmp_path):
    source = tmp_path / "a.safetensors"
    target = tmp_path / "t/b.safetensors"
    save_file({"a.weight": np.float32([1, large, -large, np.inf])}, source)
    report = pp_adaptor.adapt(source, target, dtype=dtype)
    assert any(f"2 values are too large for {dtype}" in text for text in report.notices)
    assert any(
        "a.weight: weight holds infinity" in text
        for text in pp_adaptor.verify(source, target).notes
    )


def test_float8_comes_back_from_a_pickle_as_float8(tmp_path):
    values = np.float32([[0.5, -2]]).astype(ml_dtypes.float8_e4m3fn)
    save_file({"a.weight": values}, tmp_path / "a.safetensors")
    pp_adaptor.adapt(tmp_path / "a.safetensors", tmp_path / "b/b.pdparams")
    pp_adaptor.adapt(tmp_path / "b/b.pdparams", tmp_path / "c/c.safetensors")
    with safe_open(tmp_path / "c/c.safetensors", "np") as file:
        assert file.get_slice("a.weight").get_dtype() == "F8_E4M3"
    assert pp_adaptor.verify(tmp_path / "a.safetensors", tmp_path / "c/c.safetensors")
