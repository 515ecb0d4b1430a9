"""Brings what is served under a name into line with its files: loads, replaces and unloads its versions."""

import asyncio
import contextlib
import functools
import weakref
from collections.abc import Awaitable, Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Protocol

from despina.core.errors import Code, ServingError, invalid, listing, quote
from despina.core.log import logger
from despina.engine.lifecycle.builder import AssignmentsByVersion, ModelBuilder
from despina.engine.lifecycle.drain import Drainer
from despina.engine.lifecycle.group_loads import GroupLoads, GroupMemberLoad
from despina.engine.lifecycle.load_jobs import Job, LoadJobs
from despina.engine.lifecycle.reconcile import Change, Hosting, LoadPlan, ServingVersion, reconcile
from despina.engine.lifecycle.registry import UNLOADED, Failures, LoadAttempt, ModelRecord, ModelRegistry
from despina.engine.lifecycle.snapshot import ModelSnapshot
from despina.engine.lifecycle.snapshot_tracker import SnapshotTracker
from despina.engine.models.hosted import FINALIZE_UNUSED_SECONDS, HostedModel
from despina.engine.models.model import LoadedModel
from despina.engine.models.states import LoadOutcome, ModelState
from despina.engine.options import EngineOptions
from despina.engine.rollout.split import Rollout, require_same_interface
from despina.repository.layout import ModelDirectory
from despina.repository.overrides import LoadOverride
from despina.workers.waits import LoadTimeout, within_load_timeout

_NO_GROUP = " "  # no group has this name, so a read that looks for its members runs no repository agents


@dataclass(frozen=True)
class LoadOptions:
    """What the caller of a load asks for beyond the model's files."""

    override: LoadOverride | None = None
    reloads_steps: bool = False  # an ensemble's steps are reloaded too, if their files have changed
    repairs: bool = False  # a version with a worker that is down is loaded anew, even if nothing has changed


_DEFAULT_OPTIONS = LoadOptions()


class LoadGate(Protocol):
    """What every version's load passes through where memory is limited."""

    async def build_within_limit(
        self, record: ModelRecord, snapshot: ModelSnapshot, version: int, build: Callable[[], Awaitable[LoadedModel]]
    ) -> LoadedModel:
        """Calls `build` once there is room, and returns its model. Raises ServingError."""

    def has_refused(self, record: ModelRecord) -> bool:
        """Returns whether a version of the model's present load has got no room."""

    def on_progress(self) -> None:
        """Hears that a job has ended or a model has stopped."""


class Loader:
    """Runs the loads and unloads that ModelControl asks for, and is what changes the versions that serve.

    Each is a job, and a model's jobs run in order. A load reads the files into a snapshot, has `reconcile` compare that
    with what serves, builds the new versions beside the old, switches in one step of the loop, and hands the old ones
    to the Drainer. So a reload refuses no request, and one that fails leaves the old versions serving.
    An ensemble loads after its steps, and is rebuilt when one changes. A worker group's members load together.
    """

    def __init__(
        self,
        options: EngineOptions,
        registry: ModelRegistry,
        builder: ModelBuilder,
        on_serving: Callable[[LoadedModel], None],
        on_settled: Callable[[], None],
    ) -> None:
        """`on_settled` is called when a job has ended or a model has stopped, and unused downloads may go."""
        self._options = options
        self._timeout = options.load_timeout_seconds
        self._registry = registry
        self._builder = builder
        self._on_serving = on_serving
        self._on_settled = on_settled
        self.gate: LoadGate | None = None
        self.snapshots = SnapshotTracker(options, builder.environments)
        self.jobs = LoadJobs(options.parallel_loads, self._on_progress)
        self._groups = GroupLoads(registry, builder, self._read_snapshot)
        self._drainer = Drainer(registry, options, self._on_progress)
        self._have_interrupted: weakref.WeakSet[ModelRecord] = weakref.WeakSet()  # a load, and none has finished since

    def load(self, record: ModelRecord, request: LoadOptions = _DEFAULT_OPTIONS) -> Job:
        """Starts a load, which does nothing if nothing has changed."""
        interrupter = functools.partial(self._why_outdated, record, request.override)
        return self.jobs.start(record, functools.partial(self._load, record, request), interrupter, is_load=True)

    def unload(self, record: ModelRecord) -> Job:
        """Starts an unload. Its job ends once new requests are refused; those under way finish later."""

        async def stop_serving() -> None:
            wanted = record.snapshot.draft.versions if record.snapshot else ()
            unloaded = record.versions or record.failures or record.notes or wanted
            record.snapshot, record.is_explicit = None, False
            record.loads.clear()
            record.evicted = {}
            self._switch_versions(record, {}, notes=dict.fromkeys(unloaded, UNLOADED))

        async def interrupt() -> str:
            return "it was unloaded meanwhile"

        return self.jobs.start(record, stop_serving, interrupt)

    def evict(self, record: ModelRecord) -> None:
        """Unloads a model that has no job, in this step of the loop, and keeps its statistics for its next load."""
        versions = record.versions.items()
        record.evicted = {
            number: (each.snapshot.draft.config.model_metrics, each.statistics) for number, each in versions
        }
        record.snapshot, record.is_explicit = None, False
        self._switch_versions(record, {}, notes={})

    async def dependencies_among(self, record: ModelRecord, candidates: list[ModelRecord]) -> list[ModelRecord]:
        """Returns the `candidates` whose files a load of `record` would now use: its steps, or its group's members."""
        snapshot = await self.read_without_agents(record)
        if snapshot and (group := snapshot.draft.config.worker_group) and not snapshot.draft.is_ensemble:
            others = {each: await self.read_without_agents(each) for each in candidates}
            return [each for each, other in others.items() if other and other.draft.config.worker_group == group]
        return [step for step in self.steps_of(record, snapshot) if step in candidates]

    async def read_without_agents(self, record: ModelRecord) -> ModelSnapshot | None:
        """Returns a fresh snapshot, or the last one if reading fails or would have to run repository agents."""
        try:
            return await self._read_snapshot(record, None, group=_NO_GROUP)
        except ServingError:
            return record.snapshot

    def steps_of(self, record: ModelRecord, snapshot: ModelSnapshot | None, only: str = "") -> list[ModelRecord]:
        """Returns the records of the models that the snapshot's ensemble names as steps; [] for any other model."""
        names = dict.fromkeys(snapshot.draft.config.step_models) if snapshot else {}
        if only:
            names = {only: None} if only in names else {}
        # The ensemble's own load reports a name that is unknown or ambiguous.
        return [step for name in names if (step := self._registry.find_unambiguous(name, record.namespace))]

    def ensembles_using(self, step: ModelRecord) -> list[ModelRecord]:
        ensembles = (record for record in self._registry if record.snapshot and record.snapshot.draft.is_ensemble)
        return [record for record in ensembles if step in self.steps_of(record, record.snapshot, only=step.name)]

    async def close(self) -> None:
        await self.jobs.close()
        await self._groups.close()
        self._drainer.close()

    def _on_progress(self) -> None:
        """Frees what unused snapshots hold, and tells the engine if no job is left."""
        self.snapshots.release_unused()
        if self.gate:
            self.gate.on_progress()
        # Loads on demand may never all end. Only a group's plan reads the files of models that have no job.
        if not self.jobs.latest or (self.gate and not self._groups.is_planning):
            self._on_settled()

    async def _why_outdated(self, record: ModelRecord, override: LoadOverride | None) -> str:
        """Returns why the load that is running should give way to a later one, or "" if that would be no different."""
        if not (attempt := record.attempt):
            return ""
        # A model may write to its own folder as it loads, and the poller must not interrupt it for that for ever.
        only_code = record in self._have_interrupted and self._options.control_mode == "poll"
        if await asyncio.to_thread(attempt.snapshot.is_outdated, record.directories, override, only_code):
            self._have_interrupted.add(record)
            return "a later load has other files"
        return ""

    async def _load(self, record: ModelRecord, request: LoadOptions) -> None:
        """Reads the model's files, and loads it as an ensemble, with its worker group, or by itself."""
        try:
            snapshot = await self._read_snapshot(record, request.override)
        except ServingError as error:
            await self._run_pending_member_loads(record)
            raise self._record_failures(record, {None: self._log_failure(record, None, error)}, error.code) from None
        if not record.versions:
            record.snapshot = snapshot
        with self._recording_attempt(record, snapshot):
            if snapshot.draft.is_ensemble:
                for step in self.steps_of(record, snapshot):
                    is_wanted = request.reloads_steps or not (step.versions or step.failures)
                    # In poll mode, it is for the poller to say when a step's files are whole.
                    if is_wanted and not step.is_loading and self._options.control_mode != "poll":
                        self.load(step, replace(request, override=step.override))
                await self._load_ensemble(record, snapshot)
            elif snapshot.draft.config.worker_group:
                await self._load_with_group(record, snapshot, request.repairs)
            else:
                plan = self._plan(record, snapshot, Hosting.OWN_WORKERS, request.repairs)
                await self._apply_plan(record, snapshot, plan)

    @contextlib.contextmanager
    def _recording_attempt(
        self, record: ModelRecord, snapshot: ModelSnapshot, versions: Collection[int] = ()
    ) -> Iterator[None]:
        outer, record.attempt = record.attempt, LoadAttempt(snapshot, versions)
        try:
            yield
        finally:
            record.attempt = outer

    async def _read_snapshot(
        self, record: ModelRecord, override: LoadOverride | None, group: str = ""
    ) -> ModelSnapshot:
        name = record.name
        directories = [ModelDirectory(name, override.folder)] if override and override.folder else record.directories
        if not directories:
            raise ServingError(Code.NOT_FOUND, f"no repository has a model {quote(name)}{self._registry.suggest(name)}")
        if len(directories) > 1:
            paths = listing(str(directory.path) for directory in directories)
            fix = "rename all but one, or set --model-namespacing=true"
            raise invalid(f"the name appears in more than one repository ({paths}); {fix}")
        return await self.snapshots.read(record, directories[0], override, group)

    def _plan(self, record: ModelRecord, snapshot: ModelSnapshot, hosting: Hosting, repairs: bool = False) -> LoadPlan:
        """Compares each serving version with `snapshot`, and returns which to build, update, keep and retire."""

        def is_broken(model: LoadedModel) -> bool:
            if model.steps:
                return self._has_stale_steps(model)
            return repairs and not all(assignment.instances for assignment in model.assignments)

        serving = {
            version: ServingVersion(snapshot.change_since(model.snapshot, version), is_broken(model))
            for version, model in record.versions.items()
        }
        return reconcile(snapshot.draft.versions, serving, hosting)

    async def _load_ensemble(self, record: ModelRecord, snapshot: ModelSnapshot) -> None:
        """Waits for the loads of the ensemble's steps, and then builds it on them."""
        for step in self.steps_of(record, snapshot):
            try:
                await self.jobs.wait_for_job(step, record)
            except ServingError as error:
                if step.versions:
                    continue  # its reload waits for this one, so what serves now will have to do
                problem = invalid(f"its step {quote(step.name)} is part of a cycle: {error.message}")
                raise self._record_failures(record, {None: self._log_failure(record, None, problem)}) from None
        await self._apply_plan(record, snapshot, self._plan(record, snapshot, Hosting.ENSEMBLE))

    def _has_stale_steps(self, ensemble: LoadedModel) -> bool:
        """Returns whether any step of the ensemble has been replaced or unloaded since it was built."""
        steps = ensemble.definition.config.steps
        try:
            now = [self._registry.find(s.model_name, str(s.model_version), ensemble.namespace) for s in steps]
        except ServingError:
            return True
        return now != list(ensemble.steps.values())

    async def _update_ensemble(self, record: ModelRecord) -> None:
        """Rebuilds an ensemble on its changed steps if they fit, or else keeps the old. Unloads it if one is gone."""
        if record.snapshot and record.snapshot.draft.is_ensemble:
            gone = next((step for step in self.steps_of(record, record.snapshot) if not step.versions), None)
            if gone and record.versions:
                why = f"its step {quote(gone.name)} was unloaded"
                self._switch_versions(record, {}, notes=dict.fromkeys(record.versions, why))
            elif not gone:
                had_failed = bool(record.failures)
                with contextlib.suppress(ServingError):
                    await self._load_ensemble(record, record.snapshot)
                if record.failures and not had_failed:  # nobody has asked for this load, so the server stays ready
                    record.notes, record.failures = record.failures, {}
            elif self.gate and record.failures and not gone.was_unloaded:
                raise _load_error(record, record.failures)  # or waiting requests would take this job for a success

    async def _load_with_group(self, record: ModelRecord, snapshot: ModelSnapshot, repairs: bool) -> None:
        """Loads the model's whole worker group into new workers, until the model serves as `snapshot` has it."""
        while not self._plan(record, snapshot, Hosting.GROUP, repairs).changes_nothing:
            repairs = False  # once: the new workers may crash too
            try:
                load, others = await within_load_timeout(self._groups.plan(record, snapshot), self._timeout)
            except ServingError as error:
                raise self._record_failures(record, {None: self._log_failure(record, None, error)}) from None
            for other in others:
                self.jobs.start(other, functools.partial(self._follow_group_load, other))
            try:
                await self._run_member_load(record, load)
            except ServingError:
                if load.snapshot.is_same_as(snapshot):
                    raise

    async def _run_pending_member_loads(self, record: ModelRecord) -> None:
        while load := self._groups.take_pending(record):
            with contextlib.suppress(ServingError):
                await self._run_member_load(record, load)

    async def _follow_group_load(self, record: ModelRecord) -> None:
        """Runs the model's part of a load that another member began. Raises its failures, even from an earlier job."""
        await self._run_pending_member_loads(record)
        if record.failures:
            raise _load_error(record, record.failures)

    async def _run_member_load(self, record: ModelRecord, load: GroupMemberLoad) -> None:
        """Loads one member into its group's new workers, or gives up its assignments there if it does not serve."""
        is_leader, loaded = load.leader is record, False
        try:
            # A member that serves stays in the old workers if the leader cannot load.
            stays = not is_leader and record.versions and load.leader.versions
            if not stays or await self.jobs.wait_for_future(load.leader, load.leader_loaded, record):
                record.snapshot = record.snapshot if record.versions else load.snapshot
                serving = dict.fromkeys(record.versions, ServingVersion(Change.RELOAD))
                plan = reconcile(load.assignments, serving, Hosting.GROUP)
                await self._apply_plan(record, load.snapshot, plan, load.assignments)
                loaded = True
        finally:
            if is_leader:
                load.leader_loaded.set_result(loaded)
            if not (loaded or any(model.snapshot is load.snapshot for model in record.versions.values())):
                await load.abort()

    async def _apply_plan(
        self,
        record: ModelRecord,
        snapshot: ModelSnapshot,
        plan: LoadPlan,
        assignments: AssignmentsByVersion | None = None,
    ) -> None:
        """Builds and updates the plan's versions, and switches to them. Raises ServingError if any has failed."""
        built: dict[int, LoadedModel] = {}
        failures: Failures = {}
        attempts = 1 if assignments else 1 + self._options.load_retries  # a group's worker opens only once

        async def build_in_time(version: int) -> LoadedModel:
            logger.info("loading model '%s' version %d", record.name, version)
            shared = assignments[version] if assignments else None
            return await within_load_timeout(self._builder.build(record, snapshot, version, shared), self._timeout)

        async def build(version: int) -> None:
            run, gate = functools.partial(build_in_time, version), self.gate
            # An ensemble mostly waits, and would keep a slot from the models that do the work.
            async with contextlib.AsyncExitStack() if snapshot.draft.is_ensemble else self.jobs.load_slot(record):
                for _ in range(attempts):
                    try:
                        built[version] = await (
                            gate.build_within_limit(record, snapshot, version, run) if gate else run()
                        )
                    except Exception as error:
                        failures[version] = self._log_failure(record, version, error)
                    else:
                        failures.pop(version, None)
                        return

        try:
            with self._recording_attempt(record, snapshot, plan.build | plan.update_instances):
                # With return_exceptions, a cancelled gather waits until each load has ended its workers.
                await asyncio.gather(*map(build, sorted(plan.build)), return_exceptions=True)
                kept = {version: record.versions[version] for version in plan.keep | plan.update_instances}
                self._check_rollout(record, snapshot, kept | built)
                for version in sorted(plan.update_instances):
                    if not failures and isinstance(model := record.versions[version], HostedModel):
                        try:
                            await within_load_timeout(self._builder.update_instances(model, snapshot), self._timeout)
                            self._on_serving(model)  # its earlier measurements no longer hold
                        except ServingError as error:
                            failures[version] = self._log_failure(record, version, error)
            self._have_interrupted.discard(record)
            fails_whole = failures and self._fails_whole(record, snapshot, kept | built)
            if fails_whole or not plan.takes_effect(bool(failures)):
                raise self._record_failures(record, failures)
        except BaseException as error:
            reason = ServingError(Code.UNAVAILABLE, f"model '{record.name}' failed to load")
            timeout = FINALIZE_UNUSED_SECONDS if isinstance(error, ServingError) else 0
            await asyncio.gather(*(model.unload(reason, timeout) for model in built.values()))
            raise
        for warning in dict.fromkeys(warning for model in built.values() for warning in model.definition.warnings):
            logger.warning("%s", warning)
        record.snapshot = snapshot
        record.loads[LoadOutcome.SUCCEEDED] += len(built) + len(plan.update_instances)
        for model in built.values():
            model.move_to(ModelState.READY)
        self._switch_versions(record, kept | built, dict.fromkeys(plan.retire, UNLOADED), failures)
        if failures:
            raise _load_error(record, failures)

    def _fails_whole(self, record: ModelRecord, snapshot: ModelSnapshot, loaded: Collection[int]) -> bool:
        """Returns whether a load on demand that lacks some versions must give up the `loaded` ones too.

        A lack of room must not decide which version is the newest. And no request would load the model again while a
        version that takes no requests, such as a shadow, is loaded.
        """
        if not self.gate:
            return False
        rollout = snapshot.rollout
        return self.gate.has_refused(record) or bool(rollout and not rollout.shares_among(loaded))

    def _check_rollout(self, record: ModelRecord, snapshot: ModelSnapshot, versions: dict[int, LoadedModel]) -> None:
        """Fails the load if the snapshot's rollout would share requests among versions that differ."""
        try:
            if rollout := snapshot.rollout:
                require_same_interface(rollout, versions)
        except ServingError as error:
            raise self._record_failures(record, {None: self._log_failure(record, None, error)}) from None

    def _switch_versions(
        self, record: ModelRecord, versions: dict[int, LoadedModel], notes: Failures, failures: Failures | None = None
    ) -> None:
        """Sends new requests to `versions`, drains the models that they replace, and has ensembles above follow."""
        old, record.versions = record.versions, versions
        record.failures, record.notes = failures or {}, notes
        rollout = record.snapshot.rollout if record.snapshot and versions else None
        if versions == old and rollout == (record.rollout and record.rollout.config):
            return
        if record.rollout:
            record.rollout.close()
        record.rollout = Rollout(rollout, versions) if rollout else None
        for model in versions.values():
            self._on_serving(model)
        self._registry.notify_changed(record.name)
        self._drainer.retire(record, (model for version, model in old.items() if versions.get(version) is not model))
        for ensemble in self.ensembles_using(record):
            if not self.jobs.is_waiting_for(ensemble, record):
                self.jobs.start(ensemble, functools.partial(self._update_ensemble, ensemble))

    def _record_failures(self, record: ModelRecord, failures: Failures, code: Code = Code.INVALID_ARG) -> ServingError:
        """Notes why a load failed, and returns the error to raise. A model that goes on serving stays ready."""
        if record.versions:
            record.notes = failures
            logger.warning("model '%s' goes on serving as it was", record.name)
        else:
            record.failures, record.notes = failures, {}
        return _load_error(record, failures, code)

    def _log_failure(self, record: ModelRecord, version: int | None, error: Exception) -> str:
        """Counts and logs a failed load, and returns the reason as text."""
        record.loads[LoadOutcome.TIMED_OUT if isinstance(error, LoadTimeout) else LoadOutcome.FAILED] += 1
        expected = isinstance(error, ServingError)
        reason = str(error) if expected else repr(error)
        which = "" if version is None else f" version {version}"
        logger.error("model %s%s failed to load:\n%s", quote(record.name), which, reason, exc_info=not expected)
        return reason


def _load_error(record: ModelRecord, failures: Failures, code: Code = Code.INVALID_ARG) -> ServingError:
    reasons = "\n".join(why if version is None else f"version {version}: {why}" for version, why in failures.items())
    return ServingError(code, f"failed to load {quote(record.name)}: {reasons}")
