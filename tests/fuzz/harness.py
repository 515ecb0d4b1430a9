"""What all targets share: a loop with no threads, a watch on the log, and the layout of an input."""

import asyncio
import contextlib
import functools
import logging
from concurrent.futures import Future, ThreadPoolExecutor

# Inputs are short, so that mutations count. This word stands for enough bytes to reach the code for large messages.
BULK = b"<BULK>"
BULK_BYTES = 16_384
_MOST_BULKS = 6

# Between the requests of one input. Later ones meet what the server remembers of earlier ones.
NEXT = b"<NEXT>"
_MOST_REQUESTS = 3


def expanded(data):
    return data.replace(BULK, b"1" * BULK_BYTES, _MOST_BULKS)


def requests_in(data):
    return data.split(NEXT, _MOST_REQUESTS - 1)


def pieces(data, step):
    """Each has `step` bytes, or more where there would be very many."""
    step += len(data) // 512
    return [data[at : at + step] for at in range(0, len(data), step)]


class _AtOnce(ThreadPoolExecutor):
    """A thread would make the order of events, and so a finding, a matter of chance."""

    def submit(self, function, /, *arguments):
        done = Future()
        try:
            done.set_result(function(*arguments))
        except Exception as error:
            done.set_exception(error)
        return done


@contextlib.contextmanager
def nothing_logged():
    """The server catches its own bugs and logs them, so a log entry is a finding."""
    records = []
    handler = logging.Handler(logging.ERROR)
    handler.emit = records.append
    loggers = [logging.getLogger(name) for name in ("despina", "asyncio")]
    for logger in loggers:
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
        if records:
            raise AssertionError(f"logged: {records[0].getMessage()}") from (records[0].exc_info or [None] * 2)[1]


def on_a_loop(function):
    """Makes a plain function of a coroutine function."""

    @functools.wraps(function)
    def run(*arguments, **keywords):
        with contextlib.closing(asyncio.new_event_loop()) as loop, nothing_logged():
            loop.set_default_executor(_AtOnce())
            return loop.run_until_complete(function(*arguments, **keywords))

    return run


async def turns(count=4):
    for _ in range(count):
        await asyncio.sleep(0)
