"""Azure Blob Storage."""

import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from azure.core import MatchConditions
from azure.identity import DefaultAzureCredential, ManagedIdentityCredential
from azure.storage.blob import ContainerClient, LinearRetry

from despina.core.errors import ServingError, invalid, quote
from despina.core.log import logger
from despina.repository.stores.location import StoreLocation
from despina.repository.stores.store import ATTEMPTS, CONNECT_SECONDS, CREDENTIALS_VARIABLE, READ_SECONDS, StoredObject

_CONNECTION = "AZURE_STORAGE_CONNECTION_STRING"


class AzureContainer:
    """The `ObjectStore` for a container of the account that the URL names. Refuses credentials for another account."""

    def __init__(self, location: StoreLocation, listed: dict[str, str] | None) -> None:
        timeouts: dict[str, Any] = {
            "connection_timeout": CONNECT_SECONDS,
            "read_timeout": READ_SECONDS,
            "retry_policy": LinearRetry(backoff=1, retry_total=ATTEMPTS - 1, random_jitter_range=1),
        }
        given = _credentials_from_environment() if listed is None else listed
        if listed is None and (connection := os.environ.get(_CONNECTION)):
            self._container = ContainerClient.from_connection_string(connection, location.bucket, **timeouts)
            owner = _account_of(self._container, connection)
            if _is_account(location, owner):
                return
            if not (given["account_key"] or given["auth_type"]):
                raise _wrong_account_error(location, _CONNECTION, owner)
        account = given.get("account_str") or location.host
        if not _is_account(location, account):
            source = "AZURE_STORAGE_ACCOUNT" if listed is None else f"its entry in {CREDENTIALS_VARIABLE}"
            raise _wrong_account_error(location, source, account)
        url = f"https://{account}.blob.core.windows.net"
        self._container = ContainerClient(url, location.bucket, _make_credential(location, account, given), **timeouts)

    def list(self, prefix: str) -> Iterator[StoredObject]:
        for blob in self._container.list_blobs(name_starts_with=prefix or None, include=["metadata"]):
            is_folder = (blob.metadata or {}).get("hdi_isfolder") == "true"  # in a hierarchical account
            encoding = blob.content_settings.content_encoding or ""
            yield StoredObject(blob.name + "/" * is_folder, blob.size, blob.etag, encoding)

    def read(self, stored: StoredObject, start: int, length: int) -> bytes:
        revision: dict[str, Any] = {"etag": stored.revision, "match_condition": MatchConditions.IfNotModified}
        # Left alone, the SDK unpacks each range by itself.
        return bytes(self._container.download_blob(stored.key, start, length, decompress=False, **revision).readall())

    def content_encoding(self, stored: StoredObject) -> str:
        return stored.encoding


def _account_of(container: ContainerClient, connection: str) -> str:
    """Returns the account that a connection string leads to. It is empty for a custom domain with only a signature."""
    endpoint = urlsplit(str(container.url))
    if ".blob.core." in endpoint.netloc:
        return endpoint.netloc.partition(".")[0].removesuffix("-secondary")
    if named := re.search(r"(?:^|;)AccountName=([^;]+)", connection, re.IGNORECASE):
        return named[1]
    return endpoint.path.rpartition("/")[0].strip("/")  # as an emulator has it, before the container


def _is_account(location: StoreLocation, account: str) -> bool:
    return account.partition(".")[0].lower() == location.host.partition(".")[0].lower()


def _wrong_account_error(location: StoreLocation, source: str, account: str) -> ServingError:
    if not account:
        return invalid(f"{source} names no account; if it is for {location}, add AccountName={location.host} to it")
    problem = f"{location} is in the account {quote(location.host)}, but {source} is for {quote(account)}"
    return invalid(f"{problem}; correct one of them, or give each account its own entry in {CREDENTIALS_VARIABLE}")


def _credentials_from_environment() -> dict[str, str]:
    variables = {"account_str": "ACCOUNT", "account_key": "KEY", "client_id": "CLIENT_ID", "auth_type": "AUTH_TYPE"}
    return {key: os.environ.get(f"AZURE_STORAGE_{variable}", "") for key, variable in variables.items()}


def _make_credential(location: StoreLocation, account: str, given: dict[str, str]) -> Any:
    """Returns the SDK's credential for the configured auth_type, or None to read a public container."""
    kind, client_id = given.get("auth_type") or "key", given.get("client_id") or None
    if kind == "managed_identity":
        return ManagedIdentityCredential(client_id=client_id)
    if kind == "default":
        return DefaultAzureCredential(**({"managed_identity_client_id": client_id} if client_id else {}))
    if kind != "key":
        raise invalid(f"AZURE_STORAGE_AUTH_TYPE must be key, managed_identity or default, got {quote(kind)}")
    if key := given.get("account_key"):
        return {"account_name": account, "account_key": key}
    logger.warning("AZURE_STORAGE_KEY and AZURE_STORAGE_AUTH_TYPE are not set, so %s is read as public", location)
    return None
