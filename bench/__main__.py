"""Run Despina and the real Triton (or a bare framework) in alternation, check the answers, print the ratios."""

import argparse
import json
import platform
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from bench import chart, report
from bench.clients import h2load
from bench.clients.loads import RepeatedLoad
from bench.errors import BenchError
from bench.growth.rows import GrowthRow
from bench.many_models.rows import ManyModelsRow
from bench.overload.rows import OverloadRow
from bench.overload.runner import FLOOD_S, run_overload
from bench.rounds import run_rounds
from bench.rows import ROWS, AnyRow, BenchRow, LoadRow, default_rows, select_rows
from bench.serving.servers import BASELINE, PEER, SERVERS, SUBJECT, ServerSpec, build_of

# CPU time is counted in ticks of 10 ms, so a shorter load would be mostly rounding.
MIN_SECONDS = 0.2
MAX_FLOOD_SECONDS = 600


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description=__doc__,
        epilog="A wrong answer makes the exit status 1; a missed target does not. "
        f"The rows are: {', '.join(row.name for row in ROWS)}.",
    )
    parser.add_argument(
        "--only",
        nargs="+",
        metavar="WORDS",
        help="run the rows whose name has these words, such as `tiny`, `tiny-32` or `image-grpc` "
        "(default: all but `peers`, which installs Mosec, LitServe and MLServer)",
    )
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=list(SERVERS), help="default: all")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each server takes (default: %(default)s)")
    parser.add_argument(
        "--seconds",
        type=float,
        default=1.5,
        help="length of each load but those of t5, frameworks, overload, growth and zipf (default: %(default)s)",
    )
    parser.add_argument(
        "--flood-seconds", type=float, default=FLOOD_S, help="length of `overload-flood` (default: %(default)s)"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every round's figures to FILE")
    parser.add_argument(
        "--chart",
        type=Path,
        metavar="FILE",
        help="also draw an .svg or .png; `python -m bench.chart` draws from --json",
    )
    arguments = parser.parse_args()
    if arguments.rounds < 1 or not arguments.seconds >= MIN_SECONDS:
        parser.error(f"--rounds must be at least 1, and --seconds at least {MIN_SECONDS}")
    if not 1 <= arguments.flood_seconds <= MAX_FLOOD_SECONDS:
        parser.error(f"--flood-seconds must be from 1 to {MAX_FLOOD_SECONDS}")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: there is no folder {arguments.json.parent}")
    return arguments


def runs_only_on_despina(row: AnyRow) -> bool:
    """Returns whether Despina is the only server that runs the row."""
    if isinstance(row, OverloadRow):
        return not row.compared
    return isinstance(row, GrowthRow | ManyModelsRow) or row.baseline != BASELINE


def uses_h2load(row: AnyRow) -> bool:
    return isinstance(row, LoadRow) and isinstance(row.load, RepeatedLoad)


def check_build(servers: Sequence[ServerSpec], rows: Sequence[AnyRow]) -> str:
    """Returns Despina's build, or "" if it does not run. Fails now if a row needs a build that is not available."""
    for server in servers:
        if server.name == SUBJECT:
            for launch in {row.launch for row in rows if isinstance(row, LoadRow)}:
                launch.apply(server)
            return build_of(server)
    return ""


def check_chart(file: Path, rows: Sequence[AnyRow], servers: Sequence[str]) -> None:
    """Raises BenchError now, rather than after the long run, if the chart could not be drawn."""
    chart.check_destination(file)
    charted = (BASELINE, PEER) if {SUBJECT, BASELINE} <= set(servers) else (PEER,)
    if not any(isinstance(row, BenchRow) and row.baseline in charted for row in rows):
        raise BenchError("--chart needs a row that is compared with Triton or a peer")


def main() -> None:
    arguments = parse_arguments()
    # Unwind as on Ctrl-C, so that the running server is stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        rows = select_rows(arguments.only) if arguments.only else default_rows()
        if SUBJECT not in arguments.servers:
            rows = [row for row in rows if not runs_only_on_despina(row)]
        if not rows:
            raise BenchError(f"these rows run only on {SUBJECT}; add it to --servers")
        if arguments.chart:
            check_chart(arguments.chart, rows, arguments.servers)
        tools = {
            **({"h2load": h2load.version()} if any(map(uses_h2load, rows)) else {}),
            "onnxruntime": version("onnxruntime"),
            "tritonclient": version("tritonclient"),
            "Python": platform.python_version(),
        }
        wanted = [SUBJECT] if all(map(runs_only_on_despina, rows)) else arguments.servers
        servers = [prepare() for name, prepare in SERVERS.items() if name in wanted]
        build = check_build(servers, rows)
        results = run_rounds(
            [row for row in rows if isinstance(row, BenchRow)], servers, arguments.rounds, arguments.seconds
        )
        overload_rows = [row for row in rows if isinstance(row, OverloadRow)]
        results.overload = run_overload(overload_rows, servers, arguments.flood_seconds)
        for row in rows:
            if isinstance(row, GrowthRow):
                results.growth[row] = row.run(SERVERS[SUBJECT]())
                results.versions[SUBJECT] = version(SUBJECT)
            elif isinstance(row, ManyModelsRow):
                results.many_models[row.name] = row.run(SERVERS[SUBJECT](), arguments.rounds, arguments.seconds)
                results.versions[SUBJECT] = version(SUBJECT)
    except BenchError as error:
        sys.exit(f"bench: {error}")
    except KeyboardInterrupt:
        sys.exit("bench: interrupted")
    results.build = build
    results.versions |= results.overload.versions | tools
    print(report.as_markdown(results, arguments.rounds, arguments.seconds))
    data = report.as_json(results, arguments.rounds, arguments.seconds)
    if arguments.json:
        arguments.json.write_text(data)
    if arguments.chart:
        chart.draw(json.loads(data), arguments.chart)


if __name__ == "__main__":
    main()
