"""The models of an unpacked SageMaker archive: one entry model that clients invoke, and those that it calls."""

import contextlib
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from despina.core.errors import invalid, listing, quote
from despina.core.log import logger
from despina.core.system.text import decode
from despina.repository.config.faults import ConfigError
from despina.repository.config.parse.pbtxt import read_config
from despina.repository.layout import CONFIG_FILE, find_models, is_model_folder, list_folder, versions_in

NAMESPACE_PREFIX = "archive:"

_QUOTED = re.compile(r"""["']([^"'\n]+)(?=["'])""")
_COMMENT_LINE = re.compile(r"^[ \t]*#.*", re.MULTILINE)


def is_one_model(archive: Path) -> bool:
    """Returns whether an archive is itself a model's folder, and not a repository with a numbered folder in it."""
    return is_model_folder(archive) and (_has_config(archive) or not any(map(_has_config, list_folder(archive))))


class ArchiveModels:
    """An archive's models, and which of them refer to which. Reads their files; raises ServingError if it has none."""

    def __init__(self, archive: Path) -> None:
        found = [archive] if is_one_model(archive) else [model.path for model in find_models([archive])]
        self.folders = {folder.name: folder for folder in found if versions_in(folder) or _has_config(folder)}
        if not self.folders:
            raise invalid(f"{archive} holds no model; the archive needs NAME/config.pbtxt and NAME/1/ at its top")
        # Only ensembles have an entry.
        self._steps = {name: steps for name, folder in self.folders.items() if (steps := _steps_of(folder))}
        self._references = dict(self._steps)
        self._use_bls: set[str] = set()
        for name in self.folders.keys() - self._steps.keys():
            text = _config_and_code(self.folders[name])
            self._references[name] = set(_QUOTED.findall(text))  # the only sign of which models it calls
            if "InferenceRequest" in text:
                self._use_bls.add(name)

    def choose_entry(self, preferred: str = "", may_guess: bool = False) -> str:
        """Returns the model that clients invoke: `preferred`, the outermost ensemble, or one that no other calls.

        Of several such ensembles, `may_guess` takes the largest. Raises ServingError if it cannot tell.
        """
        if preferred in self.folders:
            return preferred
        roots = _unreferenced(self.folders, self._references)
        ensembles = _unreferenced(self._steps, self._steps)
        if len(roots) == 1 and all(self._wraps(roots[0], each) for each in ensembles):
            return roots[0]
        if len(ensembles) == 1:
            return ensembles[0]
        problem = f"cannot tell which of the models {listing(ensembles or roots or self.folders)} is to be invoked"
        note = f", which now names {quote(preferred)}" if preferred else ""
        problem += f"; name it in SAGEMAKER_TRITON_DEFAULT_MODEL_NAME{note}"
        if not (ensembles and may_guess):
            raise invalid(problem)
        largest = max(ensembles, key=lambda name: len(self.with_callees(name)))
        logger.warning("%s. For now it is %s", problem, quote(largest))
        return largest

    def with_callees(self, name: str) -> list[str]:
        """Returns the model's name, and then those of the models that it may call, directly or not."""
        return self._reachable(name, self._references)

    def required_by(self, name: str) -> list[str]:
        """Returns the models without which this one is not to serve. For an ensemble, that is itself and its steps."""
        return self._reachable(name, self._steps if name in self._steps else self._references)

    def _wraps(self, name: str, ensemble: str) -> bool:
        """Returns whether a model is the ensemble or calls it. A part that quotes the ensemble's name is no call."""
        parts = self.with_callees(ensemble)
        outside = {each: others for each, others in self._references.items() if each not in parts}
        return (name in self._use_bls or name in self._steps) and ensemble in self._reachable(name, outside)

    def _reachable(self, name: str, references: Mapping[str, set[str]]) -> list[str]:
        found = [name]
        for each in found:  # grows as it goes
            found += sorted(references.get(each, set()).intersection(self.folders).difference(found))
        return found


def _unreferenced(names: Collection[str], references: Mapping[str, set[str]]) -> list[str]:
    return [name for name in names if not any(name in others for each, others in references.items() if each != name)]


def _has_config(folder: Path) -> bool:
    return folder / CONFIG_FILE in list_folder(folder)


def _steps_of(folder: Path) -> set[str]:
    """Returns the models that an ensemble runs. Empty for any other model, and for a config that cannot be read."""
    try:
        return {step.model_name for step in read_config(folder / CONFIG_FILE)[0].ensemble_scheduling.step}
    except ConfigError:  # the model's load will say so
        return set()


def _config_and_code(folder: Path) -> str:
    """Returns the text of a model's config and of its own and its versions' Python files, without comment lines."""
    versions = [folder / str(version) for version in versions_in(folder)]
    code = [file for each in (folder, *versions) for file in list_folder(each) if file.suffix == ".py"]
    texts = []
    for file in (folder / CONFIG_FILE, *code):
        with contextlib.suppress(OSError):  # the model's load will say so
            texts.append(decode(file.read_bytes(), "replace"))
    return _COMMENT_LINE.sub("", "\n".join(texts))
