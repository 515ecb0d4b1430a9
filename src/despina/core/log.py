"""The log. The server and each worker write to it directly, so that no process waits for another."""

import contextlib
import functools
import logging
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

logger = logging.getLogger("despina")

_LETTERS = {logging.DEBUG: "V", logging.INFO: "I", logging.WARNING: "W"}
_enabled: set[int] = set()
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True)
class LogSettings:
    verbose: int = 0
    info: bool = True
    warning: bool = True
    error: bool = True
    format: str = "default"  # or "ISO8601"
    file: str = ""  # empty for standard error


class _Formatter(logging.Formatter):
    def __init__(self, settings: LogSettings, source: Callable[[], str] | None) -> None:
        super().__init__()
        self._iso = settings.format == "ISO8601"
        self._source = source

    def format(self, record: logging.LogRecord) -> str:
        return self.lines(record.levelno, record.created, super().format(record))

    def lines(self, level: int, created: float, text: str) -> str:
        """Every line gets the prefix, so that a traceback names its model and no text can pose as another entry."""
        letter, second = _LETTERS.get(level, "E"), int(created)
        if self._iso:
            prefix = f"{_clock('%Y-%m-%dT%H:%M:%SZ', second)} {letter} "
        else:
            prefix = f"{letter}{_clock('%m%d %H:%M:%S', second)}.{int((created - second) * 1e6):06d} "
        if self._source:
            prefix += f"[{_CONTROL_CHARACTERS.sub(_escape, self._source())}] "
        if text.isprintable():
            return prefix + text
        return "\n".join(prefix + _CONTROL_CHARACTERS.sub(_escape, line) for line in text.splitlines() or [""])


@functools.lru_cache(2)
def _clock(form: str, second: int) -> str:
    return time.strftime(form, time.gmtime(second))


def write(level: int, text: str) -> None:
    """Like `logger.log`, at a third of the cost: some models log a line for each tensor."""
    handler: Any = logger.handlers[0] if logger.handlers else None
    if handler is None or not isinstance(handler.formatter, _Formatter) or handler.stream is None:
        logger.log(level, "%s", text)
    elif level in _enabled:
        with handler.lock, contextlib.suppress(OSError, ValueError):
            handler.stream.write(handler.formatter.lines(level, time.time(), text) + "\n")
            handler.stream.flush()


def _escape(match: re.Match[str]) -> str:
    return f"\\x{ord(match[0]):02x}"


def configure(settings: LogSettings, source: Callable[[], str] | None = None) -> logging.Handler:
    """Sends this process's log where `settings` say, each line marked with `source()`. Raises OSError."""
    handler: logging.Handler
    if settings.file:
        handler = logging.FileHandler(settings.file, encoding="utf-8", errors="backslashreplace")
    else:
        handler = logging.StreamHandler(sys.__stderr__)
    handler.setFormatter(_Formatter(settings, source))
    enabled = {logging.INFO: settings.info, logging.WARNING: settings.warning, logging.ERROR: settings.error}
    logger.setLevel(logging.DEBUG if settings.verbose else logging.INFO)
    _enabled.clear()
    _enabled.update(level for level, on in {**enabled, logging.DEBUG: settings.verbose}.items() if on)
    logger.filters = [lambda record: enabled.get(record.levelno, True)]
    logger.handlers = [handler]
    logger.propagate = False
    if source:
        # A model's own `dictConfig` or `logging.disable` reaches every logger in the standard registry.
        logger.manager.loggerDict.pop(logger.name, None)
        logger.manager = logging.Manager(logging.root)
    return handler
