"""The engine on tiny models of many architectures, against transformers' `generate`."""

import collections
import logging
import platform
from pathlib import Path

import pytest
import torch

from despina.backend import BackendError
from despina.runtime.backends.llm import cpu_weights
from despina.runtime.backends.llm.loading import load
from despina.runtime.backends.llm.options import LlmOptions
from despina.runtime.backends.llm.parameters import SamplingParams
from despina.runtime.backends.llm.sampling import TokenSampler
from tests.frameworks.llm.engines import CPU, PROMPTS, Client, answer, run
from tests.frameworks.llm.tiny_models import CONFIGS, EOS, generated_ids, save_tiny


def load_tiny(folder, kind="llama", generation=None, **options):
    return load(LlmOptions(str(save_tiny(folder, kind, generation)), **options), Path(), CPU, 1)


@pytest.mark.parametrize("kind", CONFIGS)
def test_greedy_tokens_are_those_of_generate_in_chunks_in_a_batch_and_after_preemption(kind, tmp_path, caplog):
    with caplog.at_level(logging.WARNING, "despina"):
        loaded = load_tiny(tmp_path, kind, max_num_batched_tokens=13)
    assert ("take turns" in caplog.text) == (kind in ("gemma2", "phi3", "bloom", "mamba", "bart"))
    assert loaded.limits.splits_prompts == (kind != "mamba")
    object.__setattr__(loaded.limits, "cached_tokens", 230)

    generations, preemptions = run(
        loaded, *((each, SamplingParams(max_tokens=90, ignore_eos=True)) for each in PROMPTS)
    )

    assert preemptions
    assert [*map(answer, generations)] == [generated_ids(tmp_path, each, 90, eos_token_id=None) for each in PROMPTS]


@pytest.mark.parametrize(
    ("kind", "generation"),
    [
        ("llama", {"repetition_penalty": 1.5, "eos_token_id": [*range(20), EOS], "min_new_tokens": 9}),
        ("llama", {"no_repeat_ngram_size": 1, "suppress_tokens": list(range(99)), "bad_words_ids": [[100], [101]]}),
        ("llama", {"sequence_bias": [[[7], 6.0], [[7, 9], 20.0]], "remove_invalid_values": True}),
        ("llama", {"exponential_decay_length_penalty": [3, 1.5], "renormalize_logits": True}),
        ("llama", {"encoder_repetition_penalty": 3.0}),
        ("t5", {"encoder_repetition_penalty": 9.0, "encoder_no_repeat_ngram_size": 2}),
        ("bart", {"forced_bos_token_id": 5, "min_length": 6, "begin_suppress_tokens": list(range(200))}),
    ],
)
def test_the_models_generation_config_counts_as_in_generate(kind, generation, tmp_path):
    generations, _ = run(
        load_tiny(tmp_path, kind, generation), *((each, SamplingParams(max_tokens=30)) for each in PROMPTS)
    )
    assert [*map(answer, generations)] == [generated_ids(tmp_path, each, 30) for each in PROMPTS]


@pytest.mark.parametrize("intel", [True, False])
def test_weights_are_laid_out_for_the_cpu_and_give_the_same_tokens(intel, tmp_path, monkeypatch):
    if not (intel or torch.backends.mkldnn.is_available()):
        pytest.skip("this PyTorch has no oneDNN")
    monkeypatch.setattr(cpu_weights, "has_intel_cpu", lambda: intel)
    loaded = load_tiny(tmp_path)

    generations, _ = run(loaded, *((each, SamplingParams(max_tokens=20)) for each in PROMPTS))

    weight = loaded.runner._model.lm_head.weight
    assert weight.stride(0) == 1 if intel else weight.is_mkldnn
    assert [*map(answer, generations)] == [generated_ids(tmp_path, each, 20) for each in PROMPTS]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["qwen2", "gemma3_text", "t5"])
def test_a_checkpoint_of_16_bits_stays_in_16_bits_and_gives_the_tokens_of_fp32(kind, dtype, tmp_path):
    loaded = load(LlmOptions(str(save_tiny(tmp_path, kind, dtype=dtype))), Path(), CPU, 1)

    generations, _ = run(loaded, *((each, SamplingParams(max_tokens=20)) for each in PROMPTS))

    assert hasattr(loaded.runner._model.lm_head, "packed") == (platform.machine() == "x86_64")
    assert [*map(answer, generations)] == [generated_ids(tmp_path, each, 20) for each in PROMPTS]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_that_the_model_reads_itself_keep_their_layout(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(cpu_weights, "has_intel_cpu", lambda: False)
    loaded = load(LlmOptions(str(save_tiny(tmp_path, "mamba", dtype=dtype))), Path(), CPU, 1)
    (generation,), _ = run(loaded, ("a", SamplingParams(max_tokens=20)))
    assert not loaded.runner._model.lm_head.weight.is_mkldnn
    assert answer(generation) == generated_ids(tmp_path, "a", 20)


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma3_text", "gpt2", "t5", "gemma2"])
@pytest.mark.parametrize("is_enabled", [True, False])
def test_shared_prefixes_change_no_answer(kind, is_enabled, tmp_path):
    start = PROMPTS[3]
    prompts = [f"{start}one", f"{start}one", f"{start}other", start[:50], f"{start}one and more"]
    loaded = load_tiny(tmp_path, kind, enable_prefix_caching=is_enabled, max_num_seqs=3)

    generations, _ = run(loaded, *((each, SamplingParams(max_tokens=20, ignore_eos=True)) for each in prompts))

    shares = is_enabled and kind not in ("t5", "gemma2")
    assert [each.cached_tokens for each in generations] == ([0, 92, 91, 49, 93] if shares else [0] * 5)
    assert [*map(answer, generations)] == [generated_ids(tmp_path, each, 20, eos_token_id=None) for each in prompts]


@pytest.mark.parametrize(
    ("kind", "changes", "is_fused"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, True),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}}, True),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}, True),
        ("qwen3", {"head_dim": 16}, True),
        ("llama", {"hidden_act": "gelu"}, False),
    ],
)
def test_relatives_of_llama_run_fused_with_their_own_settings(kind, changes, is_fused, tmp_path):
    loaded = load(LlmOptions(str(save_tiny(tmp_path, kind, **changes))), Path(), CPU, 1)
    generations, _ = run(loaded, *((each, SamplingParams(max_tokens=20)) for each in PROMPTS))
    assert (type(loaded.runner).__name__ == "_FusedRunner") == is_fused
    assert [*map(answer, generations)] == [generated_ids(tmp_path, each, 20) for each in PROMPTS]


def test_a_models_own_16_bits_still_run_together(tmp_path, caplog):
    with caplog.at_level(logging.WARNING, "despina"):
        (generation,), _ = run(
            load_tiny(tmp_path, dtype="bfloat16"), ("a", SamplingParams(max_tokens=5, ignore_eos=True))
        )
    assert (generation.generated, caplog.text) == (5, "")


def test_a_model_without_a_cache_or_a_tokenizer_is_refused_at_the_load(tmp_path, monkeypatch):
    monkeypatch.setitem(CONFIGS, "openai-gpt", CONFIGS["gpt2"])
    with pytest.raises(BackendError, match="'openai-gpt' gives no cache"):
        load_tiny(tmp_path / "old", "openai-gpt")
    for file in save_tiny(tmp_path, "qwen3").glob("tokenizer*"):
        file.unlink()
    with pytest.raises(BackendError, match="has no tokenizer"):
        load(LlmOptions(str(tmp_path)), Path(), CPU, 1)


def test_the_context_is_found_under_mpts_name(tmp_path, monkeypatch):
    monkeypatch.setitem(CONFIGS, "mpt", {"d_model": 32, "n_heads": 4, "n_layers": 1, "max_seq_len": 64})
    assert load_tiny(tmp_path, "mpt").context == 64


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return load_tiny(tmp_path_factory.mktemp("llama"))


def test_a_client_that_leaves_gets_no_further_step_and_a_failing_request_harms_no_other(llama):
    plain = "a", SamplingParams(max_tokens=40, ignore_eos=True)
    (alone,), _ = run(llama, plain)
    (before, left, broken, after), _ = run(llama, plain, (*plain, Client(leaves_after=3)), ([9999], plain[1]), plain)
    assert (left.generated, left.client.error.code.name, left.cache) == (3, "CANCELLED", None)
    assert "IndexError" in broken.client.error.message
    assert answer(before) == answer(after) == answer(alone)


def test_a_seed_means_the_same_in_any_batch(llama):
    def job(seed):
        return "a", SamplingParams(max_tokens=30, temperature=2.0, top_p=0.95, seed=seed, ignore_eos=True)

    (alone,), _ = run(llama, job(7))
    crowd, _ = run(llama, job(None), job(8), job(7), job(None))
    assert [answer(each) == answer(alone) for each in crowd] == [False, False, True, False]
    assert answer(crowd[0]) != answer(crowd[3])


@pytest.mark.parametrize(
    ("asked", "weights"),
    [
        ({"temperature": 1.0}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 0.5}, [0.01, 0.25, 0.0225, 0.0625]),
        ({"temperature": 0.0, "top_k": 3}, [0, 1, 0, 0]),
        ({"top_k": 3}, [0, 0.5, 0.15, 0.25]),
        ({"top_p": 0.6}, [0, 0.5, 0, 0.25]),
        ({"top_p": 0.0}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
        ({"min_p": 0.25}, [0, 0.5, 0.15, 0.25]),
        ({"temperature": 1.0, "logit_bias": {0: 1.0, 1: -100.0}}, [0.2718, 0, 0.15, 0.25]),
        # Token 0 is in the prompt, and 1 twice in the answer.
        ({"temperature": 1.0, "presence_penalty": 1.0}, [0.1, 0.5 / 2.718, 0.15, 0.25]),
        ({"temperature": 1.0, "frequency_penalty": 1.0}, [0.1, 0.5 / 2.718**2, 0.15, 0.25]),
        ({"temperature": 1.0, "repetition_penalty": 2.0}, [0.01, 0.25, 0.15, 0.25]),
    ],
)
def test_tokens_are_drawn_as_often_as_the_parameters_say(llama, asked, weights):
    sampler = TokenSampler(SamplingParams(seed=1, **asked), llama.generation, [0], 1, 100, [], CPU)
    logits = torch.tensor([0.1, 0.5, 0.15, 0.25]).log()
    drawn = collections.Counter(sampler.choose(logits, [0, 1, 1]) for _ in range(3000))
    assert [drawn[token] / 3000 for token in range(4)] == pytest.approx([w / sum(weights) for w in weights], abs=0.025)
    assert [token for token in drawn if not weights[token]] == []
