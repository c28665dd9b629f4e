"""What --overwrite deletes and what it sets aside, and what the work folder may hold."""

import os
import shutil

import pytest

from pp_adaptor import InputError, adapt, split, verify
from pp_adaptor.api.adapt import run_adapt
from pp_adaptor.api.listener import Listener
from pp_adaptor.api.options import AdaptOptions
from tests.editing import arrays, flip_bit, rank
from tests.support import SAMPLES, names_in, run_in_shell, snapshot
from tools.pangu_model import write_model


@pytest.fixture
def target(tmp_path):
    return tmp_path / "o"


def thesis_alone(source, target):
    target.mkdir()
    (target / "thesis.tex").write_text("mine")


def thesis_in_a_rank_folder(source, target):
    shutil.copytree(source, target)
    (rank(target) / "thesis.tex").write_text("mine")


def a_later_save_inside(source, target):
    adapt(source, target)
    shutil.copytree(source, target / "step_200")


def two_layouts(source, target):
    shutil.copytree(source, target)
    shutil.copytree(SAMPLES / "trainer/llama_single", target, dirs_exist_ok=True)


def edited_notes(source, target):
    (source / "notes.md").write_text("first")
    adapt(source, target)
    (target / "notes.md").write_text("first, and more")


def the_last_copy_of_a_side_file(source, target):
    (source / "thesis.tex").write_text("mine")
    adapt(source, target)
    (source / "thesis.tex").unlink()


@pytest.mark.parametrize(
    "fill",
    [
        the_last_copy_of_a_side_file,
        thesis_alone,
        thesis_in_a_rank_folder,
        a_later_save_inside,
        two_layouts,
        edited_notes,
    ],
)
def test_a_folder_that_holds_anything_else_is_set_aside(gpt, target, fill):
    fill(gpt, target)
    before = snapshot(target)
    with pytest.raises(InputError, match="pass --overwrite"):
        adapt(gpt, target, dst_pp=2)
    for dry_run in (True, False):
        report = adapt(gpt, target, dst_pp=2, overwrite=True, dry_run=dry_run)
        assert "is set aside as o.old1" in report.notices[-1]
    assert snapshot(target.with_name("o.old1")) == before
    assert verify(gpt, target)


def test_what_was_set_aside_before_is_not_replaced(gpt, target):
    target.write_text("second")
    target.with_name("o.old1").write_text("first")
    adapt(gpt, target, overwrite=True)
    assert [target.with_name(f"o.old{n}").read_text() for n in (1, 2)] == ["first", "second"]


@pytest.mark.parametrize("old", ["gpt_pp4", "trainer/llama_tp2", "flex/formers_ernie_tp2"])
def test_a_checkpoint_alone_is_deleted(gpt, target, old):
    shutil.copytree(SAMPLES / old, target)
    assert "is deleted once" in adapt(gpt, target, overwrite=True).notices[-1]
    assert names_in(target.parent) == ["o", "s"]


@pytest.mark.parametrize(("flag", "name"), [("config", "config.json"), ("like", "")])
def test_a_checkpoint_that_the_run_reads_is_set_aside(target, flag, name):
    shutil.copytree(SAMPLES / "trainer/llama_pp2", target)
    report = adapt(SAMPLES / "trainer/llama_tp2", target, overwrite=True, **{flag: target / name})
    assert "this run reads" in report.notices[-1]
    assert snapshot(target.with_name("o.old1")) == snapshot(SAMPLES / "trainer/llama_pp2")


def test_a_folder_in_the_place_of_a_file_is_set_aside(gpt, tmp_path):
    thesis_alone(gpt, tmp_path / "m.pdopt")
    adapt(gpt, tmp_path / "m.pdparams", overwrite=True)
    assert (tmp_path / "m.pdopt.old1/thesis.tex").exists()


def test_an_optimizer_file_that_the_old_target_did_not_have_is_set_aside(gpt, tmp_path):
    file = tmp_path / "m.pdparams"
    adapt(gpt, file, weights_only=True)
    shutil.copy(rank(gpt) / "model_state.pdopt", tmp_path / "m.pdopt")
    assert "m.pdopt" in adapt(gpt, file, weights_only=True, overwrite=True).notices[-1]
    assert (tmp_path / "m.pdopt.old1").exists()


def test_a_target_with_ranks_of_another_is_not_taken_for_whole(gpt, target):
    adapt(gpt, target, dst_pp=2)
    shutil.copytree(rank(gpt, pp=2), rank(target, pp=2))
    with pytest.raises(InputError, match="other than this whole"):
        adapt(gpt, target, dst_pp=2)


def test_a_file_that_arrives_during_the_run_is_kept(gpt, target):
    class Colleague(Listener):
        def on_plan(self, plan):
            (target / "results.csv").write_text("mine")

    adapt(gpt, target)
    report = run_adapt(AdaptOptions(gpt, target, dst_pp=2, overwrite=True), Colleague())
    assert "set aside as o.old1: it also holds results.csv" in report.notices[-1]
    assert target.with_name("o.old1").joinpath("results.csv").exists()


def test_a_write_protected_target_is_set_aside(gpt, tmp_path):
    line = "cp -r s o; chmod -R a-w o; pp-adapt adapt --src_path s --dst_path o --overwrite"
    done = run_in_shell(line, tmp_path)
    assert (done.returncode, names_in(tmp_path)) == (0, ["o", "o.old1", "s"])


def test_a_target_that_fails_its_checksums_is_written_anew(gpt, target):
    adapt(gpt, target, checksum=True)
    path = rank(target) / "model.pdparams"
    flip_bit(path, arrays(path)["_layers.1.linear1.weight"])
    with pytest.raises(InputError, match="other than this whole"):
        adapt(gpt, target, checksum=True)
    assert adapt(gpt, target, checksum=True, overwrite=True).status == "written"
    assert verify(target)
    assert names_in(target.parent) == ["o", "s"]


def test_a_split_to_fewer_ranks_leaves_no_old_rank(tmp_path, target):
    model = write_model(tmp_path / "model")
    split(model, target, attn_tp_size=2, moe_tp_size=2, embed_tp_size=1, world_size=4)
    shutil.copytree(SAMPLES / "gpt_pp4", target / "rank_9")
    (target / "rank_3/profile.txt").write_text("mine")
    split(model, target, attn_tp_size=2, moe_tp_size=1, embed_tp_size=1, overwrite=True)
    assert names_in(target) == ["rank_0", "rank_1", "rank_3.old1", "rank_9"]


@pytest.mark.parametrize("inner", ["", "s", "layers", "probe/s"])
def test_a_source_in_the_work_folder_is_refused(gpt, target, inner):
    source = shutil.copytree(gpt, target.with_name(".o.pp-adapt") / inner)
    with pytest.raises(InputError, match="the work folder"):
        adapt(source, target)
    assert snapshot(source) == snapshot(gpt)


def test_a_link_in_the_place_of_the_work_folder_is_not_followed(gpt, target, tmp_path):
    thesis_alone(gpt, tmp_path / "mine")
    os.symlink("mine", tmp_path / ".o.pp-adapt")
    with pytest.raises(InputError, match="is in the way"):
        adapt(gpt, target)
    assert names_in(tmp_path / "mine") == ["thesis.tex"]


def test_only_our_own_files_are_cleared_from_the_work_folder(gpt, target, tmp_path):
    work = tmp_path / ".o.pp-adapt"
    thesis_alone(gpt, work)
    for name in ("lock", "probe"):
        os.symlink("thesis.tex", work / name)
    adapt(gpt, target)
    assert names_in(work) == ["thesis.tex"]
    assert (work / "thesis.tex").read_text() == "mine"
