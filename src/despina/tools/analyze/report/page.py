"""The HTML report: one file, with no script, which asks the network for nothing."""

import difflib
from pathlib import Path

import jinja2

import despina
from despina.core.errors import counted
from despina.tools.analyze.report import plots, wording
from despina.tools.analyze.report.answer import AnalysisReport, Table
from despina.tools.analyze.report.search_tables import rank_configs, tried_values

_TEMPLATE = Path(__file__).with_name("report.html")


def render(answer: AnalysisReport) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    page: str = environment.from_string(_TEMPLATE.read_text("utf-8")).render(
        answer=answer,
        conclusion=answer.conclusion,
        results=answer.results,
        wording=wording,
        counted=counted,
        version=despina.__version__,
        charts=_draw_charts(answer),
        differences={name: _config_diff(answer, name) for name in answer.conclusion.changes},
        configs=_configs_table(answer),
        ranges=_tried_values_table(answer),
    )
    return page


def _draw_charts(answer: AnalysisReport) -> list[tuple[str, str, str]]:
    """Returns the title, caption and SVG of each chart."""
    results, paired, charts = answer.results, answer.conclusion.comparison, []
    if all(trial.failure for trial in results.trials_for("search")):
        return []
    if paired and paired.rounds:
        caption = "Measured in alternation after the search, so that a drift of the machine meets both alike."
        charts.append(("Does the gain hold?", caption, plots.plot_turns(answer, paired)))
    for model in results.models:
        caption = "Up and to the left is better. The number at a point is its concurrency."
        charts.append((f"Throughput and latency of {model}", caption, plots.plot_latency_curves(answer, model)))
    caption = "A point for each trial, at its best concurrency."
    charts.append(("What it costs in RAM", caption, plots.plot_memory(answer, on_gpu=False)))
    if any(each.gpu_bytes for trial in results.trials for each in trial.measurements):
        charts.append(("What it costs on the fullest GPU", caption, plots.plot_memory(answer, on_gpu=True)))
    return charts


def _config_diff(answer: AnalysisReport, model: str) -> list[str]:
    before, after = answer.originals.get(model, ""), answer.configs[model]
    lines = difflib.unified_diff(before.splitlines(), after.splitlines(), lineterm="", n=0)
    return [line for line in list(lines)[2:] if not line.startswith("@@")]


def _configs_table(answer: AnalysisReport) -> Table:
    headings, rows = answer.figure_headings(), []
    for each in rank_configs(answer.results, answer.conclusion):
        cells = answer.figure_cells(each.measurement) if each.measurement else ["-"] * len(headings)
        rows.append([wording.config(each.changes), each.verdict, each.evidence, *cells])
    return [["Config", "Verdict", "Measured in", *headings], *rows]


def _tried_values_table(answer: AnalysisReport) -> Table:
    rows = []
    for knob, tried in tried_values(answer.results, answer.space).items():
        if tried:
            default, *values = (wording.format_knob_value(knob.name, value) for value in (knob.default, *tried))
            rows.append([", ".join(knob.models), wording.KNOB_NAMES[knob.name], default, "; ".join(values)])
    return [["Model", "Setting", "Default", "Also tried"], *rows] if rows else []
