"""verify finds each kind of damage in a target, and reports what a conversion had to change."""

import os
import pickle
import shutil

import pytest

import pp_adaptor
from pp_adaptor import InputError
from tests.editing import arrays, edit_saved, flip_bit, rank
from tests.rig.job import Job
from tests.rig.native import native
from tests.support import SAMPLES, run

GPT = SAMPLES / "gpt_pp4"
SHARDED = SAMPLES / "gpt_bf16_pp2_sharding2"
WEIGHTS = "model.pdparams"
OPTIMIZER = "model_state.pdopt"


def convert(source, path, **flags):
    pp_adaptor.adapt(source, path, **flags)
    return path


def stored_arrays(path):
    for value in arrays(path).values():
        inner = value.values() if isinstance(value, dict) else [value]
        yield from (array for array in inner if hasattr(array, "tobytes"))


@pytest.mark.parametrize(
    "flags",
    [
        dict(dst_pp=1, dst_sharding=2),
        dict(dst_vp=2, dst_sharding=1),
        dict(dst_pp=2, dst_mp=2, dst_sharding=1),
        dict(dst_pp=1, dst_sharding=3, dst_sharding_kind="v2"),
    ],
)
@pytest.mark.slow
def test_a_flipped_bit_in_any_copy_of_any_tensor_is_found(flags, tmp_path):
    target = convert(SHARDED, tmp_path / "t", **flags)
    assert pp_adaptor.verify(SHARDED, target).ok
    for path in sorted(target.glob("*/model*"))[-2:]:
        sound = path.read_bytes()
        tried = [array for array in stored_arrays(path) if array.any()]
        for array in tried[:: max(len(tried) // 12, 1)]:
            flip_bit(path, array)
            assert not pp_adaptor.verify(SHARDED, target).ok, (path, array.shape)
            path.write_bytes(sound)


def test_a_flipped_bit_is_exit_1_and_names_the_tensor(tmp_path):
    target = convert(GPT, tmp_path / "t", dst_pp=2)
    assert run("verify", GPT, target).returncode == 0
    path = rank(target, pp=1) / OPTIMIZER
    flip_bit(path, arrays(path)["linear_6.w_0_moment2_0"])
    done = run("verify", GPT, target)
    assert done.returncode == 1
    assert "4.linear1.weight: moment2_0 differs" in done.stdout


@pytest.mark.parametrize(
    "other", ["llama_mp2_pp2", "gpt_bf16_pp2_sharding2", "flex/mlp_tp2", "trainer/llama_tp2"]
)
def test_another_model_is_exit_1(other):
    assert run("verify", GPT, SAMPLES / other).returncode == 1


def test_native_saves_of_one_run_are_the_same():
    assert pp_adaptor.verify(native(Job(pp=4))[0], native(Job(vp=2))[0]).differences == []


def test_names_that_the_job_will_not_generate_are_a_difference(tmp_path):
    one_stage = convert(SAMPLES / "llama_mp2_pp2", tmp_path / "one", dst_pp=1)
    target = convert(one_stage, tmp_path / "t", dst_pp=2, names="keep")
    os.remove(target / "pp-adapt.json")
    verdict = pp_adaptor.verify(SAMPLES / "llama_mp2_pp2", target)
    assert "so the job will look for its state under another" in verdict.differences[0]


def test_state_on_the_wrong_sharding_rank_is_a_difference(tmp_path):
    target = convert(SHARDED, tmp_path / "t", dst_pp=1)
    first, second = (rank(target, sharding=n) / OPTIMIZER for n in (0, 1))
    first.rename(tmp_path / "aside")
    second.rename(first)
    (tmp_path / "aside").rename(second)
    assert "the job looks for it on" in pp_adaptor.verify(SHARDED, target).differences[0]


def test_a_lost_slot_scheduler_step_or_optimizer_is_a_difference(tmp_path):
    def differences(change):
        target = convert(GPT, tmp_path / "t", dst_pp=1, overwrite=True)
        change(rank(target) / OPTIMIZER)
        text = " ".join(pp_adaptor.verify(GPT, target).differences)
        shutil.rmtree(target)
        return text

    def drop_last(path):
        with edit_saved(path) as state:
            for key in [key for key in state if key.startswith("layer_norm_8.b_0")]:
                del state[key]

    def step_on(path):
        with edit_saved(path) as state:
            state["LR_Scheduler"]["last_epoch"] += 1

    assert "5.norm.bias: the target lacks its moment1_0" in differences(drop_last)
    assert "LR_Scheduler differs" in differences(step_on)
    assert "has no optimizer state" in differences(os.remove)
    assert "step differs" in differences(lambda path: os.remove(path.with_name("meta_state.pdopt")))


def test_what_a_conversion_had_to_add_or_drop_is_reported(tmp_path):
    dropped = pp_adaptor.verify(GPT, convert(GPT, tmp_path / "a", dst_pp=1))
    added = pp_adaptor.verify(GPT, convert(GPT, tmp_path / "b", dst_sharding=2))
    assert dropped.ok
    assert (
        "unused copy of _layers.shared_layers.embed.position_embeddings.weight" in dropped.notes[0]
    )
    assert added.ok
    assert pp_adaptor.verify(tmp_path / "a", GPT).ok
    assert pp_adaptor.verify(tmp_path / "b", GPT).ok
    assert "zero slots were added" in added.notes[0]


def test_paddle_opens_only_what_the_allow_list_has_passed(tmp_path):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "witness"),)

    target = convert(GPT, tmp_path / "t", dst_pp=2)
    assert "opened 6 files" in pp_adaptor.verify(GPT, target, paddle=True).notes[-1]
    (target / "extra.pdparams").write_bytes(pickle.dumps(Hostile()))
    with pytest.raises(InputError, match="allow-list"):
        pp_adaptor.verify(GPT, target, paddle=True)
    assert not (tmp_path / "witness").exists()


def test_one_checkpoint_alone(tmp_path):
    assert run("verify", GPT).returncode == 0
    target = convert(SAMPLES / "llama_mp2_pp2", tmp_path / "t", dst_pp=4)
    shutil.rmtree(rank(target, mp=1, pp=3))
    done = run("verify", target)
    assert done.returncode == 1
    assert "pp_03" in done.stdout
    assert run("verify", tmp_path / "nonesuch").returncode == 2
