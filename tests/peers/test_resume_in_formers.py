"""resume fills a model that PaddleFormers has built from a checkpoint of another library."""

import numpy as np
import pytest

from pp_adaptor import adapt

SOURCES = [
    ("llama", "transformers"),
    ("llama", "paddlenlp"),
    ("qwen2", "transformers"),
    ("qwen2", "paddlenlp"),
    ("ernie4_5", "erniekit"),
]


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize(("model", "library"), SOURCES)
def test_the_logits_are_those_of_transformers(
    model, library, tp, published, formers, transformers, tmp_path
):
    source = published(model)
    transformers("logits", source, tmp_path / "expected.npy")
    config_folder = tmp_path / "imported"
    adapt(source, config_folder, dst_layout="flex", dst_library="paddleformers")
    if library != "transformers":
        source = tmp_path / library
        adapt(published(model), source, dst_layout="trainer", dst_library=library, dst_mp=2)

    warnings = formers("resumed_logits", tp, source, config_folder, tmp_path / "resumed.npy")

    assert warnings == []
    resumed = np.load(tmp_path / "resumed.npy")
    np.testing.assert_allclose(resumed, np.load(tmp_path / "expected.npy"), rtol=0, atol=2e-4)
