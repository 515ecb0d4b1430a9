"""Loads the repositories' models, a few at a time, and lets one wait for another."""

import asyncio
import collections
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field

from despina.core.cpus import usable_cpus
from despina.core.errors import ServingError, invalid, listing, quote, suggestion
from despina.core.log import logger
from despina.engine.cache import ResponseCache
from despina.engine.catalog import Catalog, Entry
from despina.engine.ensemble import EnsembleModel
from despina.engine.executor import Gate
from despina.engine.hosted_model import HostedModel
from despina.engine.model import Model
from despina.engine.options import EngineOptions
from despina.engine.rate_limits import RateLimits
from despina.engine.request import Request, Stage
from despina.engine.single_response import SingleResponseStage
from despina.repository.ensembles import step_models
from despina.repository.layout import ModelDirectory, find_models
from despina.repository.model import ModelDefinition, ModelDraft, read_model
from despina.runtime.backend import ModelSource
from despina.workers.placement import group_of, place
from despina.workers.supervisor import Supervisor, Tenant, WorkerContext

Member = tuple[ModelDraft, int]  # a model, and one of its versions


@dataclass
class _Load:
    """Of all versions of one name."""

    done: asyncio.Event = field(default_factory=asyncio.Event)
    wanted: asyncio.Event = field(default_factory=asyncio.Event)  # another model waits for it
    waits_for: list[str] = field(default_factory=list)
    warned: set[str] = field(default_factory=set)


class Loader:
    def __init__(
        self, options: EngineOptions, catalog: Catalog, context: WorkerContext, infer: Callable[[Request], None]
    ) -> None:
        self._options = options
        self._catalog = catalog
        self._context = context
        self._infer = infer
        self.cache = ResponseCache(options, catalog)
        self.rate_limits = RateLimits(options.rate_limit, options.rate_limit_resources)
        self._cpus = usable_cpus()
        self._slots = asyncio.Semaphore(options.parallel_loads)
        self.loading: dict[str, _Load] = {}

    async def load_all(self) -> None:
        """Raises ServingError if a repository is unusable. A model's own failure goes into its entry."""
        directories = collections.defaultdict(list)
        for directory in await asyncio.to_thread(find_models, self._options.repositories):
            directories[directory.name].append(directory)
        wanted = sorted(directories if self._options.startup_models is None else self._options.startup_models)
        self._catalog.entries = {name: Entry() for name in sorted({*directories, *wanted})}
        drafts = await self._read_all(wanted, directories)
        self.loading = {draft.name: _Load() for draft in drafts}

        groups: dict[str, list[Member]] = collections.defaultdict(list)
        for draft in drafts:
            if not draft.is_ensemble and (group := group_of(draft.config)):
                groups[group] += [(draft, version) for version in draft.versions]
        housed: dict[Member, list[Tenant]] = {}
        for members in groups.values():
            housed |= await self._house(members)
        # With return_exceptions, a cancelled gather waits until each load has ended its workers.
        for outcome in await asyncio.gather(*(self._load(draft, housed) for draft in drafts), return_exceptions=True):
            if outcome:
                raise outcome

    async def wait_for(self, name: str, waiter: str) -> None:
        """Returns once `name` has loaded or failed to. Raises ServingError if that in turn waits for `waiter`."""
        load = self.loading.get(name)
        if load is None:
            return
        waits_for = self.loading[waiter].waits_for if waiter in self.loading else []
        if waiter in self.loading and (path := self._path(name, waiter)):
            cycle = " -> ".join([waiter, *path])
            raise invalid(f"model '{waiter}' cannot wait for '{name}' to load, since each waits for the next: {cycle}")
        load.wanted.set()
        waits_for.append(name)
        try:
            await load.done.wait()
        finally:
            waits_for.remove(name)

    def _path(self, start: str, goal: str) -> list[str]:
        if start == goal:
            return [goal]
        for following in self.loading[start].waits_for if start in self.loading else ():
            if path := self._path(following, goal):
                return [start, *path]
        return []

    async def _read_all(self, names: Sequence[str], directories: dict[str, list[ModelDirectory]]) -> list[ModelDraft]:
        """Those named, and the steps of the ensembles among them."""
        drafts: dict[str, ModelDraft | None] = {}
        while names:
            read = await asyncio.gather(*(self._read(name, directories.get(name, [])) for name in names))
            drafts.update(zip(names, read, strict=True))
            steps = {name for draft in read if draft for name in step_models(draft.config)}
            names = sorted(name for name in steps if name in directories and name not in drafts)
        return [draft for draft in drafts.values() if draft]

    async def _read(self, name: str, directories: list[ModelDirectory]) -> ModelDraft | None:
        try:
            if not directories:
                known = [other for other in self._catalog.entries if other != name]
                raise invalid(f"no repository has a model {quote(name)}{suggestion(name, known)}")
            if len(directories) > 1:
                places = listing(str(directory.path) for directory in directories)
                raise invalid(f"the name appears in more than one repository ({places}); rename all but one")
            return await asyncio.to_thread(read_model, directories[0], self._options.config)
        except Exception as error:
            self._record_failure(name, None, error)
            return None

    async def _house(self, members: Sequence[Member]) -> dict[Member, list[Tenant]]:
        """Gives each member its places in workers, which start when the first member is opened."""
        config = self._options.config
        files = await asyncio.to_thread(lambda: [draft.model_file(version) for draft, version in members])
        tenants: dict[Member, list[Tenant]] = {member: [] for member in members}
        for placement in place([draft.config for draft, _ in members], self._cpus):
            supervisor = Supervisor(self._context, placement.cpus)
            for position, specs in placement.instances.items():
                draft, version = member = members[position]
                source = ModelSource(
                    draft.name,
                    version,
                    draft.path,
                    files[position],
                    draft.config,
                    {**config.backend_settings.get("", {}), **config.backend_settings.get(draft.backend, {})},
                    placement.cpus,
                    len(specs),
                    inspect=not tenants[member],
                    auto_complete=config.auto_complete,
                    in_group=len(members) > 1,
                    is_newest=version == max(draft.versions),
                )
                tenants[member].append(supervisor.admit(source, specs))
        return tenants

    async def _load(self, draft: ModelDraft, housed: dict[Member, list[Tenant]]) -> None:
        try:
            loads = [self._load_version(draft, version, housed.get((draft, version))) for version in draft.versions]
            await asyncio.gather(*loads, return_exceptions=True)
        finally:
            self.loading.pop(draft.name).done.set()

    async def _load_version(self, draft: ModelDraft, version: int, tenants: list[Tenant] | None) -> None:
        entry, load = self._catalog.entries[draft.name], self.loading[draft.name]
        try:
            # An ensemble mostly waits, and would keep a slot from the models that do the work.
            async with contextlib.AsyncExitStack() if draft.is_ensemble else self._slot(load):
                # A group's worker is opened once for all its members.
                for _ in range(1 if tenants else 1 + self._options.load_retries):
                    logger.info("loading model '%s' version %d", draft.name, version)
                    began = time.monotonic()
                    try:
                        model = await self._make_model(draft, version, tenants)
                    except Exception as error:
                        self._record_failure(draft.name, version, error)
                        continue
                    model.entrance = self._entrance(model)
                    model.load_seconds = time.monotonic() - began
                    entry.failures.pop(version, None)
                    entry.versions[version] = model
                    for warning in model.definition.warnings:
                        if warning not in load.warned:
                            load.warned.add(warning)
                            logger.warning("%s", warning)
                    return
        except asyncio.CancelledError:
            await asyncio.gather(*(tenant.stop(0) for tenant in tenants or ()))
            raise

    async def _make_model(self, draft: ModelDraft, version: int, tenants: list[Tenant] | None) -> Model:
        if draft.is_ensemble:
            return await EnsembleModel.load(draft, version, self._catalog, self.wait_for, self._infer)
        tenants = tenants or (await self._house([(draft, version)]))[draft, version]
        return await HostedModel.load(draft, version, tenants, self._gate)

    def _gate(self, definition: ModelDefinition) -> Gate | None:
        return self.rate_limits.gate(definition.config)

    def _entrance(self, model: Model) -> Stage:
        stage = self.cache.in_front_of(model, self.rate_limits.admit(model))
        return SingleResponseStage(stage) if model.decoupled else stage

    @contextlib.asynccontextmanager
    async def _slot(self, load: _Load) -> AsyncIterator[None]:
        """A model that another waits for needs no slot: those that wait may hold them all."""
        slot, wanted = asyncio.ensure_future(self._slots.acquire()), asyncio.ensure_future(load.wanted.wait())
        try:
            await asyncio.wait([slot, wanted], return_when=asyncio.FIRST_COMPLETED)
            slot.cancel()
            yield
        finally:
            wanted.cancel()
            if not slot.cancel() and not slot.cancelled():
                self._slots.release()

    def _record_failure(self, name: str, version: int | None, error: Exception) -> None:
        expected = isinstance(error, ServingError)
        reason = self._catalog.entries[name].failures[version] = str(error) if expected else repr(error)
        which = "" if version is None else f" version {version}"
        logger.error("model %s%s failed to load:\n%s", quote(name), which, reason, exc_info=not expected)
