"""Writes the tiny models as GGUF, in the layout that llama.cpp's converter gives them."""

import gguf
import numpy as np
import torch
import transformers

from tests.frameworks.llm.tiny_models import EOS, TEMPLATE, byte_tokenizer


def write_gguf(folder, file, kind="Q8_0", tensors_per_file=0, endianess="LITTLE", without=None):
    """Converts the model in `folder`, and then saves there the weights as the file has them."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    config, architecture = model.config, model.config.model_type
    order = gguf.GGUFEndian[endianess]
    writer = gguf.GGUFWriter(file, architecture, split_max_tensors=tensors_per_file, endianess=order)
    _write_settings(writer, model)
    _write_tokenizer(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        stored = gguf.GGMLQuantizationType[kind if parameter.ndim == 2 else "F32"]
        data = gguf.quantize(parameter.detach().numpy().copy(), stored)
        parameter.data = torch.tensor(gguf.dequantize(data, stored))
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            data = data.reshape(-1, 2, config.head_dim // 2, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        if architecture == "gpt2" and ".h." in name and data.ndim == 2:
            data = np.ascontiguousarray(data.T)
        if name != without:
            writer.add_tensor(names.get_name(name, (".weight", ".bias")), data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    model.save_pretrained(folder)
    return file


def _write_settings(writer, model):
    config = model.config
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    rope = config.rope_parameters
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_key_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "llama3":
        unscaled = rope["rope_theta"] ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
        writer.add_tensor("rope_freqs.weight", (unscaled / model.model.rotary_emb.inv_freq.numpy()).astype("f4"))
    elif rope["rope_type"] != "default":
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope.get("original_max_position_embeddings", 128))
        if "attention_factor" in rope:
            writer.add_rope_scaling_yarn_attn_factor(rope["attention_factor"])
            writer.add_rope_scaling_yarn_beta_fast(rope["beta_fast"])


def _write_tokenizer(writer):
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(byte_tokenizer().convert_ids_to_tokens(list(range(EOS + 1))))
    writer.add_token_types([gguf.TokenType.NORMAL] * EOS + [gguf.TokenType.CONTROL])
    writer.add_token_scores([0.0] * (EOS + 1))
    writer.add_eos_token_id(EOS)
    writer.add_chat_template(TEMPLATE)
