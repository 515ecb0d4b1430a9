"""Collects what the server's own code logs as warnings while a check calls it."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from logging.handlers import BufferingHandler

from despina.core.log import logger


@contextlib.contextmanager
def logged_warnings() -> Iterator[list[str]]:
    """Yields a list, which has the warnings once the block has ended. The block must not await."""
    handler = BufferingHandler(capacity=sys.maxsize)
    handler.setLevel(logging.WARNING)
    messages: list[str] = []
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
        messages += [record.getMessage() for record in handler.buffer]
