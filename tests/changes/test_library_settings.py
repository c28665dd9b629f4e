"""A setting that only one library reads is restated for the other, or is warned of.

tests/peers/test_settings.py holds these rules to the libraries' logits.
"""

import json

import pytest

from pp_adaptor import InputError, adapt, verify
from tests import decoders
from tests.layouts.trainer_files import convert, edit_json, read_json

LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
WINDOW = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
FOR_FORMERS = {"dst_layout": "flex", "dst_library": "paddleformers"}
FOR_PADDLENLP = {"dst_layout": "trainer", "dst_library": "paddlenlp"}
EXPORT = {"dst_layout": "huggingface"}


def warnings_of(report):
    """Returns the warnings, but for the one that these tiny models' wide heads always get."""
    warnings = [notice for notice in report.notices if notice.startswith("warning")]
    return [warning for warning in warnings if "head_dim" not in warning]


@pytest.fixture
def published(tmp_path):
    def save(model_type, **settings):
        config = decoders.config(model_type, max_position_embeddings=64) | settings
        return decoders.save_folder(tmp_path / "published", decoders.published(), config)

    return save


@pytest.fixture
def job(published, tmp_path):
    """Returns a function that makes a library's checkpoint of a job with these settings."""

    def save(model_type, library_flags, **settings):
        folder = tmp_path / "job"
        adapt(published(model_type), folder, workers=1, **library_flags)
        (folder / "pp-adapt.json").unlink()
        edit_json(folder / "config.json", **settings)
        return folder

    return save


@pytest.mark.parametrize(
    ("model_type", "flags", "settings", "key"),
    [
        ("llama", FOR_PADDLENLP, {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", FOR_PADDLENLP, {"rope_parameters": YARN}, "rope_scaling"),
        ("llama", FOR_PADDLENLP, {"rope_scaling": LINEAR | {"rope_type": "dynamic"}}, "dynamic"),
        ("qwen2", FOR_PADDLENLP, {"rope_scaling": LINEAR}, "rope_scaling"),
        ("qwen2", FOR_PADDLENLP, WINDOW, "sliding_window"),
        ("qwen2_moe", FOR_FORMERS, WINDOW, "sliding_window"),
        ("qwen2", FOR_FORMERS, {"mlp_bias": True}, "mlp_bias"),
        ("deepseek_v3", FOR_FORMERS, {"rope_interleave": False}, "rope_interleave"),
        ("deepseek_v3", FOR_PADDLENLP, {"scoring_func": "softmax"}, "scoring_func"),
    ],
)
def test_an_import_names_what_the_library_cannot_compute(
    model_type, flags, settings, key, published, tmp_path
):
    report = convert(published(model_type, **settings), tmp_path / "out", **flags)
    (warning,) = warnings_of(report)
    assert key in warning


@pytest.mark.parametrize(
    ("model_type", "flags", "settings"),
    [
        ("llama", FOR_PADDLENLP, {"hidden_act": "swish"}),
        ("qwen2", FOR_PADDLENLP, {"rope_scaling": {"rope_type": "default"}}),
        ("qwen2", FOR_PADDLENLP, WINDOW | {"max_window_layers": 2}),
        ("qwen2", FOR_PADDLENLP, WINDOW | {"sliding_window": 64}),
        ("qwen2_moe", FOR_PADDLENLP, WINDOW | {"use_sliding_window": False}),
        ("qwen2_moe", FOR_PADDLENLP, {"mlp_only_layers": None}),
        ("deepseek_v3", FOR_PADDLENLP, {"rope_scaling": YARN, "rope_interleave": True}),
    ],
)
def test_a_setting_without_effect_is_no_cause_for_a_warning(
    model_type, flags, settings, published, tmp_path
):
    assert warnings_of(convert(published(model_type, **settings), tmp_path / "out", **flags)) == []


@pytest.mark.parametrize(
    ("model_type", "flags", "settings", "expected"),
    [
        ("qwen2", FOR_FORMERS, {"rope_scaling": YARN}, {"max_position_embeddings": 256}),
        ("qwen3_moe", FOR_FORMERS, WINDOW, {"layer_types": ["sliding_attention"] * 2}),
        (
            "ernie4_5",
            FOR_FORMERS,
            {"rope_scaling": LINEAR},
            {"rope_parameters": LINEAR | {"rope_theta": 5e5}},
        ),
        ("deepseek_v3", FOR_PADDLENLP, {}, {"scoring_func": "sigmoid", "n_group": 8}),
        (
            "deepseek_v3",
            FOR_PADDLENLP,
            {"rope_scaling": YARN},
            {"rope_scaling": YARN | {"type": "yarn"}},
        ),
    ],
)
def test_an_import_says_it_as_the_library_reads_it(
    model_type, flags, settings, expected, published, tmp_path
):
    report = convert(published(model_type, **settings), tmp_path / "out", **flags)
    assert warnings_of(report) == []
    assert read_json(tmp_path / "out/config.json").items() >= expected.items()


def test_paddlenlp_is_said_to_ignore_the_size_of_a_head(published, tmp_path):
    report = convert(published("llama"), tmp_path / "out", **FOR_PADDLENLP)
    assert any("ignores head_dim=8" in notice for notice in report.notices)


@pytest.mark.parametrize(
    ("model_type", "flags", "settings", "key", "value"),
    [
        ("llama", FOR_PADDLENLP, {"rope_scaling": LINEAR}, "rope_scaling", None),
        ("llama", FOR_PADDLENLP, {"hidden_act": "gelu"}, "hidden_act", "silu"),
        ("qwen2", FOR_PADDLENLP, WINDOW, "use_sliding_window", False),
        ("qwen2", FOR_FORMERS, {"rope_scaling": YARN}, "rope_scaling", YARN | {"factor": 1.0}),
    ],
)
def test_an_export_says_what_the_library_computed_and_verify_demands_that(
    model_type, flags, settings, key, value, job, tmp_path
):
    source = job(model_type, flags, **settings)
    target = tmp_path / "out"
    report = convert(source, target, **EXPORT)
    assert read_json(target / "config.json")[key] == value
    assert any(key in notice for notice in report.notices)

    edit_json(target / "config.json", **settings)
    (target / "pp-adapt.json").unlink()
    assert verify(source, target).differences != []


def test_a_theta_that_the_job_could_not_read_is_not_dropped_under_strict(job, tmp_path):
    source = job("llama", FOR_PADDLENLP)
    config = tmp_path / "config.json"
    nested = {"rope_type": "default", "rope_theta": 5e5}
    config.write_text(json.dumps(decoders.config(rope_parameters=nested)))
    with pytest.raises(InputError, match="rope_theta=10000"):
        adapt(source, tmp_path / "out", config=config, strict=True, **EXPORT)


def test_a_move_says_what_the_first_library_computed(job, tmp_path):
    source = job("llama", FOR_PADDLENLP, hidden_act="gelu", rope_scaling=LINEAR)
    convert(source, tmp_path / "out", **FOR_FORMERS)
    config = read_json(tmp_path / "out/config.json")
    assert (config["hidden_act"], config["rope_scaling"]) == ("silu", None)


def test_biases_that_are_there_outrank_the_librarys_habit(tmp_path):
    weights = decoders.published()
    for key in [key for key in weights if "self_attn" in key]:
        weights[key.replace("weight", "bias")] = decoders.noise(len(weights[key]))
    config = decoders.config(attention_bias=True)
    source = decoders.save_folder(tmp_path / "in", weights, config)
    convert(source, tmp_path / "job", **FOR_PADDLENLP)
    convert(tmp_path / "job", tmp_path / "out", **EXPORT)
    assert read_json(tmp_path / "out/config.json")["attention_bias"] is True


def test_a_model_that_stays_in_transformers_keeps_its_settings(published, tmp_path):
    source = published("qwen2", rope_scaling=YARN, **WINDOW)
    report = convert(source, tmp_path / "out", dst_vocab_size=32)
    assert warnings_of(report) == []
    config = read_json(tmp_path / "out/config.json")
    assert config.items() >= (WINDOW | {"rope_scaling": YARN}).items()


@pytest.mark.parametrize(("library", "is_warned"), [(None, True), ("paddle", False)])
def test_the_config_of_a_model_of_no_known_library_is_believed(library, is_warned, job, tmp_path):
    adapt(job("llama", FOR_FORMERS), tmp_path / "own.safetensors", workers=1)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(decoders.config(rope_scaling=YARN, max_position_embeddings=64)))
    flags = EXPORT | {"config": config, "src_library": library}
    report = adapt(tmp_path / "own.safetensors", tmp_path / "out", workers=1, **flags)
    assert read_json(tmp_path / "out/config.json")["rope_scaling"] == YARN
    assert any("--src_library" in warning for warning in warnings_of(report)) == is_warned


def test_an_import_of_qwen3_next_warns_of_any_scaling(tmp_path):
    weights = decoders.published()
    for key in [key for key in weights if "q_proj" in key]:  # Each query has an output gate.
        weights[key] = decoders.noise(2 * len(weights[key]), decoders.HIDDEN)
    config = decoders.config("qwen3_next", rope_scaling=LINEAR)
    source = decoders.save_folder(tmp_path / "in", weights, config)
    (warning,) = warnings_of(convert(source, tmp_path / "out", **FOR_FORMERS))
    assert "rope_scaling" in warning
