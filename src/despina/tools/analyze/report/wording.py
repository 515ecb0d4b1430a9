"""Figures and configs in words, the same in the terminal and in the report."""

from despina.core.durations import format_duration
from despina.tools.analyze.records import Changes, ConfigTrial, Limits, TrialFailure, TrialMeasurement
from despina.tools.analyze.search.padding import PADDING_NAMES
from despina.tools.analyze.search.space import BATCH, DELAY, INSTANCES, PADDING, THREADS

KNOB_NAMES = {BATCH: "batch size", DELAY: "queue delay", INSTANCES: "instances", THREADS: "threads", PADDING: "padding"}
FAILURES = {
    "load": "did not load",
    "crash": "crashed",
    "hang": "hung",
    "memory": "ran out of memory",
    "errors": "failed requests",
    "answers": "was not shown to keep the answers",
}


def format_size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def format_rate(per_second: float) -> str:
    return f"{per_second:,.{0 if per_second >= 99.95 else 1 if per_second >= 9.995 else 2}f}/s"


def format_latency(milliseconds: float) -> str:
    return format_duration(milliseconds / 1000)


def format_knob_value(knob: str, number: int) -> str:
    if knob == DELAY:
        return f"{number / 1000:g} ms" if number else "none"
    return PADDING_NAMES[number] if knob == PADDING else str(number)


def config(changes: Changes) -> str:
    """Names a config by its changes, as in "embed: batch size 16, instances 2"."""
    parts = []
    for model, knobs in changes.items():
        values = ", ".join(f"{KNOB_NAMES[knob]} {format_knob_value(knob, number)}" for knob, number in knobs.items())
        parts.append(f"{model}: {values}")
    return "; ".join(parts) or "the default config"


def format_outcome(trial: ConfigTrial, given: Limits) -> str:
    """Says in one line how a trial failed, or what it did at its best load."""
    if trial.failure:
        return format_failure(trial.failure).partition("\n")[0].rstrip(":")
    best = given.best_of(trial.measurements)
    rates = " + ".join(format_rate(figures.throughput) for figures in best.models.values())
    load = " + ".join(map(str, best.load.values()))
    text = f"{rates} at concurrency {load}, p99 {format_latency(best.p99_ms)}, {format_size(best.ram_bytes)}"
    return text + " (beyond the limits)" * (given.worst_ratio(best) > 1)


def format_failure(failed: TrialFailure) -> str:
    return f"{FAILURES[failed.kind]}: {failed.detail}"


def limits(given: Limits) -> list[str]:
    """Returns a phrase for each limit that is set."""
    parts = [
        given.p99_ms and f"p99 at most {given.p99_ms:g} ms",
        given.ram_bytes and f"RAM at most {format_size(given.ram_bytes)}",
        given.gpu_bytes and f"at most {format_size(given.gpu_bytes)} on each GPU",
    ]
    return [part for part in parts if part]


def format_breaches(given: Limits, measurement: TrialMeasurement) -> str:
    """Names the figures that break a limit. Empty if none does."""
    found = []
    if given.p99_ms and measurement.p99_ms > given.p99_ms:
        found.append(f"p99 of {format_latency(measurement.p99_ms)}")
    if given.ram_bytes and measurement.ram_bytes > given.ram_bytes:
        found.append(f"{format_size(measurement.ram_bytes)} of RAM")
    if given.gpu_bytes and measurement.gpu_bytes > given.gpu_bytes:
        found.append(f"{format_size(measurement.gpu_bytes)} on a GPU")
    if any(figures.refused for figures in measurement.models.values()):
        found.append("refused requests")
    return " and ".join(found)
