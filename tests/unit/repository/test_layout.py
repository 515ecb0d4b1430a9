"""Models, versions, backends and model files, as they are found on disk."""

from pathlib import Path

import pytest

from despina.core.errors import ServingError
from despina.repository.config.faults import ConfigError
from despina.repository.layout import find_models


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_models_are_sorted_and_litter_is_ignored(tmp_path, monkeypatch):
    touch(tmp_path / "one", "b/1/model.py", "a/1/model.py", "README.md", ".DS_Store", "__MACOSX/a/._config.pbtxt")
    touch(tmp_path / "one", ".ipynb_checkpoints/x", ".git/HEAD", "lost+found/x", "$RECYCLE.BIN/x", "@eaDir/x")
    touch(tmp_path / "two", "a/1/model.py")
    monkeypatch.chdir(tmp_path)
    found = find_models([Path("one"), Path("two"), tmp_path / "two/../one"])
    assert [(model.name, model.path) for model in found] == [
        ("a", tmp_path / "one/a"),
        ("a", tmp_path / "two/a"),
        ("b", tmp_path / "one/b"),
    ]


@pytest.mark.parametrize(("name", "phrase"), [("absent", "does not exist"), ("file", "is a file")])
def test_a_repository_that_is_no_folder(tmp_path, monkeypatch, name, phrase):
    touch(tmp_path, "file")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ServingError, match=phrase):
        find_models([Path(name)])


@pytest.mark.parametrize("files", [["config.pbtxt", "1/weights", "warmup/x"], ["1/model.onnx"]])
def test_a_model_folder_given_as_the_repository(tmp_path, files):
    touch(tmp_path / "resnet", *files)
    with pytest.raises(ServingError, match=f"pass its parent, {tmp_path}$"):
        find_models([tmp_path / "resnet"])


@pytest.mark.parametrize(("files", "names"), [(["config.pbtxt", "1/1/model.py"], ["1"]), (["config.pbtxt"], [])])
def test_a_repository_that_only_resembles_a_model(tmp_path, files, names):
    touch(tmp_path, *files)
    assert [model.name for model in find_models([tmp_path])] == names


@pytest.mark.parametrize(
    ("policy", "versions"),
    [
        ("", (10,)),
        ("version_policy { latest { num_versions: 2 } }", (2, 10)),
        ("version_policy { latest { num_versions: 9 } }", (0, 2, 10)),
        ("version_policy { all {} }", (0, 2, 10)),
        ("version_policy {}", (0, 2, 10)),
        ("version_policy { specific { versions: [10, 0, 10] } }", (0, 10)),
    ],
)
def test_version_policy(model, policy, versions):
    folders = ["0", "2", "10", "011", "12_old", ".ipynb_checkpoints"]
    assert model.write(policy, [*(f"{name}/model.py" for name in folders), "13"]).draft().versions == versions


def test_a_specific_version_that_is_absent(model):
    output = 'output { name: "y" data_type: TYPE_FP32 dims: 1 }'
    [warning] = model.write(output + " version_policy { specific { versions: [1, 7] } }").define().warnings
    assert "no folder for version 7" in warning
    model.write("\nversion_policy { specific { versions: 7 } }").assert_fault(2, "choose from 1")
    model.write("version_policy { latest {} }").assert_fault(1, "num_versions: 1")


@pytest.mark.parametrize(
    ("file", "phrase"),
    [("model.onnx", "move model.onnx to"), ("v1/model.py", "'v1'"), ("inner/1/model.py", "as the repository")],
)
def test_no_version_folder(model, file, phrase):
    model.write(None, [file]).assert_fault(None, "no version folder", phrase)


@pytest.mark.parametrize(
    ("config", "files", "backend", "file"),
    [
        (None, ["1/model.py", "1/.DS_Store"], "python", "1/model.py"),
        (None, ["1/model.py", "1/model.onnx"], "onnxruntime", "1/model.onnx"),
        (None, ["1/model.py", "2/model.py", "2/model.onnx"], "python", "2/model.py"),
        (None, ["1/model.onnx/model.onnx", "1/model.onnx/weights"], "onnxruntime", "1/model.onnx/model.onnx"),
        (None, ["1/model.savedmodel/saved_model.pb"], "tensorflow", "1/model.savedmodel"),
        (None, ["1/model.graphdef"], "tensorflow", "1/model.graphdef"),
        (None, ["1/saved_model.pb"], "tensorflow", "1/saved_model.pb"),
        (None, ["1/saved_model.pb", "1/model.py"], "python", "1/model.py"),
        ('backend: "python"', ["1/model.py", "1/model.onnx"], "python", "1/model.py"),
        ('platform: "onnxruntime_onnx" default_model_filename: "a/b"', ["1/a/b"], "onnxruntime", "1/a/b"),
        ('default_model_filename: "net.onnx"', ["1/net.onnx"], "onnxruntime", "1/net.onnx"),
        ('runtime: "libtriton_python.so"', ["1/model.py"], "python", "1/model.py"),
    ],
)
def test_backend_and_model_file(model, config, files, backend, file):
    draft = model.write(config, files).draft()
    assert (draft.backend, draft.model_file(draft.versions[-1])) == (backend, model.path / file)


@pytest.mark.parametrize(
    ("config", "file", "phrases"),
    [
        ('backend: "onnxruntime"', "1/net.onnx", ['default_model_filename: "net.onnx"']),
        ('backend: "python" default_model_filename: "../x.py"', "1/model.py", ["must be a path inside"]),
        ('backend: "onnx"', "1/model.onnx", ["did you mean 'onnxruntime'"]),
        ('platform: "python"', "1/model.py", ['backend: "python"']),
        ('backend: "onnxruntime" platform: "tensorrt_plan"', "1/model.onnx", ["does not go with"]),
        ("", "1/weights.bin", ["no backend is named", "'weights.bin'"]),
        ('platform: "tensorflow_savedmodel"', "1/x", ["has no model file", "model.savedmodel"]),
        ('backend: "tensorflow"', "1/frozen.pb", ['default_model_filename: "frozen.pb"']),
        ('default_model_filename: "net.h5"', "1/net.h5", ["is a Keras file", "export('model.savedmodel')"]),
        ("", "1/model.pt", ["pytorch backend", "declare them"]),
        ('backend: "dali"', "1/model.dali", ["'dali'", "model.py"]),
        ('backend: "square"', "1/libtriton_other.so", ["square/libtriton_square.so"]),
        ('runtime: "libtriton_mine.so"', "1/model.py", ["has no runtime 'libtriton_mine.so'"]),
    ],
)
def test_no_backend_or_no_file(model, config, file, phrases):
    model.write(config, [file]).assert_fault(1, *phrases)


def test_a_model_file_that_vanished(model):
    draft = model.write("").draft()
    draft.model_file(1).unlink()
    with pytest.raises(ConfigError, match="version 1 has no model file"):
        draft.model_file(1)


def test_a_named_config_is_preferred_if_it_exists(model):
    model.write("max_batch_size: 1", {"1/model.py": "", "configs/big.pbtxt": "max_batch_size: 64"})
    assert model.draft(config_name="big").config.json["max_batch_size"] == 64
    assert model.draft(config_name="other").config.json["max_batch_size"] == 1


def test_a_config_that_is_missing_misnamed_or_a_broken_link(model):
    model.write(None, ["1/model.py", "config.pbtxt.txt"])
    assert "rename it to config.pbtxt" in model.define().warnings[0]
    model.assert_fault(None, "auto-complete is off", auto_complete=False)
    (model.path / "config.pbtxt").symlink_to("gone")
    model.assert_fault(None, "cannot be read")
