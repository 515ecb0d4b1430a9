"""The one error type that reaches clients. Each front end translates its code once."""

import contextlib
import enum
import math
from collections.abc import Iterable, Iterator

_LONGEST_QUOTE = 200
_LONGEST_LISTING = 20


class Code(enum.IntEnum):
    """Kinds of error. The first eight are numbered as in Triton's C API."""

    UNKNOWN = 0
    INTERNAL = 1
    NOT_FOUND = 2
    INVALID_ARG = 3
    UNAVAILABLE = 4
    UNSUPPORTED = 5
    ALREADY_EXISTS = 6
    CANCELLED = 7
    UNAUTHENTICATED = 8  # no API key, or a wrong one
    RESTRICTED = 9  # by Triton's restricted APIs
    FORBIDDEN = 10  # whoever asks, without a flag that allows it


class ServingError(Exception):
    """A failure whose message is meant for a person: it names the cause and, where there is one, the fix."""

    def __init__(self, code: Code, message: str, retry_after: int = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after  # seconds, if the same request may well succeed then
        self.code = code
        self.message = message

    def detached(self) -> "ServingError":
        """Returns a copy that is safe to keep. The original's traceback holds its frames, and so their tensors."""
        return ServingError(self.code, self.message, self.retry_after)


def shutting_down() -> ServingError:
    return ServingError(Code.UNAVAILABLE, "the server is shutting down")


def invalid(message: str) -> ServingError:
    return ServingError(Code.INVALID_ARG, message)


def overloaded(problem: str, seconds: float) -> ServingError:
    """Returns an error that tells the client to retry in `seconds`, the time that the present queue should take."""
    return ServingError(Code.UNAVAILABLE, f"{problem}; try again later", max(1, math.ceil(seconds)))


@contextlib.contextmanager
def as_load_failure(name: str) -> Iterator[None]:
    """Begins the message of any ServingError within with "failed to load", which Triton's clients match on."""
    try:
        yield
    except ServingError as error:
        if error.message.startswith("failed to load"):
            raise
        raise ServingError(error.code, f"failed to load {quote(name)}: {error.message}", error.retry_after) from None


def quote(value: object) -> str:
    """Returns the `repr` of outside data for a message: escaped, and cut short if it is long."""
    text = ""
    for piece in _repr_in_pieces(value):
        if len(text := text + piece) > _LONGEST_QUOTE:
            return text[:_LONGEST_QUOTE] + "..."
    return text


def _repr_in_pieces(value: object) -> Iterator[str]:
    """Yields the start of `repr(value)` without the cost of the rest, for what JSON can hold."""
    if type(value) is list:
        yield "["
        for position, item in enumerate(value):
            yield ", " * bool(position)
            yield from _repr_in_pieces(item)
        yield "]"
    elif type(value) is dict:
        yield "{"
        for position, (key, item) in enumerate(value.items()):
            yield f"{', ' * bool(position)}{quote(key)}: "
            yield from _repr_in_pieces(item)
        yield "}"
    else:
        yield repr(value[: _LONGEST_QUOTE + 1] if isinstance(value, (str, bytes)) else value)


def abridged(text: str, longest: int) -> str:
    """Returns a text cut to about `longest` characters. It loses its middle, since a traceback ends with the cause."""
    return text if len(text) <= longest else f"{text[: longest // 2]} ... {text[-(longest // 2) :]}"


def counted(count: int, noun: str) -> str:
    """Returns a count with its noun, such as "1 model" or "1,200 models"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listing(names: Iterable[object]) -> str:
    """Returns names quoted and joined for a message: the first twenty, or "none"."""
    quoted = [quote(name) for name in names]
    surplus = len(quoted) - _LONGEST_LISTING
    return ", ".join(quoted[:_LONGEST_LISTING]) + (f" and {surplus} more" if surplus > 0 else "") or "none"


def closest(name: str, known: Iterable[str], cutoff: float) -> str | None:
    """Returns the known name that is most like `name`, if their similarity, from 0 to 1, reaches `cutoff`."""
    import difflib  # most processes never need it

    return next(iter(difflib.get_close_matches(name[:_LONGEST_QUOTE], list(known), n=1, cutoff=cutoff)), None)


def suggestion(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """Returns a "did you mean" clause to append to a message, or "" if no name is close."""
    close = closest(name, known, cutoff)
    return "" if close is None else f" (did you mean {quote(close)}?)"
