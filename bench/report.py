"""The results as a Markdown table, or as JSON with every round's figures."""

import json
import os
import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import median

import psutil

from bench.figures import Figure, Ratio, Sample
from bench.rounds import Results
from bench.rows import Row
from bench.servers import BASELINE, SUBJECT

ByServer = Mapping[str, Sequence[Sample]]

_FORMATS = {
    Figure.THROUGHPUT: "{:,.0f}/s",
    Figure.CPU: "{:,.0f} µs CPU",
    Figure.LATENCY: "{:,.0f} µs latency",
    Figure.TIME_TO_READY: "{:,.0f} ms",
    Figure.MEMORY: "{:,.0f} MiB",
}
_TIMES = "\N{MULTIPLICATION SIGN}"


def as_markdown(results: Results, rounds: int, seconds: float) -> str:
    servers = list(next(iter(results.samples.values())))
    compared = SUBJECT in servers and BASELINE in servers
    header = ["Work", *(server.title() for server in servers)]
    if compared:
        header += [f"{SUBJECT.title()} / {BASELINE.title()} (range)", "Target", "Result"]
    table = [header, ["---"] * len(header)]
    for row, by_server in results.samples.items():
        cells = [row.label, *(_medians(row, by_server[server]) for server in servers)]
        table.append(cells + _comparison(row, by_server) if compared else cells)
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    return "\n".join(
        [
            *(f"| {' | '.join(cells)} |" for cells in table),
            "",
            f"Medians of {rounds} round{'s' if rounds > 1 else ''}, each load about {seconds:g} s. "
            "CPU is a request's, in the server's whole process tree.",
            f"Machine, shared by server and client: {_machine()}.",
            f"Versions: {versions}.",
        ]
    )


def as_json(results: Results, rounds: int, seconds: float) -> str:
    rows = {}
    for row, by_server in results.samples.items():
        ratio = _ratio(row, by_server)
        rows[row.name] = {
            "label": row.label,
            "figure": row.figure.value,
            "ratio": ratio and asdict(ratio),
            "target": row.target,
            "met": ratio.meets(row.target, row.figure) if ratio and row.target else None,
            "samples": {
                server: [{figure.value: value for figure, value in sample.items()} for sample in samples]
                for server, samples in by_server.items()
            },
        }
    report = {"machine": _machine(), "versions": results.versions, "rounds": rounds, "seconds": seconds, "rows": rows}
    return json.dumps(report, indent=2) + "\n"


def _medians(row: Row, samples: Sequence[Sample]) -> str:
    """The row's own figure, then the others in brackets."""
    texts = {figure: _FORMATS[figure].format(median(sample[figure] for sample in samples)) for figure in samples[0]}
    return texts.pop(row.figure) + "".join(f" ({text})" for text in texts.values())


def _ratio(row: Row, by_server: ByServer) -> Ratio | None:
    if SUBJECT in by_server and BASELINE in by_server:
        return Ratio.between(by_server[SUBJECT], by_server[BASELINE], row.figure)
    return None


def _comparison(row: Row, by_server: ByServer) -> list[str]:
    ratio = Ratio.between(by_server[SUBJECT], by_server[BASELINE], row.figure)
    measured = f"{ratio.median:.2f}{_TIMES} ({ratio.low:.2f} to {ratio.high:.2f})"
    if row.target is None:
        return [measured, "none", ""]
    target = f"{'≥' if row.figure.higher_is_better else '≤'} {row.target:.2g}{_TIMES}"
    return [measured, target, "met" if ratio.meets(row.target, row.figure) else "**missed**"]


def _machine() -> str:
    model = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"{psutil.virtual_memory().total / (1 << 30):.0f} GiB, {platform.system()} {platform.release()}"
    )
