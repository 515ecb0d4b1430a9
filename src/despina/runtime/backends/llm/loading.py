"""Loads a model and its tokenizer, and settles the limits that it is served with."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from despina.backend import BackendError
from despina.core.errors import quote
from despina.core.limits import MIB
from despina.core.log import logger
from despina.core.system import text
from despina.core.system.machine import usable_memory
from despina.runtime.backends.llm.batched import batched_runner
from despina.runtime.backends.llm.cpu_weights import prepack_weights
from despina.runtime.backends.llm.fused import fused_runner
from despina.runtime.backends.llm.generation_config import resolve_generation_config
from despina.runtime.backends.llm.gpu_budget import GpuBudget
from despina.runtime.backends.llm.hf_overrides import apply_hf_overrides
from despina.runtime.backends.llm.hub import locate_model
from despina.runtime.backends.llm.options import LlmOptions
from despina.runtime.backends.llm.runner import LogitsCheck, SeparateRunner, StepRunner
from despina.runtime.backends.llm.scheduler import CACHE_BLOCK_TOKENS, StepLimits

_STEP_TOKENS = {"cpu": 256, "cuda": 2048}
_SHARE_OF_MEMORY = 1 / 8  # of the machine's
_UNSTATED_CONTEXT = 4096
_LEAST_CONTEXT = 4096  # that a model without max_model_len claims on a GPU
_NO_LIMIT = 10**9  # what tokenizers say instead of nothing


@dataclass(frozen=True)
class LoadedLlm:
    """A language model that is ready to run, with its tokenizer and its limits."""

    device: torch.device
    tokenizer: Any
    generation: Any  # a GenerationConfig, from resolve_generation_config
    runner: StepRunner
    limits: StepLimits
    context: int  # tokens of prompt and answer together; for an encoder-decoder model, of each
    vocabulary: int
    first_token: int | None  # of an encoder-decoder model's decoder
    token_bytes: int  # in the cache
    gpu_budget: GpuBudget | None  # with one, the cached tokens in `limits` are only those at the load


def gpu_budget_for(device: torch.device, model: str) -> GpuBudget | None:
    """Returns a GpuBudget that measures `device` through PyTorch, or None on the CPU."""

    def measure() -> tuple[int, int]:
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0], unused

    if device.type != "cuda":
        return None
    return GpuBudget(str(torch.cuda.get_device_properties(device).uuid), model, measure, torch.cuda.empty_cache)


def load(
    options: LlmOptions, folder: Path, device: torch.device, sharing: int, gpu_budget: GpuBudget | None = None
) -> LoadedLlm:
    """Loads the model and tokenizer, picks a runner and sizes the cache. `sharing` instances split a default budget."""
    if device.type == "cuda":
        # PyTorch prefers it on Hopper, but it builds a plan for each length of the keys, so for every token.
        torch.backends.cuda.enable_cudnn_sdp(False)
    transformers.logging.disable_progress_bar()
    source = locate_model(options.model, options, folder, with_weights=True)
    trust = {"trust_remote_code": options.trust_remote_code}
    # Few CPUs compute in 16 bits, and the others are many times slower at it.
    dtype = "float32" if options.dtype == "auto" and device.type == "cpu" else options.dtype
    if not (source / "config.json").is_file():
        raise BackendError(f"{source} has no config.json; give a folder that save_pretrained has written")
    try:
        config = transformers.AutoConfig.from_pretrained(source, **trust)
        if options.hf_overrides:
            config = apply_hf_overrides(config, source, options.hf_overrides)
        kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
        model = kind.from_pretrained(source, config=config, dtype=dtype, **trust).to(device).eval()
        tokenizer_source = source
        if options.tokenizer or options.tokenizer_revision:
            tokenizer_source = locate_model(options.tokenizer or options.model, options, folder, with_weights=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_source, **trust)
    except (OSError, ValueError) as error:
        reason = str(error).partition("\nModel type should be")[0]  # a list of hundreds of types follows
        raise BackendError(f"transformers cannot load {quote(options.model)} to generate text: {reason}") from None
    tokenizer_files = ["tokenizer_config.json", "tokenizer.json", *tokenizer.vocab_files_names.values()]
    if not any(Path(tokenizer_source, name).is_file() for name in tokenizer_files):
        # transformers then makes one without a vocabulary, to which every prompt is empty.
        raise BackendError(f"{tokenizer_source} has no tokenizer; save it there too, or name one with `tokenizer`")
    if options.chat_template:
        tokenizer.chat_template = _read_chat_template(options.chat_template, folder)
    generation = resolve_generation_config(model, tokenizer, options, source, folder)

    first_token = _decoder_start_token(generation) if config.is_encoder_decoder else None
    with torch.inference_mode():
        plain = SeparateRunner(model, first_token)
        logits_check = LogitsCheck(plain, model.dtype)
        is_cpu_fp32 = device.type == "cpu" and model.dtype == torch.float32
        runner = (is_cpu_fp32 and fused_runner(model, logits_check)) or batched_runner(model, plain, logits_check)
        if is_cpu_fp32:
            prepack_weights(model, runner, logits_check)
    context = _wanted_context(options, config.get_text_config(), tokenizer)
    # Any request has to fit when it is alone.
    context_token_bytes = plain.token_bytes * (2 if config.is_encoder_decoder else 1)
    if gpu_budget:
        context, budget = _claim_gpu_memory(options, gpu_budget, context, context_token_bytes, sharing)
    else:
        budget = options.kv_cache_memory_bytes or int(usable_memory() * _SHARE_OF_MEMORY / sharing)
        context = _fitting_context(options, context, budget // context_token_bytes)
    limits = StepLimits(
        options.max_num_seqs,
        options.max_num_batched_tokens or _STEP_TOKENS[device.type],
        budget // plain.token_bytes,
        runner.longest_chunk,
        # A recurrent layer may take several tokens for the start of a sequence, and forget its state.
        splits_prompts=not plain.is_recurrent,
        shares_prefixes=runner.shares_prefixes and options.enable_prefix_caching,
    )
    bound = "currently" if gpu_budget else "up to"
    logger.info(
        "%s in %s on %s: a context of %d tokens, and a key/value cache of %s %.0f MiB, which is %d tokens",
        *(options.model, str(model.dtype).removeprefix("torch."), device, context),
        *(bound, budget / MIB, limits.cached_tokens),
    )
    vocabulary = model.get_input_embeddings().num_embeddings
    return LoadedLlm(
        device, tokenizer, generation, runner, limits, context, vocabulary, first_token, plain.token_bytes, gpu_budget
    )


def _read_chat_template(given: str, folder: Path) -> str:
    """Returns the option `chat_template` as a template: the text itself, or that of the file that it names."""
    if "{" in given:
        return given
    try:
        return text.decode((folder / os.path.expanduser(given)).read_bytes())
    except text.NotText as error:
        raise BackendError(f"{folder / given}:{error.line}: {error}") from None
    except OSError as error:
        raise BackendError(f"cannot read the chat_template {folder / given}: {error.strerror}") from None


def _decoder_start_token(generation: Any) -> int:
    for token in (generation.decoder_start_token_id, generation.bos_token_id):
        if token is not None:
            return int(token)
    raise BackendError("the model's config has no decoder_start_token_id; add it to generation_config.json")


def _claim_gpu_memory(
    options: LlmOptions, gpu_budget: GpuBudget, context: int, token_bytes: int, sharing: int
) -> tuple[int, int]:
    """Claims GPU memory for the cache. Returns the context length, and the bytes that the instance has at first."""
    if given := options.kv_cache_memory_bytes:
        context = _fitting_context(options, context, given // token_bytes)
        room, budget = gpu_budget.claim(given, given, True, sharing)
        if given > room:
            logger.warning(
                "kv_cache_memory_bytes is %.0f MiB, but the GPU has only %.0f MiB for each instance that no other "
                "language model counts on; lower it, or the budgets of all of them are cut",
                *(given / MIB, room / MIB),
            )
        return context, budget
    whole = -(-context // CACHE_BLOCK_TOKENS) * CACHE_BLOCK_TOKENS * token_bytes
    least = whole if options.max_model_len else min(whole, _LEAST_CONTEXT * token_bytes)
    room, budget = gpu_budget.claim(least, whole, False, sharing)
    if room < (whole if options.max_model_len else CACHE_BLOCK_TOKENS * token_bytes):
        raise BackendError(
            f"the GPU has memory left for a key/value cache of only {room // token_bytes} tokens, not {context}; "
            "lower max_model_len or kv_cache_memory_bytes of the language models on it"
        )
    if budget < whole:
        logger.warning(
            "the GPU now has room for %d tokens of the context of %d, and longer requests are refused while that lasts",
            *(budget // token_bytes // CACHE_BLOCK_TOKENS * CACHE_BLOCK_TOKENS, context),
        )
    return context, budget


def _wanted_context(options: LlmOptions, config: Any, tokenizer: Any) -> int:
    """Returns the context length to aim for: max_model_len, or else the model's limit, or else the tokenizer's."""
    positions = getattr(config, "max_seq_len", None)  # MPT's name
    with contextlib.suppress(AttributeError, NotImplementedError):
        positions = config.max_position_embeddings
    asked = options.max_model_len
    if positions and asked and asked > positions:
        raise BackendError(f"max_model_len is {asked}, but the model has {positions} positions; lower it")
    trained = tokenizer.model_max_length if tokenizer.model_max_length < _NO_LIMIT else _UNSTATED_CONTEXT
    return int(asked or positions or trained)


def _fitting_context(options: LlmOptions, wanted: int, cached_tokens: int) -> int:
    """Cuts the context length down to what the cache holds, with a warning. Refuses to cut a given max_model_len."""
    most = cached_tokens // CACHE_BLOCK_TOKENS * CACHE_BLOCK_TOKENS
    if most < wanted:
        problem = f"the key/value cache has room for a context of only {most} tokens, not {wanted}"
        if options.max_model_len or not most:
            raise BackendError(f"{problem}; raise kv_cache_memory_bytes, or lower max_model_len")
        logger.warning("%s; for more, raise kv_cache_memory_bytes", problem)
    return min(wanted, most)
