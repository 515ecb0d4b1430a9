"""The flags of `despina serve`: Triton's, with its spellings and defaults."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from despina.core.errors import quote, suggestion
from despina.core.limits import MIB
from despina.core.model_names import is_gguf_name, served_name
from despina.engine.options import EngineOptions
from despina.flags import access, ignored, log, metrics, network, openai, platforms, tracing
from despina.flags.cache import cache_options
from despina.flags.parsing import SCOPED_SETTING, boolean, choice, flag_group, integer, repository, seconds
from despina.frontends.endpoint_options import EndpointOptions
from despina.repository.backends.compiled import is_in_backend_directory
from despina.repository.backends.known import LLM, ONNX, PYTHON, TENSORFLOW, installed_backends
from despina.repository.config.checks.support import REFUSED
from despina.repository.definition import ConfigOptions
from despina.runtime.backends.onnx import options
from despina.runtime.backends.tensorflow.options import KEYS as TENSORFLOW_KEYS
from despina.scheduling.rate_limiter import ResourceKey

_MODES_WITH_API = ("explicit", "on-demand")


@dataclass(frozen=True)
class ServeOptions:
    """All of a server's settings, and the warnings about its flags that are to be logged at the start."""

    engine: EngineOptions
    endpoints: EndpointOptions
    exit_on_error: bool
    warnings: tuple[str, ...]


class _RaisingParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # argparse quotes an ambiguous flag with its value, which may be a secret.
        raise ValueError(re.sub(r"(?s)^(ambiguous option: [^=]*)=.*(?= could match)", r"\1", message))


def parse_or_exit(arguments: Sequence[str]) -> ServeOptions:
    """Returns the server's options, or exits with a message if the flags are wrong."""
    try:
        return parse_options(arguments)
    except ValueError as error:
        print(f"despina: {error}\nSee `despina serve --help`.", file=sys.stderr)
        sys.exit(2)


def parse_flags(arguments: Sequence[str]) -> argparse.Namespace:
    """Parses each flag's value, without checking the flags against each other. Raises ValueError."""
    parser = _make_parser()
    flags, unknown = parser.parse_known_args(arguments)
    if unknown:
        name = unknown[0].partition("=")[0]
        if not name.startswith("-"):
            parser.error(f"unexpected argument {quote(name)}; a repository is given as --model-repository DIR")
        parser.error(f"unknown flag {quote(name)}{suggestion(name, parser._option_string_actions)}")
    return flags


def parse_options(arguments: Sequence[str]) -> ServeOptions:
    """Parses and cross-checks the flags, and returns the server's options. Raises ValueError."""
    flags = parse_flags(arguments)
    platforms.default_repository(flags)
    takes_archives = flags.allow_sagemaker and flags.model_control_mode == "explicit"
    named = flags.hub + flags.llm
    if not (flags.model_repository or named or takes_archives):
        raise ValueError("--model-repository DIR is required, unless a Hugging Face model is named with --hub MODEL")
    if len(dict(named)) < len(named):
        raise ValueError("two models of --hub or --llm would have one name; give each its own, as --hub NAME=MODEL")
    if flags.load_model and flags.model_control_mode not in _MODES_WITH_API:
        raise ValueError("--load-model needs --model-control-mode=explicit or on-demand; otherwise all are loaded")
    for name, value in (("model-memory-limit", flags.model_memory_limit), ("model-idle-secs", flags.model_idle_secs)):
        if value is not None and flags.model_control_mode != "on-demand":
            raise ValueError(f"--{name} needs --model-control-mode=on-demand; no other mode unloads a model by itself")
    if "*" in flags.load_model and len(flags.load_model) > 1:
        raise ValueError("--load-model='*' loads all models, so it must be the only --load-model")
    warnings = [*ignored.warnings(flags), *_no_effect_warnings(flags)]
    engine = _engine_options(flags, warnings)
    endpoints = access.apply(flags, openai.apply(flags, network.read_options(flags, warnings)), warnings)
    return ServeOptions(engine, platforms.apply(flags, endpoints), flags.exit_on_error, tuple(warnings))


def _engine_options(flags: argparse.Namespace, warnings: list[str]) -> EngineOptions:
    backend_settings: dict[str, dict[str, str]] = {}
    for backend, key, value in flags.backend_config:
        backend_settings.setdefault(backend, {})[key] = value
    if flags.chat_template:  # that backend applies its template in its own worker
        backend_settings.setdefault(LLM, {})["chat_template"] = flags.chat_template
    loads_all = flags.model_control_mode not in _MODES_WITH_API or "*" in flags.load_model
    hub_models = {name: {"model": model} for name, model in flags.hub}
    hub_models |= {name: {"model": model, "task": "generate"} for name, model in flags.llm}
    return EngineOptions(
        repositories=tuple(flags.model_repository),
        server_id=flags.id,
        startup_models=None if loads_all else frozenset([*flags.load_model, *hub_models]),
        hub_models=hub_models,
        strict_readiness=flags.strict_readiness,
        parallel_loads=flags.model_load_thread_count,
        load_retries=flags.model_load_retry_count,
        load_timeout_seconds=flags.model_load_timeout_secs,
        cache=cache_options(flags.cache_config, flags.response_cache_byte_size, warnings),
        rate_limit=flags.rate_limit != "off",
        rate_limit_resources=dict(flags.rate_limit_resource),
        config=ConfigOptions(
            auto_complete=not (flags.disable_auto_complete_config or flags.strict_model_config),
            config_name=flags.model_config_name,
            backend_directory=flags.backend_directory,
            backend_settings=backend_settings,
            gpu_fallback=flags.gpu_fallback == "cpu",
        ),
        control_mode=flags.model_control_mode,
        model_memory_limit=flags.model_memory_limit or 0,
        model_idle_seconds=flags.model_idle_secs or 0.0,
        poll_seconds=flags.repository_poll_secs,
        namespacing=flags.model_namespacing,
        allow_model_upload=flags.allow_model_upload,
        allow_client_shm=flags.allow_client_shm,
        cpus=flags.cpus or 0,
        busy_poll_us=flags.busy_poll_microseconds,
        isolation=flags.isolation,
        gpu_isolation=flags.gpu_isolation,
        max_queue_seconds=flags.max_queue_seconds,
        max_pending_bytes=flags.max_pending_bytes or 0,
        exit_timeout_seconds=flags.exit_timeout_secs,
        chat=openai.read_options(flags),
        metrics=metrics.read_options(flags, warnings),
        trace=tracing.read_options(flags, warnings),
        log=log.read_options(flags),
    )


def _no_effect_warnings(flags: argparse.Namespace) -> list[str]:
    warnings = [
        f"--backend-config: {quote(key)} has no effect here"
        for backend, key, _ in flags.backend_config
        if not (_may_have_effect(backend, key) or is_in_backend_directory(backend, flags.backend_directory))
    ]
    if flags.allow_model_upload and flags.model_control_mode not in _MODES_WITH_API:
        warnings.append("--allow-model-upload has no effect without --model-control-mode=explicit")
    if flags.rate_limit_resource and flags.rate_limit == "off":
        warnings.append("--rate-limit-resource has no effect without --rate-limit=execution_count")
    return warnings


def _may_have_effect(backend: str, key: str) -> bool:
    """Returns False for a --backend-config key that is known to do nothing.

    A key without a backend's name goes to all backends, and a plug-in in a model's own environment may read any.
    """
    if backend == ONNX:
        return key == "default-max-batch-size" or options.is_known_option(key)
    if backend == TENSORFLOW:
        return key == "default-max-batch-size" or key in TENSORFLOW_KEYS
    if f"backend {backend}" in REFUSED:
        return backend in installed_backends()  # a plug-in may take the name
    return backend not in (PYTHON, LLM)


def _make_parser() -> _RaisingParser:
    parser = _RaisingParser(
        prog="despina serve",
        usage="despina serve (--model-repository DIR | --hub MODEL) [flags]",
        description="Serves Triton model repositories over HTTP and gRPC. A BOOL is true, on, 1, false, off or 0.",
        epilog="Triton's other flags are known too: each is accepted with a warning.",
    )

    add = flag_group(parser, "models")
    add("model-repository model-store", repository, [], "a folder of models, or an s3://, gs:// or as:// URL", "DIR")
    text = "a language model, embedder, reranker or Whisper, by its Hugging Face name or its path"
    add("hub", _parse_hub_model, [], text, "[NAME=]MODEL")
    add("llm", _parse_hub_model, [], "as --hub, but always to generate text", "[NAME=]MODEL")
    modes = choice("none", "poll", "explicit", "on-demand")
    add(
        "model-control-mode",
        modes,
        "none",
        "poll follows the files; explicit, the API; on-demand, the requests",
        "MODE",
    )
    add("load-model", str, [], "a model to load at the start in explicit or on-demand mode, or * for all", "NAME")
    text = "in on-demand mode, unload models to keep all processes within this (default: 80%% of the memory)"
    add("model-memory-limit", integer(MIB, 2**62), None, text, "BYTES")
    add("model-idle-secs", seconds, None, "in on-demand mode, unload a model that is unused for so long", "SECONDS")
    add("repository-poll-secs", integer(0), 15, "how often the files are looked at in poll mode")
    add("model-namespacing", boolean, False, "let each repository have its own model of a name")
    add("model-config-name", str, "", "prefer each model's configs/NAME.pbtxt to its config.pbtxt", "NAME")
    add("model-load-thread-count", integer(1), 4, "how many models load at once")
    add("model-load-retry-count", integer(0), 0, "how often to retry a load that fails")
    add("model-load-timeout-secs", integer(0), 3600, "how long each step of a load or a restart may take; 0 for ever")
    add("strict-model-config", boolean, False, "the old spelling of --disable-auto-complete-config")
    add("backend-config", _parse_backend_setting, [], "a setting for one backend, or for all", "[BACKEND,]KEY=VALUE")
    add("backend-directory", Path, None, "where backends lie, each as NAME/libtriton_NAME.so or NAME/model.py", "DIR")
    parser.add_argument("--disable-auto-complete-config", action="store_true", help="take each config as it is written")

    add = flag_group(parser, "server")
    add("id", str, "triton", "the name in the server's metadata", "NAME")
    add("isolation", choice("process", "thread"), "process", "thread runs the models in this process", "KIND")
    add("cpus", integer(1, 65536), None, "how many CPUs to size the models' thread pools for (default: all usable)")
    add("busy-poll-microseconds", integer(0, 5000), 250, "how long the server and a worker may poll for each other")
    add("exit-on-error", boolean, True, "exit if a model fails to load")
    add("strict-readiness", boolean, True, "be ready only while all models are")
    add("exit-timeout-secs", integer(0), 30, "how long requests may take to finish after SIGTERM")

    add = flag_group(parser, "GPUs")
    add("gpu-isolation", boolean, True, "let each KIND_GPU instance see only its own GPU")
    text = "cpu runs a GPU model on the CPU where it cannot have a GPU"
    add("gpu-fallback", choice("none", "cpu"), "none", text, "MODE")

    add = flag_group(parser, "overload")
    add("max-queue-seconds", seconds, 0, "refuse a request that would wait longer; 0 for no limit", "SECONDS")
    text = "hold senders back past this; unread responses may take as much again (default: 1/8 of the memory)"
    add("max-pending-bytes", integer(MIB, 2**62), None, text, "BYTES")

    add = flag_group(parser, "cache and rate limiter")
    add("cache-config", str, [], "local,size=BYTES, or redis,host=HOST and redis,port=PORT", "CACHE,KEY=VALUE")
    add("response-cache-byte-size", integer(0, 2**63 - 1), None, "the old spelling of local,size", "BYTES")
    add("rate-limit", choice("off", "execution_count"), "off", "execution_count turns the rate limiter on", "MODE")
    add("rate-limit-resource", _parse_resource, [], "how many there are of a resource", "NAME:COUNT[:DEVICE]")

    for topic in (network, access, metrics, tracing, log, openai, platforms, ignored):
        topic.add_to(parser)
    return parser


def _parse_hub_model(text: str) -> tuple[str, str]:
    """Parses [NAME=]MODEL into the served name, and the Hugging Face name or absolute path."""
    name, _, model = text.partition("=") if "=" in text and not os.path.exists(text) else ("", "", text)
    model = os.path.abspath(model) if os.path.isdir(model) or (is_gguf_name(model) and os.path.isfile(model)) else model
    name = name or served_name(model)
    if not (model and re.fullmatch(r"[^./\0][^/\0]{0,200}", name) and text.isprintable()):
        raise argparse.ArgumentTypeError(f"expected MODEL or NAME=MODEL, with no / in NAME, got {quote(text)}")
    return name, model


def _parse_resource(text: str) -> tuple[ResourceKey, int]:
    match = re.fullmatch(r"([^:]+):([0-9]{1,10})(?::([0-9]{1,10}))?", text)
    if not match:
        raise argparse.ArgumentTypeError(f"expected NAME:COUNT or NAME:COUNT:DEVICE, got {quote(text)}")
    return (match[1], None if match[3] is None else int(match[3])), int(match[2])


def _parse_backend_setting(text: str) -> tuple[str, ...]:
    if not (match := SCOPED_SETTING.fullmatch(text)):
        raise argparse.ArgumentTypeError(f"expected [BACKEND,]KEY=VALUE, got {quote(text)}")
    return match.groups("")
