"""Loads a model and its tokenizer, and settles the limits that it is served with."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from despina.backend import BackendError
from despina.core.limits import MIB
from despina.core.log import logger
from despina.core.system import text
from despina.core.system.machine import usable_memory
from despina.runtime.backends.llm.generation_config import resolve_generation_config
from despina.runtime.backends.llm.gguf_files import locate_gguf
from despina.runtime.backends.llm.gguf_model import GgufModel
from despina.runtime.backends.llm.gguf_tokenizer import load_gguf_tokenizer
from despina.runtime.backends.llm.gpu_budget import GpuBudget
from despina.runtime.backends.llm.hub import locate_model
from despina.runtime.backends.llm.options import LlmOptions
from despina.runtime.backends.llm.runner import StepRunner
from despina.runtime.backends.llm.scheduler import CACHE_BLOCK_TOKENS, StepLimits
from despina.runtime.backends.llm.weights import explaining_load_errors, load_checkpoint, load_gguf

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
    if files := locate_gguf(options, folder):
        gguf = GgufModel(files)
        source, weights = None, load_gguf(options, gguf, device)
        tokenizer = _load_tokenizer(options, folder, None) if options.tokenizer else load_gguf_tokenizer(gguf)
    else:
        source = locate_model(options.model, options, folder, with_weights=True)
        weights, tokenizer = load_checkpoint(options, source, device), _load_tokenizer(options, folder, source)
    if options.chat_template:
        tokenizer.chat_template = _read_chat_template(options.chat_template, folder)
    runner, vocabulary, token_bytes = weights.runner, weights.vocabulary, weights.token_bytes
    generation = resolve_generation_config(weights.generation, vocabulary, tokenizer, options, source, folder)
    first_token = _decoder_start_token(generation) if weights.is_encoder_decoder else None
    context = _wanted_context(options, weights.positions, tokenizer)
    # Any request has to fit when it is alone.
    context_token_bytes = token_bytes * (2 if weights.is_encoder_decoder else 1)
    if gpu_budget:
        context, budget = _claim_gpu_memory(options, gpu_budget, context, context_token_bytes, sharing)
    else:
        budget = options.kv_cache_memory_bytes or int(usable_memory() * _SHARE_OF_MEMORY / sharing)
        context = _fitting_context(options, context, budget // context_token_bytes)
    limits = StepLimits(
        options.max_num_seqs,
        options.max_num_batched_tokens or _STEP_TOKENS[device.type],
        budget // token_bytes,
        runner.longest_chunk,
        # A recurrent layer may take several tokens for the start of a sequence, and forget its state.
        splits_prompts=not weights.is_recurrent,
        shares_prefixes=runner.shares_prefixes and options.enable_prefix_caching,
    )
    weights.start(limits)
    logger.info(
        "%s in %s: a context of %d tokens, and a key/value cache of %s %.0f MiB, which is %d tokens",
        *(options.model, weights.description, context),
        *("currently" if gpu_budget else "up to", budget / MIB, limits.cached_tokens),
    )
    return LoadedLlm(
        device, tokenizer, generation, runner, limits, context, vocabulary, first_token, token_bytes, gpu_budget
    )


def _load_tokenizer(options: LlmOptions, folder: Path, source: Path | None) -> Any:
    """Loads the tokenizer that the options name, or else the one in the model's folder, `source`."""
    if not source or options.tokenizer or options.tokenizer_revision:
        source = locate_model(options.tokenizer or options.model, options, folder, with_weights=False)
    with explaining_load_errors(options):
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=options.trust_remote_code)
    files = ["tokenizer_config.json", "tokenizer.json", *tokenizer.vocab_files_names.values()]
    if not any((source / name).is_file() for name in files):
        # transformers then makes one without a vocabulary, to which every prompt is empty.
        raise BackendError(f"{source} has no tokenizer; save it there too, or name one with `tokenizer`")
    return tokenizer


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


def _wanted_context(options: LlmOptions, positions: int | None, tokenizer: Any) -> int:
    """Returns the context length to aim for: max_model_len, or else the model's limit, or else the tokenizer's."""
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
