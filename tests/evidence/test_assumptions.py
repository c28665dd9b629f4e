"""Each guess is printed, can be overridden, is refused when contradicted, and is remembered."""

import shutil
from dataclasses import replace

import pytest

import pp_adaptor
from pp_adaptor import InputError
from tests.editing import arrays, edit_saved, rank
from tests.rig.job import Job
from tests.rig.native import assert_like_native, assert_resumes, native
from tests.rig.training import assert_exact, convert
from tests.support import SAMPLES, names_in, run

MIXED = SAMPLES / "gpt_bf16_pp2_sharding2"


def test_what_cannot_change_the_target_is_not_said(tmp_path):
    report = pp_adaptor.adapt(SAMPLES / "gpt_pp4", tmp_path / "t", dst_pp=2, strict=True)
    assert report.assumptions == []


def test_a_doubt_is_a_sentence_and_a_remedy_which_strict_makes_an_error(tmp_path):
    flags = ["--src_path", MIXED, "--dst_path", tmp_path / "t", "--dst_pp", 4]
    refused = run("adapt", *flags, "--strict")
    assert (refused.returncode, list(tmp_path.iterdir())) == (2, [])
    doubt = 'the job cuts its pipeline by layer, with seg_method="layer:..."\n  If so, pass'
    assert f"error: --strict does not assume that {doubt}" in refused.stderr
    assert f"assumed: {doubt}" in run("adapt", *flags).stderr
    assert f"assumed: {doubt}" in run("verify", MIXED, tmp_path / "t").stdout
    assert run("adapt", *flags, "--strict", "--segment_method", "layer").returncode == 0


def test_batch_and_watch_are_strict_too(sample, tmp_path):
    source = sample(MIXED.name)
    watched = run("watch", tmp_path, "--once", "--settle", 0, "--dst_pp", 4, "--strict")
    jobs = tmp_path / "jobs.yaml"
    jobs.write_text(f"jobs: [{{src_path: {source}, dst_pp: 4}}]")
    for done in (watched, run("batch", jobs, "--strict")):
        assert done.returncode == 1
        assert "--strict does not assume" in done.stderr
    assert names_in(tmp_path) == [MIXED.name, "jobs.yaml"]


def test_a_guessed_count_of_blocks_is_not_stated_as_a_fact(tmp_path):
    with pytest.raises(InputError, match=r"(?s)entries 1-4 look like the blocks.*--blocks"):
        pp_adaptor.adapt(SAMPLES / "gpt_pp4", tmp_path / "t", dst_pp=3)


def test_the_manifest_remembers_the_method(tmp_path):
    pp_adaptor.adapt(SAMPLES / "gpt_pp4", tmp_path / "t", dst_pp=2)
    assert pp_adaptor.adapt(tmp_path / "t", tmp_path / "u", dst_pp=4, strict=True).cuts[1] == 2


def test_owners_win_over_a_like_that_has_only_weights(tmp_path):
    pp_adaptor.adapt(MIXED, tmp_path / "like", weights_only=True)
    pp_adaptor.adapt(MIXED, tmp_path / "t", like=tmp_path / "like", owners="all")
    first, second = (arrays(rank(tmp_path / "t", sharding=n) / "model_state.pdopt") for n in (0, 1))
    assert first.keys() == second.keys()


@pytest.mark.parametrize(("flag", "stage"), [(None, 0), ("last", 3)])
def test_a_flag_chooses_between_copies_that_nothing_tells_apart(flag, stage, gpt, tmp_path):
    key = "_layers.shared_layers.embed.position_embeddings.weight"
    for path in gpt.glob("*/model_state.pdopt"):
        path.unlink()
    report = pp_adaptor.adapt(gpt, tmp_path / "t", dst_pp=1, shared_copy=flag)
    assert any("--shared_copy last" in text for text in report.assumptions) == (flag is None)
    kept = arrays(rank(tmp_path / "t") / "model.pdparams")
    expected = arrays(rank(gpt, pp=stage) / "model.pdparams")
    assert (kept[key] == expected[key]).all()
    assert pp_adaptor.verify(gpt, tmp_path / "t").differences == []


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (dict(src_vp=2), "--src_vp is 2"),
        (dict(transformer_layer_num=9), "only 5 entries"),
        (dict(blocks="1-9"), "does not fit"),
        (dict(num_entries=3), "last entry is 6"),
        (dict(shared_at="embed=0,3"), "has its own keys"),
        (dict(shared_at="head=0"), "no shared layer"),
        (dict(name_steps="linear=2"), "has at least 4"),
    ],
)
def test_a_flag_that_the_keys_make_impossible_is_refused(flags, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        pp_adaptor.adapt(SAMPLES / "gpt_pp4", tmp_path / "t", dst_pp=2, **flags)
    assert list(tmp_path.iterdir()) == []


def test_the_sources_cuts_show_blocks_of_two_kinds(tmp_path):
    assert_exact(Job("two_kinds", pp=4), dict(pp=2), tmp_path / "t")


def test_the_sources_cuts_show_functions_at_the_end(tmp_path):
    source = Job("trailing_functions", layers=6, pp=2, segment="uniform")
    report = assert_exact(source, dict(pp=3), tmp_path / "t")
    assert "the pipeline has 10 entries" in report.assumptions[0]


def test_a_tied_layer_in_the_middle_is_placed_by_its_flag(tmp_path):
    source = Job("tied_in_the_middle", layers=6, pp=3, segment="0,3,7")
    changes = dict(pp=2, segment="0,4")
    with pytest.raises(InputError, match="--shared_at"):
        convert(source, replace(source, **changes), tmp_path / "t")
    assert_exact(source, changes, tmp_path / "t", shared_at="embed=0,6")


def test_ready_made_layers_on_one_stage_keep_their_names_by_flag(tmp_path):
    assert_exact(Job("prebuilt", pp=1, layers=4), dict(pp=2), tmp_path / "t", names="keep")


def test_a_hidden_name_number_is_told_by_flag(tmp_path):
    source = Job("hidden_number", pp=4, layers=4)
    assert_exact(source, dict(pp=2), tmp_path / "t", name_steps="layer_norm=2")


@pytest.mark.slow
def test_an_unused_parameter_gets_slots_by_flag(tmp_path):
    assert_exact(Job("spare", layers=2), dict(sharding=2), tmp_path / "t", trainable="spare")


@pytest.mark.parametrize(("model", "via"), [("prebuilt", 1), ("hidden_number", 4)])
def test_the_manifest_remembers_what_a_layout_hides(model, via, tmp_path):
    job = Job(model, layers=4)
    pp_adaptor.adapt(native(job)[0], tmp_path / "between", dst_pp=via)
    pp_adaptor.adapt(tmp_path / "between", tmp_path / "back", dst_pp=2)
    assert_like_native(job, job, tmp_path / "back")


@pytest.mark.parametrize(
    ("source", "changes"),
    [
        (Job("hidden_number", pp=4, layers=4), dict(pp=2)),
        (Job("prebuilt", pp=1, layers=4), dict(pp=2)),
        (Job("spare", layers=2), dict(sharding=2)),
        (Job("two_kinds", pp=4), dict(pp=2)),
        (Job(pp=1), dict(pp=3, segment="0,2,7")),
        (Job(mp=2, layers=4), dict(mp=1, sharding=3, vp=2)),
    ],
)
@pytest.mark.slow
def test_like_settles_every_assumption(source, changes, tmp_path):
    target = replace(source, **changes)
    pp_adaptor.adapt(native(source)[0], tmp_path / "t", like=native(target)[0])
    assert_resumes(source, target, tmp_path / "t")
    assert_like_native(source, target, tmp_path / "t")
    assert pp_adaptor.verify(native(source)[0], tmp_path / "t").differences == []


@pytest.mark.slow
def test_like_repairs_names_that_the_job_no_longer_generates(tmp_path):
    job = Job(layers=4)
    stale = tmp_path / "stale"
    pp_adaptor.adapt(native(replace(job, pp=1))[0], stale, dst_pp=2, names="keep")
    with pytest.raises(RuntimeError):
        assert_resumes(job, job, stale)
    pp_adaptor.adapt(stale, tmp_path / "t", like=native(job)[0])
    assert_resumes(job, job, tmp_path / "t")


def test_like_of_another_model_is_refused(tmp_path):
    with pytest.raises(InputError, match="no place for"):
        pp_adaptor.adapt(
            SAMPLES / "gpt_pp4", tmp_path / "t", like=SAMPLES / "llama_mp2_pp2", num_heads=8
        )


def test_like_with_another_optimizer_is_refused(tmp_path):
    like, _ = native(Job(optimizer="momentum", schedule="none", layers=4, pp=4))
    with pytest.raises(InputError, match=r"velocity_0.* in --like"):
        pp_adaptor.adapt(native(Job(layers=4))[0], tmp_path / "t", like=like)


@pytest.mark.slow
def test_unknown_owners_give_every_rank_everything(tmp_path):
    job = Job(sharding=2, layers=4, dtype="bfloat16")
    source = shutil.copytree(native(job)[0], tmp_path / "source")
    first, second = (source / f"mp_00_sharding_0{n}_pp_00/model_state.pdopt" for n in (0, 1))
    data = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(data)
    report = pp_adaptor.adapt(source, tmp_path / "t", dst_pp=4)
    assert any("every rank gets all" in line for line in report.notices)
    assert_resumes(job, replace(job, pp=4), tmp_path / "t")


def test_dualpipe_is_read(tmp_path):
    """Chunks 0 and 3 lie on the first stage, 1 and 2 on the second."""
    job = Job("bare", layers=4, vp=2, optimizer="sgd")
    source = shutil.copytree(native(job)[0], tmp_path / "source")
    files = [source / f"mp_00_sharding_00_pp_0{n}/model.pdparams" for n in (0, 1)]
    moved = [{}, {}]
    for path, chunk, taken in zip(files, ("_layers.3.", "_layers.4."), moved):
        with edit_saved(path) as state:
            taken |= {key: state.pop(key) for key in list(state) if key.startswith(chunk)}
    for path, taken in zip(files, reversed(moved)):
        with edit_saved(path) as state:
            state |= taken
    report = pp_adaptor.adapt(source, tmp_path / "t", dst_vp=1)
    assert any("DualPipeV" in line for line in report.notices)
    assert_like_native(job, replace(job, vp=1), tmp_path / "t")


@pytest.mark.slow
def test_verify_by_like_finds_slots_that_an_unused_parameter_needs(tmp_path):
    source = Job("spare", layers=2)
    target = replace(source, sharding=2)
    convert(source, target, tmp_path / "t")
    report = pp_adaptor.verify(native(source)[0], tmp_path / "t", like=native(target)[0])
    assert "which its job looks for" in report.differences[0]
