"""The models of the repositories: loading them, finding them, and why those that failed did."""

import asyncio
import collections
from collections.abc import Iterator
from dataclasses import dataclass, field

from despina.core.cpus import usable_cpus
from despina.core.errors import Code, ServingError, invalid, listing, quote, suggestion
from despina.core.log import logger
from despina.engine.model import Model
from despina.engine.options import EngineOptions
from despina.repository.layout import ModelDirectory, find_models
from despina.repository.model import ModelDraft, read_model
from despina.workers.supervisor import WorkerContext


@dataclass
class Entry:
    """What is known of one name. With nothing in it, the model was not asked to load."""

    versions: dict[int, Model] = field(default_factory=dict)
    failures: dict[int | None, str] = field(default_factory=dict)  # None: before its versions were known


class Catalog:
    def __init__(self, options: EngineOptions, context: WorkerContext) -> None:
        self._options = options
        self._context = context
        self._cpus = usable_cpus()
        self._load_slots = asyncio.Semaphore(options.parallel_loads)
        self.entries: dict[str, Entry] = {}

    async def load_all(self) -> None:
        """Raises ServingError if a repository is unusable. A model's own failure goes into its entry."""
        directories = collections.defaultdict(list)
        for directory in await asyncio.to_thread(find_models, self._options.repositories):
            directories[directory.name].append(directory)
        wanted = directories.keys() if self._options.startup_models is None else self._options.startup_models
        self.entries = {name: Entry() for name in sorted({*directories, *wanted})}
        loads = [self._load(name, directories.get(name, [])) for name in sorted(wanted)]
        # With return_exceptions, a cancelled gather waits until each load has ended its workers.
        for outcome in await asyncio.gather(*loads, return_exceptions=True):
            if outcome:
                raise outcome

    def models(self) -> Iterator[Model]:
        for entry in self.entries.values():
            yield from (entry.versions[version] for version in sorted(entry.versions))

    def find(self, name: str, version: str) -> Model:
        """The model that is serving under that name. An empty version means the highest."""
        number = _version_number(version)
        entry = self.entries.get(name)
        unknown = f"Request for unknown model: {quote(name)}"
        if entry is None:
            raise ServingError(Code.NOT_FOUND, f"{unknown} is not found{suggestion(name, self.entries)}")
        if model := entry.versions.get(max(entry.versions, default=0) if number is None else number):
            return model
        if number is not None and number in entry.failures:
            raise ServingError(
                Code.UNAVAILABLE, f"{unknown} version {number} is not at ready state: {entry.failures[number]}"
            )
        if entry.versions:
            served = ", ".join(map(str, sorted(entry.versions)))
            raise ServingError(Code.NOT_FOUND, f"{unknown} version {number} is not found; it serves {served}")
        reason = next(iter(entry.failures.values()), "it is not loaded; name it with --load-model")
        raise ServingError(Code.NOT_FOUND, f"{unknown} has no available versions: {reason}")

    async def _load(self, name: str, directories: list[ModelDirectory]) -> None:
        try:
            if not directories:
                known = [other for other in self.entries if other != name]
                raise invalid(f"no repository has a model {quote(name)}{suggestion(name, known)}")
            if len(directories) > 1:
                places = listing(str(directory.path) for directory in directories)
                raise invalid(f"the name appears in more than one repository ({places}); rename all but one")
            draft = await asyncio.to_thread(read_model, directories[0], self._options.config)
        except Exception as error:
            self._record_failure(name, None, error)
        else:
            warned: set[str] = set()
            await asyncio.gather(
                *(self._load_version(draft, v, warned) for v in draft.versions), return_exceptions=True
            )

    async def _load_version(self, draft: ModelDraft, version: int, warned: set[str]) -> None:
        entry = self.entries[draft.name]
        async with self._load_slots:
            for _ in range(1 + self._options.load_retries):
                logger.info("loading model '%s' version %d", draft.name, version)
                try:
                    model = await Model.load(draft, version, self._options.config, self._context, self._cpus)
                except Exception as error:
                    self._record_failure(draft.name, version, error)
                    continue
                entry.failures.pop(version, None)
                entry.versions[version] = model
                for warning in model.definition.warnings:
                    if warning not in warned:
                        warned.add(warning)
                        logger.warning("%s", warning)
                return

    def _record_failure(self, name: str, version: int | None, error: Exception) -> None:
        expected = isinstance(error, ServingError)
        reason = self.entries[name].failures[version] = str(error) if expected else repr(error)
        which = "" if version is None else f" version {version}"
        logger.error("model %s%s failed to load:\n%s", quote(name), which, reason, exc_info=not expected)


def _version_number(version: str) -> int | None:
    if version in ("", "-1"):
        return None
    if not (version.isascii() and version.isdigit() and len(version) < 19):
        raise invalid(f"invalid model version {quote(version)}: expected a whole number, or nothing for the newest")
    return int(version)
