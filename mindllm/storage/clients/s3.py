"""OBS and other stores through the S3 protocol."""

import os
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import boto3
import botocore.session
from boto3.exceptions import RetriesExceededError, S3UploadFailedError
from boto3.s3.transfer import TransferConfig
from botocore import exceptions
from botocore.config import Config

from mindllm.errors import UserError
from mindllm.storage.clients.base import Fault, NoAccess, Version

PART_BYTES = 32 << 20
ATTEMPTS = 3  # of one request or part, before the whole file is tried again

_KEYS = (
    ("OBS_ACCESS_KEY_ID", "OBS_SECRET_ACCESS_KEY", "OBS_SECURITY_TOKEN"),
    ("S3_ACCESS_KEY_ID", "S3_SECRET_ACCESS_KEY", "S3_SESSION_TOKEN"),
    ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
)
_METADATA_PROVIDERS = ("iam-role", "container-role")


class S3Client:
    def __init__(self, scheme: str) -> None:
        try:
            self.s3 = _connect(scheme)
        except (exceptions.BotoCoreError, ValueError) as error:
            raise UserError(f"Cannot set up {scheme}:// from the environment and ~/.aws: {error}") from None
        self._transfer = TransferConfig(multipart_threshold=PART_BYTES, multipart_chunksize=PART_BYTES)

    def list(self, prefix: str, wanted: Callable[[str], bool]) -> dict[str, Version]:
        bucket, key = _split(prefix)
        root = f"{prefix.partition(':')[0]}://{bucket}/"
        # Paging by marker, since a server that does not know continuation tokens would seem to end at 1,000 keys.
        pages = self.s3.get_paginator("list_objects").paginate(Bucket=bucket, Prefix=key)
        found = ((root + entry["Key"], entry) for page in pages for entry in page.get("Contents", ()))
        return {url: _version(entry) for url, entry in found if not url.endswith("/") and wanted(url)}

    def beneath(self, folder: str) -> Sequence[str]:
        return tuple(self.list(f"{folder}/", lambda url: True))

    def download(self, url: str, path: Path) -> None:
        self.s3.download_file(*_split(url), str(path), Config=self._transfer)

    def read(self, url: str, start: int, size: int) -> bytes:
        bucket, key = _split(url)
        return self.s3.get_object(Bucket=bucket, Key=key, Range=f"bytes={start}-{start + size - 1}")["Body"].read()

    def upload(self, path: Path, url: str) -> None:
        self.s3.upload_file(str(path), *_split(url), Config=self._transfer)

    def copy(self, url: str, target: str) -> None:
        bucket, key = _split(url)
        self.s3.copy({"Bucket": bucket, "Key": key}, *_split(target), Config=self._transfer)

    def delete(self, url: str) -> None:
        bucket, key = _split(url)
        self.s3.delete_object(Bucket=bucket, Key=key)

    def fault(self, error: BaseException) -> Fault | None:
        if isinstance(error, S3UploadFailedError) and error.__context__:
            return self.fault(error.__context__)
        if isinstance(error, exceptions.ClientError):
            code, status = error.response["Error"].get("Code"), error.response["ResponseMetadata"]["HTTPStatusCode"]
            cause = f"the store answers {status}" + (f" {code}" if code and code != str(status) else "")
            return Fault(cause, 408 if code in ("RequestTimeout", "IncompleteBody", "NoSuchUpload") else status)
        if isinstance(error, exceptions.BotoCoreError | RetriesExceededError):
            return Fault(f"no answer from {self.s3.meta.endpoint_url} ({type(error).__name__})")
        return None


def credential_session(keys: tuple[tuple[str, str, str], ...] = _KEYS) -> Any:
    """Keys come from the environment or the credentials file. A metadata service is asked only on request."""
    session = botocore.session.get_session()
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
        for name in _METADATA_PROVIDERS:
            session.get_component("credential_provider").remove(name)
    for names in keys:
        key, secret, token = (os.environ.get(name, "").strip() for name in names)
        if bool(key) != bool(secret):
            raise UserError(f"Only one of {names[0]} and {names[1]} is set. Set both.")
        if key:
            session.set_credentials(key, secret, token or None)
            break
    return session


def _connect(scheme: str) -> Any:
    endpoint = _endpoint()
    if scheme == "obs" and not endpoint:
        raise NoAccess("obs:// needs an endpoint. Set S3_ENDPOINT, for example to obs.cn-north-4.myhuaweicloud.com.")
    session = credential_session(_KEYS if endpoint else _KEYS[-1:])
    if session.get_credentials() is None:
        raise NoAccess(
            f"There are no credentials for {scheme}://. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, which serve "
            "for OBS too, or write them to ~/.aws/credentials."
        )
    region, options = session.get_config_variable("region"), {}
    labels = (urlsplit(endpoint or "").hostname or "").split(".")
    if labels[0] == "obs" and len(labels) > 2:  # obs.REGION.DOMAIN, which refuses a bucket named in the path
        region = labels[1]
        options = {"addressing_style": session.get_scoped_config().get("s3", {}).get("addressing_style", "virtual")}
    config = Config(
        s3=options,
        signature_version="s3v4",
        defaults_mode="legacy",  # `auto` would ask the metadata service for the region
        request_checksum_calculation="when_required",  # the newer checksums are Amazon's own
        response_checksum_validation="when_required",
        retries={"mode": "standard", "total_max_attempts": ATTEMPTS},
        connect_timeout=5,
        max_pool_connections=80,
    )
    verify = False if _is_off("S3_VERIFY_SSL") else None
    return boto3.Session(botocore_session=session).client(
        "s3", endpoint_url=endpoint, region_name=region or "us-east-1", verify=verify, config=config
    )


def _endpoint() -> str | None:
    given = (os.environ.get(name, "").strip() for name in ("S3_ENDPOINT", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"))
    if not (endpoint := next(filter(None, given), None)):
        return None
    if "@" in endpoint:
        raise UserError("The store's endpoint must hold no credentials. Put them in the environment.")
    return endpoint if "://" in endpoint else f"{'http' if _is_off('S3_USE_HTTPS') else 'https'}://{endpoint}"


def _is_off(name: str) -> bool:
    return os.environ.get(name, "").strip().lower() in ("0", "false")


def _split(url: str) -> tuple[str, str]:
    bucket, _, key = url.partition("://")[2].partition("/")
    return bucket, key


def _version(entry: dict[str, Any]) -> Version:
    """Times may come in whole seconds. The ETag fills the fraction, and tells apart two versions of one second."""
    fraction = zlib.crc32(entry.get("ETag", "").encode()) % 10**6  # Not every disk keeps nanoseconds.
    return Version(entry["Size"], int(entry["LastModified"].timestamp()) * 10**9 + fraction * 1000)
