"""The `host` rows report checked figures, and their competing processes end."""

import psutil

from bench import report
from bench.features.busy_host import competing_processes
from bench.rounds import run_rounds
from bench.rows import select_rows
from bench.serving import servers
from tests.support.server import wait_for


def running_children():
    return {child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE}


def test_the_busy_row_reports_both_sides_and_leaves_no_process():
    before = running_children()
    results = run_rounds(select_rows(["host-busy"]), [servers.despina()], rounds=1, seconds=0.5)
    (line,) = (line for line in report.as_markdown(results, 1, 0.5).splitlines() if line.startswith("| `layers`"))
    assert line.count("µs CPU") == 2
    assert running_children() <= before


def test_competing_processes_end_by_themselves():
    before = running_children()
    with competing_processes(2, most_seconds=0.3):
        assert len(running_children() - before) == 2
        wait_for(lambda: running_children() <= before, "their end")
