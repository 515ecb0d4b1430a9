"""Runs single trials on real servers, without a search."""

import contextlib
import time
from types import SimpleNamespace

import psutil

from despina.repository.definition import ConfigOptions
from despina.tools.analyze.records import AnalysisResults, ConfigTrial, Limits
from despina.tools.analyze.sources import UserRepository
from despina.tools.analyze.store import OutputFolder
from despina.tools.analyze.trials.runner import TrialConfig, TrialRunner
from despina.tools.analyze.trials.staging import StagingRepository
from despina.tools.analyze.trials.traffic import Workload


@contextlib.contextmanager
def runner_for(folder, models, limits=None, workload=None, **timeouts):
    repository = folder / "models"
    sources = UserRepository(repository, ConfigOptions(), models)
    members = {model: sources.needed_by([model]) for model in models}
    results = AnalysisResults(
        setting={}, repository="", models=models, limits=limits or Limits(), cpus=2, devices=[], members=members
    )
    children = psutil.Process().children(recursive=True)
    with contextlib.closing(OutputFolder(folder / "out", repository)) as store:
        staging = StagingRepository(repository, store.scratch / "models")
        trial_config = TrialConfig(sources, staging, store, workload or Workload(window=0.05), **timeouts)
        runner = TrialRunner(results, trial_config, time.monotonic(), lambda _: None)

        def run(changes, clients=1, seconds=100):
            load = dict.fromkeys(models, clients)
            return runner.run(
                ConfigTrial("search", changes, []), lambda measure: measure(load), runner.spent() + seconds
            )

        yield SimpleNamespace(run=run, results=results, runner=runner, trial_config=trial_config, store=store)
    assert set(psutil.Process().children(recursive=True)) <= set(children)
