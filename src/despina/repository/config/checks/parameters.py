"""Checks the `parameters` that the server itself acts on, and finds what they name."""

import os
import stat
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from despina.core.errors import quote
from despina.core.parameters import (
    BRANCHING,
    EXECUTION_ENV_PATH,
    GPU_ISOLATION,
    MAX_CONCURRENT_BATCHES,
    MAX_EXECUTION_SECONDS,
    MAX_QUEUE_SECONDS,
    MOST_CONCURRENT_BATCHES,
    SERVER_PARAMETERS,
    SHADOW_TOLERANCE,
    SHADOW_VERSION,
    SHARE_WEIGHTS,
    SPLIT_BATCHES,
    SWITCHES,
    VERSION_WEIGHTS,
    parse_count,
    parse_seconds,
)
from despina.core.rollout import parse_shadow, parse_tolerance, parse_weights
from despina.core.spelling import spelling_hint
from despina.repository.config.checks.ensembles import is_ensemble
from despina.repository.config.faults import Report
from despina.repository.config.fields import MapKey
from despina.schema import ConfigMessage

_KNOWN = (*SERVER_PARAMETERS, "FORCE_CPU_ONLY_INPUT_TENSORS")  # no backend warns of their misspellings
_PARSERS: dict[str, Callable[[str], object]] = {
    MAX_QUEUE_SECONDS: parse_seconds,
    MAX_EXECUTION_SECONDS: parse_seconds,
    MAX_CONCURRENT_BATCHES: lambda text: parse_count(text, MOST_CONCURRENT_BATCHES),
    VERSION_WEIGHTS: parse_weights,
    SHADOW_VERSION: parse_shadow,
    SHADOW_TOLERANCE: parse_tolerance,
}
_SWITCHES = (GPU_ISOLATION, SPLIT_BATCHES, BRANCHING, SHARE_WEIGHTS)
_MODEL_DIRECTORY = "$$TRITON_MODEL_DIRECTORY"


@dataclass(frozen=True)
class EnvironmentSource:
    """The folder or archive that EXECUTION_ENV_PATH names. Equal for the same folder, or the same unchanged archive."""

    path: Path  # without links
    stamp: tuple[int, ...] = ()  # of an archive

    @property
    def is_archive(self) -> bool:
        return bool(self.stamp)

    def __str__(self) -> str:
        return f"the environment {self.path}"


def check_parameters(config: ConfigMessage, report: Report) -> None:
    for key, value in config.parameters.items():
        path = ("parameters", MapKey(key))
        if key in _PARSERS:
            try:
                _PARSERS[key](value.string_value)
            except ValueError as error:
                report.fault(path, f"the parameter {key} is {quote(value.string_value)}; {error}")
        elif key in _SWITCHES and value.string_value.strip().lower() not in SWITCHES:
            report.fault(path, f"the parameter {key} is {quote(value.string_value)}; write true or false")
        elif key not in _KNOWN and (hint := spelling_hint(key, _KNOWN)):
            report.warn(path, f"the server ignores the parameter {quote(key)}{hint}")
    for key in (MAX_EXECUTION_SECONDS, EXECUTION_ENV_PATH):
        if is_ensemble(config) and key in config.parameters:
            report.warn(("parameters", MapKey(key)), f"{key} has no effect on an ensemble; set it on the steps")


def environment_path(config: ConfigMessage) -> str:
    """Returns the parameter EXECUTION_ENV_PATH as it is written; empty if the model has none."""
    return config.parameters[EXECUTION_ENV_PATH].string_value if EXECUTION_ENV_PATH in config.parameters else ""


def find_environment(config: ConfigMessage, model: Path, report: Report) -> EnvironmentSource | None:
    """Returns the model's own Python environment, if it names one. Reports a path that is not there."""
    if not (written := environment_path(config)):
        return None
    path, field = written.replace(_MODEL_DIRECTORY, str(model)), ("parameters", MapKey(EXECUTION_ENV_PATH))
    try:
        status = os.stat(path)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        fix = f"give an absolute path, or one that starts with {_MODEL_DIRECTORY}/ for the model's folder"
        report.fault(field, f"{EXECUTION_ENV_PATH} names {quote(path)}, which is not there ({reason}); {fix}")
        return None
    if stat.S_ISDIR(status.st_mode):
        return EnvironmentSource(Path(path).resolve())
    if not stat.S_ISREG(status.st_mode):
        report.fault(field, f"{EXECUTION_ENV_PATH} names {quote(path)}; name a folder or an archive")
    return EnvironmentSource(Path(path).resolve(), (status.st_size, status.st_mtime_ns, status.st_ino))
