"""Runs the rows in rounds. Servers take turns, and only one is ever running."""

import itertools
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import packages_distributions, version

from bench.features import busy_host, compiled_backend, embedded, perf_agreement, ray_proxy
from bench.figures import Figure, Sample
from bench.frameworks import comparison, embeddings, llm, t5
from bench.frameworks.t5_timing import served_generator, time_pairs
from bench.growth.report import GrowthResults
from bench.llm_servers import comparison as llm_servers
from bench.llm_servers import llama_cpp
from bench.many_models.findings import RowFindings
from bench.models import ModelFolder
from bench.overload.runner import OverloadResults
from bench.rows import (
    COMMON_MODELS,
    MEMORY_IDLE,
    MEMORY_LOADED,
    READY,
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
from bench.serving.process import RunningServer, serving
from bench.serving.servers import BARE, BASELINE, LLAMA_CPP, ONE_LOOP, PEER, REFERENCE, SUBJECT, ServerSpec

SETTLE_S = 0.5
MIB = 1 << 20
# Even, so that each side goes first equally often.
T5_PASSES_PER_ROUND = FRAMEWORK_PAIRS_PER_ROUND = 2


@dataclass
class BenchResults:
    """Everything that a run measured, from which the report is made."""

    samples: dict[BenchRow, dict[str, list[Sample]]]  # by row, then by server: one for each round or pair of turns
    versions: dict[str, str] = field(default_factory=dict)
    overload: OverloadResults = field(default_factory=OverloadResults)
    growth: GrowthResults = field(default_factory=dict)
    many_models: dict[str, RowFindings] = field(default_factory=dict)  # by the row's name
    settings: dict[BenchRow, str] = field(default_factory=dict)  # the peer's settings that won the row's trial
    not_runnable: dict[BenchRow, str] = field(default_factory=dict)  # why, for rows that have no samples
    build: str = ""  # Despina's build in all rows but the interpreted ones, if it ran


def run_rounds(rows: Sequence[BenchRow], servers: Sequence[ServerSpec], rounds: int, seconds: float) -> BenchResults:
    """Measures every row against its baseline, one kind of row after another."""
    results = BenchResults({row: {} for row in rows})
    # First, so that a download that fails wastes no time.
    framework_rows = [row for row in rows if isinstance(row, FrameworkRow | InstancesRow)]
    for row in framework_rows:
        row.model.folder()
    peer_rows = [row for row in rows if isinstance(row, PeerRow)]
    results.versions |= {peer.name: peer.install() for peer in dict.fromkeys(row.comparison.peer for row in peer_rows)}
    by_name = {server.name: server for server in servers}
    if t5_rows := [row for row in rows if isinstance(row, T5Row)]:
        _run_t5(by_name[SUBJECT], t5_rows, rounds, results)
    if other_rows := [row for row in rows if row.baseline == BASELINE]:
        _run_against_triton(servers, other_rows, rounds, seconds, results)
    # Memory before speed, which loads the frameworks here: pages shared with this process would count as half.
    for row in sorted(framework_rows, key=lambda row: isinstance(row, FrameworkRow)):
        _run_framework(by_name[SUBJECT], row, rounds, results)
    if llm_rows := [row for row in rows if isinstance(row, LlmRow)]:
        pairs = llm.compare(by_name[SUBJECT], [row.scenario for row in llm_rows], rounds)
        for llm_row in llm_rows:
            results.samples[llm_row] = dict(
                zip((SUBJECT, BARE), map(list, zip(*pairs[llm_row.scenario], strict=True)), strict=True)
            )
        results.versions |= {package: version(package) for package in ("torch", "transformers")}
    if llm_server_rows := [row for row in rows if isinstance(row, LlamaCppRow | LlmReleaseRow)]:
        _run_llm_servers(by_name[SUBJECT], llm_server_rows, rounds, results)
    for embedder_row in (row for row in rows if isinstance(row, EmbedderRow)):
        print(f"{embedder_row.name}: {SUBJECT} and {BARE} in turn", file=sys.stderr)
        served, bare = zip(*embeddings.compare(by_name[SUBJECT], rounds), strict=True)
        results.samples[embedder_row] = {SUBJECT: [*served], BARE: [*bare]}
        results.versions |= {package: version(package) for package in (SUBJECT, "torch", "sentence-transformers")}
    if embedded_rows := [row for row in rows if isinstance(row, EmbeddedRow)]:
        interfaces = {interface for row in embedded_rows for interface in (row.interface, row.reference)}
        added = embedded.measure(by_name[SUBJECT], interfaces, rounds, seconds)
        for each in embedded_rows:
            results.samples[each] = {SUBJECT: added[each.interface], REFERENCE: added[each.reference]}
    if ray_rows := [row for row in rows if isinstance(row, RayRow)]:
        sides = ray_proxy.measure(by_name[SUBJECT], [row.load for row in ray_rows], rounds, seconds)
        for ray_row in ray_rows:
            results.samples[ray_row] = dict(zip((SUBJECT, REFERENCE), sides[ray_row.load], strict=True))
        results.versions |= {package: version(package) for package in (SUBJECT, "ray")}
    if perf_rows := [row for row in rows if isinstance(row, PerfRow)]:
        tools = perf_agreement.compare(by_name[SUBJECT], [row.case for row in perf_rows], rounds, seconds)
        for perf_row in perf_rows:
            results.samples[perf_row] = dict(zip((SUBJECT, REFERENCE), tools[perf_row.case], strict=True))
        results.versions[SUBJECT] = version(SUBJECT)
    for compiled_row in (row for row in rows if isinstance(row, CompiledRow)):
        print(f"{compiled_row.name}: the compiled backend and Python in turn", file=sys.stderr)
        compiled, in_python = compiled_backend.compare(by_name[SUBJECT], compiled_row.load, rounds, seconds)
        results.samples[compiled_row] = {SUBJECT: compiled, REFERENCE: in_python}
        results.versions[SUBJECT] = version(SUBJECT)
    for batches_row in (row for row in rows if isinstance(row, BatchesRow)):
        print(f"{batches_row.name}: the two setups in turn", file=sys.stderr)
        subject, reference = batches_row.setups.compare(by_name[SUBJECT], rounds, seconds)
        results.samples[batches_row] = {SUBJECT: subject, REFERENCE: reference}
        results.versions[SUBJECT] = version(SUBJECT)
    for polling_row in (row for row in rows if isinstance(row, PollingRow)):
        _run_polling(by_name[SUBJECT], polling_row, rounds, seconds, results)
    for host_row in (row for row in rows if isinstance(row, HostRow)):
        print(f"{host_row.name}: with Despina's and the library's defaults in turn", file=sys.stderr)
        limited, spinning = busy_host.compare(by_name[SUBJECT], host_row.model, host_row.is_busy, rounds, seconds)
        results.samples[host_row] = {SUBJECT: limited, REFERENCE: spinning}
        results.versions |= {package: version(package) for package in (SUBJECT, "torch")}
    for ceiling_row in (row for row in rows if isinstance(row, CeilingRow)):
        print(f"{ceiling_row.name}: with and without I/O workers in turn", file=sys.stderr)
        with_io_workers, one_loop = ceiling_row.ceiling.compare(by_name[SUBJECT], rounds, seconds)
        results.samples[ceiling_row] = {SUBJECT: with_io_workers, ONE_LOOP: one_loop}
        results.versions[SUBJECT] = version(SUBJECT)
    for peer_row in peer_rows:
        _run_peer(by_name[SUBJECT], peer_row, rounds, seconds, results)
    return results


def _run_llm_servers(
    server: ServerSpec, rows: Sequence[LlamaCppRow | LlmReleaseRow], rounds: int, results: BenchResults
) -> None:
    for row in rows:
        if obstacle := row.comparison.obstacle():
            results.not_runnable[row] = obstacle
            del results.samples[row]
    if not (runnable := [row for row in rows if row in results.samples]):
        return
    if any(row.baseline == LLAMA_CPP for row in runnable):
        results.versions[LLAMA_CPP] = llama_cpp.describe_build()
    measured = llm_servers.compare(server, [row.comparison for row in runnable], rounds)
    for row in runnable:
        results.samples[row] = measured[row.comparison].samples
        if settings := measured[row.comparison].settings:
            results.settings[row] = f"`{settings}`"
    results.versions |= {package: version(package) for package in (SUBJECT, "torch", "transformers", "openvino")}


def _run_polling(server: ServerSpec, row: PollingRow, rounds: int, seconds: float, results: BenchResults) -> None:
    print(f"{row.name}: with and without busy polling in turn", file=sys.stderr)
    sleeping = replace(server, command=(*server.command, "--busy-poll-microseconds=0"))
    models, samples = [row.load_row.model, *row.load_row.callees], results.samples[row]
    with serving(server, models) as ours, serving(sleeping, models) as reference:
        sides = [(SUBJECT, ours), (REFERENCE, reference)]
        for number in range(rounds):
            for name, running in reversed(sides) if number % 2 else sides:
                samples.setdefault(name, []).append(row.load_row.load.run(running, row.load_row.model, seconds))
    results.versions[SUBJECT] = version(SUBJECT)


def _run_peer(server: ServerSpec, row: PeerRow, rounds: int, seconds: float, results: BenchResults) -> None:
    print(f"{row.name}: {server.name} and {row.comparison.peer.name} in turn", file=sys.stderr)
    setup = row.comparison.fastest_setup()
    ours, theirs = row.comparison.take_turns(server, setup, rounds, seconds)
    results.samples[row], results.settings[row] = {SUBJECT: ours, PEER: theirs}, setup.description
    results.versions[SUBJECT] = version(SUBJECT)


def _run_framework(server: ServerSpec, row: FrameworkRow | InstancesRow, rounds: int, results: BenchResults) -> None:
    print(f"{row.name}: {server.name} and {row.baseline} in turn", file=sys.stderr)
    if isinstance(row, FrameworkRow):
        pairs = comparison.compare_speed(server, row.model, rounds * FRAMEWORK_PAIRS_PER_ROUND)
    else:
        pairs = [
            (
                comparison.measure_memory(server, row.model, row.instances),
                comparison.measure_memory(server, row.model, 1),
            )
        ]
    results.samples[row] = {SUBJECT: [ours for ours, _ in pairs], row.baseline: [theirs for _, theirs in pairs]}
    framework = packages_distributions()[row.model.framework.package][0]  # such as tensorflow-cpu
    results.versions |= {package: version(package) for package in (SUBJECT, framework)}


def _run_t5(server: ServerSpec, rows: Sequence[T5Row], rounds: int, results: BenchResults) -> None:
    bare = t5.BareT5()
    for row in rows:
        print(f"{row.name}: {server.name} and {BARE} in turn", file=sys.stderr)
        models = [ModelFolder(row.model_name), *bare.parts()]
        with serving(server, models, row.worker_group) as running, served_generator(running, row.model_name) as served:
            results.versions[server.name] = running.version()
            pairs = time_pairs(served, bare.generate, t5.prompts(), rounds * T5_PASSES_PER_ROUND)
        results.samples[row] = {SUBJECT: [ours for ours, _ in pairs], BARE: [theirs for _, theirs in pairs]}


def _run_against_triton(
    servers: Sequence[ServerSpec], rows: Sequence[BenchRow], rounds: int, seconds: float, results: BenchResults
) -> None:
    """Runs the rows that are compared with Triton, with a turn for each server in each round."""
    for number in range(1, rounds + 1):
        # Swapping who goes first keeps a steady drift from favouring either.
        for server in servers if number % 2 else reversed(servers):
            print(f"Round {number} of {rounds}: {server.name}", file=sys.stderr)
            for row, sample in _take_turn(server, rows, seconds, results.versions):
                if row in rows:
                    results.samples[row].setdefault(server.name, []).append(sample)


def _take_turn(
    server: ServerSpec, rows: Sequence[BenchRow], seconds: float, versions: dict[str, str]
) -> list[tuple[BenchRow, Sample]]:
    """Measures the rows once on one server, starting it afresh for each launch mode that they need."""
    load_rows = [row for row in rows if isinstance(row, LoadRow)]
    common_rows = [row for row in load_rows if row.is_on_common_server]
    other_rows = [row for row in load_rows if not row.is_on_common_server]
    samples: list[tuple[BenchRow, Sample]] = []

    if common_rows or {READY, MEMORY_IDLE, MEMORY_LOADED}.intersection(rows):
        with serving(server, COMMON_MODELS) as running:
            versions[server.name] = running.version()
            samples.append((READY, {Figure.TIME_TO_READY: running.seconds_to_ready * 1e3}))
            samples.append((MEMORY_IDLE, _settled_memory(running)))
            samples.extend(_run_loads(server, running, common_rows, seconds))
            samples.append((MEMORY_LOADED, _settled_memory(running)))

    # In servers of their own, so that a framework that only one side loads isn't in its memory figure.
    for launch, worker_group in itertools.product(LaunchMode, (False, True)):
        if served_rows := [row for row in other_rows if (row.launch, row.worker_group) == (launch, worker_group)]:
            models = dict.fromkeys(model for row in served_rows for model in (row.model_for(server), *row.callees))
            with serving(launch.apply(server), list(models), worker_group) as running:
                versions[server.name] = running.version()
                samples.extend(_run_loads(server, running, served_rows, seconds))
    return samples


def _run_loads(
    server: ServerSpec, running: RunningServer, rows: Sequence[LoadRow], seconds: float
) -> Iterator[tuple[BenchRow, Sample]]:
    for row in rows:
        print(f"  {row.name}", file=sys.stderr)
        yield row, row.load.run(running, row.model_for(server), seconds)


def _settled_memory(running: RunningServer) -> Sample:
    time.sleep(SETTLE_S)
    return {Figure.MEMORY: running.pss_bytes() / MIB}
