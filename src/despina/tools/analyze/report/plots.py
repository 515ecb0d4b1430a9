"""The report's charts, as SVG. No name or message from outside is drawn: those stay in the page, as text."""

import io
import re
from collections.abc import Sequence

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from despina.core.limits import MIB
from despina.tools.analyze.records import Changes, ConfigTrial
from despina.tools.analyze.report.answer import AnalysisReport
from despina.tools.analyze.search.paired_comparison import PairedComparison

_DEFAULT, _CHOSEN, _OTHER, _LIMIT = "#d97706", "#2563eb", "#9ca3af", "#b91c1c"
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _OTHER,
    "axes.grid": True,
    "grid.color": "#eceef1",
    "legend.frameon": False,
}
_in_fixed_style = matplotlib.style.context(["default", _STYLE])  # whatever the user's matplotlibrc says


@_in_fixed_style
def plot_latency_curves(answer: AnalysisReport, model: str) -> str:
    """Plots a model's throughput against its latency, as the number of clients rises."""
    axes = _new_axes("p99 latency (ms)", "inferences a second")
    trials = [trial for trial in answer.results.trials if not (trial.alone or trial.failure)]
    highlighted = _highlighted_configs(answer)
    drawn = [changes for changes, _, _ in highlighted]
    others = [each.models[model] for trial in trials if trial.changes not in drawn for each in trial.measurements]
    if others:
        x, y = [each.p99_ms for each in others], [each.throughput for each in others]
        axes.scatter(x, y, s=14, color=_OTHER, alpha=0.7, linewidths=0, label="other configs")
    for changes, label, colour in highlighted:
        own = ConfigTrial.typical_by_load(trial for trial in trials if trial.changes == changes)
        line = sorted((each.models[model] for each in own), key=lambda each: each.concurrency)
        if line:
            x, y = [each.p99_ms for each in line], [each.throughput for each in line]
            axes.plot(x, y, "o-", color=colour, label=label, ms=4)
        for each in line:
            text, at = str(each.concurrency), (each.p99_ms, each.throughput)
            axes.annotate(text, at, (0, 5), textcoords="offset points", ha="center", color=colour, size=8)
    if limit := answer.results.limits.p99_ms:
        axes.axvline(limit, color=_LIMIT, linestyle="--", linewidth=1, label="limit")
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)) if high > 5 * low else MaxNLocator(5))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    return _to_inline_svg(axes)


@_in_fixed_style
def plot_turns(answer: AnalysisReport, paired: PairedComparison) -> str:
    """Plots the throughput of the default and the rival in each round of their comparison."""
    axes = _new_axes("turn", _throughput_label(answer))
    for side, (_, label, colour) in zip((paired.default, paired.rival), _highlighted_configs(answer), strict=True):
        values = [each.throughput for each in side.turns[: paired.rounds]]
        axes.plot(range(1, len(values) + 1), values, "o-", color=colour, label=label, ms=4)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _to_inline_svg(axes)


@_in_fixed_style
def plot_memory(answer: AnalysisReport, on_gpu: bool) -> str:
    """Plots throughput against peak memory, with each config at its best load."""
    limits = answer.results.limits
    axes = _new_axes(f"peak {'GPU memory' if on_gpu else 'RAM'} (MiB)", _throughput_label(answer))
    trials = [trial for trial in answer.results.trials_for("search", "sweep") if not trial.failure]
    highlighted = _highlighted_configs(answer)

    def draw(chosen: Sequence[ConfigTrial], label: str, colour: str, size: int) -> None:
        if found := [limits.best_of(trial.measurements) for trial in chosen]:
            used = [(each.gpu_bytes if on_gpu else each.ram_bytes) / MIB for each in found]
            axes.scatter(used, [each.throughput for each in found], size, colour, label=label, linewidths=0)

    drawn = [changes for changes, _, _ in highlighted]
    draw([trial for trial in trials if trial.changes not in drawn], "other configs", _OTHER, 20)
    for changes, label, colour in highlighted:
        draw([trial for trial in trials if trial.changes == changes], label, colour, 36)
    if limit := limits.gpu_bytes if on_gpu else limits.ram_bytes:
        axes.axvline(limit / MIB, color=_LIMIT, linestyle="--", linewidth=1, label="limit")
    axes.set_xlim(0, 1.05 * axes.get_xlim()[1])
    return _to_inline_svg(axes)


def _highlighted_configs(answer: AnalysisReport) -> list[tuple[Changes, str, str]]:
    """Returns the changes, label and colour of the default config, and of the rival if one was compared."""
    paired = answer.conclusion.comparison
    label = "recommended" if answer.conclusion.changes else "rival"
    return [({}, "default", _DEFAULT), *([(paired.changes, label, _CHOSEN)] if paired else [])]


def _throughput_label(answer: AnalysisReport) -> str:
    return "inferences a second" + ", geometric mean" * (len(answer.results.models) > 1)


def _new_axes(across: str, up: str) -> Axes:
    axes = Figure(figsize=(5.6, 3.5), layout="constrained").add_subplot()
    axes.set(xlabel=across, ylabel=up, axisbelow=True)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    return axes


def _to_inline_svg(axes: Axes) -> str:
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, fontsize=9, columnspacing=1, handletextpad=0.4)
    text = io.StringIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = text.getvalue()
    # Its style sheet would apply to the whole page, and its groups' ids would repeat there.
    return re.sub(r'<style.*?</style>|(?<=<g) id="[^"]*"', "", svg[svg.index("<svg") :], flags=re.DOTALL)
