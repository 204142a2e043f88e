"""Blob storage in S3 or a compatible service. boto3 reads the credentials and endpoint from AWS_* variables."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO
from urllib.parse import urlsplit

import boto3
from boto3.exceptions import Boto3Error
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from models_store.blobs import BLOB_NAME, MissingBlobError
from models_store.errors import UnavailableError
from seqaudit.core.errors import SeqauditError

_CONFIG = Config(connect_timeout=5, read_timeout=15, retries={"mode": "standard", "total_max_attempts": 2})
_RETRYABLE_STATUSES = {408, 429}
# S3 sends these with status 400 or 409, although the same request can succeed when it is repeated.
_RETRYABLE_CODES = {"RequestTimeout", "RequestTimeoutException", "IncompleteBody", "OperationAborted"}
_INSTALLATION_PREFIX = re.compile(r"[0-9a-f]{12}/")


@contextmanager
def _translate_s3_errors() -> Iterator[None]:
    try:
        yield
    except NoCredentialsError:
        raise SeqauditError("the storage needs credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY") from None
    except ClientError as error:
        code, status = error.response["Error"].get("Code"), error.response["ResponseMetadata"]["HTTPStatusCode"]
        if code in ("NoSuchKey", "404"):
            raise MissingBlobError from None
        is_retryable = status >= 500 or status in _RETRYABLE_STATUSES or code in _RETRYABLE_CODES
        raise (UnavailableError if is_retryable else SeqauditError)(f"the storage returned error {code}") from None
    except (BotoCoreError, Boto3Error) as error:
        raise UnavailableError(f"the storage cannot be reached ({type(error).__name__})") from None


def _parse_url(url: str) -> tuple[str, str]:
    """Return the bucket and the key prefix, which is empty or ends in a slash."""
    parsed_url = urlsplit(url)
    return parsed_url.netloc, f"{parsed_url.path.strip('/')}/".lstrip("/")


@_translate_s3_errors()
def find_existing_blobs(url: str) -> str | None:
    """Return the URL of any installation's blobs directly under `url`."""
    bucket, prefix = _parse_url(url)
    paginator = boto3.client("s3", config=_CONFIG).get_paginator("list_objects_v2")
    for page in paginator.paginate(Bucket=bucket, Prefix=prefix, Delimiter="/"):
        for entry in page.get("CommonPrefixes", ()):
            name = entry["Prefix"].removeprefix(prefix)
            if _INSTALLATION_PREFIX.fullmatch(name) and any(S3BlobStorage(url, name.rstrip("/")).list_hashes()):
                return f"s3://{bucket}/{entry['Prefix']}"
    return None


class S3BlobStorage:
    def __init__(self, url: str, installation_id: str) -> None:
        self._client = boto3.client("s3", config=_CONFIG)
        self._bucket, prefix = _parse_url(url)
        # Unreferenced blobs are deleted, so two databases must never share a prefix.
        self._prefix = f"{prefix}{installation_id}/"

    @_translate_s3_errors()
    def put(self, path: Path, sha256: str) -> None:
        with path.open("rb") as file:
            self._client.upload_fileobj(file, self._bucket, self._prefix + sha256)

    @_translate_s3_errors()
    def open(self, sha256: str) -> IO[bytes]:
        return self._client.get_object(Bucket=self._bucket, Key=self._prefix + sha256)["Body"]

    @_translate_s3_errors()
    def copy_to(self, sha256: str, destination: Path) -> None:
        with destination.open("wb") as file:
            self._client.download_fileobj(self._bucket, self._prefix + sha256, file)

    def remove(self, sha256: str) -> None:
        # Not DeleteObjects, for which older servers require a Content-MD5 header that boto3 does not send.
        with suppress(MissingBlobError), _translate_s3_errors():
            self._client.delete_object(Bucket=self._bucket, Key=self._prefix + sha256)

    def list_hashes(self) -> Iterator[str]:
        with _translate_s3_errors():
            for page in self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=self._prefix
            ):
                names = (entry["Key"].removeprefix(self._prefix) for entry in page.get("Contents", ()))
                yield from filter(BLOB_NAME.fullmatch, names)

    @_translate_s3_errors()
    def check_health(self) -> None:
        self._client.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1)
