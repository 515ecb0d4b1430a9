"""All that is shown of an analysis, and the tables that the terminal and the report have in common."""

import shlex
from dataclasses import dataclass

from despina.core.errors import counted
from despina.repository.backends.resolve import backend_of
from despina.tools.analyze.conclusion import LESS_NOISE, Conclusion
from despina.tools.analyze.records import AnalysisResults, ConfigTrial, TrialMeasurement
from despina.tools.analyze.report import wording
from despina.tools.analyze.report.search_tables import tried_values
from despina.tools.analyze.search.colocation import DeviceFit
from despina.tools.analyze.search.padding import OFF, padding_of
from despina.tools.analyze.search.space import BATCH, PADDING, SearchSpace, batch_limit
from despina.tools.analyze.store import OutputFolder

Table = list[list[str]]  # the first row has the headings

_FEW_FOR_P99 = 100
_WIDE_INTERVAL = 1.5  # its upper end over its lower, as ratios to the default's throughput


@dataclass(frozen=True)
class AnalysisReport:
    """Everything that is shown of a finished analysis. report.html uses its members by name."""

    results: AnalysisResults
    space: SearchSpace
    conclusion: Conclusion
    alone: dict[str, TrialMeasurement]
    fits: list[DeviceFit]
    originals: dict[str, str]  # the text of each model's config
    configs: dict[str, str]  # the same, as recommended
    output: OutputFolder

    @property
    def failed(self) -> list[ConfigTrial]:
        return [trial for trial in self.results.trials if trial.failure]

    @property
    def command_to_apply(self) -> str:
        return shlex.join(["cp", "-R", f"{self.output.configs}/.", self.results.repository])

    def effort(self) -> str:
        """Says how many configs were tried, in what time, and how many failed."""
        tried = len({repr(trial.changes) for trial in self.results.trials_for("search")})
        text = f"{counted(tried, 'config')} of {self.space.size:,} tried in {self.results.spent_seconds:.0f} s"
        return text + (f"; {len(self.failed)} failed" if self.failed else "")

    def comparison(self) -> Table:
        """Returns the table of the default config's figures beside those of the recommended one, or of the rival."""
        conclusion, several = self.conclusion, len(self.results.models) > 1
        paired, sides = conclusion.comparison, [("default", conclusion.default)]
        if conclusion.changes:
            sides.append(("recommended", conclusion.recommended))
        elif conclusion.recommended:
            sides = [("default (recommended)", conclusion.default)]
            sides += [(f"rival ({paired.verdict})", paired.rival.typical)] if paired else []
        rows = [
            [*[model] * several, label, *self.figure_cells(measurement, model)]
            for model in self.results.models
            for label, measurement in sides
            if measurement
        ]
        return [[*["Model"] * several, "Config", *self.figure_headings()], *rows] if rows else []

    def sharing(self) -> Table:
        """Returns the table of each model alone, and how much of that throughput it keeps beside the others."""
        together = self.conclusion.recommended or self.conclusion.default
        rows = []
        for model, alone in self.alone.items():
            kept = together and together.models[model].throughput / alone.models[model].throughput
            rows.append([model, *self.figure_cells(alone, model), f"{kept:.0%}" if kept else "-"])
        return [["Alone", *self.figure_headings(), "Kept when together"], *rows] if rows else []

    def changes(self) -> Table:
        rows = []
        for model, knobs in self.conclusion.changes.items():
            default = self.space.values_for(self.space.default, model)
            for knob, value in knobs.items():
                values = (wording.format_knob_value(knob, each) for each in (default[knob], value))
                rows.append([model, wording.KNOB_NAMES[knob], *values])
        return [["Model", "Setting", "Default", "Recommended"], *rows] if rows else []

    def figure_headings(self) -> list[str]:
        gpus = ["GPU memory", "GPU use"] * self._has_gpus
        return ["Concurrency", "Throughput", "p50", "p99", "RAM", *gpus]

    def figure_cells(self, measurement: TrialMeasurement, model: str | None = None) -> list[str]:
        """Formats a measurement for one model, or for all in each cell. Memory is the whole server's."""
        figures = [measurement.models[model]] if model else list(measurement.models.values())
        cells = [
            " · ".join(str(each.concurrency) for each in figures),
            " · ".join(wording.format_rate(each.throughput) for each in figures),
            " · ".join(wording.format_latency(each.p50_ms) for each in figures),
            " · ".join(wording.format_latency(each.p99_ms) for each in figures),
            wording.format_size(measurement.ram_bytes),
        ]
        if self._has_gpus:
            known = [use.utilization for use in measurement.gpus.values() if use.utilization is not None]
            cells += [wording.format_size(measurement.gpu_bytes), f"{max(known):.0%}" if known else "-"]
        return cells

    def cautions(self) -> list[str]:
        """Returns what the user should know before trusting or applying the recommendation."""
        conclusion, cautions = self.conclusion, []
        for model, knobs in conclusion.changes.items():
            served = self.results.served_configs()[model]
            size, most = knobs.get(BATCH), served.max_batch_size
            if size and size < most and served.dynamic_batching and model in self.results.models:
                rows = counted(max(size, self.results.rows), "row")
                cautions.append(f"With a lower max_batch_size, {model} may refuse a request of more than {rows}.")
            if PADDING in knobs:
                cautions.append(f"The padding of {model} kept the answers, on a sample of your inputs.")
            was_compared = PADDING in knobs and padding_of(served) == OFF  # in batches
            if size and size > 1 >= batch_limit(served) and backend_of(served).is_python and not was_compared:
                advice = f"see that {model} is right for several requests in one execute"
                cautions.append(f"Answers were not compared: {advice}.")
        gain = conclusion.comparison.gain if conclusion.comparison and conclusion.outcome == "gain" else None
        if gain and 1 + gain.high > _WIDE_INTERVAL * (1 + gain.low):
            cautions.append(f"The turns were noisy, so the size of the gain is uncertain: {gain.span}. {LESS_NOISE}")
        refused = (trial.failure for trial in self.failed if trial.failure and trial.failure.kind == "answers")
        cautions += dict.fromkeys(f"A change of padding was ruled out: {failure.detail}." for failure in refused)
        if (shown := conclusion.recommended) and shown.client_bound:
            cautions.append("The client was at its own limit, so the server may do more than these figures show.")
        if shown and self.results.limits.p99_ms and min(each.requests for each in shown.models.values()) < _FEW_FOR_P99:
            cautions.append(f"p99 rests on fewer than {_FEW_FOR_P99} requests; raise --window for a firmer figure.")
        if self._has_gpus:
            cautions.append("The code that reads a GPU has been tested only against a stand-in; compare nvidia-smi.")
        return cautions

    def never_varied(self) -> list[str]:
        """Returns a sentence on the settings that the search could have varied and did not, if there are any."""
        names: dict[str, list[str]] = {}
        for knob, values in tried_values(self.results, self.space).items():
            if not values:
                names.setdefault(", ".join(knob.models), []).append(wording.KNOB_NAMES[knob.name])
        listed = "; ".join(f"{models}: {', '.join(knobs)}" for models, knobs in names.items())
        return [f"These settings were never varied, so the result says nothing about them: {listed}."] * bool(names)

    @property
    def _has_gpus(self) -> bool:
        return any(device.uuid for device in self.results.devices)
