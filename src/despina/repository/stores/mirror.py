"""A local copy of the models of a repository in an object store. A model's folder changes whole, or not at all."""

import contextlib
import functools
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from despina.core.errors import Code, ServingError, invalid, quote
from despina.core.log import logger
from despina.core.system.scratch import ScratchFolder, remove_leftovers
from despina.core.system.text import decode
from despina.repository.layout import CONFIG_FILE, ModelDirectory, is_ignored_name, is_version_name
from despina.repository.stores.location import StoreLocation
from despina.repository.stores.store import ObjectStore, StoredObject, credentials_from_file, open_store
from despina.repository.stores.transfers import GZIP_MAGIC, StoreTransfers
from despina.repository.stores.uploads import UploadTracker

_MOUNTS = {"s3": "TRITON_AWS_MOUNT_DIRECTORY", "gs": "TRITON_GCS_MOUNT_DIRECTORY", "as": "TRITON_AZURE_MOUNT_DIRECTORY"}

Files = dict[str, StoredObject]  # by path within a model's folder


class Mirror:
    """Downloads one store repository's models into a scratch folder, where they load like local ones.

    A model is downloaded when it is read for a load; with `follows`, when its listing has changed and settled. Methods
    that ask the store block, and raise ServingError.
    """

    def __init__(self, location: StoreLocation, follows: bool, settle_seconds: float) -> None:
        self._location = location
        self._prefix = location.prefix
        self._follows = follows
        self._transfers = StoreTransfers()
        self._uploads = UploadTracker(settle_seconds)
        self._awaited: dict[str, str] = {}  # what each unfinished upload lacks
        self._store: ObjectStore | None = None
        self._credentials: object = None  # those of the file that it was opened with
        self._names: list[str] | None = None  # of the models, at the last listing
        self._listings: dict[str, int] = {}  # a hash of each one's files then
        self._downloaded: dict[str, Files] = {}
        self._locks: dict[str, threading.Lock] = {}
        self._logged_errors: dict[str, str] = {}
        self._has_warned_of_slashes = False
        variable = _MOUNTS[location.scheme]
        try:
            remove_leftovers(parent := os.environ.get(variable) or None)
            self._temporary = ScratchFolder(location.scheme, parent)
        except OSError as error:
            raise invalid(f"there is no place to download {location} to ({error}); set {variable}") from None
        self._root = self._temporary.path

    def models(self) -> list[ModelDirectory]:
        """Returns the models of the last listing that worked. Does not block."""
        url, fetch, listings = self._location.url, self._fetch, self._listings
        return [
            ModelDirectory(
                name, self._root / name, url, fetch=functools.partial(fetch, name), listing=listings.get(name, 0)
            )
            for name in self._names or ()
        ]

    def refresh(self) -> None:
        """Lists the store again. With `follows`, also downloads the models whose changes have settled."""
        models = self._list_models("")
        if self._names is None:
            models = models or self._list_again()
            self._check_layout(models)
        elif self._follows:
            self._note_uploads(models)
        self._listings = {name: hash(repr(files)) for name, files in models.items()}
        offered = models if self._names is None else self._names
        # A model that is new is not offered until it is here, so that a failed download spoils no readiness.
        self._names = [n for n in sorted(models) if not self._follows or self._try_update(n, models[n]) or n in offered]

    def seconds_to_settle(self) -> float:
        return self._uploads.seconds_left(time.monotonic())

    def keep_only(self, names: Collection[str]) -> None:
        """Deletes the downloads of all models but `names` and, with `follows`, those in the store. Does not block."""
        for name in set(self._downloaded) - set(names) - set(self._names or () if self._follows else ()):
            if (lock := self._lock(name)).acquire(blocking=False):
                with contextlib.suppress(OSError):
                    trash = tempfile.mkdtemp(prefix=".", dir=self._root)
                    os.replace(self._root / name, Path(trash, name))
                    del self._downloaded[name]
                    threading.Thread(target=shutil.rmtree, args=(trash, True), daemon=True).start()
                lock.release()

    def stop(self) -> None:
        self._transfers.stop()

    def close(self) -> None:
        self.stop()
        self._temporary.remove()

    def _fetch(self, name: str, group: str) -> None:
        """Downloads a model for a load. With a worker `group`, refuses one whose config does not mention the group."""
        if self._follows and name in self._downloaded:
            return  # it is for the poller to say when newer files are loaded
        files = self._list_models(f"{name}/").get(name)
        if files is None:
            raise ServingError(Code.NOT_FOUND, f"{self._location} has no model {quote(name)} any more")
        if group and not self._config_may_mention(files, group):
            raise invalid("it is not in the group")
        self._update(name, files)

    def _note_uploads(self, models: dict[str, Files]) -> None:
        """Works out which changed models are still being uploaded, and logs what each waits for."""
        changed = {name: files for name, files in models.items() if files != self._downloaded.get(name)}
        logged, self._awaited = self._awaited, self._uploads.unfinished(changed, time.monotonic())
        for name, awaited in self._awaited.items() - logged.items():
            logger.info("model %s has changed in %s; it waits for %s", quote(name), self._location, awaited)

    def _try_update(self, name: str, files: Files) -> bool:
        """Updates a model's copy unless its upload is unfinished, and returns whether it did. Logs a failure once."""
        if name in self._awaited:
            return False
        try:
            self._update(name, files)
        except ServingError as error:
            if self._logged_errors.get(name) != error.message:
                self._logged_errors[name] = error.message
                logger.warning("%s; model %s stays as it is until the next poll", error.message, quote(name))
            return False
        self._logged_errors.pop(name, None)
        return True

    def _list_again(self) -> dict[str, Files]:
        """Returns the models under the URL's literal prefix, if it has doubled slashes that the keys have too.

        Raises ServingError if there are none, unless the location is an empty folder.
        """
        location = self._location
        if location.literal_prefix != location.prefix:
            self._prefix = location.literal_prefix
            with contextlib.suppress(ServingError):  # some stores refuse such a prefix
                if models := self._list_models(""):
                    return models
            self._prefix = location.prefix
        with self._translate_errors(f"cannot list {location}"):
            exists = not location.prefix or self._transfers.call(self._has_folder)
        if not exists:
            problem = f"the model repository {location} does not exist"
            raise ServingError(Code.NOT_FOUND, f"{problem}; check the path, or create a folder there")
        logger.warning("the model repository %s has no models", location)
        return {}

    def _has_folder(self) -> bool:
        """Returns whether any object is under the prefix, or marks it as a folder."""
        store, name = self._get_store(), self._prefix.removesuffix("/")
        if any(store.list(self._prefix)):
            return True
        # Azure's directories and Hadoop's markers sort outside the folder. Credentials may not reach that far.
        with contextlib.suppress(Exception):
            markers = (self._prefix, name, f"{name}_$folder$")
            return any(stored.key in markers and not stored.size for stored in store.list(name))
        return False

    def _check_layout(self, models: dict[str, Files]) -> None:
        """Refuses a location that is the folder of a single model."""
        location = self._location
        paths = [path for files in models.values() for path in files]
        has_model = CONFIG_FILE in paths or any(is_version_name(path.split("/")[0]) for path in paths)
        if any(map(is_version_name, models)) and not has_model:
            raise invalid(f"{location} is the folder of one model, not a repository of models; pass its parent")

    def _list_models(self, within: str) -> dict[str, Files]:
        """Returns the files of each model under the prefix `within`, without keys that are no safe paths."""
        prefix, models = self._prefix, dict[str, Files]()
        with self._translate_errors(f"cannot list {self._location}/{within}".rstrip("/")):
            listed = self._transfers.call(lambda: list(self._get_store().list(prefix + within)))
        for stored in listed:
            name, slash, path = stored.key.removeprefix(prefix).partition("/")
            # A key is any text, and must not lead out of the model's folder.
            is_path = "\0" not in stored.key and not {"", ".", ".."} & set(path.removesuffix("/").split("/"))
            if name and slash and not is_ignored_name(name) and (is_path or not path):
                models.setdefault(name, {}).update({path: stored} if path else {})
            elif "//" in "/" + stored.key.removeprefix(prefix) and not self._has_warned_of_slashes:
                self._has_warned_of_slashes = True
                logger.warning("keys with a doubled slash, such as %s, are ignored", quote(stored.key))
        return models

    def _get_store(self) -> ObjectStore:
        """Returns the store's client, which is opened anew whenever its credentials have changed."""
        credentials = credentials_from_file(self._location)  # read each time, since keys are rotated
        if self._store is None or credentials != self._credentials:
            self._store, self._credentials = open_store(self._location), credentials
        return self._store

    def _config_may_mention(self, files: Files, word: str) -> bool:
        configs = [each for path, each in files.items() if path == CONFIG_FILE or path.startswith("configs/")]
        with self._translate_errors(f"cannot read {self._location}"):
            texts = self._transfers.call(lambda: [self._get_store().read(c, 0, c.size) for c in configs if c.size])
        return any(text.startswith(GZIP_MAGIC) or word in decode(text, "replace") for text in texts)

    def _update(self, name: str, files: Files) -> None:
        """Downloads a model's changed files to a staging folder, and moves them in if the listing is still the same."""
        subject = f"{self._location}/{name}"
        with self._lock(name), self._translate_errors(f"cannot download {subject}"):
            held = self._downloaded.get(name)
            if held == files:
                return
            changed = [path for path in files if not path.endswith("/") and (held or {}).get(path) != files[path]]
            with tempfile.TemporaryDirectory(prefix=".", dir=self._root, ignore_cleanup_errors=True) as staging:
                staged = {path: Path(staging, str(number)) for number, path in enumerate(changed)}
                self._transfers.download(self._get_store(), {staged[path]: files[path] for path in changed}, subject)
                if self._list_models(f"{name}/").get(name) != files:
                    raise OSError("its files changed meanwhile; try again when the upload has ended")
                self._downloaded[name] = {}  # if the disk fails us now, all of it is fetched again
                _install_files(self._root / name, files, staged)
                self._downloaded[name] = files

    def _lock(self, name: str) -> threading.Lock:
        return self._locks.setdefault(name, threading.Lock())

    @contextlib.contextmanager
    def _translate_errors(self, failure: str) -> Iterator[None]:
        """Turns any error of an SDK or of the disk into a ServingError whose message starts with `failure`."""
        try:
            yield
        except ServingError:
            raise
        except Exception as error:
            # Azure follows its message with a request's id and time, which would make each report a new one.
            words = str(error).partition("\nRequestId:")[0].strip()
            raise ServingError(Code.UNAVAILABLE, f"{failure}: {words or type(error).__name__}") from None


def _install_files(folder: Path, files: Files, staged: dict[str, Path]) -> None:
    """Makes `folder` hold exactly `files`. Renames the staged ones in, so a worker that mapped an old one keeps it."""
    folders = {folder / parent for path in files for parent in Path(f"{path}x").parents} | {folder}
    wanted = {folder / path for path in files} - folders  # some tools mark a folder with an empty object of its name
    for parent, below, names in os.walk(folder, topdown=False):
        for path in {Path(parent, name) for name in names} - wanted:
            path.unlink()
        for path in {Path(parent, name) for name in below} - folders:
            shutil.rmtree(path)
    for path in folders:
        path.mkdir(parents=True, exist_ok=True)
    for name, file in staged.items():
        if folder / name in wanted:
            os.replace(file, folder / name)
