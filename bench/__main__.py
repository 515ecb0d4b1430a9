"""Run Despina and the real Triton in alternation, check their answers, and print the ratios."""

import argparse
import platform
import signal
import sys
from importlib.metadata import version
from pathlib import Path

from bench import h2load, report
from bench.errors import BenchError
from bench.rounds import run_rounds
from bench.rows import ROWS, select_rows
from bench.servers import SERVERS

# CPU time is counted in ticks of 10 ms, so a shorter load would be mostly rounding.
MIN_SECONDS = 0.2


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
        default=[row.name for row in ROWS],
        help="run the rows whose name has these words, such as `tiny`, `tiny-32` or `image-grpc`",
    )
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=list(SERVERS), help="default: all")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each server takes (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=1.5, help="length of each load (default: %(default)s)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every round's figures to FILE")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or not arguments.seconds >= MIN_SECONDS:
        parser.error(f"--rounds must be at least 1, and --seconds at least {MIN_SECONDS}")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: there is no folder {arguments.json.parent}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    # Unwind as on Ctrl-C, so that the running server is stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        rows = select_rows(arguments.only)
        tools = {
            "h2load": h2load.version(),
            "tritonclient": version("tritonclient"),
            "Python": platform.python_version(),
        }
        servers = [prepare() for name, prepare in SERVERS.items() if name in arguments.servers]
        results = run_rounds(rows, servers, arguments.rounds, arguments.seconds)
    except BenchError as error:
        sys.exit(f"bench: {error}")
    except KeyboardInterrupt:
        sys.exit("bench: interrupted")
    results.versions |= tools
    print(report.as_markdown(results, arguments.rounds, arguments.seconds))
    if arguments.json:
        arguments.json.write_text(report.as_json(results, arguments.rounds, arguments.seconds))


if __name__ == "__main__":
    main()
