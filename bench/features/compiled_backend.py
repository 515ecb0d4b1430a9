"""Compares `tiny` with the same arithmetic in the example of a compiled backend."""

import subprocess
from dataclasses import replace
from pathlib import Path

from bench.clients.loads import VariedLoad
from bench.errors import BenchError
from bench.figures import Sample
from bench.models import TINY, WORKLOADS
from bench.serving.process import serving
from bench.serving.servers import CHECKOUT, ServerSpec


def _compile_example(version_folder: Path) -> None:
    source, headers = CHECKOUT / "examples/compiled_backend/scale.cc", CHECKOUT / "src/despina/sdk/c/include"
    library = version_folder / "libtriton_scale.so"
    try:
        subprocess.run(["c++", "-O2", "-shared", "-fPIC", f"-I{headers}", source, "-o", library], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BenchError(f"the `compiled` rows need a C++ compiler: {error}") from None


_CONFIG = (WORKLOADS / TINY.name / "config.pbtxt").read_text().replace('"python"', '"scale"')
COMPILED_TINY = replace(TINY, name="scale", backend="scale", config=_CONFIG, write_weights=_compile_example)


def compare(server: ServerSpec, load: VariedLoad, rounds: int, seconds: float) -> tuple[list[Sample], list[Sample]]:
    """Returns each round's sample of the compiled model, and of `tiny`. They take turns on one server."""
    samples: tuple[list[Sample], list[Sample]] = [], []
    sides = list(zip((COMPILED_TINY, TINY), samples, strict=True))
    with serving(server, [COMPILED_TINY, TINY]) as running:
        for number in range(rounds):
            for model, taken in reversed(sides) if number % 2 else sides:
                taken.append(load.run(running, model, seconds))
    return samples
