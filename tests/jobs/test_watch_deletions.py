"""A trainer deletes its old saves while `watch` runs."""

import shutil

import pytest

from pp_adaptor.api.listener import Listener
from pp_adaptor.api.options import AdaptOptions
from pp_adaptor.jobs import watch
from pp_adaptor.jobs.watch import Pace, Watcher
from tests.editing import rank
from tests.support import names_in


def delete_one_file(save):
    (rank(save, pp=1) / "meta_state.pdopt").unlink()


def delete_last_stage(save):
    shutil.rmtree(rank(save, pp=3))


class Recorder(Listener):
    def __init__(self):
        self.notes = []

    def on_notice(self, text):
        self.notes.append(text)


class Over(Exception):
    pass


@pytest.mark.parametrize("delete", [shutil.rmtree, delete_one_file, delete_last_stage])
@pytest.mark.parametrize("step", ["find_awaited_file", "find_changed_files", "run_job"])
def test_a_deletion_before_the_conversion_is_the_reason(gpt, monkeypatch, delete, step):
    original = getattr(watch, step)

    def delete_first(*arguments):
        delete(gpt)
        return original(*arguments)

    monkeypatch.setattr(watch, step, delete_first)
    (record,) = Watcher(gpt.parent, AdaptOptions(dst_pp=2), Pace(0, 0, True), Listener()).run()
    if record.status == "written":  # A side file that was gone before the run is not missed.
        assert (delete, step) == (delete_one_file, "run_job")
    else:
        assert record.status == "refused"
        assert "have it keep more" in record.error


@pytest.mark.parametrize("delete", [shutil.rmtree, delete_last_stage])
def test_a_deletion_during_the_conversion_is_the_reason(gpt, delete):
    class Deleter(Listener):
        def on_plan(self, plan):
            delete(gpt)

    (record,) = Watcher(gpt.parent, AdaptOptions(dst_pp=2), Pace(0, 0, True), Deleter()).run()
    assert "have it keep more" in record.error
    assert set(names_in(gpt.parent)) <= {gpt.name}


def test_the_slow_deletion_of_a_converted_save_is_not_mentioned(gpt, monkeypatch):
    deletions = [delete_last_stage, shutil.rmtree]

    def delete_between_scans(seconds):
        if not deletions:
            raise Over
        deletions.pop(0)(gpt)

    listener = Recorder()
    records = Watcher(gpt.parent, AdaptOptions(dst_pp=2), Pace(0, 0, False), listener).run()
    assert next(records).status == "written"
    monkeypatch.setattr(watch.time, "sleep", delete_between_scans)
    with pytest.raises(Over):
        next(records)
    assert listener.notes == []
