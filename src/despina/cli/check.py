"""`despina check`: find every fault in a model repository, with no server."""

import argparse
import functools
from collections.abc import Sequence

from despina.core.errors import ServingError
from despina.flags import serve
from despina.flags.parsing import flag_adder, integer, seconds, tool_parser
from despina.tools import terminal
from despina.tools.check import output, running
from despina.tools.check.findings import Severity
from despina.tools.check.repository import check_repositories
from despina.tools.check.settings import MOST_GPUS, CheckSettings

_DESCRIPTION = """\
Finds every fault in a model repository, each with its file, line and fix. It needs no server and no GPU.
Models' files are opened as the server opens them. A model.py is read, and not run."""
_EPILOG = """\
examples:
  despina check models
  despina check models --gpus 2 --strict          for a machine with two GPUs; warnings fail too
  despina check models --load-model pipeline      one model, and its steps
  despina check models --import-python --json

The exit code is 0 without errors, 1 with errors, and 2 for wrong usage."""
# They are handed to the server's own parser, so their values mean the same.
_SERVE_FLAGS = {
    "--model-repository": ("REPO", "the same as REPO"),
    "--load-model": ("NAME", "check only this model, with its steps; repeatable"),
    "--model-memory-limit": ("BYTES", "that of on-demand mode; a model whose files exceed it is an error"),
    "--model-idle-secs": ("SECONDS", "that of on-demand mode"),
    "--model-config-name": ("NAME", "prefer each model's configs/NAME.pbtxt to its config.pbtxt"),
    "--model-namespacing": ("BOOL", "let each repository have its own model of a name"),
    "--strict-model-config": ("BOOL", "the old spelling of --disable-auto-complete-config"),
    "--backend-config": ("[BACKEND,]KEY=VALUE", "a setting for one backend, or for all; repeatable"),
    "--backend-directory": ("DIR", "where Python-based backends lie"),
    "--gpu-isolation": ("BOOL", "whether each KIND_GPU instance sees only its own GPU"),
    "--gpu-fallback": ("MODE", "cpu runs a GPU model on the CPU where it cannot have a GPU"),
    "--cache-config": ("CACHE,KEY=VALUE", "the response cache, which is not contacted; repeatable"),
    "--rate-limit": ("MODE", "execution_count turns the rate limiter on"),
    "--rate-limit-resource": ("NAME:COUNT[:DEVICE]", "how many there are of a resource; repeatable"),
}


def main(arguments: Sequence[str]) -> int:
    parser = _make_parser()
    flags = parser.parse_intermixed_args(arguments)
    if not (flags.repositories or flags.model_repository):
        parser.error("give a repository: a folder that holds NAME/VERSION/FILE")
    try:
        server = serve.parse_options(_serve_arguments(flags)).engine
    except ValueError as error:
        parser.error(str(error))
    try:
        settings = CheckSettings(server.with_visible_gpus(), flags.gpus, flags.import_python)
        results = running.run(functools.partial(check_repositories, settings), flags.timeout)
    except ServingError as error:
        return terminal.fail(error.message, as_json=flags.json)
    if flags.json:
        terminal.print_json(output.as_json(results))
    else:
        output.print_results(results)
    counts = output.count_findings(results)
    return int(bool(counts[Severity.ERROR] or (flags.strict and counts[Severity.WARNING])))


def _make_parser() -> argparse.ArgumentParser:
    parser = tool_parser("check", "REPO [REPO ...] [flags]", _DESCRIPTION, _EPILOG)
    add, add_flag = parser.add_argument, flag_adder(parser)
    add("repositories", nargs="*", metavar="REPO", help="a folder of models, or an s3://, gs:// or as:// URL")
    text = "how many GPUs the server will have (default: as many as the configs name)"
    add_flag("gpus", integer(0, MOST_GPUS), None, text)
    text = "import each model.py in a worker and call its auto_complete_config, though not its initialize"
    add("--import-python", action="store_true", help=text)
    add("--strict", action="store_true", help="exit with 1 on warnings too")
    text = "how long a model's file may take to load; 0 for no limit"
    add_flag("timeout", seconds, running.DEFAULT_TIMEOUT, text, "SECONDS")
    add("--json", action="store_true", help="print the result as JSON")
    add = parser.add_argument_group("as for despina serve").add_argument
    for name, (metavar, text) in _SERVE_FLAGS.items():
        add(name, action="append", default=[], metavar=metavar, help=text)
    add("--disable-auto-complete-config", action="store_true", help="take each config as it is written")
    return parser


def _serve_arguments(flags: argparse.Namespace) -> list[str]:
    """Returns the arguments of `despina serve` that would load the same models in the same way."""
    given = [f"--model-repository={each}" for each in flags.repositories]
    given += [f"{name}={value}" for name in _SERVE_FLAGS for value in getattr(flags, name[2:].replace("-", "_"))]
    if flags.model_memory_limit or flags.model_idle_secs:
        given += ["--model-control-mode=on-demand", *["--load-model=*"] * (not flags.load_model)]
    elif flags.load_model:
        given.append("--model-control-mode=explicit")
    return given + ["--disable-auto-complete-config"] * flags.disable_auto_complete_config
