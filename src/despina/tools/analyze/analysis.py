"""One run of the command: resume from what is stored, carry out the plan, and write the result."""

import contextlib
import dataclasses
import hashlib
import os
import platform
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import despina
from despina.core.system.machine import usable_cpus
from despina.engine.options import EngineOptions
from despina.tools.analyze.conclusion import conclude
from despina.tools.analyze.records import AnalysisError, AnalysisResults, Limits
from despina.tools.analyze.report import page
from despina.tools.analyze.report.answer import AnalysisReport
from despina.tools.analyze.search import colocation
from despina.tools.analyze.search.plan import SearchBudget, TrialPlan
from despina.tools.analyze.search.space import PADDING
from despina.tools.analyze.sources import UserRepository
from despina.tools.analyze.store import OutputFolder
from despina.tools.analyze.trials import monitor
from despina.tools.analyze.trials.runner import TrialConfig, TrialRunner
from despina.tools.analyze.trials.staging import StagingRepository
from despina.tools.analyze.trials.traffic import Workload

_FINISH_SECONDS = 3.0  # to stop the last server and draw the report
_IMPORT_TIME_FACTOR = 1.5  # the time that the imports took shows how slow this machine is


@dataclasses.dataclass(frozen=True)
class AnalysisRequest:
    """What the command line asks for."""

    repository: Path
    models: list[str]
    output: Path
    limits: Limits
    workload: Workload
    budget: float
    most_trials: int
    most_clients: int
    serve_flags: Sequence[str]
    engine: EngineOptions  # what those flags come to
    fresh: bool = False


def analyze(request: AnalysisRequest, began: float, say: Callable[[str], None]) -> AnalysisReport:
    """Runs the analysis and writes its output. `began` is the command's start, by monotonic. Raises AnalysisError."""
    to_finish = _FINISH_SECONDS + _IMPORT_TIME_FACTOR * (time.monotonic() - began)
    repository, gpus = request.repository.absolute(), request.engine.config.gpus
    if request.limits.gpu_bytes and not gpus:
        raise AnalysisError("--max-gpu-memory is given, but there is no GPU; leave it out, or see nvidia-smi", 2)
    sources = UserRepository(repository, request.engine.config, request.models)
    with contextlib.closing(OutputFolder(request.output, repository)) as store:
        results = _resume_or_start(request, sources, store, say)
        staging = StagingRepository(repository, store.scratch / "models")
        config = TrialConfig(sources, staging, store, request.workload, request.serve_flags, gpus)
        runner = TrialRunner(results, config, began, say)
        store.save(results)  # first, since it marks the folder as ours
        store.remove_published()
        trials_before, spent_before = len(results.trials), results.spent_seconds
        try:
            budget = SearchBudget(request.budget, to_finish, request.most_trials, request.most_clients)
            TrialPlan(results, runner, budget).carry_out()
        finally:
            runner.stop_server()
            store.remove_published()
            # To look at the answer again costs none of the budget.
            results.spent_seconds = runner.spent() if len(results.trials) > trials_before else spent_before
            store.save(results)
        store.check_unchanged(results.setting, _current_setting(request, sources, results.members_of(results.models)))
        answer = _build_report(results, runner, store)
        store.publish(results, answer.configs, page.render(answer))
        return answer


def _resume_or_start(
    request: AnalysisRequest, sources: UserRepository, store: OutputFolder, say: Callable[[str], None]
) -> AnalysisResults:
    """Returns the stored results if any trial of them worked, or else new ones. Raises if the setting has changed."""
    stored = store.load(request.fresh)
    # Where nothing worked, the cause may have been fixed in a way that does not show, as by installing a package.
    if stored and any(trial.measurements and not trial.failure for trial in stored.trials):
        setting = _current_setting(request, sources, stored.members_of(stored.models))
        if not any(PADDING in knobs for trial in stored.trials for knobs in trial.changes.values()):
            stored.setting["--pad-inputs"] = setting["--pad-inputs"]  # no trial depends on it, so it may be mended
        store.check_unchanged(stored.setting, setting)
        count, seconds = len(stored.trials), stored.spent_seconds
        say(f"going on from the {count} trials in {store.results}, which took {seconds:.0f} s")
        stored.repository = str(request.repository.absolute())  # it may have moved
        return stored
    return AnalysisResults(
        setting=_current_setting(request, sources, sources.needed_by(request.models)),
        repository=str(request.repository.absolute()),
        models=request.models,
        limits=request.limits,
        rows=request.workload.inputs.batch_size,
        cpus=request.engine.cpus or usable_cpus(),
        devices=monitor.list_devices(request.engine.config.gpus),
        members={model: sources.needed_by([model]) for model in request.models},
    )


def _current_setting(request: AnalysisRequest, sources: UserRepository, members: Sequence[str]) -> dict[str, str]:
    """Returns all that the figures depend on, as stored text. Each key completes "this has changed: "."""
    workload = request.workload
    files = [file for model in request.models for file in workload.files_of(model, request.models)]
    inputs = dataclasses.replace(workload.inputs, files=(), shapes=dict(sorted(workload.inputs.shapes.items())))
    gpus = [gpu.name for gpu in request.engine.config.gpus]
    return {
        "the models": repr(request.models),
        "the limits": repr(request.limits),
        "the input options": _digest(repr(inputs).encode()),
        "the input data": _digest(*(data for file in files for data in _read_input_data(file))),
        "--protocol": workload.protocol,
        "--pad-inputs": repr(list(workload.pad_inputs)),
        "--max-concurrency": str(request.most_clients),
        "--serve-flag": _digest(repr(list(request.serve_flags)).encode()),
        "the machine": ", ".join([platform.machine(), f"{usable_cpus()} CPUs", *gpus]),
        "the version of Despina": despina.__version__,
        "the code beside the models": _digest(*(file.read_bytes() for file in sources.shared_code())),
        **sources.fingerprints(members),
    }


def _read_input_data(path: Path) -> list[bytes]:
    files = sorted(filter(os.path.isfile, path.iterdir())) if path.is_dir() else [path]
    if path.exists() and not all(map(os.path.isfile, files)):
        raise AnalysisError(f"--input-data {path} is read for every trial, so it has to be a file or a folder", 2)
    try:
        return [file.read_bytes() for file in files]
    except OSError as error:
        raise AnalysisError(f"cannot read --input-data {error.filename}: {error.strerror}", 2) from None


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()


def _build_report(results: AnalysisResults, runner: TrialRunner, store: OutputFolder) -> AnalysisReport:
    space, members = runner.space, results.members_of(results.models)
    conclusion = conclude(results, space)
    alone, fits = colocation.solo_measurements(results, conclusion), colocation.device_fits(results, conclusion)
    originals = runner.config_texts(members, {})
    configs = runner.config_texts(members, conclusion.changes) if conclusion.recommended else {}
    return AnalysisReport(results, space, conclusion, alone, fits, originals, configs, store)
