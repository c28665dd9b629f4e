"""Flex to flex, judged by Paddle's loader and by what Paddle saves under the target's strategy."""

import hashlib
import itertools

import numpy as np
import paddle
import pytest

from pp_adaptor import InputError, adapt, peek, verify
from tests.rig import flex
from tests.rig.native import native
from tests.rig.strategies import Strategy
from tests.support import SAMPLES, run

pytestmark = pytest.mark.slow

FLEX = SAMPLES / "flex"
FORMERS = FLEX / "formers_ernie_tp2"
ONE_FOLDER = sorted({path.name for path in FLEX.iterdir()} - {FORMERS.name, "paddle_2_6"})

MLP = [{}, {"tp": 2}, {"dp": 2}, {"pp": 2}, {"tp": 4}, {"pp": 4}, {"tp": 2, "pp": 2}]
MLP += [{"tp": 2, "dp": 2}]
MOE = [{}, {"tp": 2}, {"pp": 2}, {"dp": 2, "ep": 2}, {"dp": 4, "ep": 4}, {"dp": 4, "ep": 2}]
MOE += [{"tp": 2, "pp": 2, "ep": 2}]
STRATEGIES = {
    "mlp": [Strategy("mlp", **degrees) for degrees in MLP],
    "moe": [Strategy("moe", **degrees) for degrees in MOE],
}


def choose_flags(strategy):
    return dict(dst_dp=strategy.dp, dst_pp=strategy.pp, dst_ep=strategy.ep, dst_mp=strategy.tp)


def name_strategy(strategy):
    """Returns a name such as moe-dp4-ep2."""
    words = [strategy.model]
    for flag, degree in choose_flags(strategy).items():
        if degree > 1:
            words.append(f"{flag.removeprefix('dst_')}{degree}")
    return "-".join(words)


def md5s(path):
    return {tensor.key: tensor.md5 for tensor in peek(path, md5=True).tensors}


def load_file(file):
    return paddle.load(str(file), return_numpy=True)


def flip_a_bit(file):
    """Flips the lowest bit of the largest tensor in a .distcp file, and returns its key."""
    key, array = max(load_file(file).items(), key=lambda item: item[1].size)
    data = bytearray(file.read_bytes())
    data[data.index(array.tobytes())] ^= 1
    file.write_bytes(data)
    return key


@pytest.mark.parametrize("name", ONE_FOLDER)
def test_a_sample_gathers_to_what_paddle_loads(name, tmp_path):
    source = FLEX / name
    target = tmp_path / "whole"
    adapt(source, target, dst_world_size=1)
    whole = flex.load_whole(source)
    digests = {key: hashlib.md5(array.tobytes()).hexdigest() for key, array in whole.items()}
    assert md5s(source) == digests
    assert [file.name for file in target.glob("*.distcp")] == ["0_0.distcp"]
    loaded = flex.load_whole(target)
    in_file = load_file(target / "0_0.distcp")
    np.testing.assert_equal(loaded, whole)
    np.testing.assert_equal(in_file, whole)
    assert verify(source)
    assert verify(source, target)


def test_a_checkpoint_of_paddle_2_6_becomes_one_that_3_3_loads(tmp_path):
    source = FLEX / "paddle_2_6"
    first = load_file(source / "0_0.distcp")
    second = load_file(source / "1_0.distcp")
    adapt(source, tmp_path / "new", dst_world_size=1)
    expected = {"w": np.hstack([first["w"], second["w"]]), "r": first["r"]}
    np.testing.assert_equal(flex.load_whole(tmp_path / "new"), expected)
    assert verify(source, tmp_path / "new")


@pytest.mark.parametrize(
    ("source", "options", "expected"),
    [
        ("mlp_tp2", {"dst_pp": 2}, "mlp_pp2"),
        ("mlp_pp2", {"dst_mp": 2}, "mlp_tp2"),
        ("mlp_pp2", {"like": FLEX / "mlp_tp2"}, "mlp_tp2"),
        ("mlp_tp2", {"like": FLEX / "mlp_pp2"}, "mlp_pp2"),
        ("stage3", {"dst_world_size": 2}, "stage3"),
        ("fully_shard", {"dst_sharding": 2}, "fully_shard"),
        ("sharding_v1_optimizer", {"dst_sharding": 2}, None),
        ("sharding_v2_flattened", {"dst_sharding": 3}, None),
    ],
)
def test_a_sample_gets_a_native_saves_boxes(source, options, expected, tmp_path):
    adapt(FLEX / source, tmp_path / "new", **options)
    flex.assert_same_tensors(tmp_path / "new", FLEX / source)
    if expected:
        flex.assert_same_boxes(tmp_path / "new", FLEX / expected)
    assert verify(FLEX / source, tmp_path / "new")


@pytest.mark.parametrize("target", list(itertools.chain(*STRATEGIES.values())), ids=name_strategy)
def test_strategies_convert_there_and_back(target, tmp_path):
    """Every strategy saves the same bits. The sources are the next ones in the list."""
    others = STRATEGIES[target.model] * 2
    sources = others[others.index(target) + 1 :][:2]
    expected, _ = native(target)
    boxes = flex.boxes(expected)
    digests = md5s(expected)
    for strategy in sources:
        source = native(strategy)[0]
        path = tmp_path / name_strategy(strategy)
        adapt(source, path, **choose_flags(target), workers=1)
        assert md5s(path) == digests, name_strategy(strategy)
        assert flex.boxes(path) == boxes, name_strategy(strategy)
    flex.assert_same_tensors(path, source)
    report = verify(source, path)
    assert report.ok
    assert not report.notes
    adapt(path, tmp_path / "back", **choose_flags(strategy))
    assert md5s(tmp_path / "back") == md5s(source)
    flex.assert_same_boxes(tmp_path / "back", source)


@pytest.mark.parametrize(
    "target", [Strategy("moe", tp=2), Strategy("moe", dp=4, ep=2)], ids=name_strategy
)
def test_like_takes_the_strategy_from_a_checkpoint(target, tmp_path):
    source = native(Strategy("moe", pp=2))[0]
    like = native(target)[0]
    adapt(source, tmp_path / "new", like=like)
    flex.assert_same_tensors(tmp_path / "new", source)
    flex.assert_same_boxes(tmp_path / "new", like)


def test_replicated_experts_are_on_every_rank(tmp_path):
    source = native(Strategy("moe", dp=2, ep=2))[0]
    adapt(source, tmp_path / "new", dst_dp=2, dst_ep=2, dst_experts="replicated")
    flex.assert_same_boxes(tmp_path / "new", native(Strategy("moe", dp=2))[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dst_world_size": 3, "dst_mp": 2}, "world size is 3.*1 × 1 × 1 × 2 = 2"),
        ({"dst_world_size": 4, "dst_dp": 2}, "world size is 4.*2 × 1 × 1 × 1 = 2"),
        ({"dst_pp": 2, "dst_ep": 2}, "ep=2 does not divide the number of ranks in a stage"),
        ({"dst_dp": 3, "dst_ep": 3}, "ep=3 does not divide the 4 experts"),
        ({"dst_dp": 2, "dst_ep": 2, "dst_experts": "local"}, "global"),
        ({"dst_vp": 2}, "needs a pipeline"),
        ({"dst_pp": 2, "dst_sharding_kind": "stage3"}, "no pipeline"),
        ({"src_mp": 4}, "--src_mp is 4, but the files show mp=2"),
    ],
)
def test_degrees_that_do_not_fit_are_refused(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        adapt(native(Strategy("moe", tp=2))[0], tmp_path / "new", **options)
    assert not list(tmp_path.iterdir())


def test_spare_ranks_are_data_parallel(tmp_path):
    report = adapt(FLEX / "mlp_tp2", tmp_path / "new", dst_world_size=4, dst_pp=2, dry_run=True)
    assert report.degrees == {"pp": 2, "vp": 1, "mp": 1, "sharding": 1, "dp": 2, "ep": 1}


@pytest.mark.parametrize("options", [{"dst_world_size": 1}, {"dst_mp": 4}, {"dst_pp": 2}])
def test_verify_finds_a_flipped_bit(options, tmp_path):
    adapt(FLEX / "mlp_tp2", tmp_path / "new", **options)
    key = flip_a_bit(tmp_path / "new" / "0_0.distcp")
    done = run("verify", FLEX / "mlp_tp2", tmp_path / "new")
    assert done.returncode == 1
    assert key in done.stdout + done.stderr


def put_in_true_order(key, array):
    """Turns [gate0 up0 gate1 up1] into [gate up]."""
    if "up_gate_proj" not in key or array.ndim < 2:
        return array
    gate0, up0, gate1, up1 = np.split(array, 4, axis=1)
    return np.hstack([gate0, gate1, up0, up1])


def assert_has_one_ranks_side_files(target):
    for name in ("trainer_state.bin", "training_args.bin"):
        assert (target / name).read_bytes() == (FORMERS / name).read_bytes()
    assert load_file(target / "scheduler.pdparams") == load_file(FORMERS / "scheduler.pdparams")
    assert [file.name for file in target.glob("saved_signal_*")] == ["saved_signal_0"]


def test_three_folders_convert_as_one_and_gate_and_up_are_reordered(tmp_path):
    whole = tmp_path / "whole"
    back = tmp_path / "back"
    adapt(FORMERS, whole, dst_world_size=1)
    adapt(whole, back, dst_mp=2)
    for folder in ("model_state", "optimizer_state"):
        saved = flex.load_whole(FORMERS / folder)
        assert any("up_gate_proj" in key for key in saved)
        expected = {key: put_in_true_order(key, array) for key, array in saved.items()}
        np.testing.assert_equal(flex.load_whole(whole / folder), expected)
        np.testing.assert_equal(flex.load_whole(back / folder), saved)
    for folder in ("model_state", "optimizer_state", "master_weight"):
        assert flex.shapes_and_dtypes(back / folder) == flex.shapes_and_dtypes(FORMERS / folder)
        flex.assert_same_boxes(back / folder, FORMERS / folder)
    assert_has_one_ranks_side_files(whole)
    assert verify(FORMERS, whole)
    assert verify(FORMERS, back)


def test_gate_and_up_of_a_lone_optimizer_folder_are_reordered(tmp_path):
    adapt(FORMERS / "optimizer_state", tmp_path / "whole", dst_world_size=1)
    saved = flex.load_whole(FORMERS / "optimizer_state")
    expected = {key: put_in_true_order(key, array) for key, array in saved.items()}
    np.testing.assert_equal(flex.load_whole(tmp_path / "whole"), expected)
    with pytest.raises(InputError, match="no weights"):
        adapt(FORMERS / "optimizer_state", tmp_path / "fleet", dst_layout="fleet")


def test_three_folders_give_weights_alone_or_one_file(tmp_path):
    saved = flex.load_whole(FORMERS / "model_state")
    expected = {key: put_in_true_order(key, array) for key, array in saved.items()}
    adapt(FORMERS, tmp_path / "weights", weights_only=True)
    folders = [path for path in (tmp_path / "weights").iterdir() if path.is_dir()]
    assert [folder.name for folder in folders] == ["model_state"]
    np.testing.assert_equal(flex.load_whole(folders[0]), expected)
    adapt(FORMERS, tmp_path / "model.pdparams", weights_only=True)
    np.testing.assert_equal(load_file(tmp_path / "model.pdparams"), expected)
    assert verify(FORMERS, tmp_path / "model.pdparams")


def test_experts_of_several_ranks_reach_another_layout_with_their_state(tmp_path):
    source = native(Strategy("moe", dp=4, ep=4))[0]
    fleet = tmp_path / "fleet"
    assert peek(source).degrees["ep"] == 4
    adapt(source, fleet, dst_layout="fleet")
    [folder] = fleet.glob("mp_*")
    weights = paddle.load(str(folder / "model.pdparams"))
    slots = load_file(folder / "model_state.pdopt")
    whole = flex.load_whole(source)
    built = paddle.load(str(native(Strategy("moe"))[0] / "0_0.distcp"))
    assert len(weights) == len(whole) // 5
    for key, weight in weights.items():
        key = key.removeprefix("_layers.")
        assert weight.name == built[key].name
        np.testing.assert_equal(weight.numpy(), whole[key])
        np.testing.assert_equal(slots[f"{weight.name}_moment1_0"], whole[f"{key}.moment1_0"])
