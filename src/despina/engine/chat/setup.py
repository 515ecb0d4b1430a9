"""Reads, as a text model loads, where its tokenizer is and which LoRA adapters it has."""

import contextlib
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from despina.core.config import ModelConfig
from despina.core.errors import ServingError, invalid
from despina.core.parameters import CHAT_TEMPLATE, CHAT_TOKENIZER
from despina.core.system.text import decode
from despina.core.tensors import Array
from despina.engine.chat.formats import TextFormat
from despina.engine.chat.tokenizer import TokenizerProcess
from despina.engine.options import ChatOptions
from despina.repository.config.parse.pbtxt import read_config
from despina.repository.config.to_json import to_config
from despina.repository.layout import CONFIG_FILE
from despina.runtime.tokenizer_process import TokenizerSource

_ENGINE_FILES = {TextFormat.VLLM: "model.json", TextFormat.LLM_API: "model.yaml"}
_TOKENIZER_DIR = "tokenizer_dir"  # a parameter of TensorRT-LLM's preprocessing model

LoraInputs = Mapping[str, Array]  # the tensors that select an adapter; vLLM needs only its name


@dataclass(frozen=True)
class ChatSetup:
    """How a loaded model is given prompts."""

    format: TextFormat
    tokenizer: TokenizerProcess | None
    loras: Mapping[str, LoraInputs]


def find_tokenizer(
    format: TextFormat, config: ModelConfig, folder: Path, steps: Sequence[ModelConfig], options: ChatOptions
) -> TokenizerSource | None:
    """Returns the tokenizer that the config names, or else the flag, or else the model's engine. Raises ServingError.

    `folder` is the version's, and `steps` are the configs of an ensemble's steps.
    """
    parameters = config.parameters
    name, engine_arguments = parameters.get(CHAT_TOKENIZER) or options.tokenizer, ""
    if not name and format is TextFormat.INFLIGHT_BATCHER:
        configs = [config, *(steps or _preprocessing_beside(folder.parent))]
        name = next(filter(None, (each.parameters.get(_TOKENIZER_DIR) for each in configs)), "")
    if format in _ENGINE_FILES and (file := folder / _ENGINE_FILES[format]).is_file():
        engine_arguments = _read_text(file)
    if not (name or engine_arguments):
        return None
    template = _read_text(folder / given) if (given := parameters.get(CHAT_TEMPLATE)) else options.template
    return TokenizerSource(name, str(folder.absolute()), engine_arguments, template)


def read_loras(format: TextFormat, folder: Path) -> dict[str, LoraInputs]:
    """Returns the adapters in a version's multi_lora.json, by name. Raises ServingError."""
    if not (file := folder / "multi_lora.json").is_file():
        return {}
    try:
        paths = dict(json.loads(_read_text(file)))
        if format is TextFormat.INFLIGHT_BATCHER:
            return {name: _lora_inputs(Path(path)) for name, path in paths.items()}
        arguments: dict[str, Any] = json.loads(_read_text(folder / "model.json")) if format is TextFormat.VLLM else {}
    except (OSError, ValueError, TypeError, EOFError) as error:
        raise invalid(f"cannot read the adapters of {file}: {error}; it maps each name to a folder") from None
    return {name: {} for name in paths} if str(arguments.get("enable_lora")).lower() == "true" else {}


def _lora_inputs(folder: Path) -> LoraInputs:
    files = {name: np.load(folder / f"model.{name}.npy") for name in ("lora_weights", "lora_config")}
    # The engine ignores the weights if it has cached the id. Its cache outlives this model, and serves others too.
    digest = hashlib.sha256(b"".join(each.tobytes() for each in files.values())).digest()
    return {"lora_task_id": np.array([[int.from_bytes(digest[:7], "little")]], np.uint64), **files}


def _preprocessing_beside(model: Path) -> list[ModelConfig]:
    """Returns the config of the model that tensorrt_llm_bls calls to tokenize, which need not be loaded yet."""
    with contextlib.suppress(ServingError):
        return [to_config(read_config(model.parent / "preprocessing" / CONFIG_FILE)[0])]
    return []


def _read_text(file: Path) -> str:
    try:
        return decode(file.read_bytes())
    except (OSError, ValueError) as error:
        raise invalid(f"cannot read {file}: {getattr(error, 'strerror', error)}") from None
