"""Checks all models of a server's repositories."""

import asyncio
import contextlib
from dataclasses import dataclass, replace
from pathlib import Path

from despina.core.errors import Code, ServingError, invalid, listing, quote
from despina.core.system.machine import usable_cpus
from despina.core.system.text import decode
from despina.engine.lifecycle.registry import ModelRecord, ModelRegistry
from despina.repository.config.faults import Fault
from despina.repository.layout import ModelDirectory
from despina.repository.repositories import Repositories
from despina.tools.check.checked_model import CheckedModel, read_config
from despina.tools.check.cross_model import CheckedModels, EnsembleChecker, check_worker_groups, step_records
from despina.tools.check.findings import Finding
from despina.tools.check.model_files import FileChecker
from despina.tools.check.opener import FileOpener
from despina.tools.check.running import Say
from despina.tools.check.server_features import check_server_features
from despina.tools.check.settings import CheckSettings

_MOST_OPEN_FILES = 4  # as many as the server loads at once


@dataclass(frozen=True)
class ModelCheckResult:
    """The findings about one model, ready to be shown."""

    name: str
    path: str  # as the user knows it: a folder, or a URL
    backend: str  # empty if it is not known
    versions: tuple[int, ...]
    findings: list[tuple[Finding, str, str]]  # each with its file as the user knows it, and the text of its line


async def check_repositories(settings: CheckSettings, opener: FileOpener, say: Say) -> list[ModelCheckResult]:
    """Checks every model that the server would load. Raises ServingError if a repository cannot be read."""
    with contextlib.ExitStack() as cleanup:
        repositories = Repositories(follows=False)
        cleanup.callback(repositories.close)
        cleanup.callback(repositories.stop_transfers)
        repositories.add_unchecked(settings.server.repositories)
        directories, outage = await asyncio.to_thread(repositories.scan)
        if outage:
            raise outage
        if not directories:
            places = ", ".join(map(str, settings.server.repositories))
            raise invalid(f"there is no model in {places}; each has a folder there, as NAME/VERSION/FILE")
        registry = ModelRegistry(settings.server.namespacing, on_change=lambda name: None)
        registry.set_directories(directories)
        checked_models = await _read_models(registry, settings, cleanup)
        check_worker_groups(checked_models)
        await _check_files(checked_models, FileChecker(settings, opener, say, [record.name for record in registry]))
        ensembles = EnsembleChecker(checked_models, registry)
        for record in checked_models:
            ensembles.check(record)
        check_server_features((each for some in checked_models.values() for each in some), settings.server)
        return [
            _build_result(checked, directory)
            for record in registry
            for checked, directory in zip(checked_models.get(record, ()), record.directories, strict=False)
        ]


async def _read_models(
    registry: ModelRegistry, settings: CheckSettings, cleanup: contextlib.ExitStack
) -> CheckedModels:
    """Reads the models that the server would load at its start, with the steps of those that are ensembles."""
    chosen = settings.server.startup_models
    for name in sorted(chosen or ()):
        if not registry.records_named(name):
            raise ServingError(Code.NOT_FOUND, f"no repository has a model {quote(name)}{registry.suggest(name)}")
    wanted: list[ModelRecord] = [record for record in registry if chosen is None or record.name in chosen]
    for record in wanted:
        record.is_loading = True  # so that the registry refuses a name that could mean either of two
    checked_models: CheckedModels = {}
    for record in wanted:  # which grows
        checked_models[record] = [CheckedModel(directory) for directory in record.directories]
        for checked in checked_models[record]:
            if others := [str(each.path) for each in record.directories if each is not checked.directory]:
                problem = f"the name appears in more than one repository (also as {listing(others)})"
                fix = "rename all but one, or set --model-namespacing=true"
                checked.findings.error(Fault(checked.directory.path, None, f"{problem}; {fix}"))
            await asyncio.to_thread(read_config, checked, settings, cleanup)
            steps = dict.fromkeys(step_records(record, checked, registry))
            wanted += [step for step in steps if step and step not in wanted]
    return checked_models


async def _check_files(checked_models: CheckedModels, checker: FileChecker) -> None:
    """Checks the files of every model but the ensembles, a few at a time."""
    hosted = (each for some in checked_models.values() for each in some if not (each.draft and each.draft.is_ensemble))

    async def work() -> None:
        for checked in hosted:
            await checker.check(checked)

    # With return_exceptions, a cancelled gather waits until each has ended its worker.
    tasks = (work() for _ in range(min(usable_cpus(), _MOST_OPEN_FILES)))
    for error in await asyncio.gather(*tasks, return_exceptions=True):
        if error:
            raise error


def _build_result(checked: CheckedModel, directory: ModelDirectory) -> ModelCheckResult:
    """Builds a model's result, with paths as the user knows them: relative, or under a remote repository's URL."""

    def shown(path: Path) -> str:
        if directory.fetch and path.is_relative_to(directory.path):
            return f"{directory.namespace.rstrip('/')}/{path.relative_to(directory.path.parent)}"
        return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)

    def shorten(text: str) -> str:
        return text.replace(str(directory.path), shown(directory.path))

    findings = [
        (replace(each, problem=shorten(each.problem), fix=shorten(each.fix)), shown(each.file), _source_line(each))
        for each in checked.findings
    ]
    draft = checked.draft
    backend = ("ensemble" if draft.is_ensemble else draft.backend) if draft else ""
    return ModelCheckResult(directory.name, shown(directory.path), backend, draft.versions if draft else (), findings)


def _source_line(finding: Finding) -> str:
    with contextlib.suppress(OSError, IndexError):
        if finding.line:
            return decode(finding.file.read_bytes(), "replace").split("\n")[finding.line - 1].strip()
    return ""
