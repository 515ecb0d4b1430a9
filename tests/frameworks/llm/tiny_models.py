"""Tiny models with random weights and a token for each byte, and the two real ones."""

import functools

import huggingface_hub
import pytest
import tokenizers
import torch
import transformers

from tests.support.repositories import write_model

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAN = "google/flan-t5-small"
EOS = 256
TEMPLATE = (
    "{% for m in messages %}{% if m.content == 'forbidden' %}{{ raise_exception('not that') }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)

_TOKENS = {"vocab_size": 257, "eos_token_id": EOS, "bos_token_id": EOS, "pad_token_id": EOS}
_DECODER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_DECODER |= {"num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.4, "max_position_embeddings": 512}
_BART = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in (("layers", 2), ("ffn_dim", 64))}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 4,
    "long_factor": [1.0, 4.0, 8.0, 16.0],
}
CONFIGS = {
    "llama": _DECODER,
    "mistral": _DECODER | {"sliding_window": 7},
    "qwen2": _DECODER,
    "qwen3": _DECODER,
    "gemma3_text": _DECODER | {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.4},
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4, "initializer_factor": 3.0},
    # These cannot run together.
    "gemma2": _DECODER | {"sliding_window": 7},
    "phi3": _DECODER | {"original_max_position_embeddings": 32, "rope_parameters": _LONGROPE},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.4},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4, "initializer_range": 0.4},
    "bart": _BART | {"d_model": 32, "init_std": 0.4, "forced_eos_token_id": EOS},
}


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({each: id for id, each in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>", chat_template=TEMPLATE)


def save_tiny(folder, kind, generation=None, dtype=torch.float32, **changes):
    config = transformers.AutoConfig.for_model(kind, **_TOKENS | CONFIGS[kind] | changes)
    torch.manual_seed(0)
    model = _class_for(config).from_config(config)
    if kind in ("llama", "mistral", "qwen2", "qwen3"):
        for name, parameter in model.named_parameters():
            if name.endswith(("bias", "norm.weight")):  # as zeros and ones, they could be left out unnoticed
                parameter.data += torch.randn_like(parameter) / 5
    model.to(dtype).generation_config.update(
        **(generation or {}), decoder_start_token_id=EOS if config.is_encoder_decoder else None
    )
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def llm_model(repository, name, text, file="model.yaml", config=None):
    return write_model(repository, name, config, {file: text})


def require_download(name):
    try:
        huggingface_hub.hf_hub_download(name, "model.safetensors")
    except (OSError, huggingface_hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"Can't download {name}: {error}")


@functools.cache
def reference(source):
    model = _class_for(transformers.AutoConfig.from_pretrained(source)).from_pretrained(source, dtype="float32")
    return model, transformers.AutoTokenizer.from_pretrained(source)


def generated_ids(source, prompt, count, **options):
    """Returns the tokens that transformers' own `generate` gives."""
    model, tokenizer = reference(source)
    ids = torch.tensor([tokenizer(prompt)["input_ids"]])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **options)
    return output[0, 1 if model.config.is_encoder_decoder else ids.shape[1] :].tolist()


def generated_text(source, prompt, count, **options):
    return reference(source)[1].decode(generated_ids(source, prompt, count, **options), skip_special_tokens=True)


def _class_for(config):
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
