"""Model archives, as SageMaker sends them: each loads and unloads as one, in a namespace that no other can see into."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

from despina.core.errors import Code, ServingError, quote
from despina.core.log import logger
from despina.core.system.shortage import reports_shortage
from despina.engine.background import poll_until
from despina.engine.lifecycle.loader import Loader
from despina.engine.lifecycle.registry import ModelRecord, ModelRegistry
from despina.repository.archives import NAMESPACE_PREFIX, ArchiveModels
from despina.repository.layout import ModelDirectory

_UNLOAD_SECONDS = 350  # SageMaker itself gives up after 360


@dataclass(eq=False)
class Archive:
    """One unpacked archive: an entry model, which clients call, and the private models that it uses."""

    key: str
    folder: Path
    url: str  # what the platform is told of its place
    model: str = ""  # the name under which its entry model serves
    directories: list[ModelDirectory] = field(default_factory=list)
    is_serving: bool = False  # false while it loads or unloads


class Archives:
    """The archives that are loaded, by the key that the platform gave each."""

    def __init__(self, registry: ModelRegistry, loader: Loader, scan: Callable[[], Awaitable[object]]) -> None:
        self._registry = registry
        self._loader = loader
        self._scan = scan
        self._archives: dict[str, Archive] = {}

    def directories(self) -> list[ModelDirectory]:
        return [directory for archive in self._archives.values() for directory in archive.directories]

    def loaded(self) -> list[Archive]:
        return [archive for archive in self._archives.values() if archive.is_serving]

    def find(self, key: str) -> Archive:
        archive = self._archives.get(key)
        if not (archive and archive.is_serving):
            raise ServingError(Code.NOT_FOUND, f"no model {quote(key)} is loaded")
        return archive

    async def load(self, archive: Archive, label: str, preferred: str) -> None:
        """Loads an archive's entry model, `preferred` if there, with its parts. It serves as `label` if that's free."""
        key, folder = archive.key, archive.folder
        await self._wait_until_settled(key)
        if key in self._archives:
            raise ServingError(Code.ALREADY_EXISTS, f"the model {quote(key)} is already loaded")
        self._archives[key] = archive
        try:
            models = await asyncio.to_thread(ArchiveModels, folder)
            entry_name = models.choose_entry(preferred, may_guess=True)
            self._assign_names(archive, models.folders, entry_name, label)
            await self._scan()
            await self._load_models(archive, models, entry_name, loads_all=entry_name == preferred)
        except Exception:
            await self._unload_and_forget(archive)
            raise
        archive.is_serving = True
        logger.info("%s is served as model %s", folder, quote(archive.model))

    async def unload(self, key: str) -> None:
        """Unloads an archive, and returns when its workers have ended, so that the caller can count on their memory."""
        await self._wait_until_settled(key)
        await self._unload_and_forget(self.find(key))

    async def _load_models(self, archive: Archive, models: ArchiveModels, entry_name: str, loads_all: bool) -> None:
        """Loads the entry model and those that it may call. Raises ServingError if one that it needs has failed."""
        records = dict(zip(models.folders, self._records_of(archive), strict=True))
        required, callees = models.required_by(entry_name), models.with_callees(entry_name)
        names = list(records) if loads_all else callees
        outcomes = await asyncio.gather(*(self._loader.load(records[name]) for name in names))
        failed = {name: error for name, error in zip(names, outcomes, strict=True) if error}
        # A callee that only lacks room would load once the platform has made some.
        short = [name for name in callees if name in failed and reports_shortage(failed[name].message)]
        if errors := [error for name, error in failed.items() if name in required or name in short]:
            raise ServingError(errors[0].code, "\n".join(error.message for error in errors))
        for name in failed:
            logger.warning("%s is served without its model %s, which failed to load", archive.folder, quote(name))
            await self._loader.unload(records[name])  # or the server would not be ready

    async def _wait_until_settled(self, key: str) -> None:
        """Waits until the archive is neither loading nor unloading.

        The platform takes "already loaded" to mean that it serves, and "not loaded" that its memory is free.
        """
        await poll_until(lambda: key not in self._archives or self._archives[key].is_serving)

    def _assign_names(self, archive: Archive, models: dict[str, Path], entry_name: str, label: str) -> None:
        """Gives the entry model a free name, and puts all the archive's models in a namespace of their own."""
        taken = {*models, *(other.model for other in self._archives.values()), ""}
        free = (name for name in (label, archive.key) if name not in taken and not self._registry.records_named(name))
        archive.model = next(free, f"{archive.key}/{entry_name}")
        namespace = NAMESPACE_PREFIX + archive.key
        archive.directories = [
            ModelDirectory(archive.model, path, namespace, renamed=True, archive_role="entry")
            if name == entry_name
            else ModelDirectory(name, path, namespace, archive_role="part")
            for name, path in models.items()
        ]

    def _records_of(self, archive: Archive) -> list[ModelRecord]:
        return [self._registry.get_or_add(directory.name, directory.namespace) for directory in archive.directories]

    async def _unload_and_forget(self, archive: Archive) -> None:
        archive.is_serving = False
        records = self._records_of(archive)
        # The entry model goes first: the requests that it still has need its parts.
        first = [record for record in records if record.name == archive.model]
        for group, seconds in (first, _UNLOAD_SECONDS - 10), (records, 10):
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._unload_and_drain(group), seconds)
        del self._archives[archive.key]
        await self._scan()

    async def _unload_and_drain(self, records: list[ModelRecord]) -> None:
        await asyncio.shield(asyncio.gather(*map(self._loader.unload, records)))
        await poll_until(lambda: not any(record.retiring or record.is_loading for record in records))
