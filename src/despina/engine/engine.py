"""The one way in. Every front end asks the engine, and only translates what it says."""

import asyncio
from time import monotonic_ns
from typing import Any, NoReturn

import despina
from despina.core.arena import Heap, OwnedArena
from despina.core.errors import Code, ServingError, invalid
from despina.core.limits import MIB
from despina.core.memo import Memo
from despina.core.requests import RequestHeader
from despina.engine.catalog import Catalog
from despina.engine.custom_metrics import host_custom_metrics
from despina.engine.loader import Loader
from despina.engine.model import Model
from despina.engine.options import EngineOptions
from despina.engine.plan import Plan, check_sizes, make_plan
from despina.engine.request import Request
from despina.engine.services import ModelServices
from despina.engine.statistics import Failure
from despina.workers.supervisor import WorkerContext

_WARM_BYTES = 64 * MIB
_EXTENSIONS = (
    "classification",
    "sequence",
    "model_repository",
    "schedule_policy",
    "model_configuration",
    "binary_tensor_data",
    "parameters",
    "statistics",
)


class Engine:
    """Made and used on one event loop."""

    def __init__(self, options: EngineOptions) -> None:
        self._options = options
        arena = OwnedArena()
        heap = Heap(arena, arena.lease(), _WARM_BYTES)
        self.allocate = heap.allocate  # an input that is read into this reaches its worker without a copy
        self.catalog = Catalog()
        self.services = ModelServices(self.catalog, self.infer, self.is_model_ready)
        self._loader = Loader(options, self.catalog, WorkerContext(arena, heap, self.services, options.log), self.infer)
        self.services.loader = self._loader
        self.services.on_worker_ended.append(self._loader.rate_limits.worker_ended)
        self.cache = self._loader.cache
        self.custom_metrics = host_custom_metrics(self.services)
        self._plans: Memo[RequestHeader, tuple[Model, Plan]] = Memo()
        self.serving = self._draining = False

    async def start(self) -> None:
        await self.cache.start()
        await self._loader.load_all()
        await self.cache.settle()
        self.serving = True

    def begin_draining(self) -> None:
        """Reports not ready from now on, and holds no request back for the sake of a fuller batch."""
        self.serving, self._draining = False, True
        for model in self.catalog.models():
            model.dispatcher.stop_gathering()

    async def stop(self, timeout: float) -> None:
        self.serving = False
        reason = ServingError(Code.UNAVAILABLE, "the server is shutting down")
        await asyncio.gather(*(model.unload(reason, timeout) for model in self.catalog.models()))
        self.cache.close()

    def infer(self, request: Request) -> None:
        """The request is ended exactly once, perhaps before this returns."""
        request.arrival_ns = monotonic_ns()
        route = self._plans.get(request.header) or self._route(request)
        if route is None:
            return
        model, plan = route
        if plan.sizes != [*map(len, request.buffers)]:
            try:
                check_sizes(request.header, plan, request.buffers)
            except ServingError as error:
                model.dispatcher.fail(request, error, Failure.OTHER)
                return
        request.terms = plan.terms
        request.work_header = plan.work_header
        model.entrance.submit(request)

    def _route(self, request: Request) -> tuple[Model, Plan] | None:
        """Checks a header that has not been seen before, and fails the request if it is wrong."""
        header = request.header
        try:
            model = self.catalog.find(header.model_name, header.model_version)
        except ServingError as error:
            request.fail(error)
            return None
        try:
            plan = make_plan(header, model.signature, model.policy)
        except ServingError as error:
            model.dispatcher.fail(request, error, Failure.OTHER)
            return None
        return self._plans.remember(header, (model, plan), len(plan.work_header))

    async def is_ready(self) -> bool:
        if not (self.serving and self._options.strict_readiness):
            return self.serving
        if any(entry.failures for entry in self.catalog.entries.values()):
            return False
        return all(await asyncio.gather(*(model.is_ready() for model in self.catalog.models())))

    async def is_model_ready(self, name: str, version: str) -> bool:
        """Raises NOT_FOUND only for a name that no repository has."""
        try:
            model = self.catalog.find(name, version)
        except ServingError as error:
            if name not in self.catalog.entries or error.code is Code.INVALID_ARG:
                raise
            return False
        return not self._draining and await model.is_ready()

    def metadata(self) -> dict[str, Any]:
        return {"name": self._options.server_id, "version": despina.__version__, "extensions": list(_EXTENSIONS)}

    def model_metadata(self, name: str, version: str) -> dict[str, Any]:
        model = self.catalog.find(name, version)
        return model.metadata([model.version] if version else sorted(self.catalog.entries[name].versions))

    def statistics(self, name: str = "", version: str = "") -> dict[str, Any]:
        """Of all models, or all versions of one, or one version."""
        models = [model for model in self.catalog.models() if name in ("", model.name)]
        if name and (version or not models):
            try:
                models = [self.catalog.find(name, version)]
            except ServingError as error:
                raise invalid(error.message) from None  # Triton's code for it, here alone
        return {
            "model_stats": [
                {"name": model.name, "version": str(model.version), **model.statistics.report()} for model in models
            ]
        }

    def index(self, only_ready: bool = False) -> list[dict[str, str]]:
        rows = []
        for name, entry in self.catalog.entries.items():
            states = {version: {"state": "UNAVAILABLE", "reason": why} for version, why in entry.failures.items()}
            for number, model in entry.versions.items():
                is_up = model.is_up
                states[number] = (
                    {"state": "READY"} if is_up else {"state": "UNAVAILABLE", "reason": "no instance is up"}
                )
            rows += [
                {"name": name, **({} if version is None else {"version": str(version)}), **states[version]}
                for version in sorted(states, key=lambda version: version or 0)
            ] or [{"name": name}]
        return [row for row in rows if not only_ready or row.get("state") == "READY"]

    def change_model(self) -> NoReturn:
        """The answer to a request to load or unload."""
        raise ServingError(
            Code.UNAVAILABLE,
            "explicit model load / unload is not allowed: this version loads models at start-up only; restart it",
        )
