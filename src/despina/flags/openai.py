"""The flags of Triton's OpenAI front end."""

import argparse
import os
from dataclasses import replace
from pathlib import Path

from despina.core.errors import quote
from despina.core.system.text import decode
from despina.engine.options import ChatOptions
from despina.flags.parsing import flag_group, integer, verbosity
from despina.frontends.endpoint_options import Address, EndpointOptions

# Its other spellings of our flags.
_ALIASES = {
    "kserve-http-port": ("http_port", integer(0, 65535)),
    "kserve-grpc-port": ("grpc_port", integer(0, 65535)),
    "tritonserver-log-verbose-level": ("log_verbose", verbosity),
}


class _SetAddresses(argparse.Action):
    def __call__(self, parser: object, flags: argparse.Namespace, host: object, option: str | None = None) -> None:
        flags.http_address = flags.grpc_address = host


def add_to(parser: argparse.ArgumentParser) -> None:
    add = flag_group(parser, "the OpenAI API")
    add("openai-port", integer(0, 65535), None, "also serve it on a port of its own")
    add("tokenizer", _parse_tokenizer, "", "whose chat template serves models without the input messages", "MODEL")
    add("chat-template", _read_template, "", "a Jinja template in place of the tokenizer's", "FILE")
    add("default-max-tokens", integer(1), None, "the limit for a call that gives none")
    add("lora-separator", str, "", "what stands between a model's name and its LoRA adapter's", "TEXT")
    for flag, (name, kind) in _ALIASES.items():
        parser.add_argument(f"--{flag}", dest=name, type=kind, help=argparse.SUPPRESS, default=argparse.SUPPRESS)
    parser.add_argument("--host", action=_SetAddresses, help=argparse.SUPPRESS)
    parser.add_argument("--enable-kserve-frontends", action="store_true", help=argparse.SUPPRESS)  # they always are


def read_options(flags: argparse.Namespace) -> ChatOptions:
    limit = flags.default_max_tokens or 0
    return ChatOptions(flags.tokenizer, flags.chat_template, limit, flags.lora_separator)


def apply(flags: argparse.Namespace, endpoints: EndpointOptions) -> EndpointOptions:
    """Returns `endpoints` with the OpenAI port, which has the HTTP port's address and TLS. Raises ValueError."""
    if flags.openai_port is None:
        return endpoints
    if not endpoints.http and (flags.http_use_ssl or flags.http_use_ssl_mutual):
        raise ValueError("--openai-port takes its TLS from the HTTP port; leave out --allow-http=false")
    http = endpoints.http or Address(flags.http_address, 0)
    if flags.openai_port and flags.openai_port == http.port:
        return endpoints
    return replace(endpoints, openai=replace(http, port=flags.openai_port))


def _parse_tokenizer(text: str) -> str:
    return os.path.abspath(text) if os.path.isdir(text) else text


def _read_template(text: str) -> str:
    try:
        return text and decode(Path(text).read_bytes())
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {quote(text)}: {getattr(error, 'strerror', error)}") from None
