"""Makes requests to an S3 service with boto3, and turns their failures into our errors.

boto3 finds the credentials, the region and the endpoint in its usual places, and repeats a request
that is throttled, times out or loses its connection. Its messages and the server's can quote a key,
a token or a URL with a password. So an error here is worded from their codes alone.
"""

from __future__ import annotations

import errno
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

from ..errors import InputError, StorageFailure

READ_TIMEOUT_SECONDS = 60
CONNECT_TIMEOUT_SECONDS = 10
DEFAULT_ATTEMPTS = 7
MOST_CONNECTIONS = 32

_PLAIN_CODE = re.compile(r"[A-Za-z0-9]{1,40}")
_CODES_OF_ABSENCE = ("404", "NoSuchKey", "NoSuchUpload", "NotFound")
_CODES_OF_BAD_CREDENTIALS = (
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidToken",
    "SignatureDoesNotMatch",
)
_STATUSES_OF_DENIAL = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
_FIRST_SERVER_ERROR_STATUS = 500
_CHECK_SETTINGS = "Check AWS_ENDPOINT_URL, AWS_PROFILE and AWS_DEFAULT_REGION."
_SET_CREDENTIALS = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."


class UnsupportedRequest(StorageFailure):
    """The service does not support the request, so retrying is useless."""


class RangeBeyondEnd(StorageFailure):
    """The object ends before the range that was asked for begins."""


class _ClientHolder:
    """This caches the process's boto3 client, and recreates it if an AWS_ variable changes."""

    def __init__(self) -> None:
        self.forget_client()

    def forget_client(self) -> None:
        self._lock = threading.Lock()
        self._client: Any = None
        self._settings: dict[str, str] = {}

    def provide_client(self) -> Any:
        settings = {name: os.environ[name] for name in os.environ if name.startswith("AWS_")}
        with self._lock:
            if self._client is None or settings != self._settings:
                self._client = _make_client()
                self._settings = settings
            return self._client


_HOLDER = _ClientHolder()
# A forked worker must not use its parent's connections.
os.register_at_fork(after_in_child=_HOLDER.forget_client)


def _make_client() -> Any:
    import boto3
    import botocore.config
    import botocore.session

    session = botocore.session.get_session()
    retry_mode = session.get_config_variable("retry_mode")
    config = botocore.config.Config(
        retries={
            "mode": "adaptive" if retry_mode == "adaptive" else "standard",
            "total_max_attempts": session.get_config_variable("max_attempts") or DEFAULT_ATTEMPTS,
        },
        connect_timeout=CONNECT_TIMEOUT_SECONDS,
        read_timeout=READ_TIMEOUT_SECONDS,
        max_pool_connections=MOST_CONNECTIONS,
        # Many other services refuse Amazon's newer checksums. Without one, boto3 signs each body's
        # SHA-256, so the server still notices a damaged upload.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    return boto3.Session(botocore_session=session).client("s3", config=config)


@contextmanager
def using_client(bucket: str, key: str, action: str) -> Iterator[Any]:
    """Yields the client, and translates its errors. `action` is a verb, such as "read"."""
    url = f"s3://{bucket}/{key}"
    try:
        from botocore import exceptions
    except ImportError:
        raise InputError(f"{url}: a bucket needs boto3\nInstall pp-adapt[s3].") from None
    try:
        yield _provide_client(url)
    except exceptions.ClientError as error:
        raise _translate_answer(error.response, bucket, url, action) from None
    except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
        raise InputError(f"{url}: no credentials were found\n{_SET_CREDENTIALS}") from None
    except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
        cause = f"the S3 service does not answer ({type(error).__name__})"
        raise StorageFailure.at_url(url, cause) from None
    except exceptions.IncompleteReadError:
        raise StorageFailure.at_url(url, "the S3 service keeps cutting its answer short") from None
    except exceptions.BotoCoreError as error:
        raise _make_settings_error(url, error) from None


def _provide_client(url: str) -> Any:
    try:
        return _HOLDER.provide_client()
    except ImportError:
        raise InputError(f"{url}: a bucket needs boto3\nInstall pp-adapt[s3].") from None
    except ValueError as error:  # An endpoint that is no URL raises this.
        raise _make_settings_error(url, error) from None


def _make_settings_error(url: str, error: Exception) -> InputError:
    return InputError(
        f"{url}: the settings for S3 cannot be used ({type(error).__name__})\n{_CHECK_SETTINGS}"
    )


def _translate_answer(answer: dict[str, Any], bucket: str, url: str, action: str) -> Exception:
    status = answer.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    code = str(answer.get("Error", {}).get("Code"))
    if not _PLAIN_CODE.fullmatch(code):
        code = str(status)
    if code == "NoSuchBucket":  # The key may be one that the user never typed, such as a lease's.
        return InputError(
            f"s3://{bucket}: there is no bucket {bucket}\n"
            "Check its name, and that AWS_ENDPOINT_URL is the service that has it."
        )
    if code in _CODES_OF_ABSENCE:
        return FileNotFoundError(errno.ENOENT, "no such object", url)
    if code in _CODES_OF_BAD_CREDENTIALS:
        return InputError(
            f"{url}: the service rejects the credentials ({code})\n{_SET_CREDENTIALS}"
        )
    if code == "RequestTimeTooSkewed":
        return InputError(f"{url}: this machine's clock is too far from the service's\nSet it.")
    if code == "InvalidObjectState":
        return InputError(f"{url}: it is archived\nRestore it first.")
    if status in _STATUSES_OF_DENIAL:
        return InputError(
            f"{url}: these credentials may not {action} it ({code})\n"
            "Grant them that right, or use others."
        )
    return _translate_other_failure(status, code, url, action)


def _translate_other_failure(status: int, code: str, url: str, action: str) -> StorageFailure:
    cause = f"the S3 service failed to {action} it ({code})"
    if code == "InvalidRange":
        return RangeBeyondEnd.at_url(url, cause)
    is_transient = status == HTTPStatus.TOO_MANY_REQUESTS or code == "RequestTimeout"
    is_refusal = status < _FIRST_SERVER_ERROR_STATUS or status == HTTPStatus.NOT_IMPLEMENTED
    if is_refusal and not is_transient:
        return UnsupportedRequest(f"{url}: {cause}")
    return StorageFailure.at_url(url, cause)
