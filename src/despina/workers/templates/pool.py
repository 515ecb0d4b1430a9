"""Keeps a warm template for each kind of worker that is in use."""

import asyncio
import os
from collections.abc import Callable, Hashable

from despina.core.log import logger
from despina.workers.process import ChildProcess, WorkerLaunch, environment_variables, run_launcher
from despina.workers.templates.template import Template, can_fork_workers

LINGER_SECONDS = 3.0  # so that a restart, or the next of many loads, finds it


class WarmTemplate(Template):
    """A template that has imported its backends. It ends a while after the last of its workers."""

    is_optional = True

    def __init__(self, launch: WorkerLaunch, linger_seconds: float, forget: Callable[[], None]) -> None:
        super().__init__()
        self._loop = asyncio.get_running_loop()
        self._linger_seconds = linger_seconds
        self._forget = forget
        self._workers = 0
        self._timer: asyncio.TimerHandle | None = self._loop.call_later(linger_seconds, self.close)
        self.is_closed = False
        self.ended = asyncio.Event()
        fd = self.theirs.fileno()
        arguments = ["template", fd, os.getpid(), *(launch.preload or ())]
        self._process = ChildProcess(
            lambda _: run_launcher(launch, [fd], arguments), "template", self._exited, self.theirs
        )

    @property
    def pid(self) -> int | None:
        return None if self.ended.is_set() else self._process.pid

    def worker_starts(self) -> None:
        self._workers += 1
        if self._timer:
            self._timer.cancel()

    def worker_ended(self) -> None:
        self._workers -= 1
        if not self._workers:
            # One that has forked none of them may be hanging.
            linger = self._linger_seconds if self.was_ready else min(self._linger_seconds, LINGER_SECONDS)
            self._timer = self._loop.call_later(linger, self.close)

    def close(self) -> None:
        self.is_closed = True
        self._forget()
        self._process.kill()
        super().close()

    def _exited(self, how: str) -> None:
        logger.debug("a template of workers %s", how)
        self.ended.set()
        # One that never got ready stays while its workers do, so that each does not wait for another such try.
        if self.was_ready or not self._workers:
            self.close()


def template_key(launch: WorkerLaunch) -> Hashable | None:
    """Returns what the workers of one template have in common, or None for a worker that needs a new interpreter."""
    if launch.preload is None or not can_fork_workers():
        return None
    # Libraries read their variables as they are imported, and an embedding program may change both.
    return launch.preload, frozenset(environment_variables(launch).items()), os.stat(".")[1:3]


class TemplatePool:
    """A server's warm templates. Workers share one if their backends, variables and working folder are the same."""

    def __init__(self, linger_seconds: float = LINGER_SECONDS) -> None:
        self._linger_seconds = linger_seconds
        self.templates: dict[Hashable, WarmTemplate] = {}

    def template_for(self, launch: WorkerLaunch) -> WarmTemplate | None:
        """Returns the template of such a worker, which it starts if need be, or None if it needs a new interpreter."""
        if not (key := template_key(launch)):
            return None
        if key not in self.templates:

            def forget() -> None:
                if self.templates.get(key) is template:
                    del self.templates[key]

            self.templates[key] = template = WarmTemplate(launch, self._linger_seconds, forget)
        return self.templates[key]

    async def close(self) -> None:
        """Ends all templates, and waits for their processes."""
        templates = list(self.templates.values())
        for template in templates:
            template.close()
        for template in templates:
            await template.ended.wait()
