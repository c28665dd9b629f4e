"""Each guess is printed, can be overridden, is refused when contradicted, and is remembered."""

import shutil
from dataclasses import replace

import pytest

import pp_adaptor
from pp_adaptor import InputError
from tests.editing import edit_saved
from tests.rig.job import Job
from tests.rig.native import assert_like_native, assert_resumes, native
from tests.rig.training import assert_exact, convert
from tests.support import SAMPLES


def test_each_guess_names_its_flag(tmp_path):
    report = pp_adaptor.adapt(SAMPLES / "gpt_pp4", tmp_path / "t", dst_pp=2, dry_run=True)
    for flag in ("--src_vp", "--shared_at", "--transformer_layer_num", "--names", "--name_steps"):
        assert any(flag in line for line in report.assumptions), flag
    told = pp_adaptor.adapt(SAMPLES / "gpt_pp4", tmp_path / "t", dst_pp=2, dry_run=True, src_vp=1)
    assert not any("--src_vp" in line for line in told.assumptions)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (dict(src_vp=2), "--src_vp is 2"),
        (dict(transformer_layer_num=9), "only 5 entries"),
        (dict(blocks="1-9"), "does not fit"),
        (dict(num_entries=3), "last entry is 6"),
        (dict(shared_at="embed=0,3"), "has its own keys"),
        (dict(shared_at="head=0"), "no shared layer"),
        (dict(name_steps="linear=2"), "already span 4"),
    ],
)
def test_a_flag_that_the_keys_make_impossible_is_refused(flags, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        pp_adaptor.adapt(SAMPLES / "gpt_pp4", tmp_path / "t", dst_pp=2, **flags)
    assert list(tmp_path.iterdir()) == []


def test_blocks_of_two_kinds_are_refused_until_counted(tmp_path):
    source = Job("two_kinds", pp=4)
    with pytest.raises(InputError, match="as if 8 were blocks"):
        convert(source, replace(source, pp=2), tmp_path / "t")
    assert_exact(source, dict(pp=2), tmp_path / "t", transformer_layer_num=8)


def test_trailing_functions_are_refused_until_counted(tmp_path):
    source = Job("trailing_functions", layers=6, pp=2, segment="uniform")
    with pytest.raises(InputError, match="--num_entries"):
        convert(source, replace(source, pp=3), tmp_path / "t")
    assert_exact(source, dict(pp=3), tmp_path / "t", num_entries=10)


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
def test_like_settles_every_assumption(source, changes, tmp_path):
    target = replace(source, **changes)
    pp_adaptor.adapt(native(source)[0], tmp_path / "t", like=native(target)[0])
    assert_resumes(source, target, tmp_path / "t")
    assert_like_native(source, target, tmp_path / "t")
    assert pp_adaptor.verify(native(source)[0], tmp_path / "t").differences == []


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


def test_unknown_owners_give_every_rank_everything(tmp_path):
    job = Job(sharding=2, layers=4, dtype="bfloat16")
    source = shutil.copytree(native(job)[0], tmp_path / "source")
    first, second = (source / f"mp_00_sharding_0{n}_pp_00/model_state.pdopt" for n in (0, 1))
    data = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(data)
    report = pp_adaptor.adapt(source, tmp_path / "t", dst_pp=4)
    assert any("every rank gets all" in line for line in report.assumptions)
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
