"""Every value that an error suggests works."""

import re

import pytest

from pp_adaptor import InputError, adapt, split
from tests import decoders
from tests.support import ROOT, SAMPLES
from tools.pangu_model import write_model

GPT = SAMPLES / "gpt_pp4"
MOE = ROOT / "tests/trainer_saves/qwen2_moe-ep2"
# The groups are a flag and its values, as in "--dst_pp 1, 2 or 4". The look-ahead keeps the list
# from running on into the next remedy.
OFFER = re.compile(r"--(dst_\w+) (\w+(?:(?:, | or )\w+\b(?! (?:set|--)))*)")


def assert_suggestions_work(source, flags, expected, folder):
    with pytest.raises(InputError) as refusal:
        adapt(source, folder / "out", dry_run=True, **flags)
    (problem,) = refusal.value.problems
    remedy = problem.partition("\n")[2]
    offers = {}
    for flag, values in OFFER.findall(remedy):
        offers[flag] = [v for v in re.split(", | or ", values) if v not in ("or", "and")]
    assert offers == {flag: list(map(str, values)) for flag, values in expected.items()}
    for flag, values in expected.items():
        for value in values:
            adapt(source, folder / "out", dry_run=True, **(flags | {flag: value}))


@pytest.mark.parametrize(
    ("source", "flags", "expected"),
    [
        (SAMPLES / "llama_mp2_pp2", dict(dst_mp=3), dict(dst_mp=[1, 2, 4])),
        (SAMPLES / "trainer/llama_tp2", dict(dst_mp=3), dict(dst_mp=[1, 2])),
        (SAMPLES / "qwen3", dict(dst_mp=2), dict(dst_layout=["fleet", "flex", "trainer"])),
        (GPT, dict(dst_pp=3), dict(dst_pp=[1, 2, 4])),
        (GPT, dict(dst_pp=4, dst_vp=2), dict(dst_pp=[2], dst_vp=[1])),
        (MOE, dict(dst_ep=3), dict(dst_ep=[1, 2, 4])),
        (MOE, dict(dst_ep=4, dst_layout="flex"), dict(dst_dp=[4])),
    ],
)
def test_a_degree_that_does_not_fit(source, flags, expected, tmp_path):
    assert_suggestions_work(source, flags, expected, tmp_path)


def test_the_key_and_value_heads_limit_the_choice_too(tmp_path):
    source = decoders.save_folder(tmp_path / "model", decoders.published(), decoders.config())
    flags = dict(dst_layout="flex", dst_library="paddleformers", dst_mp=8)
    assert_suggestions_work(source, flags, dict(dst_mp=[1, 2]), tmp_path)


def test_a_vocabulary_that_does_not_divide_gets_a_size(tmp_path):
    adapt(GPT, tmp_path / "odd", dst_vocab_size=51)
    expected = dict(dst_mp=[1], dst_vocab_size=[52])
    assert_suggestions_work(tmp_path / "odd", dict(dst_mp=4), expected, tmp_path)


@pytest.mark.parametrize("flag", ["attn_tp_size", "moe_tp_size", "embed_tp_size"])
def test_a_serving_size_that_does_not_fit_gets_one_error_with_all_that_do(flag, tmp_path):
    model = write_model(tmp_path)
    whole = dict(attn_tp_size=1, moe_tp_size=1, embed_tp_size=1)
    working = []
    refusals = []
    for size in range(1, 35):
        try:
            split(model, tmp_path.with_name("ranks"), dry_run=True, **whole | {flag: size})
            working.append(str(size))
        except InputError as refusal:
            refusals.append(refusal.problems)
    assert len(working) > 1
    assert refusals
    for (problem,) in refusals:
        assert re.findall(r"\d+", problem.partition(f"Choose --{flag} ")[2]) == working
