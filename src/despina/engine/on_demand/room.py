"""Keeps the loaded models within --model-memory-limit and --model-idle-secs, by unloading the least recently used."""

import asyncio
import enum
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Hashable

from despina.core.errors import Code, ServingError, quote
from despina.core.limits import MIB
from despina.core.log import logger
from despina.core.system.machine import usable_memory
from despina.engine.lifecycle.loader import Loader
from despina.engine.lifecycle.registry import ModelRecord, ModelRegistry
from despina.engine.lifecycle.snapshot import ModelSnapshot
from despina.engine.models.hosted import FINALIZE_UNUSED_SECONDS
from despina.engine.models.model import LoadedModel
from despina.engine.models.states import ModelState
from despina.engine.on_demand.estimates import SizeEstimates
from despina.engine.on_demand.ledger import Account, Claim, MemoryLedger, last_used
from despina.engine.on_demand.templates import Launches, ModelTemplates, sample_local_models
from despina.engine.options import EngineOptions
from despina.scheduling.eviction import EvictionPolicy, Resident, Verdict, residency_seconds
from despina.workers.templates.template import Template

_SHARE_OF_MEMORY = 0.8  # the rest is for requests, and for what models grow by between two measurements
_TICK_SECONDS = 1.0
_MAX_WAIT_SECONDS = 30.0  # for room, from the start of the load
_MIN_WAIT_SECONDS = 2.0  # for a load that has spent that time in the queue
_REPLAN_SECONDS = 0.05  # nothing reports that a model is no longer busy


class Refusal(enum.Enum):
    """Why a request's model was not loaded, as the metrics count it."""

    CANNOT_FIT = "cannot_fit"
    NO_ROOM = "no_room"  # for now
    FAILED = "load_failed"
    QUEUE_FULL = "queue_full"
    TIMED_OUT = "timed_out"


class RoomKeeper:
    """Lets each load begin once there is room for it, measures the result, and evicts as the EvictionPolicy says."""

    def __init__(
        self, options: EngineOptions, registry: ModelRegistry, loader: Loader, templates: ModelTemplates
    ) -> None:
        self._registry = registry
        self._loader = loader
        self._templates = templates
        self._config_options = options.config
        self._pinned = options.startup_models  # None for all
        limit = options.model_memory_limit or int(usable_memory() * _SHARE_OF_MEMORY)
        self.policy = EvictionPolicy(limit, options.model_idle_seconds)
        self.ledger = MemoryLedger(templates.pool)
        self.estimates = SizeEstimates()
        self.evictions = Counter({"memory": 0, "idle": 0})
        self.refused: dict[ModelRecord, Refusal] = {}  # loads that have just been refused, until their jobs end
        self._progress = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        await self.ledger.measure()
        self._tasks.append(asyncio.create_task(self._tick()))

    def start_warming(self) -> None:
        """Starts, in the background, the templates that the first loads are likely to need."""
        self._tasks.append(asyncio.create_task(self._warm_templates()))

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self.ledger.close()

    def is_named_at_start(self, record: ModelRecord) -> bool:
        return self._pinned is None or record.name in self._pinned

    def has_refused(self, record: ModelRecord) -> bool:
        return record in self.refused

    def on_progress(self) -> None:
        """Wakes the loads that wait for room, since a load has ended or a model has stopped."""
        self._progress.set()
        self._progress = asyncio.Event()

    async def build_within_limit(
        self, record: ModelRecord, snapshot: ModelSnapshot, version: int, build: Callable[[], Awaitable[LoadedModel]]
    ) -> LoadedModel:
        """Makes room for a version, builds it and measures it. Raises ServingError if it gets no room."""
        if snapshot.draft.is_ensemble:
            model = await build()
            self.ledger.accounts[model] = Account(0)
            return model
        launches = self._templates.needed_by(snapshot.draft)
        await self._require_room_for_all_versions(record, snapshot, launches)
        claim = Claim(launches)
        self.ledger.claims.add(claim)
        try:
            await self._wait_for_room(record, claim, launches, *self.estimates.estimate(record, snapshot, version))
            claim.began = time.monotonic()
            model = await build()
            self.ledger.accounts[model] = account = Account(claim.size)
        finally:
            self.ledger.claims.remove(claim)
        try:
            await self.ledger.measure(only=[model])
            account.first_size = account.size
            self.estimates.note(record, snapshot, version, account.size, account.size)
            forked_from = _templates_of(account, self._template_keys())
            self._templates.sizes |= {key: self._template_size(key) for key in forked_from}
            if not self.policy.has_spare_room(use := self.ledger.use()):
                residents, members = self._residents(without=model)
                held = self._held_for(record) | forked_from
                if account.size > (room := self.policy.most_room(use, residents, held)):
                    raise self._cannot_fit(record, account.size, room, residents, forked_from)
                self._evict(self.policy.over_limit(use, residents, time.monotonic()), members, "memory")
        except BaseException as error:
            reason = ServingError(Code.UNAVAILABLE, f"model '{record.name}' failed to load")
            await model.unload(reason, FINALIZE_UNUSED_SECONDS if isinstance(error, ServingError) else 0)
            raise
        return model

    async def _require_room_for_all_versions(
        self, record: ModelRecord, snapshot: ModelSnapshot, launches: Launches
    ) -> None:
        """Checks that the load's versions fit together, before anything is evicted for one. Raises ServingError."""
        versions = set(record.attempt.versions if record.attempt else ()) - record.versions.keys()
        for is_fresh in (False, True) if len(versions) > 1 else ():
            built = {each.version for each in self.ledger.accounts if each.snapshot is snapshot}
            least = sum(self.estimates.estimate(record, snapshot, version)[0] for version in versions - built)
            residents, _ = self._residents()
            room = self.policy.most_room(self.ledger.use(), residents, self._held_for(record) | launches.keys())
            if least <= room:
                return
            if is_fresh:
                raise self._cannot_fit(record, least, room, residents, launches)
            await self.ledger.measure()

    async def _wait_for_room(
        self, record: ModelRecord, claim: Claim, launches: Launches, own_least: int, own_likely: int
    ) -> None:
        """Evicts until the load may begin, and leaves its bytes in `claim`. Raises ServingError."""
        now = time.monotonic()
        deadline = max((record.attempt.began if record.attempt else now) + _MAX_WAIT_SECONDS, now + _MIN_WAIT_SECONDS)
        is_fresh = False
        while True:
            templates_least, templates_likely = self._templates.estimate(launches)
            least, likely = own_least + templates_least, own_likely + templates_likely
            if self.policy.has_room(likely, use := self.ledger.use(without=claim)):
                claim.size = likely
                return
            if self.ledger.has_ended:
                await self.ledger.measure(only=())
                continue
            (residents, members), now = self._residents(), time.monotonic()
            held = self._held_for(record) | launches.keys()
            verdict, victims = self.policy.plan_load(least, likely, use, residents, now, held)
            room = self.policy.most_room(use, residents, held)
            if verdict is Verdict.CANNOT_FIT and not is_fresh:  # it may be for a process that has ended since
                await self.ledger.measure()
                is_fresh = True
                continue
            if verdict is Verdict.CANNOT_FIT:
                raise self._cannot_fit(record, least, room, residents, launches)
            claim.size = 0 if verdict is Verdict.WAIT else min(likely, room)
            if verdict is Verdict.BEGIN:
                return
            if now > deadline:
                self.refused[record] = Refusal.NO_ROOM
                problem = f"there is no room for its {_mib(likely)} within {self._limit_text}"
                raise ServingError(Code.UNAVAILABLE, f"{problem}, since the loaded models are in use; try again later")
            self._evict(victims, members, "memory")
            woken = asyncio.ensure_future(self._progress.wait())
            try:
                await asyncio.wait([woken], timeout=_REPLAN_SECONDS)
            finally:
                woken.cancel()

    def _cannot_fit(
        self, record: ModelRecord, size: int, room: int, residents: list[Resident], templates: Collection[Hashable]
    ) -> ServingError:
        """Returns the error for a load that unloading others would not help, and notes whether it would fit alone."""
        fits_alone = size <= self.policy.most_room(self.ledger.use(), residents, [_key_of(record), *templates])
        self.refused[record] = Refusal.NO_ROOM if fits_alone else Refusal.CANNOT_FIT
        problem = f"it cannot fit: it needs {_mib(size)}, and {self._limit_text} leaves {_mib(max(room, 0))}"
        return ServingError(
            Code.UNAVAILABLE, f"{problem} beside the server and the models that must stay loaded; raise that limit"
        )

    @property
    def _limit_text(self) -> str:
        return f"--model-memory-limit={self.policy.limit} ({_mib(self.policy.limit)})"

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            try:
                await self.ledger.measure()
                if self.policy.idle_seconds:
                    residents, members = self._residents()
                    models = [each for each in residents if each.key in members]
                    self._evict(self.policy.idle(models, time.monotonic()), members, "idle")
                if not self.policy.has_spare_room(use := self.ledger.use()):
                    residents, members = self._residents()
                    self._evict(self.policy.over_limit(use, residents, time.monotonic()), members, "memory")
            except Exception:
                logger.exception("cannot handle a measurement of the models' memory")

    async def _warm_templates(self) -> None:
        """Starts the templates of a sample of the models, one at a time, each only if there is free room for it."""
        sample = sample_local_models(self._registry)
        launches = await asyncio.to_thread(self._templates.most_needed, sample, self._config_options)
        for key, launch in launches.items():
            await self.ledger.measure()
            claim = Claim([key], self._templates.estimate({key: launch})[1])
            if claim.size and self.policy.has_room(claim.size, self.ledger.use()):
                self.ledger.claims.add(claim)
                try:
                    if template := self._templates.pool.template_for(launch):
                        await asyncio.to_thread(template.wait_until_ready)
                    await self.ledger.measure()
                finally:
                    self.ledger.claims.remove(claim)

    def _evict(self, victims: list[Resident], members: dict[Hashable, list[ModelRecord]], reason: str) -> None:
        for victim in victims:
            if template := self._templates.pool.templates.get(victim.key):
                template.close()
        for record in (record for victim in victims for record in members.get(victim.key, ())):
            for version, model in record.versions.items():
                if not model.steps:
                    account = self.ledger.accounts[model]
                    self.estimates.note(record, model.snapshot, version, account.first_size, account.size)
            logger.info("model %s is evicted (%s)", quote(record.name), reason)
            self.evictions[reason] += 1
            self._loader.evict(record)

    def _residents(
        self, without: LoadedModel | None = None
    ) -> tuple[list[Resident], dict[Hashable, list[ModelRecord]]]:
        """Returns what the policy needs to know of the models and templates, and the records behind each model."""
        members: dict[Hashable, list[ModelRecord]] = {}
        for record in self._registry:
            if record.versions or (record.is_loading and record.snapshot):
                members.setdefault(_key_of(record), []).append(record)
        built: Counter[Hashable] = Counter()  # the versions that wait for the others of their load
        keys = self._template_keys()
        busy = {key for claim in self.ledger.claims if claim.size for key in claim.templates}
        for model, account in self.ledger.accounts.items():
            if model.state is ModelState.LOADING:
                busy |= _templates_of(account, keys)
                if model is not without:
                    built[_key_of(self._registry.get_or_add(model.name, model.namespace))] += account.size
        # A template counts as never used, so it is the first to go once no model needs it.
        templates = [Resident(key, self._template_size(key), 0, is_busy=key in busy) for key in keys.values()]
        is_over = self.ledger.use().lasting > self.policy.limit
        models = [self._describe(key, records, built[key], keys, is_over) for key, records in members.items()]
        return models + templates, members

    def _template_keys(self) -> dict[Template, Hashable]:
        return {template: key for key, template in self._templates.pool.templates.items()}

    def _template_size(self, key: Hashable) -> int:
        return self.ledger.templates.get(self._templates.pool.templates[key], 0)

    def _describe(
        self, key: Hashable, records: list[ModelRecord], size: int, keys: dict[Template, Hashable], is_over: bool
    ) -> Resident:
        used, stays_until, is_pinned, is_busy = 0.0, 0.0, False, False
        needs: list[Hashable] = []
        for record in records:
            # A load by a request could not bring back an uploaded config, or an archive.
            is_pinned |= self.is_named_at_start(record) or bool(record.override) or record.is_archived
            is_busy |= record.is_loading
            for model in record.versions.values():
                account = self.ledger.accounts[model]
                size += account.size
                needs += _templates_of(account, keys)
                used = max(used, last_used(model, account))
                residency = residency_seconds(0 if is_over else model.load_seconds)  # the limit comes first
                stays_until = max(stays_until, account.loaded_at + residency)
                is_busy |= model.is_busy
            if record.snapshot and record.snapshot.draft.is_ensemble:
                needs += map(_key_of, self._loader.steps_of(record, record.snapshot))
        return Resident(key, size, used, stays_until, is_pinned, is_busy, needs)

    def _held_for(self, record: ModelRecord) -> set[Hashable]:
        """Returns the keys of those that stay while `record` loads: itself, and the ensembles that load above it."""
        above = [record]
        for each in above:  # grows as it goes
            above += [user for user in self._loader.ensembles_using(each) if user.is_loading and user not in above]
        return set(map(_key_of, above))


def _templates_of(account: Account, keys: dict[Template, Hashable]) -> set[Hashable]:
    """Returns the keys of the running templates that the account's workers were forked from."""
    return {keys[each] for each in account.pids.values() if each and each in keys}


def _key_of(record: ModelRecord) -> Hashable:
    """Returns what a model is evicted as: with its worker group, whose workers it shares, or by itself."""
    draft = record.snapshot.draft if record.snapshot else None
    group = draft.config.worker_group if draft and not draft.is_ensemble else ""
    return (record.namespace, group) if group else record


def _mib(size: int) -> str:
    return f"{size / MIB:,.0f} MiB"
