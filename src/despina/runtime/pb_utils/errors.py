"""The errors that a model returns or raises."""

from typing import ClassVar

from despina.core.errors import Code
from despina.runtime.pb_utils.arguments import Text, to_member, to_message


class TritonModelException(Exception):
    """The exception that these utilities raise. Raised from `execute`, it fails every request of the batch."""

    def message(self) -> str:
        return str(self)


class TritonError:
    """The failure of one request, to be put in its InferenceResponse. It is not an exception."""

    UNKNOWN: ClassVar[Code] = Code.UNKNOWN
    INTERNAL: ClassVar[Code] = Code.INTERNAL
    NOT_FOUND: ClassVar[Code] = Code.NOT_FOUND
    INVALID_ARG: ClassVar[Code] = Code.INVALID_ARG
    UNAVAILABLE: ClassVar[Code] = Code.UNAVAILABLE
    UNSUPPORTED: ClassVar[Code] = Code.UNSUPPORTED
    ALREADY_EXISTS: ClassVar[Code] = Code.ALREADY_EXISTS
    CANCELLED: ClassVar[Code] = Code.CANCELLED

    def __init__(self, message: Text, code: Code = Code.INTERNAL) -> None:
        self._message = to_message(message)
        self._code = to_member("code", code, Code)

    def message(self) -> str:
        return self._message

    def code(self) -> Code:
        return self._code

    def __repr__(self) -> str:
        return f"TritonError({self._message!r}, {self._code.name})"


setattr(TritonError, "__ErrorCode", Code)  # Triton's name, which a class body would mangle
