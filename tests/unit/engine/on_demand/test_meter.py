"""The memory meter, on a folder that is laid out as /proc is."""

import shutil

from despina.engine.on_demand.meter import MemoryMeter


def write_process(proc, pid, parent, kib, file="smaps_rollup", shared=0):
    (proc / str(pid)).mkdir(exist_ok=True)
    (proc / f"{pid}/stat").write_text(f"{pid} (odd) name) S {parent} 1 1")
    sizes = f"Rss:  9999 kB\nPss:     {kib + shared} kB\nPss_Anon:  7 kB\nSwapPss:  5 kB\n"
    (proc / f"{pid}/{file}").write_text(f"{sizes}Private_Clean:  0 kB\nPrivate_Dirty:  {kib} kB\n")


def test_a_worker_counts_with_its_descendants_and_strangers_not_at_all(tmp_path):
    for pid, parent, kib in [(1, 0, 500), (10, 1, 1), (11, 10, 2), (12, 11, 4), (13, 12, 8), (20, 1, 500)]:
        write_process(tmp_path, pid, parent, kib)
    write_process(tmp_path, 14, 10, 16, "smaps")
    meter = MemoryMeter(10, tmp_path)
    assert meter.measure({11: 0}) == {10: 1024, 11: 14 * 1024, 14: 16 * 1024}

    shutil.rmtree(tmp_path / "11")
    write_process(tmp_path, 12, 10, 4)  # adopted
    assert meter.measure({12: 0}) == {10: 1024, 12: 12 * 1024, 14: 16 * 1024}


def test_only_the_workers_that_have_worked_are_read_again_at_once(tmp_path):
    for pid, parent in [(10, 1), (11, 10), (12, 10)]:
        write_process(tmp_path, pid, parent, 1)
    meter = MemoryMeter(10, tmp_path)
    meter.measure({11: 0, 12: 0})
    for pid in 11, 12:
        write_process(tmp_path, pid, 10, 2)
    assert meter.measure({11: float("inf"), 12: 0}) == {10: 1024, 11: 2048, 12: 1024}
    assert meter.measure({11: 0, 12: 0}, only=[12])[12] == 2048


def test_what_forks_share_is_their_templates_and_counts_once_as_they_come_and_go(tmp_path):
    write_process(tmp_path, 10, 1, 0)
    meter, template = MemoryMeter(10, tmp_path), 11
    for count in [*range(1, 11), *range(9, 0, -1)]:
        forks = dict.fromkeys(range(20, 20 + count), template)
        shutil.rmtree(tmp_path / str(20 + count), ignore_errors=True)
        for pid in template, *forks:
            write_process(tmp_path, pid, 10, 5 * 1024 * (pid in forks), shared=200 * 1024 // (count + 1))
        sizes = meter.measure(dict.fromkeys(forks, 0), only=(), forks=forks)
        assert {round(sizes[pid] / 2**20) for pid in forks} == {5}
        assert abs(sizes[template] / 2**20 - 200) < 1
