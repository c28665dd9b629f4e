"""An average equals NumPy's on whole tensors, whatever the layouts of its sources and target."""

import json
import pickle
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from pp_adaptor import InputError, adapt, average, peek, verify
from pp_adaptor.api.average import Averaging, run_average
from pp_adaptor.api.listener import Listener
from pp_adaptor.api.options import AverageOptions
from pp_adaptor.errors import AdaptError
from pp_adaptor.merge import open_workers
from tests.layouts.trainer_files import edit_json
from tests.support import ROOT, SAMPLES, run, snapshot
from tools.synthetic import Llama

WEIGHTS = [1, 2, 5]
NORM = "model.norm.weight"
slow = pytest.mark.slow
FORMS = {
    "hf": None,
    "flex": {"dst_layout": "flex", "dst_mp": 2, "dst_library": "paddleformers"},
    "trainer": {"dst_layout": "trainer", "dst_mp": 2, "dst_pp": 2, "dst_library": "paddlenlp"},
    "unified": {"dst_layout": "unified", "dst_library": "paddlenlp"},
    "fleet": {"dst_layout": "fleet", "dst_pp": 2, "dst_library": "paddlenlp"},
    "single": {"dst_layout": "single", "dst_library": "paddleformers"},
}


def read_export(folder):
    (file,) = folder.glob("*.safetensors")
    return load_file(file)


def write_export(folder, tensors, like=SAMPLES / "qwen3"):
    folder.mkdir(parents=True)
    shutil.copy(like / "config.json", folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_random_models(folder, dtype="float32", like=SAMPLES / "qwen3"):
    """Returns the folders of three Hugging Face models, and their tensors."""
    noise = np.random.default_rng(0)
    shapes = {key: array.shape for key, array in read_export(like).items()}
    models = []
    for _ in range(3):
        models.append({key: noise.normal(size=shapes[key]).astype(dtype) for key in shapes})
    folders = [write_export(folder / name, model, like) for name, model in zip("abc", models)]
    return folders, models


def compute_mean(arrays, weights=None):
    return np.average([array.astype(np.float64) for array in arrays], axis=0, weights=weights)


def assert_holds_means(folder, models, weights, dtype):
    found = read_export(folder)
    assert found.keys() == models[0].keys()
    for key in found:
        expected = compute_mean([model[key] for model in models], weights).astype(dtype)
        assert found[key].dtype == expected.dtype
        assert found[key].tobytes() == expected.tobytes(), key


def convert(source, form):
    if FORMS[form] is None:
        return source
    return adapt(source, source.with_name(f"{source.name}_{form}"), workers=1, **FORMS[form]).target


@pytest.fixture
def exports(tmp_path):
    return write_random_models(tmp_path)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    """Returns a folder of Hugging Face models, whose keys and configs the tests take."""
    folder = tmp_path_factory.mktemp("templates")
    for name, save in {"moe": "qwen2_moe-tp2", "tied": "llama-tied-tp2"}.items():
        adapt(
            ROOT / "tests/trainer_saves" / save, folder / name, dst_layout="huggingface", workers=1
        )
    # PaddleFormers always fuses Qwen2's sublayers, and PaddleNLP leaves them apart.
    tensors = read_export(folder / "tied")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    for key in list(tensors):
        if key.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
            tensors[key.replace("weight", "bias")] = tensors[key][:, 0].copy()
    write_export(folder / "qwen2", tensors, like=folder / "tied")
    settings = {"architectures": ["Qwen2ForCausalLM"], "tie_word_embeddings": False}
    edit_json(folder / "qwen2/config.json", model_type="qwen2", **settings)
    return folder


@pytest.mark.parametrize(
    ("model", "forms"),
    [
        ("qwen2", "hf flex trainer"),
        ("qwen2", "trainer unified hf"),
        pytest.param("qwen2", "flex flex flex", marks=slow),
        pytest.param("qwen2", "trainer trainer trainer", marks=slow),
        pytest.param("qwen2", "fleet trainer flex", marks=slow),
        pytest.param("qwen2", "flex hf unified", marks=slow),
        pytest.param("qwen2", "single flex fleet", marks=slow),
        pytest.param("qwen2", "unified fleet single", marks=slow),
        pytest.param("moe", "hf unified trainer", marks=slow),
        pytest.param("moe", "unified trainer hf", marks=slow),
        pytest.param("tied", "hf unified trainer", marks=slow),
        pytest.param("tied", "trainer fleet hf", marks=slow),
        pytest.param("tied", "hf trainer fleet", marks=slow),
    ],
)
def test_sources_of_any_forms_give_numpys_mean(model, forms, templates, tmp_path, out):
    folders, models = write_random_models(tmp_path, like=templates / model)
    sources = [convert(folder, form) for folder, form in zip(folders, forms.split())]

    report = average(sources, out, weights=WEIGHTS, workers=1)
    assert (report.layout, report.degrees) == (report.source_layout, report.source_degrees)
    assert verify(sources[-1], out).differences == []
    adapt(out, tmp_path / "export", dst_layout="huggingface", workers=1)
    assert_holds_means(tmp_path / "export", models, WEIGHTS, "float32")

    average(sources, tmp_path / "direct", weights=WEIGHTS, dst_layout="huggingface", workers=1)
    assert verify(sources[-1], tmp_path / "direct").differences == []
    assert_holds_means(tmp_path / "direct", models, WEIGHTS, "float32")


@pytest.mark.parametrize(
    ("stored", "dtype"), [("bfloat16", None), ("bfloat16", "float32"), ("float32", "float16")]
)
def test_the_mean_is_rounded_once(stored, dtype, tmp_path, out):
    folders, models = write_random_models(tmp_path, stored)
    average(folders, out, dtype=dtype, cast_all=bool(dtype), workers=1)
    assert_holds_means(out, models, None, dtype or stored)
    assert verify(folders[-1], out).differences == []


def test_a_mean_just_past_a_tie_is_not_rounded_through_float32(tmp_path):
    tie = 1 + 2.0**-11  # This lies halfway between two values of float16.
    sources = [tmp_path / f"{name}.safetensors" for name in "abc"]
    for source, value in zip(sources, [tie, tie, tie + 2.0**-23]):
        save_file({"linear.weight": np.full((2, 2), value, np.float32)}, source)
    average(sources, tmp_path / "out.safetensors", dtype="float16", workers=1)
    assert (load_file(tmp_path / "out.safetensors")["linear.weight"] == 1 + 2.0**-10).all()


def test_buffers_and_large_tensors(tmp_path):
    noise = np.random.default_rng(0)
    sources = [tmp_path / f"{name}.safetensors" for name in "ab"]
    shapes = {"wide": (300_000,), "deep": (3, 400, 300), "scalar": (), "one": (1, 1)}
    models = []
    for number, source in enumerate(sources):
        model = {key: np.asarray(noise.normal(size=shapes[key]), "float32") for key in shapes}
        model["mask"] = np.array([0, -np.inf], "float32")
        save_file(model | {"count": np.array([number]), "empty": np.zeros((0, 2))}, source)
        models.append(model)
    average(sources, tmp_path / "out.safetensors", workers=1)
    found = load_file(tmp_path / "out.safetensors")
    assert found.pop("count") == 1
    for key in models[0]:
        expected = compute_mean([model[key] for model in models]).astype("float32")
        np.testing.assert_array_equal(found[key], expected, strict=True)
    assert verify(sources[-1], tmp_path / "out.safetensors").differences == []


def write_run(folder):
    """Returns a run of three Hugging Face saves at steps 50, 500 and 1000, and their tensors."""
    folders, models = write_random_models(folder / "run")
    for save, step in zip(folders, (50, 500, 1000)):
        save.rename(save.with_name(f"step_{step}"))
    return folder / "run", models


def test_a_moving_average_follows_the_steps_and_not_the_typed_order(tmp_path, out):
    run_folder, models = write_run(tmp_path)
    as_a_shell_lists = sorted(run_folder.iterdir())
    assert "step_1000 has a later step" in average(as_a_shell_lists, out, dry_run=True).notices[0]
    average(as_a_shell_lists, out, ema=0.9, workers=1)
    for key, found in read_export(out).items():
        expected = models[0][key].astype(np.float64)
        for model in models[1:]:
            expected = 0.9 * expected + (1 - 0.9) * model[key].astype(np.float64)
        np.testing.assert_array_max_ulp(found, expected.astype(np.float32), maxulp=1)


def test_the_command_takes_a_runs_last_saves_and_verify_finds_them_after_a_move(tmp_path):
    run_folder, models = write_run(tmp_path)
    done = run("average", run_folder, "--last", 2, "--weights", "1,3", "--workers", 1, "--json")
    target = run_folder / "step_1000_average"
    assert json.loads(done.stdout)["target"] == str(target)
    assert_holds_means(target, models[1:], [1, 3], "float32")
    assert average(run_folder, last=2, weights="1,3", workers=1).status == "unchanged"
    moved = run_folder.rename(tmp_path / "moved")
    assert verify(moved, moved / target.name).differences == []


def edit_pickle(path, change):
    state = pickle.loads(path.read_bytes())
    change(state)
    path.write_bytes(pickle.dumps(state, protocol=4))


def get_array(entry):
    """Paddle pickles a tensor as an array, or as its name and its array."""
    return entry[1] if isinstance(entry, tuple) else entry


def read_training_state(folder):
    """Returns the weights, the masters and the other optimizer state of a one-rank checkpoint."""
    (weights_file,) = folder.rglob("model*.pdparams")
    (optimizer_file,) = [path for path in folder.rglob("*.pdopt") if "meta" not in path.name]
    weights = pickle.loads(weights_file.read_bytes())
    state = pickle.loads(optimizer_file.read_bytes())
    return weights, state.pop("master_weights"), state


@pytest.fixture(scope="module")
def saves_with_masters(tmp_path_factory):
    """Returns two one-rank bfloat16 saves, whose masters and moments differ."""
    folder = tmp_path_factory.mktemp("masters")
    last = folder / "step_2"
    adapt(SAMPLES / "gpt_bf16_pp2_sharding2", last, dst_pp=1, dst_sharding=1, workers=1)
    first = shutil.copytree(last, folder / "step_1", ignore=shutil.ignore_patterns("*.json"))
    noise = np.random.default_rng(0)

    def disturb(state):
        moments = [value for key, value in state.items() if "moment" in key]
        for entry in [*state["master_weights"].values(), *moments]:
            get_array(entry)[...] += noise.normal(size=get_array(entry).shape) * 0.01

    (optimizer_file,) = [path for path in first.rglob("*.pdopt") if "meta" not in path.name]
    edit_pickle(optimizer_file, disturb)
    return first, last


def test_kept_state_is_the_last_saves_with_the_mean_of_the_masters(saves_with_masters, tmp_path):
    first, last = saves_with_masters
    sharded_first = tmp_path / "step_1"
    sharded_last = tmp_path / "step_2"
    adapt(first, sharded_first, dst_mp=2, dst_sharding=2, num_heads=2, workers=1)
    adapt(last, sharded_last, dst_pp=2, workers=1)
    sources = [sharded_last, sharded_first]
    average(sources, tmp_path / "out", keep_optimizer=True, workers=1)
    assert verify(sharded_last, tmp_path / "out").differences == []
    adapt(tmp_path / "out", tmp_path / "whole", dst_pp=1, workers=1)

    weights, masters, state = read_training_state(tmp_path / "whole")
    _, first_masters, _ = read_training_state(first)
    _, last_masters, last_state = read_training_state(last)
    np.testing.assert_equal(state, last_state)
    assert masters.keys() == last_masters.keys()
    rounded_means = set()
    for name in masters:
        mean = compute_mean([get_array(first_masters[name]), get_array(last_masters[name])])
        np.testing.assert_array_equal(get_array(masters[name]), mean.astype(np.float32))
        rounded_means.add(mean.astype(ml_dtypes.bfloat16).tobytes())
    tensors = [entry for entry in weights.values() if not isinstance(entry, dict)]
    assert rounded_means <= {get_array(entry).tobytes() for entry in tensors}


def test_the_target_is_weights_alone_and_comes_from_the_masters(saves_with_masters, tmp_path):
    first, last = saves_with_masters
    out = tmp_path / "out.safetensors"
    average([first, last], out, dtype="float32", workers=1)
    assert verify(last, out).differences == []
    found = {array.tobytes() for array in load_file(out).values()}
    first_masters = read_training_state(first)[1]
    for name, master in read_training_state(last)[1].items():
        mean = compute_mean([get_array(first_masters[name]), get_array(master)])
        assert mean.astype(np.float32).tobytes() in found
    average([first, last], tmp_path / "folder", workers=1)
    assert not any(
        "moment" in str(tensor) for tensor in peek(tmp_path / "folder", tensors=True).tensors
    )


def test_verify_sees_a_wrong_value_a_wrong_weight_and_a_changed_source(exports, out):
    folders, models = exports
    average(folders, out, weights=WEIGHTS, workers=1)
    manifest_file = out / "pp-adapt.json"
    manifest = manifest_file.read_text()
    manifest_file.write_text(manifest.replace("5.0", "4.0"))
    assert not verify(folders[-1], out).ok
    manifest_file.write_text(manifest)

    models[0][NORM][0] += 1e-3
    save_file(models[0], folders[0] / "model.safetensors", {"format": "pt"})
    (difference,) = verify(folders[-1], out).differences
    assert NORM in difference


def test_verify_says_how_to_run_an_average(exports, out):
    folders, _ = exports
    average(folders, out, workers=1)
    with pytest.raises(InputError, match=r"Paddle folder first.*verify MEAN EXPORT --run"):
        verify(folders[-1], out, run=True)


def test_verify_opens_no_path_that_only_the_manifest_names(tmp_path):
    (first, _, last), _ = write_random_models(tmp_path / "here")
    (tmp_path / "far").mkdir()
    first = first.rename(tmp_path / "far" / "a")
    out = tmp_path / "here" / "out"
    average([first, last], out, workers=1)
    with pytest.raises(InputError, match="Pass each source but the last as --averaged"):
        verify(last, out)
    assert verify(last, out, averaged=first).ok
    with pytest.raises(InputError, match="is not its last source"):
        verify(first, out)


def test_verify_compares_an_average_with_one_that_was_made_by_hand(exports, tmp_path, out):
    folders, models = exports
    average(folders, out, workers=1)
    means = {key: compute_mean([m[key] for m in models]).astype("float32") for key in models[0]}
    assert verify(write_export(tmp_path / "by_hand", means), out).ok


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_diverged_source_is_named_and_leaves_no_target(value, exports, tmp_path, out):
    folders, models = exports
    models[0][NORM][3] = value
    diverged = write_export(tmp_path / "diverged", models[0])
    with pytest.raises(InputError, match=f"diverged: {NORM} holds (NaN|infinity)"):
        average([diverged, *folders[1:]], out, workers=1)
    assert not out.exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.extra.weight": np.zeros(2, "float32")}, "model.extra.weight"),
        ({NORM: np.zeros(3, "float32")}, "norm.weight"),
        ({"model.extra.weight": np.zeros(2, "int8")}, "model.extra.weight is quantised"),
    ],
)
def test_another_model_is_refused_by_key(change, message, exports, tmp_path, out):
    folders, models = exports
    other = write_export(tmp_path / "other", models[0] | change)
    for sources in ([other, folders[1]], [folders[1], other]):
        with pytest.raises(InputError, match=message):
            average(sources, out, dry_run=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "1,2"}, "3 sources, but --weights lists 2"),
        ({"weights": "1,x,2"}, "must be numbers"),
        ({"weights": "1,0,2"}, "leave it out"),
        ({"weights": "1,nan,2"}, "must each be from"),
        ({"weights": "1,1,2", "ema": 0.5}, "Pass one of them"),
        ({"ema": 1}, "below 1"),
        ({"ema": 0.5, "strict": True}, "named in the order of their steps"),
        ({"last": 2}, "holds no saves"),
        ({"keep_optimizer": True}, "finds no optimizer state"),
    ],
)
def test_bad_options_are_refused(options, message, exports, out):
    with pytest.raises(InputError, match=message):
        average(exports[0], out, dry_run=True, **options)


def test_adapters_repeats_and_lone_sources_are_refused(exports, tmp_path, out):
    first, second, _ = exports[0]
    (tmp_path / "link").symlink_to(first)
    with pytest.raises(InputError, match="given twice"):
        average([first, second, tmp_path / "link"], out, dry_run=True)
    with pytest.raises(InputError, match="needs two checkpoints"):
        average(first, out, dry_run=True)
    with pytest.raises(InputError, match="is a LoRA"):
        average([SAMPLES / "lora/peft", SAMPLES / "lora/paddleformers"], out, dry_run=True)


def test_a_tied_head_may_be_stored_by_only_some_sources(templates, tmp_path):
    (bare, _, _), models = write_random_models(tmp_path, like=templates / "tied")
    table = models[1]["model.embed_tokens.weight"]
    with_head = write_export(tmp_path / "with_head", models[1] | {"lm_head.weight": table}, bare)
    mean = compute_mean([models[0]["model.embed_tokens.weight"], table]).astype("float32")
    for name, sources in {"one": [bare, with_head], "other": [with_head, bare]}.items():
        average(sources, tmp_path / name, workers=1)
        found = read_export(tmp_path / name)
        np.testing.assert_array_equal(found["model.embed_tokens.weight"], mean)
        np.testing.assert_array_equal(found.get("lm_head.weight", mean), mean)
        assert verify(sources[-1], tmp_path / name).differences == []


def test_another_setting_is_an_assumption(exports, out):
    folders, _ = exports
    edit_json(folders[0] / "config.json", rms_norm_eps=0.25, use_cache=False)
    (assumption,) = average(folders, out, dry_run=True).assumptions
    assert "rms_norm_eps (0.25 against" in assumption
    assert "use_cache" not in assumption


def test_no_source_is_written_into_or_replaced(exports, tmp_path, out):
    folders, _ = exports
    before = snapshot(tmp_path)
    for target in (folders[0], folders[0] / "mean"):
        with pytest.raises(InputError, match="The source is never touched"):
            average(folders, target, overwrite=True, workers=1)
    assert average(folders, out, dry_run=True).steps[0].startswith("Average the weights: 0.3333 of")
    assert snapshot(tmp_path) == before


def test_an_earlier_source_that_changes_during_the_run_leaves_no_target(exports, out):
    folders, models = exports
    conversion = Averaging(AverageOptions(folders, out), Listener())
    save_file(models[1], folders[0] / "model.safetensors", {"format": "pt"})
    workers = open_workers(1, None)
    with pytest.raises(AdaptError, match="changed"):
        conversion.perform(workers, Listener())
    workers.close()
    assert not out.exists()


def test_other_weights_are_another_conversion(exports, out):
    average(exports[0], out, workers=1)
    with pytest.raises(InputError, match="holds something other"):
        average(exports[0], out, weights=WEIGHTS, workers=1)


@slow
def test_replicas_that_have_drifted_apart_in_sources_of_other_forms(tmp_path, out):
    last = shutil.copytree(SAMPLES / "trainer/llama_tp2", tmp_path / "last")

    def disturb_norm(state):
        get_array(state["llama.norm.weight"])[0] += 1e-4

    edit_pickle(last / "model_state.tp01.pdparams", disturb_norm)
    first = shutil.copytree(SAMPLES / "trainer/llama_pp2", tmp_path / "first")
    for name, sources in {"one": [first, last], "other": [last, first]}.items():
        average(sources, tmp_path / name, workers=1)
        assert verify(sources[-1], tmp_path / name).differences == []


@slow
def test_large_tensors_are_transposed_and_split_in_strips(tmp_path, out):
    llama = Llama(layers=1, hidden=512, width=2304, vocabulary=64)
    llama.write(tmp_path / "template")
    folders, models = write_random_models(tmp_path, "bfloat16", like=tmp_path / "template")
    sources = [convert(folders[0], "trainer"), folders[1], convert(folders[2], "flex")]
    average(sources, out, weights=WEIGHTS, dst_layout="huggingface", workers=2)
    assert_holds_means(out, models, WEIGHTS, "bfloat16")


def test_an_interrupted_average_goes_on(tmp_path):
    noise = np.random.default_rng(0)
    arrays = [noise.normal(size=(1024, 1024)).astype("float32") for _ in range(2)]
    sources = [tmp_path / f"{name}.safetensors" for name in "ab"]
    for source, array in zip(sources, arrays):
        save_file({"linear.weight": array}, source)

    class Interrupter(Listener):
        def on_progress(self, done, total):
            if 0 < done < total:
                raise KeyboardInterrupt

    out = tmp_path / "out.safetensors"
    with pytest.raises(KeyboardInterrupt):
        run_average(AverageOptions(sources, out, workers=1), Interrupter())
    assert not out.exists()
    report = average(sources, out, workers=1)
    assert 0 < report.bytes_written < report.bytes
    expected = compute_mean(arrays).astype("float32")
    np.testing.assert_array_equal(load_file(out)["linear.weight"], expected)
