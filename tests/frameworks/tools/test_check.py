"""`despina check` on models whose frameworks have to be installed."""

import json
import os

from tests.e2e.tools.check_command import Checked
from tests.support.installing import CHECKOUT
from tests.support.repositories import write_model


def test_a_language_models_options_are_checked(tmp_path):
    write_model(tmp_path, "chat", "max_batch_size: 4", {"model.yaml": "max_num_seq: 1\nmodel: ./weights\n"})
    write_model(tmp_path, "batched", "max_batch_size: 4", {"model.yaml": "model: org/name\ntask: generate\n"})
    write_model(tmp_path, "unknown", "max_batch_size: 4", {"model.yaml": "model: org/name\n"})
    checked = Checked(tmp_path)
    checked.expect("batched", "config.pbtxt:1 makes its own batches")
    checked.expect("unknown")
    checked.expect("chat", "model.yaml:2 no folder './weights'")
    checked.expect("chat", "model.yaml:1 write 'max_num_seqs'", severity="warning")


def test_a_local_models_task_is_checked(tmp_path):
    for name in ("BertModel", "BertForTokenClassification"):
        config = {"architectures": [name], "model_type": "bert", "vocab_size": 9}
        write_model(tmp_path, name, "max_batch_size: 4", {"model.yaml": "model: ./", "config.json": json.dumps(config)})
    errors = [each for each in Checked(tmp_path).document["findings"] if each["severity"] == "error"]
    assert len(errors) == 1 and "a model for token classification" in errors[0]["message"]


def test_the_examples_have_no_faults_but_the_files_that_their_scripts_make():
    folders = [CHECKOUT / "examples/quickstart", CHECKOUT / "bench/workloads", *CHECKOUT.glob("examples/*/models")]
    checked = Checked(*folders)
    expected = ("no version folder", "'minilm', which would not load", "no backend 'spelling'", "no backend 'scale'")
    findings = [each for each in checked.document["findings"] if each["severity"] != "note"]
    without_config = ("running_sum", "large_table")  # their benchmarks write it
    findings = [each for each in findings if each["model"] not in without_config]
    assert [each for each in findings if not any(words in each["message"] for words in expected)] == []
    assert sum(checked.ok.values()) > 12


def test_a_gguf_model_may_be_named_in_each_of_its_ways(tmp_path):
    names = {"local": "m.gguf", "tagged": "org/name:Q8_0", "remote": "org/name/m.gguf", "missing": "./other.gguf"}
    for name, model in names.items():
        write_model(tmp_path, name, None, {"model.yaml": f"model: {model}\n", "m.gguf": ""})
    checked = Checked(tmp_path)
    assert [name for name in names if not checked.ok[name]] == ["missing"]
    checked.expect("missing", "model.yaml:1 no file './other.gguf'")


def test_a_quantized_model_without_its_extra_names_the_pip_command(tmp_path):
    files = {"plain": "org/name\ntask: generate", "int8": "org/name\nquantization: int8", "gguf": "org/name:Q8_0"}
    for name, text in files.items():
        write_model(tmp_path / "models", name, None, {"model.yaml": f"model: {text}\n"})
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['openvino'] = None")
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    checked = Checked(tmp_path / "models", env={**os.environ, "PYTHONPATH": path})
    checked.expect("plain")
    for name in ("int8", "gguf"):
        checked.expect(name, "model.yaml:None needs openvino; pip install 'despina[quantized]'")
