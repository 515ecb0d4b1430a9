"""The checks of a request that are the same on every protocol."""

from collections.abc import Callable, Mapping

from despina.core.errors import ServingError, invalid, quote
from despina.core.limits import MAX_DESCRIPTION_BYTES
from despina.repository.overrides import FILE_PREFIX


def read_load_parameters(
    parameters: Mapping[str, object], decode_file: Callable[[str, object], bytes]
) -> tuple[str, dict[str, bytes]]:
    """Returns the config and the files, by their keys, of a load request. Raises ServingError."""
    files = {}
    for key, value in parameters.items():
        if key.startswith(FILE_PREFIX):
            files[key] = decode_file(key, value)
        elif key != "config":
            raise invalid(f"Unrecognized load parameter {quote(key)}; there are 'config' and 'file:VERSION/NAME'")
    config = parameters.get("config", "")
    if not isinstance(config, str):
        raise invalid("parameter 'config' must be a string that holds the config's JSON")
    if (size := len(config) + sum(map(len, files))) > MAX_DESCRIPTION_BYTES:
        raise invalid(f"the config and the files' names have {size} bytes; the limit is {MAX_DESCRIPTION_BYTES}")
    return config, files


def read_flag(parameters: Mapping[str, object], name: str, default: bool = False) -> bool:
    """Returns a boolean parameter, or `default` if it is absent. Raises ServingError."""
    value = parameters.get(name, default)
    if not isinstance(value, bool):
        raise invalid(f"parameter {quote(name)} must be true or false, got {quote(value)}")
    return value


def description_too_large(size: int) -> ServingError:
    return invalid(f"apart from tensor data, the request has {size} bytes; the limit is {MAX_DESCRIPTION_BYTES}")
