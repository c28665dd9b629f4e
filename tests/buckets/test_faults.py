"""A passing fault is retried, and a lasting one is a clear error that quotes no credential."""

import json
import subprocess
import time

import pytest

from pp_adaptor import WriteError, adapt
from pp_adaptor.storage import s3_client
from tests.buckets.support import assert_same_files
from tests.support import COMMAND, SAMPLES, run
from tools.bucket_proxy import CUT_ANSWER, DROP_ANSWER, DROP_REQUEST
from tools.bucket_server import ACCESS_KEY, SECRET_KEY

GPT = SAMPLES / "gpt_pp4"


@pytest.mark.parametrize(
    "fault", ["SlowDown", "InternalError", DROP_REQUEST, DROP_ANSWER, CUT_ANSWER, "time out"]
)
def test_every_kind_of_request_is_retried(
    fault, large_gpt, large_target, bucket, proxy, monkeypatch
):
    monkeypatch.setattr(s3_client, "READ_TIMEOUT_SECONDS", 3)
    spoiled_kinds = set()

    def spoil_first_of_each_kind(request):
        kind = (request.action, ".pp-adapt/" in request.key)
        if kind in spoiled_kinds or (fault == "time out" and kind[1]):
            return None
        spoiled_kinds.add(kind)
        if fault == "time out":
            time.sleep(3.2)
            return DROP_REQUEST
        return fault

    proxy.choose_fault = spoil_first_of_each_kind
    adapt(large_gpt[1], bucket / "out", dst_pp=1)
    assert {"read", "list", "start", "send part", "copy part", "complete"} <= {
        action for action, _ in spoiled_kinds
    }
    assert_same_files(bucket.download("out"), large_target)
    bucket.assert_tidy(proxy)


def test_a_lasting_fault_keeps_the_finished_parts(
    large_gpt, large_target, bucket, proxy, monkeypatch
):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")

    def fail_later_parts(request):
        is_late_part = int(request.query.get("partNumber", 0)) > 12
        return "SlowDown" if is_late_part else None

    proxy.choose_fault = fail_later_parts
    with pytest.raises(WriteError, match=r"(?s)SlowDown.*Run the same command again"):
        adapt(large_gpt[1], bucket / "out", dst_pp=1)
    proxy.choose_fault = lambda request: None
    report = adapt(large_gpt[1], bucket / "out", dst_pp=1)
    assert 0 < report.bytes_written < report.bytes
    assert_same_files(bucket.download("out"), large_target)
    bucket.assert_tidy(proxy)


@pytest.mark.parametrize("code", ["NotImplemented", "AccessDenied"])
def test_a_service_that_will_not_copy_is_sent_the_bytes(
    code, large_gpt, large_target, bucket, proxy
):
    proxy.choose_fault = lambda request: code if request.is_copy else None
    report = adapt(large_gpt[1], bucket / "out", dst_pp=1)
    assert any("every byte was sent" in notice for notice in report.notices)
    assert_same_files(bucket.download("out"), large_target)
    bucket.assert_tidy(proxy)


def test_a_service_that_cannot_list_uploads(large_gpt, large_target, bucket, proxy):
    def refuse_listing_uploads(request):
        return "NotImplemented" if request.method == "GET" and "uploads" in request.query else None

    proxy.choose_fault = refuse_listing_uploads
    bucket.put(".out.pp-adapt/joint-of-a-killed-run", b"")
    adapt(large_gpt[1], bucket / "out", dst_pp=1)
    assert_same_files(bucket.download("out"), large_target)
    bucket.assert_tidy(proxy)


def test_a_failed_request_is_never_taken_for_a_missing_file(bucket, proxy, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    bucket.upload(SAMPLES / "trainer" / "llama_tp2", "run/checkpoint-1")
    flags = {"dst_layout": "huggingface", "weights_only": True, "dry_run": True}
    adapt(bucket / "run", bucket / "out", **flags)
    requests = {(request.action, request.key, str(request.query)) for request in proxy.requests}
    assert any("training_args.bin" in key for _, key, _ in requests)

    for failing_request in sorted(requests):
        proxy.choose_fault = lambda r, failing=failing_request: (
            "InternalError" if (r.action, r.key, str(r.query)) == failing else None
        )
        with pytest.raises(WriteError, match="the S3 service failed"):
            adapt(bucket / "run", bucket / "out", **flags)
    proxy.choose_fault = lambda request: "InternalError" if request.action == "read" else None
    assert run("verify", bucket / "run").returncode == 2


def test_a_watch_outlasts_a_failed_listing(bucket, proxy, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    bucket.upload(GPT, "run/step_1")
    faults = iter([None, "InternalError", None, None, "InternalError"])
    proxy.choose_fault = lambda request: next(faults, None)
    words = [*COMMAND, "watch", bucket / "run", "--dst_pp", "2", "--json"]
    words += ["--settle", "0", "--interval", "0.1"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as watch:
        statuses = (json.loads(line)["status"] for line in watch.stdout)
        has_converted = "written" in statuses
        watch.terminate()
    assert has_converted


def refuse(source, target, proxy, status=2):
    """Returns the message of a conversion that must be refused before any part is sent."""
    done = run("adapt", "--src_path", source, "--dst_path", target, "--dst_pp", 2)
    assert done.returncode == status
    assert proxy.list_successes("send part") == []
    for secret in (ACCESS_KEY, SECRET_KEY, "hunter2"):
        assert secret not in done.stdout + done.stderr
    return done.stderr


def test_a_missing_bucket_or_folder(bucket, proxy):
    assert "there is no bucket absent" in refuse("s3://absent/gpt", bucket / "out", proxy)
    assert "s3://absent: there is no bucket absent" in refuse(GPT, "s3://absent/out", proxy)
    assert "no such file or folder" in refuse(bucket / "gpt", bucket / "out", proxy)


@pytest.mark.parametrize("action", ["list", "read", "write", "delete", "start"])
def test_a_denied_request(action, bucket, proxy):
    url = bucket.upload(GPT, "gpt")
    proxy.choose_fault = lambda request: "AccessDenied" if request.action == action else None
    assert "these credentials may not" in refuse(url, bucket / "out", proxy)


def test_wrong_or_missing_credentials(bucket, proxy, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    assert "rejects the credentials" in refuse(GPT, bucket / "out", proxy)
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert "no credentials were found" in refuse(GPT, bucket / "out", proxy)
    monkeypatch.setenv("AWS_PROFILE", "absent")
    assert "ProfileNotFound" in refuse(GPT, bucket / "out", proxy)


def test_a_password_in_an_endpoint_is_not_quoted(bucket, proxy, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint.replace("//", "//me:hunter2@"))
    proxy.choose_fault = lambda request: DROP_REQUEST
    assert "does not answer" in refuse(bucket / "gpt", bucket / "out", proxy, status=1)
    monkeypatch.setenv("AWS_ENDPOINT_URL", "hunter2")
    assert "settings for S3 cannot be used" in refuse(bucket / "gpt", bucket / "out", proxy)


def test_no_credential_is_stored(bucket, proxy, tmp_path):
    url = bucket.upload(GPT, "gpt")
    adapt(url, bucket / "out", dst_pp=2, keep_temp=True, temp_dir=tmp_path / "temp")
    files = [*(tmp_path / "temp").rglob("*.json"), bucket.download("out") / "pp-adapt.json"]
    text = "".join(file.read_text() for file in files)
    assert len(files) > 2
    assert url in text
    for secret in (ACCESS_KEY, SECRET_KEY, proxy.endpoint):
        assert secret not in text
