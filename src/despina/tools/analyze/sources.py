"""The user's repository, which is only ever read: its configs, which models need which, and what has changed."""

import contextlib
import copy
import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from despina.core.config import ModelConfig
from despina.core.errors import ServingError, listing, quote, suggestion
from despina.core.parameters import WORKER_GROUP
from despina.core.system.text import decode
from despina.repository.config.to_json import to_config
from despina.repository.definition import ConfigOptions, draft_model, read_written_config
from despina.repository.fingerprints import take_snapshot
from despina.repository.layout import CONFIG_FILE, find_models, is_model_folder, list_folder
from despina.schema import ConfigMessage
from despina.tools.analyze import edits
from despina.tools.analyze.records import AnalysisError, Changes
from despina.tools.analyze.search.space import SearchSpace

Served = Mapping[str, ModelConfig]  # by model: its default config, as the server completed it

_LARGEST_HASHED = 16 << 20  # a larger file is known by its size and its time
_MOST_SCRIPTS = 200  # more than that is an environment
_CALLS_OTHERS = re.compile(r"InferenceRequest\s*\(|load_model\s*\(")
_STRING = re.compile(r"""(?=["']([^"'\n]{1,255})["'])""")


@dataclass(frozen=True)
class UserConfig:
    """One model's config as the user wrote it: as text, as parsed, and with defaults."""

    text: str | None  # None without a config.pbtxt
    written: ConfigMessage
    draft: ModelConfig  # with the defaults that need no look into the model's file


class UserRepository:
    """The user's models by name. Each config is read once, when it is first asked for."""

    def __init__(self, repository: Path, options: ConfigOptions, models: Iterable[str]) -> None:
        try:
            self._folders = {folder.name: folder for folder in find_models([repository])}
        except ServingError as error:
            raise AnalysisError(error.message, 2) from None
        self._repository, self._options = repository, options
        self._read: dict[str, UserConfig] = {}
        for name in models:
            if name not in self._folders:
                there = f"it has {listing(self._folders)}{suggestion(name, self._folders)}"
                raise AnalysisError(f"{repository} has no model {quote(name)}; {there}", 2)

    def __contains__(self, name: str) -> bool:
        return name in self._folders

    def __getitem__(self, name: str) -> UserConfig:
        if name not in self._read:
            folder = self._folders[name]
            try:
                written, report = read_written_config(folder, self._options)
                draft = draft_model(folder, self._options, copy.deepcopy(written), report)
            except ServingError as error:
                raise AnalysisError(f"model {quote(name)} does not load as it is:\n{error.message}") from None
            file = folder.path / CONFIG_FILE
            text = decode(file.read_bytes(), "replace") if file.exists() else None
            self._read[name] = UserConfig(text, written, draft.config)
        return self._read[name]

    def needed_by(self, names: Iterable[str]) -> list[str]:
        """Returns these models and, transitively, their steps, those their code names, and their worker groups."""
        found = list(dict.fromkeys(names))
        for name in found:
            draft = self[name].draft
            for other in (*draft.step_models, *self._possible_callees(name), *self._group_members(draft.worker_group)):
                if other in self and other not in found:
                    found.append(other)
        return found

    def config_texts(
        self, names: Iterable[str], changes: Changes, space: SearchSpace, served: Served, rows: Mapping[str, int]
    ) -> dict[str, str]:
        """Returns each model's config.pbtxt with `changes`. `rows` has a request's, for models that we send to."""
        texts = {}
        for name in names:
            source = self[name]
            if name in changes:
                values = space.values_for(space.to_point(changes), name)
                least_rows, pad_inputs = _least_rows(name, served, rows), space.pad_values.get(name, "")
                after = edits.tune_config(source.written, served[name], values, changes[name], least_rows, pad_inputs)
                texts[name] = edits.rewrite_text(source.text or "", source.written, after)
            elif source.text is not None:
                texts[name] = source.text
        return texts

    def fingerprints(self, names: Iterable[str]) -> dict[str, str]:
        """Returns a digest of each model's config and one of its other files, keyed as in the stored setting."""
        prints = {}
        for name in names:
            if name not in self:
                continue
            folder, config, files = self._folders[name].path, hashlib.sha256(), hashlib.sha256()
            for path, (size, changed, inode, _) in sorted(take_snapshot(folder).items()):
                digest = config if path == (CONFIG_FILE,) else files
                digest.update(repr((path, size, changed if size > _LARGEST_HASHED else 0)).encode())
                if inode and size <= _LARGEST_HASHED and folder.joinpath(*path).is_file():
                    digest.update(folder.joinpath(*path).read_bytes())
            prints[f"the config of {name}"], prints[f"the files of {name}"] = config.hexdigest(), files.hexdigest()
        return prints

    def shared_code(self) -> list[Path]:
        """Returns the Python files that lie in no model's folder, which any model may import."""
        others = [entry for entry in list_folder(self._repository) if not (entry.is_dir() and is_model_folder(entry))]
        files = (file for entry in others for file in (entry.rglob("*.py") if entry.is_dir() else [entry]))
        return sorted(file for file in files if file.suffix == ".py" and file.is_file())[:_MOST_SCRIPTS]

    def _possible_callees(self, name: str) -> list[str]:
        """Guesses a BLS model's callees from its strings and parameters, as it may hide a call that fails."""
        folder = self._folders[name].path
        paths = sorted((path for path in take_snapshot(folder) if path[-1].endswith(".py")), key=len)[:_MOST_SCRIPTS]
        files = filter(os.path.isfile, (folder.joinpath(*path) for path in paths))
        code = "\n".join(decode(file.read_bytes(), "replace") for file in files)
        if not _CALLS_OTHERS.search(code):
            return []
        parameters = self[name].draft.parameters
        return [*_STRING.findall(code), *(value for key, value in parameters.items() if key != WORKER_GROUP)]

    def _group_members(self, group: str) -> list[str]:
        members = []
        for name, folder in self._folders.items() if group else ():
            with contextlib.suppress(ServingError):  # a broken model that is not asked for is none of our business
                if to_config(read_written_config(folder, self._options)[0]).worker_group == group:
                    members.append(name)
        return members


def _least_rows(name: str, served: Served, rows: Mapping[str, int]) -> int:
    """Returns how low max_batch_size may go. A step must take all its ensemble does; a BLS call's rows are unknown."""
    if callers := [config.max_batch_size for config in served.values() if name in config.step_models]:
        return max(*callers, rows.get(name, 1))
    return rows.get(name) or served[name].max_batch_size
