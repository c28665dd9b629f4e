"""Puts one bug at a time into the converter's plan, where every tensor keeps its values.

verify runs with the same bug, and must name it. test_second_opinion.py has the bugs in values.
"""

import dataclasses
import shutil
from itertools import accumulate

import pytest
from msgspec.structs import replace

import pp_adaptor
from pp_adaptor.api import conversion
from pp_adaptor.changes import precision, vocabulary
from pp_adaptor.conventions import cuts, sharding
from pp_adaptor.evidence import owners
from pp_adaptor.layouts.common import side_files
from pp_adaptor.layouts.common.source import Source
from pp_adaptor.model.model import Heads
from pp_adaptor.model.request import Request
from tests.support import SAMPLES

GPT = "gpt_pp4"
SHARDED = "gpt_bf16_pp2_sharding2"
TRAINER = "trainer/llama_single"
EXPORT = dict(dst_layout="huggingface")


def wrap(monkeypatch, owner, name, change_result):
    original = getattr(owner, name)
    monkeypatch.setattr(
        owner, name, lambda *args, **kwargs: change_result(original(*args, **kwargs))
    )


def ignore_option(name):
    """The plan is made from options that lack this one."""

    def plant(monkeypatch):
        alter_request_of_planner(monkeypatch, **{name: getattr(Request(), name)})

    return plant


def alter_request_of_planner(monkeypatch, **changes):
    """The manifest still records the request as the user has made it."""

    def alter(argument):
        if isinstance(argument, Request):
            return replace(argument, **changes)
        return argument

    def with_other_request(function):
        def call(*arguments):
            return function(*map(alter, arguments))

        return call

    for name in ("choose_layout", "choose_target_job", "plan_conversion"):
        monkeypatch.setattr(conversion, name, with_other_request(getattr(conversion, name)))
    lay_out_files = conversion.lay_out_target
    monkeypatch.setattr(
        conversion,
        "lay_out_target",
        lambda layout, context: lay_out_files(
            layout, dataclasses.replace(context, request=replace(context.request, **changes))
        ),
    )


def ignore_segment_method(monkeypatch):
    alter_request_of_planner(monkeypatch, segment_method=None)


def change_sharding_unasked(monkeypatch):
    alter_request_of_planner(monkeypatch, dst_sharding=1)


def claim_in_manifest(**claims):
    def plant(monkeypatch):
        wrap(monkeypatch, conversion, "make_manifest", lambda m: replace(m, **claims))

    return plant


def change_config(change):
    def plant(monkeypatch):
        def with_other_config(result):
            return result._replace(model=replace(result.model, config=change(result.model.config)))

        wrap(monkeypatch, conversion, "run_plan", with_other_config)

    return plant


def set_in_config(**settings):
    return change_config(lambda config: config | settings)


def drop_from_config(key):
    return change_config(lambda config: {k: value for k, value in config.items() if k != key})


def lose_key_heads(monkeypatch):
    def with_four_key_heads(result):
        config = result.model.config | {"num_key_value_heads": 4}
        return result._replace(model=replace(result.model, config=config, heads=Heads(4, 4)))

    wrap(monkeypatch, conversion, "run_plan", with_four_key_heads)


def leave_config_alone(owner, name):
    def plant(monkeypatch):
        original = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda model, *rest: replace(original(model, *rest), config=model.config)
        )

    return plant


def leave_degrees_in_config(monkeypatch):
    for correction in ("_set_tp", "_set_other_degrees", "_set_class_names"):
        monkeypatch.setattr(side_files, correction, lambda *_, **__: None)


def drop_from_target(name):
    def plant(monkeypatch):
        wrap(
            monkeypatch, conversion, "lay_out_target", lambda fs: [f for f in fs if f.path != name]
        )

    return plant


def see_no_side_files(monkeypatch):
    monkeypatch.setattr(Source, "list_side_files", lambda self: {})


def overlook_text_files(monkeypatch):
    wrap(
        monkeypatch,
        Source,
        "_walk_folder",
        lambda files: [f for f in files if "LICENSE" not in f[0]],
    )


def give_remainder_to_first_stages(monkeypatch):
    def uniform(entries, chunks):
        size, remainder = divmod(entries, chunks)
        return 0, *accumulate(size + (chunk < remainder) for chunk in range(chunks))

    monkeypatch.setattr(cuts, "cut_uniformly", uniform)


def cut_one_entry_late(monkeypatch):
    def shift(bounds):
        return bounds and (0, *(bound + 1 for bound in bounds[1:-1]), bounds[-1])

    wrap(monkeypatch, cuts, "cut_by_layer", shift)


def align_to_64_bytes(monkeypatch):
    monkeypatch.setattr(sharding, "ALIGNMENT_BYTES", 64)


def give_each_parameter_a_bucket(monkeypatch):
    wrap(monkeypatch, sharding, "_fill_buckets", lambda buckets: [[n] for b in buckets for n in b])


def list_parameters_backwards(monkeypatch):
    wrap(monkeypatch, sharding, "_list_optimized_indexes", lambda order: order[::-1])


def force_owners(rule):
    def with_rule(plan):
        return replace(plan, value=replace(plan.value, owners=rule))

    return lambda monkeypatch: wrap(monkeypatch, owners, "choose_target_plan", with_rule)


V2 = dict(dst_pp=1, dst_sharding=2, dst_sharding_kind="v2")
STAGE2 = dict(dst_pp=1, dst_sharding=3, dst_sharding_kind="stage2")
UNIFORM = dict(dst_pp=3, segment_method="uniform")
FLEX = dict(dst_layout="flex")

# Each bug has its source, the flags, and words that verify must say of it.
BUGS = {
    "pp ignored": (ignore_option("dst_pp"), GPT, dict(dst_pp=2), "--dst_pp 2 was asked for"),
    "pp ignored in flex": (ignore_option("dst_pp"), GPT, FLEX | dict(dst_pp=2), "--dst_pp 2"),
    "vp ignored": (ignore_option("dst_vp"), GPT, dict(dst_pp=2, dst_vp=2), "--dst_vp 2"),
    "mp ignored": (ignore_option("dst_mp"), TRAINER, dict(dst_mp=2), "--dst_mp 2"),
    "sharding ignored": (
        ignore_option("dst_sharding"),
        SHARDED,
        dict(dst_sharding=3),
        "--dst_sharding 3",
    ),
    "world size ignored": (
        ignore_option("dst_world_size"),
        "flex/mlp_tp2",
        dict(dst_world_size=4),
        "--dst_world_size 4",
    ),
    "layout ignored": (
        ignore_option("dst_layout"),
        TRAINER,
        dict(dst_layout="unified"),
        "--dst_layout unified",
    ),
    "library ignored": (
        ignore_option("dst_library"),
        TRAINER,
        dict(dst_library="paddleformers"),
        "--dst_library paddleformers",
    ),
    "sharding kind ignored": (ignore_option("dst_sharding_kind"), GPT, V2, "is sharded as v1"),
    "owners ignored": (
        force_owners("sorted"),
        GPT,
        dict(dst_sharding=2, owners="unsorted"),
        "the job looks for it on",
    ),
    "keys ignored": (
        ignore_option("dst_keys"),
        GPT,
        dict(dst_pp=1, dst_keys="model"),
        "--dst_keys model",
    ),
    "cast ignored": (ignore_option("dtype"), GPT, dict(dtype="bfloat16"), "--dtype bfloat16"),
    "resize ignored": (
        ignore_option("dst_vocab_size"),
        TRAINER,
        dict(dst_vocab_size=64),
        "float32[64, 16] against float32[32, 16]",
    ),
    "shard size ignored": (
        ignore_option("max_shard_size"),
        TRAINER,
        EXPORT | dict(max_shard_size="4kB"),
        "--max_shard_size 4kB",
    ),
    "boundaries ignored": (
        ignore_segment_method,
        GPT,
        dict(dst_pp=2, segment_method="0,2,7"),
        "--segment_method 0,2,7",
    ),
    "sharding changed unasked": (
        change_sharding_unasked,
        SHARDED,
        dict(dst_pp=1),
        "no other shard",
    ),
    "false cuts claimed": (
        claim_in_manifest(cuts=(0, 2, 7)),
        GPT,
        dict(dst_pp=2),
        "the manifest's cuts [0, 2, 7]",
    ),
    "false degree claimed": (
        claim_in_manifest(degrees={"pp": 4, "mp": 2}),
        GPT,
        dict(dst_sharding=1),
        "mp=1, but its manifest says 2",
    ),
    "stale vocab_size": (
        leave_config_alone(vocabulary, "resize_vocabulary"),
        TRAINER,
        dict(dst_vocab_size=64),
        "vocab_size=32, but its tensors show 64",
    ),
    "stale vocab_size that fits one rank": (
        leave_config_alone(vocabulary, "resize_vocabulary"),
        TRAINER,
        dict(dst_vocab_size=64, dst_mp=2),
        "vocab_size=32, but its tensors show 64",
    ),
    "stale dtype": (
        leave_config_alone(precision, "cast_weights"),
        "qwen3",
        dict(dtype="bfloat16", cast_all=True),
        "dtype=float32, but its weights were cast",
    ),
    "stale tensor degree": (
        leave_degrees_in_config,
        "trainer/llama_tp2",
        dict(dst_layout="unified"),
        "tensor_parallel_degree=2",
    ),
    "wrong eos": (set_in_config(eos_token_id=3), TRAINER, dict(dst_pp=2), "eos_token_id differs"),
    "wrong eos in an export": (set_in_config(eos_token_id=3), TRAINER, EXPORT, "eos_token_id"),
    "invented token id": (set_in_config(sep_token_id=3), TRAINER, EXPORT, "sep_token_id"),
    "pad id lost": (drop_from_config("pad_token_id"), TRAINER, EXPORT, "pad_token_id differs"),
    "setting lost in an import": (
        drop_from_config("attention_dropout"),
        "qwen3",
        FLEX,
        "attention_dropout differs",
    ),
    "wrong key heads": (
        lose_key_heads,
        TRAINER,
        EXPORT,
        "num_key_value_heads=4, but its tensors show 2",
    ),
    "wrong width": (
        set_in_config(intermediate_size=48),
        TRAINER,
        EXPORT,
        "intermediate_size=48, but its tensors show 24",
    ),
    "wrong depth": (
        set_in_config(num_hidden_layers=1),
        TRAINER,
        EXPORT,
        "num_hidden_layers=1, but its tensors show 2",
    ),
    "wrong expert count": (
        set_in_config(num_experts=64),
        "formers/qwen3_moe/tp2",
        EXPORT,
        "num_experts=64, but its tensors show",
    ),
    "wrong tie": (
        set_in_config(tie_word_embeddings=True),
        TRAINER,
        EXPORT,
        "tie_word_embeddings=True, but its tensors show False",
    ),
    "config dropped": (drop_from_target("config.json"), TRAINER, dict(dst_pp=2), "config.json"),
    "tokenizer dropped": (drop_from_target("tokenizer.json"), TRAINER, EXPORT, "tokenizer.json"),
    "random state dropped": (drop_from_target("rng_state.pth"), TRAINER, {}, "rng_state.pth"),
    "no side files seen": (see_no_side_files, TRAINER, dict(dst_pp=2), "generation_config.json"),
    "a loose file overlooked": (overlook_text_files, GPT, dict(dst_pp=2), "LICENSE"),
    "remainder to the first stages": (give_remainder_to_first_stages, GPT, UNIFORM, "uniform"),
    "remainder in flex": (give_remainder_to_first_stages, GPT, FLEX | UNIFORM, "uniform"),
    "remainder in a Trainer's fallback": (
        give_remainder_to_first_stages,
        TRAINER,
        dict(dst_pp=3),
        "the Trainer's model builds it on stage",
    ),
    "late cut by layer": (
        cut_one_entry_late,
        GPT,
        dict(dst_pp=2, transformer_layer_num=4),
        "Paddle does not cut at [0, 4, 7]",
    ),
    "late cut of virtual stages": (
        cut_one_entry_late,
        GPT,
        dict(dst_pp=2, dst_vp=2, transformer_layer_num=4),
        "Paddle does not cut at",
    ),
    "V2 alignment": (align_to_64_bytes, GPT, V2, "the state of"),
    "V2 buckets": (give_each_parameter_a_bucket, GPT, V2, "the state of"),
    "V1 order": (list_parameters_backwards, GPT, dict(dst_sharding=2), "the job looks for it on"),
    "V1 unsorted": (force_owners("unsorted"), GPT, dict(dst_sharding=2), "the job looks for it on"),
    "stage 2 order": (list_parameters_backwards, GPT, STAGE2, "the job looks for it on"),
}


@pytest.mark.parametrize("bug", BUGS)
def test_verify_catches(bug, tmp_path, monkeypatch):
    plant, sample, flags, words = BUGS[bug]
    source = shutil.copytree(SAMPLES / sample, tmp_path / "source")
    (source / "tokenizer.json").write_text("{}")
    (source / "LICENSE").write_text("All may use it.")
    pp_adaptor.adapt(source, tmp_path / "right", workers=1, **flags)
    assert pp_adaptor.verify(source, tmp_path / "right").differences == []

    plant(monkeypatch)
    pp_adaptor.adapt(source, tmp_path / "wrong", workers=1, **flags)
    assert words in "\n".join(pp_adaptor.verify(source, tmp_path / "wrong").differences)
