"""Runs a workload on Despina and on another server in turn, and checks both sides' answers."""

import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum
from itertools import count
from pathlib import Path

from bench.figures import Figure, Sample
from bench.frameworks.llm import FOLDER, MODEL
from bench.llm_servers import llama_cpp
from bench.llm_servers.agreement import Fp32Reference
from bench.llm_servers.client import Completion
from bench.llm_servers.workloads import Workload
from bench.models import ModelFolder
from bench.serving.process import RunningServer, serving
from bench.serving.revisions import export_source, has_revision, server_from_source
from bench.serving.servers import LLAMA_CPP, RELEASE, SUBJECT, ServerSpec


class Weights(Enum):
    """How Despina holds the model. The value is its label."""

    INT8 = "int8"
    GGUF = "the Q8_0 file"
    UNQUANTISED = "unquantised"

    def model_folder(self) -> ModelFolder:
        if self is Weights.GGUF:
            return _model_folder(model=str(llama_cpp.model_file("Q8_0")))
        if self is Weights.INT8:
            return _model_folder(model=MODEL, quantization="int8")
        return _model_folder(model=MODEL)


@dataclass(frozen=True)
class LlmComparison:
    """A workload on Despina, against llama.cpp with a type of weights, or else against the release."""

    workload: Workload
    weights: Weights
    llama_cpp_weights: str | None = None

    def obstacle(self) -> str:
        """Returns why the comparison cannot run here, and how to mend that, or "" if it can run."""
        if self.llama_cpp_weights is None:
            return "" if has_revision(RELEASE) else f"it needs a git clone with the commit `{RELEASE}`"
        return "" if llama_cpp.is_installed() else f"it needs llama.cpp, which `{llama_cpp.INSTALL_COMMAND}` compiles"


@dataclass(frozen=True)
class LlmResult:
    """Each side's samples by its name, Despina's first, and llama.cpp's flags if it was the other side."""

    samples: dict[str, list[Sample]]
    settings: str


def compare(server: ServerSpec, comparisons: Sequence[LlmComparison], rounds: int) -> dict[LlmComparison, LlmResult]:
    """Runs the comparisons, with one start of Despina for each form of its weights."""
    reference, numbers = Fp32Reference(), count()
    results = {}
    for weights in dict.fromkeys(each.weights for each in comparisons):
        with serving(server, [weights.model_folder()]) as ours:
            for comparison in (each for each in comparisons if each.weights is weights):
                print(f"llm: {comparison.workload.label}, {weights.value}", file=sys.stderr)
                with _serving_baseline(comparison) as (name, theirs, settings):
                    sides = {SUBJECT: ours.http_address, name: theirs.http_address}
                    samples = take_turns(comparison.workload, sides, rounds, numbers, reference)
                results[comparison] = LlmResult(samples, settings)
    return results


def take_turns(
    workload: Workload, addresses: dict[str, str], rounds: int, numbers: Iterator[int], reference: Fp32Reference
) -> dict[str, list[Sample]]:
    """Runs a round of warm-up and then the timed ones. In each, the servers get the same new prompts, one at a time."""
    samples: dict[str, list[Sample]] = {name: [] for name in addresses}
    answers: dict[str, list[Completion]] = {name: [] for name in addresses}
    for turn in range(1 + rounds):
        number = next(numbers)
        # Swapping who goes first keeps a steady drift from favouring either.
        for name in reversed(addresses) if turn % 2 else addresses:
            sample, completions = workload.run(addresses[name], number)
            if turn:
                samples[name].append(sample)
                answers[name] += completions
    # Only now, since the reference's threads would take the cores from a server.
    agreement = {name: reference.check(name, answers[name]) for name in addresses}
    return {name: [each | {Figure.AGREEMENT: agreement[name]} for each in samples[name]] for name in addresses}


@contextmanager
def _serving_baseline(comparison: LlmComparison) -> Iterator[tuple[str, RunningServer, str]]:
    """Serves the other side during the block. Yields its name, the server, and the flags that won its trial."""
    if weights := comparison.llama_cpp_weights:
        settings = llama_cpp.fastest_settings(weights, comparison.workload)
        with serving(llama_cpp.server(weights, settings), []) as running:
            yield LLAMA_CPP, running, settings
    else:
        with tempfile.TemporaryDirectory(prefix="despina-bench-") as folder:
            release = server_from_source(RELEASE, export_source(RELEASE, Path(folder)))
            with serving(release, [FOLDER]) as running:
                yield RELEASE, running, ""


def _model_folder(**options: str) -> ModelFolder:
    def write(version_folder: Path) -> None:
        (version_folder / "model.yaml").write_text(json.dumps(options))

    return replace(FOLDER, write_weights=write)
