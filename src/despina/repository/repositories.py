"""The set of repositories that a server loads models from."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from despina.core.errors import Code, ServingError, invalid, listing
from despina.repository.layout import ModelDirectory, absolute_root, find_models
from despina.repository.stores.location import StoreLocation
from despina.repository.stores.mirror import Mirror

RepositoryLocation = Path | StoreLocation

_LEAST_SETTLE_SECONDS = 5


class Repositories:
    """The server's repositories, in folders and in object stores.

    With `follows`, a change in a store is downloaded once it has stayed the same for a poll's interval. Otherwise a
    model is downloaded when it is read for a load.
    """

    def __init__(self, follows: bool, poll_seconds: float = 0) -> None:
        self._follows = follows
        self._settle_seconds = max(poll_seconds, _LEAST_SETTLE_SECONDS)
        # Each repository, with other model names for some of its folders. An empty name hides the model.
        self._names: dict[RepositoryLocation, Mapping[str, str]] = {}
        self._mirrors: dict[StoreLocation, Mirror] = {}  # also of those removed, whose models may still serve

    def add_unchecked(self, repositories: Iterable[RepositoryLocation]) -> None:
        """Registers repositories without reading them, so that any fault shows at the first scan."""
        for repository in map(_absolute_if_local, repositories):
            self._names[repository] = {}
            self._mirror_for(repository)

    def add(self, repository: RepositoryLocation, names: Mapping[str, str]) -> None:
        """Reads and registers a repository; `names` gives folders other model names. Blocks; raises ServingError."""
        repository = _absolute_if_local(repository)
        if mirror := self._mirror_for(repository):
            mirror.refresh()
        folders = [model.name for model in self._models_in(repository)]
        if unknown := [folder for folder in names if folder not in folders]:
            raise invalid(f"{repository} has no folder {listing(unknown)} to give a name to; it has {listing(folders)}")
        if self._names.setdefault(repository, given := dict(names)) is not given:
            raise ServingError(Code.ALREADY_EXISTS, f"the model repository {repository} has already been registered")

    def remove(self, repository: RepositoryLocation) -> None:
        if self._names.pop(_absolute_if_local(repository), None) is None:
            raise invalid(f"{repository} is not a registered repository; those are {listing(map(str, self._names))}")

    def scan(self) -> tuple[list[ModelDirectory], ServingError | None]:
        """Returns all models, and the error of any store that did not answer, whose last listing is then used.

        Blocks. Raises ServingError if a folder cannot be read.
        """
        found, outage = [], None
        for repository, names in self._names.copy().items():
            try:
                if isinstance(repository, StoreLocation):
                    self._mirrors[repository].refresh()
            except ServingError as error:
                outage = outage or error.detached()
            for model in self._models_in(repository):
                if name := names.get(model.name, model.name):
                    found.append(model if name == model.name else replace(model, name=name, renamed=True))
        return sorted(found, key=lambda model: model.name), outage

    def seconds_to_settle(self) -> float:
        """Returns how long it takes until a scan may take up the changes that the last one saw in the stores."""
        return max((mirror.seconds_to_settle() for mirror in list(self._mirrors.values())), default=0)

    @property
    def has_stores(self) -> bool:
        return bool(self._mirrors)

    def keep_only(self, folders: Collection[Path]) -> None:
        """Deletes the downloads of all models but those in `folders`."""
        for mirror in list(self._mirrors.values()):
            mirror.keep_only({folder.name for folder in folders})

    def stop_transfers(self) -> None:
        for mirror in self._mirrors.values():
            mirror.stop()

    def close(self) -> None:
        for mirror in self._mirrors.values():
            mirror.close()

    def _mirror_for(self, repository: RepositoryLocation) -> Mirror | None:
        if isinstance(repository, Path):
            return None
        if repository not in self._mirrors:
            self._mirrors[repository] = Mirror(repository, self._follows, self._settle_seconds)
        return self._mirrors[repository]

    def _models_in(self, repository: RepositoryLocation) -> list[ModelDirectory]:
        return find_models([repository]) if isinstance(repository, Path) else self._mirrors[repository].models()


def _absolute_if_local(repository: RepositoryLocation) -> RepositoryLocation:
    return absolute_root(repository) if isinstance(repository, Path) else repository
