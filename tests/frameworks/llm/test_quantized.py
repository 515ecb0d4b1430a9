"""GGUF files and `quantization: int8`, against transformers on the same weights."""

import importlib
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from despina.backend import BackendError
from despina.runtime.backends.llm.gguf_files import locate_gguf
from despina.runtime.backends.llm.loading import load
from despina.runtime.backends.llm.options import LlmOptions
from despina.runtime.backends.llm.parameters import SamplingParams
from despina.runtime.backends.openvino.backend import import_openvino
from tests.frameworks.llm.engines import CPU, PROMPTS, answer, run
from tests.frameworks.llm.gguf_files import write_gguf
from tests.frameworks.llm.tiny_models import EOS, reference, save_tiny

ov = import_openvino()  # before the modules that import it as it is
compiling = importlib.import_module("despina.runtime.backends.llm.openvino.compiling")
SIZES = {"hidden_size": 64, "head_dim": 32, "initializer_range": 0.15}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 5e4, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA_3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
OWN_YARN = {"attention_factor": 0.8, "beta_fast": 4.0}
LINEAR = {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}


@pytest.fixture(autouse=True)
def _activations_stay_in_fp32(monkeypatch):
    """On a CPU with VNNI, OpenVINO rounds them to 8 bits, which would hide small faults."""
    monkeypatch.setitem(compiling._PROPERTIES, "DYNAMIC_QUANTIZATION_GROUP_SIZE", 0)


def load_model(model, **options):
    return load(LlmOptions(str(model), **options), Path(), CPU, 1)


def largest_error(loaded, folder, prompts=PROMPTS, tokens=40):
    """Generates, and returns how far the log-probabilities are from transformers', with the generations."""
    params = SamplingParams(max_tokens=tokens, ignore_eos=True, logprobs=0)
    generations, _ = run(loaded, *((each, params) for each in prompts))
    errors = []
    for each in generations:
        with torch.no_grad():
            logits = reference(folder)[0](torch.tensor([each.tokens])).logits[0, -tokens - 1 : -1]
        expected = logits.log_softmax(1)[range(tokens), answer(each)]
        actual = [step[token]["logprob"] for step, token in zip(each.delta.logprobs, answer(each), strict=True)]
        errors.append((expected - torch.tensor(actual)).abs().max())
    return max(errors), generations


@pytest.mark.parametrize(
    ("kind", "stored", "changes"),
    [
        ("llama", "Q8_0", {"attention_bias": True, "tie_word_embeddings": True}),
        ("llama", "Q4_0", {"rope_parameters": LLAMA_3}),
        ("llama", "F16", {"rope_parameters": LINEAR}),
        ("qwen2", "Q4_1", {"rope_parameters": YARN}),
        ("qwen3", "BF16", {"num_key_value_heads": 4, "rope_parameters": YARN | OWN_YARN}),
    ],
)
def test_a_gguf_file_gives_the_scores_of_its_weights(kind, stored, changes, tmp_path):
    file = write_gguf(save_tiny(tmp_path / "model", kind, **SIZES | changes), tmp_path / "tiny.gguf", stored)
    loaded = load_model(file, max_num_batched_tokens=13)
    file.write_bytes(b"what serves is what was loaded")
    assert type(loaded.runner).__name__ == "OpenVinoRunner"
    assert (loaded.context, loaded.generation.eos_token_id) == (512, [EOS])
    assert largest_error(loaded, tmp_path / "model")[0] < 0.01  # the cache has 16 bits


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("llama", {}), ("mistral", {}), ("qwen3", {}), ("qwen2", {"use_sliding_window": True, "max_window_layers": 1})],
)
def test_int8_stays_close_to_fp32(kind, changes, tmp_path):
    save_tiny(tmp_path, kind, **SIZES | changes | ({"sliding_window": 7} if changes else {}))
    assert 0.001 < largest_error(load_model(tmp_path, quantization="int8"), tmp_path)[0] < 0.25


def test_shared_blocks_and_preemption_change_no_score_and_every_block_comes_back(tmp_path):
    write_gguf(save_tiny(tmp_path / "a/b", "llama", **SIZES), tmp_path / "tiny.gguf", tensors_per_file=8)
    assert len(locate_gguf(LlmOptions(str(tmp_path)), Path())) == 3
    loaded = load_model(tmp_path, max_num_seqs=4, max_model_len=256, kv_cache_memory_bytes=2**18)
    free, start = len(loaded.runner._free), PROMPTS[3]
    loaded.runner._pool[:] = np.nan  # as another request may leave it
    prompts = [start + "one", start + "one", start[:65], start + "other", start[:50], *PROMPTS, start + "one more"]

    error, generations = largest_error(loaded, tmp_path / "a/b", prompts, tokens=100)

    assert error < 0.01 and any(each.was_preempted for each in generations)
    assert [each.cached_tokens for each in generations[:3]] == [0, 92, 64]
    assert len(loaded.runner._free) == free


@pytest.mark.parametrize(
    "name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "F16", "BF16"]
)
def test_openvino_multiplies_by_the_values_that_each_type_of_block_has(name):
    from despina.runtime.backends.llm.openvino.gguf_reader import read_matrix
    from despina.runtime.backends.llm.openvino.graph import _weights

    kind, rng = gguf.GGMLQuantizationType[name], np.random.default_rng(0)
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    data = rng.integers(256, size=(24, 512 // size * block_bytes), dtype=np.uint8)
    data[:, 1::2] &= 0xBF  # so that no float of 16 bits is infinite
    data[0], data[1, :2] = 0, 0  # scales of 0
    data = data.view(np.float16) if name == "F16" else data
    rows = ov.opset13.parameter([-1, 512], np.float32)
    product = ov.opset13.matmul(rows, _weights(read_matrix(data, kind)), False, True)
    exactly = {"EXECUTION_MODE_HINT": "ACCURACY", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    actual = ov.compile_model(ov.Model(product, [rows]), "CPU", exactly)(np.eye(512, dtype=np.float32))[0]
    expected = gguf.dequantize(data, kind).T
    assert np.abs(actual - expected).max() <= 1e-5 * np.abs(expected).max()


def test_another_architecture_runs_from_gguf_on_pytorch_and_is_refused_int8(tmp_path, caplog):
    file = write_gguf(save_tiny(tmp_path / "model", "gpt2"), tmp_path / "tiny.gguf", "F16")
    with caplog.at_level(logging.WARNING, "despina"):
        assert largest_error(load_model(file), tmp_path / "model")[0] < 0.001
    assert "runs on PyTorch" in caplog.text and "its architecture is 'gpt2'" in caplog.text
    with pytest.raises(BackendError, match=r"llama, mistral, qwen2, qwen3, but this one's is 'gpt2'; leave it out"):
        load_model(tmp_path / "model", quantization="int8")


def test_on_pytorch_a_files_scaling_is_applied_and_what_transformers_misses_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("despina.runtime.backends.llm.openvino.gguf_reader._ARCHITECTURES", ())  # as on a GPU

    def write(name, without=None, **changes):
        folder = save_tiny(tmp_path / name, "llama", **SIZES | changes)
        return write_gguf(folder, tmp_path / f"{name}.gguf", without=without)

    for name, rope in (("llama3", LLAMA_3), ("linear", LINEAR)):
        assert largest_error(load_model(write(name, rope_parameters=rope)), tmp_path / name, tokens=4)[0] < 0.001
    with pytest.raises(BackendError, match=r"cannot read the yarn scaling of positions from .*; name the original"):
        load_model(write("yarn", rope_parameters=YARN))
    with pytest.raises(BackendError, match=r"cannot read the weights 'model\.layers\.1\.mlp\.up_proj"):
        load_model(write("short", without="model.layers.1.mlp.up_proj.weight"))


def test_the_pool_follows_the_budget_and_one_that_cannot_be_had_is_named(tmp_path):
    file = write_gguf(save_tiny(tmp_path / "model", "llama", **SIZES), tmp_path / "tiny.gguf")
    assert load_model(file, max_num_seqs=10**9, kv_cache_memory_bytes=2**20).runner._pool.nbytes < 3 * 2**20
    with pytest.raises(BackendError, match=r"no room for a key/value cache of \d+ MiB; lower kv_cache_memory_bytes"):
        load_model(file, kv_cache_memory_bytes=2**60)


def test_other_models_in_the_process_keep_pytorchs_threads(tmp_path):
    file = write_gguf(save_tiny(tmp_path / "model", "llama", **SIZES), tmp_path / "tiny.gguf")
    torch.set_num_threads(2)
    load_model(file)
    with ThreadPoolExecutor(1) as later:
        assert (torch.get_num_threads(), later.submit(torch.get_num_threads).result()) == (1, 2)


def test_a_broken_file_or_a_contradicting_option_is_named(tmp_path):
    file = write_gguf(save_tiny(tmp_path / "model", "llama", **SIZES), tmp_path / "tiny.gguf")
    with pytest.raises(BackendError, match="as its file says; leave out `quantization`"):
        load_model(file, quantization="int8")
    whole = file.read_bytes()
    for content in (whole[:-4000], whole[:300], b"", b"version https://git-lfs.github.com/spec/v1\n"):
        file.write_bytes(content)
        with pytest.raises(BackendError, match=r"tiny\.gguf is not a whole GGUF file"):
            load_model(file)
    with pytest.raises(BackendError, match="another byte order; download the usual one"):
        load_model(write_gguf(tmp_path / "model", file, endianess="BIG"))
    with pytest.raises(BackendError, match="there is no file"):
        load_model(tmp_path / "other.gguf")


def test_without_the_hub_the_cache_serves_and_a_model_with_other_weights_does_not_wait(tmp_path, monkeypatch):
    asked = []

    def fail(name, revision):
        asked.append(name)
        raise RuntimeError("Server disconnected")  # the HTTP library's errors are no OSErrors

    monkeypatch.setattr("despina.runtime.backends.llm.hub.list_repo_files", fail)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name, file in (("plain", "model.safetensors"), ("small", "small-Q8_0.gguf")):
        (snapshot := tmp_path / f"models--org--{name}/snapshots" / ("a" * 40)).mkdir(parents=True)
        (snapshot / file).touch()
        (snapshot.parents[1] / "refs").mkdir()
        (snapshot.parents[1] / "refs/main").write_text(snapshot.name)

    def locate(name):
        return locate_gguf(LlmOptions(name, download_dir=str(tmp_path)), tmp_path)

    assert (locate("org/plain"), asked) == ([], [])
    assert locate("org/small") == locate("org/small:Q8_0") == locate(f"org/small/{file}") == [snapshot / file]
    with pytest.raises(BackendError, match="files of 'org/other': Server disconnected; check the network"):
        locate("org/other:Q8_0")
    with pytest.raises(BackendError, match="there is no file"):
        locate("org/small/../../x.gguf")


def test_a_repositorys_file_is_chosen_by_its_quantization_and_never_guessed(tmp_path):
    parts = [f"Q8_0/m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
    for name in (
        "m-Q4_K.gguf",
        "m-IQ4_K.gguf",
        "m.q4_k_m.gguf",
        "mmproj-F16.gguf",
        "m-F16.gguf",
        "config.json",
        *parts,
    ):
        (tmp_path / "org/m" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "org/m" / name).touch()

    def locate(name):
        return [str(each.relative_to(tmp_path / "org/m")) for each in locate_gguf(LlmOptions(name), tmp_path)]

    assert [*map(locate, ("org/m:Q4_K", "org/m:Q4_K_M", "org/m:f16"))] == [
        ["m-Q4_K.gguf"],
        ["m.q4_k_m.gguf"],
        ["m-F16.gguf"],
    ]
    assert locate("org/m:Q8_0") == locate(f"org/m/{parts[1]}") == parts
    with pytest.raises(BackendError, match=r"'org/m' has 5 GGUF models; name one of .*m-F16"):
        locate("org/m")
    with pytest.raises(BackendError, match="has no GGUF models for 'Q5_0'"):
        locate("org/m:Q5_0")
    (tmp_path / "org/m/model.safetensors").touch()
    assert locate("org/m") == []
