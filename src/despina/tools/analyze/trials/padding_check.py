"""Decides whose padding the load can put to the test, and checks that a change of it leaves the answers the same."""

import contextlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

from despina.tools import perf
from despina.tools.analyze.records import AnalysisResults, Changes, TrialFailed
from despina.tools.analyze.search import padding
from despina.tools.analyze.search.space import BATCH, DELAY, PADDING, batch_limit
from despina.tools.analyze.trials.answers import Answer, ask_all, find_difference, sample_requests
from despina.tools.analyze.trials.server import TrialServer
from despina.tools.analyze.trials.traffic import Workload
from despina.tools.perf.options import Tensors

Serve = Callable[[Changes], AbstractContextManager[TrialServer]]

_GATHER_US = 100_000  # a queue delay in which the whole sample arrives
_LEAST_BATCH = 16


class PaddingCheck:
    """The padding that an analysis may search, and its verdict on each value that has been asked about."""

    def __init__(self, results: AnalysisResults, workload: Workload) -> None:
        """Needs the served configs. Raises AnalysisError if --pad-inputs is wrong."""
        self._results, self._workload, self._served = results, workload, results.served_configs()
        self._samples: dict[str, list[Tensors]] = {}  # by model that gets requests
        self._expected: dict[str, list[Answer]] = {}
        self._verdicts: dict[tuple[str, int], TrialFailed | None] = {}
        self.values: dict[str, str] = {}  # pad_inputs, of the models whose padding is searched
        self.notes: list[str] = []
        values = padding.pad_values(self._served, workload.pad_inputs)
        for name in (name for name, config in self._served.items() if padding.may_be_padded(config)):
            if obstacle := self._obstacle(name, values):
                self.notes.append(f"The padding of {name} is left as it is, since {obstacle}.")
            else:
                self.values[name] = values[name]

    def require_same_answers(self, changes: Changes, serve: Serve, timeout: float) -> None:
        """Tries each change of padding once, on its own. Raises TrialFailed if one changes the answers."""
        for key in ((name, knobs[PADDING]) for name, knobs in changes.items() if PADDING in knobs):
            if key not in self._verdicts:
                try:
                    self._compare(*key, serve, timeout)
                    self._verdicts[key] = None
                except TrialFailed as error:
                    self._verdicts[key] = error
            if verdict := self._verdicts[key]:
                raise verdict

    def _obstacle(self, name: str, values: Mapping[str, str]) -> str:
        """Says why a model's padding cannot be searched. Empty if it can."""
        targets = self._targets_of(name)
        members = [self._served[each] for each in self._results.members_of(targets) if each in self._served]
        if any(each.has_sequences or each.is_decoupled for each in members):
            return "answers are not compared for streams or sequences"
        varies = any(len(self._sample(target)) > 1 for target in targets if target != name)
        if name in targets:
            varies |= len({tuple(spec for spec, _ in each) for each in self._sample(name)}) > 1
        if not varies:
            return "the requests do not vary in length; give ones that do with --input-data"
        return "" if name in values else "no values are known that it ignores; give them with --pad-inputs"

    def _compare(self, name: str, value: int, serve: Serve, timeout: float) -> None:
        """Compares the default's answers to single requests with those of batches that are padded as `value` says."""
        targets, config, rows = self._targets_of(name), self._served[name], self._results.rows
        if unasked := [target for target in targets if target not in self._expected]:
            with serve({}) as server:
                for target in unasked:
                    first, second = (self._ask(server, target, False, timeout) for _ in range(2))
                    if difference := find_difference(first, second):
                        problem = f"{target} answers one request in two ways even with the default config"
                        raise TrialFailed("answers", f"{problem}: {difference}")
                    self._expected[target] = first
        knobs, is_new = {PADDING: value}, padding.padding_of(config) == padding.OFF
        if is_new or (value != padding.OFF and batch_limit(config) > 1):
            knobs |= {DELAY: _GATHER_US} | ({BATCH: _LEAST_BATCH * rows} if batch_limit(config) < 2 * rows else {})
        with serve({name: knobs}) as server:
            for target in targets:
                if difference := find_difference(self._expected[target], self._ask(server, target, True, timeout)):
                    fix = "; pad with values that it ignores" * is_new
                    raise TrialFailed("answers", f"with this padding of {name}, {target}'s {difference}{fix}")
            if is_new and value == padding.TO_LONGEST and not _has_batched(server, name):
                raise TrialFailed("answers", f"no two requests to {name} shared a batch, so none was padded")

    def _ask(self, server: TrialServer, target: str, at_once: bool, timeout: float) -> list[Answer]:
        job = perf.PerfJob(perf.PerfTarget(server.addresses["http"]), target, inputs=self._inputs(target))
        return ask_all(server, job, self._sample(target), at_once, timeout)

    def _targets_of(self, name: str) -> list[str]:
        return [model for model in self._results.models if name in self._results.members[model]]

    def _inputs(self, target: str) -> perf.Inputs:
        return self._workload.inputs_of(target, self._results.models, self._served[target])

    def _sample(self, target: str) -> list[Tensors]:
        if target not in self._samples:
            self._samples[target] = []
            with contextlib.suppress(perf.InputError, KeyError):  # the trials report bad inputs, and a failed load
                self._samples[target] = sample_requests(self._served[target], self._inputs(target))
        return self._samples[target]


def _has_batched(server: TrialServer, model: str) -> bool:
    versions = server.fetch_model_info(model, "stats")["model_stats"]
    return any(each["execution_count"] < each["inference_stats"]["compute_infer"]["count"] for each in versions)
