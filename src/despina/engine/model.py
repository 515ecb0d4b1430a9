"""One version of one model, as the engine sees it."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from despina.core.errors import ServingError
from despina.core.signature import Port, Signature
from despina.engine.request import Request, Stage
from despina.engine.statistics import Failure, Statistics
from despina.repository.model import ModelDefinition
from despina.scheduling.policy import BatchPolicy
from despina.workers.worker import Instance


class Scheduler(Stage, Protocol):
    @property
    def waiting(self) -> int: ...

    def fail(self, request: Request, error: ServingError, reason: Failure) -> None:
        """Counts and ends a request that was not submitted."""

    def stop_gathering(self) -> None: ...


class Model:
    dispatcher: Scheduler
    entrance: Stage  # the dispatcher, behind whatever stands in front of it

    def __init__(self, definition: ModelDefinition, version: int) -> None:
        self.definition = definition
        self.signature = Signature.from_config(definition.config, version)
        self.name = self.signature.model_name
        self.version = version
        self.policy = BatchPolicy.from_config(definition.config)
        self.statistics = Statistics()
        self.decoupled: bool = definition.config.get("model_transaction_policy", {}).get("decoupled", False)
        self.labels = definition.labels
        self.load_seconds = 0.0

    @property
    def instances(self) -> Sequence[Instance]:
        """Those that take requests now."""
        return ()

    @property
    def is_up(self) -> bool:
        raise NotImplementedError

    async def is_ready(self) -> bool:
        raise NotImplementedError

    async def unload(self, reason: ServingError, timeout: float) -> None:
        """Requests that still wait get `reason`. Running batches and `finalize` have `timeout` seconds."""
        raise NotImplementedError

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
