"""verify replays the steps in a target's manifest, and works them out for an older manifest."""

import json
import shutil
import typing

import msgspec
import pytest

import pp_adaptor
from pp_adaptor.formats.manifest import MANIFEST, Manifest, read_manifest
from pp_adaptor.formats.manifest_changes import Changes
from pp_adaptor.model import steps
from pp_adaptor.model.rule import Rule
from pp_adaptor.verification.replay import REPLAY_FUNCTIONS
from tests.support import ROOT, SAMPLES

TRAINER = SAMPLES / "trainer/llama_single"
QWEN = SAMPLES / "qwen3"
PEFT = SAMPLES / "lora/peft"


def edit_manifest(target, edit):
    record = json.loads((target / MANIFEST).read_text())
    edit(record)
    (target / MANIFEST).write_text(json.dumps(record))


def list_differences(source, target, **flags):
    return "\n".join(pp_adaptor.verify(source, target, **flags).differences)


def test_every_kind_of_step_is_replayed():
    assert set(REPLAY_FUNCTIONS) == set(typing.get_args(steps.Step))


def test_a_summary_gives_the_steps_in_the_order_of_a_conversion():
    rules = [Rule(drop="lm_head")]
    changes = Changes(
        weights_only=True,
        dtype="bfloat16",
        cast_all=True,
        vocab_size=64,
        replicas="mean",
        rules=rules,
        shared_copy="last",
        from_ema=True,
        merge_lora="adapter",
        lora_alpha=8.0,
        untied_head=True,
    )
    manifest = Manifest(source={}, layout="fleet", degrees={"pp": 2}, changes=changes)
    assert manifest.list_steps() == [
        steps.ChooseCopies("mean", "last"),
        steps.TakeEma(),
        steps.MergeLora("adapter", 8.0),
        steps.UntieHead(),
        steps.ApplyRules(rules),
        steps.ResizeVocabulary(64),
        steps.Cast("bfloat16", cast_all=True),
        steps.PlaceOnStages(2),
        steps.DropOptimizer(),
    ]


def test_a_summary_gives_the_steps_of_an_example_and_of_peft():
    changes = Changes(like=True, lora_alpha=8.0)
    imported = Manifest(source={"layout": "peft"}, layout="trainer", degrees={}, changes=changes)
    assert imported.list_steps() == [steps.FromPeft("", 8.0), steps.FillExample()]
    exported = Manifest(source={"layout": "trainer"}, layout="peft", degrees={}, changes=changes)
    assert exported.list_steps() == [steps.ToPeft(8.0)]


@pytest.mark.parametrize(
    ("source", "flags"),
    [
        (TRAINER, dict(dst_mp=2, dst_vocab_size=64, dtype="bfloat16", weights_only=True)),
        (QWEN, dict(merge_lora=PEFT, dtype="float16", cast_all=True)),
    ],
)
def test_a_manifest_without_steps_is_verified_alike(source, flags, tmp_path):
    target = tmp_path / "target"
    pp_adaptor.adapt(source, target, workers=1, **flags)
    with_steps = pp_adaptor.verify(source, target, merge_lora=flags.get("merge_lora"))
    assert with_steps.ok

    edit_manifest(target, lambda record: record.pop("steps"))
    assert pp_adaptor.verify(source, target, merge_lora=flags.get("merge_lora")) == with_steps


def test_the_summary_is_not_read_where_there_are_steps(tmp_path):
    target = tmp_path / "target"
    pp_adaptor.adapt(TRAINER, target, workers=1, dtype="bfloat16")
    assert read_manifest(target / MANIFEST).changes.dtype == "bfloat16"
    edit_manifest(target, lambda record: record.update(changes={"vocab_size": 8}))
    assert list_differences(TRAINER, target) == ""


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (steps.Cast("float16"), "float16[16, 16] against float32[16, 16]"),
        (steps.ResizeVocabulary(64), "float32[64, 16] against float32[32, 16]"),
        (steps.ApplyRules([Rule(drop="lm_head")]), "lacks lm_head.weight"),
        (steps.SplitTensorParallel(2), "mp=1, but its manifest says 2"),
        (steps.PlaceOnStages(2), "pp=1, but its manifest says 2"),
        (steps.SpellKeys("pipeline"), "has the plain model's keys"),
        (steps.KeepTransformersFormat(), "has the keys of a Paddle library"),
        (steps.ToPeft(), "is not PEFT's adapter"),
        (steps.CutForServing({"attn": 2}), "is not cut for serving"),
        (steps.KeepOwnStage(), "made for one stage"),
    ],
)
def test_a_step_that_was_not_carried_out_is_reported(step, words, tmp_path):
    target = tmp_path / "target"
    pp_adaptor.adapt(TRAINER, target, workers=1)
    edit_manifest(target, lambda record: record["steps"].append(msgspec.to_builtins(step)))
    assert words in list_differences(TRAINER, target)


@pytest.mark.parametrize(
    ("option", "words"),
    [
        (dict(replicas="mean"), "--replicas mean was asked for"),
        (dict(dtype="float16"), "--dtype float16 was asked for"),
        (dict(cast_all=True), "--cast_all was asked for"),
        (dict(from_ema=True), "--from_ema was asked for"),
        (dict(like=True), "--like was asked for"),
    ],
)
def test_an_option_that_the_steps_ignore_is_reported(option, words, tmp_path):
    target = tmp_path / "target"
    pp_adaptor.adapt(TRAINER, target, workers=1, dtype="bfloat16")
    edit_manifest(target, lambda record: record["request"].update(option))
    assert words in list_differences(TRAINER, target)


def test_a_vocabulary_that_has_the_requested_size_needs_no_step(tmp_path):
    target = tmp_path / "target"
    pp_adaptor.adapt(TRAINER, target, workers=1, dst_vocab_size=32)
    assert steps.find_step(read_manifest(target / MANIFEST).steps, steps.ResizeVocabulary) is None
    assert list_differences(TRAINER, target) == ""


def test_a_plain_copy_is_not_held_to_the_steps_that_made_its_source(tmp_path):
    rules = tmp_path / "rules.yaml"
    rules.write_text("rules: [{transpose: o_proj.weight}]")
    pp_adaptor.adapt(TRAINER, tmp_path / "target", workers=1, rules=rules)
    shutil.copytree(tmp_path / "target", tmp_path / "copy")
    assert list_differences(tmp_path / "target", tmp_path / "copy") == ""


def test_the_reference_lists_every_kind_of_step():
    page = (ROOT / "docs/reference/manifest.md").read_text()
    kinds = typing.get_args(steps.Step)
    assert [kind.__name__ for kind in kinds if f"`{kind.__name__}`" not in page] == []
