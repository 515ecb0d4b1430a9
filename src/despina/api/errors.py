"""The API's errors: a class for each code."""

import contextlib
from collections.abc import Iterator

from despina.core.errors import Code, ServingError


class TritonError(Exception):
    """The base of the errors that a server raises."""


class UnknownError(TritonError):
    pass


class InternalError(TritonError):
    pass


class NotFoundError(TritonError):
    pass


class InvalidArgumentError(TritonError):
    pass


class UnavailableError(TritonError):
    pass


class UnsupportedError(TritonError):
    pass


class AlreadyExistsError(TritonError):
    pass


class CancelledError(TritonError):
    pass


_CLASSES = {
    Code.UNKNOWN: UnknownError,
    Code.INTERNAL: InternalError,
    Code.NOT_FOUND: NotFoundError,
    Code.INVALID_ARG: InvalidArgumentError,
    Code.UNAVAILABLE: UnavailableError,
    Code.UNSUPPORTED: UnsupportedError,
    Code.ALREADY_EXISTS: AlreadyExistsError,
    Code.CANCELLED: CancelledError,
}

for _class in (TritonError, *_CLASSES.values()):
    _class.__module__ = "despina"  # where a traceback should send its reader


def public(error: ServingError) -> TritonError:
    return _CLASSES.get(error.code, UnavailableError)(error.message)


def code_of(error: BaseException) -> Code:
    return next((code for code, kind in _CLASSES.items() if isinstance(error, kind)), Code.INTERNAL)


@contextlib.contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except ServingError as error:
        raise public(error) from None
