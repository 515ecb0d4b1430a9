"""What SageMaker's environment means, as flags of `despina serve`."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from despina.core.errors import ServingError, listing, quote
from despina.flags import serve
from despina.flags.parsing import boolean, errors_prefixed
from despina.flags.platforms import read_variable
from despina.repository.archives import ArchiveModels, is_one_model
from despina.repository.layout import CONFIG_FILE

_FIXED = ("--allow-sagemaker=true", "--model-control-mode=explicit")
_CLOSED = ("--allow-http=false", "--allow-grpc=false", "--allow-metrics=false")
_ADDITIONAL_ARGS = "SAGEMAKER_TRITON_ADDITIONAL_ARGS"
_FLAGS = {
    "SAGEMAKER_BIND_TO_PORT": "--sagemaker-port=",
    "SAGEMAKER_SAFE_PORT_RANGE": "--sagemaker-safe-port-range=",
    "SAGEMAKER_TRITON_OVERRIDE_PING_MODE": "--sagemaker-ping-mode=",
    "SAGEMAKER_TRITON_ALLOW_GRPC": "--allow-grpc=",
    "SAGEMAKER_TRITON_GRPC_PORT": "--grpc-port=",
    "SAGEMAKER_TRITON_ALLOW_METRICS": "--allow-metrics=",
    "SAGEMAKER_TRITON_METRICS_PORT": "--metrics-port=",
    "SAGEMAKER_TRITON_THREAD_COUNT": "--sagemaker-thread-count=",
    "SAGEMAKER_TRITON_BUFFER_MANAGER_THREAD_COUNT": "--buffer-manager-thread-count=",
    "SAGEMAKER_TRITON_LOG_VERBOSE": "--log-verbose=",
    "SAGEMAKER_TRITON_LOG_INFO": "--log-info=",
    "SAGEMAKER_TRITON_LOG_WARNING": "--log-warning=",
    "SAGEMAKER_TRITON_LOG_ERROR": "--log-error=",
    "SAGEMAKER_TRITON_SHM_DEFAULT_BYTE_SIZE": "--backend-config=python,shm-default-byte-size=",
    "SAGEMAKER_TRITON_SHM_GROWTH_BYTE_SIZE": "--backend-config=python,shm-growth-byte-size=",
    "SAGEMAKER_TRITON_TENSORFLOW_VERSION": "--backend-config=tensorflow,version=",
    "SAGEMAKER_TRITON_MODEL_LOAD_GPU_LIMIT": "--model-load-gpu-limit=",
}


def read_environment(arguments: Sequence[str]) -> serve.ServeOptions:
    """Returns the server's options from the SAGEMAKER_* variables and `arguments`, which win. Raises ValueError."""
    is_multiple = read_variable("SAGEMAKER_MULTI_MODEL", boolean)
    flags = [*_FIXED, *_CLOSED]
    if is_multiple and not read_variable("SAGEMAKER_TRITON_PING_MODE", str):
        flags.append("--sagemaker-ping-mode=live")  # or one sick model would have the whole instance replaced
    for name, flag in _FLAGS.items():
        if value := read_variable(name, str):
            with errors_prefixed(name):
                serve.parse_flags([flag + value])
            flags.append(flag + value)
    with errors_prefixed(_ADDITIONAL_ARGS):
        serve.parse_flags(additional := shlex.split(os.environ.get(_ADDITIONAL_ARGS, "")))
    flags += [*additional, *arguments]
    try:
        return serve.parse_options(flags) if is_multiple else _single_model_options(flags)
    except ServingError as error:
        raise ValueError(error.message) from None


def _single_model_options(flags: list[str]) -> serve.ServeOptions:
    """Returns the options that load a single-model endpoint's model, by default from /opt/ml/model, with its parts."""
    given = serve.parse_flags(flags)
    archive: Path = given.sagemaker_root / "model"
    named = given.sagemaker_default_model or read_variable("SAGEMAKER_TRITON_DEFAULT_MODEL_NAME", str) or ""
    if given.hub or given.llm or given.model_repository:
        is_loaded = not named or given.load_model or named in dict(given.hub + given.llm)
        return serve.parse_options(flags if is_loaded else [*flags, f"--load-model={named}"])
    if is_one_model(archive) or (archive / CONFIG_FILE).exists():
        raise ValueError(f"{archive} is itself a model; the archive needs a folder NAME/ at its top that holds it")
    models = ArchiveModels(archive)
    if named and named not in models.folders:
        problem = f"SAGEMAKER_TRITON_DEFAULT_MODEL_NAME is {quote(named)}"
        raise ValueError(f"{problem}, but {archive} holds only {listing(models.folders)}")
    name = models.choose_entry(named)
    callees = [] if "*" in given.load_model else models.with_callees(name)
    loads = [f"--load-model={each}" for each in callees]
    options = serve.parse_options(
        [*flags, f"--model-repository={archive}", f"--sagemaker-default-model={name}", *loads]
    )
    optional = frozenset(callees).difference(models.required_by(name), given.load_model)
    return replace(options, engine=replace(options.engine, optional_models=optional))
