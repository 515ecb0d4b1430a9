"""Runs the rows in rounds. Servers take turns, and only one is ever running."""

import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from bench.figures import Figure, Sample
from bench.process import RunningServer, serving
from bench.rows import COMMON_MODELS, MEMORY_IDLE, MEMORY_LOADED, READY, LoadRow, Row
from bench.servers import Server

SETTLE_S = 0.5
MIB = 1 << 20


@dataclass
class Results:
    samples: dict[Row, dict[str, list[Sample]]]
    """By row, then by server, one a round."""
    versions: dict[str, str] = field(default_factory=dict)


def run_rounds(rows: Sequence[Row], servers: Sequence[Server], rounds: int, seconds: float) -> Results:
    results = Results({row: {server.name: [] for server in servers} for row in rows})
    for number in range(1, rounds + 1):
        # Swapping who goes first keeps a steady drift from favouring either.
        for server in servers if number % 2 else reversed(servers):
            print(f"Round {number} of {rounds}: {server.name}", file=sys.stderr)
            for row, sample in _take_turn(server, rows, seconds, results.versions):
                if row in results.samples:
                    results.samples[row][server.name].append(sample)
    return results


def _take_turn(
    server: Server, rows: Sequence[Row], seconds: float, versions: dict[str, str]
) -> list[tuple[Row, Sample]]:
    load_rows = [row for row in rows if isinstance(row, LoadRow)]
    common_rows = [row for row in load_rows if row.model in COMMON_MODELS]
    other_rows = [row for row in load_rows if row.model not in COMMON_MODELS]
    samples: list[tuple[Row, Sample]] = []

    with serving(server, COMMON_MODELS) as running:
        versions[server.name] = running.get_json("/v2")["version"]
        samples.append((READY, {Figure.TIME_TO_READY: running.seconds_to_ready * 1e3}))
        samples.append((MEMORY_IDLE, _settled_memory(running)))
        samples.extend(_run_loads(server, running, common_rows, seconds))
        samples.append((MEMORY_LOADED, _settled_memory(running)))

    # In a server of their own, so that a framework that only one side loads isn't in its memory figure.
    if other_rows:
        with serving(server, list(dict.fromkeys(row.model_for(server) for row in other_rows))) as running:
            samples.extend(_run_loads(server, running, other_rows, seconds))
    return samples


def _run_loads(
    server: Server, running: RunningServer, rows: Sequence[LoadRow], seconds: float
) -> Iterator[tuple[Row, Sample]]:
    for row in rows:
        print(f"  {row.name}", file=sys.stderr)
        yield row, row.load.run(running, row.model_for(server), seconds)


def _settled_memory(running: RunningServer) -> Sample:
    time.sleep(SETTLE_S)
    return {Figure.MEMORY: running.pss_bytes() / MIB}
