"""A model whose instances run in workers."""

import asyncio
import functools
from collections.abc import Callable, Sequence

from despina.core.errors import Code, ServingError
from despina.core.log import logger
from despina.engine.dispatcher import BatchDispatcher, Dispatcher
from despina.engine.executor import Gate
from despina.engine.model import Model
from despina.engine.outputs import Outputs
from despina.engine.sequence_tensors import SequenceTensors
from despina.engine.sequences import SequenceDispatcher
from despina.engine.warmup import warm_up
from despina.repository.model import ModelDefinition, ModelDraft
from despina.scheduling.sequence_policy import SequencePolicy
from despina.workers.supervisor import Tenant, all_or_none
from despina.workers.worker import Instance

_READINESS_CHECK_SECONDS = 5.0
_FINALIZE_AFTER_FAILED_LOAD_SECONDS = 2.0

# Raises ServingError if the model's instances could never run.
MakeGate = Callable[[ModelDefinition], Gate | None]


class HostedModel(Model):
    dispatcher: Dispatcher

    def __init__(
        self,
        definition: ModelDefinition,
        version: int,
        tenants: list[Tenant],
        gate: Gate | None,
        sequence_tensors: SequenceTensors | None = None,
    ) -> None:
        super().__init__(definition, version)
        self._outputs = Outputs(sequence_tensors.signature if sequence_tensors else self.signature, definition.labels)
        if sequence_tensors:
            policy = SequencePolicy.from_config(definition.config)
            self.dispatcher = SequenceDispatcher(policy, sequence_tensors, self._outputs, self.statistics, gate)
        else:
            self.dispatcher = BatchDispatcher(self.name, self.policy, self._outputs, self.statistics, gate)
        if all(group["passive"] for group in definition.config["instance_group"]):
            error = ServingError(Code.UNAVAILABLE, f"model '{self.name}' has only passive instances")
            self.dispatcher.refuse_all(error)
        self._tenants = tenants
        self._said_unready: set[str] = set()

    @staticmethod
    async def load(draft: ModelDraft, version: int, tenants: list[Tenant], make_gate: MakeGate) -> "HostedModel":
        """Raises ServingError, and then leaves no worker behind."""
        try:
            # Auto-complete cannot change the instances, so all workers can start at once and the first can do it.
            findings = await all_or_none(tenant.open() for tenant in tenants)
            definition = await asyncio.to_thread(draft.finish, findings[0])
            tensors = None
            if "sequence_batching" in definition.config:
                tensors = await asyncio.to_thread(SequenceTensors, definition.config, version, draft.path)
            model = HostedModel(definition, version, tenants, make_gate(definition), tensors)
            warm = functools.partial(warm_up, definition, (tensors or model).signature, model._outputs)
            await all_or_none(tenant.start(definition.config, warm, model.dispatcher) for tenant in tenants)
        except BaseException as error:
            timeout = _FINALIZE_AFTER_FAILED_LOAD_SECONDS if isinstance(error, ServingError) else 0
            await asyncio.gather(*(tenant.stop(timeout) for tenant in tenants))
            raise
        return model

    @property
    def instances(self) -> Sequence[Instance]:
        return self.dispatcher.instances

    @property
    def is_up(self) -> bool:
        return bool(self.instances)

    async def unload(self, reason: ServingError, timeout: float) -> None:
        self.dispatcher.refuse_all(reason)
        await asyncio.gather(*(tenant.stop(timeout) for tenant in self._tenants))

    async def is_ready(self) -> bool:
        """Whether an instance is up, and none that has an `is_ready` method says no."""
        instances = self.instances
        # A busy instance would answer only after its batch, so its last answer stands.
        await asyncio.gather(*(self._ask(each) for each in instances if "is_ready" in each.hooks and not each.running))
        return bool(instances) and not any(instance.spec.name in self._said_unready for instance in instances)

    async def _ask(self, instance: Instance) -> None:
        try:
            ready = await asyncio.wait_for(instance.call_hook("is_ready"), _READINESS_CHECK_SECONDS)
        except (ServingError, asyncio.TimeoutError) as error:
            logger.warning("instance '%s' is not ready: %s", instance.spec.name, str(error) or "is_ready hangs")
            ready = False
        (self._said_unready.discard if ready else self._said_unready.add)(instance.spec.name)
