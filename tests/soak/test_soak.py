"""The soak in miniature, and its exit status."""

import pytest

from tests.soak import __main__ as command
from tests.soak.run import Soak


@pytest.fixture(autouse=True)
def _kept_with_the_other_files_of_the_tests(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def test_every_kind_of_traffic_and_of_fault_for_a_few_seconds(capsys):
    status = command.main(["--minutes=0.02", "--seed=1"])
    output = capsys.readouterr().out
    assert (status, output.splitlines()[-1]) == (0, "0 violations"), output
    assert "server's arena, KiB" in output


def test_a_violation_fails_the_command_and_keeps_the_log(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(Soak, "run", lambda soak: soak.ledger.violate("something is wrong"))
    assert command.main([]) == 1
    assert "something is wrong" in capsys.readouterr().out
    assert list(tmp_path.glob("despina-soak-*"))
