"""Resolves the GenerationConfig that a model is served with. What would change its answers is honoured or refused."""

import contextlib
from pathlib import Path
from typing import Any

import torch
import transformers

from despina.backend import BackendError
from despina.core.errors import quote
from despina.core.log import logger
from despina.core.spelling import spelling_hint
from despina.runtime.backends.llm.options import LlmOptions, local_folder
from despina.runtime.backends.llm.parameters import SamplingParams
from despina.runtime.backends.llm.sampling import TokenSampler
from despina.runtime.backends.llm.settings import HONOURED, REFUSED, SAMPLING, WITHOUT_EFFECT, is_active_setting

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "decoder_start_token_id")
_MARK = "Despina's answer"


def resolve_generation_config(
    own: Any, vocabulary: int, tokenizer: Any, options: LlmOptions, source: Path | None, folder: Path
) -> Any:
    """Returns the checked config, whose `eos_token_id` and `stop_strings` are lists of all that ends an answer."""
    try:
        config = _load_base_config(own, options.generation_config, source, folder)
        _apply_overrides(config, dict(options.override_generation_config or {}))
        _refuse_unsupported(config)
        _collect_eos_tokens(config, tokenizer, vocabulary)
        # A wrong value fails here once, and not in every request.
        sampler = TokenSampler(SamplingParams(), config, [0], 1, 3, config.eos_token_id, torch.device("cpu"))
        sampler.choose(torch.zeros(vocabulary), [0])
    except BackendError:
        raise
    except Exception as error:
        fix = "correct generation_config.json, or the option override_generation_config"
        raise BackendError(f"the model's generation config cannot be used: {error}; {fix}") from None
    return config


def _load_base_config(own: Any, choice: str, source: Path | None, folder: Path) -> Any:
    """Returns the config that the option `generation_config` picks: the model's `own`, an empty one, or a folder's."""
    if choice == "auto":  # read again, since transformers passes over a file that is not JSON
        has_file = source and (source / "generation_config.json").is_file()
        return transformers.GenerationConfig.from_pretrained(source) if has_file else own
    if choice == "vllm":
        config = transformers.GenerationConfig()
    elif found := local_folder(choice, folder):
        config = transformers.GenerationConfig.from_pretrained(found)
    else:
        raise BackendError(f"generation_config must be auto, vllm or a folder, got {quote(choice)}")
    config.update(defaults_only=True, **{name: getattr(own, name) for name in _TOKEN_IDS})
    return config


def _apply_overrides(config: Any, overrides: dict[str, Any]) -> None:
    if any(overrides.get(name) is not None for name in SAMPLING):  # vLLM has no do_sample
        overrides.setdefault("do_sample", True)
    if unknown := [*config.update(**overrides)]:
        hint = spelling_hint(unknown[0], [*HONOURED]) or "; leave it out"
        raise BackendError(f"override_generation_config has {quote(unknown[0])}, which is no generation setting{hint}")


def _refuse_unsupported(config: Any) -> None:
    """Refuses settings that are not implemented or are out of range, and warns of unknown ones."""
    fields = vars(transformers.GenerationConfig())
    for name, value in vars(config).items():
        if value is None or name.startswith("_"):
            continue
        if name not in fields:
            logger.warning("%s in the model's generation config has no effect, as in transformers", quote(name))
        elif _is_unsupported(config, name, value):
            raise BackendError(
                f"the model's generation config has {name}={quote(value)}, which is not supported; to serve it without "
                f"that, write `override_generation_config: {{{name}: null}}` in its model.yaml"
            )
    for name in ("max_length", "max_new_tokens", "max_time", "temperature", "top_k", "top_p", "min_p"):
        value, kinds = getattr(config, name), (int,) if name.endswith(("length", "tokens", "_k")) else (int, float)
        if value is not None and (type(value) not in kinds or value < -(name == "top_k")):
            raise ValueError(f"{name} must be a {'whole ' * (float not in kinds)}number from 0, got {quote(value)}")


def _is_unsupported(config: Any, name: str, value: Any) -> bool:
    if name == "penalty_alpha" and (config.do_sample or config.top_k in (0, 1)):
        return False  # contrastive search is off
    if name == "cache_implementation":
        return bool(value == "quantized")
    if name == "decoder_start_token_id":
        return not isinstance(value, int)
    is_new = not (name in HONOURED or name in REFUSED or name in WITHOUT_EFFECT)  # in a later transformers
    return bool(value) if is_new else is_active_setting(REFUSED, name, value)


def _collect_eos_tokens(config: Any, tokenizer: Any, vocabulary: int) -> None:
    """Adds to `eos_token_id` the tokenizer's end tokens, and the stop strings that are special tokens."""
    # Special tokens are left out of the text in which stop strings are sought, so they must match by id.
    special = {token.content: number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    stops = [each for each in _as_list(config.stop_strings) if each]
    config.stop_strings = [each for each in stops if each not in special]
    if mixed := [each for each in config.stop_strings if any(token in each for token in special)]:
        raise ValueError(f"{quote(mixed[0])} in stop_strings has a special token and more, so give that token alone")
    after = _text_after_answer(tokenizer)
    ends = [tokenizer.eos_token_id, special.get(max(filter(after.startswith, special), key=len, default=""))]
    own = _as_list(config.eos_token_id)
    if added := sorted({each for each in ends if each is not None and each < vocabulary} - {*own}):
        names = ", ".join(map(quote, tokenizer.convert_ids_to_tokens(added)))
        logger.info("answers also end at the tokenizer's %s, which the model's generation config lacks", names)
    config.eos_token_id = [*own, *added, *(special[each] for each in stops if each in special)]


def _text_after_answer(tokenizer: Any) -> str:
    """Returns what the chat template writes after the assistant's last message."""
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARK}]
    with contextlib.suppress(Exception):  # there may be no template, and one may raise anything
        return str(tokenizer.apply_chat_template(messages, tokenize=False)).partition(_MARK)[2].lstrip()
    return ""


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else [*value] if isinstance(value, list | tuple) else [value]
