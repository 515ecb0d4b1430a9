"""`despina serve`: start, serve until a signal, drain, stop."""

import asyncio
import atexit
import gc
import os
import signal
import sys
import time
from collections.abc import Awaitable, Sequence

import uvloop

import despina
from despina.cli.model_table import model_table
from despina.core import log
from despina.core.errors import Code, ServingError, listing
from despina.core.log import logger
from despina.core.system.machine import OBJECTS_BETWEEN_COLLECTIONS, allow_more_descriptors, return_free_memory
from despina.core.system.thread_pools import spin_limits
from despina.core.version import build_name
from despina.engine.engine import Engine
from despina.flags.serve import ServeOptions, parse_or_exit
from despina.frontends.endpoints import Endpoints
from despina.runtime import scope
from despina.runtime.printing import flush_printed
from despina.workers.log_relay.pipes import LogPipes

_LEAST_FINALIZE_SECONDS = 1.0


def main(arguments: Sequence[str]) -> int:
    return run(parse_or_exit(arguments))


def run(options: ServeOptions) -> int:
    """Sets up logging, serves until a signal, and returns the exit code."""
    pipes = LogPipes()
    try:
        pipes.open(options.engine.log)
        log.configure(options.engine.log, scope.current_label, pipes.log_fd)
    except OSError as error:
        print(f"despina: cannot write to --log-file {options.engine.log.file}: {error.strerror}", file=sys.stderr)
        return 1
    pipes.redirect_standard_streams()
    atexit.register(pipes.close)  # which is after the traceback of an error
    atexit.register(flush_printed)
    log.capture_library_logs()
    allow_more_descriptors()
    # For models on this process's threads. In `os.environ`, workers would inherit these as if the user had set them.
    for name, value in spin_limits(os.environ).items():
        os.putenv(name, value)
    try:
        uvloop.run(_serve(options, pipes))
    except ServingError as error:
        logger.error("%s", error.message)
        if options.engine.log.file or not options.engine.log.error:
            print(f"despina: {error.message}", file=sys.stderr)
        return 1
    return 0


async def _serve(options: ServeOptions, pipes: LogPipes) -> None:
    """Runs the server's life: start, wait for a signal, drain, stop. A second signal stops it at once."""
    signals = _Signals()
    engine = Engine(options.engine.with_visible_gpus(), pipes)
    endpoints = Endpoints(engine, options.endpoints)
    deadline = time.monotonic() + options.engine.exit_timeout_seconds
    try:
        logger.info("Despina %s (%s)", despina.__version__, build_name())
        for gpu in engine.options.config.gpus:
            logger.info("GPU %s: %s", gpu, gpu.uuid)
        for warning in options.warnings:
            logger.warning("%s", warning)
        if await signals.run_step(_start(engine, endpoints, options)):
            await signals.run_step(asyncio.Event().wait())
        deadline = time.monotonic() + options.engine.exit_timeout_seconds
        await _drain(engine, endpoints, signals, options.engine.exit_timeout_seconds)
    finally:
        timeout = max(deadline - time.monotonic(), _LEAST_FINALIZE_SECONDS) if signals.count < 2 else 0
        # The ports close last, so that requests which did not finish in time still get their error.
        if not await signals.run_step(engine.stop(timeout)):
            await engine.stop(timeout=0)
        await asyncio.sleep(0)
        endpoints.close()
        await endpoints.wait_closed()
    logger.info("stopped")


async def _start(engine: Engine, endpoints: Endpoints, options: ServeOptions) -> None:
    """Opens the ports and loads the models. Raises ServingError if a model fails under --exit-on-error."""
    began = time.monotonic()
    gc.collect()
    gc.freeze()  # before any model or connection exists, since a frozen cycle is never freed
    await endpoints.start()  # first, so that a liveness probe is answered while the models load
    ports = [f"{label} on {address}" for label, address in endpoints.addresses.items()]
    addresses = ", ".join(ports) or "no port is open"
    logger.info("loading the models; meanwhile live but not ready: %s", addresses)
    await engine.start()
    logger.info("%s", model_table(engine.registry))
    failed = [record.name for record in engine.registry if record.failures]
    if failed and options.exit_on_error:
        fix = f"fix {', '.join(failed)}, or serve the others with --exit-on-error=false"
        raise ServingError(Code.INTERNAL, f"failed to load all models: {fix}")
    gc.collect()
    return_free_memory()
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    logger.info("serving after %.1f s: %s", time.monotonic() - began, addresses)


async def _drain(engine: Engine, endpoints: Endpoints, signals: "_Signals", seconds: float) -> None:
    """Waits up to `seconds`, or until another signal, for the requests in progress to finish."""
    logger.info("finishing the requests in progress, for up to %g s; signal again to stop at once", seconds)
    engine.begin_draining()
    if stateful := [model.name for model in engine.busy_models() if model.definition.config.has_sequences]:
        logger.info("waiting for the open sequences of %s to end, or to idle out", listing(stateful))
    try:
        await signals.run_step(asyncio.wait_for(endpoints.drain(), seconds))
    except asyncio.TimeoutError:
        logger.warning("some requests did not finish within --exit-timeout-secs=%g", seconds)


class _Signals:
    """The handler of SIGINT and SIGTERM. Each signal cancels the server's current step: start, serve, drain or stop."""

    def __init__(self) -> None:
        self.count = 0
        self._step: asyncio.Future[object] | None = None
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal)

    async def run_step(self, step: Awaitable[object]) -> bool:
        """Runs a step until it ends or a signal cancels it, and returns whether it ended by itself."""
        self._step = task = asyncio.ensure_future(step)
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()
        return not task.cancelled()

    def _on_signal(self) -> None:
        self.count += 1
        self._cancel_step()

    def _cancel_step(self) -> None:
        if self._step is None or not self._step.cancel():
            asyncio.get_running_loop().call_soon(self._cancel_step)  # between two steps, it is meant for the next
