"""Decides which models are loaded, by --model-control-mode: from the command line, from the files, or on request."""

import asyncio
import base64
from collections.abc import Mapping
from typing import Any

from despina.core.errors import Code, ServingError, as_load_failure, invalid, quote
from despina.core.system.scratch import ScratchFolder, remove_leftovers
from despina.engine.lifecycle.archives import Archives
from despina.engine.lifecycle.loader import Loader, LoadOptions
from despina.engine.lifecycle.polling import Poller
from despina.engine.lifecycle.registry import ModelRecord, ModelRegistry
from despina.engine.on_demand.loads import OnDemandLoads
from despina.engine.on_demand.templates import ModelTemplates
from despina.engine.options import EngineOptions
from despina.repository.layout import write_hub_repository
from despina.repository.overrides import LoadOverride
from despina.repository.repositories import Repositories, RepositoryLocation
from despina.workers.worker import Worker


class ModelControl:
    """Scans the repositories into the registry, and passes on to the Loader what clients, models and polls ask for."""

    def __init__(
        self, options: EngineOptions, registry: ModelRegistry, loader: Loader, templates: ModelTemplates
    ) -> None:
        self._options = options
        self._registry = registry
        self._loader = loader
        self.jobs = loader.jobs
        self._poller = Poller(registry, loader, self.scan)
        self._polling: asyncio.Task[None] | None = None
        self._generated: ScratchFolder | None = None  # the repository of --hub and --llm
        self._scanning = asyncio.Lock()
        self._repositories = Repositories(options.control_mode == "poll", options.poll_seconds)
        self.archives = Archives(registry, loader, self._scan_reachable)
        self.on_demand: OnDemandLoads | None = None
        if options.control_mode == "on-demand":
            self.on_demand = OnDemandLoads(options, registry, loader, templates, self.scan)

    async def start(self) -> None:
        """Loads the startup models, and begins to poll. Raises ServingError for a bad repository, not a bad model."""
        options = self._options
        await asyncio.to_thread(remove_leftovers)
        self._repositories.add_unchecked(options.repositories)
        if options.hub_models:
            self._generated = ScratchFolder("llm")
            self._repositories.add_unchecked([write_hub_repository(self._generated.path, options.hub_models)])
        await self.scan()
        if self.on_demand:
            await self.on_demand.room.start()
        if options.control_mode == "poll":
            await self._poller.record_baseline()
        for record in self._startup_records():
            record.is_explicit = True
            self._loader.load(record)
        await self.jobs.wait_until_idle()
        for record in self._registry:
            if record.name in options.optional_models and record.failures:
                await self._loader.unload(record)
        if self.on_demand:
            self.on_demand.takes_clients = True
            self.on_demand.room.start_warming()
        if options.control_mode == "poll" and options.poll_seconds:
            self._polling = asyncio.create_task(self._poller.run(options.poll_seconds))

    def stop_polling(self) -> None:
        if self._polling:
            self._polling.cancel()

    def stop_transfers(self) -> None:
        self._repositories.stop_transfers()

    def free_downloads(self) -> None:
        """Removes the local copies of object stores' models that nothing uses any more."""
        if self._repositories.has_stores:
            used = (
                each for each in self._registry if each.snapshot or each.is_loading or each.versions or each.retiring
            )
            self._repositories.keep_only({folder for record in used for folder in record.folders_in_use()})

    def close(self) -> None:
        self._repositories.close()
        if self._generated:
            self._generated.remove()

    async def scan(self) -> None:
        """Lists the repositories' models in the registry. Raises ServingError if a repository cannot be read."""
        if outage := await self._scan_reachable():
            raise outage

    async def poll(self) -> None:
        """Polls the repositories now, and returns when the loads and unloads that result have ended."""
        if self._options.control_mode != "poll":
            raise ServingError(Code.UNAVAILABLE, "polling is disabled; start the server with --model-control-mode=poll")
        await self.scan()
        await asyncio.sleep(self._repositories.seconds_to_settle())  # so that one call takes up a store's changes
        await self._poller.poll()
        await self.jobs.wait_until_idle()

    async def add_repository(self, place: RepositoryLocation, names: Mapping[str, str]) -> None:
        await asyncio.to_thread(self._repositories.add, place, names)
        await self._scan_reachable()

    async def remove_repository(self, place: RepositoryLocation) -> None:
        self._repositories.remove(place)
        await self._scan_reachable()

    async def load(
        self,
        name: str,
        config: str = "",
        files: Mapping[str, bytes] = {},
        namespace: str | None = None,
        waiter: ModelRecord | None = None,
    ) -> None:
        """Loads or reloads a model, and returns once it serves as its files now are. Raises ServingError.

        A `namespace` is given when a model asks; `waiter` is that model's record if it is still loading itself.
        """
        self.require_explicit_mode()
        override = await asyncio.to_thread(LoadOverride, name, config, files) if config or files else None
        is_listed = any(map(self._registry.is_offered, self._records_named(name, namespace)))
        outage = None if is_listed else await self._scan_reachable()
        records = self._records_named(name, namespace)
        if not records and not files:
            if outage:
                raise ServingError(outage.code, f"failed to load {quote(name)}: {outage.message}")
            problem = "failed to poll from model repository: none has a model of that name"
            raise ServingError(Code.NOT_FOUND, f"failed to load {quote(name)}, {problem}{self._registry.suggest(name)}")
        if len(records) > 1 and override:
            raise invalid(f"{quote(name)} is in more than one repository, so a config cannot be given for it")
        records = records or [self._registry.get_or_add(name, namespace or "")]
        # A model that asks may be a member of the very group that is restarting.
        options, jobs = LoadOptions(override, reloads_steps=True, repairs=namespace is None), {}
        for record in records:
            record.is_explicit = True
            if waiter and not override and record.versions and record.is_loading:
                continue  # it serves, and its reload may be one of the waiter's own group
            joins = namespace is not None and not override and record.is_loading and not record.was_unloaded
            jobs[record] = self.jobs.latest[record] if joins else self._loader.load(record, options)
        for error in [await self.jobs.wait_for_job(record, waiter, job) for record, job in jobs.items()]:
            if error:
                raise error.detached()
        if waiter is None:
            await self._wait_for_ensembles(records)

    async def unload(
        self, name: str, dependents: bool = False, namespace: str | None = None, waiter: ModelRecord | None = None
    ) -> None:
        """Unloads a model, and returns once it takes no new requests. With `dependents`, steps loaded for it go too."""
        self.require_explicit_mode()
        for record in self._records_named(name, namespace):
            await self._unload_record(record, dependents, waiter)

    def require_explicit_mode(self) -> None:
        if not self._options.takes_load_calls:
            mode = self._options.control_mode
            problem = "explicit model load / unload is not allowed" + " if polling is enabled" * (mode == "poll")
            raise ServingError(Code.UNAVAILABLE, f"{problem}; start the server with --model-control-mode=explicit")

    async def load_for_model(self, worker: Worker, payload: list[Any]) -> None:
        """Serves pb_utils.load_model. Outside explicit mode, it only waits for a load that is under way."""
        number, name, config, encoded = payload
        with as_load_failure(name):
            await self._load_for_model(name, config, encoded, *self._namespace_and_waiter(worker, number))

    async def _load_for_model(
        self, name: str, config: str, encoded: dict[str, str], namespace: str, waiter: ModelRecord | None
    ) -> None:
        if self._options.takes_load_calls or config or encoded:
            files = await asyncio.to_thread(lambda: {key: base64.b64decode(text) for key, text in encoded.items()})
            await self.load(name, config, files, namespace, waiter)
            return
        record = self._registry.find_record(name, namespace)
        if record is None:
            raise ServingError(Code.NOT_FOUND, f"no repository has a model {quote(name)}{self._registry.suggest(name)}")
        if not record.versions:
            await self.jobs.wait_for_job(record, waiter)  # it is loading anyway
            self._registry.find(name, "", namespace)

    async def unload_for_model(self, worker: Worker, payload: list[Any]) -> None:
        number, name, dependents = payload
        await self.unload(name, dependents, *self._namespace_and_waiter(worker, number))

    async def wait_until_loaded(self, worker: Worker, number: int, name: str) -> None:
        """Holds instance `number`'s call until the model `name` has loaded. Raises ServingError on a deadlock."""
        namespace, waiter = self._namespace_and_waiter(worker, number)
        if record := self._registry.find_record(name, namespace):
            if self.on_demand:
                self.jobs.skip_queue(record)  # the caller may be what the loads that hold the slots wait for
            await self.jobs.wait_for_job(record, waiter)

    def load_for_call(self, name: str, namespace: str) -> None:
        """In on-demand mode, starts the load of a model that another calls while that is itself loading."""
        if self.on_demand:
            self.on_demand.begin_load(name, namespace)

    def _startup_records(self) -> list[ModelRecord]:
        registry, names = self._registry, self._options.startup_models
        if names is None:
            return list(registry)
        return [each for name in sorted(names) for each in registry.records_named(name) or [registry.get_or_add(name)]]

    async def _scan_reachable(self) -> ServingError | None:
        """Scans the repositories, and returns the error of an unreachable object store, whose models stay listed."""
        async with self._scanning:
            directories, outage = await asyncio.to_thread(self._repositories.scan)
            self._registry.set_directories([*directories, *self.archives.directories()])
        return outage

    def _namespace_and_waiter(self, worker: Worker, number: int) -> tuple[str, ModelRecord | None]:
        """Returns the namespace of a worker's instance, and its model's record if that is still loading."""
        source, started = worker.owners[number].source, worker.owners[number].started
        return source.namespace, None if started else self._registry.find_record(source.name, source.namespace)

    def _records_named(self, name: str, namespace: str | None) -> list[ModelRecord]:
        """Returns the record of that name in `namespace`, or else all that can be seen from there."""
        records = self._registry.records_named(name, namespace)
        return [record for record in records if record.namespace == namespace] or records

    async def _unload_record(self, record: ModelRecord, dependents: bool, waiter: ModelRecord | None) -> None:
        steps = self._loader.steps_of(record, record.snapshot) if dependents else []
        await self.jobs.wait_for_future(record, self._loader.unload(record), waiter)
        for step in steps:
            if step.snapshot and not step.is_explicit and not self._loader.ensembles_using(step):
                await self._unload_record(step, dependents, waiter)
        if waiter is None:
            await self._wait_for_ensembles([record])

    async def _wait_for_ensembles(self, steps: list[ModelRecord]) -> None:
        """Waits until the ensembles above `steps` have followed a change, so that its answer holds for them too."""
        seen = set(steps)
        for step in (steps := steps.copy()):  # grows as it goes
            for ensemble in set(self._loader.ensembles_using(step)) - seen:
                if ensemble.versions or ensemble.notes or ensemble.failures:  # else its first load, which may be long
                    await self.jobs.wait_for_job(ensemble)
                seen.add(ensemble)
                steps.append(ensemble)
