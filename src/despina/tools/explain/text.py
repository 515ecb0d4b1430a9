"""A server's report, for a terminal."""

import collections
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from despina.core.durations import format_duration
from despina.core.errors import counted
from despina.tools.terminal import printable, table

_BAR_COLUMNS = 30
_CLOSED_BY = {
    "full": "were full",
    "preferred_size": "had a preferred size",
    "delay": "waited out the delay",
    "shapes": "left requests of other shapes waiting",
    "lengths": "left out requests that needed too much padding",
    "none_waiting": "took all that was waiting",
}


def print_report(out: Console, report: dict[str, Any], is_of_one: bool) -> None:
    """Prints each model's figures, then the advice. In a whole server's report, idle models share one line."""
    models = report["models"]
    told = [model for model in models if is_of_one or _has_had_work(model) or model["state"] == "UNAVAILABLE"]
    for model in told:
        _print_model(out, model)
    if idle := [printable(model["name"]) for model in models if model not in told]:
        out.print(f"No requests yet: {', '.join(dict.fromkeys(idle))}\n")
    if not report["advice"]:
        out.print(_why_no_advice(models))
        return
    out.print("What would help, the safest and likeliest first", style="bold")
    for rank, advice in enumerate(report["advice"], 1):
        title = Text(printable(f"{rank}. {advice['model']}: {advice['title']}"), style="bold yellow")
        out.print()
        failures, seconds = advice.get("failures_at_stake"), format_duration(advice["seconds_at_stake"])
        out.print(title, f"(at stake: {counted(failures, 'failed request') if failures else f'{seconds} a request'})")
        _print_indented(out, advice["why"], 3)
        for change in advice["config"]:
            _print_indented(out, f"# {change['model']}/config.pbtxt", 5, "dim")
            for line in change["lines"].split("\n"):
                out.print(f"     {printable(line)}", style="green", soft_wrap=True)


def _has_had_work(model: dict[str, Any]) -> bool:
    return "now" in model and bool(model["measured"] or model["now"]["running_seconds"] or model["now"]["waiting"])


def _why_no_advice(models: list[dict[str, Any]]) -> str:
    if not any("now" in model for model in models):
        return "No advice, since no model is loaded."
    if not any(map(_has_had_work, models)):
        return "Send it traffic, as with `despina perf MODEL`."
    if not any(model.get("measured") and model["measured"]["enough_for_advice"] for model in models):
        return "No advice yet, since too few requests have succeeded."
    if any(model.get("latest_failure") and not model.get("is_shadow") for model in models):
        return "No advice on speed, but requests have failed."
    return "No advice: nothing stands out."


def _print_model(out: Console, model: dict[str, Any]) -> None:
    version = f" version {model['version']}" if "version" in model else ""
    version += ", the shadow" if model.get("is_shadow") else ""
    about = _placement(model) if "backend" in model else model["state"].lower().replace("_", " ")
    out.print(Text(printable(model["name"]) + version, style="bold"), printable(f"({about})"))
    for line in filter(None, (model.get("reason"), model.get("summary"))):
        _print_indented(out, line)
    if measured := model.get("measured"):
        if measured["time"]:
            _print_time_table(out, measured)
        for note in _notes(model, measured):
            _print_indented(out, note)
    out.print()


def _print_time_table(out: Console, measured: dict[str, Any]) -> None:
    parts = table("  Where", "Time", "Share")
    if out.is_terminal:
        parts.add_column()
    for part in measured["time"]:
        share, label = part["seconds"] / measured["latency_seconds"]["mean"], part["part"]
        if "model" in part:
            count = f"{part['count']:.3g}"
            calls = f"{count} call{'s' * (count != '1')} to"
            label = f"{'step' if label == 'step' else calls} {part['model']}"
            if [each.get("model") for each in measured["time"]].count(part["model"]) > 1:
                label += f" ({part['position'] + 1})"
        bar = [Text("█" * round(share * _BAR_COLUMNS), style="cyan")] * out.is_terminal
        parts.add_row(f"  {printable(label)}", format_duration(part["seconds"]), f"{share:.0%}", *bar)
    out.print(parts)


def _placement(model: dict[str, Any]) -> str:
    """Says what a model runs on: its backend, devices and workers, or its number of steps."""
    if model["steps"]:
        return f"an ensemble of {len(model['steps'])} steps"
    instances = model["instances"]
    places = collections.Counter(
        f"GPU {each['gpu']}" if each["gpu"] is not None else "CPU" if each["kind"] == "CPU" else "its own choice"
        for each in instances
    )
    workers = ", ".join(map(str, dict.fromkeys(each["pid"] for each in instances)))
    where = ", ".join(f"{count} on {place}" for place, count in places.items())
    group = f"; worker group {model['worker_group']}" if model["worker_group"] else ""
    return f"{model['backend']}; " + (f"{where}; pid {workers}{group}" if instances else "no instance is up")


def _notes(model: dict[str, Any], measured: dict[str, Any]) -> Iterator[str]:
    """Yields the sentences about a model's traffic, batches, utilization, queue and restarts."""
    latency, ago = measured["latency_seconds"], measured["ended_seconds_ago"]
    if measured["requests"]:
        yield (
            f"{counted(measured['requests'], 'request')} in {format_duration(measured['seconds'])}"
            + (f", ending {format_duration(ago)} ago" if ago > 5 else "")
            + f": {measured['requests_per_second']:,.1f} a second, "
            f"median {format_duration(latency['p50'])}, p99 {format_duration(latency['p99'])}."
        )
    if measured["failures"]:
        yield f"{counted(measured['failures'], 'request')} failed; refused for overload: {measured['refusals']:,}."
    failure = model.get("latest_failure") or {}
    if message := failure.get("message") or failure.get("cause"):
        yield f"The latest failure: {message}"
    if measured["cache_hits"]:
        yield f"{measured['cache_hits']:,} were answered from the cache."
    if (parts := measured.get("parts_per_request", 1)) >= 1.05:
        yield f"A request ran in {parts:.1f} parts on average, and is timed by the last to end."
    if measured["calls_overlap"]:
        yield "Calls overlap, and split the time between them."
    reasons = [
        f"{share:.0%} {_CLOSED_BY.get(why, why)}"
        for why, share in measured["batches_closed_by"].items()
        if share >= 0.005
    ]
    if model["batching"] == "sequence":
        yield f"Batches held the requests of {measured['batch_size']:.1f} sequences."
    elif reasons:
        yield f"Batches held {measured['batch_size']:.1f} of {model['max_batch_size']} rows: {', '.join(reasons)}."
    elif measured["requests"] and not model["steps"]:
        yield f"Dynamic batching is off. Executions held {measured['batch_size']:.1f} rows."
    if measured["busy_share"]:
        cpu = measured["cpu"]
        cores = (
            f"; workers used {cpu['cores_used']:.1f} cores, and waited for {cpu['cores_awaited']:.1f}" if cpu else ""
        )
        slots = model.get("max_concurrent_batches", 1)
        subject = f"Each instance's {slots} slots for batches" if slots > 1 else "Instances"
        yield f"{subject} were busy {measured['busy_share']:.0%} of the time{cores}."
    if waiting := model["now"]["waiting"]:
        yield f"In the queue now: {counted(waiting, 'request')}."
    if model["restarts"]:
        yield f"Workers have been restarted {counted(model['restarts'], 'time')}; the server's log says why."


def _print_indented(out: Console, text: str, columns: int = 2, style: str = "") -> None:
    out.print(Padding(Text(printable(text), style=style), (0, 0, 0, columns), expand=False))
