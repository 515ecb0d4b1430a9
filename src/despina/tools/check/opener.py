"""Opens models' files in the server's own workers, so that a crash or a hang is only that model's fault."""

import asyncio
import contextlib
import json
import os
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from despina.core.errors import Code, ServingError
from despina.core.ipc.arena import Heap
from despina.core.log import LogSettings
from despina.engine.engine import Engine
from despina.engine.lifecycle.builder import ModelBuilder
from despina.engine.lifecycle.snapshot import ModelSnapshot
from despina.engine.models.hosted import HostedModel
from despina.engine.models.model import ModelInit
from despina.engine.options import EngineOptions
from despina.engine.stats.statistics import Statistics
from despina.repository.config.checks.parameters import EnvironmentSource
from despina.repository.definition import ConfigOptions, ModelDraft
from despina.repository.loaded_files import LoadedFiles
from despina.workers.environments.cache import Environments
from despina.workers.process import Interpreter
from despina.workers.supervisor import WorkerAssignment, WorkerContext

T = TypeVar("T")

_FINALIZE_SECONDS = 2.0  # an AOTInductor package removes what it has unpacked


def model_init_for(draft: ModelDraft, version: int) -> ModelInit:
    """Returns a `ModelInit` for a version that no registry holds."""
    return ModelInit("", ModelSnapshot(draft, {}, None, 0.0, draft.path), version, Statistics(), 0.0)


def strip_load_step(message: str) -> str:
    """Removes the step of the load from the start of a worker's error. Only a server's log has a use for it."""
    return message.removeprefix("loading failed: ").removeprefix("initialize failed: ")


async def _within(timeout: float, step: Awaitable[T]) -> T:
    try:
        return await asyncio.wait_for(step, timeout or None)
    except asyncio.TimeoutError:
        problem = f"the model did not load within {timeout:g} s"
        raise ServingError(Code.UNAVAILABLE, f"{problem}; if it is only slow, raise --timeout") from None


class OpenFile:
    """One version of a model, opened in a worker. Its methods raise ServingError."""

    def __init__(self, init: ModelInit, assignments: list[WorkerAssignment], log_file: Path, timeout: float) -> None:
        self._init = init
        self._assignments = assignments
        self._log_file = log_file
        self._timeout = timeout

    async def describe(self) -> dict[str, Any]:
        """Returns what the file says about its config. A model.py is imported, and its auto_complete_config run."""
        return await self.with_timeout(self._assignments[0].open())

    async def start(self) -> HostedModel:
        """Makes the instances, and warms them up."""
        return await self.with_timeout(HostedModel.load(self._init, self._assignments, lambda config: None))

    async def with_timeout(self, step: Awaitable[T]) -> T:
        return await _within(self._timeout, step)

    def warnings(self) -> list[str]:
        return self._logged("warning")

    def unread_parameters(self) -> list[str]:
        """Returns what the backend has logged about parameters that it leaves to clients."""
        return [message for message in self._logged("info") if message.startswith("the parameter ")]

    def _logged(self, level: str) -> list[str]:
        entries = []
        for line in self._log_file.read_bytes().splitlines():
            with contextlib.suppress(ValueError):  # a crash may have cut it short
                entries.append(json.loads(line))
        return [entry["message"] for entry in entries if entry["level"] == level]


class FileOpener:
    """Starts a worker for each model file that `check` or `init` opens, on an engine with no models."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._engine = Engine(EngineOptions(repositories=()))  # it answers what a model asks while it is imported
        self._heap = Heap(self._engine.arena, self._engine.arena.lease(), 0)
        self._environments = Environments()

    @contextlib.asynccontextmanager
    async def open(self, draft: ModelDraft, version: int, options: ConfigOptions) -> AsyncIterator[OpenFile]:
        """Yields the version in a worker of its own, which ends with the block. Raises ServingError."""
        engine, init = self._engine, model_init_for(draft, version)
        with tempfile.NamedTemporaryFile(prefix="despina-log-") as log_file:
            log = LogSettings(info=True, format="json", file=log_file.name)
            context = WorkerContext(engine.arena, self._heap, engine.get_services, log)
            builder = ModelBuilder(replace(engine.options, config=options), engine.registry, context, engine.infer)
            builder.environments = self._environments  # so that an archive is unpacked once
            files = LoadedFiles(draft.path, version, None, may_link=False, keep=False)  # no restart is waited for
            (assignments,) = await builder.assign_workers("", [(init.snapshot, version)], [files])
            try:
                yield OpenFile(init, assignments, Path(log_file.name), self._timeout)
            finally:
                await asyncio.gather(*(each.stop(_FINALIZE_SECONDS if each.started else 0) for each in assignments))

    async def interpreter_of(self, environment: EnvironmentSource) -> Interpreter:
        """Unpacks and activates an environment as the server does, and returns its Python. Raises ServingError."""
        return await _within(self._timeout, self._environments.interpreter_of(environment))

    async def close(self) -> None:
        await self._environments.close()
        await self._engine.stop(0)


@contextlib.contextmanager
def quiet_children() -> Iterator[None]:
    """Discards what is written to stdout and stderr, as by frameworks in workers, but for our own `sys.stderr`."""
    with contextlib.ExitStack() as stack:
        nowhere = stack.enter_context(open(os.devnull, "w"))
        sys.stdout.flush()
        sys.stderr.flush()
        own_stderr = stack.enter_context(open(os.dup(2), "w", 1, sys.stderr.encoding, "backslashreplace"))
        for descriptor in (1, 2):
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            os.dup2(nowhere.fileno(), descriptor)
        stack.enter_context(contextlib.redirect_stdout(nowhere))
        stack.enter_context(contextlib.redirect_stderr(own_stderr))
        yield
