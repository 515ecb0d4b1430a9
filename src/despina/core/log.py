"""The log. The server and each worker write to it directly, so that no process waits for another."""

import logging
import re
import sys
import time
from dataclasses import dataclass

logger = logging.getLogger("despina")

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
    def __init__(self, settings: LogSettings, source: str) -> None:
        super().__init__()
        self._iso = settings.format == "ISO8601"
        self._source = f"[{source}] " if source else ""

    def format(self, record: logging.LogRecord) -> str:
        """Every line gets the prefix, so that a traceback names its model and no text can pose as another entry."""
        letter = "V" if record.levelno == logging.DEBUG else record.levelname[0]
        moment = time.gmtime(record.created)
        if self._iso:
            prefix = f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', moment)} {letter} "
        else:
            prefix = f"{letter}{time.strftime('%m%d %H:%M:%S', moment)}.{int(record.created % 1 * 1e6):06d} "
        lines = (self._source + line for line in super().format(record).splitlines() or [""])
        return "\n".join(prefix + _CONTROL_CHARACTERS.sub(_escape, line) for line in lines)


def _escape(match: re.Match[str]) -> str:
    return f"\\x{ord(match[0]):02x}"


def configure(settings: LogSettings, source: str = "") -> logging.Handler:
    """Sends this process's log where `settings` say, each line marked with `source`. Raises OSError."""
    handler: logging.Handler
    if settings.file:
        handler = logging.FileHandler(settings.file, encoding="utf-8", errors="backslashreplace")
    else:
        handler = logging.StreamHandler(sys.__stderr__)
    handler.setFormatter(_Formatter(settings, source))
    enabled = {logging.INFO: settings.info, logging.WARNING: settings.warning, logging.ERROR: settings.error}
    logger.setLevel(logging.DEBUG if settings.verbose else logging.INFO)
    logger.filters = [lambda record: enabled.get(record.levelno, True)]
    logger.handlers = [handler]
    logger.propagate = False
    if source:
        # A model's own `dictConfig` or `logging.disable` reaches every logger in the standard registry.
        logger.manager.loggerDict.pop(logger.name, None)
        logger.manager = logging.Manager(logging.root)
    return handler
