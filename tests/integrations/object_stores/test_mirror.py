"""What the local copy of a store holds, without a server."""

import contextlib
import gzip
import random
import uuid

import pytest

from despina.core.errors import ServingError
from despina.repository.stores.location import parse_location
from despina.repository.stores.mirror import Mirror
from tests.integrations.object_stores import emulators


@pytest.fixture(params=["s3", "gcs", "azure"])
def store(request, emulator, monkeypatch):
    store = emulator(request.param)
    for name, value in store.variables.items():
        monkeypatch.setenv(name, value)
    return store


def mirrored(url):
    """Returns the files of each model at `url`."""
    with contextlib.closing(Mirror(parse_location(url), follows=True, settle_seconds=0)) as mirror:
        mirror.refresh()
        for model in mirror.models():
            model.fetch("")
        return {m.name: {f.name: f.read_bytes() for f in m.path.rglob("*") if f.is_file()} for m in mirror.models()}


@pytest.mark.parametrize("kind", ["s3", "gcs", "azure"])
def test_an_empty_bucket_is_an_empty_repository_that_can_fill(kind, tmp_path, monkeypatch):
    with getattr(emulators, kind)(tmp_path) as store:
        for name, value in store.variables.items():
            monkeypatch.setenv(name, value)
        with contextlib.closing(Mirror(parse_location(store.url), follows=False, settle_seconds=0)) as mirror:
            mirror.refresh()
            assert mirror.models() == []
            store.put("m/config.pbtxt", b"")
            mirror.refresh()
            assert [model.name for model in mirror.models()] == ["m"]


@pytest.mark.parametrize("marker", ["/", "/.keep", "/README", "", "_$folder$"])
def test_a_lone_marker_is_an_empty_repository(store, marker):
    prefix = uuid.uuid4().hex
    store.put(f"{prefix}/models{marker}", b"")
    assert mirrored(f"{store.url}/{prefix}/models") == {}
    with pytest.raises(ServingError, match="does not exist"):
        mirrored(f"{store.url}/{prefix}/model")


def test_doubled_slashes_count_as_one_unless_the_keys_have_them(store):
    prefix = uuid.uuid4().hex
    store.put(f"{prefix}/models/m/config.pbtxt", b"single")
    assert mirrored(f"{store.url}//{prefix}///models//") == {"m": {"config.pbtxt": b"single"}}
    store.put(f"{prefix}//other/m/config.pbtxt", b"doubled")
    assert mirrored(f"{store.url}/{prefix}//other") == {"m": {"config.pbtxt": b"doubled"}}


def test_content_encoding_is_undone_but_a_gzip_file_stays_one(store):
    # The emulator of GCS ignores ranges.
    weights = random.Random(1).randbytes(1000 if store.url.startswith("gs:") else 9 * 2**20)
    archive = gzip.compress(b"tar")
    files = {  # what is stored, its Content-Encoding, and what the model is to find
        "config.pbtxt": (gzip.compress(b"config"), "gzip", b"config"),
        "weights": (gzip.compress(weights, 1), "gzip", weights),
        "labelled.tar.gz": (archive, "gzip", archive),
        "twice.tar.gz": (gzip.compress(archive), "gzip", archive),
        "unlabelled": (archive, "", archive),
        "mislabelled": (b"plain", "gzip", b"plain"),
    }
    prefix = uuid.uuid4().hex
    for name, (stored, encoding, _) in files.items():
        store.put(f"{prefix}/m/{name}", stored, encoding or None)
    found = mirrored(f"{store.url}/{prefix}")["m"]
    assert [name for name, (*_, expected) in files.items() if found[name] != expected] == []
