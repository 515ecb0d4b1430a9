"""`despina analyze`: search for the best configs, on servers that it starts."""

import argparse
import math
import re
import signal
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from despina.cli.input_flags import add_input_flags, read_inputs
from despina.core.errors import listing, quote
from despina.engine.options import EngineOptions
from despina.flags import serve
from despina.flags.parsing import choice, flag_adder, flag_group, folder, integer, repository, tool_parser
from despina.tools import perf, terminal
from despina.tools.analyze.records import AnalysisError, Limits

if TYPE_CHECKING:
    from despina.tools.analyze.report.answer import AnalysisReport

_DESCRIPTION = """\
Searches for the batch size, queue delay, padding, instance count, threads and concurrency that give the most
throughput within your limits. It measures real servers on loopback, and claims a gain only if it holds in turns with
the default config. The repository is only read. Run the same command again to go on after an interrupt."""
_EPILOG = """\
examples:
  despina analyze models classifier --p99-ms 50
  despina analyze models encoder --shape input_ids:128 --max-ram 2GiB --time-budget 20m
  despina analyze models detector reader --input-data reader=pages.json    # both on one server

With several models, put MODEL= before a --shape or an --input-data that is for one of them.

exit status: 0 if a config is recommended, even the default; 1 if none is; 2 for wrong usage; 130 if interrupted"""
# The flags of `serve` that bear on how a model runs. The analysis sets the ports, the log and the repository itself.
_SERVE_FLAGS = (
    "--backend-config",
    "--backend-directory",
    "--cpus",
    "--disable-auto-complete-config",
    "--gpu-fallback",
    "--gpu-isolation",
    "--isolation",
    "--max-pending-bytes",
    "--max-queue-seconds",
    "--rate-limit",
    "--rate-limit-resource",
)
_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}
_BYTES = {"mib": 2**20, "gib": 2**30, "mi": 2**20, "gi": 2**30, "mb": 10**6, "gb": 10**9}


def main(arguments: Sequence[str]) -> int:
    began = time.monotonic()
    parser = _make_parser()
    flags = parser.parse_intermixed_args(arguments)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt_once)
    try:
        answer = _run_analysis(flags, read_inputs(parser, flags), _engine_options(parser, flags.serve_flag), began)
    except KeyboardInterrupt:
        problem = "interrupted; the trials so far are saved, and the same command goes on from there"
        return terminal.fail(problem, 130, flags.json)
    except AnalysisError as error:
        return terminal.fail(str(error), error.exit_code, flags.json)
    except OSError as error:
        return terminal.fail(f"cannot use {error.filename or flags.output}: {error.strerror or error}", 1, flags.json)
    from despina.tools.analyze.report import summary

    if flags.json:
        terminal.print_json(summary.as_json(answer))
    else:
        summary.print_summary(answer)
    return 0 if answer.conclusion.recommended else 1


def _run_analysis(
    flags: argparse.Namespace, inputs: perf.Inputs, engine: EngineOptions, began: float
) -> "AnalysisReport":
    try:
        from despina.tools.analyze.analysis import AnalysisRequest, analyze
        from despina.tools.analyze.trials.traffic import Workload
    except ModuleNotFoundError as error:
        raise AnalysisError(f"analyze needs the package {error.name}; run pip install 'despina[analyze]'") from None
    request = AnalysisRequest(
        repository=flags.repository,
        models=list(dict.fromkeys(flags.models)),
        output=flags.output,
        limits=Limits(flags.p99_ms, flags.max_ram, flags.max_gpu_memory),
        workload=Workload(inputs, flags.protocol, flags.window, tuple(flags.pad_inputs)),
        budget=flags.time_budget,
        most_trials=flags.max_trials,
        most_clients=flags.max_concurrency,
        serve_flags=flags.serve_flag,
        engine=engine,
        fresh=flags.fresh,
    )
    with terminal.progress() as say:
        return analyze(request, began, say)


def _interrupt_once(*_: object) -> None:
    """Raises KeyboardInterrupt, and ignores later signals, which could cut short the server's one-second stop."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _make_parser() -> argparse.ArgumentParser:
    parser = tool_parser("analyze", "REPO MODEL [MODEL ...] [options]", _DESCRIPTION, _EPILOG)
    add = flag_adder(parser)
    parser.add_argument("repository", type=_local_repository, metavar="REPO", help="the folder of models")
    text = "the model that gets the requests; several are measured together"
    parser.add_argument("models", nargs="+", metavar="MODEL", help=text)
    add("output", folder, Path("despina-analysis"), "where the report, the configs and the results go", "DIR")
    text = "drop the trials that the output folder has, and start again"
    parser.add_argument("--fresh", action="store_true", help=text)
    parser.add_argument("--json", action="store_true", help="print the answer as JSON")

    add = flag_group(parser, "limits that a config has to keep")
    add("p99-ms", _parse_milliseconds, None, "the 99th percentile of each model's latency", "MS")
    add("max-ram", _parse_size, None, "of the server with all its workers, such as 4GiB", "SIZE")
    add("max-gpu-memory", _parse_size, None, "on each GPU", "SIZE")

    add = flag_group(parser, "the search")
    add("time-budget", _parse_duration, "5m", "for all of it, over all runs, such as 90s or 1h", "TIME")
    add("max-trials", integer(1, 500), 200, "of the search")
    add("max-concurrency", integer(1, 1024), 256, "the most clients of a model")
    add("window", _parse_duration, "1s", "the least time for one measurement", "TIME")
    add("protocol", choice("http", "grpc"), "http", "http (the default) or grpc", "NAME", plain=True)
    add("pad-inputs", str, [], "values to try padding with, as in encoder=tokens:0,mask:0", "[MODEL=]NAME:VALUE,...")
    add("serve-flag", str, [], "for each trial's server, as in --serve-flag=--gpu-fallback=cpu", "FLAG")
    add_input_flags(parser)
    return parser


def _engine_options(parser: argparse.ArgumentParser, given: Sequence[str]) -> EngineOptions:
    """Returns the engine options of the --serve-flag values, or exits if one is wrong or not allowed."""
    if refused := [flag for flag in given if flag.partition("=")[0] not in _SERVE_FLAGS]:
        allowed = ", ".join(_SERVE_FLAGS)
        parser.error(f"--serve-flag does not take {listing(refused)}; it takes {allowed}, as FLAG=VALUE")
    try:
        return serve.parse_options(["--model-repository=.", *given]).engine.with_visible_gpus()
    except ValueError as error:
        parser.error(f"--serve-flag: {error}")


def _local_repository(text: str) -> Path:
    if not isinstance(place := repository(text), Path):
        raise argparse.ArgumentTypeError("expected a folder; copy the models from the object store first")
    return place


def _parse_quantity(text: str, units: dict[str, int], examples: str) -> float:
    """Parses a positive number with one of `units`, and returns it multiplied by that unit's factor."""
    match = re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+) ?([a-z]*)", text.strip().lower())
    if not (match and match[2] in units and 0 < float(match[1]) < 1e9):
        raise argparse.ArgumentTypeError(f"expected {examples}, got {quote(text)}")
    return float(match[1]) * units[match[2]]


def _parse_duration(text: str) -> float:
    return _parse_quantity(text, _SECONDS, "a time above 0, such as 90s, 5m or 1h")


def _parse_size(text: str) -> int:
    return math.ceil(_parse_quantity(text, _BYTES, "a size with its unit, such as 512MiB, 4GiB or 4GB"))


def _parse_milliseconds(text: str) -> float:
    return _parse_quantity(text, {"": 1, "ms": 1}, "milliseconds above 0, such as 50")
