"""`despina sagemaker`: the `serve` command of a SageMaker container."""

import sys
from collections.abc import Sequence

from despina.cli.serve import run
from despina.deploy.sagemaker import read_environment

_HELP = """\
usage: despina sagemaker [serve] [flags of `despina serve`]

Serves /opt/ml/model as SageMaker expects, or with SAGEMAKER_MULTI_MODEL=true the archives that the platform loads.
It reads the SAGEMAKER_* variables that Triton's container does. --sagemaker-root DIR stands in for /opt/ml."""


def main(arguments: Sequence[str]) -> int:
    if {"--help", "-h"} & set(arguments):
        print(_HELP)
        return 0
    try:
        # The platform runs a container with this one argument.
        options = read_environment(arguments[1:] if list(arguments[:1]) == ["serve"] else arguments)
    except ValueError as error:
        print(f"despina: {error}", file=sys.stderr)
        return 1
    return run(options)
