"""The URL of a repository in an object store, in Triton's spellings."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from despina.core.errors import invalid, quote

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+]*)://(.*)", re.DOTALL)
_S3_ENDPOINT = re.compile(r"(https?://)([^/@]+)/|()([^/@]+:[0-9]+)/")
_FORMS = {
    "s3": "s3://BUCKET/PATH or s3://[https://]HOST:PORT/BUCKET/PATH",
    "gs": "gs://BUCKET/PATH",
    "as": "as://ACCOUNT/CONTAINER/PATH",
}
_NAME = re.compile(r"[A-Za-z0-9$][A-Za-z0-9._-]*")


@dataclass(frozen=True)
class StoreLocation:
    """The parts of a repository's URL in an object store."""

    url: str  # with no slash at its end
    scheme: str
    bucket: str  # or container
    prefix: str  # empty, or with a slash at its end
    host: str = ""  # S3's custom endpoint, or Azure's account
    literal_prefix: str = field(default="", compare=False)  # with the doubled slashes that it was written with

    def __str__(self) -> str:
        return self.url


def parse_location(repository: str | os.PathLike[str]) -> Path | StoreLocation:
    """Parses a --model-repository value into a folder's path or a store's location. Raises ServingError if neither."""
    text = os.fspath(repository)
    match = _URL.fullmatch(text)
    if not match:
        if re.match(r"(s3|gs|as):/", text):
            raise invalid(f"{quote(text)} lacks a slash; write SCHEME://, and give a URL as a string, not as a Path")
        return Path(text)
    scheme, rest, host = match[1], match[2].strip("/") + "/", ""
    if scheme not in _FORMS:
        forms = ", ".join(f"{each}://" for each in _FORMS)
        raise invalid(f"a model repository cannot be at {scheme}://; it is a folder, or starts with one of {forms}")
    if scheme == "s3" and (endpoint := _S3_ENDPOINT.match(rest)):
        host, rest = (endpoint[1] or "http://") + (endpoint[2] or endpoint[4]), rest[endpoint.end() :]
    elif scheme == "as":
        account, _, rest = rest.partition("/")
        host = account.removesuffix(".blob.core.windows.net")
    bucket, _, prefix = rest.lstrip("/").partition("/")
    # The text is not quoted: it may hold a password or a signature.
    if not _NAME.fullmatch(bucket) or (scheme == "as" and not _NAME.fullmatch(host)) or "?" in prefix:
        raise invalid(f"a repository in this store is given as {_FORMS[scheme]}, with credentials in the environment")
    url = single_slashes(text).rstrip("/")
    return StoreLocation(url, scheme, bucket, re.sub("/+", "/", prefix).lstrip("/"), host, prefix)


def single_slashes(url: str) -> str:
    """Returns a URL without doubled slashes, other than those after a scheme."""
    return re.sub("(?<!:)/+", "/", url)
