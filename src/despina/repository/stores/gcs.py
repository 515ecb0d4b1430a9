"""Google Cloud Storage."""

import os
from collections.abc import Iterator

import google.auth
import google.auth.exceptions
from google.cloud.storage import Client
from google.cloud.storage.retry import DEFAULT_RETRY

from despina.core.log import logger
from despina.repository.stores.location import StoreLocation
from despina.repository.stores.store import CONNECT_SECONDS, READ_SECONDS, StoredObject

_TIMEOUTS = {"timeout": (CONNECT_SECONDS, READ_SECONDS), "retry": DEFAULT_RETRY.with_timeout(CONNECT_SECONDS)}


class GcsBucket:
    """The `ObjectStore` for a Google Cloud Storage bucket."""

    def __init__(self, location: StoreLocation, key_file: str | None) -> None:
        client = _make_client(location, key_file)
        self._bucket = client.bucket(location.bucket)
        logger.info("%s is read from %s", location, client.api_endpoint)  # which the environment may have changed

    def list(self, prefix: str) -> Iterator[StoredObject]:
        for blob in self._bucket.list_blobs(prefix=prefix, **_TIMEOUTS):
            yield StoredObject(blob.name, blob.size, str(blob.generation), blob.content_encoding or "")

    def read(self, stored: StoredObject, start: int, length: int) -> bytes:
        blob = self._bucket.blob(stored.key, generation=int(stored.revision))
        end = start + length - 1
        # The store has checksums only for whole objects.
        return bytes(blob.download_as_bytes(start=start, end=end, raw_download=True, checksum=None, **_TIMEOUTS))

    def content_encoding(self, stored: StoredObject) -> str:
        return stored.encoding


def _make_client(location: StoreLocation, key_file: str | None) -> Client:
    """Returns a client with the key file's credentials, else the environment's, else none."""
    if key_file:
        return Client(project=None, credentials=google.auth.load_credentials_from_file(key_file)[0])
    if os.environ.get("STORAGE_EMULATOR_HOST"):
        return Client.create_anonymous_client()
    try:
        return Client(project=None, credentials=google.auth.default()[0])
    except google.auth.exceptions.DefaultCredentialsError:
        if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
            raise
    logger.warning("found no Google credentials, so %s is read as a public bucket", location)
    return Client.create_anonymous_client()
