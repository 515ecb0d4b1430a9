"""Local servers for the three stores, each with credentials that keep its SDK from asking a metadata service."""

import base64
import contextlib
import http.client
import http.server
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import boto3
from azure.storage.blob import BlobServiceClient, ContentSettings
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage

from tests.support.installing import require
from tests.support.server import free_ports, wait_for

BUCKET = "bucket"
AWS = {
    "AWS_ACCESS_KEY_ID": "key",
    "AWS_SECRET_ACCESS_KEY": "secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


@contextlib.contextmanager
def _running(command, port, folder, **variables):
    def listens():
        assert process.poll() is None, (folder / "log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, env=os.environ | variables)
    try:
        wait_for(listens, f"{command[0]} to listen")
        yield
    finally:
        process.kill()
        process.wait()


class Emulator:
    """`put(key, content, encoding)` and `delete(key)` change the bucket; `url` and `variables` lead a server to it."""

    def __init__(self, url, variables, put, delete, port):
        self.url, self.variables, self.put, self.delete, self.port = url, variables, put, delete, port

    def upload(self, folder, prefix):
        for file in sorted(Path(folder).rglob("*")):
            if file.is_file():
                self.put(f"{prefix}/{file.relative_to(folder)}", file.read_bytes())


@contextlib.contextmanager
def s3(folder):
    (port,) = free_ports(1)
    with _running([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], port, folder, **AWS):
        session = boto3.Session("key", "secret", region_name="us-east-1")
        client = session.client("s3", endpoint_url=f"http://127.0.0.1:{port}")
        client.create_bucket(Bucket=BUCKET)
        yield Emulator(
            f"s3://127.0.0.1:{port}/{BUCKET}",
            AWS,
            lambda key, content, encoding="": client.put_object(
                Bucket=BUCKET, Key=key, Body=content, **{"ContentEncoding": encoding} if encoding else {}
            ),
            lambda key: client.delete_object(Bucket=BUCKET, Key=key),
            port,
        )


@contextlib.contextmanager
def gcs(folder):
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "-H", "127.0.0.1", "--port", str(port), "-M"]
    with _running(command, port, folder):
        address = f"http://127.0.0.1:{port}"
        client = storage.Client("project", AnonymousCredentials(), client_options={"api_endpoint": address})
        bucket = client.create_bucket(BUCKET)

        def put(key, content, encoding=None):
            blob = bucket.blob(key)
            blob.content_encoding = encoding
            blob.upload_from_string(content)

        yield Emulator(
            f"gs://{BUCKET}",
            {"STORAGE_EMULATOR_HOST": address},
            put,
            lambda key: bucket.blob(key).delete(),
            port,
        )


@contextlib.contextmanager
def azure(folder):
    require("azurite-blob")
    port, key = free_ports(1)[0], base64.b64encode(b"a key for the tests").decode()
    flags = f"--blobHost 127.0.0.1 --blobPort {port} --disableTelemetry --skipApiVersionCheck --inMemoryPersistence"
    with _running(["azurite-blob", *flags.split()], port, folder, AZURITE_ACCOUNTS=f"account:{key}"):
        connection = f"AccountName=account;AccountKey={key};BlobEndpoint=http://127.0.0.1:{port}/account"
        container = BlobServiceClient.from_connection_string(connection).create_container(BUCKET)
        yield Emulator(
            f"as://account/{BUCKET}",
            {"AZURE_STORAGE_CONNECTION_STRING": connection},
            lambda key, content, encoding=None: container.upload_blob(
                key, content, overwrite=True, content_settings=ContentSettings(content_encoding=encoding)
            ),
            container.delete_blob,
            port,
        )


class Proxy(http.server.ThreadingHTTPServer):
    """Stands before a store. `fault(path, headers)` may say "deny" or "cut", and may block."""

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.store_port, self.requests, self.fault = port, [], lambda path, headers: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.socket.close()

    def downloads(self):
        return [path for path, _ in self.requests if "?" not in path]


class _Forwarder(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        fault = self.server.fault(self.path, self.headers)
        if fault == "deny":
            status, headers = 403, {}
            body = b"<Error><Code>AccessDenied</Code><Message>the role has expired</Message></Error>"
        else:
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.store_port)) as connection:
                connection.request("GET", self.path, headers=dict(self.headers))
                response = connection.getresponse()
                status, headers, body = response.status, dict(response.headers), response.read()
        with contextlib.suppress(OSError):
            self.send_response_only(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    def log_message(self, *arguments):
        pass
