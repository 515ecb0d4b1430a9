import logging

import pytest

from despina.backend import BackendError
from despina.flags.serve import parse_options
from despina.runtime.backends.llm.options import LlmOptions, read_options

TEXT = "# é\nmodel: org/name\nmax_num_seqs: 4\n"


def options_in(folder, content, name="model.yaml"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_options(folder / name)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\t\r\n").replace(": ", ":\t"),
        '---\nmodel: " org/name"\nmax_batch_size: "4"\nrevision:\n',
    ],
)
def test_a_file_means_the_same_however_it_was_saved(tmp_path, content):
    assert options_in(tmp_path, content) == LlmOptions("org/name", max_num_seqs=4)


def test_a_tab_in_a_template_stays(tmp_path):
    assert options_in(tmp_path, "model: m\nchat_template: |\n  {{ a }}\tb\n").chat_template == "{{ a }}\tb\n"


@pytest.mark.parametrize(("size", "expected"), [("1024", 1024), ("2GiB", 2**31), ("1.5 MB", 1_500_000)])
def test_a_size_may_have_a_unit(tmp_path, size, expected):
    assert options_in(tmp_path, f"model: m\nkv_cache_memory_bytes: {size}").kv_cache_memory_bytes == expected


def test_an_option_that_there_is_not_is_named_in_a_warning(tmp_path, caplog):
    content = '{"model": "m", "gpu_memory_utilization": 0.5, "max_model_length": 9, "tensor_parallel_size": 1}'
    with caplog.at_level(logging.WARNING, "despina"):
        assert options_in(tmp_path, content, "model.json") == LlmOptions("m")
    assert [each.partition("the option ")[2] for each in caplog.messages] == [
        "'gpu_memory_utilization' has no effect here",
        "'max_model_length' has no effect here (did you mean 'max_model_len'?)",
    ]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "names no model"),
        ("model: m\r\n# é".encode("cp1252"), "model.yaml:2: this line is not UTF-8; save the file as UTF-8"),
        ("model:org/name", "a plain space after the colon"),
        ("model: a\n  b: c", "model.yaml:2: this is not valid YAML"),
        ("model:\xa0m", r"got 'model:\\xa0m'; write `model: NAME`, with a plain space"),
        ("dtype: auto\nmodel:\xa0m\nrevision: a", "write `name: value` lines, with plain spaces"),
        ("model: 7", "model must be a string"),
        ("model: m\nmax_num_seqs: 0", "max_num_seqs must be a whole number from 1, got 0"),
        ("model: m\nquantization: awq", "quantization must be int8, gguf, or left out"),
        ("model: m\nnum_beams: 4", "'num_beams' is not supported"),
        ("model: m\nload_format: dummy", "'load_format' is not supported"),
        ("model: m\nkv_cache_config: {dtype: fp8}", "'kv_cache_config.dtype' is not supported"),
        ("model: m\nrope_theta: 5", "give it in hf_overrides"),
        ("model: m\ntemperature: 1", "give it in override_generation_config"),
        ("model: m\nmax_tokens: 5", "give it in each request"),
        ("model: m\nhf_overrides: 5", "hf_overrides must be values by name"),
        ("model: m\ndtype: int4", "dtype must be auto, float32"),
        ("model: m\nkv_cache_memory_bytes: lots", "must be a size"),
    ],
)
def test_a_fault_is_named(tmp_path, content, words):
    with pytest.raises(BackendError, match=words):
        options_in(tmp_path, content)


def test_an_option_that_asks_for_nothing_is_not_refused(tmp_path):
    content = "model: m\nquantization:\nnum_beams: 1\nkv_cache_dtype: auto\nkv_cache_config: {max_tokens: 9}"
    assert options_in(tmp_path, content) == LlmOptions("m")


def test_the_flag_names_a_model_by_its_last_part_unless_told(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lr=3").mkdir()
    (tmp_path / "c-Q8_0.gguf").touch()
    named = ["org/a", "b=org/a", "./lr=3/", "c-Q8_0.gguf", "org/d-GGUF:Q4_K_M"]
    models = parse_options([*(f"--hub={each}" for each in named), "--llm=org/e"]).engine.hub_models
    assert models == {
        "a": {"model": "org/a"},
        "b": {"model": "org/a"},
        "lr=3": {"model": str(tmp_path / "lr=3")},
        "c-Q8_0": {"model": str(tmp_path / "c-Q8_0.gguf")},
        "d-GGUF": {"model": "org/d-GGUF:Q4_K_M"},
        "e": {"model": "org/e", "task": "generate"},
    }
    with pytest.raises(ValueError, match="NAME=MODEL"):
        parse_options(["--llm=org/a", "--hub=other/a"])
