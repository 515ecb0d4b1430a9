"""This tree against a git revision, in many short turns: for differences that `make bench` cannot tell from drift.

Both sides run from source, interpreted.
"""

import argparse
import math
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from bench.errors import BenchError
from bench.figures import Figure, Sample
from bench.many_models.loaded import start_and_ask
from bench.many_models.models import onnx_models
from bench.many_models.rows import ONNX_AT_REST, ONNX_MODELS
from bench.models import BenchModel
from bench.rows import LaunchMode, LoadRow, select_rows
from bench.serving.process import serving
from bench.serving.revisions import export_source, server_from_source
from bench.serving.servers import CHECKOUT, ServerSpec, with_api_key

_TURN_S = 0.3
_PAIRS_PER_START = 4


def compare(
    ours: ServerSpec, theirs: ServerSpec, rows: Sequence[LoadRow], starts: int
) -> list[list[tuple[Sample, Sample]]]:
    """Returns each row's pairs of samples, over several starts of both servers, since speed varies by start."""
    pairs: list[list[tuple[Sample, Sample]]] = [[] for _ in rows]
    for start in range(starts):
        print(f"Start {start + 1} of {starts}", file=sys.stderr)
        for row, taken in zip(rows, pairs, strict=True):
            models = [row.model, *row.callees]
            new, old = (
                with_api_key(side) if row.launch is LaunchMode.WITH_API_KEY else side for side in (ours, theirs)
            )
            with serving(new, models, row.worker_group) as one, serving(old, models, row.worker_group) as other:
                for turn in range(_PAIRS_PER_START):
                    order = (one, other) if turn % 2 else (other, one)
                    samples = {server: row.load.run(server, row.model, _TURN_S) for server in order}
                    taken.append((samples[one], samples[other]))
    return pairs


def compare_starts(
    ours: ServerSpec, theirs: ServerSpec, models: Sequence[BenchModel], starts: int
) -> list[tuple[Sample, Sample]]:
    """Returns pairs of the time to ready and the memory with these models. Only one server runs at a time."""
    pairs = []
    for start in range(starts):
        print(f"Start {start + 1} of {starts}, with {len(models)} models", file=sys.stderr)
        samples = {side.name: start_and_ask(side, models) for side in ((theirs, ours) if start % 2 else (ours, theirs))}
        pairs.append((samples[ours.name], samples[theirs.name]))
    return pairs


def ratio_with_interval(pairs: Sequence[tuple[Sample, Sample]], figure: Figure) -> tuple[float, float, float]:
    """Returns the median of the pairs' ratios, and the ends of its 95% confidence interval."""
    ratios = sorted(ours[figure] / theirs[figure] for ours, theirs in pairs)
    outside = max(math.floor(len(ratios) / 2 - 0.98 * math.sqrt(len(ratios))) - 1, 0)
    return statistics.median(ratios), ratios[outside], ratios[-1 - outside]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.revision", description=__doc__)
    parser.add_argument("revision", help="such as HEAD~1")
    parser.add_argument("--only", nargs="+", default=["tiny-32"], metavar="WORDS", help="default: tiny-32")
    parser.add_argument("--starts", type=int, default=10, help="of both servers, for each row (default: %(default)s)")
    arguments = parser.parse_args()
    try:
        selected = select_rows(arguments.only)
        rows = [row for row in selected if isinstance(row, LoadRow)]
        if not (rows or ONNX_AT_REST in selected) or arguments.starts < 1:
            parser.error(f"choose {ONNX_AT_REST.name} or rows with a load, such as tiny, and at least one start")
        with tempfile.TemporaryDirectory(prefix="despina-bench-") as folder:
            theirs = server_from_source(arguments.revision, export_source(arguments.revision, Path(folder)))
            ours = server_from_source("this tree", CHECKOUT / "src")
            loads = compare(ours, theirs, rows, arguments.starts) if rows else []
            results = {row.label: pairs for row, pairs in zip(rows, loads, strict=True)}
            if ONNX_AT_REST in selected:
                results[ONNX_AT_REST.label] = compare_starts(ours, theirs, onnx_models(ONNX_MODELS), arguments.starts)
    except BenchError as error:
        sys.exit(f"bench: {error}")
    print(f"| Work | Figure | This tree | {arguments.revision} | Ratio | 95% interval |\n{'| --- ' * 6}|")
    for label, pairs in results.items():
        for figure in pairs[0][0]:
            median, low, high = ratio_with_interval(pairs, figure)
            sides = " | ".join(f"{statistics.median(pair[side][figure] for pair in pairs):,.0f}" for side in (0, 1))
            print(f"| {label} | {figure.value} | {sides} | {median:.3f} | {low:.3f} to {high:.3f} |")


if __name__ == "__main__":
    main()
