"""The engine's API. Every front end calls it, and only translates its arguments and results."""

import asyncio
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from despina.core.budgets.pending_requests import RequestBudget
from despina.core.errors import Code, ServingError, as_load_failure, invalid, listing, shutting_down
from despina.core.ipc.arena import Heap, OwnedArena
from despina.core.limits import MIB
from despina.core.metric_registry import Family, MetricRegistry
from despina.core.version import __version__
from despina.engine.background import poll_until
from despina.engine.bls.services import ModelServices
from despina.engine.explain.recorder import Recorder
from despina.engine.inference.context import TRUSTED_CONTEXT, Api, RequestContext
from despina.engine.inference.pending_bytes import make_budget
from despina.engine.inference.redaction import find_model, redact_lookup
from despina.engine.inference.request import Infer, Request
from despina.engine.inference.router import Router
from despina.engine.lifecycle.archives import Archive
from despina.engine.lifecycle.builder import ModelBuilder
from despina.engine.lifecycle.control import ModelControl
from despina.engine.lifecycle.loader import Loader
from despina.engine.lifecycle.registry import ModelRegistry
from despina.engine.log_settings import LogControl
from despina.engine.models.model import LoadedModel
from despina.engine.on_demand.templates import ON_DEMAND_LINGER_SECONDS, ModelTemplates
from despina.engine.on_demand.waiters import OnDone, WantedModel
from despina.engine.options import EngineOptions
from despina.engine.shared_memory.registry import SharedMemory
from despina.engine.stats.instance_report import report_instances
from despina.engine.tracing.tracer import Tracer
from despina.repository.definition import ModelDefinition
from despina.repository.repositories import RepositoryLocation
from despina.workers.log_relay.pipes import LogPipes
from despina.workers.supervisor import WorkerContext
from despina.workers.templates.pool import LINGER_SECONDS, TemplatePool

if TYPE_CHECKING:
    from despina.engine.explain.status import StatusBoard

_WARM_BYTES = 64 * MIB
_EXTENSIONS = (
    "classification",
    "sequence",
    "model_repository",
    "model_repository(unload_dependents)",
    "schedule_policy",
    "model_configuration",
    "system_shared_memory",
    "binary_tensor_data",
    "parameters",
    "statistics",
    "trace",
    "logging",
)


class Engine:
    """The server without its ports: it loads models, runs their requests, and reports on them.

    It is made and used on one event loop. Each call that a client can make takes a RequestContext, and is refused
    unless that permits it. Its life is `start`, serving, `begin_draining`, `stop`.
    """

    def __init__(
        self,
        options: EngineOptions,
        log_pipes: LogPipes | None = None,
        program_metrics: Callable[[], dict[str, Family]] = dict,
    ) -> None:
        """Builds the engine's parts in dependency order. `program_metrics` collects an embedding program's metrics.

        A part that has to call a later one gets a method of the engine, which nothing calls before `start`.
        """
        self.options = options
        self.log_pipes = log_pipes or LogPipes()
        self.program_metrics = program_metrics
        self.custom_metrics = MetricRegistry()
        self.serving = self.draining = False
        self.arena = arena = OwnedArena()
        self.heap = heap = Heap(arena, arena.lease(), _WARM_BYTES)
        self.allocate = heap.allocate  # an input that is read into this reaches its worker without a copy
        is_on_demand = options.control_mode == "on-demand"
        self.registry = registry = ModelRegistry(options.namespacing, self._on_registry_changed, is_on_demand)

        # Inference.
        self.recorder = Recorder(registry, options.cpus)
        self.budget: RequestBudget = make_budget(options, registry)
        self.tracer = Tracer(options.trace, registry)
        self.shared_memory = SharedMemory(options.allow_client_shm, heap.allocate, self.budget, self._resubmit)
        transfers = self.shared_memory.transfers if options.allow_client_shm else None
        self.router: Router = Router(registry, self.recorder, self.tracer, self.shared_memory.submit, transfers)
        self.infer: Infer = self.router.infer  # every request for a model enters here
        self.count_late_sending = self.router.count_late_sending

        # Loading and unloading.
        self._templates = TemplatePool(ON_DEMAND_LINGER_SECONDS if is_on_demand else LINGER_SECONDS)
        workers = WorkerContext(
            arena, heap, self.get_services, options.log, options.load_timeout_seconds, self.log_pipes, self._templates
        )
        self.log_control = LogControl(workers)
        builder = ModelBuilder(options, registry, workers, self.infer, self.budget.unsent)
        self.cache = builder.cache
        self._loader = Loader(
            options, registry, builder, on_serving=self._on_model_serving, on_settled=self._on_loads_settled
        )
        templates = ModelTemplates(self._templates, builder.template_launches)
        self._control = ModelControl(options, registry, self._loader, templates)
        self.archives = self._control.archives
        self.on_demand = self._control.on_demand
        if self.on_demand:
            self.router.park = self.on_demand.park

        # What models may ask of all that.
        self.services: ModelServices = ModelServices(
            registry,
            self.infer,
            self._is_model_ready,
            self._control,
            call_graph=self.cache.calls if options.cache else None,
            metrics=self.custom_metrics,
            on_worker_ended=(builder.rate_limits.worker_ended, self.custom_metrics.release),
        )

    def get_services(self) -> ModelServices:
        """Returns the ModelServices, for a worker that is about to start."""
        return self.services

    async def start(self) -> None:
        """Loads the start-up models, and begins to serve."""
        await self.tracer.start()
        await self.cache.start()
        await self._control.start()
        await self.cache.wait_until_hashed()
        self.serving = True

    def begin_draining(self) -> None:
        """Begins the shutdown: the server reports not ready, and holds no request back for a fuller batch."""
        self.serving, self.draining = False, True
        self._control.stop_polling()
        for model in self.registry.serving_models():
            model.dispatcher.stop_gathering()
        for record in self.registry:
            if record.rollout:
                record.rollout.close()

    def busy_models(self) -> list[LoadedModel]:
        """Returns the models that have unanswered requests or open sequences."""
        return [model for model in self.registry.models_and_retiring() if model.is_busy]

    async def wait_until_idle(self) -> None:
        await poll_until(lambda: not (self.busy_models() or (self.on_demand and self.on_demand.waiting)))

    async def stop(self, timeout: float) -> None:
        """Unloads every model, giving running batches and `finalize` `timeout` seconds, and closes all parts."""
        self.serving, self.draining = False, True
        self._control.stop_polling()
        self._control.stop_transfers()
        self.recorder.close()
        if self.on_demand:
            self.on_demand.close()
        await self._loader.close()
        reason = shutting_down()
        await asyncio.gather(*(model.unload(reason, timeout) for model in self.registry.models_and_retiring()))
        await self._templates.close()
        await self._loader.snapshots.close()
        self._control.close()
        self.cache.close()
        self.shared_memory.close()
        await self.tracer.close()

    async def explain(self, context: RequestContext, name: str = "") -> dict[str, Any]:
        """Reports where the time goes and what would help: for all models, or for one and those that it calls."""
        from despina.engine.explain.report import make_report  # most servers are never asked

        return await make_report(self.recorder, self.registry, self._describe_server(context), name, context)

    async def status(self, context: RequestContext, key: str = "") -> dict[str, Any]:
        """Returns what the status page shows: a light list of all models, or the detail of the one with that `key`."""
        server = self._describe_server(context)
        if key:
            return await self._status_board.describe_model(key, context)
        if room := self.on_demand and self.on_demand.room:
            server["memory"] = {"used_bytes": room.ledger.use().total, "limit_bytes": room.policy.limit}
        return {"server": server, "models": await self._status_board.list_models(context)}

    def served_models(self, context: RequestContext) -> dict[str, float]:
        """Returns the models that take requests, each with when it was read, or 0 if it is yet to load on demand."""
        context.require(Api.METADATA)
        return {
            record.name: record.versions[max(record.versions)].snapshot.read_at if record.versions else 0
            for record in self.registry
            if not record.is_private and (record.versions or self.registry.is_offered(record))
        }

    def only_model_name(self, context: RequestContext, fix: str) -> str:
        """Returns the name of the server's only model, for a request that names none. `fix` ends the error's text."""
        context.require(Api.INFERENCE)
        names = list(self.served_models(TRUSTED_CONTEXT))
        if not (self.serving or self.draining):
            raise ServingError(Code.UNAVAILABLE, "the models are still loading", retry_after=1)
        if len(names) > 1 and context.hides_models:
            raise invalid(f"the server has several models; {fix}")
        if len(names) != 1:
            raise invalid(f"the server has the models {listing(names)}; {fix}" if names else "no model is loaded")
        return names[0]

    def find(self, context: RequestContext, name: str, version: str) -> LoadedModel:
        """Returns a loaded model, for a front end that needs it in order to decode a request."""
        context.require(Api.INFERENCE)
        return find_model(self.registry, context, name, version)

    async def find_or_load(self, context: RequestContext, name: str, version: str) -> LoadedModel:
        """Does what `find` does, but in on-demand mode first waits for the model to load."""
        context.require(Api.INFERENCE)
        return await self._find_or_load(context, name, version)

    def when_loaded(
        self, context: RequestContext, name: str, version: str, on_done: OnDone, timeout_us: int = 0
    ) -> Callable[[], None] | None:
        """In on-demand mode, loads a model and calls `on_done` once, later. Returns what cancels that wait.

        Returns None, and calls nothing, if the model serves or no load would help. Raises ServingError.
        """
        context.require(Api.INFERENCE)
        waiter = self.on_demand and self.on_demand.hold(WantedModel(context, name, version, None, timeout_us), on_done)
        return waiter.cancel if waiter else None

    def is_live(self, context: RequestContext) -> bool:
        context.require(Api.HEALTH)
        return True

    async def is_ready(self, context: RequestContext) -> bool:
        """Returns whether the server serves and, under strict readiness, all its models have loaded and are ready."""
        context.require(Api.HEALTH)
        if not (self.serving and self.options.strict_readiness):
            return self.serving
        on_demand = self.on_demand  # then one customer's broken model must not take the server out of service
        records = [record for record in self.registry if not on_demand or on_demand.room.is_named_at_start(record)]
        if any(record.failures for record in records):
            return False
        shadows = {record.rollout.shadow_model for record in records if record.rollout}
        models = (model for record in records for model in record.versions.values() if model not in shadows)
        return all(await asyncio.gather(*(model.is_ready() for model in models)))

    async def is_model_ready(self, context: RequestContext, name: str, version: str) -> bool:
        """Returns whether a model is ready for requests. Raises NOT_FOUND only for a name that no repository has."""
        context.require(Api.HEALTH)
        try:
            return await self._is_model_ready(name, version, None) and not self.draining
        except ServingError as error:
            raise redact_lookup(error, context, name, version) from None

    def metadata(self, context: RequestContext) -> dict[str, Any]:
        context.require(Api.METADATA)
        extensions = [each for each in _EXTENSIONS if self.options.allow_client_shm or "shared_memory" not in each]
        return {"name": self.options.server_id, "version": __version__, "extensions": extensions}

    async def model_metadata(self, context: RequestContext, name: str, version: str) -> dict[str, Any]:
        context.require(Api.METADATA)
        model, record = await self._find_or_load(context, name, version), self.registry.find_record(name)
        return model.metadata([model.version] if version or not record else sorted(record.versions))

    async def model_definition(self, context: RequestContext, name: str, version: str) -> ModelDefinition:
        context.require(Api.MODEL_CONFIG)
        return (await self._find_or_load(context, name, version)).definition

    def statistics(self, context: RequestContext, name: str = "", version: str = "") -> dict[str, Any]:
        """Returns the inference statistics of all models, or all versions of one, or one version."""
        context.require(Api.STATISTICS)
        models = [model for model in self.registry.serving_models() if name in ("", model.name)]
        evicted = [
            {"name": record.name, "version": str(number), **statistics.report()}
            for record in self.registry
            if record.evicted and not record.versions and name in ("", record.name)
            for number, (_, statistics) in record.evicted.items()
            if version in ("", "-1", str(number))
        ]
        if name and (version or not models) and not self.registry.find_loadable(name, version):
            try:
                models = [find_model(self.registry, context, name, version)]
            except ServingError as error:
                raise invalid(error.message) from None  # Triton's code for it, here alone
        return {
            "model_stats": [
                {"name": model.name, "version": str(model.version), **model.statistics.report()}
                | report_instances(model.whole_instances)
                for model in models
            ]
            + evicted
        }

    async def index(self, context: RequestContext, only_ready: bool = False) -> list[dict[str, str]]:
        """Returns the repository index: the state of each known model and version."""
        context.require(Api.MODEL_REPOSITORY)
        if self.options.takes_load_calls and not only_ready:
            await self._control.scan()
        rows = [row for record in self.registry for row in record.index_rows()]
        return [row for row in rows if not only_ready or row.get("state") == "READY"]

    async def load(self, context: RequestContext, name: str, config: str = "", files: Mapping[str, bytes] = {}) -> None:
        """Loads or reloads a model. `config` (JSON) and `files` (by "file:VERSION/NAME") override the repository."""
        context.require(Api.MODEL_REPOSITORY)  # a caller who may not load gets the plain denial
        with as_load_failure(name):
            self._require_control(context)
            if files and not (self.options.allow_model_upload or context.may_upload):
                problem = "uploading a model's files runs its code on the server, and is turned off"
                raise ServingError(Code.FORBIDDEN, f"{problem}; start the server with --allow-model-upload=true")
            await self._control.load(name, config, files)

    async def unload(self, context: RequestContext, name: str, dependents: bool = False) -> None:
        self._require_control(context)
        await self._control.unload(name, dependents)

    async def poll(self, context: RequestContext) -> None:
        """Looks at the repositories now, and returns when what has changed there is served."""
        context.require(Api.MODEL_REPOSITORY)
        await self._control.poll()

    async def add_repository(
        self, context: RequestContext, place: RepositoryLocation, names: Mapping[str, str] = {}
    ) -> None:
        """Registers a model repository. `names` maps its folders to model names; an empty name hides the model."""
        self._require_control(context)
        await self._control.add_repository(place, names)

    async def remove_repository(self, context: RequestContext, place: RepositoryLocation) -> None:
        """Unregisters a model repository. Its loaded models stay loaded."""
        self._require_control(context)
        await self._control.remove_repository(place)

    async def load_archive(self, context: RequestContext, archive: Archive, label: str, preferred: str) -> None:
        """Loads the models of an archive that has been unpacked."""
        self._require_control(context)
        with as_load_failure(archive.key):
            await self.archives.load(archive, label, preferred)

    async def unload_archive(self, context: RequestContext, key: str) -> None:
        """Unloads an archive. Outside explicit mode none is loaded, so any key is unknown."""
        context.require(Api.MODEL_REPOSITORY)
        if self.draining:
            raise shutting_down()
        await self.archives.unload(key)

    @functools.cached_property
    def _status_board(self) -> "StatusBoard":
        from despina.engine.explain.status import StatusBoard  # most servers are never asked

        return StatusBoard(self.recorder, self.registry)

    def _describe_server(self, context: RequestContext) -> dict[str, Any]:
        """Returns the `server` of a report. Raises ServingError unless the caller may read reports."""
        context.require(Api.STATISTICS)
        context.require(Api.MODEL_CONFIG)
        cores = self.recorder.cores
        return {"name": self.options.server_id, "version": __version__, "serving": self.serving, "cores": cores}

    async def _find_or_load(self, context: RequestContext, name: str, version: str) -> LoadedModel:
        if self.on_demand:
            await self.on_demand.wait(WantedModel(context, name, version))
        return find_model(self.registry, context, name, version)

    def _on_registry_changed(self, name: str) -> None:
        self.router.forget_routes(name)
        self.cache.calls.on_registry_changed()
        if self.on_demand:
            self.on_demand.on_registry_changed(name)

    def _resubmit(self, request: Request) -> None:
        """Routes a request again, now that its inputs have been read from shared memory."""
        self.router.infer(request)

    def _on_loads_settled(self) -> None:
        self._control.free_downloads()

    def _on_model_serving(self, model: LoadedModel) -> None:
        self.tracer.update_is_traced(model)
        self.recorder.reset_if_reloaded(model)

    def _require_control(self, context: RequestContext) -> None:
        """Raises unless the caller may load and unload models now."""
        context.require(Api.MODEL_REPOSITORY)
        self._control.require_explicit_mode()
        if self.draining:
            raise shutting_down()

    async def _is_model_ready(self, name: str, version: str, namespace: str | None) -> bool:
        self.registry.find_record(name, namespace)
        if self.on_demand and await self.on_demand.is_loadable(name, version, namespace):
            return True
        try:
            model = self.registry.find(name, version, namespace)
        except ServingError as error:
            if not self.registry.records_named(name, namespace) or error.code is Code.INVALID_ARG:
                raise
            return False
        return await model.is_ready()
