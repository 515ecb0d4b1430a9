"""Reads a request's sampling parameters, under any of the names that vLLM and TensorRT-LLM have for them."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from despina.core.errors import closest, invalid, listing, quote
from despina.core.spelling import spelling_hint
from despina.runtime.backends.llm import settings, structured
from despina.runtime.backends.llm.structured import parse_if_json

MAX_LOGPROBS = 20
_MAX_STOPS = 64
_LONGEST_STOP = 1024
_LONGEST_SALT = 1024


@dataclass(frozen=True)
class SamplingParams:
    """One request's sampling parameters. None leaves a value to the model's generation_config.json."""

    max_tokens: int | None = None  # here, None is as many as the context has room for
    min_tokens: int = 0
    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # how many of the likeliest tokens to report beside the chosen one
    cache_salt: str = ""


NAMES = [each.name for each in fields(SamplingParams)]
_KNOWN = [*NAMES, *structured.NAMES]
_ALIASES = {"max_new_tokens": "max_tokens", "random_seed": "seed", "stop_words": "stop", "end_id": "stop_token_ids"}
_ALIASES |= {"min_new_tokens": "min_tokens", "stop_strings": "stop", "eos_token_id": "stop_token_ids"}
# Unsupported parameters, each with its neutral values. Any other value is refused, since it would change the answer.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("n", "best_of", "beam_width", "length_penalty"), (1,)),
    **dict.fromkeys(("use_beam_search", "return_perf_metrics", "early_stopping"), (False,)),
    **dict.fromkeys(("bad_words", "lora_name", "image", "prompt_logprobs", "truncate_prompt_tokens"), ("", [], [""])),
    **dict.fromkeys(("response_format", "allowed_token_ids", "embedding_request"), ()),
    # Only the model's generation config can set these, unless they are among NAMES.
    **{name: (*neutral, "", []) for name, neutral in (settings.HONOURED | settings.REFUSED).items()},
}
_WITHOUT_EFFECT = ("pad_id",)
_SWITCHES = ("do_sample", "ignore_eos", "include_stop_str_in_output", "skip_special_tokens")


def read_parameters(given: Mapping[str, Any], vocabulary: int, strict: bool) -> dict[str, Any]:
    """Returns the checked SamplingParams fields in `given`. An unknown name is refused if `strict` or a likely typo."""
    values = {}
    for written, value in given.items():
        name = written.removeprefix("sampling_param_")
        name = _ALIASES.get(name, name)
        if name in NAMES:
            check, description = _CHECKS[name]
            try:
                if value is not None or name == "max_tokens":
                    values[name] = None if value is None else check(value, vocabulary)
            except (ValueError, TypeError, OverflowError):
                raise invalid(f"{quote(written)} must be {description}, got {quote(value)}") from None
        elif name in _UNSUPPORTED:
            if value is not None and parse_if_json(value) not in _UNSUPPORTED[name]:
                raise invalid(f"{quote(written)} is not supported, got {quote(value)}; leave it out")
        elif name not in _WITHOUT_EFFECT and (strict or closest(name, _KNOWN, cutoff=0.8)):
            hint = spelling_hint(name, _KNOWN)
            raise invalid(f"there is no sampling parameter {quote(written)}{hint or f'; there are {listing(_KNOWN)}'}")
    return values


def parse_json(what: str, text: str, kind: type[Any]) -> Any:
    """Parses the JSON of the input `what`, and refuses the request unless it is a `kind` (dict or list)."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise invalid(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, kind):
        raise invalid(f"{what} must be a JSON {'object' if kind is dict else 'array'}, got {quote(text)}")
    return value


def pop_switch(given: dict[str, Any], name: str, default: bool = False) -> bool:
    """Removes and returns a parameter that is true or false."""
    value = given.pop(name, default)
    if str(value).lower() not in ("true", "false"):
        raise invalid(f"{quote(name)} must be true or false, got {quote(value)}")
    return str(value).lower() == "true"


Check = Callable[[Any, int], Any]  # of a value, given the vocabulary's size


def _number_check(lowest: float, highest: float, kind: type = float) -> Check:
    """Returns a check that takes a number from `lowest` to `highest`, and only a whole one if `kind` is int."""

    def check(value: Any, vocabulary: int) -> Any:
        number = parse_if_json(value)
        if type(number) not in (int, float) or not lowest <= number <= highest or (kind is int and number % 1):
            raise ValueError
        return kind(number)

    return check


def _check_switch(value: Any, vocabulary: int) -> bool:
    return bool(["false", "true", "0", "1"].index(str(value).lower()) % 2)


def _check_stop_strings(value: Any, vocabulary: int) -> tuple[str, ...]:
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, list) or len(strings) > _MAX_STOPS:
        raise ValueError
    if not all(isinstance(each, str) and len(each.encode()) <= _LONGEST_STOP for each in strings):
        raise ValueError
    return tuple(filter(None, strings))


def _check_salt(value: Any, vocabulary: int) -> str:
    if not (isinstance(value, str) and 0 < len(value.encode()) <= _LONGEST_SALT):
        raise ValueError
    return value


def _check_token_ids(value: Any, vocabulary: int) -> tuple[int, ...]:
    check, value = _number_check(0, vocabulary - 1, int), parse_if_json(value)
    return tuple(check(each, vocabulary) for each in (value if isinstance(value, list) else [value]))


def _check_logit_bias(value: Any, vocabulary: int) -> dict[int, float]:
    if not isinstance(value := parse_if_json(value), dict):
        raise ValueError
    check = _number_check(-100, 100)
    return dict(zip(_check_token_ids([*value], vocabulary), (check(each, 0) for each in value.values()), strict=True))


# Each parameter's check, and what its error message says that it takes.
_CHECKS: dict[str, tuple[Check, str]] = {
    "max_tokens": (_number_check(1, 2**63, int), "a whole number from 1"),
    "min_tokens": (_number_check(0, 2**63, int), "a whole number from 0"),
    "temperature": (_number_check(0, 100), "a number from 0 to 100"),
    "top_k": (_number_check(-1, 2**63, int), "a whole number; 0 or -1 for no limit"),
    **dict.fromkeys(("top_p", "min_p"), (_number_check(0, 1), "a number from 0 to 1")),
    "seed": (_number_check(-(2**63), 2**64, int), "a whole number of 64 bits"),
    "repetition_penalty": (_number_check(0.01, 100), "a number from 0.01 to 100"),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), (_number_check(-2, 2), "a number from -2 to 2")),
    "logit_bias": (_check_logit_bias, "an object from the model's token ids to numbers from -100 to 100"),
    "stop": (_check_stop_strings, f"a string, or up to {_MAX_STOPS} of them, of up to {_LONGEST_STOP} bytes"),
    "stop_token_ids": (_check_token_ids, "a list of the model's token ids"),
    "logprobs": (_number_check(0, MAX_LOGPROBS, int), f"a whole number from 0 to {MAX_LOGPROBS}"),
    "cache_salt": (_check_salt, f"a string of 1 to {_LONGEST_SALT} bytes"),
    **dict.fromkeys(_SWITCHES, (_check_switch, "true or false")),
}
