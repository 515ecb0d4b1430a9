"""What is asked of an object store, and how one is opened."""

import importlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from despina.core.errors import Code, ServingError, invalid, listing
from despina.repository.stores.location import StoreLocation, single_slashes

# Short, so that an outage is reported within a minute. The SDKs' own defaults wait for up to ten.
CONNECT_SECONDS = 5
READ_SECONDS = 20
ATTEMPTS = 3

CREDENTIALS_VARIABLE = "TRITON_CLOUD_CREDENTIAL_PATH"
# By scheme: the pip extra, which is also the name of the module here, and that module's class.
_DRIVERS = {"s3": ("s3", "S3Bucket"), "gs": ("gcs", "GcsBucket"), "as": ("azure", "AzureContainer")}
_FIELDS = {
    "s3": ("key_id", "secret_key", "session_token", "region", "profile"),
    "as": ("account_str", "account_key", "auth_type", "client_id"),
}


@dataclass(frozen=True)
class StoredObject:
    """One object in a store's listing."""

    key: str
    size: int
    revision: str  # changes whenever the content does
    encoding: str = ""  # its Content-Encoding, if the listing has that


class ObjectStore(Protocol):
    """Read access to one bucket. Called from many threads; raises whatever its SDK does."""

    def list(self, prefix: str) -> Iterator[StoredObject]:
        """Yields the objects whose keys start with `prefix`. A key that ends in a slash stands for a folder."""

    def read(self, stored: StoredObject, start: int, length: int) -> bytes:
        """Returns a range of the stored bytes of an object's listed revision. Raises an error if that is gone."""

    def content_encoding(self, stored: StoredObject) -> str:
        """Returns an object's Content-Encoding, or "". It may cost a request."""


def open_store(location: StoreLocation) -> ObjectStore:
    """Imports the SDK for the location's scheme, and returns its bucket. Raises ServingError if the SDK is missing."""
    extra, class_name = _DRIVERS[location.scheme]
    try:
        module = importlib.import_module(f"despina.repository.stores.{extra}")
    except ImportError as error:
        fix = f"pip install 'despina[{extra}]'"
        raise ServingError(Code.UNSUPPORTED, f"{location} needs a package that is missing ({error}); {fix}") from None
    store: ObjectStore = getattr(module, class_name)(location, credentials_from_file(location))
    return store


def credentials_from_file(location: StoreLocation) -> Any:
    """Returns the entry of Triton's credentials file whose key is the longest prefix of the URL, or None."""
    if not (file := os.environ.get(CREDENTIALS_VARIABLE)):
        return None
    subject, kind = f"{CREDENTIALS_VARIABLE} names {file}, which", str if location.scheme == "gs" else dict
    try:
        listed = json.loads(Path(file).read_bytes())
    except OSError as error:
        raise invalid(f"{subject} cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise invalid(f"{subject} is not JSON: {error}") from None
    by_prefix = listed.get(location.scheme, {}) if isinstance(listed, dict) else None
    if not (isinstance(by_prefix, dict) and all(isinstance(each, kind) for each in by_prefix.values())):
        value = '"KEY FILE"' if kind is str else "{...}"
        raise invalid(f'{subject} must have the form {{"{location.scheme}": {{"URL PREFIX": {value}}}}}')
    prefixes = [prefix for prefix in by_prefix if f"{location.url}/".startswith(single_slashes(prefix))]
    entry = by_prefix[max(prefixes, key=len)] if prefixes else None
    if isinstance(entry, dict) and (fault := _credentials_problem(entry, _FIELDS[location.scheme])):
        raise invalid(f"{subject} has an entry for {location} with {fault}")
    return entry


def _credentials_problem(entry: dict[str, object], fields: tuple[str, ...]) -> str:
    """Returns what is wrong with an entry, or "". An SDK would ignore it, and use the machine's own credentials."""
    given = {field: entry[field] for field in fields if entry.get(field)}
    if entry and not set(entry) & set(fields):
        return f"none of the fields {listing(fields)}"
    if ("key_id" in given) != ("secret_key" in given):
        return "only one of key_id and secret_key"
    not_strings = [field for field, value in given.items() if not isinstance(value, str)]
    return f"a value for {not_strings[0]} that is not a string" if not_strings else ""
