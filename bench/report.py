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
from bench.growth import report as growth_report
from bench.many_models import findings
from bench.overload import report as overload_report
from bench.rounds import BenchResults
from bench.rows import (
    BatchesRow,
    BenchRow,
    CeilingRow,
    CompiledRow,
    EmbeddedRow,
    EmbedderRow,
    FrameworkRow,
    HostRow,
    InstancesRow,
    LaunchMode,
    LlamaCppRow,
    LlmReleaseRow,
    LlmRow,
    LoadRow,
    PeerRow,
    PerfRow,
    PollingRow,
    RayRow,
    T5Row,
)
from bench.serving.servers import BARE, BASELINE, LLAMA_CPP, RELEASE, SUBJECT

ByServer = Mapping[str, Sequence[Sample]]

_FORMATS = {
    Figure.THROUGHPUT: "{:,.0f}/s",
    Figure.TOKENS: "{:,.1f} tokens/s",
    Figure.FIRST_TOKEN: "{:,.0f} ms to the first token",
    Figure.BETWEEN_TOKENS: "{:,.0f} ms between",
    Figure.FIRST_TURN: "{:,.0f} ms in the first turn",
    Figure.CACHED: "{:,.0f} tokens cached",
    Figure.AGREEMENT: "{:.1f}% as FP32",
    Figure.CPU: "{:,.0f} µs CPU",
    Figure.LATENCY: "{:,.0f} µs latency",
    Figure.ADDED: "{:,.0f} µs added",
    Figure.TIME_PER_PROMPT: "{:,.0f} ms",
    Figure.TIME_PER_REQUEST: "{:,.1f} ms",
    Figure.TIME_TO_READY: "{:,.0f} ms",
    Figure.MEMORY: "{:,.0f} MiB",
    Figure.BATCH_SIZE: "batches of {:.1f}",
    Figure.LOOP_BUSY: "a loop {:.0f}% busy",
    Figure.LOOP_CEILING: "a loop's ceiling {:,.0f}/s",
}
_TIMES = "\N{MULTIPLICATION SIGN}"
_FRAMEWORK_NOTES: dict[type[BenchRow], str] = {
    FrameworkRow: "Bare is the framework alone, on the same batches and one thread. The two sides take turns of two "
    "batches; the ratio is the median over those pairs.",
    EmbedderRow: "Bare is sentence-transformers' `encode` on the whole list, of 640 sentences of 4 to 40 words. Every "
    "vector must agree within 0.0001.",
    InstancesRow: "The whole process tree, after a burst of requests, measured once.",
    LlmRow: "Bare is transformers' `generate`, for one request after another, with the same dtype and threads. "
    "The texts must be equal.",
    LlamaCppRow: "Both servers have the same threads and get the same streamed requests, in turn. llama.cpp has the "
    "settings that were fastest in a trial for that row. The percentage is of the tokens that FP32 chooses too.",
    LlmReleaseRow: f"Despina on PyTorch, as in a default install, against its source at the commit `{RELEASE}`.",
    EmbeddedRow: "One call at a time to `mlp`, with the model on a thread. Added is a call's mean time less that of "
    "bare ONNX Runtime in the same round.",
    RayRow: "One tritonclient, and one replica on the proxy's node. The reference is a plain `despina serve`.",
    PerfRow: "The reference is NVIDIA's perf_analyzer. The two take turns, with the same flags, on one Despina server "
    "whose model sleeps for the stated time on each of four instances. The latency is the median.",
    CompiledRow: "`scale` is the C++ backend of the examples, with `tiny`'s config. The reference is `tiny`.",
    BatchesRow: "The reference is the same model without the parameter, or on one instance for `split_batches`. The "
    "two take turns on one server, over gRPC. The time and the batch size are means.",
    PollingRow: "The reference is Despina with `--busy-poll-microseconds=0`.",
    HostRow: "`layers` is 50 small PyTorch layers in a Python model, with one gRPC client, and `numpy_layers` the same "
    "in NumPy. The reference is Despina with the defaults of GNU OpenMP and OpenBLAS.",
    CeilingRow: "Despina has `--io-workers=2`, and One Loop has none. A loop's ceiling is one "
    "second over the CPU that a request takes in the server's own process: its rate if it had a core to itself.",
    PeerRow: "`tiny`, with one model worker on each side. Each peer has the settings that were fastest in a trial for "
    "that row, and Despina its defaults and `tiny`'s config. Despina gets JSON where the peer does.",
}


def as_markdown(results: BenchResults, rounds: int, seconds: float) -> str:
    t5: dict[BenchRow, ByServer] = {
        row: by_server for row, by_server in results.samples.items() if isinstance(row, T5Row)
    }
    others = {row: by_server for row, by_server in results.samples.items() if row.baseline == BASELINE}
    lines = []
    if others:
        note = (
            f"Medians of {rounds} round{'s' if rounds > 1 else ''}, each load about {seconds:g} s. "
            "CPU is a request's, in the server's whole process tree. "
            "But for `image`, each request has its own id, values and headers."
        )
        lines += [*_table(others, {}), "", note, ""]
    if t5:
        note = (
            f"Bare is the same loop on ONNX Runtime alone. Each of {len(next(iter(t5.values()))[BARE])} prompts ran "
            "on one side and at once on the other; the ratio is the median over those pairs."
        )
        lines += [*_table(t5, {}), "", note, ""]
    for kind, note in _FRAMEWORK_NOTES.items():
        if samples := {row: by_server for row, by_server in results.samples.items() if isinstance(row, kind)}:
            lines += [*_table(samples, results.settings), "", note, ""]
    if results.not_runnable:
        lines += [*(f"- `{row.name}` is not runnable: {why}." for row, why in results.not_runnable.items()), ""]
    if results.overload.measures:
        lines += [*overload_report.as_lines(results.overload), ""]
    if results.growth:
        lines += [*growth_report.as_lines(results.growth), ""]
    if results.many_models:
        lines += [*findings.as_lines(results.many_models), ""]
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    lines += [f"Machine, shared by server and client: {_describe_machine()}.", f"Versions: {versions}."]
    if results.build:
        exception = any(isinstance(row, LoadRow) and row.launch is LaunchMode.INTERPRETED for row in results.samples)
        lines.append(f"Despina's build: {results.build}{', but for the rows that say interpreted' * exception}.")
    return "\n".join(lines)


def as_json(results: BenchResults, rounds: int, seconds: float) -> str:
    rows = {}
    for row, by_server in results.samples.items():
        ratio = _ratio(row, by_server)
        rows[row.name] = {
            "label": row.label,
            "figure": row.figure.value,
            "baseline": row.baseline,
            "settings": results.settings.get(row),
            "ratio": ratio and asdict(ratio),
            "target": row.target,
            "met": row.is_met(ratio, row.target) if ratio and row.target else None,
            "samples": {
                server: [{figure.value: value for figure, value in sample.items()} for sample in samples]
                for server, samples in by_server.items()
            },
        }
    report = {
        "machine": _describe_machine(),
        "versions": results.versions,
        "build": results.build or None,
        "rounds": rounds,
        "seconds": seconds,
        "rows": rows,
        "not_runnable": {row.name: why for row, why in results.not_runnable.items()},
    }
    others = {
        "overload": overload_report.as_data(results.overload),
        "growth": growth_report.as_data(results.growth),
        "many_models": findings.as_data(results.many_models),
    }
    return json.dumps(report | others, indent=2) + "\n"


def _table(samples: Mapping[BenchRow, ByServer], settings: Mapping[BenchRow, str]) -> list[str]:
    """Returns the lines of a Markdown table for rows that have the same baseline."""
    first_row, servers = next(iter(samples.items()))
    has_verdicts = not isinstance(first_row, PeerRow)
    header = ["Work", *map(_title, servers)]
    if _ratio(first_row, servers):
        header += [f"{_title(SUBJECT)} / {_title(first_row.baseline)} (range)", *["Target", "Result"] * has_verdicts]
    header += ["The peer's settings"] * (first_row in settings)
    table = [header, ["---"] * len(header)]
    for row, by_server in samples.items():
        cells = [row.label, *(_format_medians(row, by_server[server]) for server in servers)]
        ratio = _ratio(row, by_server)
        if ratio:
            cells += [_ratio_text(ratio), *(_verdict_cells(row, ratio) if has_verdicts else ())]
        table.append([*cells, settings[row]] if row in settings else cells)
    return [f"| {' | '.join(cells)} |" for cells in table]


def _title(server: str) -> str:
    return server if server in (LLAMA_CPP, RELEASE) else server.title()


def _format_medians(row: BenchRow, samples: Sequence[Sample]) -> str:
    """Formats the medians of the samples: the row's own figure, then the others in brackets."""
    texts = {figure: _FORMATS[figure].format(median(sample[figure] for sample in samples)) for figure in samples[0]}
    return texts.pop(row.figure) + "".join(f" ({text})" for text in texts.values())


def _ratio(row: BenchRow, by_server: ByServer) -> Ratio | None:
    if SUBJECT in by_server and row.baseline in by_server:
        return Ratio.between(by_server[SUBJECT], by_server[row.baseline], row.figure)
    return None


def _ratio_text(ratio: Ratio) -> str:
    return f"{ratio.median:.2f}{_TIMES} ({ratio.low:.2f} to {ratio.high:.2f})"


def _verdict_cells(row: BenchRow, ratio: Ratio) -> list[str]:
    if row.target is None:
        return ["none", ""]
    target = f"{'≥' if row.figure.higher_is_better else '≤'} {row.target:.3g}{_TIMES}"
    if isinstance(row, PerfRow):
        target = f"{1 - row.target:g} to {1 + row.target:g}{_TIMES}"
    return [target, "met" if row.is_met(ratio, row.target) else "**missed**"]


def _describe_machine() -> str:
    model = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"{psutil.virtual_memory().total / (1 << 30):.0f} GiB, {platform.system()} {platform.release()}"
    )
