"""Mixed traffic against a server of its own, with worker kills, reloads, cancellations and disconnects."""

import argparse
import functools
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path

from tests.soak.report import report
from tests.soak.run import Soak


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10, help="after a warm-up of a tenth as long (default: 10)")
    parser.add_argument("--seed", type=int, help="fixes what is sent and done, but not the timing (default: random)")
    options = parser.parse_args(arguments)
    if not 0 < options.minutes < float("inf"):
        parser.error("--minutes must be above 0")
    seed = random.randrange(10**6) if options.seed is None else options.seed
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime reports to Microsoft

    say = functools.partial(print, flush=True)
    folder = Path(tempfile.mkdtemp(prefix="despina-soak-"))
    say(f"seed {seed}; the models and the server's log are in {folder}, and stay there after a violation")
    soak = Soak(folder, options.minutes * 60, seed, say)
    soak.run()
    say("\n" + report(soak))
    if soak.ledger.violations:
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
