"""The Trainer's per-rank and unified layouts, judged by PaddleNLP's own saves and by the rig."""

import dataclasses
import json
import shutil

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file, save_file

from pp_adaptor import InputError, adapt, peek, verify
from pp_adaptor.formats.manifest import MANIFEST
from tests.layouts.trainer_files import (
    NAMES,
    assert_same_arrays,
    contents,
    convert,
    edit_json,
    flip_a_bit,
    indexed_tensors,
    outline,
    read_json,
    saved_tensors,
)
from tests.rig.job import Job
from tests.rig.native import assert_resumes, native
from tests.support import ROOT, SAMPLES

TRAINER = SAMPLES / "trainer"
# Saved by tests/peers/trainer_job.py, with the options that their names list.
SAVES = ROOT / "tests" / "trainer_saves"

PER_RANK = {"dst_layout": "trainer", "dst_mp": 1, "dst_pp": 1, "dst_sharding": 1, "dst_ep": 1}
LLAMAS = {
    "llama_tp2": PER_RANK | {"dst_mp": 2},
    "llama_pp2": PER_RANK | {"dst_pp": 2},
    "llama_sharded_model": PER_RANK | {"dst_sharding": 2, "save_sharded_model": True},
    "llama_unified": {"dst_layout": "unified"},
}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def assert_like(target, saved, atol=1e-4):
    """Jobs of other layouts took the same steps, so their values agree but for rounding."""
    assert outline(target) == outline(saved)
    arrays = contents(target)
    for key, expected in contents(saved).items():
        if expected.dtype == np.float32:
            np.testing.assert_allclose(arrays[key], expected, atol=atol, err_msg=str(key))


@pytest.mark.parametrize("target", LLAMAS)
@pytest.mark.parametrize("source", LLAMAS)
def test_each_sample_becomes_each_other(source, target, tmp_path, out):
    convert(TRAINER / source, out, **LLAMAS[target])
    assert outline(out) == outline(TRAINER / target)
    convert(out, tmp_path / "back", **LLAMAS[source])
    assert_same_arrays(contents(tmp_path / "back"), contents(TRAINER / source))


@pytest.mark.parametrize(
    ("source", "target", "flags"),
    [
        ("llama-tied-tp2", "llama-tied-pp2-sharding2", {"dst_pp": 2, "dst_sharding": 2}),
        ("llama-tied-pp2-sharding2", "llama-tied-tp2", {"dst_mp": 2}),
        ("llama-lora-tp2", "llama-lora-pp2", {"dst_pp": 2}),
        ("llama-lora-pp2", "llama-lora-tp2", {"dst_mp": 2}),
        ("gpt-tp2", "gpt-pp2", {"dst_pp": 2}),
        ("gpt-pp2", "gpt-tp2", {"dst_mp": 2}),
        ("qwen2_moe-tp2", "qwen2_moe-ep2", {"dst_ep": 2}),
        ("qwen2_moe-ep2", "qwen2_moe-tp2", {"dst_mp": 2}),
        ("qwen2_moe-bf16-ep2-sharding2-sharded_model", "qwen2_moe-bf16", {}),
    ],
)
def test_a_target_is_what_its_own_job_saves(source, target, flags, out):
    convert(SAVES / source, out, **PER_RANK | flags)
    atol = 3e-2 if "bf16" in source else 1e-3
    assert_like(out, SAVES / target, atol=atol)


@pytest.mark.parametrize(
    ("target", "files"),
    [
        ("llama_tp2", "model_state.tp01.*"),
        ("llama_pp2", "optimizer.pp01.*"),
        ("llama_sharded_model", "optimizer.shard01.*"),
        ("llama_unified", "optimizer-*"),
    ],
)
def test_verify_finds_one_flipped_bit(target, files, out):
    convert(TRAINER / "llama_tp2", out, **LLAMAS[target])
    flip_a_bit(out, files)
    assert not verify(TRAINER / "llama_tp2", out).ok


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "dtype", "layout"),
    [
        ("llama", "float32", "trainer"),
        ("llama", "bfloat16", "unified"),
        ("tied", "float32", "unified"),
    ],
)
def test_a_fleet_job_resumes_after_a_visit_to_the_trainer(model, dtype, layout, tmp_path, out):
    job = Job(model, layers=2, pp=2, dtype=dtype)
    saved, _ = native(job)
    convert(saved, tmp_path / "visit", dst_layout=layout)
    convert(tmp_path / "visit", out, dst_layout="fleet", dst_pp=2, dst_sharding=2)
    resumed = dataclasses.replace(job, sharding=2)
    rtol = 5e-6 if dtype == "float32" else 1e-3
    assert_resumes(job, resumed, out, rtol=rtol)


@pytest.mark.parametrize("flags", [{"dst_layout": "trainer"}, {"dst_layout": "unified"}])
def test_a_tie_outlives_a_source_without_a_config(flags, tmp_path, out):
    convert(native(Job("tied", layers=2, pp=2))[0], tmp_path / "visit", **flags)
    convert(tmp_path / "visit", out, **PER_RANK)
    _, names = saved_tensors(out / "model_state.pdparams")
    assert names["lm_head.weight"] == names["llama.embed_tokens.weight"]


class TestSideFiles:
    def test_the_config_records_the_new_layout(self, out):
        convert(TRAINER / "llama_tp2", out, **LLAMAS["llama_pp2"])
        assert read_json(out / "config.json") == read_json(TRAINER / "llama_pp2" / "config.json")

    def test_model_meta_is_the_trainers(self, out):
        convert(TRAINER / "llama_tp2", out, **LLAMAS["llama_sharded_model"])
        expected = read_json(TRAINER / "llama_sharded_model" / "model_meta.json")
        assert read_json(out / "model_meta.json") == expected

    def test_model_meta_tells_what_tp_splits_even_when_tp_stays(self, out):
        convert(TRAINER / "llama_tp2", out, dst_sharding=2, save_sharded_model=True)
        meta = read_json(out / "model_meta.json")["sharding_metas"]["tp01_pp00"]["param_meta"]
        assert (meta["lm_head.weight"][2], meta["llama.norm.weight"][2]) == (True, False)

    @pytest.mark.parametrize(("layout", "is_kept"), [(None, True), ("trainer", False)])
    def test_a_sharded_model_stays_one_unless_a_layout_is_named(self, layout, is_kept, out):
        report = convert(TRAINER / "llama_sharded_model", out, dst_sharding=3, dst_layout=layout)
        assert (out / "model_meta.json").exists() == is_kept
        assert f"Set load_sharded_model={is_kept}." in report.advice

    def test_others_are_copied_and_each_rank_signals(self, sample, out):
        source = sample("trainer/llama_tp2")
        (source / "tokenizer.model").write_bytes(b"pieces")
        convert(source, out, dst_sharding=2)
        for name in ("tokenizer.model", "training_args.bin", "trainer_state.json"):
            assert (out / name).read_bytes() == (source / name).read_bytes()
        schedulers = [paddle.load(str(folder / "scheduler.pdparams")) for folder in (source, out)]
        assert schedulers[0] == schedulers[1]
        assert sorted(path.name[-1] for path in out.glob("saved_signal_*")) == list("0123")

    @pytest.mark.parametrize(
        ("flags", "is_kept"),
        [({}, True), ({"reset_rng": True}, False), ({"dst_mp": 1, "dst_pp": 2}, False)],
    )
    def test_only_the_same_job_gets_the_random_state(self, flags, is_kept, out):
        report = convert(TRAINER / "llama_tp2", out, **flags)
        assert (out / "rng_state_2.pth").exists() == is_kept
        assert ("Random state is copied." in report.advice) == is_kept


class TestRefusals:
    @pytest.mark.parametrize(
        ("name", "files", "cause"),
        [
            ("llama_tp2", "optimizer.tp01.*", "optimizer.tp01.pdopt: the file is missing"),
            ("llama_tp2", "*.tp01.*", "model_state.tp01.pdparams: the file is missing"),
            ("llama_pp2", "*.pp00.*", "model_state.pp00.pdparams: the file is missing"),
            ("llama_sharded_model", "*.shard01.*", "shard01.pdparams: the file is missing"),
            ("llama_unified", "optimizer-00002*", "optimizer-00002-of-00002.* is missing"),
            ("llama_unified", "optimizer.*.json", "index.json: the file is missing"),
        ],
    )
    def test_a_missing_file(self, name, files, cause, sample, out):
        source = sample(f"trainer/{name}")
        for path in source.glob(files):
            path.unlink()
        with pytest.raises(InputError, match=cause):
            adapt(source, out, **PER_RANK)
        assert not out.exists()

    @pytest.mark.parametrize(
        ("source", "flags", "lost", "cause"),
        [
            ("llama-tied-tp2", {"dst_pp": 4}, "*.pp0[23].*", "pp02 seem to be missing"),
            ("qwen2_moe-ep2", {"dst_ep": 4}, "*.moe03.*", "expert rank 3 seem to be missing"),
            ("qwen2_moe-ep2", {"dst_ep": 2}, "*.moe01.*", "expert rank 1 seem to be missing"),
            ("llama-lora-pp2", {"dst_pp": 2}, "lora_config.json", "the file is missing"),
        ],
    )
    def test_a_loss_that_file_names_cannot_show(self, source, flags, lost, cause, out):
        adapt(SAVES / source, out, **PER_RANK | flags)
        for path in [*out.glob(lost), out / MANIFEST]:
            path.unlink()
        with pytest.raises(InputError, match=cause):
            peek(out)

    def test_files_of_two_saves(self, sample):
        source = sample("trainer/llama_tp2")
        shutil.copy(TRAINER / "llama_pp2" / "model_state.pp00.pdparams", source)
        with pytest.raises(InputError, match="are of different layouts"):
            peek(source)

    def test_a_scheduler_of_another_step(self, sample):
        path = str(sample("trainer/llama_tp2") / "scheduler.pdparams")
        paddle.save(paddle.load(path) | {"last_epoch": 99}, path)
        with pytest.raises(InputError, match="differs from the optimizer's LR_Scheduler"):
            peek(path.removesuffix("scheduler.pdparams"))

    def test_a_quantised_optimizer(self, sample, out):
        source = sample("trainer/llama_unified")
        edit_json(source / "optimizer.safetensors.index.json", ckpt_quant_stage="O1")
        with pytest.raises(InputError, match=r"quantised \(ckpt_quant_stage O1\)"):
            adapt(source, out, **PER_RANK)

    def test_an_unmerged_unified_optimizer(self, sample):
        source = sample("trainer/llama_unified")
        (source / "optimizer.tp00.safetensors").touch()
        with pytest.raises(InputError, match="ignore_merge_optimizer"):
            peek(source)

    def test_a_unified_optimizer_without_one_slot(self, sample):
        source = sample("trainer/llama_unified")
        index = source / "optimizer.safetensors.index.json"
        listed = read_json(index)["weight_map"]
        del listed["lm_head.weight/moment2_0"]
        edit_json(index, weight_map=listed)
        with pytest.raises(InputError, match=r"lm_head\.weight lacks moment2_0"):
            peek(source)

    def test_degrees_for_the_unified_layout(self, out):
        with pytest.raises(InputError, match="holds whole tensors"):
            adapt(TRAINER / "llama_pp2", out, dst_layout="unified", dst_mp=2)


class TestUnified:
    @pytest.fixture
    def mixed(self, tmp_path):
        """Returns a save in bfloat16 with master weights, but for its float32 routers."""
        convert(SAVES / "qwen2_moe-bf16", tmp_path / "mixed", dst_layout="unified")
        return tmp_path / "mixed"

    def test_one_file_an_index_so_that_a_lone_process_loads_it_all(self, mixed):
        assert len(list(mixed.glob("*-00001-of-00001.safetensors"))) == 3
        assert read_json(mixed / "optimizer.safetensors.index.json")["master_weights"] is True
        assert indexed_tensors(mixed)["lm_head.weight"].dtype == np.uint16

    def test_a_tied_tensor_has_its_state_under_both_keys(self, out):
        convert(SAVES / "llama-tied-pp2-sharding2", out, dst_layout="unified")
        slots = indexed_tensors(out, "optimizer")
        head = slots["lm_head.weight/moment1_0"]
        table = slots["llama.embed_tokens.weight/moment1_0"]
        assert head.any()
        assert np.array_equal(head, table)

    def test_a_config_cannot_tie_two_tensors_that_differ(self, tmp_path, out):
        convert(SAVES / "llama-tied-tp2", tmp_path / "tied", dst_layout="unified")
        (path,) = (tmp_path / "tied").glob("model-*")
        weights = load_file(path)
        save_file(weights | {"lm_head.weight": -weights["lm_head.weight"]}, path, {"format": "np"})
        with pytest.raises(InputError, match=r"embed_tokens\.weight"):
            adapt(tmp_path / "tied", out, **PER_RANK)

    def test_lost_master_weights_are_refused(self, mixed):
        for path in mixed.glob("master_weights*"):
            path.unlink()
        with pytest.raises(InputError, match=r"master_weights\S*json: the file is missing"):
            peek(mixed)

    def test_skip_save_model_weight_makes_the_weights_from_the_masters(self, mixed, out):
        (masters,) = mixed.glob("master_weights-*")
        (weights,) = mixed.glob("model-*")
        save_file(load_file(masters), weights, {"format": "np"})
        for path in mixed.glob("master_weights*"):
            path.unlink()
        edit_json(mixed / "config.json", dtype="bfloat16")
        adapt(mixed, out, **PER_RANK)
        assert_same_arrays(contents(out), contents(SAVES / "qwen2_moe-bf16"))


class TestLora:
    def test_every_sharding_rank_gets_all_the_state(self, out):
        report = convert(SAVES / "llama-lora-pp2", out, dst_pp=1, dst_sharding=2)
        first, _ = saved_tensors(out / "optimizer.shard00.pdopt")
        second, _ = saved_tensors(out / "optimizer.shard01.pdopt")
        assert_same_arrays(first, second)
        assert any("depends on its base model" in line for line in report.notices)

    def test_merged_weights_alone_need_to_be_told_their_tp(self, tmp_path, out):
        alone = tmp_path / "alone"
        source = SAVES / "llama-lora-tp2"
        convert(source, alone, weights_only=True)
        (alone / MANIFEST).unlink()
        guessed = adapt(alone, out, dry_run=True).assumptions
        assert any("saved at tp=1" in line and "--src_mp" in line for line in guessed)
        adapt(alone, out, src_mp=2, dst_mp=1)
        adapt(source, tmp_path / "direct", dst_mp=1, weights_only=True)
        assert_same_arrays(contents(out), contents(tmp_path / "direct"))

    def test_unified_and_back_at_another_tp(self, tmp_path, out):
        convert(SAVES / "llama-lora-tp2", tmp_path / "unified", dst_layout="unified")
        assert read_json(tmp_path / "unified" / "lora_config.json")["tensor_parallel_degree"] == 2
        convert(tmp_path / "unified", out, **PER_RANK | {"dst_pp": 2})
        assert_like(out, SAVES / "llama-lora-pp2", atol=1e-3)


class TestExperts:
    """Twelve experts: as text, 10 and 11 would come before 2."""

    KEY = "qwen2_moe.layers.0.mlp.experts.{}.down_proj.weight"

    @pytest.fixture
    def whole(self, tmp_path):
        """Returns one process's save. Expert n's weight is all n, and its moment all -n."""
        shapes = {"qwen2_moe.embed_tokens.weight": ("embedding_0.w_0", 0)}
        shapes |= {self.KEY.format(n): (f"linear_{n}.w_0", n) for n in range(12)}
        shapes["qwen2_moe.layers.0.mlp.shared_expert.down_proj.weight"] = ("linear_12.w_0", 50)
        weights = {key: np.full((4, 4), n, "float32") for key, (_, n) in shapes.items()}
        slots = {f"{name}_moment1_0": -weights[key] for key, (name, _) in shapes.items()}
        folder = tmp_path / "whole"
        names = {key: name for key, (name, _) in shapes.items()}
        paddle.save(weights | {NAMES: names}, str(folder / "model_state.pdparams"))
        paddle.save(slots, str(folder / "optimizer.pdopt"))
        (folder / "config.json").write_text(json.dumps({"model_type": "qwen2_moe"}))
        return folder

    @pytest.mark.parametrize(
        ("numbering", "numbers"), [("global", [8, 9, 10, 11]), ("local", [0, 1, 2, 3])]
    )
    def test_a_rank_gets_its_run_of_experts(self, numbering, numbers, whole, out):
        convert(whole, out, dst_ep=3, dst_experts=numbering)
        weights, names = saved_tensors(out / "model_state.moe02.pdparams")
        keys = [self.KEY.format(n) for n in numbers]
        assert [key for key in weights if ".experts." in key] == keys
        assert [weights[key][0, 0] for key in keys] == [8, 9, 10, 11]
        assert list(names.values())[1:] == [f"linear_{n}.w_0" for n in range(5)]
        slots, _ = saved_tensors(out / "optimizer.moe02.pdopt")
        expected = {f"linear_{n}.w_0_moment1_0": -8 - n for n in range(4)}
        assert {key: slot[0, 0] for key, slot in slots.items()} == expected

    def test_replicated_experts_are_on_every_rank_with_their_state_on_the_first(self, whole, out):
        convert(whole, out, dst_ep=2, dst_experts="replicated")
        weights, _ = saved_tensors(out / "model_state.moe01.pdparams")
        assert_same_arrays(weights, saved_tensors(whole / "model_state.pdparams")[0])
        assert saved_tensors(out / "optimizer.moe01.pdopt")[0] == {}

    @pytest.mark.parametrize("numbering", ["global", "local", "replicated"])
    def test_the_files_alone_tell_the_numbering(self, numbering, whole, tmp_path, out):
        adapt(whole, tmp_path / "three", dst_ep=3, dst_experts=numbering)
        (tmp_path / "three" / MANIFEST).unlink()
        convert(tmp_path / "three", tmp_path / "two", dst_ep=2)
        convert(tmp_path / "two", out, dst_ep=1)
        assert outline(out) == outline(whole)
        assert_same_arrays(contents(out), contents(whole))

    def test_without_an_optimizer_equal_numbers_need_a_flag(self, whole, tmp_path, out):
        spread = tmp_path / "spread"
        adapt(whole, spread, dst_ep=2, dst_experts="local", weights_only=True)
        (spread / MANIFEST).unlink()
        with pytest.raises(InputError, match="--src_experts local or replicated"):
            adapt(spread, out, dst_ep=1)
        adapt(spread, out, dst_ep=1, src_experts="local")
        assert saved_tensors(out / "model_state.pdparams")[0][self.KEY.format(11)][0, 0] == 11

    def test_ep_must_divide_the_experts(self, whole, out):
        with pytest.raises(InputError, match="ep=5 does not divide the 12 experts"):
            adapt(whole, out, dst_ep=5)

    def test_verify_finds_dense_weights_that_differ_between_ranks(self, whole, out):
        adapt(whole, out, dst_ep=2)
        (out / MANIFEST).unlink()
        assert verify(out).ok
        path = str(out / "model_state.moe01.pdparams")
        saved = paddle.load(path, return_numpy=True, keep_name_table=True)
        saved["qwen2_moe.embed_tokens.weight"].fill(7)
        paddle.save(saved, path)
        assert "embed_tokens.weight on moe01" in verify(out).differences[0]
