"""One version of one model, from its workers' start to their end."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Iterable
from typing import Any, TypeVar

from despina.core.errors import Code, ServingError
from despina.core.log import logger
from despina.engine.dispatcher import Dispatcher
from despina.engine.outputs import Outputs
from despina.engine.signature import Port, Signature
from despina.engine.statistics import Statistics
from despina.engine.warmup import warm_up
from despina.repository.model import ConfigOptions, ModelDefinition, ModelDraft
from despina.runtime.backend import ModelSource
from despina.scheduling.policy import BatchPolicy
from despina.workers.placement import place
from despina.workers.supervisor import Supervisor, WorkerContext
from despina.workers.worker import Instance

T = TypeVar("T")

_READINESS_CHECK_SECONDS = 5.0
_FINALIZE_AFTER_FAILED_LOAD_SECONDS = 2.0


class Model:
    def __init__(self, definition: ModelDefinition, version: int, supervisors: list[Supervisor]) -> None:
        self.definition = definition
        self.signature = Signature.from_config(definition.config, version)
        self.name = self.signature.model_name
        self.version = version
        self.policy = BatchPolicy.from_config(definition.config)
        self.statistics = Statistics()
        self._outputs = Outputs(self.signature, definition.labels)
        self.dispatcher = Dispatcher(self.name, self.policy, self._outputs, self.statistics)
        if all(group["passive"] for group in definition.config["instance_group"]):
            self.dispatcher.refuse_all(
                ServingError(Code.UNAVAILABLE, f"model '{self.name}' has only passive instances")
            )
        self.load_seconds = 0.0
        self._supervisors = supervisors
        self._said_unready: set[str] = set()

    @staticmethod
    async def load(
        draft: ModelDraft, version: int, options: ConfigOptions, context: WorkerContext, cpus: int
    ) -> "Model":
        """Raises ServingError, and then leaves no worker behind."""
        began = time.monotonic()
        file = await asyncio.to_thread(draft.model_file, version)
        settings = {**options.backend_settings.get("", {}), **options.backend_settings.get(draft.backend, {})}
        # Auto-complete cannot change the instances, so all workers can start at once and the first can do it.
        supervisors = [
            Supervisor(
                context,
                ModelSource(draft.name, version, draft.path, file, draft.config, settings, p.cpus, len(p.instances)),
                p.instances,
            )
            for p in place(draft.config, cpus)
        ]
        try:
            findings = await _all(
                supervisor.open(inspect=supervisor is supervisors[0], auto_complete=options.auto_complete)
                for supervisor in supervisors
            )
            model = Model(await asyncio.to_thread(draft.finish, findings[0]), version, supervisors)
            await model._start()
        except BaseException as error:
            timeout = _FINALIZE_AFTER_FAILED_LOAD_SECONDS if isinstance(error, ServingError) else 0
            await asyncio.gather(*(supervisor.stop(timeout) for supervisor in supervisors))
            raise
        model.load_seconds = time.monotonic() - began
        return model

    async def _start(self) -> None:
        warm = functools.partial(warm_up, self.definition, self.signature, self._outputs)
        await _all(supervisor.start(self.definition.config, warm, self.dispatcher) for supervisor in self._supervisors)

    async def unload(self, reason: ServingError, timeout: float) -> None:
        """Requests that still wait get `reason`. Running batches and `finalize` have `timeout` seconds."""
        self.dispatcher.refuse_all(reason)
        await asyncio.gather(*(supervisor.stop(timeout) for supervisor in self._supervisors))

    async def is_ready(self) -> bool:
        """Whether an instance is up, and none that has an `is_ready` method says no."""
        instances = self.dispatcher.instances
        # A busy instance would answer only after its batch, so its last answer stands.
        await asyncio.gather(
            *(self._ask(each) for each in instances if each.checks_readiness and self.dispatcher.is_idle(each))
        )
        return bool(instances) and not any(instance.spec.name in self._said_unready for instance in instances)

    async def _ask(self, instance: Instance) -> None:
        try:
            reply = await asyncio.wait_for(instance.worker.call(instance.number, "is_ready"), _READINESS_CHECK_SECONDS)
        except (ServingError, asyncio.TimeoutError) as error:
            logger.warning("instance '%s' is not ready: %s", instance.spec.name, str(error) or "is_ready hangs")
            reply = {"ready": False}
        (self._said_unready.discard if reply["ready"] else self._said_unready.add)(instance.spec.name)

    def metadata(self, versions: Iterable[int]) -> dict[str, Any]:
        def describe(port: Port) -> dict[str, Any]:
            return {"name": port.name, "datatype": port.datatype.name, "shape": list(port.client_shape)}

        return {
            "name": self.name,
            "versions": [str(version) for version in versions],
            "platform": self.definition.config["platform"] or self.definition.config["backend"],
            "inputs": [describe(port) for port in self.signature.inputs.values()],
            "outputs": [describe(port) for port in self.signature.outputs.values()],
        }


async def _all(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure cancels the rest."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise
