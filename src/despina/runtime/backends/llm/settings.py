"""Tables of the settings of transformers, vLLM and TensorRT-LLM that are honoured, refused or without effect.

A table gives each name its neutral values: those, besides None, that leave the feature off.
"""

from collections.abc import Mapping

Table = Mapping[str, tuple[object, ...]]


def _table(text: str, *neutral: object) -> dict[str, tuple[object, ...]]:
    return dict.fromkeys(text.split(), neutral)


def is_active_setting(table: Table, name: str, value: object) -> bool:
    """Returns whether `table` has the setting, and `value` is not one of its neutral values."""
    return name in table and value is not None and value not in (*table[name], "", [], {})


# In a GenerationConfig.
SAMPLING = {
    **_table("temperature top_p typical_p", 1),
    **_table("top_k min_p epsilon_cutoff eta_cutoff", 0),
    **_table("top_h"),
}
HONOURED = {
    **SAMPLING,
    **_table("repetition_penalty encoder_repetition_penalty", 1),
    **_table("min_length min_new_tokens no_repeat_ngram_size encoder_no_repeat_ngram_size", 0),
    **_table("do_sample remove_invalid_values", False),
    **_table("max_length max_new_tokens max_time stop_strings exponential_decay_length_penalty"),
    **_table("sequence_bias bad_words_ids suppress_tokens begin_suppress_tokens"),
    **_table("eos_token_id decoder_start_token_id forced_bos_token_id forced_eos_token_id"),
}
REFUSED = {
    **_table("num_beams num_return_sequences guidance_scale", 1),
    **_table("penalty_alpha token_healing", 0),
    **_table("constraints force_words_ids dola_layers watermarking_config"),
}
# They tune beam search or speed, or shape what `generate` returns.
WITHOUT_EFFECT = _table(
    """
    early_stopping length_penalty num_beam_groups diversity_penalty low_memory renormalize_logits
    use_cache cache_implementation cache_config max_cache_len prefill_chunk_size
    compile_config disable_compile continuous_batching_config
    use_mtp speculation_type is_assistant num_assistant_tokens num_assistant_tokens_schedule assistant_early_exit
    assistant_confidence_threshold assistant_lookbehind target_lookbehind assistant_ensemble_weight
    prompt_lookup_num_tokens max_matching_ngram_size
    output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
    pad_token_id bos_token_id transformers_version
    """
)

# The engines' arguments that would change the answers. Their others concern speed, memory, placement and logs, or allow
# what a request is refused here, such as LoRA.
REFUSED_ARGUMENTS = {
    **_table("quantization_config quant_config quantization_param_path"),
    **_table("kv_cache_dtype mamba_cache_dtype mamba_ssm_cache_dtype override_attention_dtype", "auto"),
    **_table("kv_cache_config.dtype kv_cache_config.max_attention_window sparse_attention_config", "auto"),
    **_table("rope_scaling rope_theta model_kwargs hf_config_path model_weights model_class_overrides code_revision"),
    **_table("load_format", "auto", "hf", "pt", "safetensors", "fastsafetensors", "npcache", "runai_streamer", "gguf"),
    **_table("config_format checkpoint_format", "auto", "hf", "HF"),
    **_table("tokenizer_mode", "auto", "hf", "slow"),
    **_table("logprobs_mode", "raw_logprobs"),
    **_table("skip_tokenizer_init tokens_only disable_sliding_window mm_encoder_only", False),
    **_table("pooler_config override_pooler_config logits_processors io_processor_plugin custom_tokenizer"),
    **_table("watermark_config diffusion_config chat_template_kwargs default_chat_template_kwargs"),
    **_table("lora_modules default_mm_loras qlora_adapter_name_or_path"),
}
