"""`pb_utils.Logger`, by which a model writes to the server's log."""

import enum
import logging
from typing import ClassVar

from despina.core.log import write
from despina.runtime.pb_utils.arguments import to_member, to_message


class LogLevel(enum.IntEnum):
    """The level of a message, for `Logger.log`."""

    INFO = 0
    WARNING = 1
    ERROR = 2
    VERBOSE = 3


_STANDARD_LEVELS = (logging.INFO, logging.WARNING, logging.ERROR, logging.DEBUG)  # by LogLevel


class Logger:
    """Writes to the log at once, under the model's name. Outside a server, this is the logger "despina"."""

    INFO: ClassVar[LogLevel] = LogLevel.INFO
    WARNING: ClassVar[LogLevel] = LogLevel.WARNING
    ERROR: ClassVar[LogLevel] = LogLevel.ERROR
    VERBOSE: ClassVar[LogLevel] = LogLevel.VERBOSE

    @staticmethod
    def log(message: object, level: LogLevel = LogLevel.INFO) -> None:
        is_standard = isinstance(level, int) and level in _STANDARD_LEVELS
        standard = level if is_standard else _STANDARD_LEVELS[to_member("level", level, LogLevel)]
        write(standard, to_message(message))

    @staticmethod
    def log_info(message: object) -> None:
        write(logging.INFO, to_message(message))

    @staticmethod
    def log_warn(message: object) -> None:
        write(logging.WARNING, to_message(message))

    @staticmethod
    def log_error(message: object) -> None:
        write(logging.ERROR, to_message(message))

    @staticmethod
    def log_verbose(message: object) -> None:
        write(logging.DEBUG, to_message(message))

    LogLevel = LogLevel
