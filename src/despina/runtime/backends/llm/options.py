"""Reads and checks a language model's model.yaml, or vLLM's model.json."""

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from despina.backend import BackendError
from despina.core.config import ModelConfig
from despina.core.errors import quote
from despina.core.log import logger
from despina.core.spelling import spelling_hint
from despina.core.system import text
from despina.runtime.backends import import_framework
from despina.runtime.backends.llm import parameters, settings

_DTYPES = {"half": "float16", "float": "float32"} | {each: each for each in ("auto", "float32", "float16", "bfloat16")}
_QUANTIZATIONS = {"int8": "int8", "gguf": "gguf", "none": None, "": None}
_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?) *(?:([kmgt])(i?)b?|b)?", re.IGNORECASE)

# TensorRT-LLM's names.
_ALIASES = {
    "max_seq_len": "max_model_len",
    "max_batch_size": "max_num_seqs",
    "max_num_tokens": "max_num_batched_tokens",
}
# These values ask for just what happens here anyway.
_HARMLESS_VALUES = {
    "backend": "pytorch",
    "tensor_parallel_size": 1,
    "pipeline_parallel_size": 1,
    "enforce_eager": True,
    "enable_chunked_prefill": True,
}


@dataclass(frozen=True)
class LlmOptions:
    """The options of a model.yaml or model.json that have an effect, under vLLM's names."""

    model: str
    task: str = "auto"  # or "generate", "embed", "score" or "transcription"
    runner: str = "auto"  # or "generate" or "pooling"
    convert: str = "auto"  # or "embed" or "classify"
    revision: str | None = None
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    chat_template: str | None = None  # a file's name, or the template itself
    trust_remote_code: bool = False
    download_dir: str | None = None
    dtype: str = "auto"
    quantization: str | None = None  # "int8", or "gguf" for a model that is in such a file
    hf_overrides: Mapping[str, Any] | None = None
    generation_config: str = "auto"  # or "vllm" for none, or a folder
    override_generation_config: Mapping[str, Any] | None = None
    seed: int | None = None
    max_audio_seconds: int = 3600
    max_model_len: int | None = None
    max_num_seqs: int = 64
    max_num_batched_tokens: int | None = None
    kv_cache_memory_bytes: int | None = None
    enable_prefix_caching: bool = True

    def dtype_on(self, device_type: str) -> str:
        """Returns `dtype`, where "auto" on a CPU is float32: few CPUs compute in 16 bits."""
        return "float32" if self.dtype == "auto" and device_type == "cpu" else self.dtype


def read_options(file: Path, warns: bool = True) -> LlmOptions:
    """Reads a model's options. An unknown one gets a warning, or an error if it would change the answers."""
    written = _parse_file(file)
    values: dict[str, Any] = {}
    known = [each.name for each in fields(LlmOptions)]
    for key, value in written.items():
        name = _ALIASES.get(key, key)
        if name not in known:
            _refuse_if_answers_would_change(file, key, value)
            if warns and key != "triton_config" and not (key in _HARMLESS_VALUES and _HARMLESS_VALUES[key] == value):
                hint = spelling_hint(str(key), known)
                logger.warning("%s: the option %s has no effect here%s", file, quote(key), hint)
        elif value is not None:
            try:
                values[name] = _CHECKS.get(name, _parse_text)(value)
            except ValueError as error:
                raise BackendError(f"{file}: {key} must be {error}, got {quote(value)}") from None
    if "model" not in values:
        raise BackendError(f"{file} names no model; write `model: ORGANISATION/NAME`, or the path of a model's folder")
    return LlmOptions(**values)


def _refuse_if_answers_would_change(file: Path, key: str, value: Any) -> None:
    if settings.is_active_setting(settings.REFUSED_ARGUMENTS | settings.REFUSED, key, value):
        fix = "leave it out, or use vLLM's own backend"
        if key.startswith("quant"):
            fix = "leave it out: a quantized model is loaded as its config.json says"
        elif key in ("rope_scaling", "rope_theta", "model_kwargs"):
            fix = "give it in hf_overrides"
    elif key in settings.HONOURED and value is not None:
        fix = "give it in override_generation_config"
    elif key in parameters.NAMES and value is not None:
        fix = "give it in each request"
    else:
        for inner, each in value.items() if key == "kv_cache_config" and isinstance(value, dict) else ():
            _refuse_if_answers_would_change(file, f"{key}.{inner}", each)
        return
    raise BackendError(f"{file}: the option {quote(key)} is not supported, and would change the answers; {fix}")


def refuse_max_batch_size(config: ModelConfig) -> None:
    if config.max_batch_size:
        raise BackendError("the llm backend makes its own batches; remove max_batch_size, and see max_num_seqs")


def local_folder(name: str, folder: Path) -> Path | None:
    """Returns the folder that `name` means, relative to `folder` or else the working directory; None for a Hub name."""
    path = Path(os.path.expanduser(name))
    if found := next((each for each in (folder / path, path) if os.path.isdir(each)), None):
        return found
    if name.startswith((".", "/", "~")) or name.count("/") > 1 or "\\" in name:
        raise BackendError(f"there is no folder {quote(name)}; a relative path starts at {folder}")
    return None


def local_model(name: str, folder: Path) -> Path | None:
    """Returns the folder or the GGUF file that `name` means, as `local_folder` does; None for a Hub name."""
    if not name.lower().endswith(".gguf"):
        return local_folder(name, folder)
    path = Path(os.path.expanduser(name))
    if found := next((each for each in (folder / path, path) if os.path.isfile(each)), None):
        return found
    if name.startswith((".", "/", "~")) or name.count("/") < 2 or ".." in path.parts:
        raise BackendError(f"there is no file {quote(name)}; a relative path starts at {folder}")
    return None


def _parse_file(file: Path) -> Mapping[Any, Any]:
    yaml = import_framework("yaml", extra="llm")
    try:
        content = text.decode(file.read_bytes())
        written = json.loads(content) if file.suffix == ".json" else _load_yaml(yaml, content)
    except text.NotText as error:
        raise BackendError(f"{file}:{error.line}: {error}") from None
    except json.JSONDecodeError as error:
        raise BackendError(f"{file}:{error.lineno}: this is not valid JSON: {error.msg}") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{file}:{mark.line + 1}" if mark else file
        problem = f"this is not valid YAML: {getattr(error, 'problem', error)}"
        raise BackendError(f"{place}: {problem}; write `name: value` lines, with plain spaces") from None
    if not isinstance(written, dict | None):
        fix = "write `model: NAME`, with a plain space after the colon"
        raise BackendError(f"{file} must hold options by name, got {quote(written)}; {fix}")
    return written or {}


def _load_yaml(yaml: Any, content: str) -> Any:
    """Parses YAML, again with tabs expanded if that fails. PyYAML refuses harmless tabs, but a template's must stay."""
    try:
        return yaml.safe_load(content)
    except yaml.YAMLError:
        return yaml.safe_load(content.expandtabs(2))


def _parse_text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("a string; put it in quotes")
    return value


def _parse_name(value: object) -> str:
    return _parse_text(value).strip()


def _parse_count(value: object) -> int:
    if isinstance(value, bool) or not re.fullmatch(r"0*[1-9][0-9]{0,9}", str(value)):
        raise ValueError("a whole number from 1")
    return int(str(value))


def _parse_seed(value: object) -> int:
    if not re.fullmatch(r"-?[0-9]{1,20}", str(value)):
        raise ValueError("a whole number")
    return int(str(value))


def _parse_mapping(value: object) -> Mapping[str, Any]:
    if not (isinstance(value, dict) and all(isinstance(key, str) for key in value)):
        raise ValueError("values by name, such as {NAME: VALUE}")
    return value


def _parse_switch(value: object) -> bool:
    if str(value).lower() not in ("true", "false"):
        raise ValueError("true or false")
    return str(value).lower() == "true"


def _parse_dtype(value: object) -> str:
    if str(value).lower() not in _DTYPES:
        raise ValueError("auto, float32, float16 or bfloat16")
    return _DTYPES[str(value).lower()]


def _parse_quantization(value: object) -> str | None:
    if str(value).lower() not in _QUANTIZATIONS:
        raise ValueError("int8, gguf, or left out for a model whose config.json says how it is quantized")
    return _QUANTIZATIONS[str(value).lower()]


def _one_of(names: str, **synonyms: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if (name := synonyms.get(str(value).lower(), str(value).lower())) not in names.split():
            raise ValueError(f"one of {', '.join(names.split())}")
        return name

    return parse


def _parse_byte_size(value: object) -> int:
    if not (match := _SIZE.fullmatch(str(value).strip())) or not float(match[1]):
        raise ValueError("a size, such as 2147483648 or 2GiB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index((match[2] or " ").lower()))


_CHECKS: dict[str, Callable[[object], object]] = {
    **dict.fromkeys(("model", "tokenizer"), _parse_name),
    **dict.fromkeys(("hf_overrides", "override_generation_config"), _parse_mapping),
    **dict.fromkeys(("max_model_len", "max_num_seqs", "max_num_batched_tokens"), _parse_count),
    **dict.fromkeys(("trust_remote_code", "enable_prefix_caching"), _parse_switch),
    "task": _one_of("auto generate embed score transcription", embedding="embed", classify="score", rerank="score"),
    "runner": _one_of("auto generate pooling"),
    "convert": _one_of("auto embed classify", none="auto"),
    "dtype": _parse_dtype,
    "quantization": _parse_quantization,
    "seed": _parse_seed,
    "max_audio_seconds": _parse_count,
    "kv_cache_memory_bytes": _parse_byte_size,
}
