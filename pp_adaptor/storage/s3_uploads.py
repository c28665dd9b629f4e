"""Writes an object in parts, with S3's *multipart upload*.

An upload's parts may be sent in any order, from any machine, or be copied from another object by
the server. No reader sees anything until the upload is completed. Until then, or until it is
aborted, the server keeps the parts, and charges for them.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ..errors import AdaptError, InputError
from .s3_client import UnsupportedRequest, using_client

LEAST_PART_BYTES = 5 << 20
"""Every part but the last must have at least this size."""
MOST_PARTS = 10_000


class StoredPart(NamedTuple):
    size: int
    etag: str


class Upload(NamedTuple):
    """An upload is known by the object that it will become, and by an id from the server."""

    bucket: str
    key: str
    id: str

    @property
    def _arguments(self) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": self.key, "UploadId": self.id}

    def send_part(self, number: int, data: bytes | bytearray) -> StoredPart:
        with using_client(self.bucket, self.key, "write") as client:
            answer = client.upload_part(**self._arguments, PartNumber=number, Body=data)
        return StoredPart(len(data), answer["ETag"])

    def copy_part(self, number: int, bucket: str, key: str, byte_range: range) -> StoredPart:
        """Has the server fill a part from another object, which must be larger than 5 MiB."""
        with using_client(bucket, key, "copy from") as client:
            answer = client.upload_part_copy(
                **self._arguments,
                PartNumber=number,
                CopySource={"Bucket": bucket, "Key": key},
                CopySourceRange=f"bytes={byte_range.start}-{byte_range.stop - 1}",
            )
        etag = answer.get("CopyPartResult", {}).get("ETag")
        if etag is None:  # A service that does not know the request may take it for an empty part.
            raise UnsupportedRequest(f"s3://{bucket}/{key}: the S3 service did not copy it")
        return StoredPart(len(byte_range), etag)

    def list_parts(self) -> dict[int, StoredPart] | None:
        """Returns the parts that the server has, by number, or None if the upload has ended."""
        parts = {}
        try:
            with using_client(self.bucket, self.key, "list the parts of") as client:
                for page in client.get_paginator("list_parts").paginate(**self._arguments):
                    for part in page.get("Parts", []):
                        parts[part["PartNumber"]] = StoredPart(part["Size"], part["ETag"])
        except FileNotFoundError:
            return None
        return parts

    def complete(self, parts: Mapping[int, StoredPart]) -> str | None:
        """Makes the object, and returns its version if the bucket keeps versions.

        If the response is lost, boto3 retries and is told that there is no such upload. We do not
        treat that as an error, so the caller must check that the object exists.
        """
        items = [{"PartNumber": number, "ETag": parts[number].etag} for number in sorted(parts)]
        answer: dict[str, Any] = {}
        with suppress(FileNotFoundError), using_client(self.bucket, self.key, "write") as client:
            answer = client.complete_multipart_upload(
                **self._arguments, MultipartUpload={"Parts": items}
            )
        return answer.get("VersionId")

    def abort(self) -> None:
        action = "abort an upload of"
        with suppress(FileNotFoundError), using_client(self.bucket, self.key, action) as client:
            client.abort_multipart_upload(**self._arguments)


def start_upload(bucket: str, key: str) -> Upload:
    with using_client(bucket, key, "write") as client:
        answer = client.create_multipart_upload(Bucket=bucket, Key=key)
    upload = Upload(bucket, key, answer["UploadId"])
    if answer["ResponseMetadata"].get("RetryAttempts"):
        # An attempt whose answer was lost may have started an upload too.
        abort_uploads(bucket, key, kept_id=upload.id)
    return upload


def abort_uploads(bucket: str, key: str, kept_id: str = "") -> None:
    """Aborts the uploads of one key. It works by key, since MinIO cannot list uploads by folder.

    Not every service or user can list uploads at all. That is no reason to stop a conversion,
    so the uploads are then left to the bucket's lifecycle rule.
    """
    try:
        uploads = _list_uploads(bucket, key)
    except (InputError, UnsupportedRequest):
        return
    for upload in uploads:
        if upload.key == key and upload.id != kept_id:
            upload.abort()


def _list_uploads(bucket: str, prefix: str) -> list[Upload]:
    uploads = []
    with using_client(bucket, prefix, "list the uploads of") as client:
        paginator = client.get_paginator("list_multipart_uploads")
        for page in paginator.paginate(Bucket=bucket, Prefix=prefix):
            for item in page.get("Uploads", []):
                uploads.append(Upload(bucket, item["Key"], item["UploadId"]))
    return uploads


def delete_version(bucket: str, key: str, version: str) -> None:
    """Deletes one version of an object, to free its space. Does nothing without the permission."""
    with suppress(AdaptError, OSError), using_client(bucket, key, "delete") as client:
        client.delete_object(Bucket=bucket, Key=key, VersionId=version)
