import pytest

from despina.core.errors import ServingError
from despina.repository.archives import ArchiveModels


def archive(root, **models):
    """Each model is a list of an ensemble's steps, or the text of its code."""
    for name, content in models.items():
        (root / name / "1").mkdir(parents=True)
        if isinstance(content, list):
            steps = ", ".join(f'{{ model_name: "{step}" }}' for step in content)
            config = f'platform: "ensemble" input [{{ name: "text" }}] ensemble_scheduling {{ step [{steps}] }}'
        else:
            config = 'backend: "python"'
            (root / name / "1" / "model.py").write_text(content)
        (root / name / "config.pbtxt").write_text(config)
    return ArchiveModels(root)


def calls(name):
    return f"pb_utils.InferenceRequest(model_name='{name}')"


@pytest.mark.parametrize(
    "models",
    [
        {"top": ["a"], "a": "", "spare": ""},
        {"top": ["a"], "a": "log('top')"},
        {"top": ["a"], "a": "log('top')", "spare": ""},
        {"top": ["a"], "a": "", "spare": "log('top')"},
        {"top": ["a"], "a": "log('top')", "spare": calls("a")},
        {"top": ["a"], "a": "", "spare": f"pass\n    # {calls('top')}"},
        {"top": ["inner"], "inner": ["a"], "a": "log('top', 'inner')", "spare": ""},
        {"top": ["a"], "a": calls("inner"), "inner": ["b"], "b": ""},
        {"top": ["a"], "a": calls("top") + calls("inner"), "inner": ["b", "c"], "b": "", "c": ""},
        {"top": ["a", "b"], "a": "", "b": "", "old": ["a"]},
        {"top": calls("inner"), "inner": ["a"], "a": ""},
        {"top": calls("a"), "a": ""},
    ],
)
def test_the_entry_model(tmp_path, models):
    assert archive(tmp_path, **models).choose_entry(may_guess=True) == "top"


def test_unrelated_ensembles_need_a_name_or_a_guess(tmp_path):
    models = archive(tmp_path, one=["a"], two=["a"], a="")
    assert models.choose_entry("two") == "two"
    with pytest.raises(ServingError, match="cannot tell which of the models 'one', 'two'"):
        models.choose_entry()


def test_an_ensemble_requires_only_its_steps(tmp_path):
    models = archive(tmp_path, top=["a"], a=calls("b"), b="", text="", ensemble="")
    assert (models.required_by("top"), models.with_callees("top")) == (["top", "a"], ["top", "a", "b"])
    assert models.required_by("a") == ["a", "b"]


def test_a_numbered_folder_does_not_make_the_archive_one_model(tmp_path):
    (tmp_path / "2024").mkdir()
    (tmp_path / "2024" / "model.bin").touch()
    assert list(archive(tmp_path, top=["a"], a="").folders) == ["a", "top"]
