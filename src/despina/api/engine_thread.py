"""An engine on a thread of its own, which any other thread may use."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import inspect
import logging
import os
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar, overload

import uvloop

from despina.api import metrics
from despina.core import log
from despina.core.errors import Code, ServingError, as_load_failure, invalid, quote, shutting_down
from despina.engine.background import ThreadPool
from despina.engine.engine import Engine
from despina.engine.inference.context import TRUSTED_CONTEXT, RequestContext
from despina.engine.inference.request import Request
from despina.engine.models.model import LoadedModel
from despina.flags.serve import ServeOptions, parse_options
from despina.frontends.checks import read_load_parameters
from despina.frontends.endpoints import Endpoints
from despina.frontends.metrics.service import metrics_page
from despina.runtime import scope
from despina.workers.log_relay.pipes import LogPipes

T = TypeVar("T")

_LEAST_FINALIZE_SECONDS = 1.0
# As in Triton's library, it is the program that says when to poll, and which ports to open.
_DEFAULT_FLAGS = ("--repository-poll-secs=0", "--allow-vertex-ai=false")
_MAY_UPLOAD = RequestContext(may_upload=True)  # whoever embeds the server runs code in its process anyway

_running: "set[EngineThread]" = set()
_logging: "list[EngineThread]" = []  # those that asked for a log; the process has one, with the last one's settings

log.logger.addHandler(logging.NullHandler())


def read_flags(flags: Sequence[str]) -> ServeOptions:
    try:
        return parse_options([*_DEFAULT_FLAGS, *flags])
    except ValueError as error:
        raise invalid(str(error)) from None


class EngineThread:
    """Runs an engine and its event loop on a thread of their own, and passes calls from other threads to that loop.

    The constructor returns once the first models have loaded. All failures are raised as ServingError.
    """

    engine: Engine

    def __init__(self, flags: Sequence[str]) -> None:
        self.flags = tuple(flags)
        self.options = read_flags(flags)
        self.endpoints: dict[Endpoints, object] = {}  # each listener, with the object that it keeps alive
        self.open_requests: set[Request] = set()
        self.context = TRUSTED_CONTEXT
        self._refusal: ServingError | None = None  # set once the loop takes no more calls
        self._is_shut = False  # set once it has also run the calls that came before that
        self._model_cache: dict[tuple[str, str], tuple[int, LoadedModel]] = {}  # each with the engine's generation
        self._stop_wanted, self._hurry = asyncio.Event(), asyncio.Event()
        self._started: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._stopped = threading.Event()
        self._log_pipes = LogPipes()
        self._configure_log(is_first_time=True)
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._run_thread, name="despina", daemon=True)
        _running.add(self)
        self._thread.start()
        try:
            self._started.result()
        except BaseException:
            self.begin_stop(hurry=not self._started.done())
            self._stopped.wait()
            raise

    @property
    def is_serving(self) -> bool:
        return self._refusal is None and self.context is TRUSTED_CONTEXT

    def post(self, callback: Callable[..., object], *arguments: object) -> None:
        """Schedules a callback on the loop, from any thread. Raises ServingError if the server has stopped."""
        # No lock: a signal handler or a finalizer may wait for the server's end between any two of these lines.
        unclaimed = [callback]  # the loop or this thread takes it, whichever comes first
        if self._refusal is None:
            try:  # noqa: SIM105, since suppress is slower
                self._loop.call_soon_threadsafe(self._run_if_unclaimed, unclaimed, arguments)
            except RuntimeError:  # the loop has closed meanwhile
                pass
        if (refusal := self._refusal) and _claim(unclaimed):
            raise refusal.detached()

    def post_if_running(self, callback: Callable[..., object], *arguments: object) -> None:
        """Schedules a callback like `post`, but drops it if the server has stopped."""
        with contextlib.suppress(ServingError):
            self.post(callback, *arguments)

    def _run_if_unclaimed(self, unclaimed: list[Callable[..., object]], arguments: tuple[object, ...]) -> None:
        if not self._is_shut and (callback := _claim(unclaimed)):
            callback(*arguments)

    def call_later(self, seconds: float, callback: Callable[..., object], *arguments: object) -> None:
        """Schedules a callback after a delay. Only the loop's own thread may call this."""
        self._loop.call_later(seconds, callback, *arguments)

    @overload
    def run(self, function: Callable[..., Awaitable[T]], *arguments: object) -> T: ...
    @overload
    def run(self, function: Callable[..., T], *arguments: object) -> T: ...
    def run(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Calls or awaits `function` on the loop, waits for it, and returns its result."""
        if self._is_on_loop():
            raise ServingError(Code.UNAVAILABLE, "the server cannot be waited for on its own thread, as in a finalizer")
        done: concurrent.futures.Future[Any] = concurrent.futures.Future()

        async def call() -> Any:
            result = function(*arguments)
            return await result if inspect.isawaitable(result) else result

        def report(task: asyncio.Task[Any]) -> None:
            error = shutting_down() if task.cancelled() else task.exception()
            done.set_exception(error) if error else done.set_result(task.result())

        self.post(lambda: self._loop.create_task(call()).add_done_callback(report))
        return done.result()

    @overload
    def call_engine(self, method: Callable[..., Awaitable[T]], *arguments: object) -> T: ...
    @overload
    def call_engine(self, method: Callable[..., T], *arguments: object) -> T: ...
    def call_engine(self, method: Callable[..., Any], *arguments: object) -> Any:
        """Runs a method of `Engine` on the loop, as a trusted caller, and returns its result."""
        return self.run(method, self.engine, TRUSTED_CONTEXT, *arguments)

    def is_model_ready(self, name: str, version: str) -> bool:
        """Returns whether a model is ready for requests. It is False for an unknown model."""
        try:
            return self.call_engine(Engine.is_model_ready, name, version)
        except ServingError as error:
            if error.code is not Code.NOT_FOUND:
                raise
            return False

    def load_model(self, name: str, parameters: Mapping[str, object]) -> None:
        with as_load_failure(name):
            if not isinstance(parameters, Mapping):
                raise invalid(f"the parameters of a load must be a dict, got {type(parameters).__name__}")
            self.run(self.engine.load, _MAY_UPLOAD, name, *read_load_parameters(parameters, _check_file_bytes))

    def render_metrics(self) -> str:
        if self.options.endpoints.metrics is None:
            raise ServingError(Code.UNSUPPORTED, "metrics are turned off in this server's options")
        return self.run(metrics_page, self.engine)

    def find_model(self, name: str, version: str) -> LoadedModel:
        """Returns a loaded model, usually from a cache and not by way of the loop. Read only its constant fields."""
        generation, model = self._model_cache.get((name, version), (-1, None))
        if model is None or generation != self.engine.router.generation or self._refusal:
            generation, model = self.engine.router.generation, self.call_engine(Engine.find_or_load, name, version)
            self._model_cache[name, version] = generation, model
        return model

    def allocate(self, size: int) -> memoryview:
        """Allocates a block in the arena. It refuses in a forked child, which would hand out its parent's blocks."""
        if self._refusal:
            raise self._refusal.detached()
        return self.engine.allocate(size)

    def begin_stop(self, hurry: bool = False) -> None:
        """Asks the server to stop, without waiting. With `hurry`, it does not let requests finish."""
        self.post_if_running(self._stop_wanted.set)
        if hurry:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._hurry.set)

    def stop(self) -> None:
        """Stops the server: lets requests finish, and waits for the workers to end. Ctrl-C cuts that short."""
        self.begin_stop()
        if self._is_on_loop():  # the collector runs a program's `__del__` on any thread
            return
        try:
            self._stopped.wait()
        except BaseException:
            self.begin_stop(hurry=True)
            raise

    def _is_on_loop(self) -> bool:
        return threading.get_ident() == self._thread.ident and not self._stopped.is_set()  # ids are used again

    def _run_thread(self) -> None:
        # Python ignores SIGPIPE, but a C program may not.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        threads = ThreadPool(thread_name_prefix="despina")
        self._loop.set_default_executor(threads)
        try:
            self._loop.run_until_complete(self._serve())
        except BaseException as error:
            if self._started.done():
                log.logger.exception("the server did not stop cleanly")
            else:
                self._started.set_exception(error)
        finally:
            self._loop.run_until_complete(self._cancel_remaining())
            threads.shutdown(wait=False, cancel_futures=True)
            self._loop.close()
            self._restore_log()
            self._log_pipes.close()
            _running.discard(self)
            self._stopped.set()

    async def _serve(self) -> None:
        """Starts the engine, serves until asked to stop, drains, and stops the engine."""
        self.engine = engine = Engine(self.options.engine.with_visible_gpus(), self._log_pipes, metrics.snapshot)
        deadline = 0.0
        try:
            for warning in self.options.warnings:
                log.logger.warning("%s", warning)
            if await self._await_unless_forced(engine.start()):
                self._raise_if_loads_failed()
                self._started.set_result(None)
                await self._stop_wanted.wait()
                deadline = time.monotonic() + engine.options.exit_timeout_seconds
                await self._await_unless_forced(self._drain(), engine.options.exit_timeout_seconds)
        finally:
            await self._stop_taking_calls()
            if not await self._await_unless_forced(
                engine.stop(max(deadline - time.monotonic(), _LEAST_FINALIZE_SECONDS))
            ):
                await engine.stop(timeout=0)

    def _raise_if_loads_failed(self) -> None:
        reasons = [f"{record.name}: {why}" for record in self.engine.registry for why in record.failures.values()]
        if reasons and self.options.exit_on_error:
            problem = "failed to load all models; fix these, or serve the others with --exit-on-error=false"
            raise ServingError(Code.INTERNAL, "\n".join([problem, *reasons]))

    async def _drain(self) -> None:
        self.context = RequestContext(opened_during_drain=True, is_trusted=True)  # only open sequences go on
        self.engine.begin_draining()
        await asyncio.gather(self.engine.wait_until_idle(), *(each.drain() for each in self.endpoints))

    async def _await_unless_forced(self, step: Awaitable[object], seconds: float | None = None) -> bool:
        """Awaits a step, but cancels it on a hurried stop or after `seconds`. Returns whether it ran to its end."""
        task, hurry = asyncio.ensure_future(step), asyncio.ensure_future(self._hurry.wait())
        await asyncio.wait([task, hurry], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        hurry.cancel()
        if task.cancel():
            await asyncio.wait([task])
        if not task.cancelled():
            task.result()
        return not task.cancelled()

    async def _stop_taking_calls(self) -> None:
        self._refusal = ServingError(Code.UNAVAILABLE, "the server has stopped; start it again, or another")
        await asyncio.sleep(0)  # for what was posted just before
        self._is_shut = True

    async def _cancel_remaining(self) -> None:
        """Fails the requests, closes the listeners and cancels the tasks that are left when the engine has stopped."""
        await self._stop_taking_calls()
        for request in list(self.open_requests):
            request.fail(shutting_down())
        for endpoints in self.endpoints:
            endpoints.close()
        self.endpoints.clear()
        self._model_cache.clear()
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.sleep(0)

    def _configure_log(self, is_first_time: bool = False) -> None:
        """Configures the process's log with this server's settings, if they ask for a log."""
        settings = self.options.engine.log
        try:
            if is_first_time:
                self._log_pipes.open(settings)
            if settings.verbose or settings.info or settings.warning or settings.error or settings.file:
                log.configure(settings, scope.current_label, self._log_pipes.log_fd)
                _logging.append(self)
        except OSError as error:
            raise invalid(f"cannot write to --log-file {settings.file}: {error.strerror}") from None

    def _restore_log(self) -> None:
        """Undoes this server's log settings, and restores those of the last other server that has any."""
        if self in _logging:
            _logging.remove(self)
            log.unconfigure()
            if _logging:
                with contextlib.suppress(ServingError):
                    _logging.pop()._configure_log()

    def _disable_after_fork(self) -> None:
        """Makes this object refuse all calls, in a forked child, which has no engine thread."""
        problem = "this server belongs to the process that started it, and this is a forked child"
        self._refusal = ServingError(Code.UNAVAILABLE, f"{problem}; start one here, or attach a listener and call that")
        self._stopped = threading.Event()
        self._stopped.set()


def _check_file_bytes(key: str, content: object) -> bytes:
    if not isinstance(content, (bytes, bytearray, memoryview)):
        raise invalid(f"the parameter {quote(key)} must be the file's bytes, got {type(content).__name__}")
    return bytes(content)


def _claim(unclaimed: list[T]) -> T | None:
    try:
        return unclaimed.pop()
    except IndexError:
        return None


@atexit.register
def _stop_all() -> None:
    for engine_thread in (running := list(_running)):
        engine_thread.begin_stop()
    for engine_thread in running:
        engine_thread.stop()


def _disable_all_after_fork() -> None:
    while _running:
        _running.pop()._disable_after_fork()


os.register_at_fork(after_in_child=_disable_all_after_fork)
