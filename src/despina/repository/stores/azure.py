"""Azure Blob Storage."""

import os
from collections.abc import Iterator
from typing import Any

from azure.core import MatchConditions
from azure.identity import DefaultAzureCredential, ManagedIdentityCredential
from azure.storage.blob import ContainerClient, LinearRetry

from despina.core.errors import invalid, quote
from despina.core.log import logger
from despina.repository.stores.location import Location
from despina.repository.stores.store import ATTEMPTS, CONNECT_SECONDS, READ_SECONDS, StoredObject


class Bucket:
    def __init__(self, location: Location, listed: dict[str, str] | None) -> None:
        patience: dict[str, Any] = {
            "connection_timeout": CONNECT_SECONDS,
            "read_timeout": READ_SECONDS,
            "retry_policy": LinearRetry(backoff=1, retry_total=ATTEMPTS - 1, random_jitter_range=1),
        }
        if listed is None and (connection := os.environ.get("AZURE_STORAGE_CONNECTION_STRING")):
            self._container = ContainerClient.from_connection_string(connection, location.bucket, **patience)
            return
        given = _from_environment() if listed is None else listed
        account = given.get("account_str") or location.host
        url = f"https://{account}.blob.core.windows.net"
        self._container = ContainerClient(url, location.bucket, _credential(location, account, given), **patience)

    def list(self, prefix: str) -> Iterator[StoredObject]:
        for blob in self._container.list_blobs(name_starts_with=prefix or None, include=["metadata"]):
            is_folder = (blob.metadata or {}).get("hdi_isfolder") == "true"  # in a hierarchical account
            yield StoredObject(blob.name + "/" * is_folder, blob.size, blob.etag)

    def read(self, stored: StoredObject, start: int, length: int) -> bytes:
        download = self._container.download_blob(
            stored.key, start, length, etag=stored.revision, match_condition=MatchConditions.IfNotModified
        )
        return bytes(download.readall())


def _from_environment() -> dict[str, str]:
    variables = {"account_str": "ACCOUNT", "account_key": "KEY", "client_id": "CLIENT_ID", "auth_type": "AUTH_TYPE"}
    return {key: os.environ.get(f"AZURE_STORAGE_{variable}", "") for key, variable in variables.items()}


def _credential(location: Location, account: str, given: dict[str, str]) -> Any:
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
