"""The registry of all known models: which versions serve, and why the others do not."""

import bisect
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from despina.core.errors import Code, ServingError, invalid, listing, quote, suggestion
from despina.engine.lifecycle.snapshot import ModelSnapshot
from despina.engine.models.model import LoadedModel
from despina.engine.models.states import LoadOutcome
from despina.engine.rollout.split import Rollout
from despina.engine.stats.statistics import Statistics
from despina.repository.layout import ModelDirectory
from despina.repository.overrides import LoadOverride

UNLOADED = "unloaded"
NO_VERSION = ("", "-1")  # as a request says that it names none
_WAITS_FOR_SLOT = "its load waits for others, since only --model-load-thread-count run at once"
_MOST_COMPARED_NAMES = 100  # for a suggestion; with more, only those near it in the alphabet are compared
_NEAR_NAMES = 4  # on each side

Failures = dict[int | None, str]  # reasons by version; None is for a fault found before the versions were known


@dataclass(eq=False)
class LoadAttempt:
    """A load in progress that has read the model's files."""

    snapshot: ModelSnapshot
    versions: Collection[int]  # those that it builds
    began: float = field(default_factory=time.monotonic)


@dataclass(eq=False)
class ModelRecord:
    """All that is known of one model name in one namespace, loaded or not: its folders, versions and failures."""

    name: str
    namespace: str = ""
    directories: list[ModelDirectory] = field(default_factory=list)  # more than one is a fault
    versions: dict[int, LoadedModel] = field(default_factory=dict)
    rollout: Rollout | None = None  # over `versions`
    retiring: list[LoadedModel] = field(default_factory=list)  # replaced or unloaded, and not yet stopped
    failures: Failures = field(default_factory=dict)  # why versions do not serve
    notes: Failures = field(default_factory=dict)  # the same, but the server stays ready
    snapshot: ModelSnapshot | None = None  # of its latest load, until it is unloaded
    is_loading: bool = False
    waiting_for_slots: int = 0  # how many of its versions wait for other models' loads to end
    attempt: LoadAttempt | None = None
    loads: Counter[LoadOutcome] = field(default_factory=Counter)  # since it was last unloaded
    is_private: bool = False  # a part of an archive, which only the models of its namespace can see
    is_explicit: bool = False  # asked for by name, rather than as a part of another
    # The statistics of the versions that were evicted, each with its config's `model_metrics`, for the next load.
    evicted: dict[int, tuple[object, Statistics]] = field(default_factory=dict)

    @property
    def is_archived(self) -> bool:
        return bool(self.directories and self.directories[0].archive_role)

    @property
    def default_model(self) -> LoadedModel | None:
        """The version that stands for the model: the highest, or the one with the largest share of a rollout."""
        return self.rollout.main if self.rollout else self.versions.get(max(self.versions, default=0))

    @property
    def was_unloaded(self) -> bool:
        return not self.versions and UNLOADED in self.notes.values()

    @property
    def override(self) -> LoadOverride | None:
        return self.snapshot.override if self.snapshot else None

    @property
    def models(self) -> list[LoadedModel]:
        """Its loaded copies: those that serve, and then those that are retiring."""
        return [*self.versions.values(), *self.retiring]

    def folders_in_use(self) -> set[Path]:
        """Returns the folders that its versions run from, or that a load may be reading."""
        folders = {model.snapshot.folder for model in self.models}
        is_read = self.is_loading or self.snapshot
        return folders | {directory.path for directory in self.directories if is_read}

    def index_rows(self) -> list[dict[str, str]]:
        """Returns the model's rows in the repository index: the state of each version, and any reason."""
        states: dict[int | None, dict[str, str]] = {
            version: {"state": "UNAVAILABLE", "reason": why} for version, why in (self.notes | self.failures).items()
        }
        states |= {model.version: {"state": "UNLOADING"} for model in self.retiring}
        if self.is_loading and not self.versions:
            wanted = self.snapshot.draft.versions if self.snapshot else [None]
            states = {version: {"state": "LOADING"} for version in wanted}
        building = self.attempt.versions if self.attempt else ()
        waits = {"reason": _WAITS_FOR_SLOT} if self.waiting_for_slots else {}
        states |= {version: {"state": "LOADING", **waits} for version in building}
        for number, model in self.versions.items():
            states[number] = {"state": "READY" if model.is_up else "UNAVAILABLE"}
            if why := self._index_reason(model, number in building):
                states[number]["reason"] = why
        return [
            {"name": self.name, **({} if version is None else {"version": str(version)}), **states[version]}
            for version in sorted(states, key=lambda version: version or 0)
        ] or [{"name": self.name}]

    def _index_reason(self, model: LoadedModel, is_reloading: bool) -> str:
        """Returns what the index says of a serving version: workers that are down, or a reload that runs or failed."""
        remarks = []
        down = [assignment for assignment in model.assignments if not assignment.instances]
        if not model.is_up:
            step = next((each for each in model.steps.values() if not each.is_up), None)
            remarks.append(f"its step '{step.name}' version {step.version} is down" if step else "no instance is up")
        elif down:
            remarks.append(f"{len(down)} of its {len(model.assignments)} workers are down")
        remarks += dict.fromkeys(assignment.failure.message for assignment in down if assignment.failure)
        if is_reloading and self.waiting_for_slots:
            remarks.append(_WAITS_FOR_SLOT)
        elif is_reloading and self.attempt:
            remarks.append(f"a reload has been running for {time.monotonic() - self.attempt.began:.0f} s")
        elif model.is_up and (why := self.notes.get(model.version) or self.notes.get(None)):
            remarks.append(f"it serves as it was, since a reload failed: {why}")
        return "; ".join(remarks)


class ModelRegistry:
    """The ModelRecords by name and namespace. Requests look models up here; only the lifecycle code changes it."""

    def __init__(self, namespacing: bool, on_change: Callable[[str], None], on_demand: bool = False) -> None:
        self._namespacing = namespacing
        self._records: dict[str, dict[str, ModelRecord]] = {}  # by name, then by namespace
        self._on_demand = on_demand
        self._sorted: list[ModelRecord] | None = None  # by name, until a record comes or goes
        self.notify_changed = on_change  # to be called with a name whenever `find` may give another answer for it

    def __iter__(self) -> Iterator[ModelRecord]:
        return iter(self._in_order())

    def _in_order(self) -> list[ModelRecord]:
        if self._sorted is None:
            self._sorted = [record for name in sorted(self._records) for record in self._records[name].values()]
        return self._sorted

    def serving_models(self) -> Iterator[LoadedModel]:
        return (record.versions[version] for record in self if record.versions for version in sorted(record.versions))

    def models_and_retiring(self) -> list[LoadedModel]:
        return [model for record in self if record.versions or record.retiring for model in record.models]

    def records_of_any_namespace(self, name: str) -> list[ModelRecord]:
        return list(self._records.get(name, {}).values())

    def records_named(self, name: str, namespace: str | None = None) -> list[ModelRecord]:
        """Returns the records of that name that can be seen from `namespace`. Clients have no namespace."""
        records = self._records.get(name, {}).values()
        return [record for record in records if not record.is_private or record.namespace == namespace]

    def suggest(self, name: str) -> str:
        """Returns the end of an error message that offers a similar model name, or ""."""
        records = self._in_order()
        if len(records) > _MOST_COMPARED_NAMES:  # comparing a thousand would hold up the loop for 30 ms
            at = bisect.bisect(records, name, key=lambda record: record.name)
            records = records[max(at - _NEAR_NAMES, 0) : at + _NEAR_NAMES]
        return suggestion(name, [record.name for record in records if record.name != name and not record.is_private])

    def get(self, name: str, namespace: str) -> ModelRecord | None:
        return self._records.get(name, {}).get(namespace)

    def get_or_add(self, name: str, namespace: str = "") -> ModelRecord:
        if not (record := self.get(name, namespace)):
            record = self._records.setdefault(name, {})[namespace] = ModelRecord(name, namespace)
            self._sorted = None
        return record

    def set_directories(self, directories: Sequence[ModelDirectory]) -> None:
        """Records the model folders that the repositories hold now, and forgets the models of which nothing is left."""
        for record in self:
            record.directories = []
        for directory in directories:
            namespace = directory.namespace if self._namespacing or directory.archive_role else ""
            record = self.get_or_add(directory.name, namespace)
            record.directories.append(directory)
            record.is_private = directory.archive_role == "part"
        for record in self:
            if not (record.directories or record.snapshot or record.failures or record.retiring or record.is_loading):
                del self._records[record.name][record.namespace]
                self._sorted = None
                if not self._records[record.name]:
                    del self._records[record.name]

    def find_record(self, name: str, namespace: str | None = None) -> ModelRecord | None:
        """Returns the record in `namespace`, or else the only loaded one. Raises ServingError if several are loaded."""
        if namespace is not None and (record := self.get(name, namespace)):
            return record
        visible = self.records_named(name)
        loaded = [record for record in visible if record.versions or record.is_loading or self.is_offered(record)]
        if len(loaded) > 1:
            places = listing(record.namespace for record in loaded)
            problem = f"There are {len(loaded)} identifiers of model {quote(name)}, in the repositories {places}"
            raise invalid(f"{problem}; only the models beside one can call it, so give this one a name of its own")
        return loaded[0] if loaded else next(iter(visible), None)

    def find_unambiguous(self, name: str, namespace: str | None = None) -> ModelRecord | None:
        """Does what `find_record` does, but returns None if several are loaded."""
        try:
            return self.find_record(name, namespace)
        except ServingError:
            return None

    def is_offered(self, record: ModelRecord) -> bool:
        """Returns whether a request loads this model whenever it is not loaded."""
        return self._on_demand and bool(record.directories) and not record.is_archived

    def find_loadable(self, name: str, version: str = "", namespace: str | None = None) -> ModelRecord | None:
        """Returns the record that such a request would load on demand. None if it serves, or the request is wrong."""
        try:
            _version_number(version)
        except ServingError:
            return None
        record = self.find_unambiguous(name, namespace)
        return record if record and not record.versions and self.is_offered(record) else None

    def find_newest(self, name: str, namespace: str | None = None) -> LoadedModel | None:
        """Returns the version that stands for the model, or None if none serves."""
        record = self.find_unambiguous(name, namespace)
        return record.default_model if record else None

    def find(self, name: str, version: str, namespace: str | None = None) -> LoadedModel:
        """Returns the serving model, by default its `default_model`, or raises a ServingError that says why not."""
        number = _version_number(version)
        record = self.find_record(name, namespace)
        unknown = f"Request for unknown model: {quote(name)}"
        if record is None:
            raise ServingError(Code.NOT_FOUND, f"{unknown} is not found{self.suggest(name)}")
        if model := record.default_model if number is None else record.versions.get(number):
            return model
        if record.is_loading and not record.versions and not record.retiring:
            raise ServingError(Code.UNAVAILABLE, f"{unknown} is not at ready state: it is still loading", retry_after=1)
        reasons = record.notes | record.failures
        if number is not None and number in reasons:
            raise ServingError(Code.UNAVAILABLE, f"{unknown} version {number} is not at ready state: {reasons[number]}")
        if record.versions and number is not None:
            served = ", ".join(map(str, sorted(record.versions)))
            raise ServingError(Code.NOT_FOUND, f"{unknown} version {number} is not found; it serves {served}")
        reason = next(iter(reasons.values()), "it is not loaded; name it with --load-model, or load it by the API")
        raise ServingError(Code.NOT_FOUND, f"{unknown} has no available versions: {reason}")

    def find_running(self, name: str, version: str, namespace: str | None) -> list[LoadedModel]:
        """Returns each copy of the model that is serving or draining, of any version if none is given.

        Those with a share of a rollout come first, since another version may have a sequence of the same id.
        """
        number, record = _version_number(version), self.find_record(name, namespace)
        models = [*record.versions.values(), *reversed(record.retiring)] if record else []
        if record and (rollout := record.rollout):
            models.sort(key=lambda model: (model.version not in rollout.weights, model is rollout.shadow_model))
        return [model for model in models if number in (None, model.version) and not model.is_stopping]


def _version_number(version: str) -> int | None:
    """Parses a request's version; None means the newest."""
    if version in NO_VERSION:
        return None
    if not (version.isascii() and version.isdigit() and len(version) < 19):
        raise invalid(f"invalid model version {quote(version)}: expected a whole number, or nothing for the newest")
    return int(version)
