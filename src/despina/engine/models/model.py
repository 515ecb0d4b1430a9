"""One version of one model, as the engine sees it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from despina.core.budgets.unsent_responses import UnsentResponses
from despina.core.compilation import mypyc_attr
from despina.core.errors import ServingError
from despina.core.padding import Padding
from despina.core.signature import Signature, TensorSignature
from despina.core.states import transition
from despina.engine.chat.setup import ChatSetup
from despina.engine.inference.admission import AdmissionDecision
from despina.engine.inference.request import Request, Stage
from despina.engine.inference.responder import Responder
from despina.engine.lifecycle.snapshot import ModelSnapshot
from despina.engine.models.states import TRANSITIONS, ModelState
from despina.engine.stats.statistics import Statistics
from despina.repository.definition import ModelDefinition
from despina.scheduling.dynamic_batching.policy import BatchPolicy
from despina.workers.supervisor import WorkerAssignment
from despina.workers.worker import InstanceHandle


class ModelDispatcher(Stage, Protocol):
    """What the engine needs of a model's last stage, whether that batches requests or runs an ensemble."""

    @property
    def waiting(self) -> int: ...

    @property
    def is_busy(self) -> bool: ...

    def holds_sequence(self, id: int | str) -> bool: ...

    def check(self, request: Request, ahead: int) -> AdmissionDecision | None:
        """Returns the refusal, if any, that a request would meet with `ahead` more waiting before it."""

    def stop_gathering(self) -> None:
        """Stops holding requests back for the sake of a fuller batch, since no more will come."""


@dataclass(frozen=True)
class ModelInit:
    """The arguments that every kind of LoadedModel is made with."""

    namespace: str
    snapshot: ModelSnapshot
    version: int
    statistics: Statistics
    max_queue_seconds: float
    unsent: UnsentResponses | None = None  # the server's, where the model is to serve clients


@mypyc_attr(allow_interpreted_subclasses=True, weakrefs=True)
class LoadedModel:
    """One loaded copy of a model version: a HostedModel or an EnsembleModel. `states` has its life cycle."""

    responder: Responder
    dispatcher: ModelDispatcher
    first_stage: Stage  # where its requests enter: the dispatcher, or a stage in front of that

    def __init__(self, init: ModelInit, definition: ModelDefinition) -> None:
        self.namespace = init.namespace
        self.snapshot = init.snapshot
        self.max_queue_seconds = init.max_queue_seconds
        self.definition = definition
        self.signature = Signature.from_config(definition.config, init.version)
        self.name = self.signature.model_name
        self.version = init.version
        self.policy = BatchPolicy.from_config(definition.config)
        self.padding: Padding | None = None
        self.findings: Mapping[str, Any] = {}  # what a worker found in its file, as `ModelDraft.finish` takes it
        self.statistics = init.statistics
        self.timings = init.statistics.timings
        self.decoupled = definition.config.is_decoupled
        self.labels = definition.labels
        self.steps: Mapping[int, LoadedModel] = {}  # of an ensemble, by number
        self.assignments: list[WorkerAssignment] = []  # one for each worker that runs its instances
        self.chat: ChatSetup | None = None  # of a text model without the input `messages`
        self.load_seconds = 0.0
        self.requests_in_stages = 0  # that wait for the cache or a thread, outside the dispatcher
        self.is_traced = False
        self.state = ModelState.LOADING

    def move_to(self, state: ModelState) -> None:
        self.state = transition(TRANSITIONS, self.state, state)

    @property
    def is_stopping(self) -> bool:
        return self.state is ModelState.STOPPING or self.state is ModelState.STOPPED

    @property
    def is_busy(self) -> bool:
        return self.requests_in_stages > 0 or self.dispatcher.is_busy

    def holds_sequence(self, id: int | str) -> bool:
        return self.dispatcher.holds_sequence(id)

    @property
    def instances(self) -> Sequence[InstanceHandle]:
        """Whatever can run a batch: each instance that is up, and its extra slots."""
        return ()

    @property
    def whole_instances(self) -> list[InstanceHandle]:
        """The instances as a user counts them, whatever their max_concurrent_batches."""
        return [instance for instance in self.instances if not instance.is_extra_slot]

    @property
    def is_up(self) -> bool:
        """Whether it can take a request now, without asking the model's own `is_ready`."""
        raise NotImplementedError

    async def is_ready(self) -> bool:
        raise NotImplementedError

    async def unload(self, reason: ServingError, timeout: float) -> None:
        """Stops the model. Queued requests fail with `reason`; running batches and `finalize` get `timeout` seconds."""
        if not self.is_stopping:
            self.move_to(ModelState.STOPPING)
        if self.chat and self.chat.tokenizer:
            self.chat.tokenizer.close()
        await self._stop(reason, timeout)
        if self.state is ModelState.STOPPING:  # the server's own stop may have joined this one
            self.move_to(ModelState.STOPPED)

    async def _stop(self, reason: ServingError, timeout: float) -> None:
        raise NotImplementedError

    def metadata(self, versions: Iterable[int]) -> dict[str, Any]:
        def describe(tensor: TensorSignature) -> dict[str, Any]:
            return {"name": tensor.name, "datatype": tensor.datatype.name, "shape": list(tensor.client_shape)}

        return {
            "name": self.name,
            "versions": [str(version) for version in versions],
            "platform": self.definition.config.platform or self.definition.config.backend,
            "inputs": [describe(tensor) for tensor in self.signature.inputs.values()],
            "outputs": [describe(tensor) for tensor in self.signature.outputs.values()],
        }
