"""A process that applies a model's chat template, parses its replies and counts tokens, all with transformers.

Each message, either way, is JSON after its length. The first is a TokenizerSource, and each other one a call.
"""

import importlib
import json
import os
import socket
import struct
import sys
from dataclasses import dataclass
from typing import Any

from despina.core.errors import Code, ServingError

LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class TokenizerSource:
    """Where a tokenizer comes from."""

    name: str  # a folder or a name on the Hub; if empty, `engine_arguments` has it
    folder: str  # where a relative path starts
    engine_arguments: str  # the text of vLLM's model.json or TensorRT-LLM's model.yaml
    template: str  # in place of the tokenizer's own


def serve(fd: int) -> None:
    """Answers each call on a socket with [null, its result] or [an error's code, its message], until that closes."""
    service: Any = None
    with socket.socket(fileno=fd) as channel, channel.makefile("rb") as reader:
        while head := reader.read(LENGTH.size):
            message = json.loads(reader.read(*LENGTH.unpack(head)))
            try:
                if service:
                    reply = [None, service.answer(*message)]
                else:
                    service, reply = _open(TokenizerSource(**message)), [None, None]
            except ServingError as error:
                reply = [error.code, error.message]
            except Exception as error:
                reply = [Code.INTERNAL, f"the model's tokenizer has failed: {error!r}"]
            data = json.dumps(reply, ensure_ascii=False).encode(errors="replace")
            channel.sendall(LENGTH.pack(len(data)) + data)


def _open(source: TokenizerSource) -> object:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # such as that PyTorch is missing
    try:
        yaml = importlib.import_module("yaml")
        text = source.engine_arguments
        arguments = json.loads(text) if text.lstrip().startswith("{") else yaml.safe_load(text) or {}
        if not arguments.get("trust_remote_code"):
            sys.modules["torch"] = None  # type: ignore[assignment]  # it would take seconds, and most of the memory
        from despina.runtime.backends.llm.tokenizer_service import TokenizerService, load_tokenizer
    except ImportError as error:
        fix = "install transformers and jinja2 beside Despina, or in the model's environment"
        raise ServingError(Code.UNSUPPORTED, f"a chat template needs the package {error.name}; {fix}") from None
    return TokenizerService(load_tokenizer(source.name, source.folder, arguments, source.template))
