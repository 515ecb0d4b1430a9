"""Downloads, from a stand-in for the Hub or for a mirror of it."""

import hashlib
import http.server
import json
import os
import shutil
import threading
from pathlib import Path
from urllib.parse import urlsplit

import huggingface_hub
import pytest

from despina.backend import BackendError
from despina.runtime.backends.llm.hub import locate_model, locate_with_modules
from despina.runtime.backends.llm.options import LlmOptions
from tests.frameworks.hub.tiny_encoders import write_files
from tests.frameworks.llm.tiny_models import generated_text, llm_model, save_tiny

COMMIT, OTHER = "a" * 40, "b" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    """A model's name says how it is served."""

    def do_GET(self):
        match urlsplit(self.path).path.split("/")[1:]:
            case ["api", "models", _, "absent", *_]:
                self.answer(404, {}, X_Error_Code="RepoNotFound")
            case ["api", "models", _, name, "tree", revision]:
                listed = [{"type": "file", "path": file, "size": 1, "oid": COMMIT} for file in self.files(name)]
                self.answer(200, listed) if name == "whole" or revision == "main" else self.answer(404, {})
            case ["api", "models", _, name, *_]:
                self.answer(200, {"id": f"org/{name}", "sha": OTHER if name == "stale" else COMMIT})
            case [_, name, "resolve", _, *parts]:
                file = "/".join(parts)
                data = (self.server.folder / file).read_bytes()
                commit = OTHER if (name, file) == ("moving", "config.json") else COMMIT
                self.answer(200, data, ETag=hashlib.sha256(data).hexdigest(), X_Repo_Commit=commit)
            case _:
                self.answer(404, {})

    def do_HEAD(self):
        self.do_GET()

    def files(self, name):
        found = [file.relative_to(self.server.folder) for file in self.server.folder.rglob("*") if file.is_file()]
        return [str(file) for file in found if (name, file.stem) != ("hollow", "model")]

    def answer(self, status, body, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(data)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(data * (self.command == "GET"))

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("weights"), "llama")


@pytest.fixture(scope="module")
def server(serve_for_module, weights, tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    for name in ("whole", "stale", "unlisted", "moving", "hollow", "absent"):
        llm_model(repository, name, f"model: org/{name}")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.folder = weights
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": tmp_path_factory.mktemp("home")}
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | variables
        yield serve_for_module(repository, "--exit-on-error=false", "--isolation=thread", env=environment)
        hub.shutdown()


@pytest.mark.parametrize("name", ["whole", "stale", "unlisted"])
def test_a_mirror_needs_only_to_serve_the_branch(server, weights, name):
    reply = server.post(f"/v2/models/{name}/generate", {"text_input": "Hello", "max_tokens": 4})
    assert reply.json().get("text_output") == generated_text(weights, "Hello", 4), server.log


@pytest.mark.parametrize(
    "message",
    [
        "'org/moving' changed during its download",
        "'org/hollow' has no weights for transformers",
        "'org/absent' is neither a folder nor a model on the Hugging Face Hub",
    ],
)
def test_a_failed_download_names_its_cause(server, message):
    assert message in server.log


@pytest.mark.parametrize("revision", [None, COMMIT])
def test_offline_the_cache_needs_only_what_from_pretrained_reads(weights, tmp_path, monkeypatch, revision):
    files = shutil.copytree(weights, tmp_path / "files")
    (files / "LICENSE.txt").write_text("terms")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.folder, endpoint = files, f"http://127.0.0.1:{hub.server_port}"
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        where = {"cache_dir": tmp_path / "cache", "endpoint": endpoint, "token": False}
        cached = Path(huggingface_hub.snapshot_download("org/whole", ignore_patterns="LICENSE.txt", **where))
        hub.shutdown()
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", endpoint)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    options = LlmOptions(model="org/whole", revision=revision, download_dir=str(tmp_path / "cache"))

    def locate(with_weights=True):
        return locate_model("org/whole", options, tmp_path, with_weights)

    assert locate() == locate(with_weights=False) == cached

    (cached / "model.safetensors").rename(cached / "model-1.safetensors")
    index = {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}
    (cached / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(BackendError, match="cannot download 'org/whole'"):
        locate()
    (cached / "model-2.safetensors").touch()
    assert locate() == cached


@pytest.mark.parametrize("name", ["org/whole", "org/unlisted"])
@pytest.mark.parametrize("first", [["config.json", "model.safetensors"], ["query_0_Transformer/model.safetensors"]])
def test_the_folders_of_an_embedders_modules_are_downloaded_and_no_others(tmp_path, monkeypatch, name, first):
    listed = {"modules.json": [{"path": path} for path in ("", "1_Pooling", "2_Dense", "3_Dense", "4_Normalize")]}
    wanted = [
        *first,
        "tokenizer.json",
        "1_Pooling/config.json",
        "2_Dense/model.safetensors",
        "3_Dense/pytorch_model.bin",
    ]
    others = ["2_Dense/pytorch_model.bin", "onnx/config.json", "onnx/model.onnx", "own.py"]
    files = write_files(tmp_path / "files", listed | {file: {} for file in wanted + others})
    options = LlmOptions(model=name, download_dir=str(tmp_path / "cache"))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.folder, endpoint = files, f"http://127.0.0.1:{hub.server_port}"
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", endpoint)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        folder = locate_with_modules(options, tmp_path)
        hub.shutdown()
    assert {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()} == {*wanted, *listed}
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert locate_with_modules(options, tmp_path) == folder
