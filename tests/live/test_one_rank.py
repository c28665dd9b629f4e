"""A rank of a large job opens only the files that it needs, and loads what a whole index would."""

import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file, save_file

import pp_adaptor
from pp_adaptor import InputError
from tests.rig import wire
from tools import expert_cases, resuming_rank, synthetic

EXPERT_COUNT = 16
# The save has 64 ranks. The job that resumes has other stages, and other expert ranks.
SAVED_DEGREES = dict(dst_pp=4, dst_mp=2, dst_sharding=8, dst_ep=8)
POSITION = dict(pp=2, sharding=4, ep=4, stage=1, rank_in_stage=2)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Returns the one file of an expert model, in which each tensor has values of its own."""
    folder = tmp_path_factory.mktemp("experts")
    sizes = dict(num_hidden_layers=8, first_k_dense_replace=1, n_routed_experts=EXPERT_COUNT)
    sizes["hidden_size"] = 20
    synthetic.write_deepseek(folder / "hf", sparse=False, **synthetic.TINY_DEEPSEEK | sizes)
    file = folder / "hf" / "model.safetensors"
    noise = np.random.default_rng(0)
    weights = {key: noise.random(array.shape, "float32") for key, array in load_file(file).items()}
    save_file(weights, file, {"format": "pt"})
    expert_cases.write_trained_model(folder / "hf", folder / "trained")
    state_path = str(folder / "trained" / "model.pdopt")
    state = paddle.load(state_path, return_numpy=True)
    state = {name: noise.random(np.shape(array), "float32") for name, array in state.items()}
    Path(state_path).write_bytes(pickle.dumps(state, protocol=4))
    return folder / "trained" / "model.pdparams"


@pytest.fixture(scope="module")
def save(trained):
    folder = trained.parent.parent / "save"
    pp_adaptor.adapt(
        trained, folder, dst_layout="flex", dst_library="paddleformers", **SAVED_DEGREES
    )
    (folder / "pp-adapt.json").unlink()
    return folder


def resume_one_rank(trained, save):
    """Returns the rank's weights and first moments by key, and the data files that it opened."""
    entries = expert_cases.list_entries(trained)
    job = resuming_rank.Job(entries, expert_count=EXPERT_COUNT, **POSITION)

    def rank():
        model = resuming_rank.build_model(job)
        optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
        opened = set()
        sys.addaudithook(lambda event, given: event == "open" and opened.add(str(given[0])))
        try:
            pp_adaptor.resume(model, optimizer, save)
        except InputError as error:
            is_untouched = not any(tensor.numpy().any() for tensor in model.parameters())
            return str(error), is_untouched and not optimizer.state_dict()
        moments = optimizer._accumulators["moment1"]
        loaded = {}
        for key, tensor in model.state_dict().items():
            moment = moments[tensor.name].tolist() if tensor.name in moments else None
            loaded[key] = (tensor.tolist(), moment)
        return loaded, sorted(path for path in opened if path.endswith(".distcp"))

    return wire.run_ranks(1, rank)[0]


def assert_has_saved_values(loaded, trained):
    saved = pickle.loads(trained.read_bytes())
    state = pickle.loads(trained.with_suffix(".pdopt").read_bytes())
    assert sum("experts.8." in key for key in loaded) > 0
    assert sum(moment is not None for _, moment in loaded.values()) > 0
    for key, (weight, moment) in loaded.items():
        assert weight == saved[key].tolist()
        name = saved["StructuredToParameterName@@"][key]
        assert moment in (None, state[f"{name}_moment1_0"].tolist())


def list_needed_files(save, loaded):
    """Asks Paddle's own metadata which files hold any of the loaded tensors."""
    needed = set()
    for path in save.rglob("*.metadata"):
        for index, file_name in paddle.load(str(path)).storage_metadata.items():
            weight_key, _, _slot = index.tensor_key.rpartition(".")
            has_state = weight_key in loaded and loaded[weight_key][1] is not None
            if index.tensor_key in loaded or has_state:
                needed.add(str(path.with_name(file_name)))
    return sorted(needed)


def test_a_rank_opens_just_the_files_that_hold_its_tensors(trained, save):
    loaded, opened = resume_one_rank(trained, save)
    assert_has_saved_values(loaded, trained)
    assert opened == list_needed_files(save, loaded)
    assert len(opened) < len(list(save.rglob("*.distcp"))) / 2


def test_a_damaged_file_that_it_needs_is_refused_before_anything_changes(trained, save, tmp_path):
    _, opened = resume_one_rank(trained, save)
    damaged = shutil.copytree(save, tmp_path / "damaged")
    file = damaged / Path(opened[-1]).relative_to(save)
    file.write_bytes(file.read_bytes()[:-20])
    message, is_unchanged = resume_one_rank(trained, damaged)
    assert str(file) in message
    assert is_unchanged


def test_a_missing_file_is_refused_though_the_rank_does_not_need_it(trained, save, tmp_path):
    damaged = shutil.copytree(save, tmp_path / "damaged")
    (damaged / "model_state" / "0_0.distcp").unlink()
    message, _ = resume_one_rank(trained, damaged)
    assert "0_0.distcp is missing" in message


def test_dist_tensors_get_a_whole_index(trained, save, tmp_path):
    renamed = shutil.copytree(save, tmp_path / "renamed")
    for path in renamed.glob("model_state/*.distcp"):
        saved = pickle.loads(path.read_bytes())
        names = saved["StructuredToParameterName@@"]
        names.update({key: f"{name}.dist" for key, name in names.items()})
        path.write_bytes(pickle.dumps(saved, protocol=4))
    _, opened = resume_one_rank(trained, renamed)
    assert len(opened) == len(list(renamed.rglob("*.distcp")))
