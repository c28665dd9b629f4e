"""verify --run with transformers and PEFT, against what those libraries compute on their own."""

import json
import os
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import Listener
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from pp_adaptor import InputError, adapt, verify
from pp_adaptor.api import verify_run
from pp_adaptor.live.forward import passes
from pp_adaptor.live.processes import Runner
from pp_adaptor.live.runner.channel import Channel
from tests.layouts.trainer_files import edit_json
from tests.peers.conftest import start_peer
from tests.peers.formers_configs import CONFIGS, config_of
from tests.peers.test_lora import ONLY_MERGED, PEFT_CASES
from tests.support import ROOT, SAMPLES, run

TORCH = ROOT / ".venv-transformers"
QWEN3 = SAMPLES / "qwen3"
ADAPTER = SAMPLES / "lora" / "peft"
INPUTS = f"{Path(__file__).parent}/token_ids.py:make_inputs"
DIFFERENT_VALUES = "the two models compute different values"


@pytest.fixture(scope="module")
def torch_runner(tmp_path_factory):
    with start_peer("transformers", "torch_runner.py", tmp_path_factory) as ask:
        yield ask


@pytest.fixture
def run_both(torch_runner, monkeypatch):
    """Returns verify --run, with one process for all runners. The weights must be streamed."""

    @contextmanager
    def start_runner(python, request, rank_count):
        assert request["is_lazy"]
        with ThreadPoolExecutor() as pool, Listener(family="AF_UNIX") as listener:
            pool.submit(torch_runner, listener.address)
            with listener.accept() as connection:
                channel = Channel(connection)
                channel.send("request", **request)
                yield Runner(SimpleNamespace(poll=lambda: None), [channel], log=None)

    monkeypatch.setattr(passes, "start_runner", start_runner)
    return lambda *paths, **flags: verify(*paths, run=True, python=TORCH, **flags)


@pytest.fixture
def source_logits(monkeypatch):
    """Returns a list that gains the source's logits in each run."""
    logits = []
    measure_difference = verify_run.measure_difference

    def record_and_measure(source, *arguments):
        logits.append(source.outputs[0])
        return measure_difference(source, *arguments)

    monkeypatch.setattr(verify_run, "measure_difference", record_and_measure)
    return logits


@pytest.fixture
def make_untrained(transformers, tmp_path):
    """Returns a function that saves a model whose weights are as small as at a job's start."""

    def make(model, **settings):
        folder = tmp_path / "untrained"
        transformers("make", json.dumps(config_of(model) | settings), folder)
        noise = np.random.default_rng(0)
        tensors = load_file(folder / "model.safetensors")
        for key, array in tensors.items():
            if array.ndim > 1:
                tensors[key] = noise.normal(0, 0.02, array.shape).astype("float32")
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder

    return make


def copy_with_settings(folder, copy, file_name="config.json", **settings):
    shutil.copytree(folder, copy)
    edit_json(copy / file_name, **settings)
    return copy


def copy_with_tensors(folder, copy, changes, file_name="model.safetensors"):
    """Copies a folder with other tensors. A value of None takes the tensor out."""
    shutil.copytree(folder, copy)
    tensors = load_file(copy / file_name) | changes
    kept_tensors = {key: array for key, array in tensors.items() if array is not None}
    save_file(kept_tensors, copy / file_name, {"format": "pt"})
    return copy


def differs_by_running(report):
    return any(DIFFERENT_VALUES in difference for difference in report.differences)


@pytest.mark.parametrize("model", [*CONFIGS, "qwen3 tied biased", "qwen3_moe square"])
def test_a_streamed_model_computes_what_from_pretrained_does(
    model, published, transformers, run_both, source_logits, tmp_path
):
    assert run_both(published(model), published(model), inputs=INPUTS).ok
    # transformers knows this model type only by its architecture. The weights are the same.
    reference = published(model.replace("kimi_k2", "deepseek_v3"))
    transformers("logits", reference, tmp_path / "logits.npy")
    np.testing.assert_allclose(source_logits[0], np.load(tmp_path / "logits.npy"), atol=1e-4)


@pytest.mark.parametrize(("model", "settings"), PEFT_CASES + ONLY_MERGED)
def test_a_merge_computes_what_peft_does(
    model, settings, published, transformers, run_both, source_logits, tmp_path
):
    adapter = tmp_path / "adapter"
    transformers("adapt", published(model), json.dumps(dict(r=3, lora_alpha=5) | settings), adapter)
    adapt(published(model), tmp_path / "merged", merge_lora=adapter)
    report = run_both(published(model), tmp_path / "merged", merge_lora=adapter, inputs=INPUTS)
    assert report.differences == []
    assert report.run.source_code == "transformers and PEFT"
    np.testing.assert_allclose(source_logits[0], np.load(f"{adapter}.npy"), atol=1e-4)


def test_holding_all_the_weights_gives_what_streaming_does(run_both, source_logits, monkeypatch):
    run_both(ADAPTER, ADAPTER, base=QWEN3)
    send = Channel.send

    def send_without_streaming(channel, kind, **fields):
        send(channel, kind, **fields | {"is_lazy": False})

    monkeypatch.setattr(Channel, "send", send_without_streaming)
    run_both(ADAPTER, ADAPTER, base=QWEN3)
    np.testing.assert_allclose(*source_logits, atol=1e-5)


def test_a_merge_into_bfloat16_is_judged_by_its_median_token(run_both, tmp_path):
    adapt(QWEN3, tmp_path / "merged", merge_lora=ADAPTER, dtype="bfloat16")
    report = run_both(QWEN3, tmp_path / "merged", merge_lora=ADAPTER)
    assert report.ok
    assert report.run.is_of_median
    assert 2e-4 < report.run.difference < report.run.tolerance == 0.03


def test_two_adapters_are_run_on_the_base_that_the_user_names(run_both, tmp_path):
    assert run_both(ADAPTER, ADAPTER, base=QWEN3).ok
    other = copy_with_settings(ADAPTER, tmp_path / "other", "adapter_config.json", lora_alpha=9)
    assert run_both(ADAPTER, other, base=QWEN3).run.first_sublayer.endswith("0.self_attn.q_proj")
    with pytest.raises(InputError, match="Pass --base"):
        run_both(ADAPTER, ADAPTER)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lm_head.weight": None}, "weights that the checkpoint lacks: lm_head.weight"),
        ({"model.norm.weight": np.ones(31, "float32")}, r"norm.weight as \[31\], not \[40\]"),
    ],
)
def test_a_weight_that_the_loader_would_make_up_is_no_pass(
    changes, message, published, run_both, tmp_path
):
    damaged = copy_with_tensors(published("qwen3"), tmp_path / "damaged", changes)
    with pytest.raises(InputError, match=message):
        run_both(ADAPTER, ADAPTER, base=damaged)


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        (["q_proj"], "PEFT has no place for the adapter's .*v_proj"),
        (["q_proj", "k_proj", "v_proj"], "weights that the adapter lacks: .*k_proj"),
    ],
)
def test_an_adapter_must_fit_its_own_config(modules, message, run_both, tmp_path):
    adapter = tmp_path / "adapter"
    copy_with_settings(ADAPTER, adapter, "adapter_config.json", target_modules=modules)
    with pytest.raises(InputError, match=message):
        run_both(adapter, adapter, base=QWEN3)


def test_a_saved_head_with_values_of_its_own_is_not_tied(published, run_both, tmp_path):
    tied = published("qwen3 tied")
    table = load_file(tied / "model.safetensors")["model.embed_tokens.weight"]
    equal = copy_with_tensors(tied, tmp_path / "equal", {"lm_head.weight": table})
    other = copy_with_tensors(tied, tmp_path / "other", {"lm_head.weight": 2 * table})
    assert run_both(tied, equal).run.difference == 0
    assert run_both(tied, other).run.first_sublayer == "lm_head"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_rope_that_one_side_ignores_shows_even_after_a_cast(
    dtype, make_untrained, run_both, tmp_path
):
    rope = dict(rope_type="llama3", rope_theta=50000.0, original_max_position_embeddings=8192)
    rope |= dict(factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
    source = make_untrained("llama", max_position_embeddings=131072, rope_parameters=rope)
    target = tmp_path / "target"
    adapt(source, target, dtype=dtype)
    report = run_both(source, target)
    assert report.differences == []
    assert "original length of 8,192" in report.unchecked[-1]

    edit_json(target / "config.json", rope_parameters=rope | dict(rope_type="default"))
    assert differs_by_running(run_both(source, target))


@pytest.mark.parametrize(
    ("window", "other_window"), [(16, 17), (500, 501), (4096, 4097), (4096, None)]
)
def test_a_window_that_differs_shows(window, other_window, make_untrained, run_both, tmp_path):
    source = make_untrained("phi3", max_position_embeddings=8192, sliding_window=window)
    assert run_both(source, source).ok
    target = copy_with_settings(source, tmp_path / "target", sliding_window=other_window)
    report = run_both(source, target)
    assert differs_by_running(report)
    assert report.run.first_sublayer.startswith("model.layers.0.self_attn")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_fp8_weights_are_multiplied_by_their_scales(dtype, published, run_both, tmp_path):
    noise = np.random.default_rng(0)
    changes = {}
    for key, array in load_file(published("qwen3_moe") / "model.safetensors").items():
        if key.endswith("_proj.weight"):
            block_counts = np.ceil(np.divide(array.shape, (16, 12))).astype(int)
            changes[key] = array.astype(ml_dtypes.float8_e4m3fn)
            changes[f"{key}_scale_inv"] = noise.uniform(0.5, 2, block_counts).astype("float32")
    source = copy_with_tensors(published("qwen3_moe"), tmp_path / "fp8", changes)
    quantisation = dict(quant_method="fp8", weight_block_size=[16, 12])
    edit_json(source / "config.json", quantization_config=quantisation)
    adapt(source, tmp_path / "target", dtype=dtype)
    report = run_both(source, tmp_path / "target")
    assert (report.differences, report.run.difference) == ([], 0)


def test_other_quantisation_is_refused(run_both, tmp_path):
    source = copy_with_settings(
        QWEN3, tmp_path / "awq", quantization_config={"quant_method": "awq"}
    )
    with pytest.raises(InputError, match="only block-scaled FP8 is run"):
        run_both(source, source)


def test_a_model_that_only_its_own_code_can_build_is_refused(run_both, tmp_path):
    settings = dict(model_type="own", architectures=["Own"], auto_map={"AutoModel": "own.Own"})
    source = copy_with_settings(QWEN3, tmp_path / "own", **settings)
    with pytest.raises(InputError, match="no class for the model type 'own'"):
        run_both(source, source)


def test_nothing_that_a_checkpoint_names_is_run_or_fetched(tmp_path, monkeypatch):
    kernel = "someone/kernel"
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    base = copy_with_settings(
        QWEN3,
        tmp_path / "base",
        auto_map=auto_map,
        attn_implementation=kernel,
        _attn_implementation=kernel,
        transformers_weights="own.safetensors",
    )
    adapter = copy_with_settings(
        ADAPTER,
        tmp_path / "adapter",
        "adapter_config.json",
        base_model_name_or_path="someone/model",
        auto_mapping={"parent_library": "own", "base_model_class": "Model"},
        megatron_config={"tensor_model_parallel_size": 1},
        megatron_core="own",
    )
    adapt(base, tmp_path / "merged", merge_lora=adapter)
    sign = tmp_path / "was_run"
    # The command is run in the folder, where transformers must not find an optional package.
    for name in ("own.py", "scipy.py", "sklearn.py", "torchvision.py"):
        (base / name).write_text(f"open({str(sign)!r}, 'w')")
        shutil.copy(base / name, tmp_path / "merged")
    flags = ["--merge_lora", adapter, "--run", "--python", TORCH]

    with socket.create_server(("127.0.0.1", 0)) as hub:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.getsockname()[1]}")
        monkeypatch.setenv("PYTHONSAFEPATH", "1")  # As for the installed command.
        monkeypatch.setenv("PYTHONPATH", str(ROOT))
        monkeypatch.chdir(base)
        # This needs a cold start, since it is about what the imports find.
        done = run("verify", base, tmp_path / "merged", *flags, env=os.environ)
        hub.setblocking(False)
        with pytest.raises(BlockingIOError):
            hub.accept()

    assert done.returncode == 0, done.stdout + done.stderr
    assert "not checked: by running, the code that auto_map names" in done.stdout
    assert not sign.exists()


@pytest.fixture(scope="module")
def smollm2(transformers):
    return Path(transformers("download", "HuggingFaceTB/SmolLM2-135M-Instruct"))


def test_a_public_model_computes_the_same_after_an_import(smollm2, tmp_path):
    job = tmp_path / "job"
    adapt(smollm2, job, dst_layout="flex", dst_library="paddleformers", dst_mp=3)
    pythons = ["--python", TORCH, "--python", ROOT / ".venv-paddleformers"]
    done = run("verify", smollm2, job, "--run", *pythons, "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads(done.stdout)["run"]
    assert result["target_code"] == "llama in PaddleFormers at mp=3"
    assert (result["token_count"], result["tolerance"]) == (256, 2e-4)


def test_a_merge_into_a_public_model_passes_only_at_its_own_scale(
    smollm2, transformers, run_both, tmp_path
):
    adapter = tmp_path / "adapter"
    settings = dict(r=4, lora_alpha=2, target_modules="all-linear")
    transformers("adapt", smollm2, json.dumps(settings), adapter)
    adapt(smollm2, tmp_path / "merged", merge_lora=adapter)
    report = run_both(smollm2, tmp_path / "merged", merge_lora=adapter)
    assert report.differences == []
    assert report.run.tolerance == 0.03

    edit_json(adapter / "adapter_config.json", lora_alpha=4)
    assert differs_by_running(run_both(smollm2, tmp_path / "merged", merge_lora=adapter))
