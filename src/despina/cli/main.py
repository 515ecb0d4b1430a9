"""The `despina` command."""

import sys
from collections.abc import Sequence

import despina
from despina.core.errors import quote

_USAGE = """\
usage: despina serve --model-repository DIR [flags]

An inference server for Triton model repositories.

commands:
  serve      serve models over HTTP and gRPC; see `despina serve --help`

Flags without a command mean `serve`, so a link named tritonserver runs existing launch scripts."""


def main(arguments: Sequence[str] | None = None) -> int:
    given = list(sys.argv[1:] if arguments is None else arguments)
    if given in (["--help"], ["-h"]):
        print(_USAGE)
        return 0
    if given == ["--version"]:
        print(f"despina {despina.__version__}")
        return 0
    if given and (given[0] == "serve" or given[0].startswith("-")):
        from despina.cli import serve  # each command pays only for its own imports

        return serve.main(given[given[0] == "serve" :])
    print(f"despina: there is no command {quote(given[0])}\n\n{_USAGE}" if given else _USAGE, file=sys.stderr)
    return 2
