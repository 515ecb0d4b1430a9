"""The flags of `despina serve`: Triton's, with its spellings and defaults."""

import argparse
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from despina.cli import triton_flags
from despina.cli.cache_flags import cache_options
from despina.core.errors import quote, suggestion
from despina.core.limits import DEFAULT_MAX_INPUT_BYTES, MAX_MESSAGE_BYTES
from despina.core.log import LogSettings
from despina.engine.options import EngineOptions, LocalCacheOptions, RedisOptions
from despina.frontends.endpoints import Address, EndpointOptions
from despina.repository.backends import ONNX
from despina.repository.model import ConfigOptions
from despina.runtime.backends import onnx_options
from despina.scheduling.rate_limiter import Pool

_BOOLEANS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}
_BACKEND_SETTING = re.compile(r"(?:([^,=]*),)?([^=]+)=(.*)", re.DOTALL)


@dataclass(frozen=True)
class ServeOptions:
    engine: EngineOptions
    endpoints: EndpointOptions
    exit_on_error: bool
    exit_timeout_seconds: int
    warnings: tuple[str, ...]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"despina: {message}\nSee `despina serve --help`.\n")


def parse(arguments: Sequence[str]) -> ServeOptions:
    """Exits with a message if the flags are wrong."""
    parser = _make_parser()
    flags, unknown = parser.parse_known_args(arguments)
    if unknown:
        name = unknown[0].partition("=")[0]
        if not name.startswith("-"):
            parser.error(f"unexpected argument {quote(name)}; a repository is given as --model-repository DIR")
        parser.error(f"unknown flag {quote(name)}{suggestion(name, parser._option_string_actions)}")
    if refusal := next(triton_flags.refusals(flags), None):
        parser.error(refusal)
    if not flags.model_repository:
        parser.error("--model-repository DIR is required")
    if flags.load_model and flags.model_control_mode != "explicit":
        parser.error("--load-model needs --model-control-mode=explicit; otherwise all models are loaded")
    if "*" in flags.load_model and len(flags.load_model) > 1:
        parser.error("--load-model='*' loads all models, so it must be the only --load-model")
    warnings = [*triton_flags.warnings(flags), *_warnings(flags)]
    try:
        engine = _engine(flags, cache_options(flags.cache_config, flags.response_cache_byte_size, warnings))
    except ValueError as error:
        parser.error(str(error))
    return ServeOptions(engine, _endpoints(flags), flags.exit_on_error, flags.exit_timeout_secs, tuple(warnings))


def _engine(flags: argparse.Namespace, cache: LocalCacheOptions | RedisOptions | None) -> EngineOptions:
    backend_settings: dict[str, dict[str, str]] = {}
    for backend, key, value in flags.backend_config:
        backend_settings.setdefault(backend, {})[key] = value
    loads_all = flags.model_control_mode != "explicit" or "*" in flags.load_model
    return EngineOptions(
        repositories=tuple(flags.model_repository),
        server_id=flags.id,
        startup_models=None if loads_all else frozenset(flags.load_model),
        strict_readiness=flags.strict_readiness,
        parallel_loads=flags.model_load_thread_count,
        load_retries=flags.model_load_retry_count,
        cache=cache,
        rate_limit=flags.rate_limit != "off",
        rate_limit_resources=dict(flags.rate_limit_resource),
        config=ConfigOptions(
            auto_complete=not (flags.disable_auto_complete_config or flags.strict_model_config),
            config_name=flags.model_config_name,
            backend_directory=flags.backend_directory,
            backend_settings=backend_settings,
        ),
        log=LogSettings(
            flags.log_verbose,
            flags.log_info,
            flags.log_warning,
            flags.log_error,
            flags.log_format,
            flags.log_file and os.path.abspath(flags.log_file),
        ),
    )


def _endpoints(flags: argparse.Namespace) -> EndpointOptions:
    return EndpointOptions(
        http=Address(flags.http_address, flags.http_port, flags.reuse_http_port) if flags.allow_http else None,
        grpc=Address(flags.grpc_address, flags.grpc_port, flags.reuse_grpc_port) if flags.allow_grpc else None,
        metrics=Address(flags.metrics_address or flags.http_address, flags.metrics_port)
        if flags.allow_metrics
        else None,
        max_input_bytes=min(flags.http_max_input_size, MAX_MESSAGE_BYTES),
        compress_grpc_responses=flags.grpc_infer_response_compression_level != "none",
    )


def _warnings(flags: argparse.Namespace) -> list[str]:
    warnings = [
        f"--backend-config: {quote(key)} has no effect here"
        for backend, key, _ in flags.backend_config
        if not (backend in ("", ONNX) and (key == "default-max-batch-size" or onnx_options.is_option(key)))
    ]
    if flags.http_max_input_size > MAX_MESSAGE_BYTES:
        warnings.append(f"--http-max-input-size is lowered to {MAX_MESSAGE_BYTES}, the most for one request")
    if flags.model_control_mode != "none":
        warnings.append(f"--model-control-mode={flags.model_control_mode}: this version loads models at start-up only")
    if flags.rate_limit_resource and flags.rate_limit == "off":
        warnings.append("--rate-limit-resource has no effect without --rate-limit=execution_count")
    return warnings


def _make_parser() -> _Parser:
    parser = _Parser(
        prog="despina serve",
        usage="despina serve --model-repository DIR [flags]",
        description="Serves Triton model repositories over HTTP and gRPC. A BOOL is true, on, 1, false, off or 0.",
        epilog="Triton's other flags are known too: each is accepted with a warning, or refused by name.",
    )

    def group(title: str) -> Callable[..., None]:
        section = parser.add_argument_group(title)

        def add(names: str, kind: Callable[[str], object], default: object, text: str, metavar: str = "N") -> None:
            repeatable = isinstance(default, list)
            shown = "" if default in (None, "", []) else f" (default: {str(default).lower()})"
            section.add_argument(
                *(f"--{name}" for name in names.split()),
                type=kind,
                default=default,
                action="append" if repeatable else "store",
                metavar="BOOL" if kind is _boolean else metavar,
                help=text + ("; repeatable" if repeatable else shown),
            )

        return add

    add = group("models")
    add("model-repository model-store", _folder, [], "a folder of models", "DIR")
    add("model-control-mode", _choice("none", "poll", "explicit"), "none", "explicit loads only --load-model", "MODE")
    add("load-model", str, [], "a model to load in explicit mode, or * for all", "NAME")
    add("model-config-name", str, "", "prefer each model's configs/NAME.pbtxt to its config.pbtxt", "NAME")
    add("model-load-thread-count", _integer(1), 4, "how many models load at once")
    add("model-load-retry-count", _integer(0), 0, "how often to retry a load that fails")
    add("strict-model-config", _boolean, False, "the old spelling of --disable-auto-complete-config")
    add("backend-config", _backend_setting, [], "a setting for one backend, or for all", "[BACKEND,]KEY=VALUE")
    add("backend-directory", Path, None, "where Triton's backends lie; read only to name one in an error", "DIR")
    parser.add_argument("--disable-auto-complete-config", action="store_true", help="take each config as it is written")

    add = group("server")
    add("id", str, "triton", "the name in the server's metadata", "NAME")
    add("exit-on-error", _boolean, True, "exit if a model fails to load")
    add("strict-readiness", _boolean, True, "be ready only while all models are")
    add("exit-timeout-secs", _integer(0), 30, "how long requests may take to finish after SIGTERM")

    add = group("cache and rate limiter")
    add("cache-config", str, [], "local,size=BYTES, or redis,host=HOST and redis,port=PORT", "CACHE,KEY=VALUE")
    add("response-cache-byte-size", _integer(0, 2**63 - 1), None, "the old spelling of local,size", "BYTES")
    add("rate-limit", _choice("off", "execution_count"), "off", "execution_count turns the rate limiter on", "MODE")
    add("rate-limit-resource", _resource, [], "how many there are of a resource", "NAME:COUNT[:DEVICE]")

    add = group("ports")
    for name, label, port in (("http", "HTTP", 8000), ("grpc", "gRPC", 8001), ("metrics", "Prometheus metrics", 8002)):
        add(f"allow-{name}", _boolean, True, f"serve {label}")
        add(f"{name}-port", _integer(0, 65535), port, "0 takes any free port")
        if name == "metrics":
            add("metrics-address", str, None, "the address to listen on (default: that of HTTP)", "HOST")
        else:
            add(f"{name}-address", str, "0.0.0.0", "the address to listen on", "HOST")
            add(f"reuse-{name}-port", _boolean, False, "share the port with other servers")
    add(
        "http-max-input-size",
        _integer(1, 2**63 - 1),
        DEFAULT_MAX_INPUT_BYTES,
        "the limit for JSON, a raw body, and anything decompressed",
        "BYTES",
    )
    add(
        "grpc-infer-response-compression-level",
        _choice("none", "low", "medium", "high"),
        "none",
        "any level but none compresses gRPC responses",
        "LEVEL",
    )

    add = group("log")
    add("log-verbose", _verbosity, 0, "1 or more adds verbose messages")
    for level in ("info", "warning", "error"):
        add(f"log-{level}", _boolean, True, f"write {level} messages")
    add("log-format", _choice("default", "ISO8601"), "default", "default or ISO8601", "FORMAT")
    add("log-file", str, "", "append to this file, not to standard error", "FILE")

    triton_flags.add_to(parser)
    return parser


def _boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise argparse.ArgumentTypeError(f"expected true or false, got {quote(text)}")
    return _BOOLEANS[text.lower()]


def _folder(text: str) -> Path:
    if not text:  # an unset shell variable, which Path would take for the working directory
        raise argparse.ArgumentTypeError("expected a folder, got nothing")
    return Path(text)


def _verbosity(text: str) -> int:
    return int(_BOOLEANS[text.lower()]) if text.lower() in _BOOLEANS else _integer(0)(text)


def _integer(lowest: int, highest: int = 2**31 - 1) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not (re.fullmatch(r"[0-9]{1,19}", text) and lowest <= int(text) <= highest):
            raise argparse.ArgumentTypeError(f"expected a whole number from {lowest} to {highest}, got {quote(text)}")
        return int(text)

    return convert


def _choice(*choices: str) -> Callable[[str], str]:
    def convert(text: str) -> str:
        for choice in choices:
            if choice.lower() == text.lower():
                return choice
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(choices)}, got {quote(text)}")

    return convert


def _resource(text: str) -> tuple[Pool, int]:
    match = re.fullmatch(r"([^:]+):([0-9]{1,10})(?::([0-9]{1,10}))?", text)
    if not match:
        raise argparse.ArgumentTypeError(f"expected NAME:COUNT or NAME:COUNT:DEVICE, got {quote(text)}")
    return (match[1], None if match[3] is None else int(match[3])), int(match[2])


def _backend_setting(text: str) -> tuple[str, ...]:
    match = _BACKEND_SETTING.fullmatch(text)
    if not match:
        raise argparse.ArgumentTypeError(f"expected [BACKEND,]KEY=VALUE, got {quote(text)}")
    return match.groups("")
