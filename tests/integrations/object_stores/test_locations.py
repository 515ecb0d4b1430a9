import json
import sys
from pathlib import Path

import pytest

from despina.core.errors import ServingError
from despina.repository.stores.location import parse_location
from despina.repository.stores.store import credentials_from_file, open_store


@pytest.mark.parametrize(
    ("url", "host", "bucket", "prefix"),
    [
        ("s3://b", "", "b", ""),
        ("s3://my.bucket/a/b c/", "", "my.bucket", "a/b c/"),
        ("s3://minio:9000/b/a", "http://minio:9000", "b", "a/"),
        ("s3://https://s3.example.com:443/b", "https://s3.example.com:443", "b", ""),
        ("s3://https://s3.example.com/b/a", "https://s3.example.com", "b", "a/"),
        ("s3://b/at:12/a", "", "b", "at:12/a/"),
        ("s3:///b//a///c//", "", "b", "a/c/"),
        ("s3://https://minio:9000//b//a", "https://minio:9000", "b", "a/"),
        ("as://account//container//a", "account", "container", "a/"),
        ("gs://b/a", "", "b", "a/"),
        ("as://account/container/a", "account", "container", "a/"),
        ("as://account.blob.core.windows.net/container", "account", "container", ""),
    ],
)
def test_the_forms_of_a_url(url, host, bucket, prefix):
    location = parse_location(url)
    assert (location.host, location.bucket, location.prefix) == (host, bucket, prefix)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("s3://", "s3://BUCKET/PATH"),
        ("s3://minio:9000", "HOST:PORT/BUCKET"),
        ("s3://user:hunter2@minio:9000/b", "credentials in the environment"),
        ("as://account", "ACCOUNT/CONTAINER"),
        ("as://account/c/a?sig=hunter2", "credentials in the environment"),
        ("https://example.com/models", "one of s3://, gs://, as://"),
        (Path("s3://b/a"), "as a string"),
    ],
)
def test_a_wrong_url_is_explained_and_no_secret_is_repeated(given, words):
    with pytest.raises(ServingError, match=words) as failure:
        parse_location(given)
    assert "hunter2" not in failure.value.message


def test_a_missing_sdk_names_its_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "despina.repository.stores.s3", raising=False)
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(ServingError, match=r"pip install 'despina\[s3\]'"):
        open_store(parse_location("s3://b"))


@pytest.mark.parametrize(
    ("content", "words"),
    [(None, "cannot be read"), ("{", "not JSON"), ("[]", "must have the form"), (json.dumps({"s3": {"": 1}}), "form")],
)
def test_a_wrong_file_of_credentials(tmp_path, monkeypatch, content, words):
    if content:
        (tmp_path / "file").write_text(content)
    monkeypatch.setenv("TRITON_CLOUD_CREDENTIAL_PATH", str(tmp_path / "file"))
    with pytest.raises(ServingError, match=words):
        open_store(parse_location("s3://b"))


@pytest.mark.parametrize(
    ("url", "entry", "words"),
    [
        ("s3://b", {"access_key_id": "k", "secret_access_key": "hunter2"}, "none of the fields 'key_id', "),
        ("s3://b", {"secret_key": "hunter2"}, "only one of key_id and secret_key"),
        ("s3://b", {"key_id": 1, "secret_key": "hunter2"}, "key_id that is not a string"),
        ("as://a/c", {"key": "hunter2"}, "none of the fields 'account_str', "),
    ],
)
def test_a_mistaken_entry_does_not_give_way_to_other_credentials(tmp_path, monkeypatch, url, entry, words):
    (tmp_path / "file").write_text(json.dumps({url[:2]: {"": entry}}))
    monkeypatch.setenv("TRITON_CLOUD_CREDENTIAL_PATH", str(tmp_path / "file"))
    with pytest.raises(ServingError, match=words) as failure:
        credentials_from_file(parse_location(url))
    assert "hunter2" not in failure.value.message
