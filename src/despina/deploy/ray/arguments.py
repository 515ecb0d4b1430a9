"""The arguments of `build`: strings from `serve run`, or values from a config file."""

import math
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path

from despina.core.errors import invalid, listing, quote, suggestion


@dataclass(frozen=True)
class RayArguments:
    """The validated arguments of the Ray Serve application."""

    model_repository: tuple[str, ...]
    flags: tuple[str, ...]
    num_cpus: float
    num_gpus: float
    min_replicas: int
    max_replicas: int
    target_queue_depth: float

    @property
    def all_flags(self) -> list[str]:
        return [*(f"--model-repository={each}" for each in self.model_repository), *self.flags]


def read_arguments(given: Mapping[str, object]) -> RayArguments:
    """Validates the application's arguments, and fills in their defaults. Raises ServingError."""
    known = [field.name for field in fields(RayArguments)]
    for name in given:
        if name not in known:
            raise invalid(
                f"unknown argument {quote(name)}{suggestion(str(name), known)}; there are {listing(known)}, "
                "and any flag of `despina serve` goes into 'flags'"
            )
    min_replicas = _read_whole_number(given, "min_replicas", default=1, lowest=0)
    arguments = RayArguments(
        model_repository=_parse_repositories(given.get("model_repository", ())),
        flags=_parse_flags(given.get("flags", ())),
        num_cpus=_read_number(given, "num_cpus", default=1),
        num_gpus=_read_number(given, "num_gpus", default=0),
        min_replicas=min_replicas,
        max_replicas=_read_whole_number(given, "max_replicas", default=max(min_replicas, 1), lowest=1),
        target_queue_depth=_read_number(given, "target_queue_depth", default=16),
    )
    if not (arguments.model_repository or any(flag.startswith(("--hub", "--llm")) for flag in arguments.flags)):
        raise invalid("the argument model_repository=DIR is required, unless 'flags' names a model with --hub")
    if arguments.max_replicas < min_replicas:
        problem = f"max_replicas is {arguments.max_replicas}, less than min_replicas"
        raise invalid(f"{problem}; make it at least {min_replicas}")
    if not arguments.target_queue_depth:
        raise invalid("target_queue_depth must be above 0: it is how many requests a replica should hold")
    if arguments.num_gpus > 1 and not arguments.num_gpus.is_integer():
        raise invalid(f"num_gpus is {arguments.num_gpus:g}, but Ray gives a part of one GPU, or whole ones")
    return arguments


def _parse_repositories(value: object) -> tuple[str, ...]:
    items = value.split(",") if isinstance(value, str) else value if isinstance(value, list | tuple) else [value]
    if not all(item and isinstance(item, str | Path) for item in items):
        raise invalid(f"model_repository must be a folder or URL, or several in a list or with commas: {quote(value)}")
    return tuple(map(str, items))


def _parse_flags(value: object) -> tuple[str, ...]:
    # The value is never quoted in an error, since it may hold a key.
    if isinstance(value, str):
        try:
            return tuple(shlex.split(value))
        except ValueError as error:
            raise invalid(f"flags cannot be split into words ({error}); quote them as for a shell") from None
    if not (isinstance(value, list | tuple) and all(isinstance(item, str | int | float) for item in value)):
        raise invalid("flags must be a string or a list of strings, such as ['--max-queue-seconds=2']")
    return tuple(map(str, value))


def _read_number(given: Mapping[str, object], name: str, default: float) -> float:
    value = given.get(name, default)
    try:
        number = float(str(value))  # by way of text, so that True is no number
    except ValueError:
        number = math.nan
    if not 0 <= number < 2**31:
        raise invalid(f"{name} must be a number that is not negative, got {quote(value)}")
    return number


def _read_whole_number(given: Mapping[str, object], name: str, default: int, lowest: int) -> int:
    text = str(given.get(name, default))
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text) >= lowest):
        raise invalid(f"{name} must be a whole number from {lowest}, got {quote(given[name])}")
    return int(text)
