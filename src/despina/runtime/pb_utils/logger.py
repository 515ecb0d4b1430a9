"""A model's way to the server's log."""

import enum
import logging
from typing import ClassVar

from despina.core.log import logger


class LogLevel(enum.IntEnum):
    INFO = logging.INFO
    WARNING = logging.WARNING
    ERROR = logging.ERROR
    VERBOSE = logging.DEBUG


class Logger:
    """Writes to the log at once, under the model's name. Outside a server, this is the logger "despina"."""

    INFO: ClassVar[LogLevel] = LogLevel.INFO
    WARNING: ClassVar[LogLevel] = LogLevel.WARNING
    ERROR: ClassVar[LogLevel] = LogLevel.ERROR
    VERBOSE: ClassVar[LogLevel] = LogLevel.VERBOSE

    @staticmethod
    def log(message: object, level: LogLevel = LogLevel.INFO) -> None:
        logger.log(level, "%s", message)

    @staticmethod
    def log_info(message: object) -> None:
        logger.info("%s", message)

    @staticmethod
    def log_warn(message: object) -> None:
        logger.warning("%s", message)

    @staticmethod
    def log_error(message: object) -> None:
        logger.error("%s", message)

    @staticmethod
    def log_verbose(message: object) -> None:
        logger.debug("%s", message)

    LogLevel = LogLevel
