"""Amazon S3, and stores that speak its protocol."""

import re
from collections.abc import Iterator

import boto3
import botocore
import botocore.config

from despina.core.log import logger
from despina.repository.stores.location import StoreLocation
from despina.repository.stores.store import ATTEMPTS, CONNECT_SECONDS, READ_SECONDS, StoredObject

_SESSION_ARGUMENTS = {
    "key_id": "aws_access_key_id",
    "secret_key": "aws_secret_access_key",
    "session_token": "aws_session_token",
    "region": "region_name",
    "profile": "profile_name",
}


class S3Bucket:
    """The `ObjectStore` for an S3 bucket, with credentials from `listed`, else boto3's own search, else none."""

    def __init__(self, location: StoreLocation, listed: dict[str, str] | None) -> None:
        given = listed or {}
        session = boto3.Session(**{name: given[key] for key, name in _SESSION_ARGUMENTS.items() if given.get(key)})
        is_anonymous = session.get_credentials() is None
        if is_anonymous:
            logger.warning("found no AWS credentials, so %s is read as a public bucket", location)
        config = botocore.config.Config(
            signature_version=botocore.UNSIGNED if is_anonymous else None,
            connect_timeout=CONNECT_SECONDS,
            read_timeout=READ_SECONDS,
            retries={"mode": "standard", "total_max_attempts": ATTEMPTS},
            max_pool_connections=64,
            s3={"addressing_style": "path"} if location.host else None,
        )
        self._client = session.client("s3", endpoint_url=location.host or None, config=config)
        self._bucket = location.bucket
        if not location.host:  # the environment or a profile may lead to another service's bucket of that name
            logger.info("%s is read from %s", location, re.sub(r"//.*@", "//", self._client.meta.endpoint_url))

    def list(self, prefix: str) -> Iterator[StoredObject]:
        for page in self._client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix):
            yield from (StoredObject(each["Key"], each["Size"], each["ETag"]) for each in page.get("Contents", ()))

    def read(self, stored: StoredObject, start: int, length: int) -> bytes:
        part = f"bytes={start}-{start + length - 1}"
        reply = self._client.get_object(Bucket=self._bucket, Key=stored.key, IfMatch=stored.revision, Range=part)
        return bytes(reply["Body"].read())

    def content_encoding(self, stored: StoredObject) -> str:
        reply = self._client.head_object(Bucket=self._bucket, Key=stored.key, IfMatch=stored.revision)
        return str(reply.get("ContentEncoding", ""))
