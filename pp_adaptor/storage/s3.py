"""Lists, reads, writes and deletes the objects of an S3 bucket. remote.py defines the terms."""

from __future__ import annotations

import time
from collections.abc import Iterator
from datetime import datetime
from typing import IO, Any

from ..errors import StorageFailure
from .remote import FOLDER, Entry, make_stamp
from .s3_client import RangeBeyondEnd, using_client

_FIRST_PAUSE_SECONDS = 0.1


class S3Bucket:
    """This implements `RemoteStorage`, and can also write."""

    def __init__(self, name: str) -> None:
        self.name = name

    def list_folder(self, key: str) -> dict[str, Entry]:
        prefix = _make_prefix(key)
        entries: dict[str, Entry] = {}
        for page in self._list_pages(prefix, Delimiter="/"):
            for name, entry in _read_objects(page, prefix):
                entries.setdefault(name, entry)
            # Some tools leave an empty object under a folder's own name, so the folder wins.
            for folder in page.get("CommonPrefixes", []):
                entries[folder["Prefix"].removeprefix(prefix).removesuffix("/")] = FOLDER
        return entries

    def list_below(self, key: str) -> dict[str, Entry]:
        prefix = _make_prefix(key)
        entries: dict[str, Entry] = {}
        for page in self._list_pages(prefix):
            entries.update(_read_objects(page, prefix))
        return entries

    def _list_pages(self, prefix: str, **arguments: str) -> list[dict[str, Any]]:
        with using_client(self.name, prefix, "list") as client:
            paginator = client.get_paginator("list_objects_v2")
            return list(paginator.paginate(Bucket=self.name, Prefix=prefix, **arguments))

    def describe_object(self, key: str) -> Entry | None:
        try:
            with using_client(self.name, key, "read") as client:
                answer = client.head_object(Bucket=self.name, Key=key)
        except FileNotFoundError:
            return None
        return _make_entry(answer["ContentLength"], answer["LastModified"], answer["ETag"])

    def read_range(self, key: str, start: int, stop: int) -> bytes:
        try:
            with using_client(self.name, key, "read") as client:
                return self._fetch_body(client, key, f"bytes={start}-{stop - 1}", start)
        except RangeBeyondEnd:
            return b""

    def _fetch_body(self, client: Any, key: str, byte_range: str, start: int) -> bytes:
        """Fetches a range, and retries a truncated body. boto3 stops retrying once one starts."""
        from botocore import exceptions

        attempts_left = client.meta.config.retries["total_max_attempts"]
        pause = _FIRST_PAUSE_SECONDS
        while True:
            answer = client.get_object(Bucket=self.name, Key=key, Range=byte_range)
            _refuse_other_range(answer, start, f"s3://{self.name}/{key}")
            try:
                data: bytes = answer["Body"].read()
                return data
            except (exceptions.HTTPClientError, exceptions.IncompleteReadError):
                attempts_left -= 1
                if attempts_left == 0:
                    raise
            time.sleep(pause)
            pause *= 2

    def write_object(self, key: str, data: bytes) -> None:
        with using_client(self.name, key, "write") as client:
            client.put_object(Bucket=self.name, Key=key, Body=data)

    def write_stream(self, key: str, stream: IO[bytes]) -> None:
        """Writes an object of any size."""
        with using_client(self.name, key, "write") as client:
            from boto3.s3.transfer import TransferConfig

            client.upload_fileobj(stream, self.name, key, Config=TransferConfig(use_threads=False))

    def delete_object(self, key: str) -> None:
        """Deletes an object. It is no error if there is none."""
        try:
            with using_client(self.name, key, "delete") as client:
                client.delete_object(Bucket=self.name, Key=key)
        except FileNotFoundError:  # Amazon S3 ignores a missing object, but other services do not.
            return


def _refuse_other_range(answer: dict[str, Any], start: int, url: str) -> None:
    """Refuses a whole object in place of a range, which some services send for a long range."""
    if start > 0 and not answer.get("ContentRange", "").startswith(f"bytes {start}-"):
        answer["Body"].close()
        raise StorageFailure.at_url(url, "the S3 service sent other bytes than were asked for")


def _make_prefix(folder_key: str) -> str:
    return f"{folder_key}/" if folder_key else ""


def _read_objects(page: dict[str, Any], prefix: str) -> Iterator[tuple[str, Entry]]:
    for item in page.get("Contents", []):
        entry = _make_entry(item["Size"], item["LastModified"], item["ETag"])
        yield item["Key"].removeprefix(prefix), entry


def _make_entry(size: int, modified: datetime, etag: str) -> Entry:
    # A listing gives the time in milliseconds, and a header in seconds, so we keep whole seconds.
    # The stamp includes the time, so that an object that was changed back still counts as changed.
    seconds = int(modified.timestamp())
    return Entry(size, seconds, make_stamp(etag.strip('"'), seconds))
